"""Kernels that look at ids alone, wherever they stand: bucket reuse, popularity and coarser blocks.

Hash tables here only find a slot. The ids themselves are always compared, so nothing rests on a hash.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from analysis.cache.blocks import Array, Blocks
from traceio.common.jit import kernel

_SLOT_BYTES = 9  # a key and its flag


def bucket_hits(blocks: Blocks, prefix_hits: Array) -> tuple[Array, Array]:
    """For each request, how many of its ids an earlier request held, and whether its last id is one."""
    hits, last = np.zeros(len(blocks), np.int64), np.zeros(len(blocks), np.bool_)
    scratch = np.empty(blocks.lengths.max(initial=0), np.int64)
    for members, size, lowest, keys, used in _scopes(blocks, prefix_hits, payload_bytes=1 / 8):
        seen = np.zeros(size // 8 + 1, np.uint8)
        _bucket_hits(
            blocks.ids, blocks.starts, blocks.ends, prefix_hits, members,
            lowest, keys, used, seen, scratch, hits, last,
        )  # fmt: skip
    return hits, last


def popularity(blocks: Blocks, prefix_hits: Array, first: int) -> Array:
    """Element k is the number of ids that exactly k requests hold, among the requests from `first` on."""
    histogram = np.zeros(len(blocks) + 1, np.int64)
    for members, size, lowest, keys, used in _scopes(blocks, prefix_hits, payload_bytes=8):
        tally = np.zeros((size, 2), np.int32)
        scored = members[members >= first]
        _popularity(blocks.ids, blocks.starts, blocks.ends, scored, lowest, keys, used, tally, histogram)
    histogram[0] = 0
    return histogram


def coarsen(blocks: Blocks, factor: int) -> Blocks:
    """Give each `factor` consecutive ids one id. A shorter last group equals only the same short group."""
    lengths = -(-blocks.lengths // factor)
    total = int(lengths.sum())
    dtype = np.int32 if total < 2**31 else np.int64
    ids, table = np.empty(total, dtype), np.zeros(total * 5 // 4 + 1, dtype)
    _coarsen(blocks.ids, blocks.starts, blocks.ends, factor, table, np.empty(total + 1, np.int64), ids)
    return Blocks.of(ids, lengths, blocks.scopes)


def _scopes(
    blocks: Blocks, prefix_hits: Array, payload_bytes: float
) -> Iterator[tuple[Array, int, int, Array, Array]]:
    """For each scope: its requests, and the smaller of two ways to give every id a slot of its own.

    With no keys an id's slot is its distance from the lowest id; else the slots are those of a hash table.
    """
    if not len(blocks.ids):
        return
    lowest = int(blocks.ids.min())
    span = int(blocks.ids.max()) - lowest + 1
    order = np.argsort(blocks.scopes, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(blocks.scopes[order])) + 1):
        # An id inside a prefix hit has been seen before, so the other ids bound the distinct ones.
        slots = int((blocks.lengths[members] - prefix_hits[members]).sum()) * 4 // 3 + 1
        if span * payload_bytes <= slots * (_SLOT_BYTES + payload_bytes):
            yield members, span, lowest, np.empty(0, np.int64), np.empty(0, np.bool_)
        else:
            yield members, slots, lowest, np.empty(slots, np.int64), np.zeros(slots, np.bool_)


@kernel
def mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return value ^ (value >> np.uint64(32))


@kernel
def _find_slots(
    ids: Array, start: int, end: int, lowest: int, keys: Array, used: Array, slots: Array
) -> None:
    if len(keys) == 0:
        listed = ids[start:end]  # indices that count from 0 need no check for a negative one
        for index in range(len(listed)):
            slots[index] = listed[index] - lowest
        return
    for at in range(start, end):
        slot = np.int64(mix(np.uint64(ids[at])) % np.uint64(len(keys)))
        while used[slot] and keys[slot] != ids[at]:
            slot = slot + 1 if slot + 1 < len(keys) else np.int64(0)
        used[slot], keys[slot] = True, ids[at]
        slots[at - start] = slot


@kernel
def _bucket_hits(
    ids: Array, starts: Array, ends: Array, prefix_hits: Array, members: Array,
    lowest: int, keys: Array, used: Array, seen: Array, slots: Array, hits: Array, last: Array,
) -> None:  # fmt: skip
    for request in members:
        start = starts[request] + prefix_hits[request]
        _find_slots(ids, start, ends[request], lowest, keys, used, slots)
        total = prefix_hits[request]
        hit = 1 if total else 0
        # All are looked up before any is marked: an id repeated within one request is not reuse.
        for index in range(ends[request] - start):
            hit = (seen[np.uint64(slots[index] >> 3)] >> (slots[index] & 7)) & 1
            total += hit
        for index in range(ends[request] - start):
            seen[np.uint64(slots[index] >> 3)] |= 1 << (slots[index] & 7)
        hits[request], last[request] = total, hit


@kernel
def _popularity(
    ids: Array, starts: Array, ends: Array, members: Array,
    lowest: int, keys: Array, used: Array, tally: Array, histogram: Array,
) -> None:  # fmt: skip
    """A row of `tally` holds how many requests list the id, and one more than the last of them."""
    slots = np.empty(1024, np.int64)
    for request in members:
        for start in range(starts[request], ends[request], len(slots)):
            end = min(start + len(slots), ends[request])
            _find_slots(ids, start, end, lowest, keys, used, slots)
            for slot in slots[: end - start]:
                if tally[slot, 1] != request + 1:
                    tally[slot, 0] += 1
                    tally[slot, 1] = request + 1
    for slot in range(len(tally)):
        if tally[slot, 0]:
            histogram[tally[slot, 0]] += 1


@kernel
def _coarsen(
    ids: Array, starts: Array, ends: Array, factor: int, table: Array, origins: Array, coarse: Array
) -> None:
    """New ids count from 1. `origins` packs where each first occurred with how many ids it spans."""
    filled = issued = 0
    for request in range(len(starts)):
        for start in range(starts[request], ends[request], factor):
            size = min(factor, ends[request] - start)
            mixed = np.uint64(size)
            for offset in range(size):
                mixed = mix(mixed + np.uint64(ids[start + offset]))
            slot = np.int64(mixed % np.uint64(len(table)))
            while table[slot]:
                origin, spare = divmod(origins[table[slot]], factor)
                if spare == size - 1:
                    offset = 0
                    while offset < size and ids[origin + offset] == ids[start + offset]:
                        offset += 1
                    if offset == size:
                        break
                slot = slot + 1 if slot + 1 < len(table) else np.int64(0)
            if not table[slot]:
                issued += 1
                table[slot], origins[issued] = issued, start * factor + size - 1
            coarse[filled] = table[slot]
            filled += 1
