"""Dependent turns on a fake server."""

import polars as pl
import pytest

import replay
from tests.replay.planning.test_turns import chains
from tests.replay.replaying import blocks, trace_of
from traceio import TraceError


def times(run):
    sent = pl.col("sent_s")
    rows = run.requests.select(
        "id", sent, due=sent - pl.col("lag_ms") / 1000, end=sent + pl.col("latency_ms") / 1000
    )
    return rows.rows_by_key("id", named=True, unique=True)


def test_lag_counts_from_the_last_awaited_end_plus_the_think_time(play, loopback):
    fork = {"after": ["r0"], "think_s": 0.04}
    trace = trace_of({}, fork, fork | {"output_tokens": 9}, {"after": ["r1", "r2"], "think_s": 9.0})
    server = loopback(ttft_s=0.05, tpot_s=0.01)
    run = play(trace, server, speed=2, max_gap=0.2)
    at = times(run)
    assert at["r1"]["due"] == pytest.approx(at["r0"]["end"] + 0.02) == at["r2"]["due"]
    assert at["r3"]["due"] == pytest.approx(max(at["r1"]["end"], at["r2"]["end"]) + 0.1)
    assert run.requests["lag_ms"].min() >= 0 and server.stats()["peak_open"] == 2
    assert run.summary["sessions"]["time_s"]["max"] == pytest.approx(at["r3"]["end"] - at["r0"]["sent_s"])
    assert [turn["first"] for turn in run.summary["sessions"]["turns"]] == [1, 2, 3, 4]
    assert any("shortens 1 think time" in note for note in run.summary["notes"])


def test_concurrency_counts_sessions_and_hits_are_predicted_in_the_order_sent(play, loopback):
    # By the trace, the second session is the first to bring block 7. As sent, the first one is.
    rows = [
        blocks(17, [1, 2], session="a"),
        blocks(33, [7, 8, 9], session="b", at=1),
        blocks(17, [7, 3], session="a", at=2, after=["r0"], think_s=0.05),
        blocks(49, [7, 8, 4, 5], session="b", at=3, after=["r1"], think_s=0.0),
    ]
    table = play(trace_of(*rows), loopback(cached="prefix"), concurrency=1).requests
    assert table.sort("sent_s")["id"].to_list() == ["r0", "r2", "r1", "r3"]
    assert table["predicted_cached"].to_list() == table["real_cached"].to_list() == [0, 16, 0, 32]


def test_a_session_goes_on_after_a_failure_which_is_counted(play, loopback):
    rows = chains(1, 5, think_s=0.01)
    rows[2]["output_tokens"] = 0
    run = play(trace_of(*rows), loopback(script={1: {"status": 400}}), speed=100)
    assert run.requests["status"].to_list() == ["ok", "failed", "skipped", "ok", "ok"]
    assert run.requests["after_failed"].to_list() == [False, False, False, True, False]
    assert (run.summary["sessions"]["after_failed"], run.summary["sessions"]["time_s"]["count"]) == (1, 0)
    said = " ".join(run.summary["notes"])
    assert "1 turn followed a failed one" in said and "Skipped turns make 1 of 1 session shorter" in said


def test_resume_goes_on_in_mid_session(play, loopback, tmp_path):
    rows = [
        row | {"input_tokens": 20 + int(row["id"].replace(":", ""))} for row in chains(3, 4, think_s=0.01)
    ]
    trace, out = trace_of(*rows), tmp_path / "out"
    with pytest.raises(TraceError, match="gone"):
        play(trace, loopback(script={5: {"status": 400}, 6: {"fault": "die"}}), out=out, concurrency=1)
    assert replay.load(out).summary["requests"]["ok"] == 5
    server = loopback(keep_bodies=True)
    run = play(trace, server, out=out, concurrency=1, resume=True)
    assert [len(body["prompt"]) - 20 for body in server.bodies()] == [12, 13, 20, 21, 22, 23]
    assert run.summary["finished"] and run.summary["sessions"]["time_s"]["count"] == 2
