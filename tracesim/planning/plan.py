"""`plan` from end to end: read the demand, search, test the answer's margins, and write the folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from analysis.cache.blocks import Array
from replay.planning.plan import concurrency_for
from replay.store.folder import claim_new
from traceio.common.atomic import replacing
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_filled
from traceio.common.words import plural
from traceio.reading import read
from traceio.trace import Trace
from tracesim.planning import cautions, checking, choosing, margins, unmet
from tracesim.planning.answer import PlanRecord, Uncertainty
from tracesim.planning.demand import PlanDemand
from tracesim.planning.designs import Design, Offer, Trials
from tracesim.planning.page import write_plan_page
from tracesim.planning.question import Named, PlanQuestion
from tracesim.planning.telling import text_of
from tracesim.planning.trial import times_alone, times_of
from tracesim.simulation.outcome import Finished
from tracesim.simulation.simulate import Simulator, run_deployment
from tracesim.slo import Slo, Times, Written

_MOST_WINDOWS = 20_000
_MOST_PROFILES = 16


class FleetPlan(PlanRecord, frozen=True, kw_only=True):
    """It prints as the command does, and `summary` is what `--json` gives."""

    @property
    def summary(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def __repr__(self) -> str:
        return text_of(self)


def plan(
    trace: Any,
    *,
    profile: Named | Sequence[Named],
    slo: Slo | Written,
    out: str | os.PathLike[str] | None = None,
    shared_ids: bool = False,
    ray: str | None = None,
    **options: Any,
) -> FleetPlan:
    """Find the smallest fleet that meets `slo` on a `Trace`, or on anything that `traceio.read` takes.

    `options` are the command's: `window`, `router`, `gpu_price`, `gpus_per_replica`, `max_replicas`,
    `step_error`, `over_context` and `allow_backlog`, and those of `simulate` for a replica and for the load.
    A batch limit that is given is not searched. `out` is the folder for the page and plan.json.
    With `ray`, the address of a Ray cluster, the fleets are simulated there.
    """
    given = {name: value for name, value in options.items() if value is not None}
    own = {
        field.name: given.pop(field.name)
        for field in fields(PlanQuestion)
        if field.name in given.keys() - {"options"}
    }
    question = PlanQuestion(profile=profile, slo=slo, options=given, **own)
    folder = claim_new(out)
    refuse_filled(folder)
    trace = read(trace, shared_ids=shared_ids, ray=ray)
    simulators = _simulators(trace, question)
    if concurrency_for(trace, simulators[0].settings):
        lack = "no clock that its sessions share" if trace.timed else "no times"
        raise TraceError(
            f"{trace.name} has {lack}, so it has no load to plan for. Give a log with arrivals, or "
            "--session-rate for the sessions that start each second."
        )
    prepared = _prepared(simulators, question)
    with progress("Planning", None, "fleets simulated") as advance:
        trials = Trials(max(len(demand) for _, demand in prepared), advance, ray)
        bases = []
        for simulator, (offer, demand) in zip(simulators, prepared, strict=True):
            alone = times_alone(demand, simulator.deployment, offer.cached)
            base = Design(
                offer, simulator.deployment, demand, alone, question.goal, question.max_replicas, trials
            )
            bases.append(choosing.within_reach(base))
        answer = _answer(bases, question, simulators[0], folder)
    write_plan_page(answer, folder)
    with replacing(folder / "plan.json") as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(answer)) + b"\n")
    return answer


def _simulators(trace: Trace, question: PlanQuestion) -> list[Simulator]:
    if len(question.profiles) > _MOST_PROFILES:
        raise TraceError(f"A plan compares at most {_MOST_PROFILES} profiles. Plan them in groups.")
    options = question.options | {"over_context": "clip" if question.over_context == "clip" else "skip"}
    found = [
        Simulator.of(trace, each, question.tokenizer, options, lambda _: None) for each in question.profiles
    ]
    for each, gpus in zip(found, question.each("gpus_per_replica"), strict=True):
        if gpus and (measured := each.deployment.measured.gpus) not in (None, gpus):
            raise TraceError(
                f"{each.deployment.name} was measured on {plural(measured or 0, 'GPU')}, and its times "
                f"do not hold for {gpus}. Leave --gpus-per-replica out, or calibrate a server of that size."
            )
    context = min(each.deployment.context for each in found)
    if question.over_context == "skip" or all(each.deployment.context == context for each in found):
        return found
    # Or the shortest context would win by being spared the hardest requests.
    return [replace(each, deployment=replace(each.deployment, max_model_len=context)) for each in found]


def _prepared(simulators: list[Simulator], question: PlanQuestion) -> list[tuple[Offer, PlanDemand]]:
    """Profiles that would be sent the same requests share one reading of the trace."""
    known: dict[object, tuple[Offer, PlanDemand]] = {}
    prepared: list[tuple[Offer, PlanDemand]] = []
    for simulator, price, gpus in zip(
        simulators, question.each("gpu_price"), question.each("gpus_per_replica"), strict=True
    ):
        deployment = simulator.deployment
        key = (deployment.measured.model, deployment.context, deployment.limits.block_size)
        if key not in known:
            known[key] = _read(simulator, question)
        offer, demand = known[key]
        taken = any(other.name == deployment.name for other, _ in prepared)
        name = f"{deployment.name} ({len(prepared) + 1})" if taken else deployment.name
        prepared.append(
            (replace(offer, name=name, price=price, gpus=gpus or deployment.measured.gpus or 1), demand)
        )
    return prepared


def _read(simulator: Simulator, question: PlanQuestion) -> tuple[Offer, PlanDemand]:
    sent, traffic, notes = simulator.prepare()
    demand, window_s = PlanDemand.of(sent, traffic), question.goal.window_s
    if window_s and (count := len(demand.periods(window_s))) > _MOST_WINDOWS:
        raise TraceError(
            f"--window makes {count:,} windows, and the most is {_MOST_WINDOWS:,}. Give a longer one."
        )
    offer = Offer(simulator.deployment.name, 1, None, sent, demand.best_cached(), notes)
    return offer, demand.without_long() if question.over_context == "exclude" else demand


def _answer(bases: list[Design], question: PlanQuestion, simulator: Simulator, folder: Path) -> FleetPlan:
    trace = simulator.trace
    routers = {base: question.routers or choosing.routers_for(base) for base in bases}
    designs = [
        each for base in bases if base.floor.meets for each in choosing.designs_of(base, routers[base])
    ]
    best = choosing.best_of(designs) if designs else min(bases, key=lambda base: base.floor.strain)
    if best.replicas:
        choosing.confirm(best)
        found = _with_fleet(best, best.replicas, designs, question, simulator, folder)
    else:
        found = {
            "reason": unmet.reason(best, designs),
            "nearest": None if designs else unmet.nearest(best, routers[best]),
            "notes": [f"The profile warns: {warning}" for warning in best.deployment.measured.warnings],
        }
    found["notes"] = [
        *cautions.of_trace(best, question),
        *cautions.of_profiles(bases, best, question),
        *found["notes"],
    ]
    return FleetPlan(
        trace=trace.name,
        synthetic=trace.synthetic,
        derived=trace.derived,
        slo=str(question.goal.slo),
        window_s=question.goal.window_s,
        duration_s=best.offer.duration_s,
        requests=len(best.demand),
        tokens=best.offer.tokens,
        skipped=best.offer.plan.facts.skipped,
        floor=best.floor.checks,
        candidates=[candidate for design in designs for candidate in design.candidates()],
        path=str(folder),
        **found,
    )


def _with_fleet(
    best: Design,
    replicas: int,
    designs: list[Design],
    question: PlanQuestion,
    simulator: Simulator,
    folder: Path,
) -> dict[str, Any]:
    error = (
        margins.step_error(best.deployment.measured) if question.step_error is None else question.step_error
    )
    jobs: list[Callable[[], Any]] = [
        partial(choosing.with_tier, best),
        partial(margins.needed_with, best, 1 + error),
        partial(margins.needed_with, best, 1 - error),
        partial(margins.growth, best, replicas),
        partial(_looked_at, best, replicas),
    ]
    tier, slower, faster, growth, (served, sent_s, notes) = best.trials.map(lambda job: job(), jobs)
    hours = margins.by_hour(best, replicas, sent_s)
    notes[:0] = cautions.of_growth(best, served, growth.meets_at)
    if best.scouted:
        notes.append(
            "The trace is large, so the replicas for slower and faster steps are estimated from a sample of "
            "its periods, which also chose the limits to try. Each fleet shown was simulated on all of it."
        )
    if not hours:
        notes.append(
            f"Replicas by the hour are given for up to {margins.MOST_HOURS:,} hours. Use --since and --until."
        )
    others = [*choosing.runners_up(best, designs), *([tier] if tier else [])]
    return msgspec.structs.asdict(best.setup(replicas)) | {
        "runners_up": [each.setup(each.replicas) for each in sorted(others, key=lambda each: each.rank)],
        "uncertainty": Uncertainty(error, faster, slower),
        "growth": growth,
        "by_hour": hours,
        "autoscaling": margins.autoscaling(best, replicas, hours, float(sent_s.max())),
        "hardest": checking.write_stretch(best, replicas, served, simulator, folder),
        "commands": checking.commands(best, replicas, simulator, folder),
        "notes": notes,
    }


def _looked_at(best: Design, replicas: int) -> tuple[Times, Array, list[str]]:
    """Run the answer once more, for its times, its sendings and for all that `simulate` would say of it."""
    deployment = best.sized(replicas)
    fleet = run_deployment(best.demand.traffic, deployment, None, quiet=True)
    served = times_of(fleet)
    said, *more = Finished.of(best.offer.plan, deployment, fleet).notes()
    tokens = deployment.limits.kv_blocks * deployment.limits.block_size
    cache = f" Check that vLLM reports a KV cache of at least {tokens:,} tokens."
    sent_s = fleet.requests["sent_s"].copy()
    notes = [*cautions.of_answer(best, replicas, served), *cautions.of_turns(best, served, sent_s)]
    return served, sent_s, [*notes, *more, said + cache]
