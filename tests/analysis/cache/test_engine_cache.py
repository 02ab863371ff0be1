"""The engine model against recordings of a real vLLM, and against the rules it states."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from analysis.cache.engine_cache import EngineCache, Observed, Timeline, admission_times
from analysis.cache.overlap import PoolTimeline
from traceio.common.errors import TraceError

RECORDINGS = Path(__file__).parent / "recordings"


def recording(name):
    return [json.loads(line) for line in (RECORDINGS / name).read_text().splitlines()]


def tokens_of(block_ids, length, block_size=16):
    return np.repeat(np.array(block_ids, dtype=np.int64), block_size)[:length]


@pytest.fixture(params=[Timeline, PoolTimeline])
def timeline(request):
    return request.param


def predict(timeline, observed, prompts):
    admitted = admission_times([request.first_token_s for request in observed])
    return [timeline.admit(*request) for request in zip(admitted, observed, prompts, strict=True)]


@pytest.mark.parametrize(
    ("name", "num_blocks"), [("eviction_12blocks_heavy.jsonl", 12), ("eviction_40blocks_seed1.jsonl", 40)]
)
def test_matches_every_row_of_vllm_0_35_on_a_cpu(name, num_blocks):
    rows = recording(name)
    cache = EngineCache(16, num_blocks)
    assert len(rows) == 150
    assert [cache.request(r["prompt"], r["output"], salt=r["salt"]) for r in rows] == [
        r["cached"] for r in rows
    ]
    assert cache.overdrawn_blocks == 0


def test_matches_every_row_of_vllm_0_26_on_a_gpu():
    rows = recording("eviction_2000blocks.jsonl")
    cache = EngineCache(16, 2000)
    assert len(rows) == 220
    got = [cache.request(tokens_of(r["bucket_ids"], r["token_count"]), r["output"]) for r in rows]
    assert got == [r["cached"] for r in rows]


@pytest.mark.parametrize(("length", "cached"), [(0, 0), (16, 0), (17, 16), (40, 32), (48, 32)])
def test_a_repeat_leaves_its_last_token_to_compute(length, cached):
    cache = EngineCache(16)
    assert [cache.request(range(length)) for _ in range(2)] == [0, cached]


@pytest.mark.parametrize(("generated", "cached"), [(12, 16), (13, 32)])
def test_output_is_cached_except_its_last_token(generated, cached):
    cache = EngineCache(16, 100)
    cache.request(range(20), range(20, 20 + generated))
    assert cache.request(range(60)) == cached


def test_running_requests_share_blocks_and_keep_them_from_eviction():
    cache = EngineCache(16, 12)
    together = [cache.start(range(100)) for _ in range(4)]
    assert [r.cached_tokens for r in together] == [0, 96, 96, 96]
    for running in together[:3]:
        cache.finish(running)
        cache.finish(running)
    for other in range(1, 20):
        cache.request([other] * 64)
    assert cache.request(range(100)) == 96
    assert cache.overdrawn_blocks == 0


def test_a_request_larger_than_the_pool_is_counted_and_leaves_only_what_fits():
    cache = EngineCache(4, 6)
    cache.request(range(40))
    assert cache.overdrawn_blocks == 5
    assert cache.request(range(40)) == 20


def test_memory_is_bounded_by_the_pool():
    cache, rng = EngineCache(2, 30), random.Random(0)
    for _ in range(3000):
        cache.request([rng.randrange(3) for _ in range(rng.randrange(1, 20))], rng.randrange(1, 9))
        assert len(cache._queue) + cache._blank == 29
        assert len(cache._prefixes) < 60


def test_observed_requests_that_never_overlap_equal_one_at_a_time(timeline):
    rows = recording("eviction_2000blocks.jsonl")
    observed = [Observed(i, i + 0.1, i + 0.9, row["output"]) for i, row in enumerate(rows)]
    prompts = [tokens_of(row["bucket_ids"], row["token_count"]) for row in rows]
    assert predict(timeline(16, 2000), observed, prompts) == [row["cached"] for row in rows]


def test_observed_times_explain_a_real_server_with_four_requests_in_flight(timeline):
    # A client sees when tokens arrive, not the engine's steps, so one answer is a block off.
    rows = recording("overlap_48blocks.jsonl")
    observed = [Observed(r["sent_s"], r["first_token_s"], r["end_s"], r["output"]) for r in rows]
    timed = predict(timeline(16, 48), observed, [r["prompt"] for r in rows])
    cache = EngineCache(16, 48)
    serial = [cache.request(r["prompt"], r["output"]) for r in rows]
    real = np.array([r["cached"] for r in rows])
    assert (len(rows), sum(real == timed), sum(real == serial)) == (70, 69, 62)


@pytest.mark.parametrize(("probe_s", "cached"), [(2.5, 16), (7.5, 12), (9.5, 4)])
def test_output_evicts_as_it_grows(timeline, probe_s, cached):
    # Ten usable blocks. The first request leaves four cached, and the second grows by one a second.
    prompts = [list(range(17)), [99], list(range(17))]
    observed = [Observed(0, 0, 0.5, 1), Observed(1, 1, 11, 41), Observed(probe_s, probe_s, probe_s, 1)]
    assert predict(timeline(4, 11), observed, prompts) == [0, 0, cached]


def test_the_compiled_timeline_equals_the_plain_one():
    cached = overdrawn = 0
    for seed in range(150):
        rng = random.Random(seed)
        size, prompts, observed = rng.choice([1, 2, 4, 16]), [[]], []
        for sent_s in sorted(rng.choices(range(rng.choice([5, 50, 500])), k=80)):  # whole seconds, so ties
            start = rng.choice(prompts)[: rng.choice([60, rng.randrange(60)])]
            prompts.append(start + rng.choices([0, 1, 2**40], k=rng.choice([not start, 1, 9, 30])))
            first_s = sent_s + rng.randrange(3)
            observed.append(Observed(sent_s, first_s, first_s + rng.choice([0, 1, 8]), rng.randint(1, 40)))
        pool = size, rng.choice([2, 100 // size, 600 // size, 10**12])
        plain, compiled = Timeline(*pool), PoolTimeline(*pool)
        expected = predict(plain, observed, prompts[1:])
        assert predict(compiled, observed, prompts[1:]) == expected, seed
        assert compiled.overdrawn_blocks == plain.overdrawn_blocks
        cached, overdrawn = cached + any(expected), overdrawn + (plain.overdrawn_blocks > 0)
    assert cached > 100 and 30 < overdrawn < 120


def test_the_compiled_timeline_keeps_no_more_than_the_cache_and_the_running_requests():
    compiled = PoolTimeline(2, 30)
    for n in range(3000):
        compiled.admit(n, Observed(n, n, n + 2, 5), [n] * 9)
    assert max(len(compiled._pool.blocks), len(compiled._pool.holds), len(compiled._heap)) < 200


def test_requests_are_admitted_in_the_order_sent():
    assert admission_times([1, 4, 3, 5]).tolist() == [1, 3, 3, 5]
    assert admission_times([]).tolist() == []


@pytest.mark.parametrize("pool", [(0, 10), (16, 1)])
def test_an_impossible_pool_is_refused(pool):
    with pytest.raises(TraceError, match="at least"):
        EngineCache(*pool)
