"""Quantiles of values that come with a count each."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray


def weighted_quantiles(
    values: NDArray[Any], counts: NDArray[Any], shares: Iterable[float | Fraction]
) -> list[float]:
    """What `np.quantile` gives on the sorted `values`, each repeated `counts` times, without the copies."""
    reached = counts.cumsum()
    ranks = np.array([float(share * (int(reached[-1]) - 1)) for share in shares])
    below, above = values[np.searchsorted(reached, [np.floor(ranks), np.ceil(ranks)], "right")]
    return (below + (above - below) * (ranks % 1)).tolist()
