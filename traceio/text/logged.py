"""A logged request's tokens, or the reason why the log does not give them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from traceio.common.errors import TraceError
from traceio.text.request import prompt_fields
from traceio.text.template import has_media, render
from traceio.text.tokenizer import Tokenizer, first_line

# What LiteLLM and Langfuse leave where they cut or removed text.
_is_cut = re.compile(
    r"\(litellm_truncated skipped \d+ chars|<truncated due to size exceeding limit>|\"redacted-by-litellm\""
).search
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
    answer: str = ""  # the recorded output, which `encode` counts
    answer_tokens: int | None = None

    @classmethod
    def of(cls, body: str | None, tokenizer: Tokenizer | None, thinking: bool | None) -> LoggedPrompt:
        if body is None:
            return cls(Unknown.NO_PROMPT)
        marked = any(hint in body for hint in _CUT_HINTS) and _is_cut(body)
        try:
            fields, own_ids = prompt_fields(body, thinking, also=("cache_salt", "completion", "system"))
        except TraceError as error:
            return cls(Unknown.CUT) if marked else cls(Unknown.MALFORMED, str(error))
        system = fields.pop("system", None)  # as Anthropic's API takes it; a single word is a log's label
        if "messages" in fields and isinstance(system, str | list) and " " in str(system):
            fields["messages"] = [{"role": "system", "content": system}, *fields["messages"]]
        if has_media(fields):  # the row's own ids would be the same for any image
            return cls(Unknown.MEDIA)
        answer, prompt = fields.pop("completion", None), fields.get("prompt")
        known = cls(salt=fields.get("cache_salt"))
        if isinstance(answer, str) and not (marked and _is_cut(json.dumps(answer))):
            known.answer = answer
        cut = marked and _is_cut(json.dumps(fields))  # the mark may be in another part of the row
        if isinstance(prompt, list):
            own_ids = prompt
        if own_ids and (own_ids is prompt or cut or tokenizer is None):
            if min(own_ids) < 0 or max(own_ids) > _MOST_TOKEN_ID:
                return cls(Unknown.MALFORMED, f"Token ids must be from 0 to {_MOST_TOKEN_ID:,}.")
            known.tokens = own_ids
            return known
        if cut:
            return cls(Unknown.CUT)
        if tokenizer is None:
            raise TraceError("The log holds text. Give --tokenizer the served model's Hub name or folder.")
        try:
            known.text, known.add_special_tokens = render(tokenizer, fields)
        except Exception as error:  # a chat template is a program
            return cls(Unknown.REFUSED, f"{type(error).__name__}: {first_line(error)}")
        return known


def encode(prompts: Sequence[LoggedPrompt], tokenizer: Tokenizer) -> None:
    for special in (False, True):
        if group := [p for p in prompts if p.text is not None and p.add_special_tokens == special]:
            encoded = tokenizer.encode_many([p.text or "" for p in group], add_special_tokens=special)
            for prompt, tokens in zip(group, encoded, strict=True):
                prompt.tokens = tokens
    if answered := [p for p in prompts if p.answer]:
        for prompt, tokens in zip(answered, tokenizer.encode_many([p.answer for p in answered]), strict=True):
            prompt.answer_tokens = len(tokens)
