"""What a plan found. These records are plan.json, and docs/planning.md explains each key."""

from __future__ import annotations

from msgspec import Struct

from tracesim.slo import Check

FORMAT_VERSION = 1


class TrialOutcome(Struct, frozen=True):
    """One simulation, judged. With windows, each check is that of its worst window.

    `spread_s` is the standard deviation of the send times, which shrinks as the request rate grows.
    `needed_s` is how long the fleet must stay: to the last sending, or to the end of its backlog.
    """

    meets: bool
    overloaded: bool
    strain: float
    checks: list[Check]
    hit_rate: float
    most_seqs: int
    spread_s: float = 0.0
    needed_s: float = 0.0


class Setup(Struct, frozen=True, kw_only=True):
    """A fleet. Its size is null where none of that kind meets the targets."""

    replicas: int | None = None
    gpus: int | None = None
    router: str | None = None
    profile: str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    offload_size: int | str | None = None
    cost_per_million_tokens: float | None = None
    checks: list[Check] = []
    hit_rate: float | None = None


class Candidate(Setup, frozen=True, kw_only=True):
    meets: bool
    overloaded: bool


class Uncertainty(Struct, frozen=True):
    """The replicas needed if every step is faster, or slower, by `step_error`."""

    step_error: float
    faster: int | None
    slower: int | None


class Growth(Struct, frozen=True):
    """Speeds of the trace's clock. `misses_at` is null where the fastest that was tried still passed.

    `traffic` is the request rate at `meets_at` over the trace's own. It is lower where turns wait.
    """

    meets_at: float
    misses_at: float | None
    traffic: float


class Hour(Struct, frozen=True):
    from_s: float
    requests: int
    replicas: int | None


class Autoscaling(Struct, frozen=True):
    gpu_hours: float
    fixed_gpu_hours: float
    saving: float


class Stretch(Struct, frozen=True):
    """The hardest minutes. `checks` are for them alone, from a cold start, as a replay would run them."""

    from_s: float
    to_s: float
    requests: int
    checks: list[Check]


class Commands(Struct, frozen=True):
    serve: str
    replay: str
    simulate: str
    compare: str


class Nearest(Struct, frozen=True):
    """Targets that can be met, and a fleet that meets them."""

    slo: str
    excludes_long: bool
    fleet: Setup


class PlanRecord(Setup, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    simulated: bool = True
    trace: str
    synthetic: bool
    derived: tuple[str, ...] = ()
    slo: str
    window_s: float | None
    duration_s: float
    requests: int
    tokens: int
    skipped: dict[str, int]
    floor: list[Check]
    reason: str | None = None
    nearest: Nearest | None = None
    uncertainty: Uncertainty | None = None
    growth: Growth | None = None
    autoscaling: Autoscaling | None = None
    hardest: Stretch | None = None
    commands: Commands | None = None
    notes: list[str] = []
    runners_up: list[Setup] = []
    candidates: list[Candidate] = []
    by_hour: list[Hour] = []
    path: str
