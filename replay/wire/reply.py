"""What one request came back with, from a server or from the in-process engine."""

from typing import Literal

import msgspec

Api = Literal["completions", "chat"]
Fault = Literal[
    "refused",  # the server turned this request down (a 4xx other than 408 and 429); it would again
    "server",  # a 408, 429 or 5xx, as a status or inside a stream
    "timeout",
    "cut",  # the stream ended early or the connection was reset
    "unreachable",  # no connection could be made
    "client",  # our side ran out of something, such as open files
]


class Outcome(msgspec.Struct, kw_only=True, gc=False):
    """The part of a reply that is journalled as it came. What was not reported is None."""

    error: str | None = None
    fault: Fault | None = None
    http_status: int | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None
    text: str | None = None
    reasoning: str | None = None
    first_tokens: int | None = None  # in the first chunk that had any, where each chunk has a count


class Reply(Outcome):
    """Times are `time.perf_counter()` readings, or None where they were not measured."""

    sent_at: float | None = None
    queue_age_s: float | None = None  # at sending, how long some request had been awaiting a first token
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float | None = None
    gaps_s: list[float] = []  # between the chunks that carried tokens
    retry_after_s: float | None = None  # the wait that the server asked for; it can be any length
    too_long: bool = False  # we refused it ourselves, as past the context length
