"""From a row to its answer: build the request, and judge the reply."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from replay.backends.target import Target
from replay.generate.settings import SAMPLING, GenerationSettings
from replay.prompts.constraints import ROW_KEYS, Constraint, Verdict
from replay.prompts.text import TextRow
from replay.wire.client import STREAMING
from replay.wire.reply import Reply
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.text.request import user_message
from traceio.text.tokenizer import Tokenizer, load_tokenizer

_TEMPLATE_TOKENS = 1_024  # more than a chat template adds; a server's refusal corrects the exceptions
_PAST_THE_CONTEXT = re.compile(
    r"context (length|size|window)|max_model_len|maximum model length|max_tokens must be at least 1", re.I
)


class Answer(msgspec.Struct, omit_defaults=True, gc=False):
    """One row's journal record. Without `row`, it is the row's value in the output column."""

    row: int
    status: Literal["ok", "failed", "skipped"]
    text: str | None = None
    reasoning_content: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None
    complete: bool | None = None
    valid: bool | None = None
    captures: str | None = None


@dataclass
class Question:
    row: int
    body: dict[str, Any]
    constraint: Constraint | None

    def shorten(self, reply: Reply) -> bool:
        """Where our count was unknown or short, leave the length to the server. True if worth resending."""
        return _too_long(reply) and self.body.pop("max_tokens", None) is not None

    def answer(self, reply: Reply) -> Answer:
        if reply.error is not None:
            return Answer(self.row, "skipped" if _too_long(reply) else "failed", error=reply.error)
        reason = reply.finish_reason
        free = Verdict(None if reason is None else reason != "length")
        verdict = self.constraint.check(reply.text, reason) if self.constraint else free
        counts = reply.prompt_tokens, reply.completion_tokens
        return Answer(
            self.row, "ok", reply.text or "", reply.reasoning or None, reason, *counts, **verdict._asdict()
        )


class Builder:
    """Builds each row's request, or at once its answer where the row cannot be sent."""

    def __init__(self, settings: GenerationSettings, target: Target):
        self._settings, self._target, self._context = settings, target, target.context
        sampling = {name: getattr(settings, name) for name in SAMPLING}
        self._common = {"model": target.model, **STREAMING, **sampling}

    def build(self, number: int, row: Mapping[str, Any]) -> Question | Answer:
        settings = self._settings
        try:
            text = TextRow.parse({"messages": self._messages(row)}, settings.thinking)
            constraint = Constraint.of({key: row.get(key) for key in ROW_KEYS}) or settings.constraint
            size = len(msgspec.json.encode(text.fields))
        except (TraceError, TypeError) as error:
            return Answer(number, "failed", error=str(error))
        except RecursionError:
            return Answer(number, "failed", error="The row's JSON is nested too deeply to be sent.")
        limit, context = settings.max_tokens, self._context
        # A token is at least a byte, so a prompt this small needs no counting.
        if context and size + _TEMPLATE_TOKENS + limit > context:
            tokens = text.count(self._tokenizer).tokens or 0
            if tokens >= context:
                reason = f"The prompt has {tokens:,} tokens, and the context holds {context:,}."
                return Answer(number, "skipped", error=reason)
            limit = min(limit, context - max(tokens, 1))
        body = {**self._common, **text.fields, "max_tokens": limit}
        if settings.seed is not None:
            body["seed"] = settings.seed + number  # so that equal prompts are still sampled apart
        if constraint:
            constraint.apply(body)
        return Question(number, body, constraint)

    def _messages(self, row: Mapping[str, Any]) -> Any:
        column = self._settings.input_column
        value = row[column]
        if value is None or value == "":
            raise TraceError(f"The row has nothing in the column {column!r}.")
        if self._settings.prompt_column is not None:
            if not isinstance(value, str):
                raise TraceError(f"The prompt must be text, not {value!r:.80}. Is it a --messages-column?")
            return user_message(value)
        if isinstance(value, str):  # as in a CSV file
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(value)
            raise TraceError(f"The messages must be a list, not {value!r:.80}. Is it a --prompt-column?")
        return value

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        name = self._target.tokenizer
        tokenizer = load_tokenizer(name, trust_remote_code=self._target.trusts_tokenizer)
        if tokenizer.problem:
            note(f"There is no tokenizer for {name!r}, so the server decides which prompts are too long.")
        return tokenizer


def _too_long(reply: Reply) -> bool:
    """A server says so only in words."""
    return reply.too_long or (reply.fault == "refused" and bool(_PAST_THE_CONTEXT.search(reply.error or "")))
