"""What the logs of gateways and telemetry share: which calls generate, and which logged prompts are whole."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from traceio.formats.record import PROMPTS, REQUEST_KEYS, NoRequest, Reading, Records, Unfolded, each
from traceio.values import coerce

OTHER, EMBEDDING, CACHE_HIT = "not a generation", "embedding", "gateway cache hit"

_CALLS = "completion text_completion responses anthropic_messages generate_content generate_content_stream"
LITELLM_GENERATES = {mode + call for call in _CALLS.split() for mode in ("", "a")}

_GENERATES = re.compile(r"(?:completions|responses|messages|generatecontent|converse|converse-stream)/?$")
_MEDIA = re.compile(r"/(?:images|audio|videos)\b")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_PARTS = ("text", "image_url", "input_audio", "file", "refusal")
_CUT = re.compile(
    r"litellm_truncated skipped|redacted-by-litellm|base64_data truncated|@@@langfuseMedia:|<truncated due to"
)
_NOT_SENT = {"metadata", "litellm_metadata", "api_key", "headers", "extra_headers", "secret_fields", "system"}


def by_path(path: Any, output_tokens: Any) -> NoRequest | None:
    """Why a call to this URL is no request. Under an unknown path, one that wrote tokens is."""
    path = str(path or "").partition("?")[0].lower()
    if "embed" in path.rpartition("/")[2]:
        return NoRequest(EMBEDDING)
    wrote = not coerce.is_missing(output_tokens) and coerce.number(output_tokens) != 0
    if not path or _GENERATES.search(path) or (wrote and not _MEDIA.search(path)):
        return None
    return NoRequest(OTHER)


def uncounted(input_tokens: Any, output_tokens: Any) -> bool:
    """Gateways write two zeros where the provider gave no usage."""
    return coerce.integer(input_tokens) == 0 == coerce.integer(output_tokens)


def cache_added(name: str) -> str:
    return (
        f"the cached tokens are added to {name}, which is taken to leave them out. "
        f"If it is the whole prompt, give --column input_tokens={name}."
    )


def as_object(value: Any) -> dict[str, Any]:
    """An object, which a table may hold as text and Parquet as a list of pairs. Anything else is empty."""
    value = coerce.structure(value)
    if isinstance(value, list) and all(isinstance(pair, dict) and "key" in pair for pair in value):
        return {pair["key"]: pair.get("value") for pair in value}
    return value if isinstance(value, dict) else {}


def sampling(request: Mapping[str, Any]) -> dict[str, Any] | None:
    found = {name: request.get(name) for name in coerce.PARAMETERS}
    found["max_tokens"] = request.get("max_completion_tokens") or found["max_tokens"]
    return {name: value for name, value in found.items() if value is not None} or None


def whole_request(request: Mapping[str, Any]) -> str | None:
    """The request as JSON text, unless its prompt is cut, redacted or in a form that we cannot send."""
    body = {key: value for key, value in request.items() if key not in _NOT_SENT}
    if (messages := coerce.structure(body.pop("messages", None))) and isinstance(messages, list):
        system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
        body["messages"] = system + messages
        tools = body.get("tools") or []
        if not all(map(_is_message, body["messages"])) or not _all_typed(tools, ("function",)):
            return None
    elif not body.get("prompt") or not isinstance(body["prompt"], str | list):
        return None
    text = coerce.text(body) or ""
    return None if _CUT.search(text) else text


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        return False
    content = message.get("content")
    return isinstance(content, str) or _all_typed(content or [], _PARTS)


def _all_typed(items: Any, types: tuple[str, ...]) -> bool:
    return isinstance(items, list) and all(isinstance(i, dict) and i.get("type") in types for i in items)


def _without(row: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if coerce.fold(key) not in names}


def amended(
    amend: Callable[[dict[str, Any]], Mapping[str, Any] | NoRequest], texts: str = ""
) -> Callable[[Records, Reading], Unfolded]:
    """An `unfold` for a flat log. `amend` sees a row by folded name, and gives the columns to add.

    The columns in `texts` give way to its `body`, unless the user says where the prompt is.
    """
    unsent = {*texts.split(), *REQUEST_KEYS, "body"}

    def unfold(records: Records, reading: Reading) -> Unfolded:
        own_prompt = not reading.options["columns"].keys().isdisjoint((*PROMPTS, "body"))

        def row_of(record: dict[str, Any]) -> Iterator[Mapping[str, Any] | NoRequest]:
            # An empty name must not hide the next one that a role has.
            row = {key: None if value == "" else value for key, value in record.items()}
            added = amend({coerce.fold(key): value for key, value in row.items()})
            if isinstance(added, NoRequest):
                yield added
            elif own_prompt:
                yield _without(row, added.keys() - {"body"}) | _without(added, {"body"})
            else:
                yield _without(row, unsent | added.keys()) | {**added}

        return each(row_of)(records, reading)

    return unfold
