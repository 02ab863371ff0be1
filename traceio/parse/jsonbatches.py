"""JSON lines into batches, fast.

msgspec decodes each line into a record with exactly the keys and kinds of value seen so far. It converts
nothing and rejects anything else, and a block that it rejects goes the plain way, line by line.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from traceio.common.errors import TraceError
from traceio.formats.choice import choose_format, choose_layout
from traceio.formats.known import Options
from traceio.formats.record import COUNTS, DURATIONS, PROMPTS, TIMES, BadRow, Layout
from traceio.parse import jsonlines, unfolding
from traceio.parse.batch import HEAD_ROWS, Batch, first_known, from_rows
from traceio.parse.textfile import Block, is_blank, numbered
from traceio.values import coerce

_NESTED_ROLES = ("parameters", "block_ids", "after")
_MAX_KEYS = 200
_NULL = msgspec.Raw(b"null")


def read(
    text: Iterator[bytes], name: str, options: Options, path: Path | None = None
) -> tuple[Layout, Iterator[Batch]]:
    start = next(text)
    blocks = jsonlines.blocks(itertools.chain([start], text), name, _holds_pages(start, name, options))
    taken: list[Block] = []
    head: list[dict[str, Any] | BadRow] = []
    for block in blocks:
        taken.append(block)
        head += map(_parse, itertools.islice(itertools.filterfalse(is_blank, block.lines), HEAD_ROWS))
        if any(isinstance(row, dict) for row in head) or (head and not options.skip_bad) or len(taken) > 8:
            break
    rows = [row for row in head if isinstance(row, dict)]
    if not head:
        raise TraceError(f"{name}, line 1: the file holds no rows.")
    if not rows:
        line = next(number for number, line in numbered(taken) if not is_blank(line))
        raise TraceError(f"{name}, line {line}: {head[0]}.")
    blocks = itertools.chain(taken, blocks)
    if (format := choose_format(rows, options)) and format.unfold:
        records = ((number, _parse(line)) for number, line in numbered(blocks) if not is_blank(line))
        return unfolding.read(records, format, name, options, path)
    layout = choose_layout(name, rows, options, keys_vary=True)
    return layout, batches(blocks, layout, rows)


def _holds_pages(start: bytes, name: str, options: Options) -> bool:
    """Whether the rows are inside `data`. A log's own rows may start with such a key too."""
    if not jsonlines.is_paged(start):
        return False
    lines = next(jsonlines.blocks(iter([start]), name, paged=True), Block([], [])).lines[:HEAD_ROWS]
    rows = [row for row in map(_parse, lines) if isinstance(row, dict)]
    return bool(rows) and choose_format(rows, options) is not None


def batches(blocks: Iterator[Block], layout: Layout, head: Sequence[dict[str, Any]] = ()) -> Iterator[Batch]:
    decoder = _Decoder(layout)
    decoder.learn(head)
    for block in blocks:
        batch = decoder.decode(block)
        if batch is None and any(map(is_blank, block.lines)):
            kept = [at for at, line in enumerate(block.lines) if not is_blank(line)]
            if not kept:
                continue
            block = Block([block.numbers[at] for at in kept], [block.lines[at] for at in kept])
            batch = decoder.decode(block)
        if batch is None:
            rows = list(map(_parse, block.lines))
            decoder.learn([row for row in rows if isinstance(row, dict)])
            batch = from_rows(rows, block.numbers, sum(map(len, block.lines)), layout)
        yield batch


def _parse(line: bytes) -> dict[str, Any] | BadRow:
    try:
        return jsonlines.parse(line)
    except BadRow as fault:
        return BadRow(fault.reason, str(fault))  # without the traceback, which holds the line


class _Decoder:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._seen: dict[str, bool] = {}  # key -> whether it has held a list or an object
        self._fields: list[tuple[str | None, bool]] = []  # each field's role, and whether it stays JSON text
        self._places: dict[str, int] = {}  # folded name -> its field
        self._decode: Callable[[bytes], Any] | None = None

    def learn(self, rows: Sequence[dict[str, Any]]) -> None:
        layout, before = self._layout, dict(self._seen)
        if layout.has_prompts or len(before) > _MAX_KEYS:
            return
        for row in rows:
            for key, value in row.items():
                self._seen[key] = self._seen.get(key, False) or isinstance(value, list | dict)
        if self._seen == before:
            return
        roles: dict[str, list[str]] = {}
        for role in layout.columns:
            for name in layout.names(role):
                roles.setdefault(name, []).append(role)
        # Keys left out here are unknown to the record, so rows that have them go the plain way.
        plain_only = {outer for name in roles for outer in coerce.outer_names(name)}
        plain_only.update(layout.names(*PROMPTS, "body"))
        fields: list[tuple[str, Any, Any]] = []
        keys, self._fields = {}, []
        self._places = {}
        for key, nested in list(self._seen.items())[:_MAX_KEYS]:
            name, field = coerce.fold(key), f"f{len(fields)}"
            if name in plain_only or not key.isprintable() or '"' in key or "\\" in key:
                continue
            played = roles.get(name, [])
            whole = [role for role in played if role in _NESTED_ROLES]
            if whole and len(played) > 1:
                continue
            if played:
                plain_only.update([name, *layout.names(*whole)])
                self._places[name] = len(fields)
            raw = bool(whole) or (nested and not played)
            kind = (
                int | float | str | None if any(map(_is_numeric, played)) else bool | int | float | str | None
            )
            fields.append((field, msgspec.Raw, _NULL) if raw else (field, kind, None))
            keys[field] = key
            self._fields.append((played[0] if played else None, raw))
        record = msgspec.defstruct("Row", fields, rename=keys, forbid_unknown_fields=True, gc=False)
        self._decode = msgspec.json.Decoder(record).decode

    def decode(self, block: Block) -> Batch | None:
        if self._decode is None:
            return None
        columns: dict[str, list[pl.Series]] = {}
        try:
            # Slicing one list of all cells is over twice as fast as asking each row for each field.
            cells: list[Any] = []
            for row in map(msgspec.structs.astuple, map(self._decode, block.lines)):
                cells += row
            width = len(self._fields)
            texts = {
                at: _json_texts(cells[at::width], role) for at, (role, raw) in enumerate(self._fields) if raw
            }
            for role, names in self._layout.columns.items():
                for at in (self._places[name] for name in names if name in self._places):
                    column = texts[at] if at in texts else _scalars(cells[at::width], role)
                    columns.setdefault(role, []).append(column)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        merged = {role: first_known(found) for role, found in columns.items()}
        return Batch(merged, pl.Series(block.numbers), sum(map(len, block.lines)))


def _json_texts(values: list[msgspec.Raw], role: str | None) -> pl.Series:
    """The values as a column of JSON text, made with no Python string for each."""
    joined = b"".join(values)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    offsets = np.concatenate([[0], sizes.cumsum()])
    if role == "block_ids":
        if b'"' in joined or b"{" in joined:
            raise ValueError("not lists of numbers")
    elif role and (np.frombuffer(joined, np.uint8)[offsets[:-1]] == ord('"')).any():
        raise ValueError("text in place of an object")
    elif any(jsonlines.too_deep(b"[" + values[at]) for at in np.flatnonzero(sizes > jsonlines.MAX_DEPTH)):
        raise ValueError("nested too deeply")
    if not joined.isascii():
        joined.decode()  # msgspec does not check the UTF-8 of what it leaves raw
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined)]
    return pl.Series(pa.Array.from_buffers(pa.large_string(), len(values), buffers))


def _is_numeric(role: str) -> bool:
    return role in COUNTS or role in DURATIONS or role in TIMES or role == "reuse_percentage"


def _scalars(values: list[Any], role: str) -> pl.Series:
    first = next((value for value in values if value is not None), "")
    try:
        if isinstance(first, str):
            return pl.Series(role, values, pl.String)
        if _is_numeric(role) and type(first) is int:
            return pl.Series(role, values, pl.Int64)
    except (TypeError, OverflowError):
        pass
    return pl.Series(role, list(map(coerce.text, values)), pl.String)
