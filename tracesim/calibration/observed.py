"""A real run as the fit sees it: the requests as they were sent, and the times that the client measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from tracesim.calibration.sharing import guess_prefixes
from tracesim.engine.fleet import Traffic, run_fleet
from tracesim.engine.state import Fleet
from tracesim.profile import ServerLimits, StepTime
from tracesim.steptime import costs_of, rules_of

TIMES = ("ttft_ms", "tpot_ms", "max_gap_ms", "latency_ms")


def most_at_once(rows: pl.DataFrame) -> int:
    """The most requests that were between their first token and their end."""
    firsts, ends = (
        (rows["sent_s"] + rows[name] / 1000).drop_nulls().sort() for name in ("ttft_ms", "latency_ms")
    )
    ended = np.searchsorted(ends.to_numpy(), firsts.to_numpy())
    return int((np.arange(1, len(firsts) + 1) - ended).max(initial=1))


@dataclass(frozen=True, eq=False)
class Recording:
    """`rows` are of a requests table, in the order sent."""

    name: str
    limits: ServerLimits
    concurrency: int | None
    rows: pl.DataFrame
    traffic: Traffic

    @classmethod
    def of(cls, name: str, limits: ServerLimits, concurrency: int | None, rows: pl.DataFrame) -> Recording:
        size = limits.block_size
        sent_s, prompts, outputs, cached = (
            rows[name].to_numpy() for name in ("sent_s", "real_input", "real_output", "real_cached")
        )
        numbers, starts = guess_prefixes(prompts // size, cached // size)
        id_tokens = np.full(len(rows), size)
        traffic = Traffic(
            sent_s, prompts, outputs, numbers, starts, prompts // size, id_tokens, cached // size
        )
        return cls(name, limits, concurrency, rows, traffic)

    @cached_property
    def times(self) -> list[Array]:
        """The real `TIMES` in seconds, of the requests that have each."""
        return [
            self.rows[name].to_numpy()[known] / 1e3 for name, known in zip(TIMES, self._known, strict=True)
        ]

    @property
    def computed(self) -> Array:
        """The prompt tokens that were not cached, for each TTFT."""
        return (self.rows["real_input"] - self.rows["real_cached"]).to_numpy()[self._known[0]]

    def with_limit(self, name: str, value: int) -> Recording:
        return replace(self, limits=msgspec.structs.replace(self.limits, **{name: value}))

    def simulate(self, terms: StepTime) -> Fleet:
        rules, costs = rules_of(self.limits, self.concurrency), costs_of(terms, self.limits)
        return run_fleet(self.traffic, rules, costs, self.limits.block_size)

    def against(self, terms: StepTime) -> list[tuple[Array, Array]]:
        """(simulated, real) for each of `times`."""
        done = self.simulate(terms).requests
        sent_s, first_s, last_s = done["sent_s"], done["first_s"], done["last_s"]
        tpot_s = (last_s - first_s) / np.maximum(self.traffic.outputs - 1, 1)
        simulated = (first_s - sent_s, tpot_s, done["max_gap_s"], last_s - sent_s)
        return [
            (ours[known], real) for ours, known, real in zip(simulated, self._known, self.times, strict=True)
        ]

    @cached_property
    def _known(self) -> list[Array]:
        return [(self.rows[name] > 0).fill_null(False).to_numpy() for name in TIMES]
