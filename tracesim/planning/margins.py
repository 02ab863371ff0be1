"""How far an answer holds: with other step times, with more traffic, and hour by hour."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from tracesim.planning.answer import Autoscaling, Growth, Hour
from tracesim.planning.designs import Design
from tracesim.planning.search import edge
from tracesim.planning.trial import with_step_times
from tracesim.profile import Profile

HOUR_S = 3600
MOST_HOURS = 93 * 24
_LEAST_ERROR, _MOST_ERROR = 0.03, 0.5  # two real runs of one load differ by about the first
_SPEEDS = [round(1.05**power, 2) for power in range(48)]  # up to 10


def step_error(profile: Profile) -> float:
    """The largest of the fit's errors, as they come from runs that it saw."""
    return min(max(*map(abs, msgspec.structs.astuple(profile.fit.error)), _LEAST_ERROR), _MOST_ERROR)


def needed_with(best: Design, factor: float) -> int | None:
    design = best.on(with_step_times(best.deployment, factor))
    near = round((best.replicas or 1) * factor)
    return design.search(near).replicas if design.floor.meets else None


def growth(best: Design, replicas: int) -> Growth:
    def misses(power: int) -> bool:
        return not best.trials.run(best.demand.faster(_SPEEDS[power]), best.sized(replicas), best.goal).meets

    first = edge(misses, 1, len(_SPEEDS) - 1)
    return Growth(_SPEEDS[-1], None) if first is None else Growth(_SPEEDS[first - 1], _SPEEDS[first])


def by_hour(best: Design, replicas: int) -> list[Hour]:
    """Each hour that holds a request is planned by itself, from a cold start."""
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


def autoscaling(best: Design, replicas: int, hours: list[Hour]) -> Autoscaling | None:
    """An empty hour costs nothing, and one that no size serves keeps the whole fleet."""
    duration_s = best.offer.duration_s
    if len(hours) < 2:
        return None
    used_s = sum((hour.replicas or replicas) * min(duration_s - hour.from_s, HOUR_S) for hour in hours)
    used, fixed = (best.offer.gpus * seconds / HOUR_S for seconds in (used_s, replicas * duration_s))
    return Autoscaling(used, fixed, 1 - used / fixed)
