"""The requests that a fleet has to serve, with those that no replica can take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from replay.planning.choose import OVER_CONTEXT
from replay.planning.plan import Plan
from tracesim.engine.traffic import Traffic
from tracesim.slo import Times

_BATCH = 20_000  # requests whose ids are looked at together
_LARGE = 100_000  # requests, from which a scout pays
_PERIODS, _SHORTEST_PERIOD_S = 2000, 300
_LEAD_S = 90  # before each period, so that it does not meet an empty fleet
_GRADE = 8  # each of a scout's periods stands for about an eighth more than the one before
_LARGEST_SCOUT = 0.4  # of the requests


@dataclass(frozen=True, eq=False)
class PlanDemand:
    """`at_s` has the arrival of each request of the `traffic`, and `long_s` of each past the context.

    They are the trace's times, even where turns wait. They ascend, unless sessions start at a set rate.
    A scout's `traffic` is only a part, and `stand_ins` says which of it gives each request its times.
    """

    traffic: Traffic
    at_s: Array
    long_s: Array
    stand_ins: Array | None = None

    @classmethod
    def of(cls, plan: Plan, traffic: Traffic) -> PlanDemand:
        at_s, too_long = pl.col("planned_s"), pl.col("skip") == OVER_CONTEXT
        if plan.facts.sessions and plan.facts.sessions.rate:
            at_s = at_s.forward_fill().backward_fill().over("session_number").fill_null(0)
            long_s = plan.columns.select(at_s.filter(too_long).sort()).to_series().to_numpy()
            return cls(traffic, traffic.sent_s, long_s)
        rows = plan.columns.select(at_s, "skip", plan.workload.lengths["arrival"])
        rows = rows.with_columns(pl.col("arrival") - pl.col("arrival").min())
        sent, long = rows.filter(pl.col("skip").is_null()), rows.filter(too_long)
        sent_s = sent["planned_s"].to_numpy()
        return cls(traffic, sent_s, np.interp(long["arrival"], sent["arrival"], sent_s))

    def __len__(self) -> int:
        return len(self.at_s)

    def without_long(self) -> PlanDemand:
        return replace(self, long_s=self.long_s[:0])

    def rows(self, from_s: float, to_s: float) -> slice:
        return slice(*np.searchsorted(self.at_s, [from_s, to_s]).tolist())

    def between(self, from_s: float, to_s: float) -> PlanDemand:
        """Of a demand in which no turn waits."""
        rows, long = self.rows(from_s, to_s), slice(*np.searchsorted(self.long_s, [from_s, to_s]).tolist())
        return PlanDemand(_part(self.traffic, rows), self.at_s[rows], self.long_s[long])

    def on_clock(self, sent_s: Array) -> tuple[PlanDemand, Array]:
        """The same requests at these times, with no waiting, and the place that each had before."""
        order = np.argsort(sent_s, kind="stable")
        traffic = _part(replace(self.traffic, sent_s=sent_s), order)
        return PlanDemand(traffic, sent_s[order], np.minimum(self.long_s, sent_s.max())), order

    def faster(self, speed: float) -> PlanDemand:
        """As with --speed, which also shortens think times. Each request stays in its window."""
        if turns := self.traffic.turns:
            times = ("earliest_s", "think_s", "traced_s", "start_s")
            turns = replace(turns, **{name: getattr(turns, name) / speed for name in times})
        return replace(self, traffic=replace(self.traffic, sent_s=self.traffic.sent_s / speed, turns=turns))

    @cached_property
    def scout(self) -> PlanDemand | None:
        """A few periods of a large demand, to guess at a size: the busiest, and ever fewer of the others."""
        if len(self) < _LARGE or self.traffic.turns:
            return None
        length_s = max(self.at_s[-1] / _PERIODS, _SHORTEST_PERIOD_S)
        _, firsts, period, counts = np.unique(self.at_s // length_s, True, True, True)
        work = sum(
            np.bincount(period, each) / each.sum() for each in (self.traffic.prompts, self.traffic.outputs)
        )
        by_work = np.argsort(-np.asarray(work), kind="stable")
        grades = (_GRADE * np.log1p(np.arange(len(by_work)) / _GRADE)).round()
        middles = (np.searchsorted(grades, grades) + np.searchsorted(grades, grades, "right") - 1) // 2
        chosen = by_work[middles][np.argsort(by_work)][period]
        sources = firsts[chosen] + (np.arange(len(self)) - firsts[period]) % counts[chosen]
        taken = np.zeros(len(self), np.bool_)
        for number in np.unique(chosen):
            start_s = self.at_s[firsts[number]] // length_s * length_s
            taken[np.searchsorted(self.at_s, start_s - _LEAD_S) : firsts[number] + counts[number]] = True
        rows, stand_ins = np.flatnonzero(taken), np.cumsum(taken)[sources] - 1
        if len(rows) > _LARGEST_SCOUT * len(self):
            return None
        return replace(self, traffic=_part(self.traffic, rows), stand_ins=stand_ins)

    def periods(self, length_s: float) -> list[float]:
        """The starts of those that hold a request."""
        return (np.unique(self.at_s // length_s) * length_s).tolist()

    def with_misses(self, served: Times) -> tuple[Times, Array]:
        """Every request's times and arrival, in the order of arrival."""
        served = served if self.stand_ins is None else served.take(self.stand_ins)
        at_s, missed = np.concatenate([self.long_s, self.at_s]), np.full(len(self.long_s), np.inf)
        order = np.argsort(at_s, kind="stable")
        return Times(*(np.concatenate([missed, values])[order] for values in served)), at_s[order]

    def best_cached(self) -> Array:
        """The tokens of each prompt that an earlier one had: what one cache without a limit would give."""
        traffic = self.traffic
        first = np.full(int(traffic.numbers.max(initial=0)) + 1, len(self), np.int32)
        known = np.zeros(len(self), np.int64)
        for start in range(0, len(self), _BATCH):
            counts = traffic.counts[start:][:_BATCH]
            owners = np.repeat(np.arange(start, start + len(counts), dtype=np.int32), counts)
            numbers = _numbers(traffic, slice(start, start + _BATCH))
            np.minimum.at(first, numbers, owners)
            known += np.bincount(owners[first[numbers] < owners], minlength=len(self))
        return np.minimum(known * traffic.id_tokens, traffic.prompts)


def _numbers(traffic: Traffic, rows: slice | Array) -> Array:
    """The ids of these requests, one after the other."""
    starts, counts = traffic.starts[rows], traffic.counts[rows]
    return traffic.numbers[np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)]


def _part(traffic: Traffic, rows: slice | Array) -> Traffic:
    sent_s, counts, keys = traffic.sent_s[rows], traffic.counts[rows], traffic.session_keys
    return Traffic(
        sent_s - sent_s[0],
        traffic.prompts[rows],
        traffic.outputs[rows],
        _numbers(traffic, rows),
        np.cumsum(counts) - counts,
        counts,
        traffic.id_tokens[rows],
        session_keys=keys if isinstance(keys, int) else keys[rows],
    )
