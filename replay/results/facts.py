"""What a run's requests table cannot say, from whoever made the run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import polars as pl

from replay.backends.delivery import Delivery
from replay.backends.engine import Engine
from replay.planning.settings import Settings
from replay.store.records import End
from replay.store.summary import PlanFacts, ServerFacts, Simulation, TraceFacts
from traceio.trace import Trace


@dataclass
class Prediction:
    """How far `predicted_cached` holds. It is read after the table's last batch, so it may grow with them."""

    made: bool = False  # the model of the cache has predicted some request
    pool_was_full: bool = False  # the engine then queued or preempted, which the model only approximates
    reasons: list[str] = field(default_factory=list)  # why predictions are missing


class ReplicaFacts(NamedTuple):
    url: str | None = None
    num_blocks: int | None = None
    gone: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    trace: TraceFacts
    plan: PlanFacts
    server: ServerFacts
    started_at: str
    duration_s: float
    settings: Settings = field(default_factory=Settings)
    engine: Engine = field(default_factory=Engine)
    delivery: Delivery = field(default_factory=Delivery)
    replicas: Sequence[ReplicaFacts] = ()  # of a real fleet
    cache_salt: str | None = None
    trace_offset: int = 0  # see `Plan.trace_offset`
    stopped: str | None = None  # why the run is unfinished
    ends: Sequence[End] = ()  # one for each part of a run that was really sent
    resendable: int = 0
    prediction: Prediction = field(default_factory=Prediction)
    simulation: Simulation | None = None
    gaps: pl.DataFrame | None = (
        None  # `ms` and `count`, where the table does not list the gaps between tokens
    )
    notes: Iterable[str] = ()  # the maker's own, which follow the others; read once, after the last batch


def trace_facts(trace: Trace) -> TraceFacts:
    return msgspec.convert(trace, TraceFacts, from_attributes=True)
