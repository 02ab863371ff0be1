"""Exact percentiles and CDFs of more values than memory holds.

Floats that are not negative sort as their bits do. A first pass counts the values in bins of leading bits.
Each later one splits only the bins that hold a wanted rank and more than one value. Counts add up over parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl

from analysis.core import distribution
from analysis.core.measures import PERCENTS, aggregate, over
from analysis.core.stream import Keys, Stream, Sum, merging

MOST_SPLIT = 2_000_000  # the bins that one later pass aims to make
_SHIFT, _GROUPED_SHIFT = 42, 50  # 1,024 bins to a doubling, and 4
_BIN, _N, _LOW, _HIGH, _SUM, _VALUE = map(pl.col, ("_bin", "_n", "_low", "_high", "_sum", "_value"))
_BINS = pl.Schema(
    {"_bin": pl.Int64, "_n": pl.Int64, "_low": pl.Float64, "_high": pl.Float64, "_sum": pl.Float64}
)
_MERGED = _N.sum(), _LOW.min(), _HIGH.max(), _SUM.sum()
_KNOWN = _N * _BIN.is_not_null()  # the bin of unknown values is null


def statistics(stream: Stream, keys: Keys, values: Sequence[pl.Expr], suffix: str = "") -> list[pl.DataFrame]:
    """For each value, what `measures.percentiles` gives by group, and `unknown` and `sum`."""
    count, reached = _KNOWN.sum(), _KNOWN.cum_sum()
    ranks = [(count - 1) * (percent / 100) for percent in PERCENTS]
    wanted = pl.any_horizontal((reached > rank.floor()) & (reached - _KNOWN <= rank.ceil()) for rank in ranks)

    def at(rank: pl.Expr) -> pl.Expr:
        below, above = (_LOW.filter(reached > end).first() for end in (rank.floor(), rank.ceil()))
        return below + (above - below) * (rank - rank.floor())

    summed = pl.when(count > 0).then(_SUM.sum())
    results = [
        count.alias("count"),
        (_N.sum() - count).alias("unknown"),
        summed.alias("sum"),
        (summed / count).alias(f"mean{suffix}"),
        *(at(rank).alias(f"p{percent}{suffix}") for percent, rank in zip(PERCENTS, ranks, strict=True)),
        _HIGH.max().alias(f"max{suffix}"),
    ]
    names, tables = _refined(stream, keys, values, lambda names: over(wanted, names))
    return [aggregate(table.lazy(), names, *results).collect() for table in tables]


def cdf(stream: Stream, column: str, keys: Sequence[str]) -> pl.LazyFrame:
    """As `distribution.cdf`."""
    share = _N.cum_sum() / _N.sum()
    _, (table,) = _refined(stream, keys, [pl.col(column)], lambda names: distribution.is_point(share, names))
    value = _LOW.cast(stream.blank().collect_schema()[column]).alias(column)
    points = table.lazy().select(*keys, value, share=over(share, keys))
    return points.filter(distribution.is_point(pl.col("share"), keys))


def _refined(
    stream: Stream, keys: Keys, values: Sequence[pl.Expr], wanted: Callable[[Sequence[str]], pl.Expr]
) -> tuple[list[str], list[pl.DataFrame]]:
    """The keys' names, and each value's bins in order, of which the `wanted` hold one distinct value."""
    names = stream.blank().select(keys).collect_schema().names()
    shift = _GROUPED_SHIFT if keys else _SHIFT
    tables = _pass(stream, keys, names, values, shift, [None] * len(values), shift)
    while True:
        tables = [table.sort("_low", nulls_last=True) for table in tables]
        marks = [t.select((wanted(names) & (_LOW < _HIGH)).fill_null(False)).to_series() for t in tables]
        opened = {at: tables[at].filter(mark) for at, mark in enumerate(marks) if mark.any()}
        if not opened:
            return names, tables
        rows, bins = sum(t["_n"].sum() for t in opened.values()), sum(map(len, opened.values()))
        finer = 0 if rows <= MOST_SPLIT else max(0, shift - max(4, int(math.log2(MOST_SPLIT / bins))))
        split = _pass(stream, keys, names, [values[at] for at in opened], finer, [*opened.values()], shift)
        for at, table in zip(opened, split, strict=True):
            tables[at] = pl.concat([tables[at].filter(~marks[at]), table])
        shift = finer


def _pass(
    stream: Stream,
    keys: Keys,
    names: list[str],
    values: Sequence[pl.Expr],
    shift: int,
    within: Sequence[pl.DataFrame | None],
    their_shift: int,
) -> list[pl.DataFrame]:
    # -0.0 has the sign bit.
    values = [value.cast(pl.Float64).abs().alias(f"_value{at}") for at, value in enumerate(values)]
    task = partial(_part, keys, names, values, shift, within, their_shift)
    sums = [_sum(names) for _ in values]
    with closing(stream.map(task, *keys, *values)) as parts:
        for tables in parts:
            for total, table in zip(sums, tables, strict=True):
                total.add(table)
    return [total.total() for total in sums]


def _sum(names: Sequence[str]) -> Sum:
    return Sum(partial(merging, [*names, "_bin"], _MERGED))


def _part(
    keys: Keys,
    names: list[str],
    values: Sequence[pl.Expr],
    shift: int,
    within: Sequence[pl.DataFrame | None],
    their_shift: int,
    frames: Iterator[pl.LazyFrame],
) -> list[pl.DataFrame]:
    sums = [_sum(names) for _ in values]
    for frame in frames:
        data = frame.select(*keys, *values).collect()
        for at, (total, bins) in enumerate(zip(sums, within, strict=True)):
            rows = data.select(*names, _value=f"_value{at}")
            if bins is not None:
                total.add(_grouped(_inside(rows, names, bins, their_shift), names, shift))
            else:
                total.add(_grouped(rows.lazy(), names, shift) if names else _compiled(rows["_value"]))
    return [total.total() for total in sums]


def _bin(shift: int) -> pl.Expr:
    return (_VALUE.reinterpret(dtype=pl.Int64) // 2**shift).alias("_bin")


def _inside(rows: pl.DataFrame, names: list[str], bins: pl.DataFrame, shift: int) -> pl.LazyFrame:
    if not names:  # a look-up table leaves few rows for the join
        near = np.zeros(1 << (63 - _SHIFT), np.bool_)
        near[bins["_low"].to_numpy().view(np.int64) >> _SHIFT] = True
        values = rows["_value"].drop_nulls().to_numpy()
        rows = pl.DataFrame({"_value": values[near[values.view(np.int64) >> _SHIFT]]})
    return rows.lazy().with_columns(_bin(shift)).join(bins.lazy(), [*names, "_bin"], "semi", nulls_equal=True)


def _grouped(rows: pl.LazyFrame, names: list[str], shift: int) -> pl.DataFrame:
    counted = pl.len().cast(pl.Int64)
    groups = rows.group_by(*names, _bin(shift))
    return groups.agg(_n=counted, _low=_VALUE.min(), _high=_VALUE.max(), _sum=_VALUE.sum()).collect()


def _compiled(values: pl.Series) -> pl.DataFrame:
    from analysis.core.binning import binned

    known = values.drop_nulls().to_numpy().view()
    known.flags.writeable = False  # so that one compiled kernel serves
    bins, table = binned(known, _SHIFT)
    found = pl.DataFrame([bins, table[:, 0].astype(np.int64), *table.T[1:]], _BINS, orient="col")
    unknown = pl.DataFrame([(None, values.null_count(), None, None, 0.0)], _BINS, orient="row")
    return pl.concat([found, unknown])
