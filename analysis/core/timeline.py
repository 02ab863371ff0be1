"""Time as the arrival tables count it: each group's span, its periods, and the requests in flight."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analysis.core.measures import ARRIVAL, NS, count
from analysis.core.rows import PERIODS, Kept, Rows
from traceio.common.errors import TraceError
from traceio.trace import Condition

Ints = NDArray[np.int64]

MOST_BINS = 5_000_000
# Capped at 30 years, so that no end time can pass 64 bits.
END = (ARRIVAL + (pl.col("latency_s").clip(0, 1e9) * NS).round().cast(pl.Int64)).alias("end")


def spans(kept: Kept, lines_each: int = 1) -> pl.DataFrame:
    """`start` and `stop` in ns for every group: its series' first and last arrival, cut to the period.

    `last` is the last instant that belongs to the group. Periods in which nothing arrived are included.
    `lines_each` is how many lines the table makes of one.
    """
    rows, whole = kept.rows, _whole_spans(kept).collect()
    if not rows.period:
        return whole
    first, last = (rows.period_of(pl.col(end)) for end in ("start", "stop"))
    index, step = pl.col("period"), PERIODS[rows.period] * NS
    if rows.period == "month" and not rows.trace.relative_clock:
        number = (last.dt.year() - first.dt.year()).cast(pl.Int64) * 12 + last.dt.month() - first.dt.month()
        period = first.dt.offset_by(pl.format("{}mo", index))
    else:
        number = last.cast(pl.Int64) // step - first.cast(pl.Int64) // step
        period = rows.instant(first.cast(pl.Int64) + index * step)
    limit_lines(whole.select((number + 1).sum()).item() * lines_each, rows)
    periods = whole.with_columns(period=pl.int_ranges(number + 1)).explode("period", empty_as_null=False)
    return periods.with_columns(period=period).with_columns(**_cut_to_period(rows))


def active_spans(kept: Kept) -> pl.DataFrame:
    """As `spans`, without the periods in which nothing arrived."""
    rows, whole = kept.rows, _whole_spans(kept)
    if not rows.period:
        return whole.collect()
    periods = kept.add_up(count()).select(rows.keys).collect()
    return beside(periods, whole, list(rows.series)).with_columns(**_cut_to_period(rows)).collect()


def _whole_spans(kept: Kept) -> pl.LazyFrame:
    start, stop = ARRIVAL.min().alias("start"), ARRIVAL.max().alias("stop")
    return (
        kept.stream.add_up(kept.rows.series, least=[start], most=[stop])
        .drop_nulls("start")
        .with_columns(last="stop")
    )


def _cut_to_period(rows: Rows) -> dict[str, pl.Expr]:
    return {
        "start": pl.max_horizontal("start", pl.col("period").cast(pl.Int64)),
        "stop": pl.min_horizontal("stop", rows.period_end()),
        "last": pl.min_horizontal("stop", rows.period_end() - 1),
    }


def limit_lines(lines: int, rows: Rows) -> None:
    """Refuse, before it is built, a table that grows with the time spanned and not with the requests."""
    if lines > MOST_BINS:
        keys = " and ".join(filter(None, (*rows.series, rows.period)))
        raise TraceError(
            f"Grouping by {keys} makes {lines:,} lines, over the limit of {MOST_BINS:,}. "
            "Group by a longer period, or select fewer models or a time window."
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
