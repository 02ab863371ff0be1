"""Time as the arrival tables count it: each group's span, its periods, and the requests in flight."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analysis.core.measures import ARRIVAL, NS, aggregate
from analysis.core.rows import PERIODS, Kept, Rows
from traceio.common.errors import TraceError
from traceio.trace import Condition

Ints = NDArray[np.int64]

MOST_BINS = 5_000_000
# Capped at 30 years, so that no end time can pass 64 bits.
END = (ARRIVAL + (pl.col("latency_s").clip(0, 1e9) * NS).round().cast(pl.Int64)).alias("end")


def spans(kept: Kept) -> pl.DataFrame:
    """`start` and `stop` in ns for every group: its series' first and last arrival, cut to the period.

    `last` is the last instant that belongs to the group. Periods in which nothing arrived are included.
    """
    rows = kept.rows
    whole = aggregate(kept.frame, rows.series, ARRIVAL.min().alias("start"), ARRIVAL.max().alias("stop"))
    whole = whole.drop_nulls("start").with_columns(last="stop")
    return _in_periods(whole.collect(), rows) if rows.period else whole.collect()


def _in_periods(whole: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    # Weeks and months do not start at multiples of their length, so they are found day by day.
    step = min(PERIODS[rows.period], PERIODS["day"]) * NS
    first, last = pl.col("start") // step, pl.col("stop") // step
    bins = whole.select((last - first + 1).sum()).item()
    if bins > MOST_BINS:
        raise TraceError(
            f"One line per {rows.period} makes {bins:,} lines, over the limit of {MOST_BINS:,}. "
            "Group by a longer period, or select a time window."
        )
    return (
        whole.with_columns(period=pl.int_ranges(first, last + 1))
        .explode("period")
        .with_columns(period=rows.period_of(pl.col("period") * step))
        .unique(maintain_order=True)
        .with_columns(
            start=pl.max_horizontal("start", pl.col("period").cast(pl.Int64)),
            stop=pl.min_horizontal("stop", rows.period_end()),
            last=pl.min_horizontal("stop", rows.period_end() - 1),
        )
    )


def beside(left: pl.DataFrame, right: pl.LazyFrame, keys: list[str]) -> pl.LazyFrame:
    """Each line of `left` with the line of `right` for the same group, if it has one."""
    if not keys:
        return left.lazy().join(right, how="cross")
    return left.lazy().join(right, on=keys, how="left", nulls_equal=True, maintain_order="left")


def partial_load(rows: Rows) -> str:
    """A warning for the note, where the selection hides requests that shared the server."""
    hidden = rows.trace.selected_by - {Condition.MODEL}
    return " Only selected requests count, so the real load may be higher." if hidden else ""


def in_flight(starts: Ints, sorted_ends: Ints, instants: Ints) -> Ints:
    """How many requests have arrived by each instant and end after it."""
    return np.searchsorted(starts, instants, "right") - np.searchsorted(sorted_ends, instants, "right")


def busy_microseconds(starts: Ints, sorted_ends: Ints, instants: Ints) -> Ints:
    """The integral of the requests in flight, up to each instant."""

    def since(events: Ints) -> Ints:
        # The two terms may wrap around, but the difference of the two results is exact all the same.
        passed = np.searchsorted(events, instants, "right")
        return passed * (instants // 1000) - np.concatenate([[0], np.cumsum(events // 1000)])[passed]

    return since(starts) - since(sorted_ends)
