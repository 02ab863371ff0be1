"""How far a worker's clock is ahead of ours, from questions and answers.

The worker read its clock between our asking and our hearing, which bounds the offset on both sides,
however unevenly the delay falls on the two ways.
"""

import math

WINDOW = 20  # exchanges for one measurement


class Offset:
    """The first `WINDOW` exchanges set `seconds`. Later ones move it only as far as they prove it wrong."""

    def __init__(self) -> None:
        self.seconds = self.first = self.uncertainty = 0.0
        self._low, self._high, self._best = -math.inf, math.inf, math.inf
        self._count = 0

    def add(self, asked: float, theirs: float, heard: float) -> float:
        """Gives how much the clock has been found to have gained, once the offset is set."""
        low, high, before = theirs - heard, theirs - asked, self.seconds
        self._count += 1
        if self._count <= WINDOW:
            self._low, self._high = max(self._low, low), min(self._high, high)
            self.seconds = self.first = (self._low + self._high) / 2
            self.uncertainty = abs(self._high - self._low) / 2
            return 0.0
        self.seconds = min(max(before, low), high)
        # Until this exchange, the times were wrong by at least the step.
        self.uncertainty = max(self.uncertainty, abs(self.seconds - before))
        self._best = min(self._best, max(high - self.seconds, self.seconds - low))
        if self._count % WINDOW == 0:
            self.uncertainty, self._best = max(self.uncertainty, self._best), math.inf
        return self.seconds - before
