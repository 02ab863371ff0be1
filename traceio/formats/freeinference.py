"""FreeInference: a session on each line, with sub-agents inside tool calls; or its table of requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from traceio.formats.record import Cells, Derived, Format, each
from traceio.formats.turns import Turn, bad, count, folded, label, nanoseconds, objects, spelled, waiting

if TYPE_CHECKING:
    import polars as pl

_BLOCK_SIZE = 16
_ROLES = ("system", "user", "assistant", "tool", "tool_definitions")
_COPIED = ("start_ms", "end_ms", "ttft_ms", "model", "provider", "step_trigger")


def _requests(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    record = folded(record)
    if not objects(record, "requests"):
        raise bad("requests", record.get("requests"), "holds no request")
    shared = {key: record.get(key) for key in ("session_id", "user_id", "harness")}
    for row in _agent(record, []):
        yield row | shared | {"id_scope": label(record, "week")}


def _agent(session: dict[str, Any], before: list[Turn]) -> Generator[dict[str, Any], None, list[Turn]]:
    """One agent's requests and those of its sub-agents. Returns the turn that ends its work."""
    name, working = session["session_id"], list[Turn]()
    for step, request in enumerate(objects(session, "requests")):
        id, arrival = f"{name}:{step}", nanoseconds(request, "start_ms", "ms")
        # A sub-agent that was still at work was not waited for.
        done = [turn for turn in working if turn.end_ns and arrival and turn.end_ns <= arrival]
        working = [turn for turn in working if turn not in done]
        tokens = request.get("provider_tokens") or {}
        yield waiting(arrival, before + done) | {
            "id": id,
            "agent": name,
            "prompt_tokens": tokens.get("prompt"),
            "completion_tokens": tokens.get("completion"),
            "cache_read_tokens": tokens.get("cached"),
            "block_ids": spelled(request.get("block_ids")),
            "token_count": _covered(request),
            **{key: request.get(key) for key in _COPIED},
        }
        before = [Turn(id, nanoseconds(request, "end_ms", "ms"))]
        for call in objects(request, "tool_calls"):
            if call.get("subagent") and objects(inner := folded(call["subagent"]), "requests"):
                working += yield from _agent(inner, before)
    return before


def _covered(request: dict[str, Any]) -> int | None:
    """The prompt by the publisher's tokenizer. Messages of other roles than the five are in its ids only."""
    roles = request.get("role_tokens") or {}
    counted = sum(count(roles, role) or 0 for role in roles)
    return max(counted, _BLOCK_SIZE * len(request.get("block_ids") or ())) or None


def _step_id(cells: Cells, back: int = 0) -> pl.Series:
    step = cells.count("step") - back
    return cells.text("session_id") + ":" + step.set(step < 0, None).cast(str)


def _refine(format: Format, records: Sequence[Mapping[str, Any]]) -> Format:
    """Block ids are numbered anew for each week: a table is a week, and a line names its own."""
    if any("requests" in record for record in records):
        weeks = all("week" in record for record in records)
        return dataclasses.replace(format, unfold=each(_requests), id_scope="trace" if weeks else "file")
    return dataclasses.replace(
        format,
        columns={**format.columns, "token_count": "+".join(f"role_tokens.{role}" for role in _ROLES)},
        derived={
            "id": Derived("session_id step", _step_id),
            "after": Derived("session_id step", lambda cells: _step_id(cells, back=1)),
        },
    )


FREEINFERENCE = Format(
    "freeinference",
    marks=("session_id harness start_ms requests", "session_id step start_ms role_tokens prompt_tokens"),
    columns={"arrival": "start_ms", "end": "end_ms", "cached_tokens": "cache_read_tokens"},
    block_size=_BLOCK_SIZE,
    covered_by_ids=("token_count",),  # the publisher's tokenizer made the ids, and the provider's the counts
    refine=_refine,
)
