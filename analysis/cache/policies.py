"""Each request's hits in a cache of one size, under LRU, FIFO, the offline optimum and vLLM's own rules."""

from __future__ import annotations

import heapq

import numpy as np

from analysis.cache.blocks import Array, Blocks
from analysis.cache.tree import Tree
from traceio.common.jit import kernel

_NONE = -1
_BEFORE, _AFTER = 0, 1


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
    blocks: Blocks, numbers: Array, distinct: int, id_tokens: int,
    prompts: Array, outputs: Array, block_size: int, num_blocks: int,
) -> Array:  # fmt: skip
    """What `analysis.EngineCache` gives for prompts in which each id stands for `id_tokens` tokens.

    A request that needs more blocks than the pool has could not run: it gets -1 and changes nothing.
    """
    needs = -(-(prompts + outputs - 1) // block_size)
    usable = min(num_blocks - 1, int(needs.sum()))  # a larger pool never fills
    per_id = -(-id_tokens // block_size)
    oldest = np.full(distinct * per_id, _NONE, np.int32 if usable < 2**31 else np.int64)
    cached = np.zeros(len(blocks), np.int64)
    _engine(
        numbers, blocks.starts, blocks.ends, id_tokens, prompts, outputs, block_size, usable, oldest, cached
    )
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
    numbers: Array, starts: Array, ends: Array, id_tokens: int, prompts: Array, outputs: Array,
    block_size: int, usable: int, oldest: Array, cached: Array,
) -> None:  # fmt: skip
    """The free queue is a ring whose head is an extra last element. The copies of each name are a ring too.

    An engine block is named by the trace block that holds its last token and by its place within that one.
    """
    head, per_id = usable, -(-id_tokens // block_size)
    queue, copies = np.empty((usable + 1, 2), np.int64), np.empty((usable, 2), np.int64)
    names, held = np.empty(usable, np.int64), np.empty(usable, np.int64)
    queue[head, _BEFORE] = queue[head, _AFTER] = head
    for block in range(usable):
        _link_before(queue, head, block)
        names[block] = _NONE

    for request in range(len(starts)):
        prompt = prompts[request]
        if prompt == 0:
            continue
        computed = prompt + outputs[request] - 1
        needed = -(-computed // block_size)
        if needed > usable:
            cached[request] = _NONE
            continue
        named = min(prompt, (ends[request] - starts[request]) * id_tokens) // block_size
        hits = 0
        for index in range(needed):
            name = _NONE
            if index < named:
                position, offset = divmod((index + 1) * block_size - 1, id_tokens)
                name = numbers[starts[request] + position] * per_id + offset // block_size
            if name != _NONE and hits == index < (prompt - 1) // block_size and oldest[name] != _NONE:
                block = oldest[name]
                hits += 1
            else:
                block = queue[head, _AFTER]
                if names[block] != _NONE:
                    if oldest[names[block]] == block:
                        oldest[names[block]] = (
                            _NONE if copies[block, _AFTER] == block else copies[block, _AFTER]
                        )
                    _unlink(copies, block)
                names[block] = name
                if name != _NONE:
                    if oldest[name] == _NONE:
                        oldest[name] = copies[block, _BEFORE] = copies[block, _AFTER] = block
                    else:
                        _link_before(copies, np.int64(oldest[name]), block)
            _unlink(queue, block)
            held[index] = block
        cached[request] = hits * block_size

        for index in range(needed - 1, -1, -1):
            partial = (index + 1) * block_size > computed
            _link_before(queue, queue[head, _AFTER] if partial else head, held[index])


@kernel
def _link_before(ring: Array, place: int | np.int64, block: int) -> None:
    before = ring[place, _BEFORE]
    ring[block, _BEFORE], ring[block, _AFTER] = before, place
    ring[before, _AFTER] = ring[place, _BEFORE] = block


@kernel
def _unlink(ring: Array, block: int) -> None:
    before, after = ring[block, _BEFORE], ring[block, _AFTER]
    ring[before, _AFTER], ring[after, _BEFORE] = after, before
