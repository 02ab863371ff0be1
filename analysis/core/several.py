"""Several traces side by side: an analysis of each, as one table with a `trace` column."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from analysis.core.rows import PERIODS, By, keys_of
from analysis.core.stream import Stream
from analysis.core.table import Table
from traceio.common.errors import TraceError
from traceio.trace import Trace

Traces = Trace | Mapping[str, Trace]


def named(traces: Mapping[Any, Any]) -> dict[str, Any]:
    names = {str(name): trace for name, trace in traces.items()}
    if not names or len(names) < len(traces):
        raise TraceError('Give each trace a name of its own, as in {"before": a, "after": b}.')
    return names


def each(traces: Traces, by: By, make: Callable[[Trace, By], Table]) -> Table:
    """`make` of one trace, or of every named one. They all get one length of period."""
    if not isinstance(traces, Mapping):
        return make(traces, by)
    traces, tables = named(traces), {}
    for name, trace in traces.items():
        try:
            tables[name] = make(trace, by)
        except TraceError as error:
            raise TraceError(f"{name}: {error}") from error
    period = max(
        (table._period for table in tables.values() if table._period), key=PERIODS.__getitem__, default=""
    )
    for name, table in tables.items():
        if table._period != period:
            tables[name] = make(traces[name], [*(key for key in keys_of(by) if key != "period"), period])
    return stacked(tables, traces)


def stacked(tables: Mapping[str, Table], traces: Mapping[str, Trace]) -> Table:
    first = next((table for table in tables.values() if table.used), next(iter(tables.values())))
    frames = {name: pl.DataFrame(table.get_columns()) for name, table in tables.items()}
    notes = _notes(tables)
    if any(dtype.is_temporal() for dtype in first.dtypes) and not _on_one_clock(traces):
        frames = {name: _from_start(frame, traces[name]) for name, frame in frames.items()}
        notes.append("The traces cover different times, so each counts from its own start.")
    if "trace" in first.columns:
        raise TraceError(
            "A kept column is called trace, as is the column for the names. Rename it in the file."
        )
    parts = (
        frame.insert_column(0, pl.Series("trace", [name] * frame.height, pl.String))
        for name, frame in frames.items()
    )
    titles = {table.title for table in tables.values()}
    if len(titles) > 1:  # by the size of a block or a token
        notes += [f"{name}: {table.title}." for name, table in tables.items()]
    result = Table.of(
        pl.concat(parts, how="diagonal_relaxed"),
        first.name,
        first.title if len(titles) == 1 else re.split(",| in blocks", first.title)[0],
        used=sum(table.used or 0 for table in tables.values()),
        left_out=sum((Counter(table.left_out) for table in tables.values()), Counter()),
        note=" ".join(notes),
    )
    result._series, result._period = ("trace", *first._series), first._period
    result._marks = tuple(dict.fromkeys(mark for table in tables.values() for mark in table._marks))
    result._remarks = notes
    result._traces = tuple(tables)
    return result


def _notes(tables: Mapping[str, Table]) -> list[str]:
    """What holds for all is said once, and the rest with the names of those for which it holds."""
    names = defaultdict(list)
    for name, table in tables.items():
        for sentence in table._remarks:
            names[sentence].append(name)
    return [
        text if len(some) == len(tables) else f"{', '.join(some)}: {text}" for text, some in names.items()
    ]


def _on_one_clock(traces: Mapping[str, Trace]) -> bool:
    """Whether all count from a start, or all have dates and a moment in common."""
    timed = [trace for trace in traces.values() if trace.num_requests]
    if any(trace.relative_clock for trace in traces.values()):
        return all(trace.relative_clock for trace in traces.values())
    spans = [Stream(trace).span() for trace in timed]
    return not spans or max(first for first, _ in spans) <= min(last for _, last in spans)


def _from_start(frame: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """Instants as the time since the trace's first period, or else its first arrival."""
    start = frame["period"].to_physical().min() if "period" in frame.columns else Stream(trace).span()[0]
    return frame.with_columns((pl.selectors.temporal().cast(pl.Int64) - start).cast(pl.Duration("ns")))
