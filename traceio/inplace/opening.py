"""Which sources are read in place, and the record of their first pass that the cache keeps."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from traceio import stored
from traceio.common import cache
from traceio.common.atomic import replacing
from traceio.common.errors import TraceError
from traceio.common.workers import Runner
from traceio.formats.known import Options
from traceio.formats.record import PROMPTS, TIMES
from traceio.inplace import scanned
from traceio.inplace.census import Census
from traceio.inplace.part import ParquetSource, RowGroups, columns_by_role, footer
from traceio.inplace.repeats import Scratch, TooManyRepeats
from traceio.inplace.scan import COPIES, Extent, RowScan, ScanPart
from traceio.parse import framebatches
from traceio.trace import Trace

FEWEST_ROWS = 20_000_000
PART_ROWS = 2_000_000
# These are settled over a whole file or source.
_UNSPLIT = {
    "block_ids",
    "id_scope",
    "after",
    "body",
    *PROMPTS,
    "earlier_row",
    "earlier_file",
    "source_format",
}


def read(
    paths: Sequence[Path],
    name: str,
    options: Options,
    run: Runner,
    record: Path | None,
    whole: Callable[[], Trace],
    scratch: Scratch,
    new_file: Callable[[], Path],
) -> Trace | None:
    """None for a source that is better read into a copy, or has to be."""
    try:
        parts = _parts(paths, name, options)
    except (TraceError, OSError, pa.ArrowException):
        return None  # the usual way gives the error, in its turn
    if not parts:
        return None

    def trace_of(found: dict[str, Any]) -> Trace:
        kept = tuple(found["facts"]["kept"])
        copies, shares = pl.DataFrame(found["copies"], schema=COPIES), []
        for part, extent in zip(parts, found["extents"], strict=True):
            first = part.file.first_row + part.start
            start, end = copies["source_row"].search_sorted(pl.Series([first, first + part.size]), "left")
            shares += [ScanPart(part, Extent(*extent), copies[start:end])] if extent else []
        scan = RowScan(name, parts, shares, run, frozenset(found["filled"]), kept)
        blank = stored.restore(pl.LazyFrame(schema=scan.schema), found["facts"])
        rows = blank.quality.used + blank.quality.duplicates
        sorting = scanned.Sorting(whole, scratch, new_file, rows, found["marks"])
        return scanned.scanned(replace(blank, files=tuple(path.absolute() for path in paths)), scan, sorting)

    if record:
        with suppress(OSError, ValueError, KeyError, TypeError):  # a missing or damaged one is made again
            digest, _, text = record.read_text().partition("\n")
            if digest == cache.digest(text):
                return trace_of(json.loads(text))
    try:
        text = json.dumps(Census(parts, name, options, run, scratch).record())
    except TooManyRepeats:
        if sum(part.size for part in parts) > scanned.most_sorted_rows():
            raise
        return None
    if record:
        with suppress(OSError, TraceError):
            record.parent.mkdir(parents=True, exist_ok=True)
            with replacing(record) as partial:
                partial.write_text(f"{cache.digest(text)}\n{text}")
    return trace_of(json.loads(text))


def _parts(paths: Sequence[Path], name: str, options: Options) -> list[RowGroups]:
    parts: list[RowGroups] = []
    stamps = [cache.stamp(path) for path in paths]
    sizes = [footer(path.absolute(), stamp).num_rows for path, stamp in zip(paths, stamps, strict=True)]
    if sum(sizes) < FEWEST_ROWS or options.shared_ids:
        return []
    for path, stamp, first_row in zip(paths, stamps, itertools.accumulate([0, *sizes]), strict=False):
        known, shown = footer(path.absolute(), stamp), str(path) if len(paths) > 1 else name
        schema = known.schema.to_arrow_schema()
        if stored.read_facts(path) or b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
            return []
        layout = framebatches.read(framebatches.parquet_slices(path), shown, options, path)[0]
        format, columns = layout.format, columns_by_role(layout, schema.names)
        by_start = layout.unit_assumed and format.doubt_time_unit
        if format.unfold or format.models_by_file or by_start or layout.has_prompts or not layout.timed:
            return []
        if _UNSPLIT & columns.keys() or "arrival" not in columns or format.chained:
            return []
        kinds = [schema.field(column).type for role in TIMES for column in columns.get(role, ())]
        quick = all(pa.types.is_temporal(kind) or pa.types.is_integer(kind) for kind in kinds)
        if not quick and sum(sizes) <= scanned.most_sorted_rows():  # each pass would parse the times again
            return []
        file = ParquetSource(path.absolute(), shown, stamp, layout, columns, first_row, options.skip_bad)
        parts += _cut(file, [known.row_group(n).num_rows for n in range(known.num_row_groups)])
    return parts


def _cut(file: ParquetSource, sizes: Sequence[int]) -> Iterator[RowGroups]:
    first = start = held = 0
    for end, size in enumerate(sizes, 1):
        held += size
        if held >= PART_ROWS or (held and end == len(sizes)):
            yield RowGroups(file, range(first, end), start, held)
            first, start, held = end, start + held, 0
