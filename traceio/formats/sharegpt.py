"""ShareGPT: whole conversations as text, with no times or counts. Each prompt in one is a request."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from traceio.formats import own
from traceio.formats.record import BadRow, Format, NoRequest, Reading, Records, Unfolded, each
from traceio.formats.turns import bad, folded, label, objects
from traceio.values import coerce

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# What data sets of conversations hold. A row with any other key may be a logged request.
_OF_A_DATA_SET = {"id", "conversation_id", "prompt_id", "messages", "system", "tools", "source", "dataset"}
_TURNS = (
    "The rows end with the assistant's answer, so each is read as a conversation, with a request for every "
    "turn. --format chat takes each row whole, as one prompt."
)
_A_REQUEST = (
    "the row looks like a logged request, but those above it like conversations. Give --format chat to take "
    "each row as one prompt, or --format sharegpt"
)
_ANSWER_SENT = (
    "Some rows' messages end with the assistant's answer, which counts as part of the prompt. If the rows "
    "are whole conversations, give --format sharegpt."
)


def _messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": system}] if (system := label(record, "system")) else []
    for message in objects(record, "conversations" if "conversations" in record else "messages"):
        if "role" not in message:
            if (role := _SPEAKERS.get(str(message["from"]).lower())) is None:
                raise bad("from", message["from"], "is not a speaker such as human, gpt or system")
            message = {"role": role, "content": message["value"]}
        messages.append(message)
    return messages


def _conversations(records: Records, reading: Reading) -> Unfolded:
    numbers = itertools.count()  # the files' own ids are often absent, and may repeat

    def take(record: dict[str, Any]) -> Iterator[dict[str, Any] | NoRequest]:
        record, number = folded(record), next(numbers)
        if "messages" in record and not (record.keys() <= _OF_A_DATA_SET or reading.options["format"]):
            raise BadRow("request among conversations", _A_REQUEST)
        messages, tools = _messages(record), coerce.structure(record.get("tools"))
        history: list[dict[str, Any]] = []
        turn, asked = 0, False
        for message in [*messages, None]:
            if message and message["role"] != "assistant":
                asked |= message["role"] != "system"
            elif asked:
                body = {"messages": list(history)} | ({"tools": tools} if tools else {})
                yield {
                    "id": f"{number}:{turn}",
                    "session": label(record, "id") or number,
                    "after": [f"{number}:{turn - 1}"] if turn else [],
                    "body": body | ({"completion": message.get("content")} if message else {}),
                }
                turn, asked = turn + 1, False
            elif not turn:
                if message or not any(other["role"] == "assistant" for other in messages):
                    yield NoRequest("answer with no prompt" if message else "conversation with no prompt")
                continue
            history += [message] if message else []

    return each(take)(records, reading)


def _ends_with_answer(record: Mapping[str, Any]) -> bool:
    """Not so where the last message is the start of an answer that the model is to go on with."""
    messages = coerce.structure(record.get("messages"))
    last = messages[-1] if isinstance(messages, list) and len(messages) > 1 else None
    if not isinstance(last, dict) or last.get("prefix") or last.get("partial"):
        return False
    return _SPEAKERS.get(str(last.get("role", last.get("from")))) == "assistant"


def _refine(format: Format, records: Sequence[Mapping[str, Any]]) -> Format | None:
    if not any("messages" in record for record in records):
        lists = (coerce.structure(record.get("conversations")) for record in records)
        spoken = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in lists)
        return format if spoken else None
    if all(record.keys() <= _OF_A_DATA_SET and _ends_with_answer(record) for record in records):
        return dataclasses.replace(format, notes=(_TURNS,))
    return None


def note_answers(format: Format, records: Sequence[Mapping[str, Any]]) -> Format | None:
    if not own.holds_prompts(records):
        return None
    meant = any(key.endswith("continue_final_message") for record in records for key in record)
    sent = not meant and any(map(_ends_with_answer, records))
    return dataclasses.replace(format, notes=(*format.notes, _ANSWER_SENT)) if sent else format


SHAREGPT = Format(
    "sharegpt",
    marks=("conversations !prompt !input_tokens !prompt_tokens", "messages"),
    columns={"arrival": "arrival"},
    needs=(),
    rows_are_prompts=True,
    refine=_refine,
    unfold=_conversations,
)
