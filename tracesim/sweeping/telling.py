"""A sweep's results in sentences and tables, for the terminal and the page."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from traceio.common.words import plural
from tracesim.slo import parse_slo
from tracesim.sweeping.curves import THROUGHPUT, LoadCurve, Point, Results, most_powerful
from tracesim.sweeping.loads import name_of

_SHOWN = {
    "served/s": THROUGHPUT,
    "output tokens/s": "throughput.output_tokens_per_s",
    "TTFT p50": "ttft_ms.p50",
    "TTFT p99": "ttft_ms.p99",
    "TPOT p50": "tpot_ms.p50",
    "TPOT p99": "tpot_ms.p99",
    "latency p99": "latency_ms.p99",
}


def title_of(curve: LoadCurve) -> str:
    return f"{curve.kind.capitalize()}: {' on '.join(filter(None, (curve.model, curve.hardware)))}"


def sentences(results: Results) -> Iterator[str]:
    for curve in results.curves:
        limit = [_limit(results, curve)] if results.slo else []
        yield " ".join([f"{title_of(curve)}.", *limit, _knee(results.swept, curve)])


def table_of(results: Results, curve: LoadCurve) -> tuple[pl.DataFrame, str]:
    """The table and its title."""
    rows = [
        {
            results.swept.replace("_", " "): point.load,
            "offered/s": point.offered_requests_per_s,
            **{
                title: point.metrics[name].mean if name in point.metrics else None
                for title, name in _SHOWN.items()
            },
            "failed": point.failed or None,
            "meets": _meets(point),
        }
        for point in curve.points
    ]
    frame = pl.DataFrame(rows, infer_schema_length=None)
    means = ", means over the repeats" if any(point.runs[1:] for point in curve.points) else ""
    return frame[[column.name for column in frame if column.count()]], f"{title_of(curve)} (ms{means})"


def points_of(results: Results) -> pl.DataFrame:
    """A row for each metric of each point."""
    schema = {
        "simulated": pl.Boolean,
        **dict.fromkeys(("load", "offered_requests_per_s"), pl.Float64),
        "meets": pl.Boolean,
        "metric": pl.String,
        **dict.fromkeys(("mean", "low", "high"), pl.Float64),
    }
    rows = [
        (curve.simulated, p.load, p.offered_requests_per_s, p.meets, name, one.mean, one.low, one.high)
        for curve in results.curves
        for p in curve.points
        for name, one in p.metrics.items()
    ]
    return pl.DataFrame(rows, schema, orient="row")


def _meets(point: Point) -> str | None:
    if point.meets is None:
        return None
    if point.runs_met and not point.meets:
        return f"{point.runs_met} of {len(point.runs)}"
    return "yes" if point.meets else "no"


def _named(swept: str, point: Point) -> str:
    rate = point.offered_requests_per_s
    return name_of(swept, point.load) + (f" ({float(f'{rate:.3g}'):,.12g} requests/s)" if rate else "")


def _limit(results: Results, curve: LoadCurve) -> str:
    swept, targets = results.swept, parse_slo(results.slo or "").describe()
    if curve.highest_met is None:
        return f"No load keeps {targets}: {_miss(swept, curve.points[0])}."
    highest = _named(swept, curve.at(curve.highest_met))
    if curve.first_missed is None:
        return f"Even the highest load, {highest}, keeps {targets}, so the limit lies above it."
    missed = _miss(swept, curve.at(curve.first_missed))
    return f"The highest load that keeps {targets} is {highest}; {missed}."


def _miss(swept: str, point: Point) -> str:
    """With the figures of the first run that missed."""
    missed = [[check for check in checks if not check.met] for checks in point.checks]
    figures = ", ".join(f"{check.target} {check.shown()}" for check in next(filter(None, missed)))
    runs = f" in {sum(map(bool, missed))} of {plural(len(missed), 'run')}" if missed[1:] else ""
    return f"{_named(swept, point)} misses{runs}, with {figures}"


def _knee(swept: str, curve: LoadCurve) -> str:
    if curve.knee is not None:
        return f"The knee is at {_named(swept, curve.at(curve.knee))}."
    best = most_powerful(curve.points)
    if best is None or len(curve.points) < 3:
        return "It takes three loads with successful requests to find a knee."
    side = "below the lowest" if best is curve.points[0] else "above the highest"
    return f"The knee is at or {side} load."
