"""How far an answer holds: with other step times, with more traffic, and hour by hour."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import msgspec

from analysis.cache.blocks import Array
from analysis.routing.rules import MOST_REPLICAS
from tracesim.planning.answer import Autoscaling, Growth, Hour, TrialOutcome
from tracesim.planning.demand import PlanDemand
from tracesim.planning.designs import Design
from tracesim.planning.search import edge
from tracesim.planning.trial import with_step_times
from tracesim.profile import Profile
from tracesim.slo import Times

HOUR_S = 3600
MOST_HOURS = 93 * 24
_LEAST_ERROR, _MOST_ERROR = 0.04, 0.5  # under sustained load, an H100's steps were 3% slower than probed
_SPEEDS = [round(1.05**power, 2) for power in range(48)]  # up to 10


def step_error(profile: Profile) -> float:
    """The largest of the fit's errors, as they come from runs that it saw."""
    return min(max(*map(abs, msgspec.structs.astuple(profile.fit.error)), _LEAST_ERROR), _MOST_ERROR)


def needed_with(best: Design, factor: float) -> int | None:
    """For a large demand, the answer times the change that its scout finds."""
    alone = Times(*(ms * factor for ms in best.alone))
    most = min(3 * best.max_replicas, MOST_REPLICAS)  # the answer itself may be at the user's limit
    design = replace(
        best, deployment=with_step_times(best.deployment, factor), alone=alone, max_replicas=most
    )
    if not design.floor.meets:
        return None
    if best.scouted and design.scout(best) < design.most:
        return (max if factor > 1 else min)(design.expected(best) or 1, best.replicas or 1)
    return design.search(best).replicas


def growth(best: Design, replicas: int) -> Growth:
    @cache
    def outcome(power: int, demand: PlanDemand) -> TrialOutcome:
        return best.trials.run(demand.faster(_SPEEDS[power]), best.sized(replicas), best.goal)

    def first_miss(demand: PlanDemand, start: int) -> int | None:
        return edge(lambda power: not outcome(power, demand).meets, start, len(_SPEEDS) - 1)

    scout = best.demand.scout
    first = first_miss(best.demand, (first_miss(scout, 1) or len(_SPEEDS)) if scout else 1)
    last = (first or len(_SPEEDS)) - 1
    traffic = _SPEEDS[last]
    if last and best.demand.traffic.turns:
        spread_s = outcome(last, best.demand).spread_s
        traffic = round(best.outcome(replicas).spread_s / spread_s, 2) if spread_s else 1.0
    return Growth(_SPEEDS[last], _SPEEDS[first] if first else None, traffic)


def by_hour(best: Design, replicas: int, sent_s: Array) -> list[Hour]:
    """Each hour that holds a request is planned by itself, from a cold start.

    Turns that wait are fixed at `sent_s`, the times at which the planned fleet gets them.
    """
    if best.demand.traffic.turns:
        demand, order = best.demand.on_clock(sent_s)
        best = replace(best, demand=demand, alone=best.alone.take(order))
    demand = best.demand
    starts = demand.periods(HOUR_S)
    if len(starts) == 1:
        return [Hour(0, len(demand), replicas)]
    if len(starts) > MOST_HOURS:
        return []
    rows = {start: demand.rows(start, start + HOUR_S) for start in starts}
    busiest = max(part.stop - part.start for part in rows.values())

    def planned(start: float) -> Hour:
        hour = replace(best, demand=demand.between(start, start + HOUR_S), alone=best.alone.take(rows[start]))
        near = round(replicas * len(hour.demand) / busiest)
        size = edge(lambda size: hour.outcome(size).meets, near, hour.most) if hour.floor.meets else None
        return Hour(start, len(hour.demand), size)

    return best.trials.map(planned, starts)


def autoscaling(best: Design, replicas: int, hours: list[Hour], duration_s: float) -> Autoscaling | None:
    """An empty hour costs nothing, and one that no size serves keeps the whole fleet."""
    if len(hours) < 2:
        return None
    used_s = sum((hour.replicas or replicas) * min(duration_s - hour.from_s, HOUR_S) for hour in hours)
    used, fixed = (best.offer.gpus * seconds / HOUR_S for seconds in (used_s, replicas * duration_s))
    return Autoscaling(used, fixed, 1 - used / fixed)
