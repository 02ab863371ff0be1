"""LFU and S3-FIFO, compiled. Both keep blocks in linked queues, so a use costs the same in any cache."""

from __future__ import annotations

import heapq

import numpy as np

from analysis.cache.blocks import Array, Blocks
from traceio.common.jit import kernel, step

_SMALL, _MAIN, _GHOST = 1, 2, 3  # S3-FIFO's queues; 0 is none
_MOST_CREDIT = 3


def lfu_hits(blocks: Blocks, numbers: Array, distinct: int, capacity: int) -> Array:
    """The block with the fewest uses since it came in goes, the oldest among equals. Own blocks go last."""
    hits, queues = np.zeros(len(blocks), np.int64), len(blocks) + 1
    uses, listed = np.zeros(distinct, np.int32), np.zeros(queues, np.bool_)
    _lfu(numbers, blocks.starts, blocks.ends, capacity, _links(distinct, queues), uses, listed, hits)
    return hits


def s3fifo_hits(blocks: Blocks, numbers: Array, distinct: int, capacity: int) -> Array:
    """A request's cached blocks gain credit. Then the others come in, the first one last."""
    hits = np.zeros(len(blocks), np.int64)
    if capacity:
        place, credit = np.zeros((2, distinct), np.int8)
        _s3fifo(numbers, blocks.starts, blocks.ends, capacity, _links(distinct, 4), place, credit, hits)
    return hits


def _links(distinct: int, queues: int) -> Array:
    """The older and the newer neighbour of each block. Queue q is a ring through the node `distinct + q`."""
    nodes = distinct + queues
    links = np.empty((nodes, 2), np.int32 if nodes < 2**31 else np.int64)
    links[distinct:] = np.arange(distinct, nodes)[:, None]
    return links


@step
def _append(links: Array, ring: int, block: int) -> None:
    newest = links[ring, 0]
    links[block, 0], links[block, 1] = newest, ring
    links[newest, 1] = links[ring, 0] = block


@step
def _remove(links: Array, block: int) -> None:
    older, newer = links[block, 0], links[block, 1]
    links[older, 1], links[newer, 0] = newer, older


@kernel
def _lfu(
    numbers: Array, starts: Array, ends: Array, capacity: int,
    links: Array, uses: Array, listed: Array, hits: Array,
) -> None:  # fmt: skip
    """There is a queue for each number of uses. Those that may hold a block are `listed` in a heap."""
    rings, others = len(uses), 0
    counts = [np.int64(0)]
    for request in range(len(starts)):
        start = starts[request]
        end = start + min(ends[request] - start, capacity)
        # A parent has at least its child's uses and is newer, so whatever is cached is a leading run.
        while start + hits[request] < end and uses[numbers[start + hits[request]]]:
            _remove(links, numbers[start + hits[request]])
            hits[request] += 1
        others -= hits[request]
        while others > capacity - (end - start):
            victim = links[rings + counts[0], 1]
            if victim >= rings:
                listed[heapq.heappop(counts)] = False
            else:
                _remove(links, victim)
                uses[victim] = 0
                others -= 1
        for at in range(end - 1, start - 1, -1):
            uses[numbers[at]] += 1
            count = np.int64(uses[numbers[at]])
            _append(links, rings + int(count), numbers[at])
            if not listed[count]:
                listed[count] = True
                heapq.heappush(counts, count)
        others += end - start


@step
def _move(links: Array, place: Array, sizes: Array, block: int, queue: int) -> None:
    if place[block]:
        _remove(links, block)
        sizes[place[block]] -= 1
    place[block] = queue
    if queue:
        _append(links, len(place) + queue, block)
        sizes[queue] += 1


@kernel
def _s3fifo(
    numbers: Array, starts: Array, ends: Array, capacity: int,
    links: Array, place: Array, credit: Array, hits: Array,
) -> None:  # fmt: skip
    rings, sizes = len(place), np.zeros(4, np.int64)
    main_size = capacity - max(capacity // 10, 1)
    missing = np.empty((ends - starts).max() if len(starts) else 0, numbers.dtype)
    for request in range(len(starts)):
        misses = 0
        for block in numbers[starts[request] : ends[request]]:
            if place[block] == _SMALL or place[block] == _MAIN:
                credit[block] = min(credit[block] + 1, _MOST_CREDIT)
                hits[request] += misses == 0
            else:
                missing[misses] = block
                misses += 1
        for block in missing[:misses][::-1]:
            queue = _MAIN if place[block] == _GHOST else _SMALL
            _move(links, place, sizes, block, 0)
            from_main = sizes[_MAIN] > main_size
            while sizes[_SMALL] + sizes[_MAIN] >= capacity:
                if from_main or not sizes[_SMALL]:
                    oldest = links[rings + _MAIN, 1]
                    _move(links, place, sizes, oldest, _MAIN if credit[oldest] else 0)
                    credit[oldest] = max(credit[oldest] - 1, 0)
                else:
                    oldest = links[rings + _SMALL, 1]
                    _move(links, place, sizes, oldest, _MAIN if credit[oldest] else _GHOST)
                    credit[oldest] = 0
            if sizes[_GHOST] > main_size:
                _move(links, place, sizes, links[rings + _GHOST, 1], 0)
            _move(links, place, sizes, block, queue)
