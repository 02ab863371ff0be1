"""The figures of several runs as one table for people: plain names, units and signed changes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import polars as pl

from replay.report.verdict import pace
from replay.results.errors import TIMES
from replay.store.summary import Summary
from traceio.common.words import capital, number

Values = list[float | None]

_RATES = {"requests": "requests/s", "input_tokens": "tokens in/s", "output_tokens": "tokens out/s"}
_LOADS = {"offered": "Offered", "throughput": "Served", "steady": "Steady"}


class _Line(NamedTuple):
    name: str
    unit: str  # "%" for a share, "count", or what follows the number
    values: Values


def side_by_side(metrics: pl.DataFrame, summaries: Mapping[str, Summary]) -> pl.DataFrame:
    """`metrics` is `Comparison.metrics`. Each run after the first is followed by its change from it."""
    runs = list(summaries.values())
    known = {metric: row[: len(runs)] for metric, *row in metrics.iter_rows()}
    lines = [line for line in _lines(known, runs) if any(value is not None for value in line.values)]
    lead = {"Kept up": list(map(pace, runs))}
    lead = {name: values for name, values in lead.items() if any(values)}
    columns: dict[str, list[str | None]] = {"": [*lead, *(line.name for line in lines)]}
    for at, name in enumerate(summaries):
        columns[name] = [*(one[at] for one in lead.values()), *(_shown(line, at) for line in lines)]
        if at:
            heading = "change" if len(runs) == 2 and "change" not in summaries else f"{name}: change"
            columns[heading] = [*(None for _ in lead), *(_change(line, at) for line in lines)]
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))


def _lines(known: Mapping[str, Values], runs: list[Summary]) -> Iterator[_Line]:
    def of(metric: str) -> Values:
        return known.get(metric, [None] * len(runs))

    def by_kind(real: str, simulated: str) -> Values:
        return [of(simulated if run.simulated else real)[at] for at, run in enumerate(runs)]

    for column, name in TIMES.items():
        for point in ("mean", "p50", "p90", "p99"):
            yield _Line(f"{capital(name)} {point}", "ms", of(f"{column}.{point}"))
    yield _Line("Goodput, requests/s", "", of("goodput.requests_per_s"))
    yield _Line("Goodput, of requests sent", "%", of("goodput.share"))
    hits, predicted = (
        by_kind("cache.real_hit_rate", "cache.predicted_hit_rate"),
        of("cache.predicted_hit_rate"),
    )
    yield _Line("Cache hit rate", "%", hits)
    if predicted != hits:
        yield _Line("Predicted hit rate", "%", predicted)
    yield _Line("Preemptions", "count", by_kind("metrics.preemptions", "simulation.preemptions"))
    for status, name in (("ok", "succeeded"), ("failed", "failed"), ("skipped", "skipped")):
        yield _Line(f"Requests {name}", "count", of(f"requests.{status}"))
    yield _Line("Duration", "s", of("duration_s"))
    for load, name in _LOADS.items():
        for rate, unit in _RATES.items():
            yield _Line(f"{name} {unit}", "", of(f"{load}.{rate}_per_s"))
    yield _Line("Token gap p50", "ms", of("gap_ms.p50"))
    yield _Line("Token gap p99", "ms", of("gap_ms.p99"))
    yield _Line("Client lag p99", "ms", of("lag_ms.p99"))


def _shown(line: _Line, at: int) -> str | None:
    if (value := line.values[at]) is None:
        return None
    if line.unit == "%":
        return f"{value:.2%}"
    return f"{value:,.0f}" if line.unit == "count" else f"{number(value)} {line.unit}".rstrip()


def _change(line: _Line, at: int) -> str | None:
    """Shares change by points and counts by their difference, so that a change from 0 shows too."""
    old, new = line.values[0], line.values[at]
    if old is None or new is None:
        return None
    if old == new:
        return "0"
    if line.unit == "%":
        return f"{100 * (new - old):+.2f} points"
    if line.unit == "count":
        return f"{new - old:+,.0f}"
    return f"{new / old - 1:+,.1%}" if old else None
