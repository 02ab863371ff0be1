"""The busiest and the emptiest stretches of a trace."""

from __future__ import annotations

import shlex
from numbers import Real

import numpy as np
import polars as pl

from analysis.core import labels
from analysis.core.measures import ARRIVAL, NS, over, seconds
from analysis.core.rows import PERIODS, Rows, whole_number
from analysis.core.table import Table
from analysis.core.timeline import Ints
from traceio.common.errors import TraceError
from traceio.common.words import instant
from traceio.trace import Condition

WINDOW_S = 300
TOP = 5


def idle(rows: Rows, top: int = TOP) -> Table:
    whole_number(top, "top", 1)
    kept, parts = rows.keep(rows.timed), []
    for key, (times,) in kept.each(rows.series, ARRIVAL):
        parts.append((key, pl.DataFrame({"start": times[:-1], "end": times[1:]})))
    length = pl.col("end") - pl.col("start")
    gaps = kept.stack(parts, rows.series, {"start": pl.Int64, "end": pl.Int64}).lazy().filter(length > 0)
    if rows.period:
        gaps = gaps.with_columns(period=rows.period_of(pl.col("start")))
    result = (
        gaps.filter(over(length >= length.top_k(top).min(), rows.keys))
        .sort(length, "start", descending=[True, False])
        .filter(over(pl.int_range(pl.len()), rows.keys) < top)
        .select(*rows.keys, rows.instant(pl.col("start", "end")), idle_s=seconds(length))
    )
    return kept.table(result, "arrivals.idle", "Longest stretches without an arrival")


def busiest(rows: Rows, window_s: float = WINDOW_S, top: int = TOP) -> Table:
    whole_number(top, "top", 1)
    if not isinstance(window_s, Real) or not 1e-6 <= float(window_s) <= 1e9:
        raise TraceError(f"The window must be between 0.000001 and 1e9 seconds, not {window_s!r}.")
    kept, width, parts = rows.keep(rows.timed), round(window_s * NS), []
    schema = {"start": pl.Int64, "requests": pl.Int64, "requests_per_s": pl.Float64, "options": pl.String}
    selected_by = rows.trace.selected_by
    narrowed = bool(rows.keys or selected_by)
    by_model = Condition.MODEL in selected_by or "model" in rows.series or "group" in rows.series
    by_status = Condition.STATUS in selected_by or "status" in rows.series
    columns = ["model"] if by_model and "model" not in rows.keys else []
    # No window is whole in a shorter trace or period, and its rate would come out too low.
    observed = over(ARRIVAL.max() - ARRIVAL.min(), rows.series).alias("observed")
    fits_period = not rows.period or width <= PERIODS[rows.period] * NS
    for key, part in kept.parts(rows.keys, *columns, "ok", ARRIVAL, observed):
        times, lines = part["arrival"].to_numpy(), []
        whole = fits_period and width <= part["observed"][0]
        for first, size in _fullest(times, width, top):
            since = int(times[first])
            # Past the group's last arrival there may be rows that the period or the selection left out.
            until = min(since + width, int(times[-1]) + 1) if narrowed else since + width
            options = _options(rows, part.slice(first, size), since, until, by_model, by_status)
            lines.append((since, size, size / window_s if whole else None, options))
        parts.append((key, pl.DataFrame(lines, schema=schema, orient="row")))
    result = kept.stack(parts, rows.keys, schema).with_columns(rows.instant(pl.col("start")))
    note = "Windows do not overlap. Give the options to `datasys-trace replay`, which skips unusable rows."
    if result["requests_per_s"].null_count():
        note += " Where the trace, group or period is shorter than the window, there is no rate."
    if Condition.SAMPLE in selected_by:
        note += " They select the whole window, not the sample."
    if result["options"].null_count():
        note += " A model that is unnamed or masked cannot be put in an option."
    return kept.table(result, "arrivals.busiest", f"Busiest windows of {window_s:g} s", note)


def _fullest(times: Ints, width: int, top: int) -> list[tuple[int, int]]:
    """(first row, rows) of the fullest window that starts at an arrival, then of the next clear of it."""
    sizes = np.searchsorted(times, times + width) - np.arange(len(times))
    found: list[tuple[int, int]] = []
    while len(found) < top and sizes[first := int(sizes.argmax())]:
        found.append((first, int(sizes[first])))
        sizes[np.searchsorted(times, times[first] - width, "right") : first + sizes[first]] = 0
    return found


def _options(
    rows: Rows, window: pl.DataFrame, since: int, until: int, by_model: bool, by_status: bool
) -> str | None:
    if any(map(labels.is_label, rows.series)):  # no option selects a session or a user
        return None
    relative = rows.trace.relative_clock
    words = ["--since", instant(since, relative), "--until", instant(until, relative)]
    if by_model:
        models = window["model"].unique().to_list()
        if any(model != rows.trace._shown_model(model) for model in models):
            if rows.trace.requests.select(pl.col("model").is_not_null().any()).collect().item():
                return None
            models = []  # the trace names no model, so the times alone select these rows
        for model in sorted(models):
            words += ["--only-model", model]
    if by_status:
        words += ["--only-status", "ok" if window["ok"][0] else "failed"]
    return shlex.join(words)
