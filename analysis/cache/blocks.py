"""Every request's block ids in one flat array, which is what the kernels work on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.common.errors import TraceError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Blocks:
    """Request `i` lists `ids[starts[i]:ends[i]]`. Ids match only within one scope."""

    ids: Array  # int32 where every id fits, else int64
    starts: Array
    ends: Array
    scopes: Array  # int32, numbered from 0

    @classmethod
    def of(cls, ids: Array, lengths: Array, scopes: Array) -> Blocks:
        ends = np.cumsum(lengths, dtype=np.int64)
        return cls(ids, ends - lengths, ends, np.array(scopes, dtype=np.int32))

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def lengths(self) -> Array:
        return self.ends - self.starts

    def take(self, order: Array) -> Blocks:
        """The same requests in another order, sharing the ids."""
        return Blocks(self.ids, self.starts[order], self.ends[order], self.scopes[order])


def flatten(batches: Iterable[pl.DataFrame], expected: int = 0) -> tuple[Array, pl.Series]:
    """All ids in row order, and each row's count of them (null where it has no list).

    Each batch is narrowed on the way, so the column is never held whole beside the result. `expected` is a
    guess at the number of ids: room made at once gets large pages, and is not zeroed first.
    """
    narrow = np.iinfo(np.int32)
    ids: Array = np.empty(expected, dtype=np.int32)
    filled = 0
    lengths = [pl.Series(dtype=pl.UInt32)]
    for batch in batches:
        lists = batch["block_ids"]
        lengths.append(lists.list.len())
        values = lists.explode(empty_as_null=False, keep_nulls=False)
        if values.has_nulls():
            raise TraceError("A list of block ids holds a null. Remove that row, or give the block an id.")
        flat = values.to_numpy()
        if ids.dtype == np.int32 and len(flat) and not narrow.min <= flat.min() <= flat.max() <= narrow.max:
            ids = ids[:filled].astype(np.int64)
        if filled + len(flat) > len(ids):
            ids.resize(filled + len(flat), refcheck=False)  # the allocator remaps pages and copies nothing
        ids[filled : filled + len(flat)] = flat
        filled += len(flat)
    ids.resize(filled, refcheck=False)
    return ids, pl.concat(lengths, rechunk=True)
