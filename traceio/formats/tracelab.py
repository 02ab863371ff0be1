"""TraceLab: its published rounds of coding agents, and the CSV that its replayer takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from traceio.formats.record import BadRow, Format, Reading, Records, Unfolded, each
from traceio.formats.turns import EARLIEST, Turn, bad, count, folded, label, nanoseconds, objects, waiting

_INPUTS = ("user_message", "tool_result")
_OUTPUTS = ("text", "reasoning", "tool_call")
_UNORDERED = "Some rounds are older than the round above them in their session. These wait for nothing."


def _span(record: dict[str, Any]) -> tuple[int | None, int | None]:
    """From the last input before the reply to the reply's last part. With no input, no end is given."""
    events = [
        (e.get("event_type"), nanoseconds(e, "timestamp", None)) for e in objects(record, "timing_events")
    ]
    inputs, outputs, others = (
        [time for kind, time in events if time is not None and (not kinds or kind in kinds)]
        for kinds in (_INPUTS, _OUTPUTS, ())
    )
    if inputs := [time for time in inputs if not outputs or time <= min(outputs)]:
        return max(inputs), max(outputs, default=None)
    return min(others, default=None), None


def _rounds(records: Records, reading: Reading) -> Unfolded:
    latest: dict[str | None, tuple[Turn, int]] = {}  # by session, with the turn's arrival

    def take(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        record = folded(record)
        session, (arrival, end) = label(record, "session_id"), _span(record)
        # Indexes repeat within a session.
        id = label(record, "trace_key") or f"{session}:{label(record, 'round_id') or arrival}"
        before = []
        if session is not None and arrival is not None:
            previous, previous_arrival = latest.get(session, (None, arrival))
            if arrival < previous_arrival:
                reading.tell(_UNORDERED)
            elif previous and previous.id != id:
                before = [previous]
            latest[session] = Turn(id, end), arrival
        record.pop("timing_events", None)
        yield record | waiting(arrival, before) | {"id": id, "arrival_ns": arrival, "end_ns": end}

    return each(take)(records, reading)


def _replay_rows(records: Records, reading: Reading) -> Unfolded:
    latest: dict[
        str, tuple[int, int | None, int | None]
    ] = {}  # by session: round, arrival and the wait after
    decimal, unit = reading.options["decimal"], reading.options["time_unit"] or "ms"

    def take(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        record = folded(record)
        session, index = label(record, "session_id"), count(record, "round_idx")
        if session is None or index is None:
            raise KeyError("session_id" if session is None else "round_idx")
        if session.lower() == "total":
            raise bad("session_id", session, "marks a spreadsheet's sums, not a round")
        key = "arrival_time" if "arrival_time" in record else "arrival_time_ms"
        arrival, row = nanoseconds(record, key, unit, decimal), waiting(None, [])
        if session in latest:
            previous, arrival, wait = latest[session]
            if index <= previous:
                problem = f"round {index} of session {session[:50]!r} follows round {previous}"
                raise BadRow("round out of order", f"{problem}; sort the rows by round_idx")
            row = {"after": [f"{session}:{previous}"], "think_s": None if wait is None else wait / 1e9}
            if arrival is not None:
                arrival += wait or 0
                reading.tell(EARLIEST)
        latest[session] = index, arrival, nanoseconds(record, "tool_wait_after_ms", "ms", decimal)
        kept = {name: value for name, value in record.items() if name not in (key, "tool_wait_after_ms")}
        yield kept | row | {"id": f"{session}:{index}", "arrival_ns": arrival}

    return each(take)(records, reading)


TRACELAB = Format(
    "tracelab",
    marks=("session_id input_tokens_total prefix_tokens timing_events",),
    columns={
        "arrival": "arrival_ns",
        "end": "end_ns",
        "input_tokens": "input_tokens_total",
        "cached_tokens": "prefix_tokens",
    },
    unfold=_rounds,
)
TRACELAB_CSV = Format(
    "tracelab-csv",
    marks=("session_id round_idx prefix_len input_len output_len",),
    columns={
        "arrival": "arrival_ns",
        "input_tokens": "prefix_len+input_len",
        "cached_tokens": "prefix_len",
        "output_tokens": "output_len",
    },
    needs=("input_tokens",),
    unfold=_replay_rows,
)
