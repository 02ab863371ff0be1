"""Choosing rows: by model, outcome and time, and the seeded sample."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any

import polars as pl

from traceio.common import cache
from traceio.common.display import mask_model
from traceio.common.errors import TraceError
from traceio.values import coerce

if TYPE_CHECKING:
    from traceio.trace import Trace


def select(
    trace: Trace,
    model: str | Iterable[str] | None,
    status: str | None,
    since: Any,
    until: Any,
    sample: float | None,
    seed: int,
) -> Trace:
    if model is not None:
        names = sorted({model} if isinstance(model, str) else set(model))
        trace = _narrow(
            trace, pl.col("model").is_in(names), f"model {' or '.join(map(mask_model, names))}", names
        )
    if status is not None:
        if status not in ("ok", "failed"):
            raise TraceError(f"Unknown status {status!r}. Choose ok or failed.")
        trace = _narrow(trace, pl.col("ok") == (status == "ok"), f"status {status}", status)
    start, end = _instant(trace, "since", since), _instant(trace, "until", until)
    if start is not None and end is not None and start >= end:
        raise TraceError(f"The window is empty: since {since} is not before until {until}.")
    arrival, as_time = pl.col("arrival"), pl.Datetime("ns", "UTC")
    if start is not None:
        trace = _narrow(
            trace, arrival >= pl.lit(start, pl.Int64).cast(as_time), f"since {since}", ("since", start)
        )
    if end is not None:
        trace = _narrow(
            trace, arrival < pl.lit(end, pl.Int64).cast(as_time), f"until {until}", ("until", end)
        )
    return trace if sample is None else _sample(trace, sample, seed)


def _narrow(
    trace: Trace, keep: pl.Expr, phrase: str, key: object, keep_stored: pl.Expr | None = None
) -> Trace:
    stored = trace._stored
    return dataclasses.replace(
        trace,
        requests=trace.requests.filter(keep),
        selection=(*trace.selection, phrase),
        fingerprint=cache.digest(trace.fingerprint, key),
        _stored=None if stored is None else stored.filter(keep if keep_stored is None else keep_stored),
    )


def _instant(trace: Trace, name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not trace.timed:
        raise TraceError(f"{trace.name} has no times, so `{name}` cannot select from it.")
    if isinstance(value, timedelta):
        value = value.total_seconds()
    in_seconds = coerce.number(str(value)) is not None
    if in_seconds != trace.relative_clock and not (trace.relative_clock and isinstance(value, date)):
        wanted = (
            "seconds, such as 600" if trace.relative_clock else "an ISO time, such as 2025-08-01T12:00:00Z"
        )
        raise TraceError(f"{name} {value!r}: {trace.name} has {trace.describe_span()}. Give {wanted}.")
    try:
        ns = coerce.elapsed_ns(str(value), "s", ".") if in_seconds else coerce.instant_ns(str(value))
    except ValueError as error:
        raise TraceError(f"{name} {value!r} {str(error).split(';')[0]}.") from None
    if ns is None:
        raise TraceError(f"{name} {value!r} is not a time.")
    return ns


def _sample(trace: Trace, sample: float, seed: int) -> Trace:
    from traceio.sampling import sampled_rows

    if not isinstance(sample, numbers.Real) or not 0 < sample < math.inf or (sample > 1 and sample % 1):
        raise TraceError(
            f"The sample is {sample!r}. Give a share above 0 and up to 1, or a number of requests."
        )
    if not isinstance(seed, numbers.Integral):
        raise TraceError(f"The seed is {seed!r}. Give a whole number.")
    wanted = float(sample if sample > 1 else sample * trace.num_requests)
    rows = pl.Series(sampled_rows(trace, wanted, int(seed))).implode()
    keep = keep_stored = pl.col("source_row").is_in(rows)
    if trace._stored is not None and trace.quality.duplicates and "copy_of" in trace._stored.collect_schema():
        keep_stored = pl.coalesce("copy_of", "source_row").is_in(rows)
    return _narrow(
        trace, keep, f"sample {sample:.12g} with seed {seed}", (float(sample), int(seed)), keep_stored
    )
