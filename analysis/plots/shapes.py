"""The few kinds of figure that the tables are drawn as. Each copes with any number of groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from analysis.core.measures import NS, partition
from analysis.core.rows import PERIODS
from analysis.core.table import Table
from analysis.plots import style
from traceio.common.errors import TraceError

MOST_LINES = 6
MOST_BARS = 20
_MOST_POINTS = 50_000
_BUSIEST, _FIRST = "those with the most requests", "the first in the table"

Columns = Mapping[str, str]  # column -> its name in the legend
Line = tuple[str, pl.DataFrame, str]  # its label, its rows and its column


def keys(table: Table) -> list[str]:
    return [*table._series, "period"] if table._period else list(table._series)


def key_name(values: Sequence[object], width: int = 38) -> str:
    return ", ".join(style.label(value, width) for value in values)


def _say_cut(ax: Axes, shown: int, of: int, which: str) -> None:
    """Sorted bars look like the largest of all, so the title says how they were chosen."""
    if shown < of:
        style.set_title(ax, f"{ax.get_title(loc='left')}\n({shown} of {of:,}, {which})")


def _series(ax: Axes, table: Table, by: Sequence[str], columns: Columns) -> list[Line]:
    """A lone group's columns, else the busiest groups' first."""
    parts = partition(table, by)
    if len(parts) == 1 and len(columns) > 1:
        return [(name, table, column) for column, name in columns.items()]
    periods = list(by) == ["period"]
    which = "spread over time" if periods else _FIRST if "period" in by else _BUSIEST
    _say_cut(ax, MOST_LINES, len(parts), which)
    if periods:  # they come in time order, so the first few would show only the start
        spread = set(np.linspace(0, len(parts) - 1, MOST_LINES).round())
        parts = {key: part for index, (key, part) in enumerate(parts.items()) if index in spread}
    column, name = next(iter(columns.items()))
    if len(columns) > 1:
        ax.set_ylabel(f"{ax.get_ylabel()}, {name}")
    return [
        (key_name(key) if key not in ((), (None,)) or len(parts) > 1 else "", part, column)
        for key, part in list(parts.items())[:MOST_LINES]
    ]


def _scale(ax: Axes, axis: Literal["x", "y"], kind: str, values: np.ndarray | None = None) -> None:
    """`kind` is "log", "count" (log, but with room for 0), "share" or "linear"."""
    if values is None:  # those of the lines drawn
        values = np.concatenate([line.get_xdata() if axis == "x" else line.get_ydata() for line in ax.lines])
    limit = ax.set_xlim if axis == "x" else ax.set_ylim
    positive = values[values > 0]
    if kind in ("log", "count") and len(positive) and positive.max() > 3 * positive.min():
        zero = kind == "count" and bool((values == 0).any())
        style.log_axis(ax, axis, zero=zero)
        if zero:
            limit(0, positive.max() * 1.5)
        return
    if kind == "share":
        style.percent_axis(ax, axis)
    else:
        (ax.xaxis if axis == "x" else ax.yaxis).set_major_formatter(lambda value, _: style.short(value))
    if not (values < 0).any():
        limit(0, positive.max() * 1.06 if len(positive) else 1)


def _floats(frame: pl.DataFrame, column: str) -> np.ndarray:
    return frame[column].cast(pl.Float64).to_numpy()


def cdf_line(ax: Axes, index: int, label: str, points: pl.DataFrame, column: str) -> None:
    """`points` are as `distribution.cdf` gives them."""
    x, y = _floats(points, column), _floats(points, "share")
    ax.step(np.r_[x[0], x], np.r_[0, y], where="post", label=label, **style.line(index))


def cdf(table: Table, ax: Axes, column: str, label: str, scale: str = "log", of: str = "requests") -> None:
    ax.set(xlabel=label, ylabel=f"Share of {of} (CDF)", ylim=(0, 1.02))
    for index, (name, part, _) in enumerate(_series(ax, table, keys(table), {"share": ""})):
        cdf_line(ax, index, name, part, column)
    _scale(ax, "x", scale)
    style.percent_axis(ax)
    style.legend(ax)


def curves(
    table: Table, ax: Axes, x: str, columns: Columns, labels: tuple[str, str], scale: str = "log"
) -> None:
    ax.set(xlabel=labels[0], ylabel=labels[1])
    for index, (name, part, column) in enumerate(_series(ax, table, keys(table), columns)):
        xs = _floats(part, x)
        if x.endswith("_from"):  # a bin of whole numbers is drawn at its middle
            xs = np.sqrt(xs * (_floats(part, x.replace("_from", "_below")) - 1))
        look = {**style.line(index), "marker": style.MARKERS[index], "markersize": 3.5}
        ax.plot(xs, _floats(part, column), label=name, **look)
    _scale(ax, "x", "count" if x.endswith("_from") else "log")
    _scale(ax, "y", scale)
    style.legend(ax)


def time_line(ax: Axes, index: int, label: str, x: np.ndarray, y: np.ndarray, adjacent: np.ndarray) -> None:
    """Only `adjacent` points are joined, so idle periods stay empty. A lone point needs a marker."""
    breaks = np.flatnonzero(~adjacent) + 1
    x, y = np.insert(x, breaks, x[breaks]), np.insert(y, breaks, np.nan)
    absent = np.isnan(np.r_[np.nan, y, np.nan])
    look = {**style.line(index), "linewidth": 1.1, "marker": style.MARKERS[index], "markersize": 2.2}
    ax.plot(x, y, label=label, markevery=(absent[:-2] & absent[2:]).tolist(), **look)


def time_series(ax: Axes, table: Table, lines: Sequence[Line], *, positive: bool = False) -> None:
    """Lines over the table's periods. With `positive`, zeros are gaps in a line that has other values."""
    dated, period_s = table.schema["period"] == pl.Datetime, PERIODS[table._period]
    span_s = int(np.ptp(table["period"].cast(pl.Int64).to_numpy())) / NS
    unit, size = style.time_unit(span_s)
    for index, (name, part, column) in enumerate(lines):
        ns, y = part["period"].cast(pl.Int64).to_numpy(), _floats(part, column)
        if positive and (y > 0).any():
            y = np.where(y > 0, y, np.nan)
        x = ns.astype("datetime64[ns]") if dated else ns / NS / size
        time_line(ax, index, name, x, y, np.diff(ns) <= 1.5 * NS * period_s)
    if dated:
        if not span_s:
            margin = np.timedelta64(3 * period_s, "s")
            ax.set(xlim=(x[0] - margin, x[0] + margin))
        locator = dates.AutoDateLocator(tz="UTC", minticks=3, maxticks=9)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, tz="UTC"))
        ax.set_xlabel("Arrival time (UTC)")
    else:
        ax.set_xlabel(f"Time on the trace's clock ({unit})")


def over_time(table: Table, ax: Axes, columns: Columns, label: str, scale: str = "log") -> None:
    ax.set_ylabel(label)
    lines = _series(ax, table, table._series, columns)
    if (points := max(part.height for _, part, _ in lines)) > _MOST_POINTS:
        raise TraceError(f"{points:,} periods are too many for one line. Group by a longer period.")
    time_series(ax, table, lines, positive=scale == "log")
    _scale(ax, "y", scale)
    style.legend(ax)


def _largest_first(lines: pl.DataFrame, column: str) -> pl.DataFrame:
    return lines.sort(column, descending=True, nulls_last=True, maintain_order=True)


def _categories(table: Table, shown: pl.DataFrame, ax: Axes, also: Sequence[str], order: str = "") -> None:
    """Some lines of the table, as labels on the y axis from the top down."""
    which = f"those with the most {order}" if order else _FIRST if also else _BUSIEST
    _say_cut(ax, shown.height, table.height, which)
    names = [*keys(table), *also]
    width = 34 if len(names) < 2 else 24
    labels = [key_name(line, width) for line in shown.select(names).iter_rows()] if names else ["all"]
    ax.set_yticks(range(shown.height), labels, fontsize=7.5 if shown.height > 12 else 9)
    ax.set_ylim(max(shown.height, 3) - 0.4, -0.6)


def bars(
    table: Table,
    ax: Axes,
    column: str,
    label: str,
    scale: str = "linear",
    also: Sequence[str] = (),
    error: str = "",
) -> None:
    if table._period and not also:
        return over_time(table, ax, {column: ""}, label, scale)
    shown = _largest_first(table.drop_nulls(column).head(MOST_BARS), column)  # no bar would read as 0
    if shown.is_empty():
        style.empty(ax, "Too few rows to draw.")
        return
    _categories(table, shown, ax, also)
    ax.grid(False, axis="y")
    values = _floats(shown, column)
    errors = np.nan_to_num(_floats(shown, error)) if error else None
    ax.barh(range(shown.height), values, 0.7, xerr=errors, color=style.COLOURS[0], error_kw={"linewidth": 1})
    ax.set_xlabel(f"{label} ± s.e." if error else label)
    _scale(ax, "x", scale, values if errors is None else np.r_[values, values + errors])


def dots(
    table: Table, ax: Axes, columns: Columns, label: str, also: Sequence[str] = (), order: str = ""
) -> None:
    """Values that span orders of magnitude, which bars cannot show fairly."""
    if table._period and not also:
        return over_time(table, ax, columns, label)
    shown = (_largest_first(table, order) if order else table).head(MOST_BARS)
    _categories(table, shown, ax, also, order)
    for index, (column, name) in enumerate(columns.items()):
        look: dict[str, Any] = {"color": style.COLOURS[index], "markersize": 4.5, "clip_on": False}
        ax.plot(_floats(shown, column), range(shown.height), style.MARKERS[index], label=name, **look)
    ax.set_xlabel(label)
    _scale(ax, "x", "count")
    style.legend(ax)


def _first_group(table: Table, ax: Axes) -> pl.DataFrame:
    """A map has room for one group: the busiest, or the first period."""
    if not keys(table):
        return table
    key, part = next(iter(table.partition_by(keys(table), as_dict=True).items()))
    style.set_title(ax, f"{ax.get_title(loc='left')}\n{key_name(key)}")
    return part


def _mesh(ax: Axes, x: np.ndarray, y: np.ndarray, cells: np.ndarray, norm: Normalize, label: str) -> None:
    mesh = ax.pcolormesh(x, y, cells, norm=norm, cmap=style.COLOUR_MAP, rasterized=True)
    ax.grid(False)
    numbers = ticker.FuncFormatter(lambda value, _: style.short(value))
    bar = ax.figure.colorbar(mesh, ax=ax, label=label, format=numbers, pad=0.02)
    bar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    bar.ax.tick_params(labelsize=9)


def joint(table: Table, ax: Axes) -> None:
    part = _first_group(table, ax)
    x, y = (np.union1d(part[f"{side}_from"], part[f"{side}_below"]) for side in ("input", "output"))
    cells = np.full((len(y) - 1, len(x) - 1), np.nan)
    cells[np.searchsorted(y, part["output_from"]), np.searchsorted(x, part["input_from"])] = part["requests"]
    _mesh(ax, x, y, cells, LogNorm(1, max(np.nanmax(cells), 10)), "Requests per cell")
    style.log_axis(ax, "x", zero=x[0] == 0)
    style.log_axis(ax, "y", zero=y[0] == 0)
    ax.set(xlabel="Input length (tokens)", ylabel="Output length (tokens)")


def week(table: Table, ax: Axes) -> None:
    part = _first_group(table, ax)
    if part["mean_requests"].count() == 0:
        style.empty(ax, "Too short a time to draw.")
        return
    cells = np.full((7, 24), np.nan)
    cells[part["weekday"].to_physical().to_numpy(), part["hour"].to_numpy()] = part["mean_requests"]
    _mesh(ax, np.arange(25), np.arange(8), cells, Normalize(0), "Mean requests per hour")
    ax.set_yticks(np.arange(7) + 0.5, part["weekday"].dtype.categories)  # type: ignore[attr-defined]
    ax.set(xticks=range(0, 25, 3), xlabel="Hour of day (UTC)", ylim=(7, 0))


def burstiness(table: Table, ax: Axes) -> None:
    curves(table, ax, "window_s", {"dispersion": ""}, ("Window", "Variance / mean of requests"))
    ax.axhline(1, color="grey", linewidth=1, linestyle=":", label="Poisson")
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 0.7), max(high, 1.3))
    if ax.get_xscale() == "log":
        style.duration_axis(ax)
    else:
        ax.set_xlabel("Window (s)")
    style.legend(ax)
