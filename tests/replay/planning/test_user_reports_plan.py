"""Faults that users of other replayers report, in prompts, time, memory and the cache."""

import math
import sys

import pytest

import traceio
from benchmarks.harness import measure
from tests.replay.replaying import (
    NO_TOKENIZER,
    blocks,
    mooncake,
    plan_of,
    trace_of,
    write_lines,
)
from traceio.common.errors import TraceError


def bailian(chat_id, parent, at, length, output):
    ids = list(range(-(-length // 16)))
    lengths = {"input_length": length, "output_length": output, "type": "text", "turn": 1, "hash_ids": ids}
    return {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": at, **lengths}


def test_decoding_and_re_encoding_does_not_change_the_length(play, loopback):
    server = loopback()
    run = play(trace_of(*[{"input_tokens": 128}] * 100), server)
    assert all(type(token) is int for body in server.bodies() for token in body["prompt"])
    assert run.requests["real_input"].to_list() == [128] * 100


def test_a_prompt_that_overflows_the_context_is_found_before_sending(play, loopback):
    trace = trace_of({"input_tokens": 60, "output_tokens": 4}, {"input_tokens": 60, "output_tokens": 5})
    server = loopback(max_model_len=64)
    run = play(trace, server)
    assert run.requests.select("status", "cause").rows() == [("ok", None), ("skipped", "context limit")]
    assert (len(server.bodies()), run.summary["plan"]["skipped"]) == (1, {"context limit": 1})

    clipped = play(trace, server, over_context="clip")
    assert clipped.requests.select("real_output", "cause").rows() == [(4, None), (4, "context limit")]
    assert clipped.summary["plan"]["clipped"] == 1

    silent = loopback(max_model_len=None, script={1: {"status": 400, "message": "over 64 tokens"}})
    assert "over 64 tokens" in play(trace, silent, concurrency=1).requests["error"][1]


@pytest.mark.parametrize(("length", "count", "size", "fits"), [(20, 2, 512, 16), (6758, 14, 16, 512)])
def test_block_ids_that_do_not_fit_the_length_are_an_error(tmp_path, length, count, size, fits):
    row = {"timestamp": 0, "input_length": length, "output_length": 1, "hash_ids": list(range(count))}
    path = write_lines(tmp_path / "trace.jsonl", [row])
    sources = {
        "line 1": lambda: traceio.read(path, block_size=size),
        "row 1": lambda: trace_of(blocks(length, range(count)), block_size=size),
    }
    for place, source in sources.items():
        with pytest.raises(TraceError) as caught:
            plan_of(source())
        message = str(caught.value).replace(",", "")
        assert all(str(part) in message for part in (place, length, count, size, fits)), message


def test_the_partial_last_block_is_sent(play, loopback, tmp_path):
    rows = [
        {
            "timestamp": 0,
            "input_length": n,
            "output_length": 1,
            "hash_ids": [10 * n, 10 * n + 1][: -(-n // 16)],
        }
        for n in (15, 16, 17, 32, 17)
    ]
    trace = traceio.read(write_lines(tmp_path / "trace.jsonl", rows), block_size=16)
    run = play(trace, loopback(cached="prefix"), concurrency=1)
    assert run.requests["real_input"].to_list() == [15, 16, 17, 32, 17]
    assert (
        run.requests["predicted_cached"].to_list() == run.requests["real_cached"].to_list() == [0] * 4 + [16]
    )


def test_a_tail_with_no_id_is_sent_and_shared_with_no_other_row(play, loopback, tmp_path):
    rows = [{"timestamp": n, "input_length": 40, "output_length": 1, "hash_ids": [1, 2]} for n in range(2)]
    server = loopback()
    play(traceio.read(write_lines(tmp_path / "trace.jsonl", rows), block_size=16), server, concurrency=1)
    first, second = (body["prompt"] for body in server.bodies())
    assert (len(first), first[:32]) == (40, second[:32]) and first[32:] != second[32:]


def test_history_is_not_added_twice(play, loopback, tmp_path):
    rows = [bailian(1, -1, 0.0, 521, 132), bailian(2, 1, 0.01, 676, 5), bailian(3, 2, 0.02, 100, 5)]
    run = play(write_lines(tmp_path / "trace.jsonl", rows), loopback())
    assert run.requests["real_input"].to_list() == [521, 676, 100]


def test_the_timestamp_unit_belongs_to_the_format(tmp_path):
    in_ms = mooncake(tmp_path / "a.jsonl", 2, gap_ms=1000)
    in_s = write_lines(tmp_path / "b.jsonl", [bailian(1, -1, 0.0, 20, 1), bailian(2, -1, 1.0, 20, 1)])
    for path in (in_ms, in_s):
        facts, text = plan_of(traceio.read(path))
        assert facts["duration_s"] == 1 and "Duration 1 s" in text
        assert plan_of(traceio.read(path), speed=4)[0]["duration_s"] == 0.25


def test_fractions_of_a_second_are_not_cut(play, loopback, tmp_path):
    times = ["00:00:00", "00:00:00.001", "00:00:00.0020000", "01:00:00.009+01:00", "00:00:00.0110005"]
    path = tmp_path / "azure.csv"
    path.write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"2024-05-10 {t},8,2\n" for t in times)
    )
    planned = play(path, loopback()).requests["planned_s"].to_list()
    assert planned == pytest.approx([0, 0.001, 0.002, 0.009, 0.0110005], abs=1e-12)


def test_bad_times_do_not_crash_the_scheduler(play, loopback, tmp_path):
    server = loopback()
    rows = [bailian(n, -1, at, 20 + n, 1) for n, at in enumerate([-5.0, 3.0, 1.0])]
    path = write_lines(tmp_path / "unsorted.jsonl", rows)
    for speed in (0, -1, math.inf, math.nan, 1e-300):
        with pytest.raises(TraceError, match="--speed"):
            play(path, server, speed=speed)
    with pytest.raises(TraceError, match="line 4"):
        play(write_lines(tmp_path / "nan.jsonl", [*rows, bailian(9, -1, math.nan, 20, 1)]), server)
    assert not server.bodies()
    run = play(path, server, speed=100)
    assert run.requests.select("real_input", "planned_s").rows() == [(20, 0), (22, 0.06), (21, 0.08)]


def test_a_large_trace_does_not_exhaust_memory(loopback, tmp_path):
    import polars as pl

    server, peaks = loopback(), []
    for count in (10_000, 1_000_000):
        number = pl.int_range(count)
        rows = pl.select(
            timestamp=number, input_length=1000, output_length=2, hash_ids=pl.concat_list(0, number)
        )
        rows.write_ndjson(path := tmp_path / f"{count}.jsonl")
        traceio.read(path)  # sorting a file into the cache is done once, and is not the replay's
        options = ["--url", server.url, "--tokenizer", NO_TOKENIZER, "--out", tmp_path / str(count)]
        peaks.append(measure([sys.executable, "-m", "replay", path, "--limit", "100", *options]).peak_gb)
    assert server.stats()["requests"] == 200
    assert peaks[1] < 1.3 * peaks[0]


def test_an_earlier_run_does_not_warm_the_cache(play, loopback):
    server = loopback(cached="prefix")
    trace = trace_of(blocks(40, [1, 2, 3]), blocks(40, [1, 2, 4]), blocks(40, [5, 6, 7]))
    first, second = (play(trace, server, concurrency=1, warmup=2) for _ in range(2))
    for run in (first, second):
        assert (
            run.requests["real_cached"].to_list() == run.requests["predicted_cached"].to_list() == [0, 32, 0]
        )
        assert run.summary["metrics"]["agrees"]
    bodies = server.bodies()
    assert [body["cache_salt"] for body in bodies[::5]] == [
        r.summary["settings"]["cache_salt"] for r in (first, second)
    ]
    assert [body["prompt"] for body in bodies[:5]] == [body["prompt"] for body in bodies[5:]]
    assert not {tuple(b["prompt"][:4]) for b in bodies[:2]} & {tuple(b["prompt"][:4]) for b in bodies[2:5]}

    _, again = (play(trace, server, concurrency=1, shared_cache=True) for _ in range(2))
    assert again.requests.select("real_cached", "predicted_cached").rows() == [(32, None)] * 3

    deaf_to_salt = play(trace, loopback(cached=32), concurrency=1)
    assert any("an earlier run has warmed" in note for note in deaf_to_salt.summary["notes"])
