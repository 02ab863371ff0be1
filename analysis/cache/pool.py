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
        ("private", "i8"),
        ("id_tokens", "i4"),
        ("listed", "i4"),
        ("held", "i4"),  # blocks
        ("full", "i4"),  # of those, how many have a name
        ("last", "i4"),  # its hold on the last of them
    ],
    align=True,
)
# `before` and `after` are a ring for each cache's free queue. `older` and `newer` are a ring for each slot of
# the table, in the order of naming, so a search meets the oldest copy first.
_BLOCK = np.dtype(
    [("name", "i8"), *((field, "i4") for field in ("holders", "before", "after", "older", "newer"))],
    align=True,
)
_HOLD = np.dtype([("block", "i4"), ("previous", "i4")])
# `room` counts the blocks that hold nothing. They are alike and always at the front of the free queue.
_CACHE = np.dtype([(field, "i8") for field in ("room", "queued", "overdrawn", "first_slot", "mask")])
_STOCK = np.dtype([(field, "i8") for field in ("new_block", "spare_block", "new_hold", "spare_hold")])
_PARTIAL, _UNLISTED = 0, -1
_MOST_ENTRIES = 2**31 - 1
_MOST_SLOTS = 2**28


class Pool(NamedTuple):
    block_size: int
    numbers: Array  # for each listed id, a number from 0 that stands for the whole prefix up to it
    blocks: Array  # 0 is no block, and 1 + c is the head of cache c's free queue
    holds: Array  # 0 is no hold
    table: Array
    caches: Array
    stock: Array

    @classmethod
    def of(cls, block_size: int, numbers: Array, sizes: Sequence[int], blocks: int, holds: int) -> Pool:
        """Caches of these usable sizes, with space for `blocks` in all, and for `holds` on them at a time."""
        if max(blocks + len(sizes), holds) >= _MOST_ENTRIES:
            raise TraceError("The caches would hold over 2^31 blocks. Use fewer requests, or smaller caches.")
        caches = np.zeros(len(sizes), _CACHE)
        slots = np.array([min(2 << int(size).bit_length(), _MOST_SLOTS) for size in sizes])
        caches["room"], caches["mask"], caches["first_slot"] = sizes, slots - 1, np.cumsum(slots) - slots
        heads = np.arange(1, 1 + len(sizes))
        entries = np.zeros(1 + len(sizes) + blocks, _BLOCK)
        entries["before"][heads] = entries["after"][heads] = heads
        stock = np.array([(1 + len(sizes), 0, 1, 0)], _STOCK)
        table = np.zeros(slots.sum(), np.int32)
        return cls(block_size, numbers, entries, np.zeros(1 + holds, _HOLD), table, caches, stock)

    def with_space(self, more: int) -> Pool:
        """The same pool, sure to have space for `more` new blocks and holds."""
        _, _, blocks, holds, _, _, (stock,) = self
        if stock["new_block"] + more > len(blocks):
            blocks = np.concatenate([blocks, np.zeros(len(blocks) + more, _BLOCK)], dtype=_BLOCK)
        if stock["new_hold"] + more > len(holds):
            holds = np.concatenate([holds, np.zeros(len(holds) + more, _HOLD)])
        return self._replace(blocks=blocks, holds=holds)


@step
def free_blocks(pool: Pool, cache: int) -> int:
    return pool.caches[cache]["room"] + pool.caches[cache]["queued"]


@step
def look_up(pool: Pool, cache: int, claim: Record, most: int) -> tuple[int, int]:
    """How many of the first `most` blocks hit, and how many of those hits now count as free."""
    hits = idle = 0
    while hits < most:
        block = _find(pool, cache, _name(pool, claim, hits))
        if not block:
            break
        hits += 1
        idle += pool.blocks[block]["holders"] == 0
    return hits, idle


@step
def take_hits(pool: Pool, cache: int, claim: Record, most: int) -> int:
    """Hold what `look_up` would find, for a claim that holds nothing yet. Gives the hits."""
    while claim["held"] < most:
        block = _find(pool, cache, _name(pool, claim, claim["held"]))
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
    state, stock = pool.caches[cache], pool.stock[0]
    while claim["held"] < count:
        if state["room"] <= 0 and state["queued"]:
            _evict(pool, cache)
        elif state["room"] <= 0:
            state["overdrawn"] += 1
        state["room"] -= 1
        block = stock["spare_block"]
        if block:
            stock["spare_block"] = pool.blocks[block]["after"]
        else:
            block = stock["new_block"]
            stock["new_block"] += 1
        _hold(pool, claim, block)


@step
def fill(pool: Pool, cache: int, claim: Record, count: int) -> None:
    """The first `count` blocks are full, so they get their names and can be hit."""
    hold = claim["last"]
    for index in range(claim["held"] - 1, claim["full"] - 1, -1):
        if index < count:
            _enter_table(pool, cache, pool.holds[hold]["block"], _name(pool, claim, index))
        hold = pool.holds[hold]["previous"]
    claim["full"] = max(claim["full"], count)


@step
def release(pool: Pool, cache: int, claim: Record) -> None:
    """Let go of every block, the last one first."""
    state, stock, blocks = pool.caches[cache], pool.stock[0], pool.blocks
    head = 1 + cache
    while claim["last"]:
        hold = claim["last"]
        block = pool.holds[hold]["block"]
        claim["last"] = pool.holds[hold]["previous"]
        pool.holds[hold]["previous"], stock["spare_hold"] = stock["spare_hold"], hold
        blocks[block]["holders"] -= 1
        if blocks[block]["name"] == _PARTIAL:
            _make_spare(pool, cache, block)
        elif not blocks[block]["holders"]:
            tail = blocks[head]["before"]
            blocks[block]["before"], blocks[block]["after"] = tail, head
            blocks[tail]["after"] = blocks[head]["before"] = block
            state["queued"] += 1
    claim["held"] = claim["full"] = 0
    while state["room"] < 0 and state["queued"]:
        _evict(pool, cache)


@step
def grow(pool: Pool, cache: int, claim: Record, tokens: int) -> None:
    """Hold and fill the blocks of this many computed tokens."""
    allocate(pool, cache, claim, -(-tokens // pool.block_size))
    fill(pool, cache, claim, tokens // pool.block_size)


@step
def _name(pool: Pool, claim: Record, index: int) -> int:
    """A listed block is named by the id that holds its last token, and by its place within that id."""
    size, id_tokens = pool.block_size, claim["id_tokens"]
    if index >= claim["listed"]:
        return -claim["private"] - index - 1 if claim["private"] else _UNLISTED
    if id_tokens == size:
        return 1 + pool.numbers[claim["start"] + index]
    position, offset = divmod((index + 1) * size - 1, id_tokens)
    return 1 + pool.numbers[claim["start"] + position] * -(-id_tokens // size) + offset // size


@step
def _find(pool: Pool, cache: int, name: int) -> int:
    state = pool.caches[cache]
    block = oldest = pool.table[state["first_slot"] + (name & state["mask"])]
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
    slot = state["first_slot"] + (name & state["mask"])
    oldest = pool.table[slot]
    if oldest:
        newest = pool.blocks[oldest]["older"]
        entry["older"], entry["newer"] = newest, oldest
        pool.blocks[newest]["newer"] = pool.blocks[oldest]["older"] = block
    else:
        pool.table[slot] = entry["older"] = entry["newer"] = block


@step
def _evict(pool: Pool, cache: int) -> None:
    state, block = pool.caches[cache], pool.blocks[1 + cache]["after"]
    entry = pool.blocks[block]
    _leave_queue(pool, cache, block)
    if entry["name"] != _UNLISTED:
        slot = state["first_slot"] + (entry["name"] & state["mask"])
        older, newer = entry["older"], entry["newer"]
        if pool.table[slot] == block:
            pool.table[slot] = 0 if newer == block else newer
        pool.blocks[older]["newer"], pool.blocks[newer]["older"] = newer, older
    entry["name"] = _PARTIAL
    _make_spare(pool, cache, block)


@step
def _make_spare(pool: Pool, cache: int, block: int) -> None:
    stock = pool.stock[0]
    pool.blocks[block]["after"], stock["spare_block"] = stock["spare_block"], block
    pool.caches[cache]["room"] += 1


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
