"""Mooncake, and Bailian, which has the same keys in other units."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from traceio.formats import mooncake_turns as turns
from traceio.formats.record import Cells, Derived, Format
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

MOONCAKE_BLOCK_SIZE = turns.BLOCK_SIZE
_MS, _S = 10**6, 10**9
_COLUMNS = {
    "id": "id",
    "arrival": "timestamp",
    "input_tokens": "input_length",
    "output_tokens": "output_length",
    "block_ids": "hash_ids",
    "block_size": "block_size",
}


def _like_seconds(arrival: pl.Series, at_start: bool) -> dict[str, pl.Series]:
    return {"has a fraction, as seconds would": arrival % _MS != 0} | _like_unix_seconds(arrival, at_start)


def _like_unix_seconds(arrival: pl.Series, at_start: bool) -> dict[str, pl.Series]:
    # Milliseconds from the start do get this large, but not in a file's first batch.
    if at_start and (arrival >= 10**9 * _MS).all():
        return {"looks like a Unix time in seconds": arrival < 10**11 * _MS}
    return {}


def _like_milliseconds(arrival: pl.Series, at_start: bool) -> dict[str, pl.Series]:
    # Bailian's files last two hours, with several requests a second and times to the millisecond.
    if not at_start or len(arrival) < 10 or (arrival % _S != 0).any():
        return {}
    late = arrival > max(7200, 20 * len(arrival)) * _S
    return {"is large, and no time has a fraction, as with milliseconds": late}


def _refine_mooncake(format: Format, records: Sequence[Mapping[str, Any]]) -> Format:
    """Files with only the first release's keys keep the reader's fast path."""
    keys = {key for record in records for key, value in record.items() if not coerce.is_missing(value)}
    explicit = not keys.isdisjoint(("wait_for", "dependencies", "not_before_ms"))
    linked = explicit or ("session_id" in keys and not keys.isdisjoint(turns.DELAYS))
    if not linked and keys.isdisjoint(("session_id", "text_input", "payload", "extra")):
        return format
    return dataclasses.replace(
        format,
        unfold=partial(turns.unfold, explicit=explicit),
        needs=("input_tokens prompt messages",),
        # The tools that write delays count in milliseconds, with fractions.
        doubt_time_unit=_like_unix_seconds if linked else _like_seconds,
    )


def _chat(cells: Cells) -> pl.Series:
    return cells.text("chat_id")


def _parent(cells: Cells) -> pl.Series:
    return cells.text("parent_chat_id").replace(["-1", "-1.0"], None)


def _refine_bailian(format: Format, records: Sequence[Mapping[str, Any]]) -> Format:
    if not any("parent_chat_id" in record for record in records):
        return format
    names = "chat_id parent_chat_id"
    chat, parent = Derived(names, _chat), Derived(names, _parent)
    return dataclasses.replace(format, derived={"session": chat, "after": parent}, chained=True)


MOONCAKE = Format(
    "mooncake",
    marks=(
        *(
            f"{key} input_length output_length"
            for key in ("timestamp", "created_time", "session_id", "delay")
        ),
        *(f"{key} hash_ids" for key in ("input_length", "input_tokens")),
        *(f"{key} text_input" for key in ("timestamp", "session_id", "output_length")),
        *(f"{key} messages output_length" for key in ("session_id", "extra")),
        *(
            f"{key} payload.{text} !input_tokens !prompt_tokens"
            for key in ("timestamp", "session_id")
            for text in ("messages", "prompt")
        ),
        f"schema={turns.HEADER}",
    ),
    columns={
        **_COLUMNS,
        "arrival": "timestamp created_time",
        "after": "wait_for",
        "latency_ms": "recorded_api_time_ms",
        "model": "model",
    },
    needs=("arrival input_tokens", "input_tokens", "output_tokens block_ids"),
    time_unit="ms",
    doubt_time_unit=_like_seconds,
    block_size=MOONCAKE_BLOCK_SIZE,
    refine=_refine_mooncake,
)
BAILIAN = Format(
    "bailian",
    marks=("chat_id timestamp input_length",),
    columns={**_COLUMNS, "id": "chat_id"},
    time_unit="s",
    doubt_time_unit=_like_milliseconds,
    block_size=16,
    turns_wait=False,
    refine=_refine_bailian,
)
