"""Times, durations and counts that Parquet holds as numbers, each picked, checked and typed in one loop.

`Normaliser` defines the result. Where a value would be a fault or needs its care, these give up.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from traceio.common.jit import kernel, step
from traceio.formats.record import DURATIONS, SPANS, TIMES, Layout
from traceio.ingest.tally import NO_KEY, Tally
from traceio.trace import SCHEMA
from traceio.values import arrays, coerce
from traceio.values.arrays import Numbers
from traceio.values.coerce import MAX_COUNT, MAX_NS

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "token_count", "reused_buckets")
ROLES = frozenset((*TIMES, *DURATIONS, *_COUNTS))


def suit(layout: Layout, columns: Mapping[str, pa.Array]) -> bool:
    """Whether `typed` knows the types of these roles' columns."""

    def known(role: str, kind: pa.DataType) -> bool:
        if role in TIMES:
            return _unit(layout, role, kind) in coerce.NS_PER_UNIT
        return pa.types.is_signed_integer(kind) or pa.types.is_float64(kind)

    one_each = all(len(columns.keys() & set(roles)) <= 1 for roles in SPANS.values())
    return one_each and all(known(role, column.type) for role, column in columns.items())


def _unit(layout: Layout, role: str, kind: pa.DataType) -> str | None:
    if pa.types.is_timestamp(kind):
        return None if kind.unit == "s" else str(kind.unit)
    if pa.types.is_signed_integer(kind):
        return layout.time_unit if role == "arrival" else layout.end_unit
    return None


def typed(
    layout: Layout, columns: Mapping[str, pa.Array], places: Ints, ok: Flags, tally: Tally
) -> dict[str, pl.Series] | None:
    """The typed columns of the rows at these places. If the result is None, the tally is spoilt."""
    size, found = len(places), {}
    units = {role: _unit(layout, role, columns[role].type) or "" for role in TIMES if role in columns}
    scales = {role: coerce.NS_PER_UNIT[unit] for role, unit in units.items()}
    arrival, known = _empty(size, np.int64), np.empty(size, np.bool_)
    if not _arrivals(arrays.buffers(columns["arrival"]), places, scales["arrival"], arrival):
        return None
    found["arrival"] = arrays.integers(arrival).cast(SCHEMA["arrival"])
    given = {"arrival": size}
    for name, roles in SPANS.items():
        for role in columns.keys() & set(roles):
            source, seconds = arrays.buffers(columns[role]), _empty(size, np.float64)
            if role in TIMES:
                given[role], sound = _spans(source, places, scales[role], arrival, seconds, known)
            else:
                given[role], sound = _durations(source, places, DURATIONS[role], seconds, known)
            if not sound:
                return None
            found[name] = arrays.floats(seconds, known)
            if negative := given[role] - found[name].count():
                tally.coerced[name, "negative: nulled"] += negative
    for role in filter(columns.__contains__, _COUNTS):
        counts = _empty(size, np.int64)
        if not _counts(arrays.buffers(columns[role]), places, ok, counts, known):
            return None
        found[role] = arrays.integers(counts, known)
    for role in TIMES:
        if role in columns:
            spelling = _spelling(columns[role].type, units[role])
            tally.spellings.update({(role, spelling): given[role], (role, "missing"): size - given[role]})
        else:
            tally.spellings[role, NO_KEY] += size
    tally.spellings = +tally.spellings
    return found


def _spelling(kind: pa.DataType, unit: str) -> str:
    if pa.types.is_timestamp(kind):
        return "UTC mark" if kind.tz else "no zone"
    return f"number of {unit}"


def _empty(size: int, kind: Any) -> NDArray[Any]:
    # Arrow's allocator keeps its pages. Fresh ones cost more than the loop that fills them.
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(kind).itemsize), kind)


def chosen(keep: Flags) -> Ints:
    places = _empty(len(keep), np.int64)
    return places[: _places(keep, places)]


def shifted(places: Ints, by: int) -> pl.Series:
    return arrays.integers(np.add(places, by, out=_empty(len(places), np.int64)))


def picked(column: pa.Array, places: Ints) -> pl.Series:
    """Of a column of whole numbers."""
    values, known = _empty(len(places), np.int64), np.empty(len(places), np.bool_)
    _pick(arrays.buffers(column), places, values, known)
    return arrays.integers(values, known)


def narrow(keep: Flags, codes: pa.Array, passing: Flags) -> int:
    """Clear `keep` where a row has a code that does not pass, and count those rows."""
    return _narrow(keep, arrays.buffers(codes), passing)


@step
def _at(source: Numbers, place: int) -> tuple[Any, bool]:
    bit = np.uint64(place + source.offset)
    known = len(source.bits) == 0 or source.bits[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1 == 1
    return source.values[np.uint64(place)], known


@kernel
def _narrow(keep: Flags, codes: Numbers, passing: Flags) -> int:
    cleared = 0
    for at in range(len(keep)):
        code, known = _at(codes, at)
        leaves = keep[at] & known & ~passing[min(max(int(code), 0), len(passing) - 1)]
        keep[at] ^= leaves
        cleared += leaves
    return cleared


@kernel
def _places(keep: Flags, places: Ints) -> int:
    count = 0
    for at in range(len(keep)):
        places[count] = at
        count += keep[at]
    return count


@kernel
def _pick(source: Numbers, places: Ints, values: Ints, known: Flags) -> None:
    for at in range(len(places)):
        values[at], known[at] = _at(source, places[at])


@kernel
def _arrivals(source: Numbers, places: Ints, scale: int, arrival: Ints) -> bool:
    limit, sound = MAX_NS // scale - 1, True
    for at in range(len(places)):
        value, known = _at(source, places[at])
        sound &= known & (value >= -limit) & (value <= limit)
        arrival[at] = value * scale
    return sound


@kernel
def _spans(
    source: Numbers, places: Ints, scale: int, arrival: Ints, seconds: NDArray[np.float64], known: Flags
) -> tuple[int, bool]:
    limit, given, sound = MAX_NS // scale - 1, 0, True
    for at in range(len(places)):
        value, there = _at(source, places[at])
        sound &= (not there) | ((value >= -limit) & (value <= limit))
        span = value * scale - arrival[at]
        seconds[at], known[at] = span / 1e9, there & (span >= 0)
        given += there
    return given, sound


@kernel
def _durations(
    source: Numbers, places: Ints, divisor: int, seconds: NDArray[np.float64], known: Flags
) -> tuple[int, bool]:
    given, sound = 0, True
    for at in range(len(places)):
        value, there = _at(source, places[at])
        span = value / divisor
        sound &= (not there) | (abs(span) < np.inf)
        seconds[at], known[at] = span, there & (span >= 0)
        given += there
    return given, sound


@kernel
def _counts(source: Numbers, places: Ints, ok: Flags, counts: Ints, known: Flags) -> bool:
    odd = 0
    for at in range(len(places)):
        value, there = _at(source, places[at])
        count = int(min(max(value, -MAX_COUNT), MAX_COUNT) if not np.isnan(value) else 0)
        odd += there & (count != value)
        counts[at], known[at] = count, there & (count + ok[at] > 0)  # of a failure, 0 says nothing
    return odd == 0
