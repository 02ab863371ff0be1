"""What vLLM does to a request before it tokenises it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from traceio.text.tokenizer import Tokenizer

# A part's type -> the key of its text.
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# A system text's first line that changes with every request of Claude Code, and that vLLM drops.
_BILLING_LINE = "x-anthropic-billing-header"
_CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def has_media(fields: Mapping[str, Any]) -> bool:
    """Whether a message has a part that is not text. What an image costs is the model's own business."""
    contents = (message.get("content") for message in fields.get("messages", ()))
    return any(_text_of(part) is None for parts in contents if isinstance(parts, list) for part in parts)


def stop_clock(tokenizer: Tokenizer, now: datetime) -> None:
    """From here on, a chat template that prints the date prints this one, on any machine."""

    def stopped(template: Any) -> Any:
        if isinstance(template, dict):
            return {name: stopped(each) for name, each in template.items()}
        return template and _CLOCK_CALL.sub(lambda call: repr(now.strftime(call[2])), template)

    tokenizer.pretrained.chat_template = stopped(tokenizer.pretrained.chat_template)


def prompt_ids(tokenizer: Tokenizer, fields: Mapping[str, Any]) -> list[int]:
    text, special = render(tokenizer, fields)
    return tokenizer.encode(text, add_special_tokens=special)


def render(tokenizer: Tokenizer, fields: Mapping[str, Any]) -> tuple[str, bool]:
    """The text of a request without media, and whether the tokenizer adds its special tokens to it.

    A chat template is a program, and may raise anything.
    """
    if "messages" not in fields:
        return fields["prompt"], bool(fields.get("add_special_tokens", True))
    options = {"add_generation_prompt": True, **fields.get("chat_template_kwargs", {}), "tokenize": False}
    for key in ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"):
        if key in fields:
            options[key] = fields[key]
    if "reasoning_effort" in fields:
        options.setdefault("enable_thinking", fields["reasoning_effort"] != "none")
    if fields.get("tools"):
        options["tools"] = [_template_tool(tool["function"]) for tool in fields["tools"]]
    as_parts = _takes_parts(tokenizer)
    messages = [_template_message(message, as_parts) for message in fields["messages"]]
    if any(message["role"] == "developer" for message in messages):
        messages = _without_developer(messages, tokenizer.pretrained.get_chat_template())
    text = tokenizer.pretrained.apply_chat_template(messages, **options)  # it ignores unknown options
    return text, bool(fields.get("add_special_tokens", False))


@functools.lru_cache(maxsize=4)
def _takes_parts(tokenizer: Tokenizer) -> bool:
    """Whether the template goes through a list of parts. vLLM finds that in its source, and we by trying."""
    probe = [{"role": "user", "content": [{"type": "text", "text": "<shown>", "unread": "<hidden>"}]}]
    with suppress(Exception):
        text = tokenizer.pretrained.apply_chat_template(probe, tokenize=False)
        return "<shown>" in text and "<hidden>" not in text
    return False


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and (key := _TEXT_PARTS.get(str(part.get("type")))):
        part = part.get(key)
    return part if isinstance(part, str) else None


def _texts(content: Any) -> list[str]:
    if not isinstance(content, str | list | None):
        raise TypeError("a message's content is neither text nor a list of parts")
    parts = [content] if isinstance(content, str) else content or []
    return [text for text in map(_text_of, parts) if text is not None]


def _template_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: function.get(key) for key in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        kept["strict"] = function["strict"]
    return {"type": "function", "function": kept}


def _template_message(message: Mapping[str, Any], as_parts: bool) -> dict[str, Any]:
    role, texts = message["role"], _texts(message.get("content"))
    if role == "assistant" and not message.get("content") and message.get("refusal"):
        texts = [message["refusal"]]
    if role == "system":
        rests = (t.partition("\n")[2] or None if t.startswith(_BILLING_LINE) else t for t in texts)
        texts = [text for text in rests if text is not None]
    kept = {"role": role, "content": "\n".join(texts if as_parts else filter(None, texts))}
    if as_parts and role != "tool":
        kept["content"] = [{"type": "text", "text": text} for text in texts]
    kept |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key) is not None}
    if role == "assistant":
        if (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
            kept |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if message.get("tool_calls"):
            kept["tool_calls"] = [_template_call(call) for call in message["tool_calls"]]
    return kept


def _template_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that are no JSON object become an empty one."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, dict) else {}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _without_developer(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """For a template that lacks the role, developer and system messages become one system message."""
    if '"developer"' in template or "'developer'" in template:
        return messages
    roles = ("developer", "system")
    rules = ("\n".join(_texts(m["content"])) for m in messages if m["role"] in roles)
    rest = [m for m in messages if m["role"] not in roles]
    if len(rest) == len(messages) - 1 and messages[0]["role"] in roles:
        return [{**messages[0], "role": "system"}, *rest]
    return [{"role": "system", "content": "\n\n".join(filter(None, rules))}, *rest]
