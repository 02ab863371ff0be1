"""When requests arrive. Bins in which nothing arrived count as zeros, without ever being built."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from analysis.core import timeline
from analysis.core.measures import (
    ARRIVAL,
    NS,
    aggregate,
    count,
    over,
    partition,
    percentiles,
    ratio,
    seconds,
    wide_total,
)
from analysis.core.rows import (
    COUNTED,
    ENDED,
    PERIODS,
    By,
    Groups,
    Kept,
    Rows,
    Tables,
    choose,
    if_trace,
    refuse_stray,
)
from analysis.core.several import Traces, each
from analysis.core.stream import Keys, Stream, TooManyLines
from analysis.core.table import Table
from analysis.core.timeline import END, Ints, active_spans, beside, limit_lines, spans
from analysis.tables import windows
from traceio.common.durations import Seconds, duration_given

_WEEKDAYS = pl.Enum(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
_WEEK_HOURS = 7 * 24
_IDLE_S = 60
# Each window is a multiple of the one before, so its counts come from that one's.
_WINDOWS_S = (0.1, 0.5, 1, 5, 10, 30, 60, 300, 600, 1800, 3600, 21600, 86400, 604800)
_FEWEST_WINDOWS = 10
_FEWEST_HOURS = 0.5

_INPUT = pl.when("ok").then("input_tokens").alias("input_tokens")
_OUTPUT = pl.when("ok").then("output_tokens").alias("output_tokens")
_TOKENS = (_INPUT.cast(pl.Float64).fill_null(0) + _OUTPUT.fill_null(0)).alias("tokens")


def arrivals(
    trace: Traces,
    by: By = None,
    *,
    table: str = "rates",
    groups: Groups | None = None,
    window_s: Seconds = windows.WINDOW_S,
    top: int = windows.TOP,
) -> Table:
    """One table on arrivals, failed requests included.

    by, groups: as for `latency`.
    table: "rates", "over_time", "gaps", "gap_cdf", "burstiness", "peaks", "published_peaks", "heatmap",
        "in_flight", "errors", "idle" or "busiest".
    window_s: the length of the windows of "busiest".
    top: how many lines "busiest" and "idle" give for each group.
    """
    length_s = duration_given(window_s, "window_s")
    refuse_stray("window_s", length_s != windows.WINDOW_S, table, "busiest")
    refuse_stray("top", top != windows.TOP, table, "busiest", "idle")
    tables: Tables = {
        **TABLES,
        "idle": partial(windows.idle, top=top),
        "busiest": partial(windows.busiest, window_s=length_s, top=top),
    }
    make = choose(tables, table)
    return each(trace, by, lambda one, keys: make(Rows.of(one, keys, groups)))


def _token_note(rows: Rows) -> str:
    lacks = pl.col("ok") & (_INPUT.is_null() | _OUTPUT.is_null())
    lacking = rows.stream.add_up([], lacks.sum()).collect().item()
    note = "Tokens are the known counts of successful requests, booked at arrival."
    return f"{note} Successful requests that lack a count: {lacking:,}." if lacking else note


def _rates(rows: Rows) -> Table:
    kept = rows.keep(rows.timed)
    units = ("second", "minute", "hour")
    fitting = [unit for unit in units if not rows.period or PERIODS[unit] <= PERIODS[rows.period]]
    span, parts = spans(kept, len(fitting)), []
    duration_s = seconds(pl.col("stop") - pl.col("start"))
    requests, tokens, counted = pl.col("requests"), pl.col("tokens"), pl.col("counted")
    # A period without requests has no tokens. A group whose requests all lack counts has an unknown number.
    has_tokens = counted.fill_null(over(counted.any(), rows.series))
    for unit, sums in zip(fitting, _binned(kept, fitting), strict=True):
        size = PERIODS[unit]
        step = size * NS
        length = pl.when(duration_s >= size).then(duration_s / size)
        # The fullest of two partial bins is no peak: it can lie far under the mean.
        has_peak = (-(-pl.col("start") // step) < pl.col("stop") // step) | (unit == "second")
        parts.append(
            beside(span, sums.lazy(), rows.keys)
            .with_columns(counted=has_tokens)
            .filter((duration_s >= size) | (unit == "second"))
            .with_columns(pl.col("requests", "tokens", "active_bins", "^peak_.*$").fill_null(0))
            .select(
                *rows.keys,
                pl.lit(unit).alias("per"),
                requests,
                duration_s.alias("duration_s"),
                (pl.col("last") // step - pl.col("start") // step + 1).alias("bins"),
                "active_bins",
                (requests / length).alias("mean_requests"),
                pl.when(has_peak).then("peak_requests"),
                pl.when(counted).then(tokens / length).alias("mean_tokens"),
                pl.when(counted & has_peak).then("peak_tokens").cast(pl.Int64, strict=False),
            )
            .collect()
        )
    note = f"Means run from first to last arrival, idle time included. {_token_note(rows)}"
    return kept.table(pl.concat(parts), "arrivals.rates", "Arrival rates", note)


def _binned(kept: Kept, units: list[str]) -> list[pl.DataFrame]:
    """For each unit, every group's sums over its bins of that length, and their peaks."""
    keys, requests, tokens, counted = kept.rows.keys, pl.col("requests"), pl.col("tokens"), pl.col("counted")
    sums = requests.sum(), tokens.sum(), counted.any()
    found: list[list[pl.DataFrame]] = [[] for _ in units]
    for bins in _seconds(kept.stream, keys):
        for unit, parts in zip(units, found, strict=True):
            if step := PERIODS[unit] * NS * (unit != "second"):
                bins = bins.group_by(*keys, pl.col("start") // step * step).agg(sums)
            peaks = requests.max().alias("peak_requests"), tokens.max().alias("peak_tokens")
            parts.append(aggregate(bins.lazy(), keys, *sums, count("active_bins"), *peaks).collect())
    merged = *sums, pl.sum("active_bins"), pl.max("peak_requests"), pl.max("peak_tokens")
    return [aggregate(pl.concat(parts).lazy(), keys, *merged).collect() for parts in found]


def _seconds(stream: Stream, keys: list[str]) -> Iterator[pl.DataFrame]:
    """The sums of each group's active seconds. Too many for one frame come in stretches of whole hours."""
    has_count = (_INPUT.is_not_null() | _OUTPUT.is_not_null()).any().alias("counted")
    by: Keys = [*keys, (ARRIVAL // NS * NS).alias("start")]
    sums, hour, stretches = (count(), _TOKENS.sum()), 3600 * NS, []
    if stream.scan and (ends := stream.span())[0] is not None:
        stretches.append((ends[0] // hour, ends[1] // hour + 1))
    if not stretches:
        yield stream.add_up(by, *sums, most=[has_count]).collect()
    while stretches:
        start, end = stretches.pop()
        some = stream.between(start * hour, min(end * hour, 2**63 - 1))
        try:
            add = some.added if end - start > 1 else some.add_up
            yield add(by, *sums, most=[has_count]).lazy().collect()
        except TooManyLines:
            stretches += [((start + end) // 2, end), (start, (start + end) // 2)]


def _every_period(kept: Kept, *sums: pl.Expr) -> pl.LazyFrame:
    keys = kept.rows.keys
    return beside(spans(kept).select(keys), kept.add_up(*sums), keys)


def _over_time(rows: Rows) -> Table:
    kept = rows.over_time().keep()
    # A period without requests has no tokens. One whose requests all lack counts has an unknown number.
    result = _every_period(kept, count(), wide_total(_INPUT), wide_total(_OUTPUT)).with_columns(
        pl.when(pl.col("requests").is_null()).then(0).otherwise(name).cast(pl.Int64).alias(name)
        for name in ("requests", "input_tokens", "output_tokens")
    )
    note = f"The first and last periods may be partial. {_token_note(rows)}"
    return kept.table(result, "arrivals.over_time", "Requests and tokens", note)


def _errors(rows: Rows) -> Table:
    kept = rows.over_time().keep({"no status": if_trace(rows.trace.records_failures)})
    result = (
        _every_period(kept, count(), (~pl.col("ok")).sum().cast(pl.Int64).alias("failed"))
        .with_columns(pl.col("requests", "failed").fill_null(0))
        .with_columns(error_rate=ratio(pl.col("failed"), pl.col("requests")))
    )
    return kept.table(result, "arrivals.errors", "Error rate")


def _with_gaps(rows: Rows) -> Kept:
    """A request's gap is the time since the one before it in its series, even in an earlier period."""
    gap = over(ARRIVAL.diff(), rows.series)
    frame = rows.stream.whole().select(*rows.keys, "arrival", gap_s=seconds(gap)).collect().lazy()
    return replace(rows, stream=Stream(frame)).keep(
        rows.timed, {"no earlier arrival": pl.col("gap_s").is_not_null()}
    )


def _gaps(rows: Rows) -> Table:
    kept, gap = _with_gaps(rows), pl.col("gap_s")
    result = kept.aggregate(
        *percentiles(gap, "_s"),
        pl.when(gap.count() > 1).then(ratio(gap.std(ddof=0), gap.mean())).alias("cv"),
        (gap == 0).mean().alias("zero_share"),
        ratio(gap.filter(gap > _IDLE_S).sum(), gap.sum()).alias("idle_share"),
    )
    note = f"Poisson arrivals have a cv of 1. idle_share is the time that lies in gaps over {_IDLE_S} s."
    return kept.table(result, "arrivals.gaps", "Gaps between arrivals", note)


def _gap_cdf(rows: Rows) -> Table:
    kept = _with_gaps(rows)
    return kept.table(kept.cdf("gap_s"), "arrivals.gap_cdf", "Gaps between arrivals")


def _burstiness(rows: Rows) -> Table:
    kept = rows.keep(rows.timed)
    ends = active_spans(kept).select(*rows.keys, "start", "stop")
    span = {line[:-2]: line[-2:] for line in ends.iter_rows()}
    schema = {
        "window_s": pl.Float64,
        "windows": pl.Int64,
        **dict.fromkeys(("mean_requests", "cv", "dispersion", "peak_over_mean"), pl.Float64),
    }
    parts = []
    for key, (times,) in kept.each(rows.keys, ARRIVAL):
        start, stop = span[key.row(0) if rows.keys else ()]
        parts.append((key, pl.DataFrame(_scales(times - start, stop - start), schema=schema, orient="row")))
    note = (
        "Requests per window, over whole windows, empty ones included. Dispersion is variance over mean, "
        f"and 1 for Poisson arrivals. A scale needs {_FEWEST_WINDOWS} windows."
    )
    return kept.table(kept.stack(parts, rows.keys, schema), "arrivals.burstiness", "Burstiness", note)


def _scales(offsets: Ints, length: int) -> list[tuple[float, ...]]:
    lines: list[tuple[float, ...]] = []
    counts = np.ones(len(offsets), dtype=np.int64)
    for window_s in _WINDOWS_S:
        step = round(window_s * NS)
        if (number := length // step) < _FEWEST_WINDOWS:
            break
        firsts = np.flatnonzero(np.diff(offsets // step, prepend=-1))
        offsets, counts = offsets[firsts], np.add.reduceat(counts, firsts)
        whole = counts[: np.searchsorted(offsets, number * step)]
        if requests := int(whole.sum()):
            mean = requests / number
            variance = (int(whole @ whole) * number - requests**2) / number**2
            lines.append((window_s, number, mean, variance**0.5 / mean, variance / mean, whole.max() / mean))
    return lines


def _peaks(rows: Rows, published: bool = False) -> Table:
    if published:
        kept = rows.keep(rows.timed, rows.succeeded, ENDED)
        value = pl.col("input_tokens").cast(pl.Float64).fill_null(-1) + pl.col("output_tokens").fill_null(-1)
        note = "By the SwissAI authors' method: rows need an end time, and an unknown count adds -1."
        if dropped := rows.trace.quality.duplicates:
            note += f" Unlike theirs, it lacks the source's {dropped:,} duplicates: add --keep-duplicates."
    else:
        kept = rows.keep(rows.timed, rows.succeeded, COUNTED)
        value = pl.sum_horizontal(pl.col("input_tokens").cast(pl.Float64), pl.col("output_tokens"))
        note = "A minute is active if it holds a token, booked at arrival."
    tokens = pl.col("tokens")
    minutes = kept.add_up(value.sum().alias("tokens"), also=[ARRIVAL // (60 * NS)]).filter(tokens >= 1)
    result = aggregate(
        minutes,
        rows.keys,
        count("active_minutes"),
        tokens.sum().cast(pl.Int64, strict=False),
        tokens.mean().alias("mean_tokens"),
        tokens.max().cast(pl.Int64, strict=False).alias("peak_tokens"),
        (tokens.max() / tokens.mean()).alias("peak_over_mean"),
    )
    name = "arrivals.published_peaks" if published else "arrivals.peaks"
    return kept.table(result, name, "Peak over mean token rate", note)


def _heatmap(rows: Rows) -> Table:
    kept = rows.keep(rows.timed, {"no calendar date": if_trace(not rows.trace.relative_clock)})

    def cell(hour: pl.Expr) -> list[pl.Expr]:
        weekday = ((hour // 24 + 3) % 7).cast(pl.UInt8)  # 1970 began on a Thursday
        return [weekday.alias("weekday"), (hour % 24).alias("hour")]

    step = 3600 * NS
    at, observed = pl.col("at"), pl.col("hours")
    first, last = pl.col("start") // step, pl.col("last") // step
    # Only a span's first week is laid out. Each of its hours stands for those whole weeks later too.
    span, cells = spans(kept), pl.min_horizontal(last - first + 1, _WEEK_HOURS)
    limit_lines(span.select(cells.sum()).item(), rows)
    before = pl.when(at == first).then(pl.col("start") % step).otherwise(0)
    after = pl.when((last - at) % _WEEK_HOURS == 0).then(step - (pl.col("stop") - last * step)).otherwise(0)
    covered = ((last - at) // _WEEK_HOURS + 1) * step - before - after
    hours = (
        span.with_columns(at=pl.int_ranges(first, first + cells))
        .explode("at", empty_as_null=False)
        .select(*rows.keys, *cell(at), hours=(covered / step).round(12))
    )
    result = (
        beside(hours, kept.add_up(count(), also=cell(ARRIVAL // step)), [*rows.keys, "weekday", "hour"])
        .with_columns(pl.col("requests").fill_null(0))
        .sort("weekday", "hour")
        .with_columns(
            pl.col("weekday").replace_strict(dict(enumerate(_WEEKDAYS.categories)), return_dtype=_WEEKDAYS),
            mean_requests=pl.when(observed >= _FEWEST_HOURS).then(pl.col("requests") / observed),
        )
    )
    note = "The mean is over the hours (UTC) observed between first and last arrival, and needs half an hour."
    return kept.table(result, "arrivals.heatmap", "Requests by hour and weekday", note)


def _in_flight(rows: Rows) -> Table:
    rows = rows.over_time()
    kept = rows.keep(ENDED)
    grid = spans(kept).with_columns(end=rows.period_end())
    grids = partition(grid, rows.series)
    schema = {"period": grid.schema["period"], "mean": pl.Float64, "peak": pl.Int64}
    parts = []
    for key, (starts, ends) in kept.each(rows.series, ARRIVAL, END):
        own, ends = grids[key.row(0) if rows.series else ()], np.sort(ends)
        edges = np.append(own["start"].to_numpy(), min(own["end"][-1], ends[-1]))
        peaks = timeline.in_flight(starts, ends, edges[:-1])
        periods = np.searchsorted(edges[:-1], starts, "right") - 1
        np.maximum.at(peaks, periods, timeline.in_flight(starts, ends, starts))
        busy = np.diff(timeline.busy_microseconds(starts, ends, edges))
        means = busy / np.maximum(np.diff(edges // 1000), 1)
        parts.append((key, pl.DataFrame({"period": own["period"], "mean": means, "peak": peaks})))
    note = f"The mean is over time. Failed requests count until they end.{timeline.partial_load(rows)}"
    result = kept.stack(parts, rows.series, schema)
    return kept.table(result, "arrivals.in_flight", "Requests in flight", note)


TABLES: Tables = {
    "rates": _rates,
    "over_time": _over_time,
    "gaps": _gaps,
    "gap_cdf": _gap_cdf,
    "burstiness": _burstiness,
    "peaks": _peaks,
    "published_peaks": partial(_peaks, published=True),
    "heatmap": _heatmap,
    "in_flight": _in_flight,
    "errors": _errors,
    "idle": windows.idle,
    "busiest": windows.busiest,
}
