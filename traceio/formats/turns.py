"""What the formats with sessions share: taking values from records, and linking a turn to earlier ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from traceio.formats.record import BadRow
from traceio.values import coerce

EARLIEST = (
    "Turns with only a delay arrive as if replies took no time, which overstates rates. A replay waits for "
    "the real replies."
)


class Turn(NamedTuple):
    """A request that another may wait for."""

    id: str
    end_ns: int | None


def waiting(arrival_ns: int | None, turns: Sequence[Turn]) -> dict[str, Any]:
    """`after` and `think_s` of a request that followed these. Rounded times may overlap, which is no wait."""
    ends = [turn.end_ns for turn in turns if turn.end_ns is not None]
    think_s = None
    if arrival_ns is not None and ends and len(ends) == len(turns):
        think_s = max(arrival_ns - max(ends), 0) / 1e9
    return {"after": [turn.id for turn in turns], "think_s": think_s}


def folded(record: Mapping[str, Any]) -> dict[str, Any]:
    return {coerce.fold(key): value for key, value in record.items()}


def label(record: Mapping[str, Any], *keys: str) -> str | None:
    """The first of these keys that has a value, as text."""
    return next((coerce.text(record[key]) for key in keys if not coerce.is_missing(record.get(key))), None)


def count(record: Mapping[str, Any], key: str, decimal: str | None = None) -> int | None:
    try:
        return coerce.count(record.get(key), decimal) if record.get(key) is not None else None
    except coerce.BadValue as error:
        raise bad(key, record[key], str(error)) from None


def nanoseconds(
    record: Mapping[str, Any], key: str, unit: str | None, decimal: str | None = None
) -> int | None:
    """A number of `unit`s or, with none, a date and time."""
    value = record.get(key)
    try:
        return coerce.elapsed_ns(value, unit, decimal) if unit else coerce.instant_ns(value)
    except coerce.BadValue as error:
        raise bad(key, value, str(error)) from None


def objects(record: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """A list of objects, which a table may hold as text."""
    value = coerce.structure(record.get(key))
    if coerce.is_missing(value):
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise bad(key, value, "is not a list of objects")
    return list(map(folded, value))


def spelled(ids: Any) -> Any:
    """A long list of block ids as JSON text, several times faster than the reader would make it."""
    return msgspec.json.encode(ids).decode() if isinstance(ids, list) else ids


def bad(key: str, value: Any, problem: str) -> BadRow:
    return BadRow(f"bad {key}", f"{key} {str(value)[:50]!r} {problem}")
