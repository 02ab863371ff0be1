"""LRU hits at every capacity, from the runs of one pass."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np
from numpy.typing import ArrayLike

from analysis.cache.blocks import Array


class Curve:
    """Each run adds one hit for each block of capacity from `above` to `above + length`.

    The sum of those ramps is exact at every capacity, and its size follows the runs, not the capacities.
    `padding` is, for each run, the tokens that its last block lacks.
    """

    def __init__(self, above: Array, length: Array, padding: Array, block_size: int) -> None:
        self._block_size = block_size
        ends = above + length
        short = np.flatnonzero(padding)
        short = short[np.argsort(ends[short])]
        self._short_ends, self._padding = ends[short], running(padding[short])
        ends.sort()
        self._begins, self._ends = np.sort(above), ends
        self._begin_sums, self._end_sums = running(self._begins), running(ends)
        self.saturation = int(ends[-1]) if len(ends) else 0  # the least capacity with every possible hit

    def hits(self, capacity: ArrayLike) -> Array:
        capacity = np.minimum(capacity, self.saturation)
        begun, ended = np.searchsorted(self._begins, capacity), np.searchsorted(self._ends, capacity)
        return (begun - ended) * capacity - self._begin_sums[begun] + self._end_sums[ended]

    def hit_tokens(self, capacity: ArrayLike) -> Array:
        padding = self._padding[np.searchsorted(self._short_ends, capacity, side="right")]
        return self.hits(capacity) * self._block_size - padding

    def reaching(self, hits: int) -> int:
        """The least capacity with this many hits."""
        return bisect_left(range(self.saturation), hits, key=lambda capacity: int(self.hits(capacity)))


def running(values: Array) -> Array:
    """Element k is the sum of the first k values."""
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=sums[1:])
    return sums
