"""What could make an answer wrong, said beside it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from analysis.cache.blocks import Array
from replay.planning.choose import OVER_CONTEXT
from replay.planning.plan import Plan
from replay.planning.turns import session_notes
from traceio.common.words import derivation, duration, plural
from tracesim.planning.designs import Design
from tracesim.planning.question import PlanQuestion
from tracesim.planning.trial import windows
from tracesim.slo import Times

_LIFETIMES = 20  # of a slow request, which a trace must last for its start and end not to matter
_BEYOND = 5  # requests past a percentile, for it to be more than chance
_SESSION_LIVES = 3
_NEAR_FLOOR = 0.9
_MUCH_FASTER = 1.5
_LONGER = 1.1  # from which a difference in the paid time is worth a note


def of_trace(design: Design, question: PlanQuestion) -> Iterator[str]:
    plan, demand = design.offer.plan, design.demand
    facts, trace = plan.facts, plan.workload.trace
    if trace.synthetic:
        yield "The trace is synthetic."
    if trace.derived:
        yield derivation(trace.derived)
    if long := facts.skipped.get(OVER_CONTEXT):
        treated = "left out" if question.over_context == "exclude" else "counted as misses"
        yield (
            f"Past the context of {design.deployment.context:,} tokens, and {treated}: "
            f"{plural(long, 'request')}. "
            "No fleet here serves them, or has room set aside for them."
        )
    if others := [f"{why}: {rows:,}" for why, rows in facts.skipped.items() if why != OVER_CONTEXT]:
        yield f"Rows that cannot be simulated are left out ({', '.join(others)}), so the real load is higher."
    if cut := facts.clipped + facts.capped:
        yield (
            f"Lengths were cut in {plural(cut, 'case')} (--over-context, --max-output), which lightens the "
            "load."
        )
    if changes := list(_changes(plan)):
        yield f"The plan and its cost are for the trace as chosen and timed here: {'; '.join(changes)}."
    if facts.without_block_ids == facts.requests:
        yield "The trace has no block ids, so no prompt hits the cache. With shared prefixes, less may do."
    if len(demand) > 1 and (tied := float((np.diff(demand.at_s) == 0).mean())) > 0.5:
        yield (
            f"{tied:.0%} of requests arrive at the same instant as the one before. If the log rounds its "
            "times, "
            "these bursts are not real, and a smaller fleet may do."
        )
    yield from design.offer.notes


def _changes(plan: Plan) -> Iterator[str]:
    facts, trace = plan.facts, plan.workload.trace
    yield from trace.selection
    if facts.rows < trace.num_requests:
        yield f"{facts.rows:,} of {plural(trace.num_requests, 'row')}"
    if facts.capped_gaps:
        yield f"{plural(facts.capped_gaps, 'idle gap')} shortened"
    if facts.speed not in (None, 1):
        yield f"speed {facts.speed:g}"
    if facts.sessions and facts.sessions.rate:
        yield f"session rate {facts.sessions.rate:g}"


def of_profiles(bases: list[Design], best: Design, question: PlanQuestion) -> Iterator[str]:
    for base, stated in zip(bases, question.each("gpus_per_replica"), strict=True):
        profile, name = base.deployment.measured, base.offer.name
        if not (stated or profile.gpus):
            yield (
                f"{name} does not say how many GPUs a replica has. One is assumed; --gpus-per-replica sets "
                "it."
            )
        if base.deployment.context > profile.limits.max_model_len:
            yield (
                f"{name} was measured with a context of {profile.limits.max_model_len:,}. Check that the "
                "model takes more."
            )
        if not base.floor.meets and len(bases) > 1:
            yield f"With {name}, no fleet meets the targets."
        if base.offer is not best.offer:
            yield from (f"The profile {name} warns: {warning}" for warning in profile.warnings)
    measured = [base.deployment.measured for base in bases]
    if len({profile.model for profile in measured}) > 1:
        yield "The profiles are of different models, and the plan knows nothing of their quality."
    if len({profile.hardware for profile in measured}) > 1 and len({base.offer.price for base in bases}) == 1:
        yield (
            "Different cards are compared by their number. Give a --gpu-price for each profile to compare "
            "cost."
        )


def of_answer(best: Design, replicas: int, served: Times) -> Iterator[str]:
    goal, duration_s = best.goal, best.offer.duration_s
    slow_s = _slow_s(served)
    if duration_s < _LIFETIMES * slow_s:
        yield (
            f"The trace lasts {duration(duration_s)}, and a slow request {duration(slow_s)}. The fleet "
            "starts empty "
            "and has little time to fill, so the same load kept up may need more. Plan on a longer trace."
        )
    if best.offer.price and (paid_s := best.paid_s(replicas)) > _LONGER * duration_s:
        yield (
            f"The cost is for the {duration(paid_s)} that this fleet takes, and not for the trace's "
            f"{duration(duration_s)}."
        )
    fewest = max(target.fewest for target in goal.slo.targets)
    counts = [len(times.ttft) for _, times in windows(best.demand, served, goal.window_s)]
    if goal.window_s and (thin := sum(count < fewest for count in counts)):
        yield (
            f"In {thin:,} of {plural(len(counts), 'window')} there are under {fewest:,} requests, so the "
            "slowest one "
            "all but decides there. A longer --window is steadier."
        )
    elif sum(counts) < _BEYOND * fewest:
        yield (
            f"With {plural(sum(counts), 'request')}, a handful decide the targets. Another day may need "
            "another fleet."
        )
    if replicas > 1 and best.floor.strain > _NEAR_FLOOR:
        yield (
            f"A request alone already takes {best.floor.strain:.0%} of a limit. So near it, a slightly "
            "looser "
            "target can save many replicas."
        )
    if worse := [
        str(size) for size, found in sorted(best.tried.items()) if size > replicas and not found.meets
    ]:
        yield f"More is not always better here: the targets are missed with {' or '.join(worse)} replicas."
    if lucky := [size for size, found in best.tried.items() if size < replicas and found.strain <= 1]:
        yield (
            f"With {plural(min(lucky), 'replica')} the limits are kept, but the queue grows for as long as "
            "requests "
            "come. --allow-backlog accepts that, as for a batch job."
        )
    if not goal.window_s and duration_s >= 2 * 3600:
        hours = [goal.slo.judge(times).meets for _, times in windows(best.demand, served, 3600)]
        if not all(hours):
            yield (
                f"The targets hold over the whole trace, but not in {hours.count(False):,} of its "
                f"{len(hours):,} "
                "hours. --window 1h plans for every hour."
            )


def of_growth(best: Design, served: Times, speed: float) -> Iterator[str]:
    """A faster clock also shortens the trace, until the caches hold all of it at once."""
    short_s = best.offer.duration_s / speed
    if speed >= _MUCH_FASTER and short_s < _LIFETIMES * _slow_s(served):
        yield (
            f"At {speed:g} times the speed the trace lasts only {duration(short_s)}, so the room for growth "
            "may be far smaller than it seems. A longer trace settles it."
        )


def _slow_s(served: Times) -> float:
    return float(np.quantile(served.latency, 0.9)) / 1000


def of_turns(best: Design, served: Times, sent_s: Array) -> Iterator[str]:
    if (turns := best.demand.traffic.turns) is None:
        return
    yield from session_notes(best.offer.plan.facts)
    ends_s = np.zeros(len(turns.start_s))
    np.maximum.at(ends_s, turns.session, sent_s + served.latency / 1000)
    session_s = float(np.median((ends_s - turns.start_s)[turns.session]))
    yield (
        f"Turns wait for replies, so a slower fleet gets its requests later. Here a typical request's "
        f"session lasts {duration(session_s)}. --turns clock keeps the trace's times."
    )
    if (starts_s := float(turns.start_s[-1])) < _SESSION_LIVES * session_s:
        yield (
            f"Sessions start for only {duration(starts_s)}, so fewer are open at once than if they kept "
            "coming. The same rate kept up may need many more replicas. Plan on more sessions."
        )
    rated = (sessions := best.offer.plan.facts.sessions) and sessions.rate
    if rated and best.offer.price and (all_s := best.offer.duration_s) > _LONGER * starts_s:
        yield (
            f"The cost includes the {duration(all_s - starts_s)} after the last session starts, in which the "
            "fleet runs empty. If sessions kept coming, a token would cost less."
        )
