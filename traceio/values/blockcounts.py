"""How many block ids a prompt has. The rules take whole numbers, arrays or polars expressions alike."""

from __future__ import annotations

from typing import Any

import polars as pl


def needed(tokens: Any, size: int) -> Any:
    """An id for each block, the last partial one included."""
    return -(-tokens // size)


def fits(tokens: Any, ids: Any, size: int, *, tail_optional: bool = False) -> Any:
    """Whether so many ids stand for so many tokens. With `tail_optional`, a partial block may lack one."""
    exact = ids == needed(tokens, size)
    return exact | (ids == tokens // size) if tail_optional else exact


def fitting_size(tokens: pl.Series, ids: pl.Series) -> int | None:
    """A block size under which every row fits, if possible a power of two. Empty prompts do not count."""
    tokens, ids = tokens.filter(tokens > 0), ids.filter(tokens > 0)
    if tokens.is_empty():
        return None
    bounds = pl.select(low=(-(-tokens // ids)).max(), high=((tokens - 1) // (ids - 1)).min())
    low, high = bounds.row(0)  # one id sets no upper bound
    power = 1 << (low - 1).bit_length()
    return next((size for size in (power, low) if high is None or size <= high), None)
