"""From a planned row to the request that is sent, and to the tokens that the server should see in it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from analysis.cache.engine_cache import Tokens
from replay.planning.plan import FREE_OUTPUT, Row
from replay.planning.settings import Settings
from replay.planning.workload import SAMPLING
from replay.prompts.constraints import Constraint
from replay.prompts.ids import IdPrompts
from replay.prompts.text import ChatWriter, Count, TextRow
from replay.wire.reply import Api
from traceio.common.errors import TraceError
from traceio.text.tokenizer import Tokenizer, load_tokenizer

_PAST_VOCABULARY = 1 << 20


class Request(NamedTuple):
    api: Api
    body: dict[str, Any]
    constraint: Constraint | None = None


@dataclass(eq=False)
class Prompts:
    """The tokenizer loads on first use, so a plan of lengths alone never waits for it."""

    settings: Settings
    block_size: int
    tokenizer_name: str
    trust_remote_code: bool = False
    vocab_size: int | None = None
    model_map: Mapping[str, str] = field(default_factory=dict)
    model: str | None = None  # for the rows that the map does not name
    adapters: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.as_chat = self.settings.api == "chat"

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process makes each `request` from our tokens, and loads no tokenizer."""
        return {"_pool": self._pool} | vars(self) | {"tokenizer": None}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name, trust_remote_code=self.trust_remote_code)

    @property
    def overhead(self) -> int:
        """The tokens that the chat template adds to a made-up prompt."""
        return self._writer.overhead if self.as_chat else 0

    def checksum(self) -> int:
        """Changes when the same block ids would give other tokens."""
        return zlib.crc32(self._pool.tobytes())

    def inspect(self, body: str) -> tuple[int | None, bool]:
        """A logged request's token count, and whether it has its own constraint."""
        try:
            row = self._parse(body)
            return row.count(self.tokenizer).tokens, Constraint.of(row.fields) is not None
        except TraceError:
            return None, False  # it fails, with this message, when its turn comes

    def request(self, row: Row, for_json: bool = False) -> Request:
        """Raises TraceError for a logged request that cannot be sent. `for_json` encodes its ids."""
        constraint = self.settings.constraint
        api: Api
        body: dict[str, Any]
        if row.body is None and for_json and not self.as_chat:
            api, body = "completions", {"prompt": msgspec.Raw(self._ids.as_json(self._tokens(row)))}
        elif row.body is None:
            api, body = self._made_up(self._tokens(row))
        else:
            text = self._parse(row.body)
            api, body, constraint = text.api, text.fields, Constraint.of(text.fields) or constraint
        for name in SAMPLING:
            if (value := getattr(row, name)) is not None:
                body[name] = value
        if row.requested_output is not None or api == "completions":
            body["max_tokens"] = row.requested_output or FREE_OUTPUT
        if row.forced:
            body["ignore_eos"] = True
        if constraint is not None:
            constraint.apply(body)
        return Request(api, body, constraint)

    def warm_up(self, number: int, length: int, output: int) -> Request:
        """A request that shares no prefix with any row."""
        api, body = self._made_up(self._ids.unshared("warm-up", number, length))
        return Request(api, body | {"max_tokens": output, "ignore_eos": True})

    def constraint(self, row: Row) -> Constraint | None:
        own = None if row.body is None else Constraint.of(self._parse(row.body).fields)
        return own or self.settings.constraint

    def count(self, row: Row) -> Count:
        """A made-up chat prompt as the engine gets it. This tokenises, so keep it out of the send loop."""
        tokens = self._tokens(row)
        return self._writer.count(self._writer.write(tokens), len(tokens))

    def ids(self, row: Row) -> Tokens | None:
        """The prompt as the engine gets it, or None where we cannot know."""
        if row.body is not None:
            return self._parse(row.body).count(self.tokenizer).ids
        return self.count(row).ids if self.as_chat else self._tokens(row)

    def served(self, row: Row) -> str | None:
        return self.model_map.get(row.model or "", self.model)

    def as_cached(self, row: Row, known: Tokens | None = None) -> Tokens | None:
        """`ids`, changed so that an adapter's prompts share no block with another model's, as in vLLM."""
        tokens = self.ids(row) if known is None else known
        if tokens is None or not len(tokens) or (name := self.served(row)) not in self.adapters:
            return tokens
        return np.r_[tokens[0] + (1 + self.adapters.index(name)) * _PAST_VOCABULARY, tokens[1:]]

    def _parse(self, body: str) -> TextRow:
        return TextRow.parse(body, self.settings.thinking, self.settings.api)

    def _made_up(self, tokens: NDArray[np.int64]) -> tuple[Api, dict[str, Any]]:
        if self.as_chat:
            return "chat", self._writer.write(tokens)
        return "completions", {"prompt": tokens.tolist()}

    def _tokens(self, row: Row) -> NDArray[np.int64]:
        assert row.length is not None
        if row.block_ids:
            return self._ids.traced(row.namespace, row.block_ids, self.block_size, row.length, row.source_row)
        return self._ids.unshared("", row.source_row, row.length)

    @cached_property
    def _writer(self) -> ChatWriter:
        return ChatWriter(self.tokenizer, self.settings.thinking)

    @cached_property
    def _pool(self) -> NDArray[np.int64]:
        if self.as_chat:
            return self._writer.word_ids
        pool, size = self.tokenizer.safe_ids, self.vocab_size
        if size is not None and pool[-1] >= size:
            pool = pool[pool < size]
            if len(pool) < 2:
                raise TraceError(
                    f"The served model has only {size:,} tokens. Name its tokenizer with --tokenizer."
                )
        return pool

    @cached_property
    def _ids(self) -> IdPrompts:
        return IdPrompts(self._pool)
