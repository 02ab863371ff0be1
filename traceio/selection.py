"""The conditions that choose rows: by model, outcome and time, and the seeded sample."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from enum import StrEnum
from typing import Any, NamedTuple

import polars as pl

from traceio.common.display import mask_model
from traceio.common.errors import TraceError
from traceio.values import coerce


class Condition(StrEnum):
    MODEL = "model"
    STATUS = "status"
    SINCE = "since"
    UNTIL = "until"
    SAMPLE = "sample"
    OTHER = "other"  # whatever the maker of a `Trace` did by hand

    @classmethod
    def of_phrase(cls, phrase: str) -> Condition:
        """For a selection that comes as phrases alone."""
        return next((kind for kind in cls if phrase.startswith(f"{kind} ")), cls.OTHER)


class Filter(NamedTuple):
    kind: Condition
    value: object  # as shown after the kind
    key: object  # goes into the fingerprint, by which a stored run knows its trace
    keep: pl.Expr
    keep_with_copies: pl.Expr | None = None  # for rows that have `copy_of`, where `keep` would part twins


class Clock(NamedTuple):
    """What a time given by the user is read against."""

    name: str
    timed: bool
    relative: bool
    describe_span: Callable[[], str]


def by_model(model: str | Iterable[str]) -> Filter:
    names = sorted({model} if isinstance(model, str) else set(model))
    return Filter(Condition.MODEL, " or ".join(map(mask_model, names)), names, pl.col("model").is_in(names))


def by_status(status: str) -> Filter:
    if status not in ("ok", "failed"):
        raise TraceError(f"Unknown status {status!r}. Choose ok or failed.")
    return Filter(Condition.STATUS, status, status, pl.col("ok") == (status == "ok"))


def by_time(clock: Clock, since: Any, until: Any) -> Iterator[Filter]:
    start, end = _instant(clock, "since", since), _instant(clock, "until", until)
    if start is not None and end is not None and start >= end:
        raise TraceError(f"The window is empty: since {since} is not before until {until}.")
    arrival, as_time = pl.col("arrival"), pl.Datetime("ns", "UTC")
    if start is not None:
        yield Filter(
            Condition.SINCE, since, ("since", start), arrival >= pl.lit(start, pl.Int64).cast(as_time)
        )
    if end is not None:
        yield Filter(Condition.UNTIL, until, ("until", end), arrival < pl.lit(end, pl.Int64).cast(as_time))


def _instant(clock: Clock, name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not clock.timed:
        raise TraceError(f"{clock.name} has no times, so `{name}` cannot select from it.")
    if isinstance(value, timedelta):
        value = value.total_seconds()
    in_seconds = coerce.number(str(value)) is not None
    if in_seconds != clock.relative and not (clock.relative and isinstance(value, date)):
        wanted = "seconds, such as 600" if clock.relative else "an ISO time, such as 2025-08-01T12:00:00Z"
        raise TraceError(f"{name} {value!r}: {clock.name} has {clock.describe_span()}. Give {wanted}.")
    try:
        ns = coerce.elapsed_ns(str(value), "s", ".") if in_seconds else coerce.instant_ns(str(value))
    except coerce.BadValue as error:
        raise TraceError(f"{name} {value!r} {error.problem}.") from None  # its remedy is a read option
    if ns is None:
        raise TraceError(f"{name} {value!r} is not a time.")
    return ns


def by_sample(
    requests: pl.LazyFrame, id_lists: Callable[[], Iterator[pl.Series]] | None, sample: float, seed: int
) -> Filter:
    """`id_lists` goes through the requests' block ids, where they have any."""
    from traceio.sampling import sampled_rows

    if not isinstance(sample, numbers.Real) or not 0 < sample < math.inf or (sample > 1 and sample % 1):
        raise TraceError(
            f"The sample is {sample!r}. Give a share above 0 and up to 1, or a number of requests."
        )
    if not isinstance(seed, numbers.Integral):
        raise TraceError(f"The seed is {seed!r}. Give a whole number.")
    rows = requests.select("source_row").collect()["source_row"].to_numpy()
    wanted = float(sample if sample > 1 else sample * len(rows))
    drawn = pl.Series(sampled_rows(rows, id_lists, wanted, int(seed))).implode()
    return Filter(
        Condition.SAMPLE,
        f"{sample:.12g} with seed {seed}",
        (float(sample), int(seed)),
        pl.col("source_row").is_in(drawn),
        pl.coalesce("copy_of", "source_row").is_in(drawn),
    )
