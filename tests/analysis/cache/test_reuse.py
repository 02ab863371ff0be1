"""The reuse tables, through the public interface, against plain twins and published figures."""

import random
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import analysis
import traceio
from analysis import Reuse
from analysis.routing.router import Routable, Router
from tests.analysis.cache import twins
from tests.analysis.cache.traces import START, make_trace, reuse_file, write_rows
from traceio.common.errors import TraceError


class Case:
    """A random trace in blocks of 4, seen at a block size of 4, 8 or 12 and after a warm-up."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.traced = twins.random_requests(seed)
        factor, self.warmup = seed % 3 + 1, 20 * (seed % 2)
        self.requests, self.size = twins.coarsen(self.traced, factor), 4 * factor
        self.tokens = [len(ids) and len(ids) * 4 - rng.randrange(4) for _, ids in self.traced]
        self.outputs = [rng.choice([None, 0, 1, 7]) for _ in self.traced]
        self.seconds = sorted(rng.randrange(0, 4 * 86400, 3600) for _ in self.traced)
        self.sessions = [rng.choice([None, *"stuvw"]) for _ in self.traced]
        trace = make_trace(
            [ids for _, ids in self.traced],
            session=self.sessions,
            seconds=self.seconds,
            token_count=self.tokens,
            output_tokens=self.outputs,
            model=[["a", None, "a"][scope] for scope, _ in self.traced],
            source_file=[scope // 2 for scope, _ in self.traced],
        )
        self.study = Reuse(trace, cache_block_size=self.size, warmup=self.warmup)

    def score(self, hits):
        tokens = [min(n * self.size, limit) for n, limit in zip(hits, self.tokens, strict=True)]
        return sum(hits[self.warmup :]), sum(tokens[self.warmup :])


@pytest.fixture(scope="module", params=range(12))
def case(request):
    return Case(request.param)


def test_reuse_per_request_and_in_total(case):
    flags, scored = twins.bucket_flags(case.requests), slice(case.warmup, None)
    table = case.study.totals("request")
    assert table["id"].to_list() == [f"r{n}" for n in range(case.warmup, 60)]
    assert table["prefix_hits"].to_list() == twins.lru(case.requests)[scored]
    assert table["bucket_hits"].to_list() == [sum(row) for row in flags[scored]]
    assert table["repeat"].to_list() == twins.repeats(case.requests)[scored]
    bucket_tokens = [
        sum(min(case.size, tokens - n * case.size) for n, hit in enumerate(row) if hit)
        for row, tokens in zip(flags, case.tokens, strict=True)
    ]
    assert table["bucket_hit_tokens"].to_list() == bucket_tokens[scored]

    totals = case.study.totals()
    row = totals.row(0, named=True)
    assert (row["prefix_hits"], row["prefix_hit_tokens"]) == case.score(twins.lru(case.requests))
    assert row["prefix_token_rate"] == row["prefix_hit_tokens"] / sum(case.tokens[scored])
    assert row["repeat_blocks"] == table.filter("repeat")["blocks"].sum()
    assert row["mean_request_prefix_rate"] == pytest.approx(table["prefix_rate"].mean())
    assert totals.used + sum(totals.left_out.values()) == 60


def test_reuse_per_day_and_model(case):
    expected = Counter()
    for (scope, _), second, hits in list(
        zip(case.traced, case.seconds, twins.lru(case.requests), strict=True)
    )[case.warmup :]:
        expected[None if scope == 1 else "a", START + timedelta(days=second // 86400)] += hits
    table = case.study.totals(["model", "day"])
    assert {
        (model, day): hits for model, day, hits in table["model", "period", "prefix_hits"].rows()
    } == expected


def test_curve_policies_and_needed_sizes(case):
    sizes = [40, 0, 1, 3, 7, 15, 10**15]
    curve = case.study.curve(sizes)
    assert curve["capacity_blocks"].to_list() == sizes
    assert curve["hits", "hit_tokens"].rows() == [case.score(twins.lru(case.requests, n)) for n in sizes]
    plain = {"fifo": twins.fifo, "lru": twins.lru, "optimal": twins.optimal}
    for size, policy, *got in case.study.policies([3, 15])[
        "capacity_blocks", "policy", "hits", "hit_tokens"
    ].rows():
        assert tuple(got) == case.score(plain[policy](case.requests, size))
    for target, size in case.study.needed()["target", "capacity_blocks"].rows():
        below, at = case.study.curve([size - 1, size])["hits"]
        assert below * 100 < round(target * 100) * curve["hits"][-1] <= at * 100
    assert case.study.curve()["of_ceiling"][-1] == 1


def test_a_needed_size_is_the_least_for_the_share_as_written():
    study = Reuse(make_trace([list(range(100))] * 2))
    assert study.needed([0.07, 0.55, 0.9])["capacity_blocks"].to_list() == [7, 55, 90]


def test_time_to_reuse_and_time_to_live(case):
    gaps = twins.gaps(case.requests, case.seconds)
    flat = [gap for row in gaps[case.warmup :] for gap in row]
    assert case.study.time_to_reuse().row(0) == pytest.approx(
        (len(flat), np.mean(flat), *np.percentile(flat, [50, 90, 95, 99, 100]))
    )
    limits = [0, 3599.9, 3600, 40_000, float("inf")]
    assert case.study.ttl(limits)["hits", "hit_tokens"].rows() == [
        case.score([next((n for n, gap in enumerate(row) if gap > limit), len(row)) for row in gaps])
        for limit in limits
    ]


def test_working_set(case):
    days, seen, so_far = {}, set(), {}
    for n, (path, second) in enumerate(zip(twins.paths(case.requests), case.seconds, strict=True)):
        seen.update(path)
        if n >= case.warmup:
            days.setdefault(second // 86400, set()).update(path)
            so_far[second // 86400] = len(seen)
    table = case.study.working_set("day")
    assert table["working_set_blocks"].to_list() == [len(blocks) for blocks in days.values()]
    assert table["distinct_so_far"].to_list() == list(so_far.values())


def test_popularity_and_most_shared_prefixes(case):
    scored = case.requests[case.warmup :]
    plain = twins.popularity(scored)
    table = case.study.popularity()
    assert table["ids"].sum() == plain.total()
    for low, high, ids, uses in table["requests_from", "requests_below", "ids", "uses"].rows():
        assert (ids, uses) == tuple(
            sum(n * k**p for k, n in plain.items() if low <= k < high) for p in (0, 1)
        )

    counts = Counter(block for path in twins.paths(scored) for block in path)
    extended = {block[:-1] for block, n in counts.items() if counts[block[:-1]] == n}
    longest = sorted(
        ((n, len(b) - 1) for b, n in counts.items() if n > 1 and b not in extended), reverse=True
    )
    assert case.study.prefixes(5)["requests", "blocks"].rows() == longest[:5]
    assert case.study.prefixes(1000)["hits"].sum() == sum(twins.lru(scored))


@pytest.mark.parametrize("replicas", [1, 3, 100])
def test_a_fleet_has_the_hits_of_a_cache_on_each_replica_that_the_replayers_router_chooses(case, replicas):
    table = case.study.fleet(replicas, capacities=[0, 4, 15, 1000])
    assert table["router"].to_list() == ["round-robin"] * 4 + ["session"] * 4
    for row in table.iter_rows(named=True):
        router, hits = Router(row["router"], replicas, 4), {}
        homes = [router.send(Routable(1, session=session)).replica for session in case.sessions]
        for replica in set(homes):
            own = [n for n, home in enumerate(homes) if home == replica]
            hits |= zip(own, twins.lru([case.requests[n] for n in own], row["capacity_blocks"]), strict=True)
        assert (row["hits"], row["hit_tokens"]) == case.score([hits[n] for n in range(60)])
        assert row["busiest_share"] == max(Counter(homes[case.warmup :]).values()) / (60 - case.warmup)


def test_a_row_with_no_ids_takes_its_turn_in_a_fleet():
    study = Reuse(make_trace([[1, 2], None, [1, 2], [1, 2]]))
    assert study.fleet(2).select("router", "capacity_blocks", "hits", "of_ceiling").row(-1) == (
        "round-robin",
        2,
        2,
        0.5,
    )
    assert "session of 4 rows is unknown" in study.fleet(2, "session").note


def test_engine_table(case):
    outputs = [output or 1 for output in case.outputs]
    expected = twins.engine(case.traced, 4, case.tokens, outputs, 2, 25)[case.warmup :]
    assert case.study.engine(25, "request", block_size=2)["cached_tokens"].to_list() == expected
    total = case.study.engine("50 tokens", block_size=2)
    assert total["cached_tokens"].to_list() == [sum(n or 0 for n in expected)]
    assert total.left_out.get("larger than the pool", 0) == expected.count(None)
    assert total.used + sum(total.left_out.values()) == 60


def test_the_engine_table_matches_every_row_of_the_gpu_recording():
    rows = pl.read_ndjson(Path(__file__).parent / "recordings/eviction_2000blocks.jsonl")
    trace = make_trace(rows["bucket_ids"], 16, token_count=rows["token_count"], output_tokens=rows["output"])
    assert Reuse(trace).engine(2000, "request")["cached_tokens"].to_list() == rows["cached"].to_list()


def test_tiers_equal_two_queues(case):
    gpu, cpu, hits = [], [], Counter()
    for n, path in enumerate(twins.paths(case.requests)):
        for block in path[: twins.leading(path, gpu + cpu)] if n >= case.warmup else ():
            hits["gpu" if block in gpu else "cpu"] += 1
        gpu = path + [block for block in gpu if block not in path]
        gpu, cpu = gpu[:5], (gpu[5:] + [block for block in cpu if block not in path])[:12]
    table = case.study.tiers(5, 12)
    assert table.filter(layout="exclusive")["hits"].to_list() == [hits["gpu"], hits["cpu"], hits.total()]
    assert table.filter(layout="inclusive")["hits"][-1] == case.score(twins.lru(case.requests, 12))[0]


def read_lists(folder, lists, lengths):
    """The reader holds every length to the ids but SwissAI's reported input, which includes a chat header."""
    rows = [
        {"id": f"r{n}", "created_at": "2025-08-01T00:00:00Z", "reported_token_input": size, "bucket_ids": ids}
        for n, (ids, size) in enumerate(zip(lists, lengths, strict=True))
    ]
    return traceio.read(write_rows(folder / "lists.jsonl", rows), format="swissai", block_size=4)


def test_rows_without_ids_and_lengths_that_do_not_fit_are_accounted_for(tmp_path):
    trace = read_lists(tmp_path, [[1, 2], None, [], [1, 2], [1, 2], [1, 2]], [7, 9, 0, None, 99, 10])
    table = analysis.reuse(trace, "request")
    assert table["id", "tokens", "prefix_hit_tokens"].rows() == [
        ("r0", 7, 0), ("r2", 0, 0), ("r3", 8, 8), ("r4", 8, 8), ("r5", 10, 8),
    ]  # fmt: skip
    assert table.left_out == {"no block ids": 1}
    assert "The length of 2 requests is unknown" in table.note
    assert Reuse(trace).curve().note == table.note


@pytest.mark.parametrize("length", [None, 1, 8, 400, 2**31 - 1])
def test_every_id_counts_whatever_the_lengths_promise(tmp_path, length):
    trace = read_lists(tmp_path, [[1, 2], [1, 2], [1, 3]], [length] * 3)
    assert analysis.reuse(trace)["blocks", "prefix_hits", "tokens"].rows() == [(6, 3, 24)]


def test_a_trace_with_no_reuse_gives_every_table():
    study = Reuse(make_trace([[1], [2]]))
    assert study.needed()["capacity_blocks", "of_ceiling"].rows() == [(0, None)] * 3
    assert study.curve()["hits"].to_list() == [0]
    assert study.time_to_reuse().row(0) == (0, *[None] * 6)
    assert study.prefixes().is_empty()
    assert study.ttl()["hits"].sum() == study.policies()["hits"].sum() == 0


def sizing_tables(study):
    sized = study.tiers(1, 2), *(study.engine(900, by) for by in (None, "model", "request"))
    return [study.curve(), study.needed(), study.policies(), study.working_set(), *sized]


def test_sizes_say_when_models_share_the_cache_and_files_share_no_ids():
    trace = make_trace([[1], [1], [1], [1]], model=list("abab"), source_file=[0, 1, 0, 1])
    study = Reuse(trace, kv_model=1000)
    assert study.needed(1)["capacity_blocks"][0] == 2
    for table in sizing_tables(study):
        assert "All 2 models share one cache" in table.note
        assert "within each of the 2 files" in table.note
        assert "at 1,000 bytes a token" in table.title
    assert all("2 files" in table.note for table in (study.totals(), study.ttl(), study.popularity()))
    alone = Reuse(trace.select(model="a"))
    assert alone.needed(1)["capacity_blocks"][0] == 1
    assert not any("one cache" in table.note or "files" in table.note for table in sizing_tables(alone))


def test_sizes_say_when_they_are_those_of_a_sample(samples):
    trace = traceio.read(samples / "qwen3-32b-buckets.jsonl")
    for table in sizing_tables(Reuse(trace.select(sample=0.3))):
        assert "The whole trace needs more" in table.note
        assert "Selected: " in table.note
    assert Reuse(trace).needed().note == ""


def test_the_engine_table_states_its_pool_and_unknown_outputs():
    trace = make_trace([[1], [1]], token_count=[4, 4], output_tokens=[5, None])
    note = Reuse(trace).engine("640 tokens", block_size=64).to_json()["note"]
    assert "10 blocks of 64 tokens" in note
    assert "output of 1 request is unknown" in note


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_trace_with_no_times_has_no_time_to_live(warmup):
    study = Reuse(replace(make_trace([[1]] * 3, seconds=[0] * 3), timed=False), warmup=warmup)
    for table in (study.ttl(), study.time_to_reuse(), study.working_set(), study.totals("day")):
        assert table.is_empty()
        assert "no arrival time" in table.note
    assert study.curve(1)["hits"][0] == 2


def test_a_model_name_that_looks_like_a_key_is_masked():
    key = "sk-" + "a1B2" * 8
    study = Reuse(make_trace([[1], [1]], model=[key, key]))
    for table in (study.totals("model"), study.totals("request"), study.prefixes(), study.engine(9, "model")):
        assert "masked" in table["model"][0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: Reuse(make_trace([None, []])), "no block ids"),
        (lambda t: Reuse(make_trace([None], block_size=None)), "no block ids"),
        (lambda t: Reuse(make_trace([[1, None]])), "holds a null"),
        (lambda t: Reuse("trace.jsonl"), "traceio.read"),
        (lambda t: Reuse(t, warmup=2), "leaves none"),
        (lambda t: Reuse(t, warmup=0.5), "warm-up must be a whole number"),
        (lambda t: Reuse(t, cache_block_size=6), "multiple, such as 16"),
        (lambda t: Reuse(t, cache_block_size=0), "multiple"),
        (lambda t: Reuse(t, kv_dtype="fp8"), "needs a model"),
        (lambda t: Reuse(t).curve("40GiB"), "--kv-model"),
        (lambda t: Reuse(t).curve([-1]), "not a cache size"),
        (lambda t: Reuse(t).curve([1.5]), "whole blocks"),
        (lambda t: Reuse(t).needed(90), "such as 0.9"),
        (lambda t: Reuse(t).ttl(float("nan")), "0 or more"),
        (lambda t: Reuse(t).ttl("soon"), "'soon' is not a duration"),
        (lambda t: Reuse(t).needed("0.9"), "not '0.9'"),
        (lambda t: Reuse(t).prefixes(2.5), "whole number"),
        (lambda t: Reuse(t).engine(9, block_size=2.5), "whole number"),
        (lambda t: Reuse(t).tiers(2**62, 2**62), "too large"),
        (lambda t: Reuse(t).engine(1), "at least 2"),
        (lambda t: Reuse(t).engine(9, block_size=0), "1 or more, not 0"),
        (lambda t: Reuse(t).working_set("model"), "per period"),
        (lambda t: Reuse(t).published(), "no reused_buckets"),
        (lambda t: Reuse(t).totals("colour"), "Cannot group by"),
        (lambda t: analysis.reuse(t, table="tiers"), "analysis.Reuse"),
        (lambda t: analysis.reuse(t, "model", table="curve"), "cannot be grouped"),
    ],
)
def test_bad_usage_is_explained(call, message):
    with pytest.raises(TraceError, match=message):
        call(make_trace([[1], [1]]))


def test_the_publishers_figure_is_compared_in_file_order(tmp_path):
    trace = traceio.read(reuse_file(tmp_path / "a-bucket-reuse.jsonl"))
    study = Reuse(trace, cache_block_size=64, warmup=5)
    assert trace.quality.duplicates == 1
    assert (study.published().height, study.published().used) == (0, 62)
    table = Reuse(traceio.read(reuse_file(tmp_path / "b-bucket-reuse.jsonl", wrong=[7]))).published()
    assert table["id", "source_row", "difference"].rows() == [("r7", 7, -1)]
    with pytest.raises(TraceError, match="no selection"):
        Reuse(trace.select(since="2025-08-01T00:10:00Z")).published()


def test_ids_of_different_files_never_match(tmp_path):
    row = {"timestamp": 0, "input_length": 1000, "output_length": 1, "hash_ids": [1, 2]}
    files = [write_rows(tmp_path / f"{name}.jsonl", [row]) for name in "ab"]
    assert analysis.reuse(traceio.read(files))["blocks", "bucket_hits", "prefix_hits"].rows() == [(4, 0, 0)]


def test_what_duplicates_add(samples):
    path = samples / "qwen3-32b-buckets.jsonl"
    trace = traceio.read(path)
    without, kept, added = Reuse(trace).duplicates().iter_rows(named=True)
    assert without["prefix_hits"] == analysis.reuse(trace)["prefix_hits"][0]
    assert kept["prefix_hits"] == analysis.reuse(traceio.read(path, keep_duplicates=True))["prefix_hits"][0]
    assert added["requests"] == trace.quality.duplicates > 0
    assert added["prefix_hits"] == added["blocks"] > 0
    with pytest.raises(TraceError, match="without --keep-duplicates"):
        Reuse(traceio.read(path, keep_duplicates=True)).duplicates()
    assert Reuse(make_trace([[1], [1]])).duplicates()["prefix_hits"].to_list() == [1, 1, 0]


def test_the_real_mooncake_conversation_trace(real_traces):
    trace = traceio.read(real_traces / "mooncake/conversation_trace.jsonl")
    row = analysis.reuse(trace).row(0, named=True)
    assert (row["requests"], row["blocks"], row["prefix_hits"]) == (12_031, 288_500, 105_710)
    assert round(row["prefix_token_rate"], 4) == 0.3736
    requests = [(0, ids) for ids in trace.requests.select("block_ids").collect().to_series().to_list()]
    assert Reuse(trace).curve(5000)["hits"][0] == sum(twins.lru(requests, 5000))
