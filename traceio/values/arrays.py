"""Between polars columns and the arrays of kernels. Arrow's friendlier ways would import pandas."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa


class Numbers(NamedTuple):
    """A column as kernels take it. What stands in the place of a null is arbitrary."""

    values: np.ndarray
    bits: np.ndarray  # set where a value is known. Empty if all are
    offset: int  # of the first value's bit


def buffers(array: pa.Array) -> Numbers:
    """Of whole numbers, times or floats. They are read-only, so that one compiled kernel serves."""
    (bits, data), width = array.buffers(), array.type.bit_width // 8
    letter = (
        "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    )
    kind = f"{letter}{width}"
    values = np.frombuffer(data or b"", kind, len(array), array.offset * width if len(array) else 0)
    known = np.frombuffer(bits if array.null_count else b"", np.uint8)
    values.flags.writeable = known.flags.writeable = False
    return Numbers(values, known, array.offset)


def text_buffers(column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the texts end to end, and where each starts and the last ends."""
    array = column.to_arrow(compat_level=pl.CompatLevel.oldest())
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
    return np.frombuffer(array.buffers()[2], np.uint8), offsets


def text_spans(column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Bytes, and a row for each text: its size and, if that is over 12, its start. Seldom a copy."""
    array = column.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    if len(array.buffers()) != 3:
        data, offsets = text_buffers(column)
        return data, np.column_stack([np.diff(offsets), offsets[:-1]])
    views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), array.offset * 16)
    return np.frombuffer(array.buffers()[2], np.uint8), views.reshape(-1, 4)[:, ::3].astype(np.int64)


def items(column: pl.Series) -> pl.Series:
    """Those of a column of lists, end to end."""
    lists = column.to_arrow()
    if lists.null_count:
        return _series(lists.flatten())
    ends = buffers(lists.offsets).values
    return _series(lists.values[ends[0] : ends[-1]])


def integers(values: np.ndarray, known: np.ndarray | None = None) -> pl.Series:
    return _series(_array(pa.int64(), len(values), known, values))


def floats(values: np.ndarray, known: np.ndarray | None = None) -> pl.Series:
    return _series(_array(pa.float64(), len(values), known, values))


def texts(data: np.ndarray | bytes, offsets: np.ndarray, known: np.ndarray | None = None) -> pl.Series:
    return _series(_array(pa.large_string(), len(offsets) - 1, known, offsets, data))


def viewed(data: np.ndarray, views: np.ndarray, known: np.ndarray | None = None) -> pl.Series:
    """Texts in the form that polars itself has, so that nothing is copied."""
    return _series(_array(pa.string_view(), len(views), known, views, data))


def lists(values: np.ndarray, offsets: np.ndarray, known: np.ndarray | None = None) -> pl.Series:
    inner = [_array(pa.int64(), len(values), None, values)]
    return _series(_array(pa.large_list(pa.int64()), len(offsets) - 1, known, offsets, inner=inner))


def _series(array: pa.Array) -> pl.Series:
    """Given the array itself, polars imports `pyarrow.compute`, which takes longer than a small read."""
    return pl.Series(SimpleNamespace(__arrow_c_array__=array.__arrow_c_array__))


def _array(
    kind: pa.DataType,
    size: int,
    known: np.ndarray | None,
    *data: np.ndarray | bytes,
    inner: list[pa.Array] | None = None,
) -> pa.Array:
    bits = None if known is None or known.all() else pa.py_buffer(np.packbits(known, bitorder="little"))
    return pa.Array.from_buffers(kind, size, [bits, *map(pa.py_buffer, data)], children=inner)
