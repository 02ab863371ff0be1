"""Some row groups of a Parquet file, as typed rows. Only the columns that are asked for are decoded."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from traceio.common import workers
from traceio.common.errors import damaged_parquet
from traceio.formats.record import SPANS, Format, Layout, Skip, helper, kept_role
from traceio.ingest.normalise import compare_columns, nulled
from traceio.ingest.parts import Partition, Typed
from traceio.ingest.tally import NO_STATUS, Tally
from traceio.inplace import numbers
from traceio.parse import framebatches
from traceio.parse.batch import Batch
from traceio.trace import SCHEMA
from traceio.values import arrays, coerce

Columns = Mapping[str, list[str]]  # role -> the file's columns in which its values may lie

SLICE_ROWS = 500_000
_GLANCE_ROWS, _FEW_TEXTS = 50_000, 1_000
_ONE_SUCCESS = pl.Series([True])
_PARAMETERS = ("parameters", *coerce.PARAMETERS)
_ROLES = {**SPANS, **dict.fromkeys((*coerce.PARAMETERS, "model_parameters"), _PARAMETERS)}


def columns_by_role(layout: Layout, names: Collection[str]) -> dict[str, list[str]]:
    """For each role, those of a file's columns in which its values may lie."""
    found = {}
    for role in layout.columns:
        wanted = {outer for name in layout.names(role) for outer in (name, *coerce.outer_names(name))}
        found[role] = [column for column in names if coerce.fold(column) in wanted]
    return {role: columns for role, columns in found.items() if columns}


@dataclass(frozen=True)
class ParquetSource(workers.Opens):
    path: Path
    name: str
    stamp: str
    layout: Layout
    columns: Columns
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

        Of a model that is not `wanted`, the column may only tell where it is null.
        The tallies are whole only if the rows are `checked` and every role is `noted`.
        """
        file, start = self.file, self.start + 1
        roles = file.roles(wanted, checked)
        decoded = {role: names for role, names in file.columns.items() if role in roles}
        others = self._noted(file.columns.keys() - roles) if noted else Tally()
        for table in self._tables(decoded, SLICE_ROWS):
            workers.check()
            typed = _Slice(file, table, start, decoded).typed(noted, "model" in wanted)
            typed.tally.add(others)
            start += len(table)
            del table  # or its memory is still held while the next is decoded
            yield typed

    def _noted(self, roles: set[str]) -> Tally:
        """Which of these roles have a column and a value. The first rows mostly tell."""
        tally, columns = Tally(), {role: self.file.columns[role] for role in roles}
        for table in self._tables(columns, _GLANCE_ROWS) if roles else ():
            workers.check()
            raw = _raw(self.file.layout, table, 0, columns).columns
            tally.roles |= raw.keys()
            tally.filled |= {role for role, column in raw.items() if column.count()}
            if tally.filled >= roles:
                break
        return tally

    def _tables(self, columns: Columns, size: int) -> Iterator[pa.Table]:
        file = self.file
        names = list(dict.fromkeys(name for some in columns.values() for name in some))
        few = ["model", *(helper(skip.column) for skip in file.layout.format.skips)]
        try:
            known = footer(file.path, file.stamp)
            schema = known.schema.to_arrow_schema()
            coded = [n for role in few for n in columns.get(role, ()) if _is_text(schema.field(n).type)]
            # Named here, they get codes of 32 bits. Those of the file may be too few for two row groups.
            coded += [name for name in names if pa.types.is_dictionary(schema.field(name).type)]
            with pq.ParquetFile(
                file.path, metadata=known, read_dictionary=coded, pre_buffer=False, buffer_size=1 << 20
            ) as reader:
                held: list[pa.RecordBatch] = []
                for batch in reader.iter_batches(size, self.groups, names, use_threads=False):
                    held.append(batch)
                    del batch
                    if 2 * sum(map(len, held)) >= size:
                        yield _drained(held)
                if held:
                    yield _drained(held)
        except (pa.ArrowException, OSError) as error:
            raise damaged_parquet(file.path) from error


def _drained(batches: list[pa.RecordBatch]) -> pa.Table:
    table = pa.Table.from_batches(batches).combine_chunks()
    batches.clear()
    return table


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_coded(column: pa.Array | None) -> TypeGuard[pa.DictionaryArray]:
    """Whether it is text, as its distinct values and each row's place among them."""
    return column is not None and pa.types.is_dictionary(column.type) and _is_text(column.type.value_type)


def _column(table: pa.Table, name: str) -> pl.Series:
    if _is_coded(column := table[name].chunk(0)):
        return pl.Series(name, column.dictionary).gather(pl.Series(column.indices))
    return pl.Series(name, column)


def _raw(layout: Layout, table: pa.Table, start: int, decoded: Columns) -> Batch:
    names = dict.fromkeys(name for some in decoded.values() for name in some)
    narrowed = replace(layout, columns={role: layout.columns[role] for role in decoded})
    return framebatches.parse([pl.DataFrame([_column(table, name) for name in names])], start, narrowed)


class _Slice:
    """Gives what a `Partition` makes of the rows, without its work on plain numbers and repeated text."""

    def __init__(self, file: ParquetSource, table: pa.Table, start: int, decoded: Columns) -> None:
        self._file, self._table, self._start, self._decoded = file, table, start, dict(decoded)
        self._layout, self._passed = file.layout, Counter[str]()
        self._columns = {name: table[name].chunk(0) for name in table.column_names}
        self._combines = bool(file.layout.sums or file.layout.derived)
        if (keep := self._requests()) is None:
            keep = np.ones(len(table), np.bool_)
        else:
            for skip in () if self._combines else file.layout.format.skips:
                self._decoded.pop(helper(skip.column), None)
            self._layout = replace(file.layout, format=replace(file.layout.format, skips=()))
        self._places = numbers.chosen(keep)

    def typed(self, noted: bool, model_names: bool) -> Typed:
        own = self._own_columns(model_names)
        others = {role: names for role, names in self._decoded.items() if role not in own}
        frame, tally = self._compiled(others, noted) or self._general(others)
        tally.read = len(self._table)
        tally.no_requests.update(self._passed)
        self._note(own, tally)
        if frame.width:
            first = self._file.first_row + self._start - 1
            more = {"source_row": numbers.shifted(self._places, first)} | own
            if len(frame) < len(self._places):
                more = pl.DataFrame(more)[frame["source_row"]].to_dict()
            frame = frame.drop(*more, strict=False) if "source_row" in frame else frame
            frame = frame.hstack([column.alias(name) for name, column in more.items()])
        return Typed(frame, tally)

    def _plain(self, role: str) -> pa.Array | None:
        """The column, where the role is all of just one."""
        names = self._decoded.get(role, [])
        plain = len(names) == 1 and coerce.fold(names[0]) in self._layout.names(role)
        return self._columns[names[0]] if plain and role not in self._layout.derived else None

    def _note(self, plain: Iterable[str], tally: Tally) -> None:
        for role in plain:
            tally.roles.add(role)
            if self._columns[self._decoded[role][0]].null_count < len(self._table):
                tally.filled.add(role)

    def _requests(self) -> numbers.Flags | None:
        """Which rows are requests, judged once for each distinct text. None if the columns are not such."""
        skips = [skip for skip in self._layout.format.skips if helper(skip.column) in self._decoded]
        coded = [column for skip in skips if _is_coded(column := self._plain(helper(skip.column)))]
        if len(coded) < len(skips):
            return None
        keep = np.ones(len(self._table), np.bool_)
        for skip, column in zip(skips, coded, strict=True):
            if len(column.dictionary):
                passing = _passing(skip, column.dictionary)
                self._passed += Counter({skip.reason: numbers.narrow(keep, column.indices, passing)})
        return keep

    def _own_columns(self, model_names: bool) -> dict[str, pl.Series]:
        """The typed columns that can make no row a bad one, and need no `Partition`."""
        own, ids, models = {}, self._plain("id"), self._plain("model")
        if ids is not None and pa.types.is_signed_integer(ids.type):
            own["id"] = numbers.picked(ids, self._places)
        if _is_coded(models) and not self._layout.model:
            names = nulled(pl.Series(models.dictionary), self._layout.format.unknown_models)
            codes = numbers.picked(models.indices, self._places)
            own["model"] = names.gather(codes) if model_names or names.has_nulls() else codes
        return own

    def _compiled(self, decoded: Columns, noted: bool) -> Typed | None:
        """None unless every row is sound."""
        layout, size = self._layout, len(self._places)
        columns = {role: self._plain(role) for role in decoded if role in numbers.ROLES}
        if self._combines or layout.format.skips or layout.format.fails_without_output or not size:
            return None
        if any(column is None for column in columns.values()) or not numbers.suit(layout, columns):
            return None
        if others := {role: names for role, names in decoded.items() if role not in columns}:
            frame, tally = self._general(others)
            if len(frame) < size:
                return None
            tally.spellings.clear()
            found, ok = frame.to_dict(), frame["ok"].to_numpy(writable=True)
        else:
            tally, ok = Tally(coerced=Counter({("ok", NO_STATUS): size})), np.ones(size, np.bool_)
            found = {"ok": _ONE_SUCCESS.new_from_index(0, size)}
            found |= {"model": pl.Series([layout.model]).new_from_index(0, size)} if layout.model else {}
        if (typed := numbers.typed(layout, columns, self._places, ok, tally)) is None:
            return None
        frame = pl.DataFrame(found | typed)
        self._note(columns, tally)
        if noted:
            compare_columns(layout, {}, frame, tally)
        return Typed(frame, tally)

    def _general(self, decoded: Columns) -> Typed:
        raw, file = _raw(self._layout, self._table, self._start, decoded), self._file
        rows = pl.DataFrame({**raw.columns, "line": raw.lines})
        columns = (rows[arrays.integers(self._places)] if self._passed else rows).to_dict()
        lines = columns.pop("line")
        if "arrival" not in decoded:
            columns["arrival"] = lines.cast(SCHEMA["arrival"])
        batch = Batch(columns, lines, 0)
        frame, tally = Partition(lambda: batch, self._layout, file.name, "row", file.skip_bad, False)()
        tally.filled |= {role for role, column in raw.columns.items() if column.count()}
        return Typed(frame, tally)


def _passing(skip: Skip, texts: pa.Array) -> numbers.Flags:
    judge = _judged if len(texts) <= _FEW_TEXTS else _judged.__wrapped__
    return judge(tuple(texts.to_pylist()), frozenset(skip.when), frozenset(skip.unless))


@functools.lru_cache(maxsize=256)
def _judged(texts: tuple[str, ...], when: frozenset[str], unless: frozenset[str]) -> numbers.Flags:
    layout = Layout(Format("", (), {}, skips=(Skip("skipped", "text", when, unless),)), {})
    places = pl.int_range(len(texts), eager=True)
    columns = {helper("text"): pl.Series(texts, dtype=pl.String), "arrival": places.cast(SCHEMA["arrival"])}
    frame = Partition(lambda: Batch(columns, places, 0), layout, "", "row", True, False)().frame
    return np.isin(places, frame.get_column("source_row", default=places.clear()))
