"""Lists of short block ids from their JSON text, at about twice the speed of splitting and casting.

Parsing ids is most of the work of reading a buckets file, and published ids have at most nine digits.
"""

from __future__ import annotations

import itertools

import numpy as np
import polars as pl
import pyarrow as pa

_SHORT_IDS = r"^\[(?:[0-9]{1,9}(?:, ?[0-9]{1,9})*)?\]$"
_PIECE_BYTES = 1 << 18  # so that every step stays in the processor's cache
# Element n keeps the values of the last n digits of eight bytes.
_LAST_DIGITS = np.array([0x0F0F0F0F0F0F0F0F >> 8 * (8 - n) << 8 * (8 - n) for n in (*range(9), 8)], np.uint64)


def short_id_lists(texts: pl.Series) -> pl.Series | None:
    """Lists of ids of up to nine digits, read eight at a time. None if any text is of another kind."""
    if texts.has_nulls() or not len(texts) or not texts.str.contains(_SHORT_IDS).all():
        return None
    array = texts.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
    data = np.frombuffer(array.buffers()[2], np.uint8)
    cuts = sorted({*offsets.searchsorted(np.arange(offsets[0], offsets[-1], _PIECE_BYTES)), len(array)})
    values = np.empty((offsets[-1] - offsets[0]) // 2, np.uint64)
    counts, total = [np.zeros(1, np.int64)], 0
    for low, high in itertools.pairwise(cuts):
        piece = np.concatenate([np.zeros(8, np.uint8), data[offsets[low] : offsets[high]]])
        digit = piece - 48 < 10
        edges = np.flatnonzero(digit[1:] != digit[:-1])
        before, last = edges[::2], edges[1::2]
        sizes = last - before
        words = np.ndarray(len(piece) - 7, "<u8", piece, strides=1)[last - 7] & _LAST_DIGITS[sizes]
        # Neighbouring digits join into pairs, pairs into fours and fours into eights.
        words = (words * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
        words = (words * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
        words = words * (10_000 << 32 | 1) >> 32
        nine = np.flatnonzero(sizes == 9)
        words[nine] += (piece[last[nine] - 8] - 48).astype(np.uint64) * 10**8
        values[total : total + len(words)] = words
        counts.append(total + last.searchsorted(offsets[low + 1 : high + 1] - offsets[low] + 7))
        total += len(words)
    # Arrow's friendlier constructors import pandas, which takes longer than all of this.
    ids = pa.Array.from_buffers(pa.int64(), total, [None, pa.py_buffer(values[:total].copy())])
    buffers = [None, pa.py_buffer(np.concatenate(counts))]
    return pl.Series(pa.Array.from_buffers(pa.large_list(pa.int64()), len(array), buffers, children=[ids]))
