"""Each request's hits in a cache of one size, under LRU, FIFO, the offline optimum and vLLM's own rules."""

from __future__ import annotations

import heapq

import numpy as np

from analysis.cache.blocks import Array, Blocks
from analysis.cache.pool import CLAIM, Pool, free_blocks, grow, release, take_hits
from analysis.cache.tree import Tree
from traceio.common.jit import kernel

_NONE = -1


def lru_hits(tree: Tree, capacity: int) -> Array:
    held = np.clip(capacity - tree.runs["above"], 0, tree.runs["length"])
    return np.bincount(tree.runs["request"], held, len(tree.hits)).astype(np.int64)


def fifo_hits(blocks: Blocks, numbers: Array, distinct: int, capacity: int) -> Array:
    """After a request its missing blocks join the queue, the first one last. Others keep their place."""
    hits = np.zeros(len(blocks), np.int64)
    _fifo(numbers, blocks.starts, blocks.ends, capacity, np.zeros(distinct, np.int64), hits)
    return hits


def optimal_hits(tree: Tree, capacity: int) -> Array:
    """After a request the blocks needed last go, its own too, the deepest first among equals."""
    runs = tree.runs
    hits = np.zeros(len(tree.hits), np.int64)
    _optimal(runs, np.argsort(runs["owner"]), capacity, hits)
    return hits


def engine_cached(
    blocks: Blocks, numbers: Array, id_tokens: int,
    prompts: Array, outputs: Array, block_size: int, num_blocks: int,
) -> Array:  # fmt: skip
    """What `analysis.EngineCache` gives for prompts in which each id stands for `id_tokens` tokens.

    A request that needs more blocks than the pool has could not run: it gets -1 and changes nothing.
    """
    needs = -(-(prompts + outputs - 1) // block_size)
    usable = min(num_blocks - 1, int(needs.sum()))  # a larger pool never fills
    pool = Pool.of(block_size, numbers, [usable], usable, int(needs.max(initial=0, where=needs <= usable)))
    claims, cached = np.zeros(1, CLAIM), np.zeros(len(blocks), np.int64)
    claims["id_tokens"] = id_tokens
    _engine(pool, claims, blocks.starts, blocks.ends, prompts, outputs, cached)
    return cached


@kernel
def _fifo(numbers: Array, starts: Array, ends: Array, capacity: int, joined: Array, hits: Array) -> None:
    """`joined` is each block's place in the order of all insertions, so the cache is the last `capacity`."""
    inserted = 0
    for request in range(len(starts)):
        evicted = max(inserted - capacity, 0)
        first_miss = ends[request]
        for at in range(ends[request] - 1, starts[request] - 1, -1):
            if joined[numbers[at]] <= evicted:
                inserted += 1
                joined[numbers[at]] = inserted
                first_miss = at
        hits[request] = first_miss - starts[request]


@kernel
def _optimal(runs: Array, by_owner: Array, capacity: int, kept: Array) -> None:
    """`kept[r]` counts the cached blocks whose next use is request r.

    They lie along r's path and go deepest first, and a parent is never needed later than its child, so the
    count says which they are and all that remain are hits. Blocks never needed again go first, so they are
    left out.
    """
    latest = [np.int64(0)]  # a heap of negated requests; the first request never has hits
    size = index = 0
    for request in range(len(kept)):
        size -= kept[request]
        while index < len(runs) and runs[by_owner[index]]["owner"] == request:
            run = runs[by_owner[index]]
            if kept[run["request"]] == 0:
                heapq.heappush(latest, -np.int64(run["request"]))
            kept[run["request"]] += run["length"]
            size += run["length"]
            index += 1
        while size > capacity:
            victim = -latest[0]
            dropped = min(kept[victim], size - capacity)
            kept[victim] -= dropped
            size -= dropped
            if kept[victim] == 0:
                heapq.heappop(latest)


@kernel
def _engine(
    pool: Pool, claims: Array, starts: Array, ends: Array, prompts: Array, outputs: Array, cached: Array
) -> None:
    claim, size, usable = claims[0], pool.block_size, free_blocks(pool, 0)
    for request in range(len(starts)):
        prompt = prompts[request]
        computed = prompt + outputs[request] - 1
        if prompt and computed > usable * size:
            cached[request] = _NONE
        elif prompt:
            claim["start"] = starts[request]
            claim["listed"] = min(prompt, (ends[request] - starts[request]) * claim["id_tokens"]) // size
            cached[request] = take_hits(pool, 0, claim, (prompt - 1) // size) * size
            grow(pool, 0, claim, computed)
            release(pool, 0, claim)
