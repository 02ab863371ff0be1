"""The replayer against the real CPU vLLM."""

import random

import polars as pl
import pytest

import replay
import traceio
from tests.replay.replaying import blocks, trace_of, write_lines
from traceio.trace import Quality, Trace

pytestmark = pytest.mark.vllm


def assert_real_equals_sent(run, count):
    assert run.requests["status"].to_list() == ["ok"] * count, run.requests["error"].to_list()
    assert run.requests["real_input"].to_list() == run.requests["sent_input"].to_list()
    assert run.requests["real_output"].to_list() == run.requests["requested_output"].to_list()


def test_real_equals_sent_on_the_clock(vllm_url, tmp_path):
    lengths = [1, 15, 16, 17, 64, 100]
    rows = [
        blocks(n, range(-(-n // 16)), at=n / 100, output_tokens=1 + n % 7, temperature=9.0) for n in lengths
    ]
    run = replay.run(trace_of(*rows, {"at": 1, "seed": -(2**63)}), url=vllm_url, out=tmp_path, strict=True)
    assert_real_equals_sent(run, 7)
    assert run.summary["server"]["features"] == []
    assert run.summary["server"]["version"] and run.summary["ttft_ms"]["count"] == 7


def test_workers_keep_counts_and_cached_tokens_exact(vllm_url, tmp_path):
    # Sessions share their first block, so one worker's request must hit what another's has left.
    rows = [
        blocks(20 + 16 * turn, [1, *range(10 * session + 2, 10 * session + 3 + turn)], output_tokens=2)
        | {"session": str(session)}
        for turn in range(3)
        for session in range(3)
    ]
    run = replay.run(trace_of(*rows), url=vllm_url, out=tmp_path, workers=2, concurrency=1, strict=True)
    assert_real_equals_sent(run, 9)
    assert run.requests["worker"].to_list() == [0, 1, 0] * 3
    cached = [0, 16, 16, 16, 16, 16, 32, 32, 32]
    assert run.requests["predicted_cached"].to_list() == run.requests["real_cached"].to_list() == cached
    assert run.summary["metrics"]["agrees"] and len(run.summary["workers"]) == 2


def test_every_prediction_is_exact_one_at_a_time_in_a_cache_that_evicts(small_cache_vllm_url, tmp_path):
    chance, rows = random.Random(7), []
    for _ in range(40):
        length, family = chance.randint(30, 150), chance.randrange(8)
        ids = [family * 100 + n + 50 * (chance.random() < 0.1) for n in range(-(-length // 16))]
        rows.append(blocks(length, ids, output_tokens=chance.randint(1, 4)))
    run = replay.run(trace_of(*rows), url=small_cache_vllm_url, out=tmp_path / "first", concurrency=1)
    assert_real_equals_sent(run, 40)
    real = run.requests["real_cached"].to_list()
    assert run.requests["predicted_cached"].to_list() == real
    assert run.summary["metrics"]["agrees"]

    seen, without_eviction = set(), 0
    for row in rows:
        prefixes = [tuple(row["block_ids"][: n + 1]) for n in range(row["input_tokens"] // 16)]
        without_eviction += 16 * sum(p in seen for p in prefixes[: (row["input_tokens"] - 1) // 16])
        seen.update(prefixes)
    assert 0 < sum(real) < without_eviction

    again = replay.run(trace_of(rows[-1]), url=small_cache_vllm_url, out=tmp_path / "second")
    assert again.requests["real_cached"].to_list() == [0]


def test_the_expected_count_of_every_text_request_is_the_servers(vllm_url, tmp_path):
    made_up = trace_of(blocks(40, [1, 2, 3]), blocks(50, [1, 2, 4, 5]), {"input_tokens": 1})
    run = replay.run(made_up, url=vllm_url, out=tmp_path / "chat", api="chat", concurrency=1)
    assert_real_equals_sent(run, 3)
    assert run.requests["predicted_cached"].to_list() == run.requests["real_cached"].to_list()
    assert run.requests["real_cached"][1] >= 32
    assert all("template overhead" in cause for cause in run.requests["cause"])

    rows = [{"messages": [{"role": "user", "content": "Grüße 🙂"}]}, {"prompt": "Once upon a time"}]
    path = write_lines(tmp_path / "log.jsonl", rows)
    logged = replay.run(path, url=vllm_url, out=tmp_path / "log", max_output=3, strict=True)
    assert logged.requests["real_input"].to_list() == logged.requests["sent_input"].to_list() != [None] * 2


def assert_exact_on_each(run, count):
    assert_real_equals_sent(run, count)
    assert run.requests["predicted_cached"].to_list() == run.requests["real_cached"].to_list()
    assert run.summary["metrics"]["agrees"]
    assert all(0 < one["real_hit_rate"] < 1 for one in run.summary["replicas"])


def test_two_replicas_are_exact_on_a_real_weka_session(vllm_url, small_cache_vllm_url, real_traces, tmp_path):
    # One token stands for four blocks, so the session and its two sub-agents fit with all their branches.
    rows = traceio.read(real_traces / "weka/trace_0291.json").requests
    ids = pl.col("block_ids").list.gather_every(4)
    rows = rows.with_columns(block_ids=ids, input_tokens=ids.list.len().cast(pl.Int64))
    trace = Trace(rows, Quality(32, 32), block_size=1)
    urls = [vllm_url, small_cache_vllm_url]
    run = replay.run(trace, url=urls, out=tmp_path, concurrency=1, turns="clock", max_output=2)
    assert_exact_on_each(run, 32)


def test_two_replicas_are_exact_on_the_bucket_sample(vllm_url, small_cache_vllm_url, samples, tmp_path):
    options = {"limit": 24, "concurrency": 1, "max_output": 2, "over_context": "clip", "router": "kv-aware"}
    urls = [vllm_url, small_cache_vllm_url]
    run = replay.run(samples / "qwen3-32b-buckets.jsonl", url=urls, out=tmp_path, **options)
    assert_exact_on_each(run, 24)
