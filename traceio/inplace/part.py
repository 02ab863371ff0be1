"""Some row groups of a Parquet file, as typed rows. Only the columns that are asked for are decoded."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from traceio.common import workers
from traceio.common.errors import damaged_parquet
from traceio.formats.record import SPANS, Layout, Skip, helper, kept_role
from traceio.ingest.parts import Partition, Typed
from traceio.parse import framebatches
from traceio.parse.batch import Batch
from traceio.trace import SCHEMA
from traceio.values import coerce

SLICE_ROWS = 500_000
_PARAMETERS = ("parameters", *coerce.PARAMETERS)
_ROLES = {**SPANS, **dict.fromkeys((*coerce.PARAMETERS, "model_parameters"), _PARAMETERS)}


def columns_by_role(layout: Layout, names: Collection[str]) -> dict[str, list[str]]:
    """For each role, those of a file's columns in which its values may lie."""

    def holds(column: str, role: str) -> bool:
        return any(coerce.fold(column) in (name, *coerce.outer_names(name)) for name in layout.names(role))

    return {role: found for role in layout.columns if (found := [n for n in names if holds(n, role)])}


@dataclass(frozen=True)
class ParquetSource:
    path: Path
    name: str
    stamp: str
    layout: Layout
    columns: Mapping[str, list[str]]  # by role
    first_row: int  # among the rows of all files
    skip_bad: bool

    def roles(self, wanted: Collection[str], checked: bool) -> set[str]:
        """The roles behind some typed columns, and if `checked` all others that can make a row a bad one."""
        layout, roles = self.layout, {"arrival", "ok", "error"}
        roles |= {role for column in wanted for role in _ROLES.get(column, [column])}
        roles |= {helper(skip.column) for skip in layout.format.skips}
        if layout.format.fails_without_output:
            roles.add("output_tokens")
        if checked or layout.sums or layout.derived:
            roles |= self.columns.keys() - {"id", "session", "user", *map(kept_role, layout.kept)}
        return roles & self.columns.keys()


@functools.lru_cache(maxsize=4)
def footer(path: Path, stamp: str) -> pq.FileMetaData:
    """That of a large file takes long to parse, and all its parts need it."""
    return pq.read_metadata(path)


@dataclass(frozen=True)
class RowGroups:
    """It holds no rows and no open file, so it can be sent to any process that sees the same path."""

    file: ParquetSource
    groups: range
    start: int  # how many of the file's rows lie before it
    size: int

    def slices(self, wanted: Collection[str], checked: bool, noted: bool = False) -> Iterator[Typed]:
        """The rows, with `source_row` counted over all files. Whole numbers as ids stay numbers.

        The tallies are whole only if the rows are `checked` and every role is `noted`.
        """
        file, start = self.file, self.start + 1
        roles = file.roles(wanted, checked)
        decoded = {role: file.columns[role] for role in (file.columns if noted else roles)}
        for table in self._tables(decoded):
            workers.check()
            yield _typed(file, table, start, decoded, roles)
            start += len(table)

    def _tables(self, columns: Mapping[str, list[str]]) -> Iterator[pa.Table]:
        file = self.file
        names = list(dict.fromkeys(name for some in columns.values() for name in some))
        few = ["model", *(helper(skip.column) for skip in file.layout.format.skips)]
        try:
            known = footer(file.path, file.stamp)
            schema = known.schema.to_arrow_schema()
            coded = [n for role in few for n in columns.get(role, ()) if _is_text(schema.field(n).type)]
            with pq.ParquetFile(
                file.path, metadata=known, read_dictionary=coded, pre_buffer=False, buffer_size=1 << 20
            ) as reader:
                held: list[pa.RecordBatch] = []
                for batch in reader.iter_batches(SLICE_ROWS, self.groups, names, use_threads=False):
                    held.append(batch)
                    if 2 * sum(map(len, held)) >= SLICE_ROWS:
                        yield pa.Table.from_batches(held).combine_chunks()
                        held = []
                if held:
                    yield pa.Table.from_batches(held).combine_chunks()
        except (pa.ArrowException, OSError) as error:
            raise damaged_parquet(file.path) from error


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _coded(table: pa.Table, name: str) -> tuple[pl.Series, pl.Series] | None:
    """A text column's distinct values, and each row's place among them."""
    column = table[name]
    if not (pa.types.is_dictionary(column.type) and _is_text(column.type.value_type)):
        return None
    return pl.Series(name, column.chunk(0).dictionary), pl.Series(column.chunk(0).indices)


def _column(table: pa.Table, name: str) -> pl.Series:
    coded = _coded(table, name)
    return coded[0].gather(coded[1]) if coded else pl.Series(name, table[name])


def _typed(
    file: ParquetSource, table: pa.Table, start: int, decoded: Mapping[str, list[str]], roles: set[str]
) -> Typed:
    """What a `Partition` makes of the rows, without the work on text that is the same for many of them."""
    layout, passed = file.layout, Counter[str]()
    if (keep := _requests(file, table, passed)) is not None:
        if not (layout.sums or layout.derived):
            spent = {helper(skip.column) for skip in layout.format.skips}
            decoded = {role: names for role, names in decoded.items() if role not in spent}
        layout = replace(layout, format=replace(layout.format, skips=()))
    names = dict.fromkeys(name for some in decoded.values() for name in some)
    narrowed = replace(layout, columns={role: layout.columns[role] for role in decoded})
    raw = framebatches.parse([pl.DataFrame([_column(table, name) for name in names])], start, narrowed)
    rows = pl.DataFrame({role: column for role, column in raw.columns.items() if role in roles})
    rows = rows.with_columns(line=raw.lines)
    columns = (rows.filter(keep) if keep is not None and passed else rows).to_dict()
    lines = columns.pop("line")
    numbered = "id" in columns and columns["id"].dtype == pl.Int64 and "id" not in layout.derived
    ids = columns.pop("id") if numbered else None
    part = Partition(lambda: Batch(columns, lines, 0), layout, file.name, "row", file.skip_bad, False)
    frame, tally = part()
    tally.read = len(table)
    tally.no_requests.update(passed)
    tally.roles |= raw.columns.keys()
    tally.filled |= {role for role, column in raw.columns.items() if column.count()}
    if frame.width:
        own = pl.DataFrame(
            {"source_row": lines + (file.first_row - 1)} | ({} if ids is None else {"id": ids})
        )
        frame = frame.with_columns(own if len(own) == len(frame) else own[frame["source_row"]])
    return Typed(frame, tally)


def _requests(file: ParquetSource, table: pa.Table, passed: Counter[str]) -> pl.Series | None:
    """Which rows are requests, judged once for each distinct text. None if the columns are not such."""
    keep = pl.repeat(True, len(table), eager=True)
    found: Counter[str] = Counter()
    for skip in file.layout.format.skips:
        if not (names := file.columns.get(helper(skip.column))):
            continue
        plain = [coerce.fold(name) for name in names] == [skip.column]
        if not plain or (coded := _coded(table, names[0])) is None:
            return None
        before = int(keep.sum())
        keep &= _passing(file, skip, coded[0]).gather(coded[1]).fill_null(True)
        found[skip.reason] += before - int(keep.sum())
    passed.update(+found)
    return keep


def _passing(file: ParquetSource, skip: Skip, texts: pl.Series) -> pl.Series:
    places = pl.int_range(len(texts), eager=True)
    batch = Batch({helper(skip.column): texts, "arrival": places.cast(SCHEMA["arrival"])}, places, 0)
    layout = Layout(replace(file.layout.format, skips=(skip,)), {})
    frame = Partition(lambda: batch, layout, file.name, "row", True, False)().frame
    return places.is_in(frame.get_column("source_row", default=places.clear()).implode())
