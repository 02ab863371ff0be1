"""A user's own log or file of prompts. Its column names count in every other format too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from traceio.formats.record import Format
from traceio.values import coerce

COLUMNS = {
    "id": "id custom_id request_id",
    "arrival": "arrival timestamp created_at arrival_s arrival_ms timestamp_s timestamp_ms",
    "end": "end finished_at",
    "latency_s": "latency_s",
    "latency_ms": "latency_ms duration_ms",
    "first_token": "first_token",
    "ttft_s": "ttft_s",
    "ttft_ms": "ttft_ms",
    "think_s": "think_s",
    "think_ms": "think_ms",
    "session": "session session_id",
    "after": "after",
    "user": "user user_id",
    "model": "model",
    "ok": "ok status status_code",
    "error": "",
    "input_tokens": "input_tokens prompt_tokens input_length reported_token_input usage.prompt_tokens",
    "output_tokens": (
        "output_tokens completion_tokens output_length reported_token_output usage.completion_tokens"
    ),
    "cached_tokens": (
        "cached_tokens usage.prompt_tokens_details.cached_tokens usage.input_tokens_details.cached_tokens "
        "prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens"
    ),
    "token_count": "token_count",
    "block_ids": "block_ids",
    "block_size": "block_size",
    "id_scope": "id_scope",
    "reused_buckets": "reused_buckets",
    "parameters": "model_parameters",
    "messages": "messages",
    "prompt": "prompt prompt_token_ids",
    "body": "body",
    **{name: name for name in coerce.PARAMETERS},
    "max_tokens": "max_completion_tokens max_tokens",  # vLLM prefers the first too
}

_INPUTS = ("input_tokens", "prompt_tokens", "usage.prompt_tokens")
_OUTPUTS = ("output_tokens", "completion_tokens", "usage.completion_tokens")
_PROMPTS = ("messages", "prompt", "prompt_token_ids", "body.messages", "body.prompt")


def _http_status(value: Any) -> bool | None:
    """Not gRPC's codes or OpenTelemetry's, in which 0 is no failure."""
    number = coerce.number(value)
    return None if number is not None and number < 100 else coerce.succeeded(value)


def instant(value: Any) -> Any:
    if str(value).endswith(" ticks") or coerce.number(value) is not None:
        return value
    return coerce.instant_ns(value, coerce.proven_date_order(str(value)) or "dmy")


def duration(value: Any) -> Any:
    return coerce.duration(value, coerce.decimal_mark(str(value)) or ".")


def _time_taken(value: Any) -> Any:
    return value if str(value).endswith(" elapsed ticks") else duration(value)


# Names that a log may use for something else -> what reads a value that is meant as we take it.
_LOOSE_NAMES: Mapping[str, Callable[[Any], Any]] = {
    "status_code": _http_status,
    "first_token": instant,
    "after": coerce.request_ids,
    "cached_tokens": duration,
    **dict.fromkeys(("duration_ms", "ttft_s", "ttft_ms", "think_s", "think_ms"), _time_taken),
}


def reads(read: Callable[[Any], Any], value: Any) -> bool:
    try:
        return read(value) is not None
    except ValueError:
        return False


def means_another_thing(name: str, values: Sequence[Any]) -> bool:
    """Whether a column has a role's name, but none of its first values fits that role."""
    return name in _LOOSE_NAMES and bool(values) and not any(reads(_LOOSE_NAMES[name], v) for v in values)


def are_stand_ins(values: Sequence[Any]) -> bool:
    """Whether a column named as a prompt holds only empty objects, or only counts."""
    return bool(values) and all(
        coerce.structure(value) == {} or (coerce.integer(value) is not None) for value in values
    )


def holds_prompts(rows: Sequence[Mapping[str, Any]]) -> bool:
    values = [row[name] for row in rows for name in _PROMPTS if row.get(name) is not None]
    counted = any(name in row for row in rows for name in (*_INPUTS, *_OUTPUTS, "completion"))
    return not (counted and (not values or are_stand_ins(values)))


CHAT = Format(
    "chat",
    marks=("messages", "prompt", "prompt_token_ids", "custom_id body", "body.messages", "body.prompt"),
    columns=COLUMNS,
    needs=(),
    rows_are_prompts=True,
)
TABLE = Format(
    "table",
    marks=(
        "arrival",
        *(f"{time} {tokens}" for time in COLUMNS["arrival"].split() for tokens in _INPUTS),
        *(f"{read} {written}" for read in _INPUTS for written in _OUTPUTS),
        "input_length output_length",
    ),
    columns=COLUMNS,
    needs=("arrival",),
    with_prompts=CHAT,
)
