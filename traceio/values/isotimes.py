"""ISO times in UTC, in one compiled pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl

from traceio.common.jit import kernel, step
from traceio.values import arrays

_CLOCK_BYTES = len("0000-00-00T00:00:00")
_NS_OF_LAST_PLACE = 10 ** np.arange(9, -1, -1)
_UTC = np.frombuffer(b"+00:00", np.uint8)
_DAYS_BEFORE = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])
_ZERO, _T, _Z, _SPACE, _POINT, _DASH, _COLON = b"0TZ .-:"
_NO_ZONE, _MARKED = 1, 2


def plain_instants(texts: pl.Series) -> tuple[pl.Series, int]:
    """Nanoseconds of times like 2025-08-21T14:34:25.590Z, null for others, and how many have a UTC mark."""
    values, kinds = np.zeros(len(texts), np.int64), np.zeros(len(texts), np.uint8)
    data, spans = arrays.text_spans(texts)
    if texts.has_nulls():
        spans[texts.is_null().to_numpy(), 0] = 0
    _parse(data, spans, values, kinds)
    return arrays.integers(values, kinds > 0), int(np.count_nonzero(kinds == _MARKED))


@step
def _byte(data: np.ndarray, at: int) -> Any:
    return np.int64(data[np.uint64(at)])


@step
def _pair(data: np.ndarray, at: int) -> Any:
    """The value of two digits. With any other letter, it is past all limits."""
    tens, ones = _byte(data, at) - _ZERO, _byte(data, at + 1) - _ZERO
    return tens * 10 + ones if (np.uint64(tens) < 10) & (np.uint64(ones) < 10) else 10_000


@step
def _seconds(data: np.ndarray, at: int) -> tuple[int, bool]:
    """Since 1970, and whether the text starts with a date and a time of day."""
    year = _pair(data, at) * 100 + _pair(data, at + 2)
    month, day = _pair(data, at + 5), _pair(data, at + 8)
    hour, minute, second = _pair(data, at + 11), _pair(data, at + 14), _pair(data, at + 17)
    plain = (_byte(data, at + 4) == _DASH) & (_byte(data, at + 7) == _DASH)
    plain &= (_byte(data, at + 10) == _T) | (_byte(data, at + 10) == _SPACE)
    plain &= (_byte(data, at + 13) == _COLON) & (_byte(data, at + 16) == _COLON)
    if not (plain and 1900 < year < 2100 and 0 < month < 13 and hour < 24 and minute < 60 and second < 60):
        return 0, False
    leap, before = year & 3 == 0, _DAYS_BEFORE[month - 1]
    days = (year - 1970) * 365 + ((year - 1969) >> 2) + before + day - 1 + (leap & (month > 2))
    in_month = 0 < day <= _DAYS_BEFORE[month] - before + (leap & (month == 2))
    return ((days * 24 + hour) * 60 + minute) * 60 + second, in_month


@kernel
def _parse(data: np.ndarray, spans: np.ndarray, values: np.ndarray, kinds: np.ndarray) -> None:
    for row in range(len(values)):
        if spans[row, 0] < _CLOCK_BYTES:
            continue
        seconds, plain = _seconds(data, spans[row, 1])
        at, end = spans[row, 1] + _CLOCK_BYTES, spans[row, 1] + spans[row, 0]
        ns, places = 0, 0
        if at < end and _byte(data, at) == _POINT:
            at += 1
            while at < end and places < 9 and np.uint64(_byte(data, at) - _ZERO) < 10:
                ns, places, at = ns * 10 + _byte(data, at) - _ZERO, places + 1, at + 1
            plain &= places > 0
        if end - at == len(_UTC):
            for place in range(len(_UTC)):
                plain &= _byte(data, at + place) == _UTC[place]
        elif at < end:
            plain &= end - at == 1 and _byte(data, at) == _Z
        if plain:
            values[row] = seconds * 10**9 + ns * _NS_OF_LAST_PLACE[places]
            kinds[row] = _MARKED if at < end else _NO_ZONE
