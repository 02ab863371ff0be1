"""Delimited text into batches. Polars takes blocks that are plainly regular, and `csv` all the rest."""

from __future__ import annotations

import csv
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traceio.common.errors import TraceError
from traceio.formats.choice import choose_format, choose_layout
from traceio.formats.known import Options, recognise
from traceio.formats.record import BadRow, Layout
from traceio.parse import csvlines, textfile, unfolding
from traceio.parse.batch import HEAD_ROWS, Batch, Parse, cut, first_known, from_rows, gather, parsed
from traceio.parse.textfile import Block
from traceio.values import coerce

# Quotes, comments, the marks of a blank row, and what only Python strips as white space.
_SPECIAL = b'"#`\x1a\x1c\x1d\x1e\x1f'
_AS_ZLIB = (b"x^", b"x\x01")  # polars would decompress a text that starts so


def read(
    text: Iterator[bytes], name: str, options: Options, path: Path | None = None
) -> tuple[Layout, Iterator[Parse]]:
    blocks = textfile.line_blocks(text)
    lines: list[bytes] = []
    for block in blocks:
        lines += block.lines()
        if len(lines) > csvlines.TITLE_LINES + HEAD_ROWS or block.start == textfile.TOO_LONG:
            break
    at, delimiter, header = _find_header(lines, name, options)
    table = _Table(name, delimiter, header)
    first = Block(range(at + 2, len(lines) + 1), b"".join(lines[at + 1 :]))
    records = itertools.islice(table.records([first], whole=False), HEAD_ROWS)
    head = [row for _, row, _ in records if isinstance(row, dict)]
    head.insert(0, dict.fromkeys(header))
    if (format := choose_format(head, options)) and format.unfold:
        rows = (record[:2] for record in table.records(itertools.chain([first], blocks)))
        return unfolding.read(rows, format, name, options, path)
    layout = choose_layout(name, head, options)
    if delimiter == ";" and layout.decimal is None:
        layout = dataclasses.replace(layout, decimal="?")  # such files mostly come from where 1.000 is 1000
    for column in layout.names(*(role for role in layout.columns if role not in layout.watched)):
        if table.names.count(column) > 1:
            raise TraceError(
                f"{name}, line {at + 1}: two columns are named {column!r}. Remove or rename one."
            )
    return layout, table.parts(itertools.chain([first], blocks), layout, options.skip_bad)


def _find_header(lines: list[bytes], name: str, options: Options) -> tuple[int, str, list[str]]:
    """The first line that names a known format's columns, else the first of the widest."""
    if lines[0] == textfile.TOO_LONG:
        raise TraceError(f"{name}, line 1: {textfile.TOO_LONG_MESSAGE}.")
    candidates = []
    for at, delimiter, cells in csvlines.headers(lines):
        if recognise(map(coerce.fold, cells), options):
            return at, delimiter, cells
        candidates.append((at, delimiter, cells))
    widest = max(candidates, key=lambda candidate: len(candidate[2]))
    if len(widest[2]) < 2:
        raise TraceError(f"{name}, line 1: this is not JSONL, Parquet, or a table with a header line.")
    return widest


class _Table:
    def __init__(self, name: str, delimiter: str, header: list[str]) -> None:
        self._file, self._delimiter, self._header = name, delimiter, [cell.strip() for cell in header]
        self.names = [coerce.fold(cell) for cell in header]

    def parts(self, blocks: Iterator[Block], layout: Layout, skip_bad: bool) -> Iterator[Parse]:
        parts = cut(blocks, Block.size)
        for held in parts:
            if any(block.has(b'"') for block in held):  # from here on, a line may end inside a field
                rest = itertools.chain(held, itertools.chain.from_iterable(parts))
                yield from parsed(self._batches(rest, layout), skip_bad)
                return
            yield partial(self._parse, held, layout, skip_bad)

    def _parse(self, blocks: list[Block], layout: Layout, skip_bad: bool) -> Batch:
        return gather(self._batches(iter(blocks), layout), skip_bad)

    def _batches(self, blocks: Iterator[Block], layout: Layout) -> Iterator[Batch]:
        for block in blocks:
            if (batch := self._regular(block, layout)) is not None:
                yield batch
                continue
            held: list[tuple[int, dict[str, Any] | BadRow, int]] = []
            size = 0
            try:
                for record in self.records(itertools.chain([block], blocks if block.has(b'"') else [])):
                    held.append(record)
                    size += record[2]
                    if size >= textfile.CHUNK_BYTES or isinstance(record[1], BadRow):
                        yield self._plain(held, size, layout)
                        held, size = [], 0
            except TraceError:
                yield self._plain(held, size, layout)  # an error in an earlier row comes first
                raise
            if held:
                yield self._plain(held, size, layout)

    def _plain(self, records: list[tuple[int, Any, int]], size: int, layout: Layout) -> Batch:
        rows = [row for _, row, _ in records]
        if layout.has_prompts:
            rows = [_typed(row, layout.decimal) if isinstance(row, dict) else row for row in rows]
        return from_rows(rows, [line for line, _, _ in records], size, layout)

    def _regular(self, block: Block, layout: Layout) -> Batch | None:
        data, mark, width = block.text(), self._delimiter.encode(), len(self.names)
        if layout.has_prompts or not _is_plain(data):
            return None
        if data.count(mark) != (width - 1) * len(block.numbers):
            return None
        try:
            schema = {str(at): pl.String for at in range(width)}
            # At the very end of a text, polars overlooks a spare delimiter, which may balance a short row.
            ended = data if data.endswith(b"\n") else data + b"\n"
            frame = pl.read_csv(ended, has_header=False, separator=self._delimiter, schema=schema)
        except pl.exceptions.PolarsError:
            return None
        cells = frame.select(pl.all().str.strip_chars().replace("", None))
        odd = pl.all_horizontal(pl.all().is_null()) | (
            pl.first().fill_null("").str.to_lowercase() == self._header[0].lower()
        )
        if len(frame) != len(block.numbers) or cells.select(odd.any()).item():
            return None
        named = dict(zip(self.names, cells, strict=True))
        found = {role: [named[n] for n in layout.names(role) if n in named] for role in layout.columns}
        columns = {role: first_known(some).alias(role) for role, some in found.items() if some}
        late = (name for name, column in named.items() if not layout.samples.get(name) and column.count())
        examples = {name: named[name].drop_nulls()[0] for name in late}
        return Batch(columns, pl.Series(block.numbers), len(data), examples=examples)

    def records(
        self, blocks: Iterable[Block], whole: bool = True
    ) -> Iterator[tuple[int, dict[str, Any] | BadRow, int]]:
        """Each row's first line, cells and size. Empty rows, comments and repeated headers are no rows."""
        # With a tab as the delimiter, only spaces are skipped, so empty cells keep their places.
        records = csvlines.Records(
            textfile.numbered(blocks), delimiter=self._delimiter, skipinitialspace=True
        )
        for cells in records:
            if isinstance(cells, csv.Error):
                cause = str(cells).split(" - ")[0]  # the rest is Python's advice to programmers
                yield records.line, BadRow("not CSV", f"the row is not CSV ({cause})"), records.size
            elif records.unclosed and records.last_line.endswith(b"\n") and whole:
                raise TraceError(f"{self._file}, line {records.line}: a quote opens here and never closes.")
            elif (row := self._row(cells, records.last_line, records.unclosed)) is not None:
                yield records.line, row, records.size

    def _row(self, cells: list[str], line: bytes, unclosed: bool) -> dict[str, Any] | BadRow | None:
        width = len(self.names)
        if line == textfile.TOO_LONG:
            return BadRow("line too long", textfile.TOO_LONG_MESSAGE)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if textfile.is_blank("".join(cells).encode()) or (cells[0].startswith("#") and len(cells) < width):
            return None
        if (unclosed or len(cells) < width) and not line.endswith(b"\n"):
            return BadRow("cut off", "the last line is cut off, as by an unfinished download or write")
        if len(cells) != width:
            hint = "; a value that holds the delimiter needs quotes" if len(cells) > width else ""
            return BadRow(
                "wrong field count", f"the row has {len(cells)} fields and the header {width}{hint}"
            )
        if (
            cells[0].strip().lower() == self._header[0].lower()
            and list(map(coerce.fold, cells)) == self.names
        ):
            return None
        return {
            key: (cell if name == "prompt" else cell.strip()) or None
            for key, name, cell in zip(self._header, self.names, cells, strict=True)
        }


def _is_plain(data: bytes) -> bool:
    """Whether polars and `csv` make the same of each byte."""
    if not data or not data.isascii() or data.startswith(_AS_ZLIB) or any(byte in data for byte in _SPECIAL):
        return False
    if b"\r" not in data:
        return True
    codes = np.frombuffer(data, np.uint8)
    following = codes[1:][codes[:-1] == ord("\r")]
    return bool(((following == ord("\n")) | (following == ord("\r"))).all())


def _typed(row: dict[str, Any], decimal: str | None) -> dict[str, Any]:
    """A row that becomes a request, with its parameters as the numbers that a server expects."""
    typed = {key: cell for key, cell in row.items() if cell is not None}
    for key, cell in typed.items():
        if (name := coerce.fold(key)) in (*coerce.PARAMETERS, "max_completion_tokens"):
            with suppress(coerce.BadValue):  # the cell stays, and is refused with its column
                value = coerce.parameter(name, cell, decimal)
                typed[key] = None if isinstance(value, str) else value
    return typed
