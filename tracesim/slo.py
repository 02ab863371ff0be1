"""Latency targets: reading `--slo`, and judging a real or simulated run by it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from analysis.cache.blocks import Array
from replay.planning.choose import OVER_CONTEXT
from traceio.common.durations import Seconds, with_unit
from traceio.common.errors import TraceError
from traceio.common.words import time_of

HELP = "Such as ttft_p99=2s,tpot_p99=50ms, or for a share of requests ttft=2s,tpot=50ms,share=99%."
WORDS = {"ttft": "TTFT", "tpot": "TPOT", "latency": "latency"}

_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"
_NAME = re.compile(rf"(ttft|tpot|latency)(?:_(mean|max|p{_NUMBER}))?(_ms)?")

Written = str | Mapping[str, Seconds]


class Times(NamedTuple):
    """Milliseconds by request. One that was not served has inf, and a single token has NaN for TPOT."""

    ttft: Array
    tpot: Array
    latency: Array

    def take(self, rows: Array | slice) -> Times:
        return Times(*(values[rows] for values in self))


class Check(Struct, frozen=True):
    """One target's result. `value` and `limit` are in ms, or are shares for the target `share`.

    `value` is null where it falls on a request that was not served, or where no request has that time.
    """

    target: str
    limit: float
    value: float | None
    met: bool

    def shown(self) -> str:
        if self.value is None:
            return "none" if self.met else "not served"
        return f"{math.floor(self.value * 1e4) / 1e4:.2%}" if self.target == "share" else time_of(self.value)


class Judgement(NamedTuple):
    """`strain` is the factor by which the time limits could be multiplied, and all just be met."""

    meets: bool
    strain: float
    checks: list[Check]


@dataclass(frozen=True)
class Statistic:
    """A limit on a percentile, as a run's summary computes it, or on the mean where that is None."""

    metric: str
    percentile: float | None
    limit_ms: float

    @property
    def name(self) -> str:
        return f"{self.metric}_{self._kind}"

    @property
    def _kind(self) -> str:
        if self.percentile is None:
            return "mean"
        return "max" if self.percentile == 100 else f"p{self.percentile:.12g}"

    @property
    def fewest(self) -> int:
        """The requests that it takes for one to lie beyond the percentile."""
        return _fewest((self.percentile or 100) / 100)

    def __str__(self) -> str:
        return f"{self.name}={_written(self.limit_ms)}"

    def describe(self) -> str:
        return f"{self._kind} {WORDS[self.metric]} within {time_of(self.limit_ms)}"

    def judge(self, times: Times) -> tuple[Check, float]:
        values = getattr(times, self.metric)
        values = values[~np.isnan(values)]
        if not len(values):
            return Check(self.name, self.limit_ms, None, True), 0.0
        value = float(values.mean()) if self.percentile is None else _quantile(values, self.percentile / 100)
        check = Check(self.name, self.limit_ms, value if value < math.inf else None, value <= self.limit_ms)
        return check, value / self.limit_ms


@dataclass(frozen=True)
class ShareWithin:
    """At least this share of requests must each keep all of the limits."""

    share: float
    limits_ms: tuple[tuple[str, float], ...]
    name = "share"

    @property
    def fewest(self) -> int:
        return _fewest(self.share)

    def __str__(self) -> str:
        limits = (f"{metric}={_written(ms)}" for metric, ms in self.limits_ms)
        return ",".join([*limits, f"share={self.share * 100:.12g}%"])

    def describe(self) -> str:
        limits = " and ".join(f"{time_of(ms)} {WORDS[metric]}" for metric, ms in self.limits_ms)
        return f"{self.share * 100:.12g}% of requests within {limits}"

    def judge(self, times: Times) -> tuple[Check, float]:
        strains = np.fmax.reduce([getattr(times, metric) / ms for metric, ms in self.limits_ms], initial=0)
        needed = math.ceil(Fraction(str(self.share)) * len(strains))
        strain = float(np.partition(strains, needed - 1)[needed - 1])
        return Check(self.name, self.share, float((strains <= 1).mean()), strain <= 1), strain


Target = Statistic | ShareWithin


@dataclass(frozen=True)
class Slo:
    """`str` gives it back as `--slo` takes it."""

    targets: tuple[Target, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.targets))

    def describe(self) -> str:
        return " and ".join(target.describe() for target in self.targets)

    def judge(self, requests: Times | pl.DataFrame) -> Judgement:
        """A frame is a run's requests table. With no request at all, nothing is met."""
        times = requests if isinstance(requests, Times) else times_of(requests)
        if not len(times.ttft):
            times = Times(*np.full((3, 1), np.inf))
        checks, strains = zip(*(target.judge(times) for target in self.targets), strict=True)
        return Judgement(all(check.met for check in checks), max(strains), list(checks))


def times_of(requests: pl.DataFrame) -> Times:
    """A request that failed, is pending, was too long for the context or lacks a time misses every limit.

    Rows that the trace itself gives as failed, or without a length, say nothing of a server and are left out.
    """
    status = pl.col("status").cast(pl.String)
    asked = requests.filter((status != "skipped") | (pl.col("cause").cast(pl.String) == OVER_CONTEXT))
    single = pl.coalesce("real_output", "requested_output").eq_missing(1)
    known = {metric: pl.col(f"{metric}_ms").cast(pl.Float64) for metric in WORDS}
    known["tpot"] = pl.when(single).then(math.nan).otherwise(known["tpot"])
    served = (pl.when(status == "ok").then(ms).fill_null(math.inf).alias(name) for name, ms in known.items())
    return Times(*(column.to_numpy() for column in asked.select(served)))


def parse_slo(written: Slo | Written) -> Slo:
    """Read `ttft_p99=2s,tpot_p99=50ms`, or the same as a mapping."""
    if isinstance(written, Slo):
        return written
    targets: list[Target] = []
    each: list[tuple[str, float]] = []
    share, seen = None, set()
    for name, value in _pairs(written):
        if name == "share":
            share, key = _share(value), name
        elif not (found := _NAME.fullmatch(name)):
            raise TraceError(
                f"--slo has no target {name[:60]!r}. Give ttft, tpot or latency with _p99 or another "
                f"percentile, _mean or _max. {HELP}"
            )
        elif found[2]:
            target = Statistic(found[1], _percentile(name, found[2]), _limit_ms(name, value))
            targets.append(target)
            key = target.name
        else:
            each.append((key := found[1], _limit_ms(name, value)))
        if key in seen:
            raise TraceError(f"--slo gives {key} twice. Keep one.")
        seen.add(key)
    if each and share is None:
        raise TraceError(
            f"--slo must say how many requests keep the limit on {each[0][0]}: "
            f"write {each[0][0]}_p99, or add share=99%."
        )
    if share is not None and not each:
        raise TraceError("--slo has a share, but no limit for each request. Add one, such as ttft=2s.")
    return Slo((*targets, *([] if share is None else [ShareWithin(share, tuple(each))])))


def _pairs(written: Written) -> list[tuple[str, str]]:
    pairs: list[tuple[object, object]] = []
    if isinstance(written, Mapping):
        pairs = [
            (name, f"{value.total_seconds():f}s" if isinstance(value, timedelta) else value)
            for name, value in written.items()
        ]
    elif isinstance(written, str):
        pairs = [part.partition("=")[::2] for part in written.split(",") if part.strip()]
    if not pairs:
        raise TraceError(f"--slo needs a target. {HELP}")
    return [(str(name).strip().lower(), str(value).strip().lower()) for name, value in pairs]


def _percentile(name: str, kind: str) -> float | None:
    if kind == "mean":
        return None
    percentile = 100.0 if kind == "max" else float(kind[1:])
    if not 1 <= percentile <= 100:
        raise TraceError(f"--slo {name}: a percentile is from 1 to 100, such as p99 or p99.9.")
    return percentile


def _limit_ms(name: str, value: str) -> float:
    """A bare number could be seconds or milliseconds, so it needs a name that ends in `_ms`."""
    bare = name.endswith("_ms") and re.fullmatch(_NUMBER, value)
    if not (ms := with_unit(f"{value}ms" if bare else value, "ms")):
        raise TraceError(
            f"--slo {name} needs a time above 0 with its unit, as 2s or 50ms, not {value[:60]!r}."
        )
    return ms


def _share(value: str) -> float:
    found = re.fullmatch(rf"{_NUMBER} *(%?)", value)
    share = Fraction(found[1]) / (100 if found[2] else 1) if found else 0
    if not 0 < share <= 1:
        raise TraceError(f"--slo share must be above 0 and at most 100%, as 99% or 0.99, not {value[:60]!r}.")
    return float(share)


def _written(ms: float) -> str:
    value, unit = (ms, "ms") if ms < 1000 else (ms / 1000, "s")
    return f"{value:.9f}".rstrip("0").rstrip(".") + unit


def _fewest(share: float) -> int:
    return math.ceil(round(1 / (1 - share), 6)) if share < 1 else 1


def _quantile(values: Array, share: float) -> float:
    """`np.quantile`, which itself gives NaN next to inf."""
    rank = round(share * (len(values) - 1), 9)
    places = [math.floor(rank), math.ceil(rank)]
    low, high = np.partition(values, places)[places].tolist()
    return high if high in (low, math.inf) else low + (high - low) * (rank % 1)
