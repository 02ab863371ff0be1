"""The rows of JSON, CSV and TSV files, with every value as it was written.

The loaders of `datasets` guess types, so that date-like text becomes a timestamp. They stop at a broken line,
shift all columns when a row has one cell too many, and let a stray quote swallow the next rows.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from traceio.common.errors import TraceError
from traceio.parse import csvlines, textfile

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MOST_LEVELS = 200  # well inside what Python's stack and the JSON reader of `datasets` take
_TOO_DEEP = f"its values are nested more than {_MOST_LEVELS} levels deep. Store them as text"
# Each row, or the reason that it cannot be read.
Rows = Iterator[dict[str, Any] | str]


class _Shape(NamedTuple):
    separator: str
    title_lines: int = 0
    quoting: int = csv.QUOTE_MINIMAL
    spaced: bool = False  # a space follows each separator


class _StrayQuote(TraceError):
    pass


def suffix(path: Path) -> str:
    """The name's ending in lower case, before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def spelled(column: str, names: Iterable[str]) -> str | None:
    """The name itself, or else the only one that differs from it in case or surrounding spaces."""
    alike = [name for name in names if name.strip().casefold() == column.strip().casefold()]
    return column if column in alike else alike[0] if len(alike) == 1 else None


def reader(path: Path, column: str) -> Callable[[], Rows]:
    """`column` is a name by which a table's header can be told from the lines above it."""
    if suffix(path) in JSON_SUFFIXES:
        return lambda: _json_rows(path)
    shape = _find_header(path, column)
    with suppress(_StrayQuote):
        header = next(_records(path, shape), (1, []))[1]
        if column not in header and header[1:] and all(name.startswith(" ") for name in header[1:]):
            shape = shape._replace(spaced=True)
    if shape.separator == "\t":  # some programs quote its cells as in CSV, and others write them bare
        try:
            for _ in _records(path, shape):
                pass
        except _StrayQuote:
            shape = shape._replace(quoting=csv.QUOTE_NONE)
    return lambda: _table_rows(path, shape)


def _chunks(path: Path) -> Iterator[bytes]:
    """The file's text as UTF-8. An empty file has no rows, which is no fault in one file of many."""
    try:
        with path.open("rb") as file, suppress(textfile.EmptyFile):
            yield from textfile.chunks(file, path.name)
    except OSError as error:
        raise TraceError(f"{path}: cannot be read ({error.strerror or error}).") from None


def _json_rows(path: Path) -> Rows:
    # Stricter than the trace reader's parser: NaN or half a surrogate pair could be neither sent nor stored.
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    for place, number, item in _json_items(path):
        try:
            row = decode(item)
            # Counting brackets spares nearly every row the walk.
            if (text := bytes(item)).count(b"[") + text.count(b"{") > _MOST_LEVELS and _too_deep(row):
                raise RecursionError
        except RecursionError:
            yield f"{path.name}, {place} {number}: {_TOO_DEEP}."
        except ValueError as error:
            too_long = item == textfile.TOO_LONG
            problem = textfile.TOO_LONG_MESSAGE if too_long else f"not a JSON object ({error})"
            yield f"{path.name}, {place} {number}: {problem}."
        else:
            yield row


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MOST_LEVELS):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in chain.from_iterable(inner) if isinstance(each, dict | list)]):
            return False
    return True


def _json_items(path: Path) -> Iterator[tuple[str, int, bytes | msgspec.Raw]]:
    text = _chunks(path)
    head = next(text, b"")
    text = chain([head], text)
    if suffix(path) == ".json" and head.lstrip().startswith(b"["):
        try:
            items = msgspec.json.decode(b"".join(text), type=list[msgspec.Raw])
        except msgspec.DecodeError as error:
            raise TraceError(f"{path}: cannot be read ({error}).") from None
        except RecursionError:
            raise TraceError(f"{path}: {_TOO_DEEP}.") from None
        return (("item", number, item) for number, item in enumerate(items, start=1))
    lines = textfile.numbered(textfile.line_blocks(text))
    return (("line", number, line) for number, line in lines if not line.isspace())


def _find_header(path: Path, column: str) -> _Shape:
    """Prompts are full of commas and semicolons, so the file's name decides unless the lines prove more."""
    usual = _Shape(SEPARATORS[suffix(path)])
    lines = [line for _, line in islice(_lines(path), csvlines.TITLE_LINES)]
    if lines and (stated := re.fullmatch(rb'"?sep=([,;\t|])"?[,;\s]*', lines[0])):
        usual = _Shape(stated[1].decode(), title_lines=1)
    with suppress(_StrayQuote):
        if column in next(_records(path, usual), (1, []))[1]:
            return usual
    # The exact name goes first: a title may be the column's name in capitals.
    for loosely in (False, True):
        widths: dict[str, int] = {}
        for at, separator, cells in csvlines.headers(lines):
            named = spelled(column, cells) if loosely else column in cells
            # A title is narrower than the header. Below a line as wide, a cell with that name is data.
            if named and len(cells) > widths.get(separator, 1):
                return _Shape(separator, at)
            widths[separator] = max(widths.get(separator, 1), len(cells))
    return usual


def _table_rows(path: Path, shape: _Shape) -> Rows:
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
    records = csvlines.Records(
        lines, delimiter=shape.separator, quoting=shape.quoting, skipinitialspace=shape.spaced, strict=True
    )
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
    blocks = textfile.line_blocks(_chunks(path))
    lines = (part for block in blocks for line in block.lines() for part in line.splitlines(keepends=True))
    for number, line in enumerate(lines, start=1):
        if line == textfile.TOO_LONG:
            raise TraceError(f"{path.name}, line {number}: {textfile.TOO_LONG_MESSAGE}.")
        yield number, line
