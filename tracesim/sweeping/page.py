"""A sweep's page: each measure against the load, with real and simulated curves in one figure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from analysis.pages.page import Element, Figure, Section, Titled, write_page
from analysis.plots import style
from replay.results.errors import TIMES
from replay.store.summary import Summary, caveats
from traceio.common.words import capital, plural
from tracesim.slo import Slo, Statistic
from tracesim.sweeping.curves import THROUGHPUT, LoadCurve, Point, Results
from tracesim.sweeping.telling import points_of, sentences, table_of

_AXES = {"speed": "Speed", "concurrency": "Concurrency", "session_rate": "Sessions started a second"}
_BARS = "A bar is the 95% interval of the mean over the repeats."
_BESIDE_TITLE = 45  # characters
_GREY = "#666666"


def write_report(path: Path, results: Results, summaries: Sequence[Summary], slo: Slo | None) -> None:
    caveat, plan = caveats(*summaries), summaries[0].plan
    parts: dict[str, Sequence[Element]] = {
        "Findings": [list(sentences(results))],
        "Notes": [results.notes] if results.notes else [],
        "Curves": [*([_BARS] if results.repeats > 1 else []), *figures(results, slo, caveat)],
        "Points": [
            *(Titled(*table_of(results, curve)) for curve in results.curves),
            Titled(_runs(results), "Each run", "Its folder has a page of its own."),
            *_intervals(results),
        ],
    }
    sections = [Section(title, blocks) for title, blocks in parts.items() if blocks]
    subtitle = f"Each run sends {plural(plan.requests, 'request')}: {plan.rule}."
    write_page(path, f"Load sweep of {results.trace.name}{caveat}", sections, subtitle=subtitle)


def figures(results: Results, slo: Slo | None, caveat: str) -> Iterator[Figure]:
    if len(caveat) > _BESIDE_TITLE:
        caveat = f"\n{caveat.strip()}"
    targets = [target for target in (slo.targets if slo else ()) if isinstance(target, Statistic)]
    for column, title in TIMES.items():
        limits = {t.name.partition("_")[2]: t.limit_ms for t in targets if f"{t.metric}_ms" == column}
        metrics = {f"{column}.{kind}": kind for kind in ("p50", "p99", *limits)}
        ax = _curves(results, metrics, capital(title) + caveat)
        if not ax.has_data():
            continue
        for index, (kind, ms) in enumerate(limits.items()):
            dashes = ("-", ":", "-.")[index % 3]
            ax.axhline(ms, color=_GREY, linewidth=0.8, linestyle=dashes, label=f"{kind} limit")
        yield Figure(_finish(ax, "Milliseconds"), column)
    ax = _curves(results, {THROUGHPUT: ""}, f"Throughput{caveat}")
    yield Figure(_finish(ax, "Requests served a second"), "throughput")


def _curves(results: Results, metrics: Mapping[str, str], title: str) -> Axes:
    """A colour for each metric. Real runs have solid lines, and simulated ones dashes and open markers."""
    points = [point for curve in results.curves for point in curve.points]
    by_rate = results.swept == "speed" and all(point.offered_requests_per_s for point in points)
    ax = style.axes(
        style.blank(), title=title, x="Offered requests a second" if by_rate else _AXES[results.swept]
    )
    for curve in results.curves:
        for index, (metric, name) in enumerate(metrics.items()):
            if known := [point for point in curve.points if metric in point.metrics]:
                x = [point.offered_requests_per_s if by_rate else point.load for point in known]
                label = f"{curve.kind} {name}".strip()
                _line(ax, curve, known, np.array(x), metric, style.line(index)["color"], label)
    for mark in [line for line in ax.lines if line.get_linestyle() == "None"]:  # last in the legend
        mark.remove()
        ax.add_line(mark)
    return ax


def _line(
    ax: Axes, curve: LoadCurve, points: list[Point], x: np.ndarray, metric: str, colour: str, label: str
) -> None:
    found = [point.metrics[metric] for point in points]
    mean, low, high = np.array([(one.mean, one.low, one.high) for one in found], float).T
    shape, fill = ("--s", "white") if curve.simulated else ("-o", colour)
    ax.plot(x, mean, shape, color=colour, markerfacecolor=fill, markersize=4, linewidth=1.5, label=label)
    if np.isfinite(high).any():
        # An interval from two repeats can reach 0, and must not set the scale.
        bars = ax.plot([x, x], [low, high], color=colour, linewidth=1, marker="_", scaley=False)
        for bar in bars:
            bar.set_gid("interval")
    marks = {
        "knee": ("o", 12, [point.load == curve.knee for point in points]),
        "misses the targets": ("x", 8, [point.meets is False for point in points]),
    }
    for name, (shape, size, where) in marks.items():
        if any(where):
            label = "" if name in ax.get_legend_handles_labels()[1] else name
            ax.plot(x[where], mean[where], shape, color="black", mfc="none", ms=size, mew=0.8, label=label)


def _finish(ax: Axes, unit: str) -> Axes:
    means = np.concatenate([[], *(line.get_ydata() for line in ax.lines if line.get_gid() != "interval")])
    least, most = means.min(initial=np.inf), means.max(initial=1e-9)
    if least > 0 and most > 20 * least:
        style.log_axis(ax, "y")
        ax.set_ylim(least / 2, most * 2)
    else:
        ax.set_ylim(0, 1.08 * np.clip(ax.dataLim.y1, most, 2 * most))
    left, right = ax.dataLim.intervalx
    if right > 20 * left > 0:
        style.log_axis(ax, "x")
    else:
        ax.set_xlim(left=0)
    ax.set_ylabel(unit)
    style.legend(ax)
    return ax


def _runs(results: Results) -> pl.DataFrame:
    rows = []
    for point in (point for curve in results.curves for point in curve.points):
        for number, name in enumerate(point.runs):
            checks = point.checks[number] if point.checks else []
            shown = {check.target: check.shown() + ("" if check.met else ", missed") for check in checks}
            rows.append({"folder": name, **shown})
    return pl.DataFrame(rows)


def _intervals(results: Results) -> list[Titled]:
    known = (
        points_of(results)
        .drop_nulls("low")
        .filter(pl.col("mean").max().over("metric") > 0)
        .sort("metric", "load")
    )
    table = known.select("metric", pl.col("load").alias(results.swept), "mean", "low", "high")
    return [Titled(table, "95% intervals of the real runs")] if len(table) else []
