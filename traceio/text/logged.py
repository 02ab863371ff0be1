"""A logged request's tokens, or the reason why the log does not give them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from traceio.common.errors import TraceError
from traceio.text.request import prompt_fields
from traceio.text.template import has_media, render
from traceio.text.tokenizer import Tokenizer, first_line

# What LiteLLM and Langfuse leave where they cut or removed text.
_CUT = re.compile(
    r"\(litellm_truncated skipped \d+ chars|<truncated due to size exceeding limit>|\"redacted-by-litellm\""
)
_CUT_HINTS = ("litellm", "<truncated")  # found many times faster than the pattern
_MOST_TOKEN_ID = 2**31 - 1


class Unknown(StrEnum):
    NO_PROMPT = "no prompt"
    MEDIA = "an image or another part that is not text"
    CUT = "cut or redacted text"
    SHORT = "under half the logged length"
    MALFORMED = "not a valid request"
    REFUSED = "refused by the chat template"


@dataclass
class LoggedPrompt:
    """Has `unknown`, or `tokens`, or a `text` that `encode` turns into them."""

    unknown: Unknown | None = None
    detail: str = ""  # may quote the log
    text: str | None = None
    add_special_tokens: bool = False
    tokens: Sequence[int] = ()
    salt: object = None  # vLLM shares no block between requests with different ones

    @classmethod
    def of(cls, body: str | None, tokenizer: Tokenizer | None, thinking: bool | None) -> LoggedPrompt:
        if body is None:
            return cls(Unknown.NO_PROMPT)
        cut = any(hint in body for hint in _CUT_HINTS) and _CUT.search(body)
        try:
            fields, own_ids = prompt_fields(body, thinking, also=("cache_salt",))
        except TraceError as error:
            return cls(Unknown.CUT) if cut else cls(Unknown.MALFORMED, str(error))
        if has_media(fields):  # the row's own ids would be the same for any image
            return cls(Unknown.MEDIA)
        salt, prompt = fields.get("cache_salt"), fields.get("prompt")
        if isinstance(prompt, list):
            own_ids = prompt
        if own_ids and (own_ids is prompt or cut or tokenizer is None):
            if min(own_ids) < 0 or max(own_ids) > _MOST_TOKEN_ID:
                return cls(Unknown.MALFORMED, f"Token ids must be from 0 to {_MOST_TOKEN_ID:,}.")
            return cls(tokens=own_ids, salt=salt)
        if cut:
            return cls(Unknown.CUT)
        if tokenizer is None:
            raise TraceError("The log holds text. Give --tokenizer the served model's Hub name or folder.")
        try:
            text, special = render(tokenizer, fields)
        except Exception as error:  # a chat template is a program
            return cls(Unknown.REFUSED, f"{type(error).__name__}: {first_line(error)}")
        return cls(text=text, add_special_tokens=special, salt=salt)


def encode(prompts: Sequence[LoggedPrompt], tokenizer: Tokenizer) -> None:
    for special in (False, True):
        if group := [p for p in prompts if p.text is not None and p.add_special_tokens == special]:
            encoded = tokenizer.encode_many([p.text or "" for p in group], add_special_tokens=special)
            for prompt, tokens in zip(group, encoded, strict=True):
                prompt.tokens = tokens
