"""The rows of text files as Arrow tables, with every value kept as it was written."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import msgspec
import pyarrow as pa

from replay.generate.text_files import SEPARATORS, Rows, reader, suffix
from traceio.common.errors import TraceError

BATCH_ROWS = 500
_MIXED = "mixed"
_TYPED_LEVELS = 16  # Arrow takes 64, and pandas and datasets slow down long before
_EXACT_IN_A_FLOAT = 2**53
_DTYPES = {None: "null", "wide": "int64"}
# None, a type's name, `_MIXED`, `[item shape]` or `{key: shape}`.
Shape = str | list[Any] | dict[str, Any] | None


class TextSource:
    """A column of mixed types or deep nesting is stored as JSON. A broken line is a row of nulls."""

    def __init__(self, name: str, paths: Sequence[Path], limit: int | None, column: str):
        self.name, self._limit = name, limit
        self._readers = [reader(path, column) for path in paths]
        self.broken: dict[int, str] = {}  # rows that could not be read, and why
        is_table = suffix(paths[0]) in SEPARATORS
        shapes: dict[str, Shape] = {}
        for number, row in enumerate(self._read()):
            if isinstance(row, str):
                self.broken[number] = row
                continue
            for key, value in row.items():
                shapes[key] = "string" if is_table else _widen(shapes.get(key), value)
        if self.broken and not shapes:
            remedy = "" if is_table else " Give a file with one JSON object a line."
            raise TraceError(self.broken[0] + remedy)
        self._mixed = {key for key, shape in shapes.items() if shape == _MIXED}
        self.features = datasets.Features({key: _feature(shape) for key, shape in shapes.items()})

    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        for row in self._read():
            yield dict.fromkeys(columns) if isinstance(row, str) else {key: row.get(key) for key in columns}

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, list[dict[str, Any]]]]:
        """Tables of every column, each with its `rows(columns)` from the same reading."""
        schema, rows = self.features.arrow_schema, self.rows(list(self.features))
        while batch := list(islice(rows, BATCH_ROWS)):
            arrays = [self._array([row[field.name] for row in batch], field) for field in schema]
            yield pa.Table.from_arrays(arrays, schema=schema), [{k: row[k] for k in columns} for row in batch]

    def _array(self, values: list[Any], field: pa.Field) -> pa.Array:
        if field.name in self._mixed:
            values = [None if value is None else msgspec.json.encode(value).decode() for value in values]
        return pa.array(values, field.type)

    def _read(self) -> Rows:
        return islice((row for read in self._readers for row in read()), self._limit)


def _widen(shape: Shape, value: Any, level: int = 0) -> Shape:
    """The narrowest shape that holds `value` and all that `shape` held, without changing any of them."""
    if value is None or shape == _MIXED:
        return shape
    if level > _TYPED_LEVELS:
        return _MIXED
    if isinstance(value, list):
        if not isinstance(shape, list | None):
            return _MIXED
        item = shape[0] if shape else None
        for each in value:
            item = _widen(item, each, level + 1)
        return _MIXED if item == _MIXED else [item]
    if isinstance(value, dict):
        known = dict.fromkeys(value) if shape is None else shape
        # A struct would fill missing keys with nulls and fix their order; Parquet has no empty struct.
        if not isinstance(known, dict) or not value or list(known) != list(value):
            return _MIXED
        fields = {key: _widen(known[key], each, level + 1) for key, each in value.items()}
        return _MIXED if _MIXED in fields.values() else fields
    kind = _scalar(value)
    if shape in (None, kind):
        return kind
    if not isinstance(shape, str) or "int64" not in (shape, kind):
        return _MIXED
    other = kind if shape == "int64" else shape
    return other if other in ("float64", "wide") else _MIXED


def _scalar(value: Any) -> str:
    if type(value) is int:
        if abs(value) <= _EXACT_IN_A_FLOAT:
            return "int64"
        return "wide" if abs(value) < 2**63 else _MIXED
    return {str: "string", bool: "bool", float: "float64"}[type(value)]


def _feature(shape: Shape) -> Any:
    if shape == _MIXED:  # early releases of datasets 4 have no JSON type, and give the text
        return datasets.Json() if hasattr(datasets, "Json") else datasets.Value("string")
    if isinstance(shape, list):
        return datasets.List(_feature(shape[0]))
    if isinstance(shape, dict):
        return {key: _feature(each) for key, each in shape.items()}
    return datasets.Value(_DTYPES.get(shape, shape))
