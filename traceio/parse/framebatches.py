"""Tables that already have types into batches: Parquet, data frames and Hugging Face data sets."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from traceio.common.errors import TraceError, damaged_parquet
from traceio.formats.choice import choose_format, choose_layout
from traceio.formats.known import Options
from traceio.formats.record import DURATIONS, Layout
from traceio.parse import unfolding
from traceio.parse.batch import HEAD_ROWS, Batch, Parse, as_text, cut, first_known, from_rows, gather, reached
from traceio.values import coerce, vectors

_SLICE_ROWS = 20_000
_STREAMED_ROWS = 2_000


def slices(source: Any) -> Iterator[pl.DataFrame]:
    """A frame, Arrow table or data set, a part at a time."""
    if isinstance(source, dict):
        if len(source) != 1:
            raise TraceError(f"The data set has the splits {', '.join(source)}. Pass one of them.")
        (source,) = source.values()
    features: Mapping[str, Any] = {}
    if hasattr(source, "with_format"):
        features = source.features.to_dict() if source.features else {}
    elif hasattr(source, "replace_schema_metadata"):
        features = _features(source.schema)
    return (_with_labels(frame, features) for frame in _slices(source))


def _features(schema: Any) -> Mapping[str, Any]:
    """What `datasets` has noted in an Arrow schema about the columns."""
    noted = (schema.metadata or {}).get(b"huggingface", b"{}")
    return json.loads(noted).get("info", {}).get("features") or {}


def _with_labels(frame: pl.DataFrame, features: Mapping[str, Any]) -> pl.DataFrame:
    """A `ClassLabel` column holds the places of its names, and -1 for none."""
    for column in frame:
        feature = features.get(column.name)
        if not isinstance(feature, dict):
            continue
        if feature.get("_type") == "ClassLabel":
            names = {"-1": None, **{str(at): name for at, name in enumerate(feature["names"])}}
            frame = frame.with_columns(as_text(column).replace(names).alias(column.name))
        elif column.dtype == pl.Struct and "ClassLabel" in str(feature):
            frame = frame.with_columns(_with_labels(column.struct.unnest(), feature).to_struct(column.name))
    return frame


def _slices(source: Any) -> Iterator[pl.DataFrame]:
    if hasattr(source, "with_format") and not hasattr(source, "__len__"):
        # A streamed data set would guess Arrow types from single rows, which then disagree.
        for batch in source.with_format(None).iter(batch_size=_STREAMED_ROWS):
            yield pl.DataFrame([_objects(values).alias(name) for name, values in batch.items()])
    elif hasattr(source, "with_format"):
        for table in source.with_format("arrow").iter(batch_size=_SLICE_ROWS):
            yield pl.DataFrame(table)
    elif isinstance(source, pl.LazyFrame):
        yield from source.collect_batches(chunk_size=_SLICE_ROWS)
    elif hasattr(source, "iloc") and source.ndim == 2:
        if source.columns.has_duplicates:
            raise TraceError("Two columns of the frame have the same name. Remove or rename one.")
        named = [name for name in source.index.names if name is not None and name not in source.columns]
        source = source.reset_index(named) if named else source
        for start in range(0, len(source), _SLICE_ROWS):
            part = source.iloc[start : start + _SLICE_ROWS]
            yield pl.DataFrame([_from_pandas(column).alias(str(name)) for name, column in part.items()])
    elif hasattr(source, "columns"):
        yield from pl.DataFrame(source).iter_slices(_SLICE_ROWS)
    else:
        raise TraceError(f"A {type(source).__name__} is not a table of requests.")


def _from_pandas(column: Any) -> pl.Series:
    from pandas.api.types import infer_dtype

    if column.dtype != object or infer_dtype(column) == "string":
        return pl.from_pandas(column)  # type: ignore[return-value]
    # Other objects stay as they are: Arrow would refuse mixed ones, or turn a bool among numbers into 1.
    return _objects([None if gap else value for value, gap in zip(column, column.isna(), strict=True)])


def _objects(values: list[Any]) -> pl.Series:
    plain = [value.isoformat() if hasattr(value, "isoformat") else value for value in values]
    return pl.Series(plain, dtype=pl.Object)


def parquet_slices(path: Path) -> Iterator[pl.DataFrame]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            features = _features(file.schema_arrow)
            for part in file.iter_batches(_SLICE_ROWS):
                yield _with_labels(pl.DataFrame(part), features)
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise damaged_parquet(path) from error


def read(
    frames: Iterator[pl.DataFrame], name: str, options: Options, path: Path | None = None
) -> tuple[Layout, Iterator[Parse]]:
    first = next((frame for frame in frames if len(frame)), None)
    if first is None:
        raise TraceError(f"{name} holds no rows.")
    # Python has no use for the times here, and cannot hold every one that a table can.
    elapsed = pl.selectors.duration()
    head = first.head(HEAD_ROWS).with_columns(
        (pl.selectors.temporal() - elapsed).cast(pl.Int64).cast(pl.String) + " ticks",
        elapsed.cast(pl.Int64).cast(pl.String) + " elapsed ticks",
    )
    rows, frames = head.to_dicts(), itertools.chain([first], frames)
    if (format := choose_format(rows, options)) and format.unfold:
        return unfolding.read(enumerate(_records(frames), 1), format, name, options, path, "row")
    layout = _with_durations(choose_layout(name, rows, options), first, name, options)
    return layout, _parts(frames, layout)


def _records(frames: Iterator[pl.DataFrame]) -> Iterator[dict[str, Any]]:
    """The rows as JSON would give them."""
    for frame in frames:
        spelled = frame.with_columns(pl.selectors.datetime().dt.to_string("iso:strict"))
        yield from map(_without_nulls, spelled.iter_rows(named=True, buffer_size=16))


def _with_durations(layout: Layout, frame: pl.DataFrame, name: str, options: Options) -> Layout:
    """A column of durations has its own unit, whatever that of the other time."""
    arrival, end = (next(iter(_columns(frame, layout, role)), None) for role in ("arrival", "end"))
    if arrival is not None and arrival.dtype == pl.Duration:
        unit = next(filter(None, map(coerce.named_unit, layout.names("end"))), None) or options.time_unit
        if end is not None and end.dtype.is_numeric() and unit is None:
            raise TraceError(
                f"{name}: {end.name} holds numbers in no stated unit. Give --time-unit s, ms, us or ns."
            )
        layout = dataclasses.replace(layout, time_unit="ns", end_unit=unit, unit_assumed=False)
    if layout.time_unit and end is not None and end.dtype == pl.Duration:
        layout = dataclasses.replace(layout, end_unit="ns")
    return layout


def _parts(frames: Iterator[pl.DataFrame], layout: Layout) -> Iterator[Parse]:
    start = 1
    for held in cut(frames, lambda frame: int(frame.estimated_size())):
        yield partial(parse, held, start, layout)
        start += sum(map(len, held))


def parse(frames: list[pl.DataFrame], start: int, layout: Layout) -> Batch:
    """`start` is the first row's number."""
    return gather(_batches(frames, start, layout), skip_bad=True)


def _batches(frames: Iterable[pl.DataFrame], start: int, layout: Layout) -> Iterator[Batch]:
    for frame in frames:
        numbers, size = range(start, start + len(frame)), int(frame.estimated_size())
        start += len(frame)
        found = {role: _columns(frame, layout, role) for role in layout.columns}
        sources = [column for role in ("messages", "prompt", "body") for column in found.pop(role, [])]
        columns = {
            role: first_known([_plain_type(column, role) for column in some])
            for role, some in found.items()
            if some
        }
        if any(column.null_count() < len(column) for column in sources):
            rows = frame.with_columns(pl.selectors.temporal().cast(pl.Int64)).to_dicts()
            plain = from_rows(list(map(_without_nulls, rows)), numbers, size, layout)
            columns["body"] = plain.columns["body"]
        yield Batch(columns, pl.Series(numbers), size)


def _without_nulls(value: Any) -> Any:
    """A table fills in every key that any row has. A request should carry only its own."""
    if hasattr(value, "tolist"):  # pandas holds a table's lists as arrays
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _columns(frame: pl.DataFrame, layout: Layout, role: str) -> list[pl.Series]:
    return [column for name in layout.names(role) if (column := _column(frame, name)) is not None]


def _column(frame: pl.DataFrame, name: str) -> pl.Series | None:
    for column in frame:
        folded = coerce.fold(column.name)
        if folded == name:
            return column
        if name.startswith(f"{folded}.") and column.dtype == pl.Struct:
            return _column(column.struct.unnest(), name[len(folded) + 1 :])
        if name.startswith(f"{folded}.") and column.dtype in (pl.Object, pl.String):
            objects = coerce.outer_names(name)
            return _objects([reached({folded: value}, objects).get(name) for value in column])
    return None


def _plain_type(column: pl.Series, role: str) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pl.Array):
        return _plain_type(column.arr.to_list(), role)
    if dtype == pl.Duration:
        ns = column.dt.total_nanoseconds()
        return vectors.divide(ns, 1e9 / DURATIONS[role]) if role in DURATIONS else ns
    if dtype == pl.Struct and role == "error":  # a table fills in an absent object's keys
        return as_text(_objects([_without_nulls(value) for value in column]))
    if dtype == pl.Struct:
        return column.struct.json_encode()
    if isinstance(dtype, pl.List) and role == "block_ids" and dtype.inner.is_signed_integer():
        return column.cast(pl.List(pl.Int64))
    if isinstance(dtype, pl.List) and role == "block_ids" and dtype.inner == pl.Float32:
        raise TraceError(
            f"{column.name} holds 32-bit floats, which merge block ids. Keep the ids as integers."
        )
    if dtype == pl.Binary:
        return pl.Series([_spelled(value) if value else None for value in column], dtype=pl.String)
    if dtype == pl.Date:
        return column.cast(pl.Datetime("ms"))
    if dtype in (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32):
        return column.cast(pl.Int64)
    return column if dtype in (pl.Int64, pl.Float64, pl.Datetime) else as_text(column)


def _spelled(value: bytes) -> str:
    """Bytes as text if they are that, else, as with a UUID, in hexadecimal."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
