"""Which designs are tried: each profile with each router, then other batch limits for its best router."""

from __future__ import annotations

import math
from dataclasses import replace

from analysis.cache import sizes
from analysis.routing.rules import ROUTERS
from tracesim.planning.designs import Design
from tracesim.simulation.deployment import Deployment

_LIMITS = {
    "max_num_batched_tokens": (512, 1024, 2048, 4096, 8192, 16_384),
    "max_num_seqs": (8, 16, 32, 64, 128, 256, 512, 1024),
}
_CHUNKING_GAIN = 1.1  # the most that another size of step speeds up a prompt alone
_TIER_GIB = 128  # for each GPU
_LEAST_REUSE = 0.01


def routers_for(base: Design) -> list[str]:
    """Simplest first, less those that this trace gives nothing to go by."""
    facts = base.offer.plan.facts
    has_sessions = facts.sessions is not None and facts.sessions.sessions < facts.requests
    useful = {"session": has_sessions, "cache-aware": _reuse(base) > 0}
    return [router for router in ROUTERS if useful.get(router, True)]


def within_reach(base: Design) -> Design:
    """The design itself, unless only another size of step brings its floor within the targets."""
    if base.floor.meets or base.floor.strain > _CHUNKING_GAIN or base.deployment.max_num_batched_tokens:
        return base
    others = (
        base.on(replace(base.deployment, max_num_batched_tokens=size))
        for size in _token_limits(base.deployment)
    )
    return next((other for other in others if other.floor.meets), base)


def designs_of(base: Design, routers: list[str]) -> list[Design]:
    """All that were tried for one profile. The first has the limits that were asked for."""
    first, *others = designs = [base.varied(router=name) for name in routers]
    if first.scout():
        base.trials.map(lambda design: design.scout(first), others)
        base.trials.map(Design.search, designs[::-1])  # the slowest to simulate go first
    else:
        first.search()
        base.trials.map(lambda design: design.search(first), others)
    plain = tuned = min(designs, key=_promise)
    for limit in _LIMITS:
        designs += _tuned(tuned, limit)
        tuned = min(designs, key=_promise) if best_of(designs).rank < plain.rank else plain
    if size := tuned.replicas if tuned is not plain else None:
        others = [tuned.varied(router=name) for name in routers if name != tuned.deployment.router]
        designs += _searched_if_they_meet(size, tuned, others)
    return designs


def best_of(designs: list[Design]) -> Design:
    """Among equals: the profile's own limits, and then the simplest router."""

    def order(design: Design) -> tuple[float, int, int]:
        deployment = design.deployment
        changed = sum(getattr(deployment, limit) is not None for limit in _LIMITS)
        return design.rank, changed, ROUTERS.index(deployment.router)

    return min(designs, key=order)


def runners_up(best: Design, designs: list[Design]) -> list[Design]:
    """For each profile, every router as it comes, and the best with other limits if that saves anything."""
    shown: list[Design] = []
    for offer in dict.fromkeys(design.offer for design in designs):
        own = [design for design in designs if design.offer is offer]
        plain = [design for design in own if design.deployment.limits == own[0].deployment.limits]
        plain = plain[:1] if plain[0].replicas == 1 else plain  # one replica needs no router
        shown += dict.fromkeys([*plain, best_of(own)])
    return [design for design in shown if design is not best]


def confirm(best: Design) -> None:
    """Look longer below the answer, and at the two sizes above it. For a large demand, at one."""
    reach = 1 if best.scouted else 2

    def look_around(size: int) -> None:
        best.trials.map(best.outcome, range(max(size - reach, 1), min(size + reach, best.max_replicas) + 1))

    look_around(best.replicas or 0)
    look_around(best.search(best, patient=True).replicas or 0)


def with_tier(best: Design) -> Design | None:
    """The answer with a CPU tier, where it has none and its caches miss prefixes that come again.

    For a large demand, only if its scout does with less.
    """
    deployment = best.deployment
    if deployment.offload_size or not sizes.built_in(deployment.measured.model) or not best.replicas:
        return None
    if _reuse(best) - best.tried[best.replicas].hit_rate < _LEAST_REUSE:
        return None
    design = best.varied(offload_size=f"{_TIER_GIB * best.offer.gpus}GiB")
    return None if best.scouted and design.scout(best) >= best.scouted else design.search(best)


def _reuse(design: Design) -> float:
    on = design.deployment.limits.prefix_caching
    return float(design.offer.cached.sum() / design.demand.traffic.prompts.sum()) if on else 0.0


def _tuned(best: Design, limit: str) -> list[Design]:
    """Other values of a limit that the user left open. Each is searched if it passes with a replica less."""
    deployment, fewer = best.deployment, best.replicas - 1 if best.replicas else best.most
    if getattr(deployment, limit) is not None or not fewer:
        return []
    reached = best.outcome(fewer).most_seqs
    values = _seq_limits(deployment, reached) if limit == "max_num_seqs" else _token_limits(deployment)
    return _searched_if_they_meet(fewer, best, [best.varied(**{limit: value}) for value in values])


def _searched_if_they_meet(size: int, like: Design, designs: list[Design]) -> list[Design]:
    """Of a large demand's designs, only the one that the scout favours, if it is expected to meet."""
    if (scout := like.demand.scout) and like.scouted and designs:
        at = max(like.scouted + size - (like.replicas or like.scouted), 1)
        seen = like.trials.map(lambda each: each.trials.run(scout, each.sized(at), each.goal), designs)
        found, favourite = min(zip(seen, designs, strict=True), key=lambda pair: pair[0].strain)
        return [favourite.search(like)] if found.meets else []
    return like.trials.map(lambda each: each.search(like) if each.outcome(size).meets else each, designs)


def _promise(design: Design) -> tuple[float, float]:
    """The smallest first, and among those the nearest to doing with less."""
    below = design.tried.get((design.replicas or design.most + 1) - 1)
    return design.rank, below.strain if below else math.inf


def _token_limits(deployment: Deployment) -> list[int]:
    """Within what the profile measured, largest first."""
    limits, most = deployment.limits, deployment.measured.covered.tokens
    usual = reversed(_LIMITS["max_num_batched_tokens"])
    return [
        size
        for size in usual
        if limits.max_num_seqs <= size <= most and size != limits.max_num_batched_tokens
    ]


def _seq_limits(deployment: Deployment, reached: int) -> list[int]:
    """The next two that would bind, and the next larger one if the present limit does."""
    limits = deployment.limits
    most = min(deployment.measured.covered.sequences + 1, limits.max_num_batched_tokens)
    higher = [size for size in _LIMITS["max_num_seqs"] if reached == limits.max_num_seqs < size <= most]
    return [*higher[:1], *[size for size in reversed(_LIMITS["max_num_seqs"]) if size < reached][:2]]
