"""ISO times in UTC, in one compiled pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl

from traceio.common.jit import kernel
from traceio.values import arrays

_SHAPE = np.frombuffer(b"0000-00-00T00:00:00", np.uint8)
_UTC = np.frombuffer(b"+00:00", np.uint8)
_DAYS_BEFORE = np.array([0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365])
_ZERO, _T, _Z, _SPACE, _POINT = b"0TZ ."
_NO_ZONE, _MARKED = 1, 2


def plain_instants(texts: pl.Series) -> tuple[pl.Series, int]:
    """Nanoseconds of times like 2025-08-21T14:34:25.590Z, null for others, and how many have a UTC mark."""
    values, kinds = np.zeros(len(texts), np.int64), np.zeros(len(texts), np.uint8)
    _parse(*arrays.text_buffers(texts.fill_null("")), values, kinds)
    return arrays.integers(values, kinds > 0), int(np.count_nonzero(kinds == _MARKED))


@kernel
def _parse(data: np.ndarray, offsets: np.ndarray, values: np.ndarray, kinds: np.ndarray) -> None:
    for row in range(len(values)):
        at, end = offsets[row], offsets[row + 1]
        if end - at < len(_SHAPE):
            continue
        plain: Any = True
        digits = 0
        for place in range(len(_SHAPE)):
            byte, usual = data[np.uint64(at + place)], _SHAPE[place]
            if usual == _ZERO:
                plain &= np.uint8(byte - _ZERO) < 10
                digits = digits * 10 + (byte & 15)
            else:
                plain &= byte == usual or (usual == _T and byte == _SPACE)
        year, month, day = digits // 10**10, digits // 10**8 % 100, digits // 10**6 % 100
        hour, minute, second = digits // 10**4 % 100, digits // 100 % 100, digits % 100
        if not plain or not 1900 < year < 2100 or not 0 < month < 13 or hour > 23 or max(minute, second) > 59:
            continue
        leap = year % 4 == 0
        if not 0 < day <= _DAYS_BEFORE[month] - _DAYS_BEFORE[month - 1] + (leap and month == 2):
            continue
        at += len(_SHAPE)
        ns, scale = 0, 10**9
        if at < end and data[at] == _POINT:
            at += 1
            while at < end and scale > 1 and np.uint8(data[at] - _ZERO) < 10:
                scale //= 10
                ns += (data[at] & 15) * scale
                at += 1
            plain = scale < 10**9
        if end - at == len(_UTC):
            for place in range(len(_UTC)):
                plain &= data[at + place] == _UTC[place]
        elif at < end:
            plain &= end - at == 1 and data[at] == _Z
        if plain:
            days = (year - 1970) * 365 + (year - 1969) // 4 + _DAYS_BEFORE[month - 1] + day - 1
            hours = (days + (leap and month > 2)) * 24 + hour
            values[row] = ((hours * 60 + minute) * 60 + second) * 10**9 + ns
            kinds[row] = _MARKED if at < end else _NO_ZONE
