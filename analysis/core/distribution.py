"""Distributions of any size, reduced to a few hundred exact points."""

from __future__ import annotations

import polars as pl

from analysis.core.rows import Kept, count

_CDF_STEPS = 400


def cdf(kept: Kept, column: str) -> pl.LazyFrame:
    """Points of the empirical CDF: `share` of the group's values are at most `column`, exactly.

    A point is kept wherever the curve has risen by a step, and more densely towards the upper tail.
    """
    counts = kept.aggregate(count("n"), also=[column]).sort(column)
    share = kept.within(pl.col("n").cum_sum() / pl.col("n").sum())
    step = (pl.col("share") * _CDF_STEPS).floor() + (-10 * (1 + 1e-12 - pl.col("share")).log10()).floor()
    return (
        counts.with_columns(share=share)
        .with_columns(step=step)
        .filter(kept.within(pl.col("step").is_first_distinct()))
        .drop("n", "step")
    )


def log_bins(values: pl.Expr, name: str, per_doubling: int = 1) -> list[pl.Expr]:
    """The columns `{name}_from` and `{name}_below`: whole-number edges that grow geometrically from 0, 1."""
    powers = {round(2 ** (step / per_doubling)) for step in range(62 * per_doubling)}
    edges = pl.lit(pl.Series([0, *sorted(powers), 2**63 - 1], dtype=pl.Int64))
    above = edges.search_sorted(values.clip(0, 2**62), side="right")
    return [edges.gather(above - 1).alias(f"{name}_from"), edges.gather(above).alias(f"{name}_below")]
