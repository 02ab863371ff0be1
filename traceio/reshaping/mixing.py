"""Several traces as one, whose parts share no prefix and no session."""

from __future__ import annotations

import math
from collections.abc import Sequence

import polars as pl

from traceio.common import cache
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.words import distinct, duration
from traceio.formats.known import FORMATS
from traceio.links import LINKED, any_row
from traceio.reshaping import lengths
from traceio.reshaping.rows import ARRIVAL, Requests, gathered, with_arrivals


def mixed(parts: Sequence[Requests]) -> Requests:
    """The column `part` names each request's trace."""
    kinds = [FORMATS.get(part.format, FORMATS["table"]) for part in parts]
    if len({(part.timed, kind.common_clock) for part, kind in zip(parts, kinds, strict=True)}) > 1:
        raise TraceError(
            "Some of these traces have one clock for all requests and some have none. Mix one kind."
        )
    format = parts[0].format if len({part.format for part in parts}) == 1 else "table"
    names = distinct([part.name for part in parts])
    key = cache.digest([part.fingerprint for part in parts], "mix")
    block_size = math.gcd(*filter(None, (part.block_size for part in parts))) or None
    rows = _interleaved(parts, names, block_size, key)
    spans = rows.group_by("part").agg(pl.max("arrival") - pl.min("arrival"))["arrival"].dt.total_seconds()
    if (shortest := min(spans)) < 0.9 * (longest := max(spans)):
        note(f"The mix lasts {duration(longest)}, but one part ends after {duration(shortest)}.")
    for part, kind in zip(parts, kinds, strict=True):
        if not kind.turns_wait and format != part.format and any_row(part.rows, LINKED):
            note(
                f"In a replay of the mix, the turns of {part.name} wait for each other. "
                "To keep their traced times, as when it is replayed alone, give --turns clock."
            )
    if sum(any_row(part.rows, pl.col("body").is_not_null()) for part in parts) > 1:
        note("Prompts that are text are replayed as they are, so equal ones hit each other across the parts.")
    made = f"from a mix of {' and '.join(part.described() for part in parts)}"
    return Requests(rows.lazy(), " + ".join(names), format, block_size, parts[0].timed, key, (made,))


def _interleaved(
    parts: Sequence[Requests], names: Sequence[str], size: int | None, salt: str
) -> pl.DataFrame:
    """The parts' rows in blocks of `size`, each starting when the first part does."""
    labelled = [
        part.rows if "part" in part.rows.collect_schema() else part.rows.with_columns(part=pl.lit(name))
        for part, name in zip(parts, names, strict=True)
    ]
    frames, timed = gathered(labelled, salt), parts[0].timed
    start = frames[0]["arrival"].to_physical()[0]
    for index, (rows, part) in enumerate(zip(frames, parts, strict=True)):
        if part.block_size and size and part.block_size != size:
            rows = lengths.in_blocks_of(rows, part.block_size, size)
        # With no times, each part is spread evenly over the rows.
        place = ARRIVAL - ARRIVAL.min() + start if timed else pl.int_range(pl.len()) / pl.len()
        frames[index] = rows.with_columns(_order=place)
    rows = pl.concat(frames, how="diagonal").sort("_order", maintain_order=True)
    return (with_arrivals(rows, rows["_order"].to_numpy()) if timed else rows).drop("_order")
