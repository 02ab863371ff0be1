"""vLLM's block pool, compiled, to be stepped: look up, take the hits, allocate, fill, release.

`EngineCache` states the rules and is the plain oracle. One `Pool` holds any number of caches, such as those
of a fleet, which share no block. Everything starts as zeros, so room that is never used costs no memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from traceio.common.errors import TraceError
from traceio.common.jit import step

Record = Any  # one element of a structured array, which kernels change in place

# A request's part in a cache. Its first `listed` blocks are named by its prefix numbers, each of which stands
# for `id_tokens` tokens. The rest are its own: named from `private` on, or never looked for where that is 0.
CLAIM = np.dtype(
    [
        ("start", "i8"),  # where its numbers begin
        ("first_name", "i8"),  # see `first_names`
        ("private", "i8"),
        ("id_tokens", "i8"),
        ("listed", "i4"),
        ("held", "i4"),  # blocks
        ("full", "i4"),  # of those, how many have a name
        ("last", "u4"),  # its hold on the last of them
    ],
    align=True,
)
# `before` and `after` are a ring for each cache's free queue. `older` and `newer` are a ring for each slot of
# the table, in the order of naming, so a search meets the oldest copy first.
# Links are unsigned, which spares each use a test for an index from the end.
_LINKS = [(field, "u4") for field in ("before", "after", "older", "newer")]
_BLOCK = np.dtype([("name", "i8"), ("holders", "i4"), *_LINKS], align=True)
_HOLD = np.dtype([("block", "u4"), ("previous", "u4")])
# `room` counts the blocks that hold nothing. They are alike and always at the front of the free queue.
_CACHE = np.dtype([(field, "i8") for field in ("room", "queued", "overdrawn", "first_slot", "mask")])
_STOCK = np.dtype([(field, "u4") for field in ("new_block", "spare_block", "new_hold", "spare_hold")])
_PARTIAL, _UNLISTED = 0, -1
_MOST_ENTRIES = 2**31 - 1


class Pool(NamedTuple):
    block_size: int
    numbers: Array  # for each listed id, a number from 0 that stands for the whole prefix up to it
    blocks: Array  # 0 is no block, and 1 + c is the head of cache c's free queue
    holds: Array  # 0 is no hold
    table: Array
    caches: Array
    stock: Array

    @classmethod
    def of(
        cls,
        block_size: int,
        numbers: Array,
        sizes: Sequence[int],
        blocks: int,
        holds: int,
        usual: int = 2**26,
    ) -> Pool:
        """Caches of these usable sizes, with space for `blocks` in all, and for `holds` on them at a time.

        A cache that comes to hold far more than the `usual` number of blocks is only slower to search.
        """
        if max(blocks + len(sizes), holds) >= _MOST_ENTRIES:
            raise TraceError("The caches would hold over 2^31 blocks. Use fewer requests, or smaller caches.")
        caches = np.zeros(len(sizes), _CACHE)
        slots = np.array([2 << int(min(size, usual)).bit_length() for size in sizes])
        caches["room"], caches["mask"], caches["first_slot"] = sizes, slots - 1, np.cumsum(slots) - slots
        heads = np.arange(1, 1 + len(sizes))
        entries = np.zeros(1 + len(sizes) + blocks, _BLOCK)
        entries["before"][heads] = entries["after"][heads] = heads
        stock = np.array([(1 + len(sizes), 0, 1, 0)], _STOCK)
        table = np.zeros(slots.sum(), np.uint32)
        return cls(int(block_size), numbers, entries, np.zeros(1 + holds, _HOLD), table, caches, stock)

    def with_space(self, more: int) -> Pool:
        """The same pool, sure to have space for `more` new blocks and holds."""
        _, _, blocks, holds, _, _, (stock,) = self
        if stock["new_block"] + more > len(blocks):
            blocks = np.concatenate([blocks, np.zeros(len(blocks) + more, _BLOCK)], dtype=_BLOCK)
        if stock["new_hold"] + more > len(holds):
            holds = np.concatenate([holds, np.zeros(len(holds) + more, _HOLD)])
        return self._replace(blocks=blocks, holds=holds)


def first_names(numbers: Array, id_tokens: Array, block_size: int) -> Array:
    """For claims whose ids differ in size: each size gets a range of names of its own."""
    sizes = np.unique(id_tokens).astype(np.int64)
    spans = (int(numbers.max(initial=0)) + 1) * -(-sizes // block_size)
    return (np.cumsum(spans) - spans)[np.searchsorted(sizes, id_tokens)]


@step
def free_blocks(pool: Pool, cache: int) -> int:
    return pool.caches[cache]["room"] + pool.caches[cache]["queued"]


@step
def look_up(pool: Pool, cache: int, claim: Record, first: int, stop: int) -> int:
    """Where the blocks that hit from `first` on end, at most at `stop`."""
    while first < stop and _find(pool, cache, block_name(pool, claim, first)):
        first += 1
    return first


@step
def held_hits(pool: Pool, cache: int, claim: Record, most: int) -> int:
    """How many hits among the first `most` blocks are held already, so that taking them uses no free one."""
    held = 0
    for index in range(most):
        block = _find(pool, cache, block_name(pool, claim, index))
        if pool.blocks[block]["holders"]:
            held += 1
        elif not block or pool.blocks[block]["newer"] == block:
            break  # no copy of it is held, so no block after it is
    return held


@step
def take_hits(pool: Pool, cache: int, claim: Record, most: int) -> int:
    """Hold the hits among the first `most` blocks, for a claim that holds nothing yet. Gives the hits."""
    while claim["held"] < most:
        block = _find(pool, cache, block_name(pool, claim, claim["held"]))
        if not block:
            break
        if not pool.blocks[block]["holders"]:
            _leave_queue(pool, cache, block)
        _hold(pool, claim, block)
    claim["full"] = claim["held"]
    return claim["held"]


@step
def allocate(pool: Pool, cache: int, claim: Record, count: int) -> None:
    """Hold `count` blocks in all. A cache with none free is overdrawn, until blocks are released."""
    for _ in range(claim["held"], count):
        _hold(pool, claim, _new_block(pool, cache))


@step
def fill(pool: Pool, cache: int, claim: Record, count: int) -> None:
    """The first `count` blocks are full, so they get their names and can be hit."""
    hold = claim["last"]
    for index in range(claim["held"] - 1, claim["full"] - 1, -1):
        if index < count:
            _enter_table(pool, cache, pool.holds[hold]["block"], block_name(pool, claim, index))
        hold = pool.holds[hold]["previous"]
    claim["full"] = max(claim["full"], count)


@step
def release(pool: Pool, cache: int, claim: Record) -> None:
    """Let go of every block, the last one first."""
    state, stock, hold = pool.caches[cache], pool.stock[0], claim["last"]
    while hold:
        block, previous = pool.holds[hold]["block"], pool.holds[hold]["previous"]
        if not previous:  # the whole chain becomes spare
            pool.holds[hold]["previous"], stock["spare_hold"] = stock["spare_hold"], claim["last"]
        hold, entry = previous, pool.blocks[block]
        entry["holders"] -= 1
        if entry["name"] == _PARTIAL:
            _make_spare(pool, cache, block)
        elif not entry["holders"]:
            _join_queue(pool, cache, block)
    claim["held"] = claim["full"] = claim["last"] = 0
    while state["room"] < 0 and state["queued"]:
        _make_spare(pool, cache, _evict(pool, cache))


@step
def grow(pool: Pool, cache: int, claim: Record, tokens: int) -> None:
    """Hold and fill the blocks of this many computed tokens."""
    full = tokens // pool.block_size
    fill(pool, cache, claim, min(full, claim["held"]))
    for index in range(claim["held"], -(-tokens // pool.block_size)):
        block = _new_block(pool, cache)
        _hold(pool, claim, block)
        if index < full:
            _enter_table(pool, cache, block, block_name(pool, claim, index))
    claim["full"] = max(claim["full"], full)


@step
def refresh(pool: Pool, cache: int, claim: Record, first: int, stop: int, add: bool) -> None:
    """For a cache whose blocks nobody holds: these become the last to go, the tail before the head."""
    for index in range(stop - 1, first - 1, -1):
        name = block_name(pool, claim, index)
        block = _find(pool, cache, name)
        if block:
            _leave_queue(pool, cache, block)
        elif add:
            block = _new_block(pool, cache)
            _enter_table(pool, cache, block, name)
        if block:
            _join_queue(pool, cache, block)


@step
def block_name(pool: Pool, claim: Record, index: int) -> int:
    """A listed block is named by the id that holds its last token, and by its place within that id."""
    size, id_tokens = pool.block_size, claim["id_tokens"]
    if index >= claim["listed"]:
        return -claim["private"] - index - 1 if claim["private"] else _UNLISTED
    if id_tokens == size:
        return 1 + claim["first_name"] + pool.numbers[claim["start"] + index]
    last = (index + 1) * size - 1
    position = _quotient(last, id_tokens)
    first = pool.numbers[claim["start"] + position] * _quotient(id_tokens + size - 1, size)
    return 1 + claim["first_name"] + first + _quotient(last - position * id_tokens, size)


@step
def _quotient(dividend: int, divisor: int) -> Any:
    """Of numbers that are not negative, which is faster to know."""
    return np.int64(np.uint64(dividend) // np.uint64(divisor))


@step
def _slot(state: Record, name: int) -> np.uint64:
    return np.uint64(state["first_slot"] + (name & state["mask"]))


@step
def _find(pool: Pool, cache: int, name: int) -> int:
    state = pool.caches[cache]
    block = oldest = pool.table[_slot(state, name)]
    while block and pool.blocks[block]["name"] != name:
        block = pool.blocks[block]["newer"]
        if block == oldest:
            return 0
    return block


@step
def _enter_table(pool: Pool, cache: int, block: int, name: int) -> None:
    state, entry = pool.caches[cache], pool.blocks[block]
    entry["name"] = name
    if name == _UNLISTED:
        return
    slot = _slot(state, name)
    oldest = pool.table[slot]
    if oldest:
        newest = pool.blocks[oldest]["older"]
        entry["older"], entry["newer"] = newest, oldest
        pool.blocks[newest]["newer"] = pool.blocks[oldest]["older"] = block
    else:
        pool.table[slot] = entry["older"] = entry["newer"] = block


@step
def _new_block(pool: Pool, cache: int) -> int:
    state, stock = pool.caches[cache], pool.stock[0]
    if state["room"] <= 0:
        if state["queued"]:
            return _evict(pool, cache)
        state["overdrawn"] += 1
    state["room"] -= 1
    block = stock["spare_block"]
    if block:
        stock["spare_block"] = pool.blocks[block]["after"]
    else:
        block = stock["new_block"]
        stock["new_block"] += 1
    return block


@step
def _evict(pool: Pool, cache: int) -> int:
    """Empty the block at the front of the free queue, and give it."""
    state, block = pool.caches[cache], pool.blocks[1 + cache]["after"]
    entry = pool.blocks[block]
    _leave_queue(pool, cache, block)
    if entry["name"] != _UNLISTED:
        slot = _slot(state, entry["name"])
        older, newer = entry["older"], entry["newer"]
        if pool.table[slot] == block:
            pool.table[slot] = 0 if newer == block else newer
        pool.blocks[older]["newer"], pool.blocks[newer]["older"] = newer, older
    entry["name"] = _PARTIAL
    return block


@step
def _make_spare(pool: Pool, cache: int, block: int) -> None:
    stock = pool.stock[0]
    pool.blocks[block]["after"], stock["spare_block"] = stock["spare_block"], block
    pool.caches[cache]["room"] += 1


@step
def _join_queue(pool: Pool, cache: int, block: int) -> None:
    head, entry = pool.blocks[1 + cache], pool.blocks[block]
    entry["before"], entry["after"] = head["before"], 1 + cache
    pool.blocks[head["before"]]["after"] = block
    head["before"] = block
    pool.caches[cache]["queued"] += 1


@step
def _leave_queue(pool: Pool, cache: int, block: int) -> None:
    before, after = pool.blocks[block]["before"], pool.blocks[block]["after"]
    pool.blocks[before]["after"], pool.blocks[after]["before"] = after, before
    pool.caches[cache]["queued"] -= 1


@step
def _hold(pool: Pool, claim: Record, block: int) -> None:
    stock = pool.stock[0]
    hold = stock["spare_hold"]
    if hold:
        stock["spare_hold"] = pool.holds[hold]["previous"]
    else:
        hold = stock["new_hold"]
        stock["new_hold"] += 1
    pool.holds[hold]["block"], pool.holds[hold]["previous"] = block, claim["last"]
    claim["last"] = hold
    claim["held"] += 1
    pool.blocks[block]["holders"] += 1
