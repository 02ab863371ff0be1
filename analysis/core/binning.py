"""One pass that puts values in bins by the leading bits of their floats."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from traceio.common.jit import kernel

Floats = NDArray[np.float64]


@kernel
def binned(values: Floats, shift: int) -> tuple[NDArray[np.int64], Floats]:
    """The bins that hold a value, and of each the count, least, greatest and sum. No value is negative."""
    bits = values.view(np.int64)
    first, last = 2**63 - 1, 0
    for word in bits:
        first, last = min(first, word if word >> shift else first), max(last, word)
    first = min(first, last) >> shift
    # Zero lies far below all other values, so it has the place before theirs.
    table = np.zeros(((last >> shift) - first + 2, 4))
    table[:, 1] = np.inf
    for at in range(len(values)):
        value, place = values[at], max((bits[at] >> shift) - first + 1, 0)
        table[place, 0] += 1
        table[place, 1] = min(table[place, 1], value)
        table[place, 2] = max(table[place, 2], value)
        table[place, 3] += value
    used = np.flatnonzero(table[:, 0])
    return np.where(used > 0, used + first - 1, 0), table[used]
