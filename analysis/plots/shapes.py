"""The few kinds of figure that the tables are drawn as. Each copes with any number of groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
import polars as pl
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from analysis.core.distribution import log_bins
from analysis.core.measures import NS, partition
from analysis.core.rows import PERIODS, By, keys_of
from analysis.core.table import Table
from analysis.plots import canvas, legends, style
from traceio.common.errors import TraceError

MOST_LINES = 6
_MOST_NARROW_LINES = 4
MOST_BARS = 20
_OUTLINED = 0.8
_MOST_POINTS = 50_000
_BUSIEST, _FIRST = "those with the most requests", "the first in the table"

Columns = Mapping[str, str]  # column -> its name in the legend
Line = tuple[str, pl.DataFrame, str]  # its label, its rows and its column


def keys(table: Table) -> list[str]:
    return [*table._series, "period"] if table._period else list(table._series)


def key_name(values: Sequence[object], width: int = 38) -> str:
    return ", ".join(style.label(value, width) for value in values)


def key_names(ax: Axes, keys: Sequence[Sequence[object]], width: int = 38) -> list[str]:
    """On narrow axes names are cut shorter, as far as they still differ."""
    names = [key_name(key, width) for key in keys]
    if canvas.is_narrow(ax):
        for most in range(19 if len(keys[0]) < 2 else 13, width, 3):
            short = [", ".join(_brief(value, most) for value in key) for key in keys]
            if len(set(short)) == len(set(names)):
                return short
    return names


def _brief(value: object, width: int) -> str:
    """A model's maker goes first."""
    if not isinstance(value, str):
        return style.label(value)
    return style.label(value.rpartition("/")[2] if len(value) > width else value, width)


def _say_cut(ax: Axes, shown: int, of: int, which: str) -> None:
    """Sorted bars look like the largest of all, so the title says how they were chosen."""
    if shown >= of:
        return
    said = f"\n({shown} of {of:,}, {which})"
    if canvas.is_narrow(ax):
        brief = {_BUSIEST: "busiest", _FIRST: "first"}.get(which)
        whole = f"({brief} {shown} of {of:,})".replace(" ", "\N{NO-BREAK SPACE}")
        said = f" {whole}" if brief else said.replace("those with the ", "")
    style.set_title(ax, ax.get_title(loc="left") + said)


def name_the_absent(table: Table, ax: Axes) -> None:
    for name in table._traces:
        if table.height and name not in table["trace"]:
            style.absent(ax, style.label(name))


def _in_turns(table: Table) -> pl.DataFrame:
    """Of several traces, the first group of each, then the second: a cut leaves none of them out."""
    if not table._traces or len(keys(table)) < 2:
        return table
    turn = pl.struct(keys(table)).is_first_distinct().cum_sum().over("trace")
    return table.sort(turn.first().over(keys(table)), maintain_order=True)


def _series(ax: Axes, table: Table, by: Sequence[str], columns: Columns) -> list[Line]:
    """A lone group's columns, else the busiest groups' first."""
    parts = partition(_in_turns(table), by)
    if len(parts) == 1 and len(columns) > 1 and not table._traces:
        canvas.of(ax).one_colour = bool(canvas.of(ax).label)
        return [(name, table, column) for column, name in columns.items()]
    periods = list(by) == ["period"]
    which = "spread over time" if periods else _FIRST if "period" in by else _BUSIEST
    most = max(_MOST_NARROW_LINES if canvas.is_narrow(ax) else MOST_LINES, len(table._traces))
    _say_cut(ax, most, len(parts), which)
    if periods:  # they come in time order, so the first few would show only the start
        spread = set(np.linspace(0, len(parts) - 1, most).round())
        parts = {key: part for index, (key, part) in enumerate(parts.items()) if index in spread}
    column, name = next(iter(columns.items()))
    if len(columns) > 1:
        ax.set_ylabel(f"{ax.get_ylabel()}, {name}")
    shown = list(parts)[:most]
    if table._traces and len(by) == 1:  # a trace keeps its colour in figures that lack another
        canvas.of(ax).slots = [table._traces.index(name) for (name,) in shown]
    names = [""] if shown in ([()], [(None,)]) else key_names(ax, shown)
    return [(name, parts[key], column) for name, key in zip(names, shown, strict=True)]


def on_same_periods(ax: Axes | None, by: By, make: Callable[[By], Table]) -> Table:
    """Where the length of period is ours to choose, it is that of the lines already on the axes."""
    table, others = make(by), [key for key in keys_of(by) if key != "period"]
    period = canvas.of(ax).units.get("period") if ax is not None and ax.has_data() else None
    if table._period and period not in (None, table._period) and PERIODS.keys().isdisjoint(others):
        return make([*others, str(period)])
    return table


def rescale(ax: Axes, axis: Literal["x", "y"], kind: str) -> None:
    """Suit an axis to all its lines. `kind` is "log", "count" (with room for 0), "share" or "linear"."""
    drawn = (line.get_xydata() for line in canvas.series(ax))
    values = np.concatenate([np.empty((0, 2)), *drawn])[:, "xy".index(axis)]
    positive = values[values > 0]
    if kind in ("log", "count") and len(positive) and positive.max() > 3 * positive.min():
        style.log_axis(ax, axis, zero=(zero := kind == "count" and bool((values <= 0).any())))
        if not zero:
            return
    elif kind == "share":
        style.percent_axis(ax, axis)
    else:
        (ax.xaxis if axis == "x" else ax.yaxis).set_major_formatter(lambda value, _: style.short(value))
    if not (values < 0).any():
        style.reach(ax, axis, *([0] if len(positive) or ax.patches else [0, 1]))


def _floats(frame: pl.DataFrame, column: str) -> np.ndarray:
    return frame[column].cast(pl.Float64).to_numpy()


def cdf_line(ax: Axes, index: int, label: str, points: pl.DataFrame, column: str) -> None:
    """`points` are as `distribution.cdf` gives them."""
    x, y = _floats(points, column), _floats(points, "share")
    ax.step(np.r_[x[0], x], np.r_[0, y], where="post", **style.series(ax, index, label))


def cdf(table: Table, ax: Axes, column: str, label: str, scale: str = "log", of: str = "requests") -> None:
    ax.set(xlabel=label, ylabel=f"Share of {of} (CDF)")
    for index, (name, part, _) in enumerate(_series(ax, table, keys(table), {"share": ""})):
        cdf_line(ax, index, name, part, column)
    rescale(ax, "x", scale)
    rescale(ax, "y", "share")


def curves(
    table: Table, ax: Axes, x: str, columns: Columns, labels: tuple[str, str], scale: str = "log"
) -> None:
    ax.set(xlabel=labels[0], ylabel=labels[1])
    for index, (name, part, column) in enumerate(_series(ax, table, keys(table), columns)):
        xs = _floats(part, x)
        if x.endswith("_from"):  # a bin of whole numbers is drawn at its middle
            xs = np.sqrt(xs * (_floats(part, x.replace("_from", "_below")) - 1))
        ax.plot(xs, _floats(part, column), **style.marked(ax, index, 0.6) | style.series(ax, index, name))
    rescale(ax, "x", "count" if x.endswith("_from") else "log")
    rescale(ax, "y", scale)


def time_line(ax: Axes, index: int, label: str, x: np.ndarray, y: np.ndarray, adjacent: np.ndarray) -> None:
    """Only `adjacent` points are joined, so idle periods stay empty. A lone point needs a marker."""
    breaks = np.flatnonzero(~adjacent) + 1
    x, y = np.insert(x, breaks, x[breaks]), np.insert(y, breaks, np.nan)
    absent = np.isnan(np.r_[np.nan, y, np.nan])
    look = {"linewidth": 0.75 * mpl.rcParams["lines.linewidth"], **style.marked(ax, index, 0.37)}
    look |= style.series(ax, index, label)
    ax.plot(x, y, markevery=(absent[:-2] & absent[2:]).tolist(), **look)


def time_series(ax: Axes, table: Table, lines: Sequence[Line], *, positive: bool = False) -> None:
    """Lines over the table's periods. With `positive`, zeros are gaps in a line that has other values."""
    dated, period_s = table.schema["period"] == pl.Datetime, PERIODS[table._period]
    span_s = int(np.ptp(table["period"].cast(pl.Int64).to_numpy())) / NS
    units = canvas.of(ax).units
    if units.setdefault("dated", dated) != dated:
        raise TraceError(
            "One of these traces has dates and one a relative clock. To draw each from its own start, "
            'pass them together, as in {"a": a, "b": b}.'
        )
    units.setdefault("period", table._period)
    unit, size = units.setdefault("time", style.time_unit(span_s))
    for index, (name, part, column) in enumerate(lines):
        ns, y = part["period"].cast(pl.Int64).to_numpy(), _floats(part, column)
        if positive and (y > 0).any():
            y = np.where(y > 0, y, np.nan)
        x = ns.astype("datetime64[ns]") if dated else ns / NS / size
        time_line(ax, index, name, x, y, np.diff(ns) <= 1.5 * NS * period_s)
    if dated:
        if not span_s:
            margin = np.timedelta64(3 * period_s, "s")
            style.reach(ax, "x", *dates.date2num([x[0] - margin, x[0] + margin]))
        fewest = 2 if canvas.is_narrow(ax) else 3
        locator = dates.AutoDateLocator(tz="UTC", minticks=fewest, maxticks=3 * fewest)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, tz="UTC"))
        ax.set_xlabel("Arrival time (UTC)")
    else:
        ax.set_xlabel(
            f"Time into the trace ({unit})" if table._traces else f"Time on the trace's clock ({unit})"
        )


def over_time(table: Table, ax: Axes, columns: Columns, label: str, scale: str = "log") -> None:
    ax.set_ylabel(label)
    lines = _series(ax, table, table._series, columns)
    if (points := max(part.height for _, part, _ in lines)) > _MOST_POINTS:
        raise TraceError(f"{points:,} periods are too many for one line. Group by a longer period.")
    time_series(ax, table, lines, positive=scale == "log")
    rescale(ax, "y", scale)


def _largest_first(lines: pl.DataFrame, column: str) -> pl.DataFrame:
    return lines.sort(column, descending=True, nulls_last=True, maintain_order=True)


def most_rows(ax: Axes) -> int:
    row_em = 1.15 * legends.small() / mpl.rcParams["font.size"]
    return min(max(int((canvas.room(ax)[1] - 7.5) / row_em), 3), MOST_BARS)


def first_rows(table: Table, ax: Axes, lines: pl.DataFrame | None = None) -> pl.DataFrame:
    """As many of the lines as have room, an equal number of each trace."""
    lines = table if lines is None else lines
    if not table._traces:
        return lines.head(most_rows(ax))
    return lines.filter(
        pl.int_range(pl.len()).over("trace") < max(most_rows(ax) // table["trace"].n_unique(), 1)
    )


def categories(
    table: Table, shown: pl.DataFrame, ax: Axes, also: Sequence[str] = (), order: str = ""
) -> np.ndarray:
    """Labels some lines of the table on the y axis, under any that are there, and gives their places."""
    which = f"those with the most {order}" if order else _FIRST if also else _BUSIEST
    _say_cut(ax, shown.height, table.height, which)
    names, rows = [*keys(table), *also], canvas.of(ax).rows
    labels = key_names(ax, shown.select(names).rows(), 34 if len(names) < 2 else 24) if names else [""]
    rows += [style.named(ax, label) or "all" for label in labels]
    ax.set_yticks(range(len(rows)), rows, fontsize=legends.small())
    ax.set_ylim(max(len(rows), 3) - 0.4, -0.6)
    return np.arange(len(rows) - len(labels), len(rows))


def kind(ax: Axes, name: str) -> tuple[int, str | None]:
    """The index of what a colour of dots or bars stands for, and its entry in the legend if it is new."""
    kinds = canvas.of(ax).kinds
    if name in kinds:
        return kinds.index(name), None
    kinds.append(name)
    return len(kinds) - 1, name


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
    shown = first_rows(table, ax, table.drop_nulls(column))  # no bar would read as 0
    if shown.is_empty():
        style.empty(ax, "Too few rows to draw.")
        return
    places_of = {name: index for index, name in enumerate(table._traces)}
    index = pl.col("trace").replace_strict(places_of) if places_of else pl.lit(0)
    shown = shown.with_columns(_index=index).sort("_index", -pl.col(column), maintain_order=True)
    places = categories(table, shown, ax, also)
    ax.grid(False, axis="y")
    errors = np.nan_to_num(_floats(shown, error)) if error else None
    colours = [style.series(ax, index)["color"] for index in shown["_index"]]
    ax.barh(places, _floats(shown, column), 0.7, xerr=errors, color=colours, error_kw={"linewidth": 1})
    ax.set_xlabel(f"{label} ± s.e." if error else label)
    rescale(ax, "x", scale)


def dots(
    table: Table, ax: Axes, columns: Columns, label: str, also: Sequence[str] = (), order: str = ""
) -> None:
    """Values that span orders of magnitude, which bars cannot show fairly."""
    if table._period and not also:
        return over_time(table, ax, columns, label)
    shown = first_rows(table, ax, _largest_first(table, order) if order else None)
    if table._traces and also:  # the same measure of each, next to each other
        shown = shown.sort(pl.int_range(pl.len()).over("trace"), maintain_order=True)
    places = categories(table, shown, ax, also, order)
    for column, name in columns.items():
        index, entry = kind(ax, name)
        look = {"color": style.line(index)["color"], "markersize": 0.75 * mpl.rcParams["lines.markersize"]}
        marker = style.MARKERS[index % len(style.MARKERS)]
        ax.plot(_floats(shown, column), places, marker, label=entry, clip_on=False, **look)
    ax.set_xlabel(label)
    rescale(ax, "x", "count")


def _first_group(table: Table, ax: Axes) -> pl.DataFrame:
    """A map has room for one group: the busiest, or the first period."""
    if not keys(table):
        return table
    key, part = next(iter(table.partition_by(keys(table), as_dict=True).items()))
    style.set_title(ax, f"{ax.get_title(loc='left')}\n{key_name(key)}")
    return part


def _mesh(ax: Axes, x: np.ndarray, y: np.ndarray, cells: np.ndarray, norm: Normalize, label: str) -> None:
    mesh = ax.pcolormesh(x, y, cells, norm=norm, rasterized=True)
    ax.grid(False)
    numbers = ticker.FuncFormatter(lambda value, _: style.short(value))
    bar = ax.figure.colorbar(mesh, ax=ax, label=label, format=numbers, pad=0.02)
    bar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def _is_one_of_several(table: Table, ax: Axes) -> bool:
    """Maps would hide each other, so these are drawn as lines."""
    return bool(canvas.of(ax).label or ax.has_data() or table._traces)


def _grid(part: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = (np.union1d(part[f"{side}_from"], part[f"{side}_below"]) for side in ("input", "output"))
    cells = np.full((len(y) - 1, len(x) - 1), np.nan)
    cells[np.searchsorted(y, part["output_from"]), np.searchsorted(x, part["input_from"])] = part["requests"]
    return x, y, cells


def _outline(part: pl.DataFrame) -> np.ndarray:
    """The border of the fullest cells that hold most requests, as points with a gap after each edge."""
    doubling = [bins for side in ("input", "output") for bins in log_bins(pl.col(f"{side}_from"), side)]
    x, y, cells = _grid(part.group_by(doubling).agg(pl.sum("requests")))
    counts = np.sort(cells[cells > 0])[::-1]
    least = counts[np.searchsorted(counts.cumsum(), _OUTLINED * counts.sum())]
    inside, gap = np.pad(cells >= least, 1), (np.nan, np.nan)
    edges = [[(x[i], y[j]), (x[i], y[j + 1]), gap] for j, i in np.argwhere(np.diff(inside[1:-1], axis=1))]
    edges += [[(x[i], y[j]), (x[i + 1], y[j]), gap] for j, i in np.argwhere(np.diff(inside[:, 1:-1], axis=0))]
    return np.reshape(edges, (-1, 2))


def joint(table: Table, ax: Axes) -> None:
    if _is_one_of_several(table, ax):
        style.set_title(ax, f"Lengths of the commonest {_OUTLINED:.0%} of requests")
        for index, (name, part, _) in enumerate(_series(ax, table, keys(table), {"share": ""})):
            look: dict[str, Any] = style.series(ax, index, name) | {"linestyle": "-", "alpha": 0.8}
            ax.plot(*_outline(part).T, **look)
    else:
        x, y, cells = _grid(_first_group(table, ax))
        _mesh(ax, x, y, cells, LogNorm(1, max(np.nanmax(cells), 10)), "Requests per cell")
    style.log_axis(ax, "x", zero=ax.dataLim.x0 <= 0)
    style.log_axis(ax, "y", zero=ax.dataLim.y0 <= 0)
    ax.set(xlabel="Input length (tokens)", ylabel="Output length (tokens)")


def _week_cells(part: pl.DataFrame) -> np.ndarray:
    cells = np.full((7, 24), np.nan)
    cells[part["weekday"].to_physical().to_numpy(), part["hour"].to_numpy()] = part["mean_requests"]
    return cells


def week(table: Table, ax: Axes) -> None:
    days = table["weekday"].dtype.categories  # type: ignore[attr-defined]
    if ax.collections:
        raise TraceError("These axes hold a map of the week. To draw several as lines, give each a label=.")
    part = table if (several := _is_one_of_several(table, ax)) else _first_group(table, ax)
    if part["mean_requests"].count() == 0:
        style.empty(ax, "Too short a time to draw.")
    elif several:
        ax.set(xlabel="Day (UTC)", ylabel="Mean requests per hour")
        for index, (name, part, _) in enumerate(_series(ax, table, keys(table), {"mean_requests": ""})):
            time_line(ax, index, name, np.arange(168) + 0.5, _week_cells(part).ravel(), np.ones(167, bool))
        ax.set_xticks(range(0, 168, 24), days, ha="left")
        style.reach(ax, "x", 0, 168)
        rescale(ax, "y", "linear")
    else:
        _mesh(ax, np.arange(25), np.arange(8), _week_cells(part), Normalize(0), "Mean requests per hour")
        ax.set_yticks(np.arange(7) + 0.5, days)
        ax.set(xticks=range(0, 25, 6 if canvas.is_narrow(ax) else 3), xlabel="Hour of day (UTC)", ylim=(7, 0))


def burstiness(table: Table, ax: Axes) -> None:
    curves(table, ax, "window_s", {"dispersion": ""}, ("Window", "Variance / mean of requests"))
    style.guide(ax, 1, "Poisson")
    style.reach(ax, "y", 0.7, 1.3)
    if ax.get_xscale() == "log":
        style.duration_axis(ax)
    else:
        ax.set_xlabel("Window (s)")
