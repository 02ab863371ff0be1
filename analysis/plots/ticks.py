"""Ticks for logarithmic axes, whose labels never collide, however small the figure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import ticker


class Thinned(ticker.Locator):
    """Those of some ticks that are in view, thinned until their labels have room."""

    def __init__(self, ticks: Sequence[float] = ()) -> None:
        self._ticks = ticks

    def __call__(self) -> Sequence[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        place, across = axis.get_transform().transform, axis.axis_name == "x"
        # Tick space counts labels of 3 em along x, and of 2 em along y.
        em = np.ptp(place([low, high])) / ((axis.get_tick_space() + 0.5) * (3 if across else 2))
        kept: list[float] = []
        for ticks in self._choices(low, high):
            kept = [tick for tick in ticks if low <= tick <= high]
            sizes = np.array(
                [0.64 * len(axis.get_major_formatter()(tick)) if across else 0.8 for tick in kept]
            )
            if (np.diff(place(kept)) >= ((sizes[1:] + sizes[:-1]) / 2 + 0.6) * em).all():
                break
        return kept

    def _choices(self, low: float, high: float) -> Iterator[Sequence[float]]:
        seen = [tick for tick in self._ticks if low <= tick <= high]
        return (seen[::step] for step in range(1, len(seen) + 1))

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        if self.axis is not None and cast(Any, self.axis).get_scale() == "log":
            usual = ticker.LogLocator()
            usual.set_axis(self.axis)
            return usual.nonsingular(v0, v1)
        return super().nonsingular(v0, v1)


class Decades(Thinned):
    """Powers of ten, with steps between them only where too few are in view to read the axis by."""

    def __init__(self, zero: bool) -> None:
        self._zero = zero

    def _choices(self, low: float, high: float) -> Iterator[Sequence[float]]:
        low = 1 if self._zero else max(low, 1e-300)
        powers = range(math.floor(math.log10(low)), math.floor(math.log10(max(high, low))) + 1)
        zero = [0.0] if self._zero else []
        for steps, below in ((range(1, 10), 4), ((1, 2, 5), 100), ((1, 3), 300)):
            if high < low * below:
                yield zero + [step * 10.0**power for power in powers for step in steps]
        for stride in range(1, len(powers) + 1):
            ticks = [10.0**power for power in powers if power % stride == 0]
            yield zero + ticks
            yield zero + ticks[len(zero) :]
