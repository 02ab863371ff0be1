"""A finished fleet as a run's table, facts and notes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from replay.planning.choose import OVER_CONTEXT
from replay.planning.plan import Plan
from replay.results.backlog import Backlogs, backlogs
from replay.results.table import planned_columns
from replay.store.summary import Offload, Simulation
from traceio.common.words import duration, percent, plural
from tracesim.engine.state import FINE_GAPS, Fleet
from tracesim.simulation.deployment import Deployment
from tracesim.steptime import MOST_STREAMED

_OUTSIDE = 0.01  # of the cards' time
_REACHED = {"seqs": "sequences", "tokens": "tokens", "context": "context_tokens", "length": "request_tokens"}


@dataclass(frozen=True, eq=False)
class Finished:
    """What is kept of a fleet, whose caches can then be freed."""

    plan: Plan
    deployment: Deployment
    requests: Array
    reach: Array
    busy_s: float
    gaps: pl.DataFrame

    @classmethod
    def of(cls, plan: Plan, deployment: Deployment, fleet: Fleet) -> Finished:
        bins = np.flatnonzero(fleet.gaps)
        ms = np.where(bins <= FINE_GAPS, bins / 1000, bins - FINE_GAPS + FINE_GAPS / 1000)
        gaps = pl.DataFrame({"ms": ms, "count": fleet.gaps[bins]})
        return cls(plan, deployment, fleet.requests, fleet.reach, float(fleet.replicas["busy_s"].sum()), gaps)

    @cached_property
    def duration_s(self) -> float:
        return float(self.requests["last_s"].max())

    def batches(self) -> Iterator[pl.DataFrame]:
        done = 0
        for batch in self.plan.read_again("block_ids", "body"):
            sent = batch["skip"].is_null()
            times = columns_of(self.requests[done : done + int(sent.sum())])
            places = pl.select(pl.when(sent).then(sent.cum_sum() - 1)).to_series()
            rows = planned_columns(batch, self.plan.workload.trace).drop("requested_output")
            yield rows.with_columns(pl.col("status").replace("pending", "ok")).hstack(times[places])
            done += len(times)

    def facts(self) -> Simulation:
        deployment, loaded = self.deployment, int(self.requests["loaded"].sum(dtype=np.int64))
        return Simulation(
            profile=deployment.name,
            replicas=deployment.replicas,
            router=deployment.router,
            overloaded=self._backlogs.overloaded > 0,
            backlog_share=self._backlogs.share,
            busy_share=self.busy_s / deployment.replicas / self.duration_s,
            outside_share=self._outside_share,
            preemptions=int(self.requests["preemptions"].sum(dtype=np.int64)),
            offload=Offload(deployment.offload_blocks, deployment.gb_per_s, loaded)
            if deployment.offload_blocks
            else None,
        )

    def notes(self) -> Iterator[str]:
        deployment, profile = self.deployment, self.deployment.measured
        weights = ", measured with random weights" if profile.dummy_weights else ""
        yield f"These figures are simulated, from the profile {deployment.name}{weights}. No server ran."
        yield from self._load_notes()
        if self._outside_share > _OUTSIDE:
            past = ", ".join(
                f"{name.replace('_', ' ')} {self.reach[0][key]:,} against {getattr(profile.covered, name):,}"
                for key, name in _REACHED.items()
                if self.reach[0][key] > self.reach[1][key]
            )
            yield (
                f"{self._outside_share:.0%} of the cards' time went to steps beyond the range that the "
                f"profile's runs covered ({past}). Their times are extrapolated."
            )
        if (streamed := (self.requests["end"] - self.requests["prompt"]).sum() / self.busy_s) > MOST_STREAMED:
            yield (
                f"A busy replica streams {streamed:,.0f} tokens a second. From about {MOST_STREAMED:,}, "
                "vLLM's front end can fall behind, which is not simulated: real TTFT may be far higher, "
                "unless --api-server-count is raised."
            )
        if deployment.offload_blocks:
            yield "The CPU tier follows vLLM's rules, but is unchecked: no GPU run has confirmed its results."
        if deployment.context < deployment.limits.max_model_len:
            over = self.plan.facts.skipped.get(OVER_CONTEXT, 0)
            yield (
                f"A cache holds only {deployment.context:,} tokens, so that is the context length; vLLM "
                f"would not start with more. {plural(over, 'row')} did not fit."
            )
        yield from (f"The profile warns: {warning}" for warning in profile.warnings)

    def _load_notes(self) -> Iterator[str]:
        found, replicas = self._backlogs, self.deployment.replicas
        if found.overloaded:
            which = f" on {found.overloaded:,} of {replicas:,} replicas" if replicas > 1 else ""
            yield (
                f"The fleet is overloaded{which}: requests arrive faster than they are served, and wait "
                f"up to {duration(found.longest_wait_s)}. TTFT and latency then only grow with the trace's "
                "length, and describe no steady service. Add --replicas, or lower --speed."
            )
        elif found.share:
            yield (
                f"The fleet falls behind at times: {percent(found.share)} of requests join a backlog. The "
                f"longest takes arrivals for {duration(found.longest_s)}, and the longest wait in one is "
                f"{duration(found.longest_wait_s)}."
            )

    @property
    def _outside_share(self) -> float:
        return min(float(self.reach[0]["outside_s"]) / self.busy_s, 1.0)

    @cached_property
    def _backlogs(self) -> Backlogs:
        if self.plan.facts.concurrency:  # each request waits for the end of another, so none can pile up
            return Backlogs()
        order = np.argsort(self.requests["sent_s"], kind="stable") if self.plan.turns else slice(None)
        return backlogs(*(self.requests[name][order] for name in ("replica", "sent_s", "ready_s", "queue_s")))


def columns_of(done: Array) -> pl.DataFrame:
    first_s, last_s, sent_s, outputs = (
        done["first_s"],
        done["last_s"],
        done["sent_s"],
        done["end"] - done["prompt"],
    )
    several = np.where(outputs > 1, 1000, np.nan)
    times = {
        "sent_s": sent_s,
        "ttft_ms": (first_s - sent_s) * 1000,
        "tpot_ms": (last_s - first_s) * several / np.maximum(outputs - 1, 1),
        "latency_ms": (last_s - sent_s) * 1000,
        "max_gap_ms": done["max_gap_s"] * several,
        "queue_ms": done["queue_s"] * 1000,
    }
    counts = {
        "sent_input": "prompt",
        "predicted_cached": "cached",
        "replica": "replica",
        "preemptions": "preemptions",
    }
    whole = {name: done[field].astype(np.int64) for name, field in counts.items()}
    return pl.DataFrame(times | whole | {"requested_output": outputs.astype(np.int64)}, nan_to_null=True)
