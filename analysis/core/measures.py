"""The formulas that tables share, and grouping that also works with no keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import polars as pl

NS = 10**9
PERCENTS = (50, 90, 95, 99)
ARRIVAL = pl.col("arrival").cast(pl.Int64)


def total(values: pl.Expr) -> pl.Expr:
    """A sum of counts. It is null where none is known, and where absurd ones would wrap around."""
    return wide_total(values).cast(pl.Int64, strict=False)


def wide_total(values: pl.Expr) -> pl.Expr:
    """As `total`, for `add_up`, which narrows it once all parts are in."""
    return pl.when(values.count() > 0).then(values.cast(pl.Int128).sum())


def seconds(ns: pl.Expr) -> pl.Expr:
    """Polars divides by multiplying with the reciprocal, which alone makes a minute 60.00000000000001 s."""
    return (ns / NS).round(9)


def ratio(top: pl.Expr, bottom: pl.Expr) -> pl.Expr:
    return pl.when(bottom > 0).then(top / bottom)


def percentiles(values: pl.Expr, suffix: str = "") -> list[pl.Expr]:
    return [
        values.count().cast(pl.Int64).alias("count"),
        values.mean().alias(f"mean{suffix}"),
        *(values.quantile(p / 100, "linear").alias(f"p{p}{suffix}") for p in PERCENTS),
        values.max().cast(pl.Float64).alias(f"max{suffix}"),
    ]


def count(name: str = "requests") -> pl.Expr:
    return pl.len().cast(pl.Int64).alias(name)


def over(value: pl.Expr, keys: Sequence[str]) -> pl.Expr:
    return value.over(keys) if keys else value


def aggregate(frame: pl.LazyFrame, keys: Sequence[str | pl.Expr], *values: pl.Expr) -> pl.LazyFrame:
    return frame.group_by(*keys).agg(*values) if keys else frame.select(*values)


def partition(frame: pl.DataFrame, keys: Sequence[str]) -> dict[tuple[Any, ...], pl.DataFrame]:
    return frame.partition_by(keys, as_dict=True) if keys else {(): frame}
