"""Which rows of a trace a replay takes."""

from typing import NamedTuple

import numpy as np
import polars as pl

from replay.planning.sessions import SessionRows, common_clock, turns_wait
from replay.planning.settings import Settings
from traceio.common.errors import TraceError
from traceio.common.words import duration
from traceio.trace import Trace

DEFAULT_ROWS = 1000
DEFAULT_SPAN_S = 300
_KEYS = ("arrival", "source_row")

OVER_CONTEXT = "context limit"
Skip = pl.Enum(["failed in the trace", "no input length", "no output length", OVER_CONTEXT])

TRACED_INPUT = pl.coalesce("token_count", "input_tokens")
# What `bucketize` leaves of a prompt with no answer. As with its text, the server finds the output's length.
_OPEN_ENDED = (pl.col("token_count") > 0) & (pl.col("input_tokens") > 0) & pl.col("output_tokens").is_null()
UNUSABLE = (
    pl.when(~pl.col("ok").fill_null(True))
    .then(pl.lit("failed in the trace", Skip))
    .when(pl.col("body").is_not_null() | _OPEN_ENDED)
    .then(pl.lit(None, Skip))
    .when(TRACED_INPUT.fill_null(0) <= 0)
    .then(pl.lit("no input length", Skip))
    .when(pl.col("output_tokens").fill_null(0) <= 0)
    .then(pl.lit("no output length", Skip))
)


class Choice(NamedTuple):
    keys: pl.DataFrame  # `arrival` and `source_row`, in the trace's order
    rule: str  # how they were chosen, in words
    sessions: SessionRows | None = None


def choose(trace: Trace, settings: Settings) -> Choice:
    """`--limit` and the default cut count usable rows only; otherwise unusable rows stay, as skipped."""
    if not turns_wait(trace, settings):
        arrived = _by_arrival(trace, settings)
        return arrived._replace(sessions=SessionRows.labelled(trace, arrived.keys["source_row"]))
    sessions = SessionRows.linked(trace)
    if settings.limit is None:
        by_session = not (settings.all or trace.selection)
    else:
        by_session = settings.session_rate is not None or not common_clock(trace)
    choice = _by_session(trace, sessions, settings.limit) if by_session else None
    choice = choice or _by_arrival(trace, settings)
    return choice._replace(sessions=sessions.around(trace, choice.keys["source_row"]))


def _by_session(trace: Trace, sessions: SessionRows, limit: int | None) -> Choice | None:
    """The first sessions' usable rows. None where that would leave no row out."""
    usable = trace.requests.filter(UNUSABLE.is_null()).select(_KEYS).collect(engine="streaming")
    if len(usable) <= (most := limit or DEFAULT_ROWS):
        return None
    numbers = sessions.rows["number"].to_numpy()[sessions.places(usable["source_row"])]
    order = np.argsort(numbers, kind="stable")
    taken = order[:most]
    if limit:
        return Choice(usable[np.sort(taken)], f"the first {limit:,} usable, session by session")
    if len(whole := taken[numbers[taken] < numbers[order[most]]]):
        taken = whole
    rule = f"cut from {len(usable):,} usable to the first {len(taken):,}, session by session"
    return Choice(usable[np.sort(taken)], rule + "; --all replays every row")


def _by_arrival(trace: Trace, settings: Settings) -> Choice:
    numbered = trace.requests.with_row_index("position").filter(UNUSABLE.is_null())
    first = (
        numbered.head(settings.limit or DEFAULT_ROWS + 1)
        .select("position", *_KEYS)
        .collect(engine="streaming")
    )
    if not len(first):
        raise TraceError(_why_nothing(trace))
    if settings.limit is not None:
        rule = f"the first {len(first):,} usable"
        if passed := first["position"][-1] + 1 - len(first):
            rule += f", passing over {passed:,} that failed or lack a length"
        return Choice(first.select(_KEYS), rule)
    if settings.all or trace.selection or len(first) <= DEFAULT_ROWS:
        rule = "all that the selection holds" if trace.selection else "the whole trace"
        return Choice(trace.requests.select(_KEYS).collect(engine="streaming"), rule)
    return _default_cut(trace)


def _default_cut(trace: Trace) -> Choice:
    """The busiest model's consecutive requests whose span is nearest to five minutes."""
    usable = trace.requests.filter(UNUSABLE.is_null())
    models = usable.group_by("model").len().collect(engine="streaming")
    model = models.sort("len", "model", descending=[True, False], nulls_last=True)["model"][0]
    rows = usable.filter(pl.col("model").eq_missing(pl.lit(model, pl.String)))
    frame = rows.select(_KEYS).collect(engine="streaming")
    times, count = frame["arrival"].to_physical().to_numpy(), min(DEFAULT_ROWS, len(frame))
    spans_s = (times[count - 1 :] - times[: len(times) - count + 1]) / 1e9
    start = int(np.abs(spans_s - DEFAULT_SPAN_S).argmin())
    whole = count == len(frame)
    kept = f"all {count:,}" if whole else f"{count:,} consecutive ones"
    rule = f"cut from {models['len'].sum():,} usable to {kept}"
    if len(models) > 1:
        name = "unnamed" if model is None else trace._shown_model(model)[:80]
        rule += f" of the busiest model ({name})"
    if trace.timed and not whole:
        rule += f" whose span, {duration(spans_s[start])}, is nearest 5 min"
    return Choice(frame[np.arange(start, start + count)], rule + "; --all replays every row")


def _why_nothing(trace: Trace) -> str:
    reasons = trace.requests.group_by(UNUSABLE.alias("reason")).len().sort("reason").collect()
    if reasons.is_empty():
        return f"{trace.name}: no row to replay. " + (
            "Widen the selection." if trace.selection else "The trace is empty."
        )
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.rows())
    return f"{trace.name}: no usable row ({counts}). A row needs a prompt, or an input and an output length."
