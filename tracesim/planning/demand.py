"""The requests that a fleet has to serve, with those that no replica can take."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from replay.planning.choose import OVER_CONTEXT
from replay.planning.plan import Plan
from tracesim.engine.fleet import Traffic
from tracesim.slo import Times

_BATCH = 20_000  # requests whose ids are looked at together


@dataclass(frozen=True, eq=False)
class PlanDemand:
    """`at_s` has the arrival of each request of the `traffic`, and `long_s` of each past the context."""

    traffic: Traffic
    at_s: Array
    long_s: Array

    @classmethod
    def of(cls, plan: Plan, traffic: Traffic) -> PlanDemand:
        rows = plan.columns.select("planned_s", "skip", plan.workload.lengths["arrival"])
        rows = rows.with_columns(pl.col("arrival") - pl.col("arrival").min())
        sent, long = rows.filter(pl.col("skip").is_null()), rows.filter(skip=OVER_CONTEXT)
        at_s = sent["planned_s"].to_numpy()
        return cls(traffic, at_s, np.interp(long["arrival"], sent["arrival"], at_s))

    def __len__(self) -> int:
        return len(self.at_s)

    def without_long(self) -> PlanDemand:
        return replace(self, long_s=self.long_s[:0])

    def rows(self, from_s: float, to_s: float) -> slice:
        return slice(*np.searchsorted(self.at_s, [from_s, to_s]).tolist())

    def between(self, from_s: float, to_s: float) -> PlanDemand:
        rows, long = self.rows(from_s, to_s), slice(*np.searchsorted(self.long_s, [from_s, to_s]).tolist())
        return PlanDemand(_part(self.traffic, rows.start, rows.stop), self.at_s[rows], self.long_s[long])

    def faster(self, speed: float) -> PlanDemand:
        """Each request stays in its window."""
        return replace(self, traffic=replace(self.traffic, sent_s=self.traffic.sent_s / speed))

    def periods(self, length_s: float) -> list[float]:
        """The starts of those that hold a request."""
        return (np.unique(self.at_s // length_s) * length_s).tolist()

    def with_misses(self, served: Times) -> tuple[Times, Array]:
        """Every request's times and arrival, in the order of arrival."""
        places = np.searchsorted(self.at_s, self.long_s)
        times = Times(*(np.insert(values, places, np.inf) for values in served))
        return times, np.insert(self.at_s, places, self.long_s)

    def best_cached(self) -> Array:
        """The tokens of each prompt that an earlier one had: what one cache without a limit would give."""
        traffic = self.traffic
        first = np.full(int(traffic.numbers.max(initial=0)) + 1, len(self), np.int32)
        known = np.zeros(len(self), np.int64)
        for start in range(0, len(self), _BATCH):
            starts, counts = traffic.starts[start:][:_BATCH], traffic.counts[start:][:_BATCH]
            owners = np.repeat(np.arange(start, start + len(counts), dtype=np.int32), counts)
            places = np.arange(len(owners)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
            numbers = traffic.numbers[places]
            np.minimum.at(first, numbers, owners)
            known += np.bincount(owners[first[numbers] < owners], minlength=len(self))
        return np.minimum(known * traffic.id_tokens, traffic.prompts)


def _part(traffic: Traffic, start: int, stop: int) -> Traffic:
    starts, counts = traffic.starts[start:stop], traffic.counts[start:stop]
    low, high = starts.min(), (starts + counts).max()
    return Traffic(
        traffic.sent_s[start:stop] - traffic.sent_s[start],
        traffic.prompts[start:stop],
        traffic.outputs[start:stop],
        traffic.numbers[low:high],
        starts - low,
        counts,
        traffic.id_tokens[start:stop],
    )
