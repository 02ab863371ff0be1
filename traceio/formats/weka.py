"""Weka's agent traces: a session in each record, with its requests and sub-agents inside."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from traceio.formats.record import Format, each
from traceio.formats.turns import Turn, bad, folded, label, nanoseconds, objects, spelled, waiting

NO_CLOCK = (
    "Weka sessions have no common clock. Each starts at 0 here, so rates and overlaps across sessions are "
    "not those of any service."
)
_NO_SCOPE = (
    "The file has no hash_id_scope, so block ids match within a session only. --shared-ids joins them."
)


def _requests(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    record = folded(record)
    if (session := label(record, "id")) is None:
        raise KeyError("id")
    if (scope := label(record, "hash_id_scope")) not in (None, "local", "global"):
        raise bad("hash_id_scope", scope, "is neither local nor global")
    if not (entries := objects(record, "requests")):
        raise bad("requests", record.get("requests"), "holds no request")
    shared = {
        "session": session,
        "block_size": record.get("block_size"),
        "id_scope": None if scope == "global" else f"session {session}",
    }
    for row in _agent(entries, session, 0, []):
        yield row | shared


def _agent(
    entries: list[dict[str, Any]], name: str, origin_ns: int, before: list[Turn], agent: str | None = None
) -> Generator[dict[str, Any], None, list[Turn]]:
    """One agent's requests and those of its sub-agents. Returns the turn that ends its work."""
    joining: list[Turn] = []
    for place, entry in enumerate(entries):
        id, arrival = f"{name}:{place}", origin_ns + _start(entry)
        if entry.get("type") == "subagent":
            inner = objects(entry, "requests")
            # Older sets count a sub-agent's times from its own start, and newer ones from the session's.
            relative = any(_start(request) < arrival - 10**6 for request in inner)
            last = yield from _agent(inner, id, arrival if relative else 0, before, label(entry, "agent_id"))
            in_background = entry.get("duration_ms") is None and entry.get("status") != "completed"
            joining += last if inner and not in_background else []
            continue
        row = waiting(arrival, before + joining)
        if place and before and not joining and entry.get("think_time") is not None:
            row["think_s"] = entry["think_time"]
        yield row | {
            "id": id,
            "arrival_ns": arrival,
            "agent": agent,
            "in": entry["in"],
            "hash_ids": spelled(entry.get("hash_ids")),
            **{key: entry.get(key) for key in ("out", "model", "api_time", "ttft", "stop")},
        }
        latency = nanoseconds(entry, "api_time", "s")
        before, joining = [Turn(id, None if latency is None else arrival + latency)], []
    return before


def _start(entry: dict[str, Any]) -> int:
    if (start := nanoseconds(entry, "t", "s")) is None:
        raise KeyError("t")
    return start


def _refine(format: Format, records: Sequence[Mapping[str, Any]]) -> Format:
    scopes = {label(record, "hash_id_scope") for record in records}
    return dataclasses.replace(
        format,
        id_scope="trace" if scopes == {"global"} else "file",
        notes=(NO_CLOCK, _NO_SCOPE) if None in scopes else (NO_CLOCK,),
    )


WEKA = Format(
    "weka",
    marks=("id requests block_size", "id requests hash_id_scope"),
    columns={
        "arrival": "arrival_ns",
        "latency_s": "api_time",
        "ttft_s": "ttft",
        "input_tokens": "in",
        "output_tokens": "out",
        "block_ids": "hash_ids",
    },
    block_size=64,
    common_clock=False,
    notes=(NO_CLOCK,),
    refine=_refine,
    unfold=each(_requests),
)
