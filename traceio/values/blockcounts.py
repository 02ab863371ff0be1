"""How many block ids a prompt has. The rules take whole numbers, arrays or polars expressions alike."""

from __future__ import annotations

from typing import Any

import polars as pl


def needed(tokens: Any, size: int) -> Any:
    """An id for each block, the last partial one included."""
    return -(-tokens // size)


def fits(tokens: Any, ids: Any, size: int) -> Any:
    """Whether so many ids stand for so many tokens. A partial last block may lack one."""
    return (ids == needed(tokens, size)) | (ids == tokens // size)


def fitting_size(tokens: pl.Series, ids: pl.Series) -> int | None:
    """A block size under which every row fits, if possible a power of two. Empty prompts do not count."""
    tokens, ids = tokens.filter(tokens > 0), ids.filter(tokens > 0)
    if tokens.is_empty():
        return None
    with_tail, without, high = pl.select(
        with_tail=(-(-tokens // ids)).max(),
        without=(tokens // (ids + 1) + 1).max(),
        high=((tokens - 1) // (ids - 1)).min(),  # one id sets no upper bound
    ).row(0)
    powers = [1 << (low - 1).bit_length() for low in (with_tail, without)]
    return next((size for size in (*powers, with_tail, without) if high is None or size <= high), None)
