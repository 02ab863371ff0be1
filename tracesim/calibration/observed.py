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

# Requests that wait together end in one step, but those that decode together span different steps.
_ALIKE = 1.0, 0.7
TIMES = ("ttft_ms", "tpot_ms", "latency_ms")


def at_once(rows: pl.DataFrame) -> Array:
    """At each first token, the requests that were between theirs and their end."""
    firsts, ends = (
        (rows["sent_s"] + rows[name] / 1000).drop_nulls().sort() for name in ("ttft_ms", "latency_ms")
    )
    ended = np.searchsorted(ends.to_numpy(), firsts.to_numpy())
    return np.arange(1, len(firsts) + 1) - ended


def most_at_once(rows: pl.DataFrame) -> int:
    return int(at_once(rows).max(initial=1))


def value_at_rank(values: Array, shares: Array, rank: float) -> float:
    """One of the values. Shares are no whole counts, so there are no neighbours to interpolate between."""
    order = values.argsort()
    return float(values[order[np.searchsorted(shares[order].cumsum(), rank * shares.sum())]])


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

    @cached_property
    def later_tokens(self) -> Array:
        """The tokens after the first, for each TPOT."""
        return self.traffic.outputs[self._known[1]] - 1

    @cached_property
    def shares(self) -> list[Array]:
        """What each TTFT and each TPOT counts for: less, the more requests measured the same steps."""
        sent_s, first_s, last_s = (
            (self.rows["sent_s"] + offset / 1000).to_numpy()
            for offset in (0, self.rows["ttft_ms"], self.rows["latency_ms"])
        )
        shares: list[Array] = []
        for began, ended, known in ((sent_s, first_s, self._known[0]), (first_s, last_s, self._known[1])):
            began, ended = began[known], ended[known]
            together = np.searchsorted(np.sort(began), ended, "right") - np.searchsorted(
                np.sort(ended), began
            )
            shares.append(1 / together ** _ALIKE[len(shares)])
        return shares

    @cached_property
    def crowded(self) -> bool:
        """Whether a wrong guess at shared prefixes can have changed who waited for room in the cache."""
        tokens = (self.rows["real_input"] + self.rows["real_output"]).to_numpy()
        first_s, last_s = (self.rows["sent_s"] + self.rows[name] / 1000 for name in ("ttft_ms", "latency_ms"))
        order = pl.concat([first_s, last_s]).arg_sort(nulls_last=True).to_numpy()
        held = np.concatenate([tokens, -tokens])[order].cumsum().max()
        return bool(self.rows["real_cached"].sum()) and held > self.limits.kv_blocks * self.limits.block_size

    def simulate(self, terms: StepTime, room: float = 1.0) -> Fleet:
        """`room` scales the cache."""
        rules, costs = rules_of(self.limits, self.concurrency), costs_of(terms, self.limits)
        largest = (self.traffic.prompts + self.traffic.outputs).max() // self.limits.block_size + 1
        rules = rules._replace(usable_blocks=max(round(rules.usable_blocks * room), largest))
        return run_fleet(self.traffic, rules, costs, self.limits.block_size)

    def against(self, terms: StepTime, room: float = 1.0) -> list[tuple[Array, Array]]:
        """(simulated, real) for each of `times`."""
        done = self.simulate(terms, room).requests
        sent_s, first_s, last_s = done["sent_s"], done["first_s"], done["last_s"]
        tpot_s = (last_s - first_s) / np.maximum(self.traffic.outputs - 1, 1)
        simulated = (first_s - sent_s, tpot_s, last_s - sent_s)
        return [
            (ours[known], real) for ours, known, real in zip(simulated, self._known, self.times, strict=True)
        ]

    @cached_property
    def _known(self) -> list[Array]:
        return [(self.rows[name] > 0).fill_null(False).to_numpy() for name in TIMES]
