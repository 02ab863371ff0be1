"""Distributions of any size, reduced to exact points: a CDF, bins or quantiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analysis.core.measures import aggregate, count, over

_CDF_STEPS = 400


def cdf(frame: pl.LazyFrame, column: str, keys: Sequence[str] = ()) -> pl.LazyFrame:
    """Points of the empirical CDF: `share` of the group's values are at most `column`, exactly.

    A point is kept wherever the curve has risen by a step, and more densely towards the upper tail.
    """
    counts = aggregate(frame, [*keys, column], count("n")).sort(column)
    points = counts.with_columns(share=over(pl.col("n").cum_sum() / pl.col("n").sum(), keys))
    return points.filter(is_point(pl.col("share"), keys)).drop("n")


def is_point(share: pl.Expr, keys: Sequence[str]) -> pl.Expr:
    step = (share * _CDF_STEPS).floor() + (-10 * (1 + 1e-12 - share).log10()).floor()
    return over(step.is_first_distinct(), keys)


def log_bins(values: pl.Expr, name: str, per_doubling: int = 1) -> list[pl.Expr]:
    """The columns `{name}_from` and `{name}_below`: whole-number edges that grow geometrically from 0, 1."""
    powers = {round(2 ** (step / per_doubling)) for step in range(62 * per_doubling)}
    edges = pl.lit(pl.Series([0, *sorted(powers), 2**63 - 1], dtype=pl.Int64))
    above = edges.search_sorted(values.clip(0, 2**62), side="right")
    return [edges.gather(above - 1).alias(f"{name}_from"), edges.gather(above).alias(f"{name}_below")]


def weighted_quantiles(
    values: NDArray[Any], counts: NDArray[Any], shares: Iterable[float | Fraction]
) -> list[float]:
    """What `np.quantile` gives on the sorted `values`, each repeated `counts` times, without the copies."""
    reached = counts.cumsum()
    ranks = np.array([float(share * (int(reached[-1]) - 1)) for share in shares])
    below, above = values[np.searchsorted(reached, [np.floor(ranks), np.ceil(ranks)], "right")]
    return (below + (above - below) * (ranks % 1)).tolist()
