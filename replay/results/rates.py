"""Rates that follow from a stored run, and are worked out when they are asked for."""

from dataclasses import replace

import msgspec
import polars as pl

from replay.planning.settings import Settings
from replay.results.measure import goodput_of
from replay.results.notes import unmeasured_note
from replay.store.folder import Run, scan, summary_of
from replay.store.summary import PlanFacts, Throughput


def offered(plan: PlanFacts) -> Throughput:
    """What the plan asks for a second, from its first sending to its last.

    A closed loop has no such rate, nor has a run whose sessions start at a rate and then trail off.
    """
    if plan.concurrency or not plan.duration_s or (plan.sessions and plan.sessions.rate):
        return Throughput(None, None, None)
    inputs = None if plan.uncounted else plan.input_tokens / plan.duration_s
    outputs = plan.output_tokens / plan.duration_s if plan.forced == plan.requests else None
    return Throughput(plan.requests / plan.duration_s, inputs, outputs)


def with_goodput(run: Run, limits: dict[str, float]) -> Run:
    """The run as if it had been made with these limits. Its folder is not changed."""
    limits, summary = dict(Settings(goodput=limits).goodput or {}), summary_of(run)
    ok = scan(run).filter(pl.col("status") == "ok")
    if summary.simulated:
        ok = ok.with_columns(real_output="requested_output")
    goodput = goodput_of(ok, limits, summary.requests.ok + summary.requests.failed, summary.duration_s)
    notes = [text for text in summary.notes if not text.startswith("Goodput is ")]
    if goodput and goodput.unmeasured:
        notes.append(unmeasured_note(goodput))
    settings = summary.settings | {"goodput": limits}
    changes = {"goodput": msgspec.to_builtins(goodput), "notes": notes, "settings": settings}
    return replace(run, summary=run.summary | changes)
