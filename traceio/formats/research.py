"""The Chutes and RAGPulse traces."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from traceio.common.errors import TraceError
from traceio.formats.record import MISSHAPEN, BadRow, Format, Reading, Records, Skip, Unfolded, each

_GENERATIONS = {"chat", "chat_stream", "completion", "completion_stream"}
CHUTES = Format(
    "chutes",
    marks=("chute_id function_name started_at it ot",),
    columns={
        "id": "invocation_id",
        "arrival": "started_at",
        "end": "completed_at",
        "ttft_s": "ttft",
        "model": "chute_id",
        "input_tokens": "it",
        "output_tokens": "ot",
        "cached_tokens": "ct",
    },
    models_are_ids=True,
    skips=(Skip("not a generation", "function_name", unless=_GENERATIONS),),
)

_BLOCK = 16
_CHUNKS = {  # in prompt order: a kind of chunk -> the file of its lengths, and the key of the id there
    "sys_prompt": ("1_sys_prompt.jsonl", "sys_prompt_id"),
    "passages_ids": ("2_passages.jsonl", "passage_id"),
    "history": ("3_history.jsonl", "history_id"),
    "web_search": ("5_web_search.jsonl", "web_search_id"),
    "user_input": ("4_user_input.jsonl", "user_input_id"),
}


def _chunk_lengths(reading: Reading) -> dict[tuple[str, int], int]:
    lengths: dict[tuple[str, int], int] = {}
    for kind, (file, key) in _CHUNKS.items():
        try:
            assert reading.path
            rows = map(
                json.loads, filter(bytes.strip, reading.path.with_name(file).read_bytes().splitlines())
            )
            lengths |= {(kind, row[key]): int(row["token_length"]) for row in rows}
        except (AssertionError, OSError, *MISSHAPEN):
            raise TraceError(
                f"{reading.name} needs the chunk lengths in {file} beside it, which is missing or damaged. "
                "Give --column block_ids= to read it with no ids."
            ) from None
    return lengths


def _blocks(record: Mapping[str, Any], lengths: Mapping[tuple[str, int], int], row: int) -> list[int]:
    """An id for each whole block, which stands for all chunks up to the one in which the block ends."""
    ids: list[int] = []
    chain = tokens = 0
    for chunk in ((kind, number) for kind in _CHUNKS for number in record["hash_ids"].get(kind) or ()):
        chain, tokens = xxhash.xxh3_64_intdigest(repr(chunk).encode(), chain), tokens + lengths[chunk]
        ids += [(chain >> 2) + at for at in range(len(ids), tokens // _BLOCK)]
    # The chunks leave out the few tokens of the template, which are taken to come last and match nothing.
    rest = int(record["input_length"]) - tokens
    if not 0 <= rest <= 512:
        raise BadRow(
            "chunks do not fit the length", f"the chunks have {tokens:,} tokens, unlike input_length"
        )
    return ids + [2**62 + (row << 6) + at for at in range((tokens + rest) // _BLOCK - len(ids))]


def _ragpulse(records: Records, reading: Reading) -> Unfolded:
    lengths = None if reading.options["columns"].get("block_ids") == "" else _chunk_lengths(reading)
    rows = itertools.count()

    def request(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
        row = {key: value for key, value in record.items() if key != "hash_ids"}
        yield row if lengths is None else row | {"hash_ids": _blocks(record, lengths, next(rows))}

    return each(request)(records, reading)


RAGPULSE = Format(
    "ragpulse",
    marks=("timestamp input_length hash_ids.sys_prompt hash_ids.passages_ids",),
    columns={"arrival": "timestamp", "block_ids": "hash_ids"},
    time_unit="s",
    block_size=_BLOCK,
    unfold=_ragpulse,
    companions=tuple(file for file, _ in _CHUNKS.values()),
)
