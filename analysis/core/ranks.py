"""Exact percentiles and CDFs of more values than memory holds.

Floats that are not negative sort as their bits do. A first pass counts the values in bins of leading bits.
Each later one splits only the bins that hold a wanted rank and more than one value. Counts add up over parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import polars as pl

from analysis.core import binning, distribution
from analysis.core.measures import PERCENTS, aggregate, over
from analysis.core.stream import Keys, Stream, Sum, merging

MOST_SPLIT = 4_000_000  # the bins that one later pass aims to make
MOST_HELD = 500_000  # the values that a part gathers before it counts them
_GROUPED_SHIFT = 50  # 4 bins to a doubling
_BIN, _N, _LOW, _HIGH, _SUM, _VALUE = map(pl.col, ("_bin", "_n", "_low", "_high", "_sum", "_value"))
_COUNTED = (
    pl.len().cast(pl.Int64).alias("_n"),
    _VALUE.min().alias("_low"),
    _VALUE.max().alias("_high"),
    _VALUE.sum().alias("_sum"),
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
    blank = stream.blank()
    names = blank.select(keys).collect_schema().names()
    whole = [blank.select(value).collect_schema().dtypes()[0].is_integer() for value in values]
    values = [
        value.cast(pl.Int64 if whole[at] else pl.Float64).alias(f"_value{at}")
        for at, value in enumerate(values)
    ]
    shift = _GROUPED_SHIFT if keys else binning.SHIFT
    tables = _Pass(keys, names, values, shift).over(stream)
    while True:
        tables = [table.sort("_low", nulls_last=True) for table in tables]
        marks = [t.select((wanted(names) & (_LOW < _HIGH)).fill_null(False)).to_series() for t in tables]
        opened = {at: tables[at].filter(mark) for at, mark in enumerate(marks) if mark.any()}
        if not opened:
            return names, tables
        distinct = sum(_most_distinct(table, whole[at]) for at, table in opened.items())
        bits = max(4, int(math.log2(MOST_SPLIT / sum(map(len, opened.values())))))
        finer = 0 if distinct <= MOST_SPLIT else max(0, shift - bits)
        within = [table.select(*names, "_bin", "_low") for table in opened.values()]
        split = _Pass(keys, names, [values[at] for at in opened], finer, within, shift).over(stream)
        for at, table in zip(opened, split, strict=True):
            tables[at] = pl.concat([tables[at].filter(~marks[at]), table])
        shift = finer


def _most_distinct(bins: pl.DataFrame, whole_numbers: bool) -> float:
    return float(bins.select((pl.min_horizontal(_N, _HIGH - _LOW + 1) if whole_numbers else _N).sum()).item())


@dataclass(frozen=True, eq=False)
class _Pass:
    """Puts each value in bins, by group. A bin's number is the float without its last `shift` bits."""

    keys: Keys
    names: list[str]  # of the keys
    values: Sequence[pl.Expr]
    shift: int
    within: Sequence[pl.DataFrame] = ()  # after the first pass: each value's bins that are to be split
    their_shift: int = 0

    def over(self, stream: Stream) -> list[pl.DataFrame]:
        sums = self._sums()
        with closing(stream.map(self.part, *self.keys, *self.values)) as parts:
            for tables in parts:
                for total, table in zip(sums, tables, strict=True):
                    total.add(table)
        return [total.total() for total in sums]

    def part(self, frames: Iterator[pl.LazyFrame]) -> list[pl.DataFrame]:
        slices = (frame.select(*self.keys, *self.values).collect(engine="in-memory") for frame in frames)
        if not (self.names or self.within):
            return _histograms(slices, len(self.values))
        sums = self._sums()
        for some in map(self._grouped, slices) if self.names else self._near(slices):
            queries = [self._binned(rows, at) for at, rows in enumerate(some)]
            for total, table in zip(sums, pl.collect_all(queries), strict=True):
                total.add(table)
        return [total.total() for total in sums]

    def _sums(self) -> list[Sum]:
        return [Sum(partial(merging, [*self.names, "_bin"], _MERGED)) for _ in self.values]

    def _grouped(self, data: pl.DataFrame) -> list[pl.LazyFrame]:
        values = (pl.col(name).cast(pl.Float64) for name in data.columns[len(self.names) :])
        return [data.lazy().select(*self.names, _value=v.abs()) for v in values]  # -0.0 has the sign bit

    def _near(self, slices: Iterator[pl.DataFrame]) -> Iterator[list[pl.LazyFrame]]:
        """Each value's rows that may lie in its bins. They are mostly few, so slices share a query."""
        sieves = [binning.Sieve(bins["_low"]) for bins in self.within]
        for data in slices:
            for sieve, column in zip(sieves, data, strict=True):
                sieve.add(column)
            if sum(map(len, sieves)) > MOST_HELD:
                yield [pl.LazyFrame({"_value": sieve.emptied()}) for sieve in sieves]
        yield [pl.LazyFrame({"_value": sieve.emptied()}) for sieve in sieves]

    def _binned(self, rows: pl.LazyFrame, at: int) -> pl.LazyFrame:
        if self.within and (self.names or self.their_shift < binning.SHIFT):
            rows = rows.with_columns(_bin(self.their_shift))
            rows = rows.join(self.within[at].lazy(), [*self.names, "_bin"], "semi", nulls_equal=True)
        return rows.group_by(*self.names, _bin(self.shift)).agg(_COUNTED)


def _bin(shift: int) -> pl.Expr:
    return (_VALUE.reinterpret(dtype=pl.Int64) // 2**shift).alias("_bin")


def _histograms(slices: Iterator[pl.DataFrame], count: int) -> list[pl.DataFrame]:
    histograms = [binning.Histogram() for _ in range(count)]
    for data in slices:
        for histogram, column in zip(histograms, data, strict=True):
            histogram.add(column)
    return [histogram.bins() for histogram in histograms]
