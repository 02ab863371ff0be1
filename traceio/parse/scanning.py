"""JSON lines into a batch by way of the compiled scanner."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from traceio.common.jit import announce
from traceio.formats.record import TIMES
from traceio.parse import scanner
from traceio.parse.batch import Batch
from traceio.parse.jsonkeys import Field, Keys, is_numeric
from traceio.parse.scanner import DECIMAL, IDS, INTEGER, NESTED, NULL, OBJECT, OTHER_SCALAR, STRING, TEXT
from traceio.parse.textfile import CHUNK_BYTES, Block
from traceio.parse.wide import PADDING
from traceio.values import arrays, coerce, vectors

_SCALAR = NULL | TEXT | INTEGER | DECIMAL | OTHER_SCALAR | STRING

# No row keeps these texts, so they are packed apart from those that stay in memory.
_SHORT_LIVED = (*TIMES, "ok", "parameters")

announce(scanner.scan, "Compiling the JSON scanner, which happens once.")


class Scan:
    """One pass over some blocks. Lines are numbered by their place among them, from 0."""

    def __init__(self, blocks: Sequence[Block], keys: Keys) -> None:
        self._keys, self._size = keys, sum(map(Block.size, blocks))
        pieces = [*(piece for block in blocks for piece in block.pieces()), b"\n" * (PADDING + 1)]
        self._data = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])
        self._expected, lines = _expected(keys.fields), sum(len(block.numbers) for block in blocks)
        shape = self._expected.slots.max() + 1, lines
        self._cells = scanner.Found(
            np.zeros(shape, np.uint16), np.empty((*shape, 2), np.int64), np.zeros(shape, np.int64)
        )
        # Memory that is never written to is not taken.
        stored = (field for field, slot in zip(keys.fields, self._expected.slots, strict=False) if slot >= 0)
        self._packed = scanner.Packed(
            (np.empty(len(self._data), np.uint8), np.empty(len(self._data), np.uint8)),
            np.zeros(2, np.int64),
            np.array([field.role in _SHORT_LIVED for field in stored], np.int64),
        )
        self._ids = np.empty(self._size // 2 if (self._expected.kinds & IDS).any() else 0, np.int64)
        self._id_ends, self._ends = np.zeros(lines + 1, np.int64), np.empty(lines, np.int64)
        self._rows = scanner.scan(
            self._data, self._expected, self._cells, self._packed, self._ids, self._id_ends, self._ends
        )
        self._ids.resize(self._id_ends[self._rows], refcheck=False)
        self._packed.texts[0].resize(self._packed.sizes[0], refcheck=False)
        self.odd = np.flatnonzero(self._ends < 0)

    def is_utf8(self) -> bool:
        """The scanner takes any byte above 127 in a string."""
        try:
            return bool(self._data.max() < 128 or str(self._data.data, "utf-8"))
        except UnicodeDecodeError:
            return False

    def odd_blocks(self, most: int | None = None) -> Iterator[Block]:
        odd, text = self.odd[:most], self._data.data[: self._size]
        starts, ends = np.where(odd, np.abs(self._ends[odd - 1]), 0), -self._ends[odd]
        cuts = np.flatnonzero(np.diff((ends - starts).cumsum() // CHUNK_BYTES)) + 1
        for lines in np.split(np.stack([odd, starts, ends]), cuts, axis=1):
            numbers, *spans = lines.tolist()
            yield Block(numbers, b"".join(text[start:end] for start, end in zip(*spans, strict=True)))

    def batch(self) -> Batch:
        """Of the lines that are not odd."""
        return Batch(self._keys.columns(self._column), pl.Series(np.flatnonzero(self._ends > 0)), self._size)

    def _column(self, field: int, role: str) -> pl.Series:
        slot = self._expected.slots[field]
        kinds, views, values = (part[slot, : self._rows] for part in self._cells)
        found, known = np.bitwise_or.reduce(kinds) & ~np.uint16(NULL), kinds > NULL
        if found == IDS:
            return arrays.lists(self._ids, self._id_ends[: self._rows + 1], known)
        if found == INTEGER and is_numeric(role):
            return arrays.integers(values.copy(), known)
        texts = arrays.viewed(self._packed.texts[self._packed.buffers[slot]], views.copy(), known)
        if found & DECIMAL:
            spelled = texts.cast(pl.Float64, strict=False).cast(pl.String)
            texts = spelled.zip_with(pl.Series(kinds == DECIMAL), texts)
        if found & OTHER_SCALAR:
            rows = np.flatnonzero(kinds == OTHER_SCALAR)
            distinct, places = vectors.distinct(texts.gather(rows))
            plain = pl.Series([coerce.text(json.loads(text)) for text in distinct], dtype=pl.String)
            texts = texts.scatter(rows, plain.gather(places))
        return texts


def _expected(fields: Sequence[Field]) -> scanner.Expected:
    keys = [f'{field.key}"'.encode() for field in fields]
    stored = np.array([*(bool(field.role) or field.is_object for field in fields), False])
    return scanner.Expected(
        np.frombuffer(b"".join(keys) + bytes(PADDING), np.uint8),
        np.cumsum([0, *map(len, keys)]),
        np.array([*(len(fields) if field.parent is None else field.parent for field in fields), -1]),
        np.array([*map(_kinds, fields), OBJECT]),
        np.where(stored, stored.cumsum() - 1, -1),
    )


def _kinds(field: Field) -> int:
    if field.is_object:
        return NULL | OBJECT
    if field.only_null:
        return NULL
    if field.role is None:
        return _SCALAR | NESTED
    if field.raw:
        return NULL | (IDS if field.role == "block_ids" else NESTED)
    return _SCALAR
