"""The figures of a run. Each reads a few columns and draws a bounded number of points."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from analysis.core.distribution import cdf
from analysis.plots import shapes, style

OK = pl.col("status") == "ok"

_CELLS_A_DECADE = 40  # of a scatter's grid; one real point stands for its cell
_RATE_POINTS = 400
_PERIODS = 120
_TICKS = 12


def collect(rows: pl.LazyFrame) -> pl.DataFrame:
    return rows.collect(engine="streaming")


def parity(rows: pl.LazyFrame, x: str, y: str, title: str, near: float = 0) -> Axes | None:
    """Column `y` against column `x`, so that agreement lies on the diagonal. Times agree if `near`."""
    across, up = pl.col(x), pl.col(y)
    cells = (pl.col(x, y).log1p() / np.log(10) * _CELLS_A_DECADE * (4 if near else 1)).floor()
    points = collect(
        rows.filter(OK, across >= 0, up >= 0)
        .group_by(cells.name.suffix(" cell"), ((across - up).abs() <= near * across).alias("equal"))
        .agg(across.first(), up.first(), pl.len())
    )
    if points.is_empty():
        return None
    names = [f"{name.replace('_', ' ').capitalize()} tokens" for name in (x, y)]
    names, kinds = (
        ([x, y], (f"within {near:.0%}", "further off")) if near else (names, ("equal", "different"))
    )
    ax = style.axes(style.blank(), title=title, x=names[0], y=names[1])
    values = points.select(x, y).to_numpy()
    ends = [values.min() * 0.8 if values.min() else -0.3, max(values.max(), 2) * 1.25]
    ax.plot(ends, ends, color="#999999", linewidth=0.8, zorder=1)
    for index, (equal, name, marker) in enumerate(zip((True, False), kinds, "ox", strict=True)):
        part = points.filter(equal=equal)
        if len(part):
            label, colour = f"{name}: {part['len'].sum():,}", style.COLOURS[index]
            ax.plot(part[x], part[y], marker, ms=3.5, color=colour, label=label, rasterized=len(part) > 300)
    style.log_axis(ax, "x", zero=not values.min())
    style.log_axis(ax, "y", zero=not values.min())
    ax.set(xlim=ends, ylim=ends)
    style.legend(ax)
    return ax


def cdfs(
    series: Mapping[str, tuple[pl.LazyFrame, str]], title: str, x: str, of: str = "requests"
) -> Axes | None:
    """One line for each (rows, column), over the successful requests."""
    ax = style.axes(style.blank(), title=title, x=x, y=f"Share of {of}")
    for index, (name, (rows, column)) in enumerate(series.items()):
        points = collect(cdf(rows.filter(OK).drop_nulls(column), column))
        if len(points):
            shapes.cdf_line(ax, index, style.label(name), points, column)
    if not ax.lines:
        return None
    least, most = ax.dataLim.intervalx
    if most > 20 * least and (least > 0 or most > 20):
        style.log_axis(ax, "x", zero=least <= 0)
    style.percent_axis(ax)
    if len(series) > 1:
        style.legend(ax)
    return ax


def hit_rate(rows: pl.LazyFrame, requests: int, columns: list[str]) -> Axes:
    """The running hit rate of each column, over the requests that have them all."""
    size = -(-requests // _RATE_POINTS)
    prompt = pl.coalesce("real_input", "sent_input").alias("prompt")
    totals = collect(
        rows.with_row_index("number", offset=1)
        .filter(OK, *(pl.col(name).is_not_null() for name in columns))
        .group_by((pl.col("number") // size).alias("group"))
        .agg(pl.col("number").max(), prompt.sum(), pl.col(columns).sum())
    ).sort("group")
    ax = style.axes(style.blank(), title="Hit rate so far", x="Request", y="Share of prompt tokens cached")
    for index, name in enumerate(columns):
        rates = totals[name].cum_sum() / totals["prompt"].cum_sum()
        label, marker = name.removesuffix("_cached"), "." if len(totals) < 30 else ""
        ax.plot(totals["number"], rates, label=label, marker=marker, **style.line(index))
    ax.set_ylim(bottom=0, top=max(ax.get_ylim()[1], 0.05))
    ax.locator_params(axis="x", integer=True)
    style.percent_axis(ax)
    style.legend(ax)
    return ax


def by_group(table: pl.DataFrame, columns: list[str], title: str, y: str) -> Axes | None:
    """A mark for each value of those `columns` that the table has. Its first column names the groups."""
    if not (known := [name for name in columns if name in table.columns]):
        return None
    names = table.to_series().cast(pl.String)
    ax = style.axes(style.blank(), title=title, x=names.name.capitalize(), y=y)
    for index, name in enumerate(known):
        label, colour = name.partition(",")[0], style.COLOURS[index]
        marker, size = (("o", 6), ("x", 10))[index]  # the cross shows round an equal dot
        ax.plot(table[name].to_numpy(), marker, ms=size, color=colour, label=label, clip_on=False)
    step = -(-len(names) // _TICKS)
    ax.set_xticks(range(0, len(names), step), names.gather_every(step).to_list())
    ax.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, max(ax.dataLim.y1 * 1.1, 1)))
    if len(columns) > 1:
        style.legend(ax)
    return ax


class Periods(NamedTuple):
    """The run's time, cut into equal periods."""

    number: int
    seconds: float

    @classmethod
    def of(cls, duration_s: float, requests: int) -> Self:
        number = min(_PERIODS, max(5, requests // 20))
        return cls(number, max(duration_s, 1e-3) / number)

    def holding(self, seconds: pl.Expr) -> pl.Expr:
        return (seconds / self.seconds).floor().cast(pl.Int64).clip(0, self.number - 1).alias("period")

    def events(self, rows: pl.LazyFrame, seconds: pl.Expr) -> np.ndarray:
        """How many of these times fall in each period."""
        found = collect(rows.select(self.holding(seconds)).drop_nulls().group_by("period").len())
        return np.bincount(found["period"].to_numpy(), found["len"].to_numpy(), self.number)

    def axes(self, title: str, y: str) -> tuple[Axes, np.ndarray]:
        """Axes over the run's time, and the periods' edges in the unit of those axes."""
        unit, size = style.time_unit(self.number * self.seconds)
        ax = style.axes(style.blank(), title=title, x=f"Time in the run ({unit})", y=y)
        return ax, np.arange(self.number + 1) * self.seconds / size


def load(rows: pl.LazyFrame, periods: Periods) -> Axes:
    sent = pl.col("sent_s")
    planned = sent - pl.col("lag_ms") / 1000  # on the run's clock, which restarts when it is resumed
    counts = {
        "sent": periods.events(rows, sent),
        "failed, by when sent": periods.events(rows.filter(pl.col("status") == "failed"), sent),
        "finished": periods.events(rows.filter(OK), sent + pl.col("latency_ms") / 1000),
        "planned": periods.events(rows, planned),
    }
    ax, edges = periods.axes("Load", "Requests a second")
    for index, (name, count) in enumerate(counts.items()):
        if count.any():
            ax.stairs(count / periods.seconds, edges, baseline=None, label=name, **style.line(index))
    ax.set_ylim(bottom=0)
    style.legend(ax)
    return ax


def over_time(rows: pl.LazyFrame, periods: Periods, column: str, title: str) -> Axes | None:
    """The spread of a column of milliseconds, by when the requests were sent."""
    value = pl.col(column)
    known = rows.select(periods.holding(pl.col("sent_s")).cast(pl.Int16), value.cast(pl.Float32)).drop_nulls()
    found = collect(known).group_by("period").agg(median=value.median(), largest=value.max()).sort("period")
    if found.is_empty():
        return None
    ax, edges = periods.axes(title, "Milliseconds")
    busy = found["period"].to_numpy()
    middles = (edges[busy] + edges[busy + 1]) / 2
    for index, name in enumerate(("median", "largest")):
        shapes.time_line(ax, index, name, middles, found[name].to_numpy(), np.diff(busy) == 1)
    ax.set(xlim=(0, edges[-1]), ylim=(0, None))
    style.legend(ax)
    return ax
