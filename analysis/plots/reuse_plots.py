"""Figures on reuse and caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from analysis.core.distribution import cdf
from analysis.core.measures import partition
from analysis.core.rows import By, marks
from analysis.core.table import Table
from analysis.plots import shapes, style
from traceio.common import words
from traceio.common.errors import TraceError
from traceio.trace import Trace

if TYPE_CHECKING:
    from analysis.cache.study import Reuse

_POINTS = 300
_MOST_BARS = 12
_NO_REUSE = "No prefix is reused."
_KINDS = {"bucket_rate": "Bucket reuse", "prefix_rate": "Prefix reuse"}
# For the tables that can be grouped: what the rates are of, the rates, and the one that tells groups apart.
_RATES = {
    "reuse.totals": ("Blocks reused", _KINDS, "prefix_rate"),
    "reuse.traced": (
        "Prompt tokens",
        {"traced_rate": "Traced hits", "ceiling_rate": "Ceiling"},
        "traced_rate",
    ),
    "reuse.sessions": (
        "Prompt tokens reused",
        {"within_rate": "Within the session", "across_rate": "Across sessions"},
        "within_rate",
    ),
}


def reuse(source: Trace | Reuse, by: By = None, *, table: str | None = None, ax: Axes | None = None) -> Axes:
    """One figure on reuse. Pass an `analysis.Reuse` to choose settings, or to draw several from one pass.

    table: "curve" (the default), "policies", "ttl", "popularity", "working_set" (by a period), "totals"
        (the default with `by`: "request", a key such as "model", a period, or both), "traced" or "sessions".
    """
    from analysis.cache.study import Reuse

    table = table or ("totals" if by else "curve")
    if table not in _FIGURES and table not in ("totals", "working_set", "traced", "sessions"):
        raise TraceError(
            f"The table {table!r} has no figure. Choose totals, working_set, traced, sessions, "
            f"{', '.join(_FIGURES)}."
        )
    if by and table in _FIGURES:
        raise TraceError(f"The figure {table!r} is of one cache and cannot be grouped. Select rows instead.")
    study = source if isinstance(source, Reuse) else Reuse(source)
    if table == "working_set":
        ax = _working_set(study, by or "period", ax)
    elif table == "totals":
        totals = study.totals(by or "period")
        draw = _requests if "id" in totals.columns else _over_time if "period" in totals.columns else _groups
        ax = draw(totals, ax)
    elif table in ("traced", "sessions"):
        rates = getattr(study, table)(by)
        if "id" in rates.columns:
            raise TraceError(f"The table {table!r} has no figure by request. Save it as .csv or .parquet.")
        ax = (_over_time if rates._period else _groups)(rates, ax)
    else:
        ax = _FIGURES[table](study, ax)
    if said := marks(study.trace):
        style.mark_synthetic(ax, ", ".join(said))
    return ax


def _capacity_axes(study: Reuse, ax: Axes | None, title: str) -> tuple[Axes, str]:
    if study.bytes_per_token is None:
        column, unit = "capacity_tokens", f"tokens, in blocks of {study.block_size}"
    else:
        column, unit = "capacity_gib", f"GiB, at {study.bytes_per_token:,} bytes a token"
    # A figure travels without its table's note.
    models = len(study._demand.models)
    if models > 1:
        title += f", {models:,} models in one cache"
    if study._demand.sampled:
        title += ", for a sample"
    return style.axes(ax, title=title, x=f"Cache capacity ({unit})", y="Blocks hit"), column


def _sizes(study: Reuse, points: int) -> list[int]:
    """Sizes evenly spread on a log scale, from where hits begin to just past where they stop growing."""
    low, high = study.needed([0.01, 1])["capacity_blocks"]
    return np.unique(np.geomspace(low, high * 1.5, points).round().astype(int)).tolist() if high else []


def _finish_rates(ax: Axes) -> Axes:
    ax.set_ylim(0, min(ax.get_ylim()[1] * 1.06, 1.03))
    style.percent_axis(ax)
    style.legend(ax)
    return ax


def _ceiling(ax: Axes, rate: float) -> None:
    ax.axhline(rate, color="#57606a", linewidth=1, linestyle=":", label=f"Ceiling, {rate:.1%}")


def _curve(study: Reuse, ax: Axes | None) -> Axes:
    ax, x = _capacity_axes(study, ax, "LRU hit rate at every capacity")
    if not (sizes := _sizes(study, _POINTS)):
        return style.empty(ax, _NO_REUSE)
    curve = study.curve(sizes)
    ax.plot(curve[x], curve["hit_rate"], label="LRU", **style.line(0))
    _ceiling(ax, curve["hit_rate"][-1])
    for index, row in enumerate(study.needed().iter_rows(named=True)):
        size = f"{words.number(row[x])} {'GiB' if x == 'capacity_gib' else 'tokens'}"
        label = f"{row['target']:.0%} of the ceiling: {size}"
        ax.plot(row[x], row["hit_rate"], "os^"[index], color=style.COLOURS[1], markersize=5, label=label)
    style.log_axis(ax, "x")
    return _finish_rates(ax)


def _policies(study: Reuse, ax: Axes | None) -> Axes:
    ax, x = _capacity_axes(study, ax, "Eviction policies")
    if not (sizes := _sizes(study, 12)):
        return style.empty(ax, _NO_REUSE)
    table = study.policies(sizes)
    for index, (policy, label) in enumerate({"lru": "LRU", "fifo": "FIFO", "optimal": "Optimum"}.items()):
        part = table.filter(policy=policy)
        ax.plot(part[x], part["hit_rate"], label=label, marker=".", **style.line(index))
    style.log_axis(ax, "x")
    return _finish_rates(ax)


def _ttl(study: Reuse, ax: Axes | None) -> Axes:
    ax = style.axes(ax, title="Hit rate by time to live", x="Time a block is kept after use", y="Blocks hit")
    gaps = study.time_to_reuse()
    if gaps.is_empty() or (longest := gaps["max_s"][0]) is None:
        return style.empty(ax, gaps.note if gaps.is_empty() else _NO_REUSE)
    high = max(longest * 1.5, 1)
    table = study.ttl(np.geomspace(min(0.1, high / 1000), high, _POINTS))
    ax.plot(table["ttl_s"], table["hit_rate"], label="Unbounded cache", **style.line(0))
    _ceiling(ax, table["hit_rate"][-1])
    ax.set_xscale("log")
    style.duration_axis(ax)
    return _finish_rates(ax)


def _series(table: pl.DataFrame, keys: Sequence[str]) -> list[tuple[str, pl.DataFrame]]:
    """Each group's name and lines, busiest first."""
    return [(shapes.key_name(key), part) for key, part in partition(table, keys).items() if key]


def _rates(table: Table) -> tuple[str, dict[str, str], str]:
    """A rate that is unknown throughout is not drawn, as it would read as 0."""
    unit, kinds, main = _RATES[table.name]
    return (
        unit,
        {column: label for column, label in kinds.items() if column == main or table[column].count()},
        main,
    )


def _over_time(table: Table, ax: Axes | None) -> Axes:
    if table.is_empty():
        return style.empty(style.axes(ax, title=table.title), table.note)
    series = _series(table, table._series)
    unit, kinds, main = _rates(table)
    lines = [(name, part, main) for name, part in series[: len(style.COLOURS)]]
    y = kinds.get(main, unit) + (f", the {len(lines)} busiest" if len(lines) < len(series) else "")
    ax = style.axes(ax, title=table.title, y=y if series else unit)
    shapes.time_series(ax, table, lines or [(label, table, column) for column, label in kinds.items()])
    return _finish_rates(ax)


def _working_set(study: Reuse, period: By, ax: Axes | None) -> Axes:
    table = study.working_set(period)
    ax = style.axes(ax, title=f"Working set, per {table._period}", y=f"Blocks of {study.block_size} tokens")
    if table.is_empty():
        return style.empty(ax, table.note)
    names = {"working_set_blocks": "Working set", "new_blocks": "New", "distinct_so_far": "Distinct so far"}
    shapes.time_series(ax, table, [(label, table, column) for column, label in names.items()])
    style.log_axis(ax, "y", zero=any((table[column] == 0).any() for column in names))
    style.legend(ax)
    return ax


def _groups(table: Table, ax: Axes | None) -> Axes:
    if table.is_empty():
        return style.empty(style.axes(ax, title=table.title), table.note)
    series = _series(table.head(_MOST_BARS), table._series) or [("all", table)]
    unit, kinds, _ = _rates(table)
    title = table.title + (f", the {len(series)} busiest" if len(series) < table.height else "")
    ax = style.axes(ax, title=title, x=unit)
    places = np.arange(len(series))
    for index, (column, label) in enumerate(kinds.items()):
        rates = [part[column][0] or 0 for _, part in series]
        ax.barh(places + 0.4 * index - 0.2, rates, 0.38, color=style.COLOURS[index], label=label)
    ax.set_yticks(places, [name for name, _ in series])
    ax.invert_yaxis()
    ax.set_xlim(0, 1)
    style.percent_axis(ax, "x")
    style.legend(ax)
    return ax


def _requests(table: Table, ax: Axes | None) -> Axes:
    x, y = "Share of the request's blocks reused", "Requests at or below"
    ax = style.axes(ax, title="Reuse per request", x=x, y=y)
    for index, (column, label) in enumerate(_KINDS.items()):
        if table[column].count():
            shapes.cdf_line(ax, index, label, cdf(table.lazy().drop_nulls(column), column).collect(), column)
    ax.set_xlim(-0.05, 1.05)
    style.percent_axis(ax, "x")
    return _finish_rates(ax)


def _popularity(study: Reuse, ax: Axes | None) -> Axes:
    ax = style.axes(ax, title="Bucket popularity", x="Requests that hold the id, from", y="Share")
    table = study.popularity()
    places = np.log2(table["requests_from"].to_numpy())
    for index, (column, label) in enumerate((("share_of_ids", "Distinct ids"), ("share_of_uses", "Uses"))):
        ax.bar(places + 0.4 * index - 0.2, table[column], 0.38, color=style.COLOURS[index], label=label)
    top = int(places.max(initial=0))
    powers = range(0, top + 1, top // 8 + 1)
    ax.set_xticks(powers, [f"{2**power:,}" for power in powers])
    return _finish_rates(ax)


_FIGURES = {"curve": _curve, "policies": _policies, "ttl": _ttl, "popularity": _popularity}
