"""A source is read three times: to check it, to ask, and to write. Each reading must give the same rows."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from replay.generate.source import Source
from traceio.common.errors import TraceError
from traceio.text.tokenizer import first_line

_encode = msgspec.json.Encoder(enc_hook=repr).encode


class Pinned:
    """`columns` decide a row's request. No row is given out unless they are as in the first reading.

    The journal holds `digest`, so every answer in it belongs to the row of that content.
    """

    def __init__(self, source: Source, columns: Sequence[str]) -> None:
        self.source, self._columns, self._marks = source, columns, array("Q")
        whole = hashlib.sha256()
        with self._reading():
            for row in source.rows(columns):
                whole.update(encoded := _encode(row))
                self._marks.append(xxh3_64_intdigest(encoded))
        self.count, self.digest = len(self._marks), whole.hexdigest()[:32]

    def rows(self) -> Iterator[dict[str, Any]]:
        seen = 0
        with self._reading():
            for row in self.source.rows(self._columns):
                seen = self._check([row], seen)
                yield row
        self._check_end(seen)

    def tables(self) -> Iterator[pa.Table]:
        """Every column."""
        seen = 0
        with self._reading():
            for table, rows in self.source.batches(self._columns):
                seen = self._check(rows, seen)
                yield table
        self._check_end(seen)

    def _check(self, rows: Iterable[dict[str, Any]], seen: int) -> int:
        for row in rows:
            if seen == self.count or xxh3_64_intdigest(_encode(row)) != self._marks[seen]:
                raise self._changed(seen)
            seen += 1
        return seen

    def _check_end(self, seen: int) -> None:
        if seen < self.count:
            raise self._changed(seen)

    def _changed(self, row: int) -> TraceError:
        return TraceError(
            f"{self.source.name} changed at row {row:,} while it was answered. The answers so far belong to "
            "the rows that it had at the start. Restore it and use --resume."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, OverflowError, KeyError) as error:
            raise TraceError(
                f"{self.source.name} cannot be read ({first_line(error)}). "
                "If it changed during the run, restore it and use --resume."
            ) from error
