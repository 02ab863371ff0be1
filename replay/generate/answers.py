"""From a row to its answer: build the request, send it to either engine, and judge the reply."""

from __future__ import annotations

import asyncio
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from replay.backends.engine import Engine
from replay.backends.offline import OfflineEngine
from replay.generate.settings import SAMPLING, Settings
from replay.prompts.constraints import ROW_KEYS, Constraint, Verdict
from replay.prompts.text import TextRow, user_message
from replay.prompts.tokenizer import Tokenizer, load_tokenizer
from replay.sending.loop import closed_loop, run_sync
from replay.wire.client import STREAMING, Client
from replay.wire.endpoint import ServerInfo, api_key, why_unhealthy
from replay.wire.reply import Reply
from traceio.common.display import note
from traceio.common.errors import TraceError

FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 30.0
_TEMPLATE_TOKENS = 1_024  # more than a chat template adds; a server's refusal corrects the exceptions
_PAST_THE_CONTEXT = re.compile(
    r"context (length|size|window)|max_model_len|maximum model length|max_tokens must be at least 1", re.I
)

Status = Literal["ok", "failed", "skipped"]


class Answer(msgspec.Struct, omit_defaults=True, gc=False):
    """One row's journal record. Without `row`, it is the row's value in the output column."""

    row: int
    status: Status
    text: str | None = None
    reasoning_content: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None
    complete: bool | None = None
    valid: bool | None = None
    captures: str | None = None


class EngineGone(Exception):
    """Nothing answers any more. The rows in flight stay unanswered, for --resume."""


@dataclass
class Request:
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

    def __init__(self, settings: Settings, engine: Engine, server: ServerInfo):
        self._settings, self._engine, self._server = settings, engine, server
        limits = (engine.max_model_len, server.max_model_len)
        self._context = min((limit for limit in limits if limit and limit > 0), default=None)
        self._common = {"model": server.model, **STREAMING} | {
            name: getattr(settings, name) for name in SAMPLING
        }

    def build(self, number: int, row: Mapping[str, Any]) -> Request | Answer:
        settings = self._settings
        try:
            text = TextRow.parse({"messages": self._messages(row)}, settings.thinking)
            constraint = Constraint.of({key: row.get(key) for key in ROW_KEYS}) or settings.constraint
            size = len(msgspec.json.encode(text.fields))
        except (TraceError, TypeError) as error:
            return Answer(number, "failed", error=str(error))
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
        return Request(number, body, constraint)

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
        name = self._engine.tokenizer or self._server.root or self._server.model
        tokenizer = load_tokenizer(name, trust_remote_code=self._engine.trust_remote_code)
        if tokenizer.problem:
            note(f"There is no tokenizer for {name!r}, so the server decides which prompts are too long.")
        return tokenizer


def ask_server(
    url: str,
    requests: Iterable[Request],
    settings: Settings,
    record: Callable[[Answer], None],
    exit_message: Callable[[], str | None] = lambda: None,
) -> None:
    async def handle(client: Client, request: Request) -> None:
        retries = 0
        while True:
            reply = await client.send("chat", request.body, keep_text=True)
            if request.shorten(reply):
                continue
            if reply.fault in (None, "refused"):
                break
            if death := exit_message():
                raise EngineGone(death)
            if retries == settings.retries:
                if reply.fault == "unreachable":
                    raise EngineGone(f"The server is gone: {reply.error}")
                # A proxy or an API server outlives its engine, and would fail every row that is left.
                if (reply.http_status or 0) >= 500 and (
                    reason := await asyncio.to_thread(why_unhealthy, url, api_key())
                ):
                    raise EngineGone(f"The server is gone: {reason}")
                break
            # The jitter keeps hundreds of rows that failed together from returning together.
            await asyncio.sleep(min(FIRST_WAIT_S * 2**retries, _LONGEST_WAIT_S) * random.uniform(1, 1.5))
            retries += 1
        record(request.answer(reply))

    async def run() -> None:
        async with Client(url, api_key(), settings.timeout_s) as client:
            await closed_loop(requests, lambda request: handle(client, request), settings.concurrency)

    run_sync(run())


def ask_offline(
    engine: OfflineEngine, requests: Iterable[Request], settings: Settings, record: Callable[[Answer], None]
) -> None:
    again: deque[Request] = deque()
    source = iter(requests)

    def following() -> Request | None:
        return again.popleft() if again else next(source, None)

    jobs: Iterator[Any] = ((request, "chat", request.body) for request in iter(following, None))
    for request, reply in engine.stream(jobs, settings.concurrency):
        if reply.fault == "unreachable":
            raise EngineGone(reply.error)
        if request.shorten(reply):
            again.append(request)  # a refusal is yielded before the next job is drawn
        else:
            record(request.answer(reply))


def _too_long(reply: Reply) -> bool:
    return reply.fault == "refused" and bool(_PAST_THE_CONTEXT.search(reply.error or ""))
