"""One fleet on one demand, simulated and judged. These are pure functions of values that can be pickled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec
import numpy as np

from analysis.cache.blocks import Array
from replay.results.backlog import backlogs
from tracesim.engine.state import Fleet
from tracesim.engine.traffic import Traffic
from tracesim.planning.answer import TrialOutcome
from tracesim.planning.demand import PlanDemand
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.outcome import columns_of
from tracesim.simulation.simulate import run_deployment
from tracesim.slo import WORDS, Judgement, Slo, Times


@dataclass(frozen=True)
class Goal:
    """Windows count from the first request, and a request belongs to the one in which it arrives."""

    slo: Slo
    window_s: float | None = None
    allow_backlog: bool = False

    def judge(self, demand: PlanDemand, served: Times) -> Judgement:
        parts = [times for _, times in windows(demand, served, self.window_s)]
        worst = [
            max(map(target.judge, parts), key=lambda result: (not result[0].met, result[1]))
            for target in self.slo.targets
        ]
        checks, strains = zip(*worst, strict=True)
        return Judgement(all(check.met for check in checks), max(strains), list(checks))


def windows(demand: PlanDemand, served: Times, length_s: float | None) -> Iterator[tuple[float, Times]]:
    """The start and the times of each window that holds a request."""
    times, at_s = demand.with_misses(served)
    starts = at_s // length_s * length_s if length_s else np.zeros(1)
    for first, stop in pairwise([0, *np.flatnonzero(np.diff(starts)) + 1, len(at_s)]):
        yield float(starts[first]), times.take(slice(first, stop))


def run_trial(demand: PlanDemand, deployment: Deployment, goal: Goal) -> TrialOutcome:
    """A fleet that is overloaded keeps its limits only because the trace ends, so it does not count."""
    fleet = run_deployment(demand.traffic, deployment, None, quiet=True)
    done, verdict = fleet.requests, goal.judge(demand, times_of(fleet))
    order = np.argsort(done["sent_s"], kind="stable")
    queued = backlogs(*(done[name][order] for name in ("replica", "sent_s", "ready_s", "queue_s")))
    overloaded = queued.overloaded > 0
    return TrialOutcome(
        meets=verdict.meets and (goal.allow_backlog or not overloaded),
        overloaded=overloaded,
        strain=verdict.strain,
        checks=verdict.checks,
        hit_rate=float(done["cached"].sum(dtype=np.int64) / done["prompt"].sum(dtype=np.int64)),
        most_seqs=int(fleet.reach[0]["seqs"]),
        spread_s=float(done["sent_s"].std()),
        needed_s=float(done["last_s" if overloaded else "sent_s"].max()),
    )


def times_of(fleet: Fleet) -> Times:
    columns = columns_of(fleet.requests)
    return Times(*(columns[f"{metric}_ms"].to_numpy() for metric in WORDS))


def times_alone(demand: PlanDemand, deployment: Deployment, cached: Array) -> Times:
    """Each request on an idle replica that has its `cached` tokens. No fleet does better."""
    traffic, nothing, limits = demand.traffic, np.zeros(len(demand), np.int64), deployment.limits
    hits = cached // limits.block_size if limits.prefix_caching else nothing
    ids = (np.zeros(0, np.int32), nothing, nothing, traffic.id_tokens)
    alone = Traffic(np.zeros(len(demand)), traffic.prompts, traffic.outputs, *ids, told_hits=hits)
    plain = replace(deployment, offload_size=None, offload_bandwidth=None, kv_model=None)
    return times_of(
        run_deployment(alone, replace(plain, replicas=1, router=Deployment.router), 1, quiet=True)
    )


def with_step_times(deployment: Deployment, factor: float) -> Deployment:
    """The same fleet, with every time of its profile multiplied."""
    terms = msgspec.structs.asdict(deployment.measured.step_time)
    scaled = {
        name: value * factor
        for name, value in terms.items()
        if name.endswith(("_ms", "_us", "_ns")) and name != "curve_ms"
    }
    curve = {tokens: ms * factor for tokens, ms in terms["curve_ms"].items()}
    step_time = msgspec.structs.replace(deployment.measured.step_time, curve_ms=curve, **scaled)
    return replace(deployment, profile=msgspec.structs.replace(deployment.measured, step_time=step_time))
