"""`simulate` from end to end: plan as a replay would, run the fleet, and write the run folder."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from replay.planning.bodies import Prompts
from replay.planning.choose import choose
from replay.planning.fleet_notes import mapping_notes, routing_notes
from replay.planning.plan import Plan, concurrency_for, make_plan
from replay.planning.settings import Settings
from replay.planning.workload import Workload
from replay.report.terminal import plan_text
from replay.results.facts import RunFacts, trace_facts
from replay.store import folder
from replay.store.folder import Run
from replay.writing import write_run
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.reading import read
from traceio.trace import Condition, Trace
from tracesim.engine.fleet import Traffic, run_fleet
from tracesim.engine.state import DONE, Fleet
from tracesim.profile import Profile
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.outcome import Finished
from tracesim.simulation.traffic import settle_lengths, traffic_of
from tracesim.steptime import costs_of, rules_of

OF_REPLAY = (
    "all",
    "limit",
    "speed",
    "concurrency",
    "turns",
    "session_rate",
    "max_gap",
    "max_output",
    "over_context",
    "thinking",
    "goodput",
)
_SAMPLE = "This is a sample of the trace, with less load than the whole. The figures are for the sample."
_MOST_THREADS = 8
_MARGIN = 1.1  # the formula is smooth, so a step just past the covered range is as good as one inside


def simulate(
    trace: Any,
    *,
    profile: Profile | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    shared_ids: bool = False,
    **options: Any,
) -> Run:
    """Simulate a `Trace`, or anything that `traceio.read` takes, and give the stored run.

    `options` are the command's. For the fleet: `replicas`, `router`, `kv_blocks`, `max_model_len`,
    `max_num_seqs`, `max_num_batched_tokens`, `async_scheduling`, `prefix_caching`, `offload_size`,
    `offload_bandwidth` and `kv_model`. For rows and load, as in `replay.run`: `all`, `limit`, `speed`,
    `concurrency`, `turns`, `session_rate`, `max_gap`, `max_output`, `over_context`, `thinking` and `goodput`.
    """
    return Simulator.of(read(trace, shared_ids=shared_ids), profile, tokenizer, options, note).run(out)


@dataclass(frozen=True)
class Simulator:
    """`tokenizer` is for rows with their own text, and `show` prints the plan."""

    trace: Trace
    deployment: Deployment
    settings: Settings
    tokenizer: str | None
    show: Callable[[str], None]
    trust_remote_code: bool = False

    @classmethod
    def of(
        cls,
        trace: Trace,
        profile: Profile | str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None,
        options: dict[str, Any],
        show: Callable[[str], None],
    ) -> Simulator:
        of_fleet = {field.name for field in fields(Deployment)}
        if unknown := options.keys() - of_fleet - {*OF_REPLAY}:
            raise TraceError(
                f"The simulator does not model {min(unknown)}. It takes {', '.join(sorted(of_fleet))}."
            )
        given = {name: value for name, value in options.items() if value is not None}
        deployment = Deployment(
            profile=profile, **{name: given.pop(name) for name in given.keys() & of_fleet}
        )
        given = {"max_gap": math.inf} | given | {"all": given.get("all") or "limit" not in given}
        return cls(trace, deployment, Settings(**given), os.fspath(tokenizer) if tokenizer else None, show)

    def run(self, out: str | os.PathLike[str] | None, outputs: pl.Series | None = None) -> Run:
        """`outputs` are the lengths that a real run found, with one for each chosen row."""
        path = folder.claim_new(out)
        refuse_source(self.trace.files, *(path / name for name in folder.FILES))
        began, deployment = datetime.now(UTC), self.deployment
        plan, traffic, notes = self.prepare(outputs)
        finished = Finished.of(plan, deployment, run_deployment(traffic, deployment, plan.facts.concurrency))
        del traffic
        return self.store(path, finished, notes, began)

    def store(self, path: Path, finished: Finished, notes: list[str], began: datetime) -> Run:
        plan, deployment = finished.plan, self.deployment
        facts = RunFacts(
            trace=trace_facts(self.trace),
            plan=plan.facts,
            server=deployment.server(),
            started_at=began.isoformat(timespec="seconds"),
            duration_s=finished.duration_s,
            settings=self.settings,
            trace_offset=plan.trace_offset(),
            simulation=finished.facts(),
            gaps=finished.gaps,
            notes=[*finished.notes(), *notes, *routing_notes(plan, deployment.router, deployment.replicas)],
        )
        return write_run(path, finished.batches(), facts)

    def prepare(self, outputs: pl.Series | None = None) -> tuple[Plan, Traffic, list[str]]:
        """What is sent, and notes on it. It suits any fleet with the same model, context and block size."""
        name = self.tokenizer or self.deployment.measured.model
        prompts = Prompts(self.settings, self.trace.block_size or 1, name, self.trust_remote_code)
        if self.tokenizer and prompts.tokenizer.problem and outputs is None:
            raise TraceError(f"No tokenizer could be loaded for {name!r}. Give a Hub name or a folder.")
        plan, notes = self._plan(prompts, outputs)
        if outputs is None:  # a replay has chosen its own rows
            notes += [_SAMPLE] if Condition.SAMPLE in self.trace.selected_by else []
            notes += mapping_notes(self.trace, plan, None, self.deployment.measured.model)
        return plan, traffic_of(plan, prompts, self.deployment.limits.block_size, outputs), notes

    def _plan(self, prompts: Prompts, outputs: pl.Series | None) -> tuple[Plan, list[str]]:
        trace, settings = self.trace, self.settings
        concurrency = concurrency_for(trace, settings)
        with Workload(trace, choose(trace, settings), prompts.inspect, keep=False) as workload:
            if outputs is not None:
                lacking = pl.col("output_tokens").fill_null(0) <= 0
                workload.lengths = workload.lengths.with_columns(
                    output_tokens=pl.when(lacking).then(outputs).otherwise("output_tokens")
                )
            notes = settle_lengths(workload, settings)
            overhead = 0 if workload.lengths["own_prompt"].all() else prompts.overhead
            plan = make_plan(workload, settings, concurrency, self.deployment.context, overhead)
        self.show(plan_text(trace, plan.facts, settings, list(self.deployment.describe()), None))
        return plan, notes


def run_deployment(
    traffic: Traffic, deployment: Deployment, concurrency: int | None, quiet: bool = False
) -> Fleet:
    """A `quiet` run is one of many, so it shows no progress and keeps to one core."""
    profile, limits, seen = deployment.measured, deployment.limits, 0
    rules = rules_of(limits, concurrency)._replace(
        offload_blocks=deployment.offload_blocks, load_block_s=deployment.load_block_s
    )
    seqs, tokens, context, length = (int(most * _MARGIN) for most in msgspec.structs.astuple(profile.covered))
    with progress("Simulating", len(traffic.prompts), "requests") as advance:

        def watch(fleet: Fleet) -> None:
            nonlocal seen
            done = int((fleet.requests["status"][::64] == DONE).sum()) * 64
            advance(min(done, len(fleet.requests)) - seen)
            seen = min(done, len(fleet.requests))

        costs, covered = costs_of(profile.step_time, limits), (seqs, tokens, context, length)
        return run_fleet(
            traffic,
            rules,
            costs,
            limits.block_size,
            deployment.replicas,
            covered,
            watch=None if quiet else watch,
            router=deployment.router,
            threads=1 if quiet else min(pl.thread_pool_size(), _MOST_THREADS),
        )
