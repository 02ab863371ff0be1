"""Numbers in bins, by the leading bits of their floats. The sign is ignored, as only -0.0 has one."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.common.jit import kernel, step
from traceio.values import arrays
from traceio.values.arrays import Numbers

Ints = NDArray[np.int64]

SHIFT = 42  # 1,024 bins to a doubling
_LARGEST, _FRACTION_BITS, _EXPONENTS = 2**63 - 1, 52, 2048
_A_DOUBLING = 1 << (_FRACTION_BITS - SHIFT)
_BLOCK = 2048


class Histogram:
    """Only the doublings that hold a value take memory."""

    def __init__(self) -> None:
        self._starts = np.full(_EXPONENTS, -1)  # of each doubling's bins in the table
        self._table = np.zeros((0, 4), np.int64)  # a count, and the bits of the least, greatest and sum
        self._unknown = 0

    def add(self, values: pl.Series) -> None:
        self._unknown += values.null_count()
        self._table = _added(arrays.buffers(values.to_arrow()), self._starts, self._table)

    def bins(self) -> pl.DataFrame:
        """Those that hold a value, and one with no number for the unknown values."""
        last = [[self._unknown, 0, 0, 0]]
        count, low, high, total = np.vstack([self._table[self._table[:, 0] > 0], last]).T.copy()
        known = np.arange(len(count)) < len(count) - 1
        return pl.DataFrame(
            {
                "_bin": arrays.integers(low >> SHIFT, known),
                "_n": count,
                "_low": arrays.floats(low, known),
                "_high": arrays.floats(high, known),
                "_sum": total.view(np.float64),
            }
        )


class Sieve:
    """Holds the values that share a bin with one of `lows`."""

    def __init__(self, lows: pl.Series) -> None:
        self._lows, self._held = lows.to_numpy(writable=True).view(np.int64), [np.empty(0)]

    def __len__(self) -> int:
        return sum(map(len, self._held))

    def add(self, values: pl.Series) -> None:
        self._held.append(_near(arrays.buffers(values.to_arrow()), self._lows))

    def emptied(self) -> NDArray[np.float64]:
        held, self._held = self._held, [np.empty(0)]
        return np.concatenate(held)


@step
def _known(source: Numbers, first: int, block: NDArray[np.float64]) -> np.int64:
    """Fill the block with the known values of the next rows, and count them."""
    count = np.uint64(0)
    for at in range(np.uint64(first), np.uint64(min(first + _BLOCK, len(source.values)))):
        block[count] = abs(np.float64(source.values[at]))
        bit = at + np.uint64(source.offset)
        known = len(source.bits) == 0 or source.bits[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1 == 1
        count += np.uint64(known)
    return np.int64(count)


@step
def _add_from(first: int, words: Ints, starts: Ints, table: Ints, sums: NDArray[np.float64]) -> int:
    """Up to the first value whose doubling has no bins yet."""
    for at in range(first, len(words)):
        word = words[at]
        start = starts[word >> _FRACTION_BITS]
        if start < 0:
            return at
        place = start + (word >> SHIFT & _A_DOUBLING - 1)
        table[place, 0] += 1
        table[place, 1] = min(table[place, 1], word)
        table[place, 2] = max(table[place, 2], word)
        sums[place, 3] += np.int64(word).view(np.float64)
    return len(words)


@kernel
def _added(source: Numbers, starts: Ints, table: Ints) -> Ints:
    block, used = np.empty(_BLOCK), (starts >= 0).sum() * _A_DOUBLING
    for first in range(0, len(source.values), _BLOCK):
        words, at = block[: _known(source, first, block)].view(np.int64), 0
        while True:
            at = _add_from(at, words, starts, table, table.view(np.float64))
            if at == len(words):
                break
            if used == len(table):
                table = np.concatenate((table, np.zeros((used + 16 * _A_DOUBLING, 4), np.int64)))
            table[used : used + _A_DOUBLING, 1] = _LARGEST
            starts[words[at] >> _FRACTION_BITS] = used
            used += _A_DOUBLING
    return table


@kernel
def _near(source: Numbers, lows: Ints) -> NDArray[np.float64]:
    wanted = np.zeros(_EXPONENTS * _A_DOUBLING // 64, np.int64)
    for word in lows:
        wanted[word >> SHIFT >> 6] |= 1 << (word >> SHIFT & 63)
    block, found, count = np.empty(_BLOCK), np.empty(_BLOCK, np.int64), 0
    for first in range(0, len(source.values), _BLOCK):
        if count + _BLOCK > len(found):
            found = np.concatenate((found, found))
        for word in block[: _known(source, first, block)].view(np.int64):
            if wanted[word >> SHIFT >> 6] >> (word >> SHIFT & 63) & 1:
                found[count] = word
                count += 1
    return found[:count].view(np.float64)
