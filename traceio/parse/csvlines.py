"""Delimited text, one record at a time, and the lines that may be its header."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from traceio.parse import textfile

TITLE_LINES = 50  # a header stands within so many lines
_DELIMITERS = ",;\t|"


def _decode(line: bytes) -> str:
    try:
        return line.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")  # what Excel writes on Windows


def headers(lines: Sequence[bytes]) -> Iterator[tuple[int, str, list[str]]]:
    """The place of each of the first lines, with each delimiter and the cells that it gives."""
    for at, line in enumerate(lines[:TITLE_LINES]):
        text = _decode(line[:100_000]).replace("\r", "").rstrip("\n").lstrip("#")
        for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            while cells and not cells[-1].strip():
                cells.pop()
            yield at, delimiter, cells


class Records:
    """Each record's cells as written, or why it has none. The attributes tell of the record just given."""

    def __init__(self, lines: Iterable[tuple[int, bytes]], **dialect: Any) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), textfile.MAX_LINE_BYTES))
        self._lines, self._dialect = lines, dialect
        self.line = self.size = 0  # where it starts, and its bytes
        self.last_line = b""
        self.unclosed = False  # the text ended inside its quotes

    def __iter__(self) -> Iterator[list[str] | csv.Error]:
        reader = csv.reader(self._texts(), **self._dialect)
        while True:
            self.size = 0
            try:
                yield next(reader)
            except csv.Error as error:
                yield error
            except StopIteration:
                return

    def _texts(self) -> Iterator[str]:
        for number, line in self._lines:
            if not self.size:
                self.line = number
            self.size += len(line)
            self.last_line = line
            yield _decode(line)
        self.unclosed = True
