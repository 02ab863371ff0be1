"""What a logged request says about its prompt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import click
import msgspec

from traceio.common.errors import TraceError

_CHAT_KEYS = (
    "tools",
    "tool_choice",
    "documents",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
)
_ID_KEYS = ("prompt_token_ids", "input_ids", "token_ids")

thinking_option = partial(
    click.option, "--enable-thinking/--no-enable-thinking", "--thinking/--no-thinking", "thinking"
)


def prompt_fields(
    row: str | bytes | Mapping[str, Any],
    thinking: bool | None = None,
    as_chat: bool = False,
    also: Iterable[str] = (),
) -> tuple[dict[str, Any], list[int] | None]:
    """The fields that decide the prompt, with those named in `also`, and the row's own record of its ids.

    With `as_chat`, a text `prompt` becomes one user message. Raises TraceError for a bad row.
    """
    try:
        row = row if isinstance(row, Mapping) else msgspec.json.decode(row, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"The request is not a JSON object ({error}).") from None
    if isinstance(extra := row.get("extra_body"), dict):  # which a client merges into the request
        row = {**extra, **row}
    token_ids = next((row[key] for key in _ID_KEYS if _is_ids(row.get(key))), None)
    fields = {key: row[key] for key in (*also, "add_special_tokens") if row.get(key) is not None}
    messages, prompt = row.get("messages"), row.get("prompt")
    if messages is None:
        prompt = token_ids if prompt is None else prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not _is_ids(prompt):
            prompt = prompt[0]  # the completions API's batch of one
        if not (_is_ids(prompt) or (isinstance(prompt, str) and prompt)):
            raise TraceError(f"The prompt must be one text or one list of token ids, not {prompt!r:.80}.")
        if not as_chat or not isinstance(prompt, str):
            return {"prompt": prompt, **fields}, token_ids
        messages, token_ids = user_message(prompt), None  # those ids have no template around them
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise TraceError(f"The messages must be a list of objects with a role, not {messages!r:.80}.")
    fields |= {key: row[key] for key in _CHAT_KEYS if row.get(key) is not None}
    if not isinstance(options := fields.get("chat_template_kwargs", {}), dict):
        raise TraceError(f"chat_template_kwargs must be an object, not {options!r:.80}.")
    return with_thinking({"messages": messages, **fields}, thinking), token_ids


def user_message(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def with_thinking(fields: dict[str, Any], thinking: bool | None) -> dict[str, Any]:
    if thinking is None:
        return fields
    options = {**fields.get("chat_template_kwargs", {}), "enable_thinking": thinking}
    return {**fields, "chat_template_kwargs": options}


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) == {int}


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
