"""A design is a fleet but for its size. It remembers each size that was tried."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec
import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from replay.planning.plan import Plan
from traceio.common.remote import Link
from traceio.common.workers import result_of
from tracesim.planning import search
from tracesim.planning.answer import Candidate, Setup, TrialOutcome
from tracesim.planning.demand import PlanDemand
from tracesim.planning.trial import Goal, run_trial, times_alone
from tracesim.simulation.deployment import Deployment
from tracesim.slo import Judgement, Times

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUESTS_AT_ONCE = 4_000_000  # in all threads; a million take about half a GB
_MOST_WAITING = 256  # threads
_CHEAP = 64_000  # simulated requests that it is worth to try every smaller fleet
_OVERHEAD = 2000  # of a trial, in requests


class Trials:
    """Runs simulations, and searches side by side. No result depends on the number of threads."""

    def __init__(self, requests: int, advance: Callable[[float], None], ray: str | None = None) -> None:
        self._link = None if ray is None else Link(ray)
        if self._link:  # the threads only wait, and one more keeps each CPU supplied
            self._threads = min(2 * self._link.cpus, _MOST_WAITING)
        else:
            self._threads = max(min(pl.thread_pool_size(), _REQUESTS_AT_ONCE // requests), 1)
        self._advance, self._lock = advance, threading.Lock()
        self._stopped: BaseException | None = None  # the first failure, which ends every search

    def run(self, demand: PlanDemand, deployment: Deployment, goal: Goal) -> TrialOutcome:
        self._check()
        trial = partial(run_trial, replace(demand), deployment, goal)  # a copy, without its scout
        outcome = self._link.perform(trial, self._check) if self._link else trial()
        with self._lock:
            self._advance(1)
        return outcome

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                return list(map(result_of, [pool.submit(work, item) for item in items]))
            except BaseException as error:
                self._stopped = self._stopped or error
                pool.shutdown(cancel_futures=True)
                raise

    def _check(self) -> None:
        if self._stopped:
            raise self._stopped


@dataclass(frozen=True, eq=False)
class Offer:
    """A profile with its price, and the trace as that profile's server would get it."""

    name: str
    gpus: int
    price: float | None
    plan: Plan
    cached: Array  # at best, for each request
    notes: list[str]

    @property
    def tokens(self) -> int:
        return self.plan.facts.input_tokens + self.plan.facts.output_tokens

    @property
    def duration_s(self) -> float:
        return self.plan.facts.duration_s or 0.0

    def cost(self, replicas: int, paid_s: float) -> float | None:
        """For a million tokens."""
        if self.price is None or not paid_s:
            return None
        return replicas * self.gpus * self.price * paid_s / 3600 / self.tokens * 1e6


@dataclass(eq=False)
class Design:
    """`alone` has the times that no fleet beats."""

    offer: Offer
    deployment: Deployment
    demand: PlanDemand
    alone: Times
    goal: Goal
    max_replicas: int
    trials: Trials
    tried: dict[int, TrialOutcome] = field(default_factory=dict, init=False)
    replicas: int | None = field(default=None, init=False)
    scouted: int | None = field(default=None, init=False)

    def varied(self, **changes: Any) -> Design:
        return replace(self, deployment=replace(self.deployment, **changes))

    def on(self, deployment: Deployment) -> Design:
        """With a floor of its own, for a change that a request alone would feel."""
        return replace(
            self, deployment=deployment, alone=times_alone(self.demand, deployment, self.offer.cached)
        )

    @cached_property
    def floor(self) -> Judgement:
        return self.goal.judge(self.demand, self.alone)

    @cached_property
    def most(self) -> int:
        """Twice the size at which turns alone give each request a replica to itself."""
        order = np.argsort(self.demand.at_s, kind="stable")
        at_s, latency_s = self.demand.at_s[order], self.alone.latency[order] / 1000
        overlapping = np.searchsorted(at_s, at_s + latency_s, "right") - np.arange(len(at_s))
        return min(2 * int(overlapping.max()), self.max_replicas)

    def sized(self, replicas: int) -> Deployment:
        return replace(self.deployment, replicas=replicas)

    def outcome(self, replicas: int) -> TrialOutcome:
        if replicas not in self.tried:
            self.tried[replicas] = self.trials.run(self.demand, self.sized(replicas), self.goal)
        return self.tried[replicas]

    def scout(self, like: Design | None = None) -> int:
        """The size that a large demand's scout needs. A size is met only on the whole demand."""
        if self.scouted is None and (part := self.demand.scout):
            start, stride = self._start(like.scouted if like else None)

            def passes(size: int) -> bool:
                return self.trials.run(part, self.sized(size), self.goal).meets

            self.scouted = search.edge(passes, start, self.most, stride) or self.most
        return self.scouted or 0

    def expected(self, like: Design | None) -> int | None:
        """From the size that a like design needs, or from the scout and its error there."""
        known = like.replicas if like else None
        if not self.scout(like):
            return known
        return round(self.scout() * known / like.scout()) if like and known else self.scouted

    def search(self, like: Design | None = None, patient: bool = False) -> Design:
        """Set `replicas`. With a scout, the search does not look past the first miss."""
        start, stride = self._start(self.expected(like))
        if self.scouted:
            self.replicas = search.edge(lambda size: self.outcome(size).meets, start, self.most)
        else:
            cheap = _CHEAP // max(len(self.demand), _OVERHEAD)
            self.replicas = search.smallest(self.outcome, start, self.most, stride, cheap, patient)
        return self

    @property
    def rank(self) -> float:
        """Lower is better."""
        return self.replicas * self.offer.gpus * (self.offer.price or 1) if self.replicas else math.inf

    def paid_s(self, replicas: int) -> float:
        """A backlog, or turns that wait for slow replies, keep a fleet past the trace's end."""
        return max(self.offer.duration_s, self.tried[replicas].needed_s)

    def setup(self, replicas: int | None) -> Setup:
        limits = self.deployment.limits
        kind = Setup(
            router=self.deployment.router,
            profile=self.offer.name,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            offload_size=self.deployment.offload_size,
        )
        if replicas is None:
            return kind
        return msgspec.structs.replace(
            kind,
            replicas=replicas,
            gpus=replicas * self.offer.gpus,
            cost_per_million_tokens=self.offer.cost(replicas, self.paid_s(replicas)),
            checks=self.tried[replicas].checks,
            hit_rate=self.tried[replicas].hit_rate,
        )

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(
                **msgspec.structs.asdict(self.setup(size)), meets=found.meets, overloaded=found.overloaded
            )
            for size, found in sorted(self.tried.items())
        ]

    def _start(self, near: int | None) -> tuple[int, int]:
        """A size to try first, and a stride. Prompts take about a third of a busy fleet's time."""
        if near:
            return near, max(near // 16, 1)
        guess = math.ceil(3 * self.alone.ttft.sum() / 1000 / max(float(np.ptp(self.demand.at_s)), 1.0))
        return guess, max(guess // 2, 1)
