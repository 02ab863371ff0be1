"""Why no fleet meets the targets, and the nearest ones that a fleet does meet."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from traceio.common.words import duration, plural, time_of
from tracesim.planning.answer import Nearest
from tracesim.planning.designs import Design
from tracesim.planning.trial import times_of, windows
from tracesim.simulation.simulate import run_deployment
from tracesim.slo import ShareWithin, Slo, Target, Times

_ROOM = 1.25  # over the floor, as the last few percent take a replica for each request


def reason(base: Design, designs: list[Design]) -> str:
    if base.floor.meets:
        return _searched_in_vain(base, designs)
    fitting = replace(base, demand=base.demand.without_long())
    causes = []
    if base.floor.strain == math.inf or fitting.floor.meets:
        long = len(base.demand.long_s)
        causes.append(
            f"The context of {base.deployment.context:,} tokens is too short for {plural(long, 'request')} "
            f"({long / (long + len(base.demand)):.1%}), and each counts as a miss."
        )
    if not fitting.floor.meets:
        causes.append(_too_slow_alone(fitting))
    return " ".join(causes)


def nearest(base: Design, routers: list[str]) -> Nearest | None:
    """One quick search, with the limits that fail raised to somewhat above their floor.

    The floor's cache never evicts. Where that is out of reach, the closest fleet's own times take its place.
    """
    if base.floor.meets:
        return None
    design = replace(base, demand=base.demand.without_long())
    excludes = base.floor.strain == math.inf or design.floor.meets
    design = design if excludes else base
    design = design.varied(router="kv-aware" if "kv-aware" in routers else routers[0])

    def searched(times: Times) -> Design:
        slo = Slo(tuple(_eased(replace(design, alone=times), target) for target in base.goal.slo.targets))
        return replace(design, goal=replace(base.goal, slo=slo)).search()

    found = searched(design.alone)
    if not found.replicas:
        closest = design.sized(min(found.tried, key=lambda size: found.tried[size].strain))
        found = searched(times_of(run_deployment(design.demand.traffic, closest, None, quiet=True)))
    return Nearest(str(found.goal.slo), excludes, found.setup(found.replicas))


def _eased(design: Design, target: Target) -> Target:
    def raised(ms: float, strain: float) -> float:
        return float(f"{ms * strain * _ROOM:.2g}") if strain > 1 else ms

    def strain_of(one: Target) -> float:
        return replace(design.goal, slo=Slo((one,))).judge(design.demand, design.alone).strain

    if not isinstance(target, ShareWithin):
        return replace(target, limit_ms=raised(target.limit_ms, strain_of(target)))
    each = tuple(
        (name, raised(ms, strain_of(ShareWithin(target.share, ((name, ms),)))))
        for name, ms in target.limits_ms
    )
    together = strain_of(ShareWithin(target.share, each))
    return ShareWithin(target.share, tuple((name, raised(ms, together)) for name, ms in each))


def _too_slow_alone(design: Design) -> str:
    goal, traffic = design.goal, design.demand.traffic
    failed = [pair for pair in zip(goal.slo.targets, design.floor.checks, strict=True) if not pair[1].met]
    values = " and ".join(f"{target.name} is {check.shown()}" for target, check in failed)
    text = f"With an idle replica for each request, and every possible cache hit, {values}"
    if goal.window_s:
        parts = windows(design.demand, design.alone, goal.window_s)
        start_s, times = max(parts, key=lambda part: goal.slo.judge(part[1]).strain)
        text += (
            f" in the window that starts {duration(start_s)} in and holds "
            f"{plural(len(times.ttft), 'request')}"
        )
    first = failed[0][0]
    limit_ms = dict(
        first.limits_ms if isinstance(first, ShareWithin) else [(first.metric, first.limit_ms)]
    ).get("ttft")
    if limit_ms and (slow := design.alone.ttft > limit_ms).any():
        typical = int(np.median(traffic.prompts[slow]))
        text += (
            f". Reading the prompt alone takes over {time_of(limit_ms)} for "
            f"{plural(int(slow.sum()), 'request')}, "
            f"with a median length of {typical:,} tokens"
        )
    return text + ". More replicas cannot help; a faster card, or a profile of more cards, can."


def _searched_in_vain(base: Design, designs: list[Design]) -> str:
    tried = [(design, size, found) for design in designs for size, found in design.tried.items()]
    design, size, found = min(tried, key=lambda each: (each[2].overloaded, each[2].strain))
    values = ", ".join(f"{check.target} {check.shown()}" for check in found.checks)
    remedy = (
        "Raise --max-replicas."
        if base.most == base.max_replicas
        else "The targets need cache hits or idle replicas that these routers do not find."
    )
    return (
        f"Sizes up to {base.most:,} were searched. The closest was {plural(size, 'replica')} behind "
        f"{design.deployment.router}, {'overloaded and ' if found.overloaded else ''}with {values}. {remedy}"
    )
