"""The hardest stretch of the trace, and the commands that try the answer on real servers."""

from __future__ import annotations

import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from replay.backends.engine import usual_share
from traceio import stored
from traceio.common.words import instant
from tracesim.planning.answer import Commands, Stretch
from tracesim.planning.demand import PlanDemand
from tracesim.planning.designs import Design
from tracesim.planning.trial import Goal
from tracesim.profile import Profile, flag_of
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.simulate import Simulator
from tracesim.slo import Times

STRETCH_FILE, PROFILE_FILE = "hardest.parquet", "profile.json"
_STRETCH_S, _STRIDE_S = 300, 60  # stretches overlap, or one that ends in a peak would cut it in two
_OF_FLEET = (
    "kv_blocks",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "offload_size",
    "offload_bandwidth",
    "kv_model",
)


def write_stretch(best: Design, replicas: int, served: Times, simulator: Simulator, folder: Path) -> Stretch:
    """As a trace of its own, so that the commands need none of the options that read the source.

    The checks are of that file. Sessions that start at a set rate have no clock to cut by, and stay whole.
    """
    plan, settings, deployment = best.offer.plan, simulator.settings, best.sized(replicas)
    trace, from_s, to_s = plan.workload.trace, 0.0, best.offer.duration_s
    if not settings.session_rate:
        from_s = _hardest(best, served)
        to_s, rows = min(from_s + _STRETCH_S, to_s), best.demand.rows(from_s, from_s + _STRETCH_S)
        arrivals = plan.workload.lengths["arrival"].filter(plan.to_send())[rows]
        since, until = (instant(ns, trace.relative_clock) for ns in (arrivals[0], arrivals[-1] + 1))
        trace, settings = trace.select(since=since, until=until), replace(settings, limit=None, all=True)
    stored.convert(trace, file := folder / STRETCH_FILE)
    if isinstance(deployment.profile, Profile):
        deployment.profile.save(folder / PROFILE_FILE)
    written = stored.restore(stored.scan(file), stored.read_facts(file) or {})
    stretch = replace(simulator, trace=written, deployment=deployment, settings=settings)
    demand = PlanDemand.of(*stretch.prepare()[:2]).without_long()
    return Stretch(from_s, to_s, len(demand), best.trials.run(demand, deployment, Goal(best.goal.slo)).checks)


def _hardest(best: Design, served: Times) -> float:
    """The start of the five minutes with the worst times, of those with half the requests of the busiest.

    Otherwise one long prompt in a quiet night would win, and test no fleet. The first minute is not judged,
    as its times may come from a queue that formed before it, which a replay would lack.
    """
    at_s, minutes = best.demand.at_s, np.array(best.demand.periods(_STRIDE_S))
    latest = max(minutes[-1] + _STRIDE_S - _STRETCH_S, 0)
    starts = np.unique((minutes[:, None] - np.arange(0, _STRETCH_S, _STRIDE_S)).clip(0, latest))
    firsts, warm, stops = np.searchsorted(at_s, [starts, starts + _STRIDE_S, starts + _STRETCH_S])
    judged = np.where((firsts > 0) & (warm < stops), warm, firsts)
    busy = np.flatnonzero(2 * (stops - firsts) >= (stops - firsts).max())

    def hardness(place: int) -> tuple[float, int, int]:
        times = served.take(slice(judged[place], stops[place]))
        return best.goal.slo.judge(times).strain, len(times.ttft), place

    return float(starts[max(busy.tolist(), key=hardness)])


def commands(best: Design, replicas: int, simulator: Simulator, folder: Path) -> Commands:
    deployment, settings = best.sized(replicas), simulator.settings
    if isinstance(deployment.profile, Profile):
        deployment = replace(deployment, profile=folder / PROFILE_FILE)
    load = _flags(limit=settings.limit) if settings.session_rate and settings.limit else ["--all"]
    load += _flags(
        **{name: getattr(settings, name) for name in ("speed", "turns", "session_rate", "max_output")},
        tokenizer=simulator.tokenizer,
        max_gap=f"{settings.max_gap:g}",
        over_context="clip" if settings.over_context == "clip" else None,
    )
    load += _switch("thinking", settings.thinking)
    load += _flags(router=deployment.router if replicas > 1 else None)
    fleet = _flags(
        profile=deployment.name, replicas=replicas, **{name: getattr(deployment, name) for name in _OF_FLEET}
    )
    fleet += _switch("prefix-caching", deployment.prefix_caching) + _switch(
        "async-scheduling", deployment.async_scheduling
    )
    trace, real, simulated = (str(folder / name) for name in (STRETCH_FILE, "real", "simulated"))
    urls = "--url http://HOST:8000" if replicas == 1 else f"--url=http://HOST{{1..{replicas}}}:8000"
    return Commands(
        serve=shlex.join(_serve(deployment, best.offer.gpus)),
        replay=f"{shlex.join(['datasys-trace', 'replay', trace, *load, '-o', real])} {urls}",
        simulate=shlex.join(["datasys-trace", "simulate", trace, *fleet, *load, "-o", simulated]),
        compare=shlex.join(["datasys-trace", "compare", real, simulated]),
    )


def _serve(deployment: Deployment, gpus: int) -> list[str]:
    """A profile that names its card's size is taken to be of a server that we started, with that memory."""
    limits, card = deployment.limits, re.search(r"(\d{1,4}) ?Gi?B", deployment.measured.hardware or "")
    tier_gib = deployment.offload_blocks * deployment.load_block_s * deployment.gb_per_s * 1e9 / 2**30
    words = _flags(
        tensor_parallel_size=gpus if gpus > 1 else None,
        gpu_memory_utilization=usual_share(int(card[1]) * 2**30) if card else None,
        max_model_len=deployment.context,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        block_size=limits.block_size if limits.block_size != 16 else None,
        kv_offloading_size=math.ceil(round(tier_gib, 3)) or None,
    )
    unusual = {
        "--no-enable-prefix-caching": limits.prefix_caching,
        "--no-async-scheduling": limits.async_scheduling,
        "--enforce-eager": limits.cuda_graphs,
    }
    words += [flag for flag, usual in unusual.items() if not usual]
    return ["vllm", "serve", deployment.measured.model, *words, "--enable-prompt-tokens-details"]


def _flags(**values: object) -> list[str]:
    return [
        word for name, value in values.items() if value is not None for word in (flag_of(name), str(value))
    ]


def _switch(name: str, value: bool | None) -> list[str]:
    return [] if value is None else [f"--{name}" if value else f"--no-{name}"]
