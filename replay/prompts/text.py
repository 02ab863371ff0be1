"""Requests as text, and the token count that we expect the server to report for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay.prompts.constraints import ROW_KEYS
from replay.wire.reply import Api
from traceio.common.errors import TraceError
from traceio.text.request import prompt_fields, user_message, with_thinking
from traceio.text.template import has_media, prompt_ids
from traceio.text.tokenizer import Tokenizer

_MOST_WORDS = 16_384  # each is checked at the start, and this many already tell any blocks apart
_FEWEST_WORDS = 16
_OURS_TO_SET = {
    *("model", "messages", "prompt", "stream", "stream_options", "n", "cache_salt"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos"),
}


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
            probe = prompt_ids(tokenizer, with_thinking({"messages": user_message(" a")}, thinking))
        except Exception as error:
            raise TraceError(
                f"--api chat needs a chat template, and {tokenizer.name!r} has none that works "
                f"({error!s:.100}). Use --api completions, or another --tokenizer."
            ) from error
        self.overhead = len(probe) - len(tokenizer.encode(" a"))

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process can `write`, which needs no tokenizer."""
        return vars(self) | {"_tokenizer": None}

    def write(self, ids: Sequence[int] | np.ndarray) -> dict[str, Any]:
        """The body fields for a prompt of `word_ids`."""
        text = "".join(self._words[np.asarray(ids, np.int64)].tolist())
        return with_thinking({"messages": user_message(text)}, self._thinking)

    def count(self, fields: Mapping[str, Any], words: int) -> Count:
        ids = prompt_ids(self._tokenizer, fields)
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
        fields, token_ids = prompt_fields(row, thinking, api == "chat", (*ROW_KEYS, "extra_body"))
        if isinstance(extra := fields.pop("extra_body", None), dict):
            fields = {key: value for key, value in extra.items() if key not in _OURS_TO_SET} | fields
        return cls("chat" if "messages" in fields else "completions", fields, token_ids)

    def count(self, tokenizer: Tokenizer) -> Count:
        """Never raises: the server has the last word on a prompt that we cannot count."""
        if isinstance(prompt := self.fields.get("prompt"), list):
            return Count(prompt)
        # A chat template is a program, and may raise anything.
        with suppress(Exception):
            if not has_media(self.fields):
                return Count(prompt_ids(tokenizer, self.fields))
        return Count(self.token_ids)


def _whole_words(tokenizer: Tokenizer) -> dict[int, str]:
    """Words that are one token after a space, so that a run of them keeps its length as text."""
    tokens = sorted(tokenizer.plain_tokens.items())
    marked = [(i, token[1:]) for i, token in tokens if not token.isascii()]
    words = {i: " " + word for i, word in (marked or tokens)[:_MOST_WORDS]}
    encoded = tokenizer.pretrained(list(words.values()), add_special_tokens=False)["input_ids"]
    whole = {i: word for (i, word), ids in zip(words.items(), encoded, strict=True) if ids == [i]}
    return whole if len(whole) >= _FEWEST_WORDS else words  # the rest shows as drift
