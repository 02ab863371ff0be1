"""Whether a batch's block ids agree with its lengths and its block size."""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from traceio.common.errors import TraceError
from traceio.formats.record import BadRow, Layout
from traceio.ingest.tally import Tally
from traceio.values import blockcounts


def check_blocks(
    name: str,
    layout: Layout,
    frame: pl.DataFrame,
    faults: dict[int, BadRow],
    tally: Tally,
    where: Callable[[int], str],
) -> None:
    """Add the rows that disagree to `faults`, and tell `tally` if the block size itself seems wrong."""
    size = layout.block_size
    if "block_ids" not in frame or frame["block_ids"].null_count() == len(frame):
        return
    tally.has_block_ids = True
    counted = frame.with_row_index("row").with_columns(ids=pl.col("block_ids").list.len().cast(pl.Int64))
    for role, expected, what in (
        ("total_buckets", pl.col("ids"), "lists"),
        ("block_size", size, "is read with"),
    ):
        if role in frame and size:
            odd = counted.select("row", role, expected=expected).filter(pl.col(role) != pl.col("expected"))
            for row, stated, found in odd.iter_rows():
                faults.setdefault(
                    row, BadRow(f"bad {role}", f"{role} is {stated}, but the row {what} {found}")
                )
    roles = layout.format.covered_by_ids
    lengths = [pl.col(role) for role in roles if role in frame] or [pl.lit(None, pl.Int64)]
    sized = counted.select("row", "ids", tokens=pl.coalesce(lengths)).drop_nulls().filter(pl.col("ids") > 0)
    if size is None:
        if counted["ids"].sum():
            raise TraceError(f"{name} has block ids but no block size. {_advice(sized)}.")
        return
    misfits = sized.filter(~blockcounts.fits(pl.col("tokens"), pl.col("ids"), size))
    # Short prompts fit any size and empty ones none, so only the others speak for or against this one.
    against = (misfits["tokens"] > 0).sum()
    if against > (sized["ids"] > 1).sum() / 2:
        row, ids, tokens = misfits.filter(pl.col("tokens") > 0).row(0)
        advice = _advice(sized, "block_size" in frame)
        tally.wrong_size = f"{where(row)}: {_misfit(ids, tokens, size)}. {advice}."
    elif len(sized):
        tally.wrong_size = ""
    if misfits.is_empty():
        return
    # Advice that fits one row only is worth giving once.
    other_size = blockcounts.fitting_size(misfits["tokens"][:1], misfits["ids"][:1])
    hint = f" (--block-size {other_size} fits this row, but not the others)" if other_size else ""
    hint = tally.size_hint = "" if "block_size" in frame else hint
    for row, ids, tokens in misfits.iter_rows():
        faults.setdefault(row, BadRow("block ids do not fit the length", _misfit(ids, tokens, size) + hint))
        hint = ""


def _misfit(ids: int, tokens: int, size: int) -> str:
    needed = blockcounts.needed(tokens, size)
    return f"{ids:,} block ids for {tokens:,} tokens, where blocks of {size} need {needed:,}"


def _advice(sized: pl.DataFrame, stated: bool = False) -> str:
    if size := blockcounts.fitting_size(sized["tokens"], sized["ids"]):
        return f"Correct the rows' block_size: {size} fits" if stated else f"--block-size {size} fits"
    if (sized["tokens"] > 0).any():
        return "No block size fits: every whole block needs an id"
    return "Give --block-size"
