"""Each fast kernel equals its plain twin on seeded random traces."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from analysis.cache import buckets, policies, queues
from analysis.cache.blocks import Blocks, flatten
from analysis.cache.curve import Curve
from analysis.cache.tree import build_tree, number_blocks
from tests.analysis.cache import twins

ROOT = Path(__file__).parents[3]
SEEDS = range(60)
CAPACITIES = (0, 1, 2, 3, 5, 8, 13, 30, 70, 10**12)


def prepared(requests):
    column = pl.Series("block_ids", [ids for _, ids in requests], pl.List(pl.Int64))
    ids, lengths = flatten([column.to_frame()])
    blocks = Blocks.of(ids, lengths.to_numpy(), np.array([scope for scope, _ in requests]))
    return blocks, build_tree(blocks)


@pytest.fixture(scope="module")
def cases():
    traces = [twins.random_requests(seed) for seed in SEEDS]
    return [(requests, *prepared(requests)) for requests in traces]


def test_the_random_traces_hold_the_awkward_cases(cases):
    lists = [ids for requests, _, _ in cases for _, ids in requests]
    assert [] in lists
    assert any(len(set(ids)) < len(ids) for ids in lists)
    assert max(map(len, lists)) > 30
    assert {str(blocks.ids.dtype) for _, blocks, _ in cases} == {"int32", "int64"}


def test_prefix_hits_and_whole_repeats(cases):
    for requests, _, tree in cases:
        assert tree.hits.tolist() == twins.lru(requests)
        assert tree.repeats.tolist() == twins.repeats(requests)


def test_lru_for_each_request(cases):
    for requests, _, tree in cases:
        for capacity in CAPACITIES:
            assert policies.lru_hits(tree, capacity).tolist() == twins.lru(requests, capacity)


def test_the_curve_at_every_capacity(cases):
    for requests, _, tree in cases[:12]:
        curve = Curve(tree.runs["above"], tree.runs["length"], np.zeros(len(tree.runs), int), 1)
        expected = [sum(twins.lru(requests, capacity)) for capacity in range(curve.saturation + 3)]
        assert curve.hits(np.arange(len(expected))).tolist() == expected
        assert expected.index(sum(twins.lru(requests))) == curve.saturation
        for hits in range(0, expected[-1] + 1, 7):
            assert curve.reaching(hits) == next(n for n, total in enumerate(expected) if total >= hits)


def test_bucket_hits(cases):
    for requests, blocks, tree in cases:
        hits, last = buckets.bucket_hits(blocks, tree.hits)
        flags = twins.bucket_flags(requests)
        assert hits.tolist() == [sum(row) for row in flags]
        assert last.tolist() == [any(row[-1:]) for row in flags]


def test_popularity(cases):
    for (requests, blocks, tree), first in zip(cases, [0, 20] * 30, strict=True):
        histogram = buckets.popularity(blocks, tree.hits, first)
        assert {k: n for k, n in enumerate(histogram) if n} == twins.popularity(requests[first:])


@pytest.mark.parametrize("factor", [2, 4, 50])
def test_coarser_ids_are_equal_exactly_when_their_groups_are(cases, factor):
    for requests, blocks, _ in cases:
        coarse, expected = buckets.coarsen(blocks, factor), twins.coarsen(requests, factor)
        names = {}
        assert coarse.ids.tolist() == [
            names.setdefault(g, len(names) + 1) for _, ids in expected for g in ids
        ]
        assert coarse.lengths.tolist() == [len(ids) for _, ids in expected]


@pytest.mark.parametrize(
    ("kernel", "twin"),
    [(policies.fifo_hits, twins.fifo), (queues.lfu_hits, twins.lfu), (queues.s3fifo_hits, twins.s3fifo)],
)
def test_policies_with_queues(cases, kernel, twin):
    for requests, blocks, tree in cases:
        numbered = number_blocks(blocks, tree)
        for capacity in CAPACITIES:
            assert kernel(blocks, *numbered, capacity).tolist() == twin(requests, capacity)


def test_the_offline_optimum(cases):
    for requests, _, tree in cases[:30]:
        for capacity in (0, 1, 3, 8, 30):
            hits = policies.optimal_hits(tree, capacity)
            assert hits.tolist() == twins.optimal(requests, capacity)
            assert hits.sum() >= max(sum(twins.lru(requests, capacity)), sum(twins.fifo(requests, capacity)))


@pytest.mark.parametrize("block_size", [1, 2, 3, 4, 6, 8])
def test_the_engine_kernel(cases, block_size):
    rng = random.Random(block_size)
    for requests, blocks, tree in cases:
        prompts = [len(ids) and len(ids) * 4 + rng.choice([0, 0, 0, -1, -3, 2]) for _, ids in requests]
        outputs = [rng.choice([1, 1, 2, 9]) for _ in requests]
        num_blocks = rng.choice([2, 60 // block_size, 150 // block_size, 10**9])
        got = policies.engine_cached(
            blocks,
            number_blocks(blocks, tree)[0],
            4,
            np.array(prompts),
            np.array(outputs),
            block_size,
            num_blocks,
        )
        expected = twins.engine(requests, 4, prompts, outputs, block_size, num_blocks)
        assert [None if n < 0 else n for n in got] == expected


def test_more_runs_than_were_first_given_room():
    # Visiting the leaves of a binary tree in bit-reversed order gives every level its own owner.
    requests = [(0, [int(bit) for bit in reversed(f"{n % 128:07b}")]) for n in range(640)]
    _, tree = prepared(requests)
    assert len(tree.runs) > 4 * len(requests)
    assert policies.lru_hits(tree, 200).tolist() == twins.lru(requests, 200)


@pytest.mark.parametrize("expected", [0, 3, 100])
def test_ids_widen_when_a_late_batch_needs_it(expected):
    lists = [[1, 2], None, [], [3], [2**40, -4], [5]]
    ids, lengths = flatten(pl.DataFrame({"block_ids": lists}).iter_slices(2), expected)
    assert ids.tolist() == [1, 2, 3, 2**40, -4, 5]
    assert lengths.to_list() == [2, None, 0, 1, 2, 1]


def test_kernels_are_cached_where_neither_the_install_nor_home_can_be_written(tmp_path):
    # A plain file in a folder's place stops root too, which permissions would not.
    shutil.copytree(ROOT / "analysis", tmp_path / "analysis", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "analysis/cache/__pycache__").touch()
    (tmp_path / "home").touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    env |= {"HOME": str(tmp_path / "home"), "NUMBA_DEBUG_CACHE": "1"}

    def compile_with(cache):
        code = "import numpy; from analysis.cache.buckets import mix; mix(numpy.uint64(1))"
        environment = env | {"DATASYS_TRACE_CACHE": str(tmp_path / cache)}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout

    assert b"data saved" in compile_with("cache")
    assert b"data loaded" in compile_with("cache")
    assert compile_with("home/cache") == b""
