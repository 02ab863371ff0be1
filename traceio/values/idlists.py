"""Lists of block ids from their JSON text, in one compiled pass that leaves Python free to parse on."""

from __future__ import annotations

import numpy as np
import polars as pl

from traceio.common.jit import kernel
from traceio.values import arrays

_OPEN, _CLOSE, _COMMA, _SPACE, _ZERO = b"[], 0"
_MAX_DIGITS = 18  # any such number fits 64 bits


def plain_id_lists(texts: pl.Series) -> pl.Series | None:
    """Lists such as `[1, 2]` or `[1,2]`, of ids with no sign. None if any text is of another kind."""
    if texts.has_nulls() or not len(texts):
        return None
    ids, ends = _parse(*arrays.text_buffers(texts))
    return arrays.lists(ids, ends) if len(ends) > len(texts) else None


@kernel
def _parse(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the offsets of the lists before the first text that is not plain."""
    room = len(offsets)
    for at in range(len(data)):
        room += data[at] == _COMMA
    ids, ends, total = np.empty(room, np.int64), np.zeros(len(offsets), np.int64), 0
    for row in range(len(offsets) - 1):
        at, last = offsets[row] + 1, offsets[row + 1] - 1
        plain = at <= last and data[at - 1] == _OPEN and data[last] == _CLOSE
        while plain and at < last:
            start, value = at, 0
            # The closing bracket ends this loop at the latest. An unsigned index needs no test for a sign.
            while np.uint8(data[np.uint64(at)] - _ZERO) < 10:
                value = value * 10 + (data[np.uint64(at)] & 15)
                at += 1
            ids[total] = value
            total += 1
            plain = 0 < at - start <= _MAX_DIGITS
            if at < last:
                plain &= data[at] == _COMMA
                at += 2 if data[at + 1] == _SPACE else 1
                plain &= at < last
        if not plain:
            return ids[:0], ends[: row + 1]
        ends[row + 1] = total
    return ids[:total], ends
