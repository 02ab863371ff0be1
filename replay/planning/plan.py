"""The plan: for each chosen row, how many tokens go in and out and when, or why it is skipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.planning.choose import OVER_CONTEXT, Skip
from replay.planning.sessions import common_clock, turns_wait
from replay.planning.settings import Settings
from replay.planning.turns import Turns, plan_turns
from replay.planning.workload import ACCEPTED, Workload
from replay.store.summary import PlanFacts
from traceio.common.errors import TraceError
from traceio.trace import Trace

LARGEST_CONTEXT = 1 << 24  # stands in where the server names none, so a corrupt length cannot fill memory
FREE_OUTPUT = 4096  # the same for an output with no limit of its own; the completions API would assume 16
LONGEST_RUN_S = 1e9
UNTIMED_CONCURRENCY = 16

_SENT = pl.col("skip").is_null()


class Row(NamedTuple):
    """What it takes to build one request."""

    number: int  # among the chosen rows
    planned_s: float | None
    length: int | None  # of the prompt, before any chat template that we add
    requested_output: int | None
    forced: bool
    source_row: int
    namespace: str  # block ids mean nothing outside it
    block_ids: list[int] | None
    body: str | None
    temperature: float | None
    top_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    model: str | None
    session: str | None


@dataclass(frozen=True, eq=False)
class Plan:
    workload: Workload
    columns: pl.DataFrame  # a row for each chosen row
    facts: PlanFacts
    turns: Turns | None = None  # where they wait; `planned_s` is then no send time, and in no order

    def trace_offset(self) -> int:
        """The commonest difference between the trace's own two input counts."""
        made_up = self.workload.lengths.select(pl.when(_SENT & ~pl.col("own_prompt")).then("trace_offset"))
        return min(
            made_up.to_series().drop_nulls().mode(), key=lambda offset: (abs(offset), offset), default=0
        )

    def to_send(self) -> NDArray[np.bool_]:
        return self.columns["skip"].is_null().to_numpy(writable=True)

    def batches(self, first_row: int = 0) -> Iterator[pl.DataFrame]:
        """Every column of the chosen rows, a few rows at a time."""
        for start, batch in self.workload.batches(first_row):
            yield batch.hstack(self.columns.slice(start, len(batch)))

    def read_again(self, *without: str) -> Iterator[pl.DataFrame]:
        start = 0
        for batch in self.workload.read_again(*without):
            yield batch.hstack(self.columns.slice(start, len(batch)))
            start += len(batch)

    def rows(self, wanted: NDArray[np.bool_]) -> Iterator[Row]:
        for batch in self.batches(int(wanted.argmax())):
            yield from (row for row in rows_of(batch) if wanted[row.number])


def rows_of(batch: pl.DataFrame) -> Iterator[Row]:
    return map(Row._make, batch[Row._fields].iter_rows(buffer_size=32))


def concurrency_for(trace: Trace, settings: Settings) -> int | None:
    """How many requests to keep in flight, or sessions where turns wait. None to follow a clock."""
    if turns_wait(trace, settings):
        if settings.session_rate is not None or common_clock(trace):
            return settings.concurrency
        return settings.concurrency or UNTIMED_CONCURRENCY
    if settings.speed is not None and settings.concurrency is not None:
        raise TraceError("Give --speed (the trace's clock) or --concurrency (no clock), not both.")
    if trace.timed:
        return settings.concurrency
    if settings.speed is not None:
        raise TraceError(f"--speed needs a clock, and {trace.name} has no times. Use --concurrency.")
    return settings.concurrency or UNTIMED_CONCURRENCY


def make_plan(
    workload: Workload, settings: Settings, concurrency: int | None, context: int | None, overhead: int = 0
) -> Plan:
    """`concurrency` is None on the trace's clock. `overhead` is what a chat template adds to our text."""
    speed = None if concurrency else settings.speed or 1.0
    sent_arrival = pl.when(_SENT).then("arrival")
    gap_ns = sent_arrival.forward_fill().diff().fill_null(0)
    cap_ns = int(min(settings.max_gap * 1e9, 2**62))
    planned_s = gap_ns.clip(upper_bound=cap_ns).cum_sum() / 1e9 / speed if speed else pl.lit(None, pl.Float64)
    sized = _sized(workload.lengths, settings, context, overhead).with_columns(
        planned_s=pl.when(_SENT).then(planned_s)
    )
    sessions, turns, session_facts, capped_within = workload.sessions, None, None, 0
    if sessions and sized["skip"].null_count():
        turns, session_facts, capped_within = plan_turns(sessions, sized, settings, concurrency)
    if turns and settings.session_rate:
        sent, times = sized["skip"].is_null().arg_true(), turns.start_s[turns.session] + turns.traced_s
        sized = sized.with_columns(sized["planned_s"].clone().scatter(sent, pl.Series(times)))
    sent_input = pl.col("length") + _template(overhead)
    totals = sized.select(
        requests=_SENT.sum(),
        input_tokens=sent_input.sum(),
        output_tokens=pl.col("requested_output").sum(),
        forced=(_SENT & pl.col("forced")).sum(),
        capped=(_SENT & (pl.col("capped") != 0)).sum(),
        clipped=(_SENT & pl.col("clipped")).sum(),
        own_prompts=(_SENT & pl.col("own_prompt")).sum(),
        uncounted=(_SENT & pl.col("length").is_null()).sum(),
        without_block_ids=(_SENT & ~pl.col("own_prompt") & ~pl.col("has_ids")).sum(),
        traced_s=(sent_arrival.max() - sent_arrival.min()) / 1e9,
        duration_s=pl.col("planned_s").max(),
        capped_gaps=(gap_ns > cap_ns).sum() if speed and not settings.session_rate else pl.lit(capped_within),
    ).row(0, named=True)
    dropped = sized.select((_SENT & pl.col(f"drop_{name}")).sum().alias(name) for name in ACCEPTED)
    facts = PlanFacts(
        rows=len(sized),
        rule=workload.rule,
        skipped=dict(sized["skip"].drop_nulls().value_counts().sort("skip").rows()),
        **totals,
        dropped_parameters={name: count for name, count in dropped.row(0, named=True).items() if count},
        context=context,
        speed=speed,
        concurrency=concurrency,
        sessions=session_facts,
    )
    if not facts.requests:
        raise TraceError(
            f"Every usable row that was chosen is past the context length of {context or LARGEST_CONTEXT:,} "
            "tokens. Use --over-context clip, --max-output, or a server with a longer context."
        )
    if max(facts.duration_s or 0, turns.longest_s if turns else 0) > LONGEST_RUN_S:
        pace = f"--speed {settings.speed or 1:g}"
        pace += f" and --session-rate {settings.session_rate:g}" if settings.session_rate else ""
        raise TraceError(f"At {pace} the replay would last over 30 years. Raise it, or lower --max-gap.")
    kept = ("planned_s", "length", "requested_output", "forced", "skip", "own_prompt", "capped")
    columns = sized.select(*kept, "traced_input", "output_tokens")
    if sessions:
        columns = columns.hstack(sessions.columns())
    return Plan(workload, columns.with_row_index("number"), facts, turns)


def _template(overhead: int) -> pl.Expr:
    return pl.when("own_prompt").then(0).otherwise(overhead)


def _wanted(lengths: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add whether the output is `forced`, its length or limit, and what `--max-output` took off."""
    reported = pl.col("output_tokens")
    free = settings.free_output or settings.constraint is not None
    forced = (reported > 0).fill_null(False) & ~pl.col("constrained") & pl.lit(not free)
    traced = pl.when(forced).then(reported).when(pl.col("max_tokens") > 0).then("max_tokens")
    wanted = traced if settings.max_output is None else pl.min_horizontal(traced, settings.max_output)
    return lengths.with_columns(
        forced=forced, wanted=wanted, capped=pl.when(forced).then(wanted - reported).otherwise(0)
    )


def _sized(lengths: pl.DataFrame, settings: Settings, context: int | None, overhead: int) -> pl.DataFrame:
    """Fit each request into the context, which vLLM would otherwise do silently or refuse."""
    traced, wanted, forced = pl.col("traced_input"), pl.col("wanted"), pl.col("forced")
    space = (context or LARGEST_CONTEXT) - _template(overhead)
    # A free output needs room for one token only: its limit is a ceiling, not a length.
    over = (pl.when(forced).then(wanted).otherwise(1) > space - traced).fill_null(False)
    length, skipped = traced, over
    if settings.over_context == "clip":
        cut = (traced >= space) & ~pl.col("own_prompt")
        length = pl.when(cut).then(space - pl.min_horizontal(wanted, space // 2)).otherwise(traced)
        skipped = ((length >= space) | (length < 1)).fill_null(False)
    ceiling = wanted if context else wanted.fill_null(FREE_OUTPUT)
    limit = pl.min_horizontal(ceiling, space - length)
    rows = _wanted(lengths, settings).with_columns(
        skip=pl.col("skip").fill_null(pl.when(skipped).then(pl.lit(OVER_CONTEXT, Skip)))
    )
    return rows.with_columns(
        length=pl.when(_SENT).then(length), requested_output=pl.when(_SENT).then(limit), clipped=over
    )
