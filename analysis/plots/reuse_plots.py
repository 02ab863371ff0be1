"""Figures on reuse and caches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from analysis.core import several
from analysis.core.distribution import cdf
from analysis.core.rows import By, marks
from analysis.core.table import Table
from analysis.plots import canvas, shapes, style
from traceio.common import words
from traceio.common.errors import TraceError
from traceio.trace import Trace

if TYPE_CHECKING:
    from analysis.cache.eviction import Policies
    from analysis.cache.study import Reuse

_POINTS = 300
_NO_REUSE = "No prefix is reused."
_HITS = {"blocks": ("hit_rate", "Blocks hit"), "tokens": ("token_hit_rate", "Prompt tokens hit")}
_POLICIES = {"lru": "LRU", "fifo": "FIFO", "lfu": "LFU", "s3fifo": "S3-FIFO", "optimal": "Optimum"}
_KINDS = {"prefix_rate": "Prefix reuse", "bucket_rate": "Bucket reuse"}
# For the tables that can be grouped: what the rates are of, and the rates. The first tells groups apart.
_RATES = {
    "reuse.totals": ("Blocks reused", _KINDS),
    "reuse.traced": ("Prompt tokens", {"traced_rate": "Traced hits", "ceiling_rate": "Ceiling"}),
    "reuse.sessions": (
        "Prompt tokens reused",
        {"within_rate": "Within the session", "across_rate": "Across sessions"},
    ),
}
_TOKEN_RATES = "Prompt tokens reused", {key.replace("_", "_token_"): name for key, name in _KINDS.items()}
_GROUPED = ("totals", "working_set", "traced", "sessions")


def reuse(
    source: Trace | Reuse | Mapping[str, Trace | Reuse],
    by: By = None,
    *,
    table: str | None = None,
    ax: Axes | None = None,
    label: str | None = None,
    title: str | None = None,
    policies: Policies | None = None,
    share_of: str | None = None,
) -> Axes:
    """One figure on reuse. Pass an `analysis.Reuse` to choose settings, or a dict to draw several.

    table: "curve" (the default), "policies", "ttl", "popularity", "working_set" (by a period), "totals"
        (the default with `by`: "request", a key such as "model", a period, or both), "traced" or "sessions".
    label, title: as for `draw`.
    policies: as for `Reuse.policies`.
    share_of: "blocks", or "tokens", which is the default for a dict, as block sizes may differ.
    """
    from analysis.cache.study import Reuse

    table = table or ("totals" if by else "curve" if policies is None else "policies")
    share_of = share_of or ("tokens" if isinstance(source, Mapping) else "blocks")
    _check(table, by, policies, share_of)
    sources = several.named(source) if isinstance(source, Mapping) else {"": source}
    # Among several, a trace with no block ids is named in the legend, as in the other figures.
    bare = [name for name, one in sources.items() if isinstance(one, Trace) and one.block_size is None]
    bare = bare if len(bare) < len(sources) else []
    studies = {
        name: one if isinstance(one, Reuse) else Reuse(one)
        for name, one in sources.items()
        if name not in bare
    }
    said = [mark for study in studies.values() for mark in marks(study.trace)]
    with style.drawing(ax, label, title, list(dict.fromkeys(said))) as ax:
        if table in _GROUPED and by != "request":
            _grouped(studies, table, by, share_of, ax)
        else:
            _in_turn(studies, list(sources), table, policies, share_of, ax)
        for name in bare:
            style.absent(ax, style.label(name))
    return ax


def _in_turn(
    studies: Mapping[str, Reuse],
    names: list[str],
    table: str,
    policies: Policies | None,
    share_of: str,
    ax: Axes,
) -> None:
    """Each study's own figure, in the colour of its place among the names."""
    in_gib = all(study.bytes_per_token for study in studies.values())
    if table in ("curve", "policies") and canvas.of(ax).units.setdefault("gib", in_gib) > in_gib:
        raise TraceError(
            "These axes are in GiB. Pass analysis.Reuse(trace, kv_model=...), or draw this first."
        )
    figure = partial(_policies, wanted=policies) if policies is not None else _FIGURES.get(table, _requests)
    prefix, first, titles = canvas.of(ax).label, canvas.of(ax).first, []
    for name, study in studies.items():
        state = canvas.begin(ax, ", ".join(filter(None, (prefix, name and style.label(name)))))
        state.first = first + names.index(name)
        figure(study, ax, share_of)
        titles.append(ax.get_title(loc="left"))
    style.set_title(ax, ", ".join(dict.fromkeys(part for text in titles for part in text.split(", "))))


def _check(table: str, by: By, policies: object, share_of: str) -> None:
    if table not in (*_GROUPED, *_FIGURES):
        raise TraceError(f"The table {table!r} has no figure. Choose {', '.join([*_GROUPED, *_FIGURES])}.")
    if by and table in _FIGURES:
        raise TraceError(f"The figure {table!r} is of one cache and cannot be grouped. Select rows instead.")
    if by == "request" and table != "totals":
        raise TraceError(f"The table {table!r} has no figure by request. Save it as .csv or .parquet.")
    if policies is not None and table != "policies":
        raise TraceError(f"policies goes with table='policies', not {table!r}.")
    if share_of not in _HITS:
        raise TraceError(f"share_of is {share_of!r}. Choose blocks or tokens.")


def _capacity_axes(study: Reuse, ax: Axes, title: str, share_of: str) -> str:
    """Labels the axes, and gives the column of sizes."""
    column, unit = "capacity_tokens", f"tokens, in blocks of {study.block_size}"
    if canvas.of(ax).units["gib"]:
        column, unit = "capacity_gib", f"GiB, at {study.bytes_per_token:,} bytes a token"
    if canvas.of(ax).label or canvas.is_narrow(ax):
        unit = unit.partition(",")[0]
    # A figure travels without its table's note.
    models = len(study._demand.models)
    title += f", {models:,} models in one cache" if models > 1 else ""
    title += ", for a sample" if study._demand.sampled else ""
    style.axes(ax, title=title, x=f"Cache capacity ({unit})", y=_HITS[share_of][1])
    return column


def _sizes(study: Reuse, points: int) -> list[int]:
    """Sizes evenly spread on a log scale, from where hits begin to just past where they stop growing."""
    low, high = study.needed([0.01, 1])["capacity_blocks"]
    return np.unique(np.geomspace(low, high * 1.5, points).round().astype(int)).tolist() if high else []


def _with_ceiling(ax: Axes, x: Any, rates: Any, name: str) -> None:
    alone = not (canvas.of(ax).label or ax.has_data())
    ax.plot(x, rates, **style.series(ax, 0, "" if canvas.of(ax).label else name))
    if alone:
        style.guide(ax, rates[-1], f"Ceiling, {rates[-1]:.1%}")
    shapes.rescale(ax, "y", "share")


def _curve(study: Reuse, ax: Axes, share_of: str) -> None:
    x, y = _capacity_axes(study, ax, "LRU hit rate at every capacity", share_of), _HITS[share_of][0]
    if not (sizes := _sizes(study, _POINTS)):
        style.empty(ax, _NO_REUSE)
        return
    alone, curve = not (canvas.of(ax).label or ax.has_data()), study.curve(sizes)
    _with_ceiling(ax, curve[x], curve[y], "LRU")
    style.log_axis(ax, "x")
    for index, row in enumerate(study.needed().iter_rows(named=True) if alone else ()):
        size = (
            f"{words.number(row[x])} GiB"
            if x == "capacity_gib"
            else f"{style.short(float(f'{row[x]:.3g}'))} tokens"
        )
        name = f"{row['target']:.0%}{'' if canvas.is_narrow(ax) else ' of the ceiling'}: {size}"
        look: dict[str, Any] = style.line(0) | style.marked(ax, index, 0.8) | {"linestyle": ""}
        ax.plot(row[x], row[y], label=name, gid=canvas.GUIDE, **look)


def _policies(study: Reuse, ax: Axes, share_of: str, wanted: Policies = ("lru", "fifo", "optimal")) -> None:
    x = _capacity_axes(study, ax, "Eviction policies", share_of)
    if not (sizes := _sizes(study, 12)):
        style.empty(ax, _NO_REUSE)
        return
    parts = study.policies(sizes, wanted).partition_by("policy")
    canvas.of(ax).one_colour = bool(canvas.of(ax).label)
    for index, part in enumerate(parts):
        name = style.label(_POLICIES.get(part["policy"][0], part["policy"][0]))
        look = style.marked(ax, index, 0.5) | style.series(ax, index, name)
        ax.plot(part[x], part[_HITS[share_of][0]], **look)
    style.log_axis(ax, "x")
    shapes.rescale(ax, "y", "share")


def _ttl(study: Reuse, ax: Axes, share_of: str) -> None:
    column, y = _HITS[share_of]
    style.axes(ax, title="Hit rate by time to live", x="Time a block is kept after use", y=y)
    gaps = study.time_to_reuse()
    if gaps.is_empty() or (longest := gaps["max_s"][0]) is None:
        style.empty(ax, gaps.note if gaps.is_empty() else _NO_REUSE)
        return
    high = max(longest * 1.5, 1)
    table = study.ttl(np.geomspace(min(0.1, high / 1000), high, _POINTS))
    _with_ceiling(ax, table["ttl_s"], table[column], "Unbounded cache")
    ax.set_xscale("log")
    style.duration_axis(ax)


def _grouped(studies: Mapping[str, Reuse], name: str, by: By, share_of: str, ax: Axes) -> None:
    by = by or ("period" if name in ("totals", "working_set") else None)
    traces = {key: replace(study.trace) for key, study in studies.items()}  # studies may share a trace
    of_trace = dict(zip(traces.values(), studies.values(), strict=True))

    def make(trace: Trace, keys: By) -> Table:
        return getattr(of_trace[trace], name)(keys)

    table = shapes.on_same_periods(ax, by, lambda keys: several.each(traces.get("", traces), keys, make))
    style.set_title(ax, table.title)
    if table.is_empty():
        style.empty(ax, table.note)
    elif name == "working_set":
        _working_set(table, ax, {study.block_size for study in studies.values()})
    else:
        unit, kinds = _TOKEN_RATES if (name, share_of) == ("totals", "tokens") else _RATES[table.name]
        # A rate that is unknown throughout is not drawn, as it would read as 0.
        kinds = {key: kind for n, (key, kind) in enumerate(kinds.items()) if not n or table[key].count()}
        (partial(shapes.over_time, scale="share") if table._period else _groups)(table, ax, kinds, unit)
    shapes.name_the_absent(table, ax)


def _working_set(table: Table, ax: Axes, block_sizes: set[int]) -> None:
    style.set_title(ax, f"Working set, per {table._period}")
    names = {"working_set_blocks": "Working set", "new_blocks": "New", "distinct_so_far": "Distinct so far"}
    unit = f"Blocks of {min(block_sizes)} tokens"
    if canvas.of(ax).label or table._series:  # blocks of different sizes would not compare
        names, unit = {"working_set_tokens": ""}, "Tokens"
    shapes.over_time(table, ax, names, unit, "count")


def _groups(table: Table, ax: Axes, columns: shapes.Columns, label: str) -> None:
    shown = shapes.first_rows(table, ax)
    places, height = shapes.categories(table, shown, ax), 0.8 / len(columns)
    for place, (column, name) in enumerate(columns.items()):
        index, entry = shapes.kind(ax, name)
        middles, rates = places - 0.4 + (place + 0.5) * height, shown[column].fill_null(0)
        ax.barh(middles, rates, 0.95 * height, color=style.line(index)["color"], label=entry)
    ax.set_xlabel(label)
    style.reach(ax, "x", 0, 1)
    style.percent_axis(ax, "x")


def _requests(study: Reuse, ax: Axes, share_of: str) -> None:
    style.axes(ax, title="Reuse per request", x=f"Share of its {share_of} reused", y="Requests at or below")
    table, kinds = study.totals("request"), _TOKEN_RATES[1] if share_of == "tokens" else _KINDS
    canvas.of(ax).one_colour = bool(canvas.of(ax).label)
    for index, (column, name) in enumerate(kinds.items()):
        if table[column].count():
            shapes.cdf_line(ax, index, name, cdf(table.lazy().drop_nulls(column), column).collect(), column)
    style.reach(ax, "x", 1e-9, 1)
    style.percent_axis(ax, "x")
    shapes.rescale(ax, "y", "share")


def _popularity(study: Reuse, ax: Axes, share_of: str) -> None:
    style.axes(ax, title="Bucket popularity", x="Requests that hold the id, from", y="Share")
    table = study.popularity()
    canvas.of(ax).one_colour = bool(canvas.of(ax).label)
    for index, (column, name) in enumerate((("share_of_ids", "Distinct ids"), ("share_of_uses", "Uses"))):
        look = style.marked(ax, index, 0.6) | style.series(ax, index, name)
        ax.plot(table["requests_from"], table[column], **look)
    shapes.rescale(ax, "x", "log")
    shapes.rescale(ax, "y", "share")


_FIGURES = {"curve": _curve, "policies": _policies, "ttl": _ttl, "popularity": _popularity}
