"""sweep.json as typed records, and the figures that make a curve of some runs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from replay.results.errors import TIMES
from replay.results.rates import offered
from replay.store.folder import Run, dotted, scan, summary_of
from replay.store.summary import TraceFacts
from tracesim.slo import Check, Slo

FORMAT_VERSION = 1
THROUGHPUT = "throughput.requests_per_s"
METRICS = (  # paths in summary.json
    THROUGHPUT,
    *("throughput.input_tokens_per_s", "throughput.output_tokens_per_s"),
    *(f"{name}.{point}" for name in TIMES for point in ("mean", "p50", "p90", "p99", "max")),
    *("goodput.requests_per_s", "goodput.share", "cache.predicted_hit_rate", "cache.real_hit_rate"),
)
_JUDGED = ("status", "cause", "real_output", "requested_output", *TIMES)
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # Student's, at 97.5%
_Z = 1.959964


class Estimate(Struct):
    """The mean of the runs' values, and its 95% interval. One run gives no interval."""

    mean: float
    low: float | None
    high: float | None
    values: list[float]


class Point(Struct, kw_only=True):
    load: float
    offered_requests_per_s: float | None
    runs: list[str]  # folders, from the sweep's own
    ok: int  # requests, in all of those
    failed: int
    skipped: int
    meets: bool | None  # in every run
    runs_met: int | None
    checks: list[list[Check]]  # for each run
    metrics: dict[str, Estimate]


class LoadCurve(Struct, kw_only=True):
    simulated: bool
    model: str
    hardware: str | None
    knee: float | None
    highest_met: float | None
    first_missed: float | None  # the next load above that one
    points: list[Point]

    @property
    def kind(self) -> str:
        return "simulated" if self.simulated else "real"

    def at(self, load: float) -> Point:
        return next(point for point in self.points if point.load == load)


class Results(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    finished: bool = False
    stopped: str | None = None
    trace: TraceFacts
    swept: str
    loads: list[float]
    repeats: int
    slo: str | None
    curves: list[LoadCurve] = []
    notes: list[str] = []
    settings: dict[str, Any]  # what a resumed sweep must keep


def curve_of(runs: Mapping[float, Sequence[Run]], slo: Slo | None, home: Path) -> LoadCurve:
    """`runs` are those of each load, all real or all simulated."""
    points = [_point(load, runs[load], slo, home) for load in sorted(runs)]
    first = summary_of(runs[points[0].load][0])
    highest_met, first_missed = limit_of(points)
    return LoadCurve(
        simulated=first.simulated,
        model=first.server.model,
        hardware=first.server.hardware,
        knee=best.load if (best := most_powerful(points)) and best not in (points[0], points[-1]) else None,
        highest_met=highest_met,
        first_missed=first_missed,
        points=points,
    )


def estimate(values: Sequence[float]) -> Estimate:
    mean, freedom = statistics.fmean(values), len(values) - 1
    if not freedom:
        return Estimate(mean, None, None, list(values))
    half = _student(freedom) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, max(mean - half, 0), mean + half, list(values))


def most_powerful(points: Sequence[Point]) -> Point | None:
    """Where throughput over mean latency peaks: past it, latency grows by more than throughput does."""
    served = [point for point in points if {THROUGHPUT, "latency_ms.mean"} <= point.metrics.keys()]
    return max(
        served, key=lambda p: p.metrics[THROUGHPUT].mean / p.metrics["latency_ms.mean"].mean, default=None
    )


def limit_of(points: Sequence[Point]) -> tuple[float | None, float | None]:
    """The end of the first stretch of loads that meet the targets, and the load after it."""
    highest = None
    for point in points:
        if point.meets:
            highest = point.load
        elif highest is not None:
            return highest, point.load
    return highest, None


def _point(load: float, runs: Sequence[Run], slo: Slo | None, home: Path) -> Point:
    summaries, flat = [summary_of(run) for run in runs], [dotted(run.summary) for run in runs]
    verdicts = [slo.judge(scan(run).select(_JUDGED).collect()) for run in runs] if slo else []
    values = {name: [one[name] for one in flat if one.get(name) is not None] for name in METRICS}
    return Point(
        load=load,
        offered_requests_per_s=offered(summaries[0].plan).requests_per_s,
        runs=[run.path.relative_to(home).as_posix() for run in runs],
        ok=sum(summary.requests.ok for summary in summaries),
        failed=sum(summary.requests.failed for summary in summaries),
        skipped=sum(summary.requests.skipped for summary in summaries),
        meets=all(verdict.meets for verdict in verdicts) if slo else None,
        runs_met=sum(verdict.meets for verdict in verdicts) if slo else None,
        checks=[verdict.checks for verdict in verdicts],
        metrics={name: estimate(known) for name, known in values.items() if known},
    )


def _student(freedom: int) -> float:
    if freedom <= len(_T):
        return _T[freedom - 1]
    # Fisher's expansion, which is within 0.02% from here on.
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3
