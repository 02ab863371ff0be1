"""Longer and shorter prompts, prefixes and outputs. Two prompts share the scaled part of what they shared."""

from __future__ import annotations

import numpy as np
import polars as pl

from traceio.common.errors import TraceError
from traceio.reshaping.prefixes import Prefixes, split
from traceio.reshaping.rows import NUM_IDS, Ints, limit
from traceio.values import blockcounts
from traceio.values.chain import Chain, nested

_BATCH_IDS = 2_000_000
_LEAST_BLOCK_TOKENS = 16
_MOST_TOKENS = 2**53


def times(column: str, factor: float, added: float | pl.Series = 0) -> pl.Expr:
    """A count that was above 0 stays so."""
    count = pl.col(column)
    scaled = ((count + added) * factor).round().clip(1, _MOST_TOKENS).cast(pl.Int64)
    return pl.when(count > 0).then(scaled).otherwise(count).alias(column)


def prompts(
    rows: pl.DataFrame, factor: float, of_common: float, block_size: int | None, common: int | None
) -> tuple[pl.DataFrame, int | None]:
    """Whole prompts by `factor`, and their common prefixes by `of_common` on top. Also the new block size."""
    if not block_size:
        return rows.with_columns(times(name, factor) for name in ("input_tokens", "token_count")), None
    size = _fine_enough(block_size, factor, factor * of_common)
    old = Prefixes.of(rows, block_size)
    shared = np.zeros(len(rows), np.int64)
    if of_common != 1:
        shared = np.minimum(split(rows, old, common)[0] * block_size, old.tokens)
        if not shared.any():
            raise TraceError("No prefix is common to several sessions, so --prefixes has nothing to scale.")
    added = pl.Series(shared * (of_common - 1.0))
    limit(len(rows), float((old.tokens + added.to_numpy()).sum()) * factor / size)
    tokens = pl.DataFrame({"n": old.tokens}).select(times("n", factor, added)).to_series().to_numpy()
    ids = _recut(rows, old, block_size, tokens, size, factor, shared, of_common)
    counts = (times(name, factor, added) for name in ("input_tokens", "token_count"))
    return rows.with_columns(ids, *counts), size


def _fine_enough(block_size: int, *factors: float) -> int:
    """Halve the blocks until a scaled old one is a whole number of them, or so many that rounding is lost."""
    size = block_size
    while size % 2 == 0 and size // 2 >= _LEAST_BLOCK_TOKENS:
        if all((parts := block_size * factor / size) % 1 == 0 or parts >= 16 for factor in factors):
            break
        size //= 2
    return size


def in_blocks_of(rows: pl.DataFrame, block_size: int, smaller: int) -> pl.DataFrame:
    old = Prefixes.of(rows, block_size)
    return rows.with_columns(_recut(rows, old, block_size, old.tokens, smaller, 1, old.tokens * 0, 1))


def _recut(
    rows: pl.DataFrame, old: Prefixes, old_size: int, tokens: Ints, size: int,
    factor: float, shared: Ints, of_common: float,
) -> pl.Expr:  # fmt: skip
    """Ids for prompts of `tokens`. A new block is named by its depth and by the old prefix under its middle.

    So a shared stretch is rounded to whole blocks, up as often as down. A partial last block is named by
    the whole old prompt. Where the old ids stop short of the prompt's end, the rest matches nothing.
    """
    stops_short = old.listed * old_size < old.tokens
    counts = np.where(stops_short, tokens // size, blockcounts.needed(tokens, size))
    limit(len(rows), int(counts.sum()))
    ends, chain = np.cumsum(counts), Chain()
    ids = np.empty(ends[-1], np.int64)
    for first in range(0, len(ids), _BATCH_IDS):
        at = np.arange(first, min(first + _BATCH_IDS, len(ids)))
        request = np.searchsorted(ends, at, "right")
        depth, listed = at - (ends - counts)[request], old.listed[request]
        middle, edge = (depth + 0.5) * size / factor, shared[request]
        source = np.where(middle < edge * of_common, middle / of_common, middle - edge * (of_common - 1))
        partial = (depth + 1) * size > tokens[request]
        block = np.where(partial, listed - 1, source // old_size).astype(np.int64)
        known = block < listed
        names = -1 - request
        names[known] = old.nodes[(old.starts[request] + block)[known]]
        ids[at] = chain.relabel(names, 2 * depth + partial)
    return pl.when(NUM_IDS.is_not_null()).then(nested(ids, counts)).alias("block_ids")
