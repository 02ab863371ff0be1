"""summary.json as typed records. The fields are its keys, in its order, and the docs define each.

Unknown keys are passed over on reading. A field that is added needs a default, for runs stored without it.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from replay.wire.published import Feature


class TraceFacts(Struct):
    name: str
    format: str
    synthetic: bool = False
    block_size: int | None = None
    selection: list[str] = []
    fingerprint: str = ""
    derived: list[str] = []


class ServerFacts(Struct, kw_only=True):
    url: str | None = None
    model: str
    version: str | None = None
    max_model_len: int | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    prefix_caching: bool | None = None
    tokenizer: str | None = None
    dummy_weights: bool = False
    hardware: str | None = None
    flags: list[str] | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    async_scheduling: bool | None = None
    features: list[Feature] = []  # what it publishes, and in a summary also what its responses showed


class SessionPlan(Struct, kw_only=True):
    sessions: int
    wait: bool  # turns wait for replies, and a concurrency counts sessions
    linked: int  # requests to send that waited for another in the trace
    cut_sessions: int = 0  # those of which only some rows were chosen
    cut_rows: int = 0  # and their other rows
    with_skips: int = 0  # sessions that have both requests to send and skipped ones
    speed: float | None = None  # of the times within a session
    rate: float | None = None
    no_think_time: int = 0
    capped_think_times: int = 0
    after_unsent: int = 0  # requests that waited for one that is skipped or was not chosen


class PlanFacts(Struct, kw_only=True):
    rows: int
    rule: str
    skipped: dict[str, int] = {}
    requests: int
    input_tokens: int
    output_tokens: int
    forced: int
    capped: int = 0
    clipped: int = 0
    own_prompts: int = 0
    uncounted: int = 0
    without_block_ids: int = 0
    traced_s: float = 0.0
    duration_s: float | None = None
    capped_gaps: int = 0
    dropped_parameters: dict[str, int] = {}
    context: int | None = None
    speed: float | None = None
    concurrency: int | None = None
    sessions: SessionPlan | None = None

    @property
    def pace(self) -> tuple[str, float | None]:
        """The option that sets how fast work arrives, and its value."""
        rate = self.sessions.rate if self.sessions else None
        return ("--session-rate", rate) if rate else ("--speed", self.speed)


class Statuses(Struct):
    selected: int
    ok: int
    failed: int
    skipped: int
    pending: int


class Throughput(Struct):
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None


class Steady(Throughput):
    """The rates from `from_s` to `to_s` of the run, which leaves out its ramp and its final drain."""

    from_s: float
    to_s: float


class Goodput(Struct):
    limits: dict[str, float]
    requests: int | None
    unmeasured: int
    share: float | None
    requests_per_s: float | None


class Spread(Struct):
    count: int = 0
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


class Cause(Struct):
    cause: str
    requests: int = 0
    difference: int | None = None
    min: int | None = None
    max: int | None = None


class Agreement(Struct):
    """Of two token counts, over the successful requests."""

    compared: int = 0
    matched: int = 0
    unknown: int = 0
    difference: int = 0
    causes: list[Cause] = []

    def requests_with(self, cause: str) -> int:
        return sum(found.requests for found in self.causes if found.cause == cause)


class Side(Struct):
    real_vs_sent: Agreement
    sent_vs_reported: Agreement


class Counts(Struct):
    input: Side
    output: Side

    def each(self) -> Iterator[tuple[str, str, str, Agreement]]:
        """(side, our count, the one it is held against, how they agree)"""
        for name, side in (("input", self.input), ("output", self.output)):
            yield name, "real", "sent", side.real_vs_sent
            yield name, "sent", "reported", side.sent_vs_reported


class CacheTotals(Struct):
    compared: int
    matched: int
    known_share: float | None
    prompt_tokens: int
    predicted_tokens: int | None
    real_tokens: int | None
    predicted_hit_rate: float | None
    real_hit_rate: float | None
    gap_points: float | None


class Constrained(Struct):
    requests: int
    complete: int
    valid: int
    unchecked: int


class Counted(Struct):
    """One total, by the server's own counter and by the sum of its responses."""

    server: int | None
    responses: int | None

    @property
    def agrees(self) -> bool | None:
        return None if self.server is None or self.responses is None else self.server == self.responses


class CrossCheck(Struct):
    agrees: bool | None
    input_tokens: Counted
    output_tokens: Counted
    cached_tokens: Counted
    preemptions: int | None


class Offload(Struct):
    blocks: int
    gb_per_s: float
    loaded_tokens: int


class Simulation(Struct, kw_only=True):
    """`server` describes one of the replicas."""

    profile: str
    replicas: int
    router: str
    overloaded: bool
    backlog_share: float
    busy_share: float
    outside_share: float
    preemptions: int
    offload: Offload | None = None


class Queueing(Struct):
    """Of a real run on a clock. The first two are as in `Simulation`, judged from the TTFTs."""

    overloaded: bool
    backlog_share: float
    suggested_pace: float | None  # for an overloaded server, a value of `PlanFacts.pace`'s option


class ReplicaTotals(Struct, kw_only=True):
    """Tokens, hit rates and times are of its successful requests."""

    replica: int
    url: str | None = None
    num_blocks: int | None = None
    gone: str | None = None  # why it dropped out of the run
    requests: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    predicted_hit_rate: float | None = None
    real_hit_rate: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p99_ms: float | None = None
    latency_p50_ms: float | None = None
    latency_p99_ms: float | None = None


class WorkerFacts(Struct, kw_only=True):
    """One sending process in one part of a run. Its clock is held against that of the run's own process."""

    part: int = 0
    worker: int
    host: str
    requests: int  # those that it was given
    clock_offset_ms: float  # how far its system clock was ahead at the start
    clock_drift_ms: float  # how much it then gained; both are corrected for
    clock_uncertainty_ms: float  # of its corrected times
    cpu_share: float | None = None
    longest_stall_ms: float | None = None
    silent_ms: float | None = None  # how long the part went on without word of it, if it never came back


class TurnTotals(Struct):
    """Of the successful requests from turn `first` to turn `last` of their sessions."""

    first: int
    last: int
    requests: int
    mean_input: float | None
    hit_rate: float | None  # real, or predicted in a simulation
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None


class Sessions(Struct):
    count: int
    time_s: Spread  # first sending to last end, of those whose requests all succeeded in one part
    turns: list[TurnTotals]
    after_failed: int = 0  # requests that waited for one that failed


class TimeError(Struct):
    """Shares by which simulated times miss the real ones. The last two are of single requests, unsigned."""

    requests: int
    real_mean: float
    simulated_mean: float
    mean_error: float
    p99_error: float
    request_p50: float
    request_p90: float


class Errors(Struct):
    """Of a simulated run, over the requests that succeeded in it and in a real one."""

    requests: int
    ttft_ms: TimeError | None
    tpot_ms: TimeError | None
    latency_ms: TimeError | None
    exact_cached_share: float | None


class Summary(Struct):
    format_version: int
    finished: bool
    stopped: str | None
    started_at: str
    trace: TraceFacts
    settings: dict[str, Any]  # the options as they were given; they are shown, and nothing is read from them
    server: ServerFacts
    plan: PlanFacts
    requests: Statuses
    failures: dict[str, int]
    duration_s: float
    throughput: Throughput
    goodput: Goodput | None
    lag_ms: Spread
    ttft_ms: Spread
    tpot_ms: Spread
    gap_ms: Spread
    latency_ms: Spread
    traced_latency_ms: Spread
    counts: Counts
    cache: CacheTotals
    constraints: Constrained | None
    metrics: CrossCheck | None
    steady: Steady | None = None
    resendable: int = 0  # failed requests that --resume sends again
    simulated: bool = False
    simulation: Simulation | None = None
    queue_ms: Spread | None = None  # only a simulation sees it
    profile_errors: Errors | None = None  # with --profile
    replicas: list[ReplicaTotals] = []  # where there are several
    sessions: Sessions | None = None
    backlog: Queueing | None = None
    workers: list[WorkerFacts] = []  # with --workers or --ray
    notes: list[str] = []


def caveats(*summaries: Summary) -> str:
    """What must stay with a title, wherever a page or a figure is copied to."""
    found = {
        "simulated": all(summary.simulated for summary in summaries),
        "real and simulated": len({summary.simulated for summary in summaries}) > 1,
        "synthetic trace": any(summary.trace.synthetic for summary in summaries),
        "derived trace": any(summary.trace.derived for summary in summaries),
        "dummy weights": any(summary.server.dummy_weights for summary in summaries),
        "unfinished": not all(summary.finished for summary in summaries),
    }
    return f" ({', '.join(name for name in found if found[name])})" if any(found.values()) else ""
