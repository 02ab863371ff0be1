"""Saved replies and usage objects of the OpenAI and Anthropic APIs, and the results of their batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from traceio.formats import calls, own
from traceio.formats.record import Cells, Derived, Format, NoRequest, Skip, each
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

_OWN_TIMES = [name for name in own.COLUMNS["arrival"].split() if name != "created_at"]
_ANTHROPIC_USAGE = ("usage.", "", "result.message.usage.")
_ANTHROPIC_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _openai_usage(at: str) -> dict[str, str]:
    return {
        "input_tokens": f"{at}.prompt_tokens {at}.input_tokens",
        "output_tokens": f"{at}.completion_tokens {at}.output_tokens",
        "cached_tokens": f"{at}.prompt_tokens_details.cached_tokens {at}.input_tokens_details.cached_tokens",
    }


def _last_chunks(record: dict[str, Any]) -> Iterator[dict[str, Any] | NoRequest]:
    """Of a stream, the chunk that has the final counts."""
    choices = coerce.structure(record.get("choices")) or []
    goes_on = any(choice.get("delta") is not None and not choice.get("finish_reason") for choice in choices)
    partial = record.get("object") == "chat.completion.chunk" and (goes_on or not record.get("usage"))
    yield NoRequest("part of a stream") if partial else record


def _as_saved(format: Format, rows: Sequence[Mapping[str, Any]]) -> Format:
    if any(row.get("object") == "chat.completion.chunk" for row in rows):
        format = dataclasses.replace(format, unfold=each(_last_chunks))
    times = {name for row in rows for name in (*_OWN_TIMES, "object") if name in row}
    if times == {"object"}:
        return format
    # A log's own time is finer than the reply's whole seconds, and is in a unit of its own.
    columns = {**format.columns, "arrival": " ".join([*_OWN_TIMES, "created_at", "created"]), "end": "end"}
    unit = "s" if not times and any("created" in row for row in rows) else None
    return dataclasses.replace(format, columns=columns, time_unit=unit)


def _replied(cells: Cells) -> pl.Series:
    """A reply that ran into its token limit is `incomplete`, and no failure."""
    status = cells.text("status").replace("incomplete", "completed")
    erred = cells.text("error").is_not_null()
    return status.set(erred & status.is_null(), "failed")


OPENAI = Format(
    "openai",
    marks=(
        "object=chat.completion|chat.completion.chunk|text_completion|response usage",
        "object=chat.completion.chunk choices",
        "usage.input_tokens usage.input_tokens_details",
        "created usage.prompt_tokens",
    ),
    columns={"arrival": "created created_at", "end": "completed_at", **_openai_usage("usage")},
    needs=("input_tokens",),
    time_unit="s",
    derived={"ok": Derived("status error", _replied)},
    skips=(
        Skip(calls.EMBEDDING, "object", when={"list"}),
        Skip("unfinished", "status", when={"queued", "in_progress"}),
    ),
    refine=_as_saved,
)


def _batch_ok(cells: Cells) -> pl.Series:
    return cells.text("response.status_code").set(cells.text("error").is_not_null(), "failed")


OPENAI_BATCH = Format(
    "openai-batch",
    marks=("custom_id response.status_code", "custom_id response error.code"),
    columns={
        "id": "custom_id",
        "arrival": "",  # a reply's time is when its turn came, and a failure has none
        "model": "response.body.model",
        **_openai_usage("response.body.usage"),
    },
    needs=(),
    derived={"ok": Derived("response.status_code error", _batch_ok)},
    skips=(Skip(calls.EMBEDDING, "response.body.object", when={"list"}),),
)


def _anthropic_ok(cells: Cells) -> pl.Series:
    result = cells.text("result.type").replace({"errored": "failed", "expired": "failed"})
    return result.set(cells.text("type").eq_missing("error"), "failed")


def _note_the_sum(format: Format, rows: Sequence[Mapping[str, Any]]) -> Format | None:
    """Outside a `usage` object the counts are a log's own, which may have been summed already."""
    for at in _ANTHROPIC_USAGE:
        # Beside `prompt_tokens`, which is the whole prompt, they are a gateway's copies.
        both = (f"{at}prompt_tokens", f"{at}input_tokens")
        if any(not any(coerce.is_missing(row.get(name)) for name in both) for row in rows):
            return None
    copied = any("input_tokens" in row and "usage.input_tokens" not in row for row in rows)
    return dataclasses.replace(format, notes=(calls.cache_added("input_tokens"),)) if copied else format


ANTHROPIC = Format(
    "anthropic",
    marks=(
        *(f"{at}input_tokens {at}{part}" for at in _ANTHROPIC_USAGE for part in _ANTHROPIC_PROMPT[1:]),
        "type=message usage.input_tokens",
        "custom_id result.type=succeeded|errored|canceled|expired",
    ),
    columns={
        "arrival": own.COLUMNS["arrival"],
        "model": "model result.message.model",
        "input_tokens": " ".join(
            "+".join(at + part for part in _ANTHROPIC_PROMPT) for at in _ANTHROPIC_USAGE
        ),
        "output_tokens": " ".join(f"{at}output_tokens" for at in _ANTHROPIC_USAGE),
        "cached_tokens": " ".join(f"{at}cache_read_input_tokens" for at in _ANTHROPIC_USAGE),
    },
    needs=(),
    derived={"ok": Derived("result.type type", _anthropic_ok)},
    refine=_note_the_sum,
)
