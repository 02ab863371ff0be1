"""Mooncake, and Bailian, which has the same keys in other units."""

from __future__ import annotations

from typing import TYPE_CHECKING

from traceio.formats.record import Format

if TYPE_CHECKING:
    import polars as pl

MOONCAKE_BLOCK_SIZE = 512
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
    doubts = {"has a fraction, as seconds would": arrival % _MS != 0}
    # Milliseconds from the start do get this large, but not in a file's first batch.
    if at_start and (arrival >= 10**9 * _MS).all():
        doubts["looks like a Unix time in seconds"] = arrival < 10**11 * _MS
    return doubts


def _like_milliseconds(arrival: pl.Series, at_start: bool) -> dict[str, pl.Series]:
    # Bailian's files last two hours, with several requests a second and times to the millisecond.
    if not at_start or len(arrival) < 10 or (arrival % _S != 0).any():
        return {}
    late = arrival > max(7200, 20 * len(arrival)) * _S
    return {"is large, and no time has a fraction, as with milliseconds": late}


MOONCAKE = Format(
    "mooncake",
    marks=("timestamp input_length output_length", "input_length hash_ids"),
    columns={**_COLUMNS, "model": "model"},
    needs=("arrival input_tokens", "input_tokens", "output_tokens block_ids"),
    time_unit="ms",
    doubt_time_unit=_like_seconds,
    block_size=MOONCAKE_BLOCK_SIZE,
)
BAILIAN = Format(
    "bailian",
    marks=("chat_id timestamp input_length",),
    columns={**_COLUMNS, "id": "chat_id"},
    time_unit="s",
    doubt_time_unit=_like_milliseconds,
    block_size=16,
)
