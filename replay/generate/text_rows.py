"""The rows of text files as Arrow tables, with every value kept as it was written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import msgspec
import pyarrow as pa

from traceio.common.errors import TraceError
from traceio.parse import textfile

_MIXED = "mixed"
_EXACT_IN_A_FLOAT = 2**53
_DTYPES = {None: "null", "wide": "int64"}
# None, a type's name, `_MIXED`, `[item shape]` or `{key: shape}`.
Shape = str | list[Any] | dict[str, Any] | None
# Each row, or the reason that it cannot be read.
Rows = Iterator[dict[str, Any] | str]


def suffix(path: Path) -> str:
    """The name's ending in lower case, before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def chunks(path: Path) -> Iterator[bytes]:
    """The file's text as UTF-8. An empty file has no rows, which is no fault in one file of many."""
    try:
        with path.open("rb") as file, suppress(textfile.EmptyFile):
            yield from textfile.chunks(file, path.name)
    except OSError as error:
        raise TraceError(f"{path}: cannot be read ({error.strerror or error}).") from None


class TextRows:
    """A column whose values have no one type is stored as JSON. A broken line is a row of nulls."""

    def __init__(
        self, paths: Sequence[Path], read: Callable[[Path], Rows], limit: int | None, remedy: str = ""
    ):
        """`remedy` ends the error when no row at all can be read."""
        self._paths, self._read, self._limit = paths, read, limit
        self.broken: dict[int, str] = {}
        shapes: dict[str, Shape] = {}
        for number, row in enumerate(self._rows()):
            if isinstance(row, str):
                self.broken[number] = row
                continue
            for name, value in row.items():
                shapes[name] = _widen(shapes.get(name), value)
        if self.broken and not shapes:
            raise TraceError(self.broken[0] + remedy)
        self._mixed = {name for name, shape in shapes.items() if shape == _MIXED}
        self.features = datasets.Features({name: _feature(shape) for name, shape in shapes.items()})

    def tables(self, columns: Sequence[str], size: int) -> Iterator[pa.Table]:
        schema = datasets.Features({name: self.features[name] for name in columns}).arrow_schema
        rows = self.rows()
        while batch := list(islice(rows, size)):
            arrays = [self._array([row.get(field.name) for row in batch], field) for field in schema]
            yield pa.Table.from_arrays(arrays, schema=schema)

    def rows(self) -> Iterator[dict[str, Any]]:
        return ({} if isinstance(row, str) else row for row in self._rows())

    def _array(self, values: list[Any], field: pa.Field) -> pa.Array:
        if field.name in self._mixed:
            values = [None if value is None else msgspec.json.encode(value).decode() for value in values]
        return pa.array(values, field.type)

    def _rows(self) -> Rows:
        return islice((row for path in self._paths for row in self._read(path)), self._limit)


def _widen(shape: Shape, value: Any) -> Shape:
    """The narrowest shape that holds `value` and all that `shape` held, without changing any of them."""
    if value is None or shape == _MIXED:
        return shape
    if isinstance(value, list):
        if not isinstance(shape, list | None):
            return _MIXED
        item = shape[0] if shape else None
        for each in value:
            item = _widen(item, each)
        return _MIXED if item == _MIXED else [item]
    if isinstance(value, dict):
        known = dict.fromkeys(value) if shape is None else shape
        # A struct would fill missing keys with nulls and fix their order; Parquet has no empty struct.
        if not isinstance(known, dict) or not value or list(known) != list(value):
            return _MIXED
        fields = {key: _widen(known[key], each) for key, each in value.items()}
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
