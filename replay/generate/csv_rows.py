"""CSV and TSV rows, with every cell as the text that was written.

The loader of `datasets` guesses types, shifts all columns when a row has one cell too many, and lets a
stray quote swallow the next rows.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets

from replay.generate.text_rows import Rows, TextRows, chunks, suffix
from traceio.common.errors import TraceError
from traceio.parse import csvlines, textfile

SEPARATORS = {".csv": ",", ".tsv": "\t"}


class _Shape(NamedTuple):
    separator: str
    title_lines: int = 0
    quoting: int = csv.QUOTE_MINIMAL


class _StrayQuote(TraceError):
    pass


def csv_rows(paths: Sequence[Path], limit: int | None, column: str) -> TextRows:
    """`column` is a name by which the header can be told from the lines above it."""
    shapes = {path: _with_quoting(path, _find_header(path, column)) for path in paths}
    rows = TextRows(paths, lambda path: _read(path, shapes[path]), limit)
    rows.features = datasets.Features(dict.fromkeys(rows.features, datasets.Value("string")))
    return rows


def _find_header(path: Path, column: str) -> _Shape:
    """Prompts are full of commas and semicolons, so the file's name decides unless the lines prove more."""
    usual = _Shape(SEPARATORS[suffix(path)])
    lines = [line for _, line in islice(_lines(path), csvlines.TITLE_LINES)]
    if lines and (stated := re.fullmatch(rb'"?sep=([,;\t|])"?[,;\s]*', lines[0])):
        usual = _Shape(stated[1].decode(), title_lines=1)
    with suppress(_StrayQuote):
        if column in next(_records(path, usual), (1, []))[1]:
            return usual
    widths: dict[str, int] = {}
    for at, separator, cells in csvlines.headers(lines):
        # A title is narrower than the header. Below a line as wide, a cell with the column's name is data.
        if column in cells and len(cells) > widths.get(separator, 1):
            return _Shape(separator, at)
        widths[separator] = max(widths.get(separator, 1), len(cells))
    return usual


def _with_quoting(path: Path, shape: _Shape) -> _Shape:
    """Some programs quote the cells of a TSV file as in CSV, and others write them bare."""
    if shape.separator == "\t":
        try:
            for _ in _records(path, shape):
                pass
        except _StrayQuote:
            return shape._replace(quoting=csv.QUOTE_NONE)
    return shape


def _read(path: Path, shape: _Shape) -> Rows:
    records = _records(path, shape)
    line, header = next(records, (1, []))
    names = [name or f"Unnamed: {at}" for at, name in enumerate(header)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise TraceError(f"{path.name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    for line, cells in records:
        if any(cells[len(names) :]):
            yield (
                f"{path.name}, line {line}: the row has {len(cells)} cells and the header {len(names)}. "
                "Put quotes around a cell that holds the separator."
            )
        else:
            yield dict.fromkeys(names) | {n: cell for n, cell in zip(names, cells, strict=False) if cell}


def _records(path: Path, shape: _Shape) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells."""
    lines = islice(_lines(path), shape.title_lines, None)
    records = csvlines.Records(lines, delimiter=shape.separator, quoting=shape.quoting, strict=True)
    for cells in records:
        if isinstance(cells, csv.Error):
            raise _StrayQuote(
                f"{path.name}, line {records.line}: the row is not CSV ({cells}). Put quotes around a cell "
                "that starts with one, and double those inside it."
            )
        if len(cells) > 1 or "".join(cells).strip():
            yield records.line, cells


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Numbered lines. As in a spreadsheet, a lone carriage return ends one too."""
    blocks = textfile.line_blocks(chunks(path))
    lines = (part for block in blocks for line in block.lines for part in line.splitlines(keepends=True))
    for number, line in enumerate(lines, start=1):
        if line == textfile.TOO_LONG:
            raise TraceError(f"{path.name}, line {number}: {textfile.TOO_LONG_MESSAGE}.")
        yield number, line
