import random

import numpy as np
import polars as pl
import pytest

import replay
from analysis.cache.engine_cache import EngineCache
from replay.report.page import write_report
from replay.report.terminal import result_lines
from replay.sending.watch import Backlog, Wait
from replay.store.folder import summary_of
from tests.replay.replaying import blocks, trace_of
from traceio.common.errors import TraceError


def causes(run, side, comparison):
    found = run.summary["counts"][side][comparison]["causes"]
    return {cause["cause"]: (cause["requests"], cause["difference"]) for cause in found}


def noted(run, words):
    return any(words in note for note in run.summary["notes"])


def test_each_difference_has_its_cause(play, loopback):
    offset = {"token_count": 20, "input_tokens": 23}
    rows = [
        offset,
        offset,
        offset,
        {"token_count": 20, "input_tokens": 15},
        {"output_tokens": 50},
        {},
        {},
        {},
        {},
    ]
    script = {
        5: {"fault": "short", "after": 1},
        6: {"usage": False},
        7: {"prompt_extra": 1},
        8: {"status": 400},
    }
    rows += [offset] * 3
    run = play(trace_of(*rows), loopback(script=script), concurrency=1, max_output=10)
    assert run.requests["cause"].to_list()[:9] == [
        *["trace offset"] * 3,
        *("irregular trace offset", "capped output", "stopped early", "no usage", "unexplained", None),
    ]
    assert causes(run, "input", "sent_vs_reported") == {
        "trace offset": (6, -18),
        "irregular trace offset": (1, 5),
    }
    assert causes(run, "input", "real_vs_sent") == {"unexplained": (1, 1), "no usage": (1, None)}
    assert causes(run, "output", "sent_vs_reported") == {"capped output": (1, -40)}
    assert causes(run, "output", "real_vs_sent") == {"stopped early": (1, -3), "no usage": (1, None)}
    totals = run.summary["counts"]["input"]["real_vs_sent"]
    assert (totals["compared"], totals["matched"], totals["unknown"]) == (10, 9, 1)
    assert run.requests.row(6, named=True)["real_input"] is None
    assert run.summary["throughput"]["output_tokens_per_s"] is None


def test_strict_fails_on_unexplained_differences_only(play, loopback, tmp_path):
    trace = trace_of({"token_count": 17, "output_tokens": 50})
    play(trace, loopback(), strict=True, max_output=3)
    with pytest.raises(TraceError, match="no known reason"):
        play(trace, loopback(prompt_extra=2), strict=True, out=tmp_path / "odd")
    assert replay.load(tmp_path / "odd").requests["real_input"].to_list() == [19]


def test_totals_equal_numpy_on_the_rows(play, loopback):
    rows = [{"at": n / 200, "output_tokens": 1 + n % 9, "latency_s": n / 10} for n in range(40)]
    slow = {n: {"ttft_s": 0.9} for n in (3, 4)}
    server = loopback(ttft_s=0.02, tpot_s=0.004, script=slow | {7: {"status": 503}})
    run = play(trace_of(*rows), server, goodput={"ttft_ms": 800, "tpot_ms": 500})
    ok, summary = run.requests.filter(status="ok"), run.summary
    columns = {name: ok[name] for name in ("ttft_ms", "tpot_ms", "latency_ms", "traced_latency_ms")}
    for name, column in (
        columns | {"lag_ms": run.requests["lag_ms"], "gap_ms": ok["gaps_ms"].explode(empty_as_null=False)}
    ).items():
        values = column.drop_nulls().to_numpy()
        expected = [len(values), values.mean(), *np.percentile(values, [50, 90, 99, 100])]
        assert list(summary[name].values()) == pytest.approx(expected, rel=1e-5), name
    assert ok["ttft_ms"].min() >= 19 and run.requests["lag_ms"].min() >= 0
    assert ok["tpot_ms"].is_null().to_list() == (ok["real_output"] == 1).to_list()
    spans = ok.filter(pl.col("real_output") > 1).select(
        pl.col("tpot_ms") * (pl.col("real_output") - 1) - pl.col("gaps_ms").list.sum()
    )
    assert spans.to_series().abs().max() < 0.02
    assert (summary["goodput"]["requests"], summary["goodput"]["share"]) == (37, 37 / 40)
    assert summary["throughput"]["output_tokens_per_s"] == ok["real_output"].sum() / summary["duration_s"]


@pytest.mark.parametrize(("silent", "good", "word"), [(4, None, "unknown"), (1, 3, "a lower bound")])
def test_a_time_that_was_not_measured_is_not_a_missed_limit(play, loopback, silent, good, word):
    server = loopback(tpot_s=0.002, script={n: {"usage": False} for n in range(silent)})
    run = play(trace_of(*[{}] * 4), server, concurrency=1, goodput={"tpot_ms": 60_000})
    goodput = run.summary["goodput"]
    assert (goodput["requests"], goodput["unmeasured"], goodput["share"]) == (good, silent, good and good / 4)
    assert noted(run, f"Goodput is {word}")
    write_report(run)
    assert f"Goodput is {word}" in (run.path / "report.html").read_text()


def test_numpy_numbers_are_settings_too(play, loopback):
    numbers = {"speed": np.float64(10), "limit": np.int64(1), "goodput": {"ttft_ms": np.float32(500)}}
    stored = play(trace_of({}, {}), loopback(), **numbers).summary["settings"]
    assert {name: stored[name] for name in numbers} == numbers


def test_faults_are_rows_and_are_not_retried(play, loopback):
    faults = [{"status": 429}, {"status": 500}, {"fault": "reset", "after": 2}, {"fault": "hang"}]
    server = loopback(script=dict(enumerate(faults, start=1)), tpot_s=0.005)
    run = play(trace_of(*[{}] * 6), server, concurrency=1, timeout=1)
    assert run.requests["fault"].to_list() == [None, "server", "server", "cut", "timeout", None]
    assert (server.stats()["requests"], run.summary["finished"]) == (6, True)
    assert run.summary["latency_ms"]["count"] == 2


@pytest.mark.parametrize("few_tokens", [0, 10**9], ids=["compiled", "plain"])
def test_predictions_follow_the_tokens_sent_through_a_small_cache(play, loopback, monkeypatch, few_tokens):
    monkeypatch.setattr("replay.results.prediction._FEW_TOKENS", few_tokens)
    chance = random.Random(3)
    lengths = [chance.randint(1, 90) for _ in range(300)]
    rows = [
        blocks(n, chance.choices([1, 2], k=-(-n // 16)), output_tokens=chance.randint(1, 20)) for n in lengths
    ]
    server = loopback(block_size=32, num_blocks=12, script={5: {"status": 429}})
    run = play(trace_of(*rows), server, concurrency=1)
    cache = EngineCache(32, 12)
    expected = [
        None if n == 5 else cache.request(b["prompt"], b["max_tokens"]) for n, b in enumerate(server.bodies())
    ]
    assert run.requests["predicted_cached"].to_list() == expected
    assert len(set(expected)) > 2


def test_blocks_held_by_a_running_request_are_not_evicted(play, loopback):
    held = blocks(33, [1, 2, 3], output_tokens=2)
    others = [blocks(33, [n, n, n], output_tokens=1) for n in range(10, 14)]
    trace = trace_of(held, *({**row, "at": 0.2 + n / 10} for n, row in enumerate([*others, held])))
    overlapped = play(trace, loopback(num_blocks=8, script={0: {"tpot_s": 1.5}}))
    alone = play(trace, loopback(num_blocks=8), concurrency=1)
    assert (overlapped.requests["predicted_cached"][-1], alone.requests["predicted_cached"][-1]) == (32, 0)


def test_no_prediction_is_claimed_where_the_cache_is_unknown(play, loopback):
    trace = trace_of(*[blocks(33, [1, 2, 3])] * 4)
    silent = play(trace, loopback(metrics=False, cached="absent"), concurrency=1)
    assert (
        silent.requests["predicted_cached"].null_count() == silent.requests["real_cached"].null_count() == 4
    )
    assert silent.summary["cache"]["real_hit_rate"] is None
    assert noted(silent, "--enable-prompt-tokens-details") and noted(silent, "does not publish")
    lost = play(trace, loopback(script={2: {"fault": "hang"}}), concurrency=1, timeout=1)
    assert lost.requests["predicted_cached"].to_list() == [0, 32, None, None]


def test_the_real_hit_rate_covers_the_requests_that_have_no_prediction(play, loopback):
    server = loopback(cached="prefix", script={2: {"fault": "reset"}})
    run = play(trace_of(*[blocks(33, [1, 2, 3])] * 11), server, concurrency=1)
    cache = run.summary["cache"]
    assert (cache["real_hit_rate"], cache["predicted_hit_rate"]) == (9 * 32 / 330, None)
    assert (cache["compared"], cache["matched"], cache["gap_points"]) == (2, 2, 0)
    assert dict(result_lines(summary_of(run)))["Cache"].startswith("hit rate real 87.27%; only 2 requests")
    assert noted(run, "not predicted for some requests")
    assert "Only the real total is known" in write_report(run).read_text()


def test_totals_are_checked_against_the_servers_counters(play, loopback):
    server = loopback()
    assert play(trace_of({}), server).summary["metrics"]["agrees"]
    cut = play(trace_of({}, {}), loopback(script={1: {"fault": "cut", "after": 1}}), concurrency=1)
    assert cut.summary["metrics"]["input_tokens"] == {"server": 40, "responses": 20}
    assert noted(cut, "/metrics totals differ")


def test_a_server_that_falls_behind_is_named_during_the_run(play, loopback, capsys):
    run = play(trace_of(*({"at": n / 100} for n in range(60))), loopback(slots=1, ttft_s=0.04))
    said = capsys.readouterr().err
    assert "falling behind" in said and "--speed 0" not in said  # an early estimate would not hold
    speed = run.summary["backlog"]["suggested_pace"]
    assert noted(run, f"Try --speed {speed:g},")
    assert result_lines(summary_of(run))[0][1].startswith("OVERLOADED")
    again = play(trace_of(*({"at": n / 100} for n in range(60))), loopback(slots=1, ttft_s=0.04), speed=speed)
    assert result_lines(summary_of(again))[0] == ("Verdict", "kept up: no backlog built up")


@pytest.mark.parametrize(("apart_s", "behind"), [(2.8, False), (1, True)])
def test_bursts_are_a_backlog_only_if_one_waits_for_another(play, loopback, apart_s, behind):
    """A coarse clock, such as Mooncake's, puts many requests at one instant. No speed spreads them out."""
    rows = [{"at": 0}, *({"at": 0.2 + burst * apart_s} for burst in range(2) for _ in range(14))]
    run = play(trace_of(*rows), loopback(slots=1, ttft_s=0.15, script={0: {"ttft_s": 0}}))
    assert run.summary["ttft_ms"]["max"] > 1500
    assert noted(run, "fell behind") == behind


@pytest.mark.parametrize(("service_s", "speed"), [(0.4, 0.4), (0.2, 0.8), (0.1, None)])
def test_the_suggested_speed_is_one_that_the_server_sustains(service_s, speed):
    backlog = Backlog(2)
    for n in range(200):
        one_long_prompt = 5 if n == 50 else 0
        backlog.add(Wait(service_s + n * (service_s - 0.1) + one_long_prompt, n * 0.1, n))
    assert backlog.sustainable_speed == speed


def test_long_prompts_that_wait_for_nobody_are_no_backlog():
    backlog = Backlog(1)
    for n in range(50):
        backlog.add(Wait(4.0 if n else 0.1, n * 5.0, n))
    assert backlog.sustainable_speed is None


def test_synthetic_traces_and_dummy_weights_are_said(play, loopback):
    run = play(trace_of({}, synthetic=True), loopback(), engine=replay.Engine(dummy_weights=True))
    assert noted(run, "synthetic") and noted(run, "dummy")
    assert not noted(play(trace_of({}), loopback()), "synthetic")


def test_the_results_say_how_the_work_differs_from_the_traces(play, loopback):
    rows = [{"input_tokens": 500}, {"output_tokens": 50}, {"at": 60}, {"at": 60}]
    server = loopback(max_model_len=100, script={2: {"fault": "hang"}})
    run = play(trace_of(*rows), server, max_output=9, max_gap=0.01, timeout=1)
    assert noted(run, "1 row skipped as past the context length, 1 row capped by --max-output.")
    assert noted(run, "--max-gap shortened 1 idle gap")
    assert noted(run, "leave out 1 failed request. Those that timed out were the slowest.")
    assert dict(result_lines(summary_of(run)))["Rows"] == "4 chosen: the whole trace"
    free = play(trace_of({}), loopback(), free_output=True, max_output=2)
    assert noted(free, "1 row not forced, but limited by --max-output")
    plain = play(trace_of({}), loopback())
    assert not any(noted(plain, words) for words in ("lighter", "--max-gap", "leave out"))
