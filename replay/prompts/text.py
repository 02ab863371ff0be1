"""Requests as text, and the token count that we expect the server to report for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import click
import msgspec
import numpy as np

from replay.prompts.constraints import ROW_KEYS
from replay.prompts.tokenizer import Tokenizer
from replay.wire.reply import Api
from traceio.common.errors import TraceError

# What a logged request says about its prompt. Its model, lengths and streaming are the replay's to set.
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
_MOST_WORDS = 16_384  # each is checked at the start, and this many already tell any blocks apart
_FEWEST_WORDS = 16

thinking_option = partial(
    click.option, "--enable-thinking/--no-enable-thinking", "--thinking/--no-thinking", "thinking"
)


class Count(NamedTuple):
    """What the server should see. None is unknown.

    For made-up text, `tokens = words + template_overhead + drift`.
    """

    ids: list[int] | None = None
    template_overhead: int | None = None  # tokens that the template adds around the content
    drift: int | None = None  # tokens gained (or lost, if negative) when the text is tokenised again

    @property
    def tokens(self) -> int | None:
        return None if self.ids is None else len(self.ids)


class ChatWriter:
    """Turns made-up id prompts into chat messages, one word an id, so equal prefixes stay equal text."""

    def __init__(self, tokenizer: Tokenizer, thinking: bool | None = None):
        self._tokenizer = tokenizer
        self._thinking = thinking
        words = _whole_words(tokenizer)
        self.word_ids = np.fromiter(words, np.int64, len(words))
        self._words = np.empty(self.word_ids.max() + 1, object)
        self._words[self.word_ids] = list(words.values())
        try:
            # One letter is one token wherever it stands, also after a template has trimmed the content.
            probe = _chat_ids(tokenizer, with_thinking({"messages": user_message(" a")}, thinking))
        except Exception as error:
            raise TraceError(
                f"--api chat needs a chat template, and {tokenizer.name!r} has none that works "
                f"({error!s:.100}). Use --api completions, or another --tokenizer."
            ) from error
        self.overhead = len(probe) - len(tokenizer.encode(" a"))

    def write(self, ids: Sequence[int] | np.ndarray) -> dict[str, Any]:
        """The body fields for a prompt of `word_ids`."""
        text = "".join(self._words[np.asarray(ids, np.int64)].tolist())
        return with_thinking({"messages": user_message(text)}, self._thinking)

    def count(self, fields: Mapping[str, Any], words: int) -> Count:
        ids = _chat_ids(self._tokenizer, fields)
        return Count(ids, self.overhead, len(ids) - self.overhead - words)


@dataclass(frozen=True)
class TextRow:
    """A row that brings its own prompt."""

    api: Api
    fields: dict[str, Any]  # what to send: the prompt as it came, and any constraint
    token_ids: list[int] | None = None  # the row's own record of its prompt's ids

    @classmethod
    def parse(
        cls, row: str | bytes | Mapping[str, Any], thinking: bool | None = None, api: Api | None = None
    ) -> TextRow:
        """With `api="chat"`, a text `prompt` becomes one user message. Raises TraceError for a bad row."""
        try:
            row = row if isinstance(row, Mapping) else msgspec.json.decode(row, type=dict)
        except (msgspec.DecodeError, RecursionError) as error:
            raise TraceError(f"The request is not a JSON object ({error}).") from None
        token_ids = next((row[key] for key in _ID_KEYS if _is_ids(row.get(key))), None)
        fields = {key: row[key] for key in (*ROW_KEYS, "add_special_tokens") if row.get(key) is not None}
        messages, prompt = row.get("messages"), row.get("prompt")
        if messages is None:
            prompt = token_ids if prompt is None else prompt
            if isinstance(prompt, list) and len(prompt) == 1 and not _is_ids(prompt):
                prompt = prompt[0]  # the completions API's batch of one
            if not (_is_ids(prompt) or (isinstance(prompt, str) and prompt)):
                raise TraceError(f"The prompt must be one text or one list of token ids, not {prompt!r:.80}.")
            if api != "chat" or not isinstance(prompt, str):
                return cls("completions", {"prompt": prompt, **fields}, token_ids)
            messages, token_ids = user_message(prompt), None  # those ids have no template around them
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise TraceError(f"The messages must be a list of objects with a role, not {messages!r:.80}.")
        fields |= {key: row[key] for key in _CHAT_KEYS if row.get(key) is not None}
        if not isinstance(options := fields.get("chat_template_kwargs", {}), dict):
            raise TraceError(f"chat_template_kwargs must be an object, not {options!r:.80}.")
        return cls("chat", with_thinking({"messages": messages, **fields}, thinking), token_ids)

    def count(self, tokenizer: Tokenizer) -> Count:
        """Never raises: the server has the last word on a prompt that we cannot count."""
        prompt = self.fields.get("prompt")
        if isinstance(prompt, list):
            return Count(prompt)
        # A chat template is a program, and may raise anything.
        with suppress(Exception):
            if prompt is not None:
                special = self.fields.get("add_special_tokens", True)
                return Count(tokenizer.encode(prompt, add_special_tokens=special))
            # How parts are joined, and what an image costs, is the server's own business.
            if all(isinstance(message.get("content"), str | None) for message in self.fields["messages"]):
                return Count(_chat_ids(tokenizer, self.fields))
        return Count(self.token_ids)


def user_message(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def with_thinking(fields: dict[str, Any], thinking: bool | None) -> dict[str, Any]:
    if thinking is None:
        return fields
    options = {**fields.get("chat_template_kwargs", {}), "enable_thinking": thinking}
    return {**fields, "chat_template_kwargs": options}


def _chat_ids(tokenizer: Tokenizer, fields: Mapping[str, Any]) -> list[int]:
    """Follow what vLLM does to a request before it hands it to the template."""
    options = {"add_generation_prompt": True, **fields.get("chat_template_kwargs", {}), "tokenize": False}
    for key in ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"):
        if key in fields:
            options[key] = fields[key]
    if "reasoning_effort" in fields:
        options.setdefault("enable_thinking", fields["reasoning_effort"] != "none")
    if fields.get("tools"):
        options["tools"] = [_template_tool(tool["function"]) for tool in fields["tools"]]
    messages = [_template_message(message) for message in fields["messages"]]
    if any(message["role"] == "developer" for message in messages):
        messages = _without_developer(messages, tokenizer.pretrained.get_chat_template())
    text = tokenizer.pretrained.apply_chat_template(messages, **options)  # it ignores unknown options
    return tokenizer.encode(text, add_special_tokens=fields.get("add_special_tokens", False))


def _template_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: function.get(key) for key in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        kept["strict"] = function["strict"]
    return {"type": "function", "function": kept}


def _template_message(message: Mapping[str, Any]) -> dict[str, Any]:
    kept = {"role": message["role"], "content": message.get("content") or ""}
    kept |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key) is not None}
    if message["role"] == "assistant":
        if (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
            kept |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if message.get("tool_calls"):
            kept["tool_calls"] = [_template_call(call) for call in message["tool_calls"]]
    return kept


def _template_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments, type=dict)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _without_developer(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """For a template that lacks the role, developer and system messages become one system message."""
    if '"developer"' in template or "'developer'" in template:
        return messages
    roles = ("developer", "system")
    rules = "\n\n".join(m["content"] for m in messages if m["role"] in roles and m["content"])
    return [{"role": "system", "content": rules}, *(m for m in messages if m["role"] not in roles)]


def _whole_words(tokenizer: Tokenizer) -> dict[int, str]:
    """Words that are one token after a space, so that a run of them keeps its length as text."""
    tokens = sorted(tokenizer.plain_tokens.items())
    marked = [(i, token[1:]) for i, token in tokens if not token.isascii()]
    words = {i: " " + word for i, word in (marked or tokens)[:_MOST_WORDS]}
    encoded = tokenizer.pretrained(list(words.values()), add_special_tokens=False)["input_ids"]
    whole = {i: word for (i, word), ids in zip(words.items(), encoded, strict=True) if ids == [i]}
    return whole if len(whole) >= _FEWEST_WORDS else words  # the rest shows as drift


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
