"""Latency, and the traced time to the first token: their distributions, and what they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from analysis.core.distribution import log_bins
from analysis.core.measures import ARRIVAL, count, ratio
from analysis.core.rows import (
    ENDED,
    INPUT,
    OUTPUT,
    By,
    Groups,
    Needs,
    Rows,
    Tables,
    choose,
    listed,
    refuse_stray,
)
from analysis.core.several import Traces, each
from analysis.core.stream import Stream
from analysis.core.table import Table
from analysis.core.timeline import END, beside, in_flight, partial_load
from traceio.common.durations import Seconds, duration_given
from traceio.common.errors import TraceError

LIMITS_S = (1, 2, 5, 10, 30, 60, 120, 300)
_LATENCY = pl.col("latency_s")
_FIRST_TOKEN: Needs = {"no TTFT": pl.col("ttft_s").is_not_null()}
# A column -> what a row needs, how its tables' names start, and its name in a title.
_TIMES = {
    "latency_s": (ENDED, "latency.", "Latency"),
    "ttft_s": (_FIRST_TOKEN, "latency.ttft_", "Traced TTFT"),
}
_FIT_COLUMNS = (
    "base_s",
    "s_per_input_token",
    "s_per_output_token",
    "input_stderr_s",
    "output_stderr_s",
    "rmse_s",
    "r2",
)


def latency(
    trace: Traces,
    by: By = None,
    *,
    table: str = "percentiles",
    groups: Groups | None = None,
    within_s: Seconds | Sequence[Seconds] = LIMITS_S,
) -> Table:
    """One table on latency, which is end minus arrival, over successful requests.

    trace: one, or a dict of named ones, which gives the table a `trace` column.
    by: "model", "status", "session", "user", a kept column, a period ("second" to "month", or "period"
        for one that suits), or several.
    table: "percentiles", "cdf", "over_time", "by_input", "by_output", "per_token", "fit",
        "concurrency" or "within"; where the trace has first tokens, "ttft", "ttft_cdf", "ttft_over_time",
        "ttft_by_input" or "tpot".
    groups: names for sets of models, such as {"reasoning": ["*Thinking*"]}. Other models are "rest".
    within_s: the limits of the table "within".
    """
    refuse_stray("within_s", within_s is not LIMITS_S, table, "within")
    tables: Tables = {**TABLES, "within": partial(_within, within_s=within_s)}
    make = choose(tables, table)
    return each(trace, by, lambda one, keys: make(Rows.of(one, keys, groups)))


def _percentiles(rows: Rows, name: str = "percentiles", column: str = "latency_s") -> Table:
    known, _, title = _TIMES[column]
    kept = rows.keep(rows.succeeded, known)
    return kept.table(kept.percentiles(pl.col(column)), f"latency.{name}", title)


def _cdf(rows: Rows, column: str = "latency_s") -> Table:
    known, stem, title = _TIMES[column]
    kept = rows.keep(rows.succeeded, known)
    return kept.table(kept.cdf(column), f"{stem}cdf", f"{title} distribution")


def _by_length(rows: Rows, side: str, column: str = "latency_s") -> Table:
    known, stem, title = _TIMES[column]
    kept = rows.keep(rows.succeeded, known, INPUT if side == "input" else OUTPUT)
    result = kept.percentiles(pl.col(column), also=log_bins(pl.col(f"{side}_tokens"), side))
    return kept.table(result.sort(f"{side}_from"), f"{stem}by_{side}", f"{title} against {side} length")


def _tpot(rows: Rows) -> Table:
    later, decoding = pl.col("output_tokens") - 1, _LATENCY - pl.col("ttft_s")
    # A gateway stamps the first token of a reply that was not streamed at its end.
    streamed = {"under two output tokens": later > 0, "first token at the end": decoding > 0}
    kept = rows.keep(rows.succeeded, _FIRST_TOKEN, ENDED, OUTPUT, streamed)
    result = kept.percentiles(decoding / later)
    return kept.table(result, "latency.tpot", "Traced time per output token after the first")


def _per_token(rows: Rows) -> Table:
    tokens = pl.col("output_tokens").cast(pl.Float64)
    kept = rows.keep(rows.succeeded, ENDED, OUTPUT, {"no output": tokens > 0})
    sums = kept.add_up(_LATENCY.sum().alias("_seconds"), tokens.sum().alias("_tokens"))
    overall = sums.select(*rows.keys, overall_s=ratio(pl.col("_seconds"), pl.col("_tokens")))
    result = beside(kept.percentiles(_LATENCY / tokens), overall, rows.keys).rename(
        {"mean_s": "mean_of_ratios_s"}
    )
    note = "Latency includes queueing and the prompt, so this is not the time between tokens."
    return kept.table(result, "latency.per_token", "Seconds per output token", note)


def _fit(rows: Rows) -> Table:
    kept = rows.keep(rows.succeeded, ENDED, INPUT, OUTPUT)
    schema = {"count": pl.Int64, **dict.fromkeys(_FIT_COLUMNS, pl.Float64)}
    parts = [
        (key, pl.DataFrame([{"count": len(columns[0]), **_least_squares(*columns)}], schema=schema))
        for key, columns in kept.each(rows.keys, "latency_s", "input_tokens", "output_tokens")
    ]
    note = (
        "Latency = base + a cost per input token + a cost per output token, by least squares with robust "
        "standard errors. What the rows cannot determine is left empty."
    )
    title = "Fit of latency on tokens"
    return kept.table(kept.stack(parts, rows.keys, schema), "latency.fit", title, note)


def _least_squares(latencies: Any, inputs: Any, outputs: Any) -> dict[str, float]:
    """A length that never varies, as in a health probe, gets no slope: its cost is part of the base."""
    lengths = {side: x for side, x in (("input", inputs), ("output", outputs)) if x.min() < x.max()}
    size, freedom = len(latencies), len(latencies) - len(lengths) - 1
    if not lengths or freedom < 1:
        return {}
    centred = np.array(list(lengths.values()), dtype=np.float64)
    means = centred.mean(axis=1)
    centred -= means[:, None]
    moments = centred @ centred.T
    if np.linalg.det(moments) < 1e-10 * np.prod(np.diag(moments)):  # input and output move as one
        return {}
    inverse = np.linalg.inv(moments)
    errors = latencies - latencies.mean()
    variation = errors @ errors
    slopes = inverse @ (centred @ errors)
    errors -= slopes @ centred
    centred *= errors
    variances = np.diag(inverse @ (centred @ centred.T) @ inverse) * size / freedom
    fit = {"base_s": latencies.mean() - slopes @ means, "rmse_s": np.sqrt(errors @ errors / size)}
    if latencies.min() < latencies.max():
        fit["r2"] = 1 - errors @ errors / variation
    for side, slope, variance in zip(lengths, slopes, variances, strict=True):
        fit |= {f"s_per_{side}_token": slope, f"{side}_stderr_s": np.sqrt(max(variance, 0))}
    return {name: float(value) for name, value in fit.items()}


def _concurrency(rows: Rows) -> Table:
    """Models have their own servers, so a request competes with those of its model, failed ones included."""
    ended = rows.keep(rows.timed, ENDED)
    columns = dict.fromkeys([*rows.keys, "model", "ok", "latency_s"])
    data = ended.frame.select(*columns, ARRIVAL, END).collect()
    levels = np.zeros(data.height, dtype=np.int64)
    for members in data.select("model").with_row_index().group_by("model").agg("index")["index"]:
        starts, ends = data["arrival"].gather(members).to_numpy(), data["end"].gather(members).to_numpy()
        levels[members.to_numpy()] = in_flight(starts, np.sort(ends), starts) + (starts == ends)
    frame = data.lazy().with_columns(in_flight=pl.Series(levels))
    kept = rows.keep(rows.timed, rows.succeeded, ENDED)
    kept = replace(kept, stream=Stream(frame.filter("ok") if rows.succeeded else frame))
    result = kept.percentiles(_LATENCY, also=log_bins(pl.col("in_flight"), "in_flight"))
    note = "Concurrency is the requests of the same model in flight at arrival, the request itself included."
    title = "Latency against concurrency"
    return kept.table(result.sort("in_flight_from"), "latency.concurrency", title, note + partial_load(rows))


def _within(rows: Rows, within_s: Seconds | Sequence[Seconds] = LIMITS_S) -> Table:
    given = [duration_given(limit, "within_s") for limit in listed(within_s)]
    try:
        limits = np.unique(np.asarray(given, dtype=np.float64)).tolist()
    except (TypeError, ValueError):
        limits = []
    if not limits or not all(0 <= limit < np.inf for limit in limits):
        raise TraceError(f"Latency limits must be seconds, 0 or more, not {within_s!r}.")
    kept = rows.keep(rows.succeeded, ENDED)
    met = {repr(limit): (limit >= _LATENCY).sum().cast(pl.Int64) for limit in limits}
    result = (
        kept.add_up(count("count"), *(value.alias(name) for name, value in met.items()))
        .unpivot(list(met), index=[*rows.keys, "count"], variable_name="limit_s", value_name="within")
        .with_columns(pl.col("limit_s").cast(pl.Float64), share=ratio(pl.col("within"), pl.col("count")))
        .sort("limit_s")
    )
    return kept.table(result, "latency.within", "Share of requests within a latency limit")


TABLES: Tables = {
    "percentiles": _percentiles,
    "cdf": _cdf,
    "over_time": lambda rows: _percentiles(rows.over_time(), "over_time"),
    "by_input": partial(_by_length, side="input"),
    "by_output": partial(_by_length, side="output"),
    "per_token": _per_token,
    "fit": _fit,
    "concurrency": _concurrency,
    "within": _within,
    "ttft": partial(_percentiles, name="ttft", column="ttft_s"),
    "ttft_cdf": partial(_cdf, column="ttft_s"),
    "ttft_over_time": lambda rows: _percentiles(rows.over_time(), "ttft_over_time", "ttft_s"),
    "ttft_by_input": partial(_by_length, side="input", column="ttft_s"),
    "tpot": _tpot,
}
