"""`replay --profile`: simulate what a replay sent, and put the errors in its own summary and report."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import polars as pl

from replay.backends.delivery import Delivery
from replay.backends.engine import Engine
from replay.planning.settings import Settings
from replay.results.errors import doubts, errors_of, paired
from replay.store.folder import SIMULATED, Run, load, save_summary, summary_of
from replay.store.summary import ServerFacts
from replay.wire.published import Feature
from replay.writing import write_report
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.trace import Trace
from tracesim.profile import Profile
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.simulate import Simulator

_LEAD = "The simulation: "
_ALIKE = 1.01  # equal cards give caches that differ by a few blocks
_SAME = ("max_num_seqs", "max_num_batched_tokens", "async_scheduling", "prefix_caching")


class Beside:
    """It is made before anything is sent, so that a bad profile wastes no run."""

    def __init__(self, profile: Profile | str | os.PathLike[str], replicas: int, delivery: Delivery) -> None:
        if delivery.model_map:
            raise TraceError("A profile is of one model with no adapters. Drop --profile or --map-model.")
        self._deployment = Deployment(profile=profile, replicas=replicas, router=delivery.router)

    def check(self, server: ServerFacts, *others: ServerFacts) -> Deployment:
        """The profile with the limits that the server is known to have."""
        if features := sorted({feature for one in (server, *others) for feature in one.features}):
            raise TraceError(
                f"The server has {' and '.join(features)}, which the simulator does not model. "
                "Leave --profile out."
            )
        size = self._deployment.limits.block_size
        blocks = server.num_blocks and server.block_size and server.num_blocks * server.block_size // size
        known = {name: getattr(server, name) for name in _SAME}
        return replace(
            self._deployment, kv_blocks=blocks or None, max_model_len=server.max_model_len, **known
        )

    def add_to(self, run: Run, trace: Trace, settings: Settings, engine: Engine) -> Run:
        summary, place = summary_of(run), run.path / SIMULATED
        # In a fleet of ours, `several replicas` is the fleet itself, which is simulated.
        features = [
            one for one in summary.server.features if not (summary.replicas and one is Feature.REPLICAS)
        ]
        server = msgspec.structs.replace(
            summary.server, max_model_len=summary.plan.context, features=features
        )
        deployment = replace(self.check(server), replicas=len(summary.replicas) or 1)
        if place.exists() and summary_of(load(place)).simulated:  # from before the run was resumed
            shutil.rmtree(place)
        forced = replace(settings, free_output=False, constraint=None)
        tokenizer = summary.server.tokenizer
        trusted = engine.trust_remote_code and tokenizer in (engine.tokenizer, engine.model)
        simulator = Simulator(trace, deployment, forced, tokenizer, lambda plan: None, trusted)
        outputs = run.requests.select(pl.when(pl.col("real_output") > 0).then("real_output")).to_series()
        simulated = simulator.run(place, outputs)
        pairs = paired(run, simulated)
        own = [text for text in summary_of(simulated).notes[1:] if text not in summary.notes]
        summary.profile_errors = errors_of(pairs)
        summary.notes = [text for text in summary.notes if not text.startswith(_LEAD)]
        summary.notes += [
            _LEAD + text for text in (*doubts(run, simulated, pairs), *_of_fleet(run, simulated), *own)
        ]
        run = save_summary(run.path, summary)
        write_report(run)
        return run


def _of_fleet(real: Run, simulated: Run) -> Iterator[str]:
    """Where the two fleets differ, the errors of single requests are not the profile's alone."""
    if not (replicas := summary_of(real).replicas):
        return
    sizes = [one.num_blocks for one in replicas if one.num_blocks]
    if sizes and max(sizes) > _ALIKE * min(sizes):
        yield f"The replicas have {min(sizes):,} to {max(sizes):,} blocks, and all got the first one's."
    ours, theirs = (
        run.requests.filter(status="ok").select("source_row", "replica") for run in (real, simulated)
    )
    both = ours.join(theirs, on="source_row")
    if moved := (both["replica"] != both["replica_right"]).sum():
        yield (
            f"Its router chose another replica for {moved:,} of {plural(len(both), 'request')}, as a choice "
            "follows from earlier times. Trust the errors of the means over those of single requests."
        )
