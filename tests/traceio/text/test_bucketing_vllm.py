"""What the ids predict, against the real CPU vLLM given the original text."""

import json
import os
import urllib.request

import pytest

import analysis
import traceio
from tests.replay.text_support import MODEL, write_rows
from traceio.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.vllm

RULES = (
    "You answer questions about parcels for a shop in Zürich. Be brief, be polite, and never guess a date."
)
STORY = "Once upon a time, in a village by the river, there lived a miller who had three sons and a cat 🙂"
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}]
FIND = {
    "strict": True,
    "parameters": {"required": [], "type": "object"},
    "description": "Où?",
    "name": "find",
}
# The model's own template prints no tools.
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"parcel": 7}'}}


def chat(*turns, **more):
    return {"messages": [{"role": role, "content": content} for role, content in turns], **more}


def requests():
    first = ("system", RULES), ("user", "Where is my parcel? I ordered it on Monday, and it has not come.")
    with_tools = chat(*first, ("assistant", None), ("tool", "In Basel."), tools=TOOLS, tool_choice="none")
    with_tools["messages"][2]["tool_calls"] = [CALL]
    with_tools["messages"][3]["tool_call_id"] = "c1"
    return [
        chat(*first),
        chat(*first),
        chat(*first, ("assistant", "It left our store today."), ("user", "When will it be here?")),
        chat(("system", RULES), ("user", "Can I return these shoes?")),
        chat(
            ("developer", RULES), ("user", [{"type": "text", "text": text} for text in ("Hello.", "Help!")])
        ),
        chat(("system", f"x-anthropic-billing-header: cch=1\n{RULES}"), first[1]),
        with_tools,
        with_tools | {"messages": with_tools["messages"][:2]},
        with_tools | {"tools": [*TOOLS, {"function": FIND, "type": "function"}]},
        chat(("user", STORY)),
        chat(*first, cache_salt="another team"),
        {"prompt": STORY},
        {"prompt": STORY + " The cat wore boots."},
        *({"prompt": list(range(1000, end))} for end in (1032, 1032, 1033)),
    ]


def usage(url, row, salt):
    # The salt keeps these requests from whatever the shared server has cached.
    body = row | {"model": MODEL, "max_tokens": 1, "cache_salt": salt + row.get("cache_salt", "")}
    path = "/v1/chat/completions" if "messages" in row else "/v1/completions"
    request = urllib.request.Request(
        url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=120) as reply:
        counts = json.load(reply)["usage"]
    return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("template", [None, WITH_TOOLS], ids=["own template", "with tools"])
def test_the_text_sent_one_at_a_time_gives_the_cached_tokens_that_the_ids_predict(
    vllm_url, template, tmp_path
):
    tokenizer, sent = MODEL, requests()
    if template:
        tokenizer, pretrained = tmp_path / "tokenizer", load_tokenizer(MODEL).pretrained
        pretrained.save_pretrained(tokenizer)
        (tokenizer / "chat_template.jinja").write_text(template)
        sent = [row | {"chat_template": template} if "messages" in row else row for row in sent]
    log = write_rows(tmp_path / "log.jsonl", [row | {"completion_tokens": 1} for row in requests()])
    trace = traceio.bucketize(log, tmp_path / "trace.parquet", tokenizer=tokenizer)
    predicted = analysis.Reuse(trace).engine(1000, by="request")["cached_tokens"]
    lengths, salt = trace.requests.collect()["token_count"], os.urandom(8).hex()
    assert [usage(vllm_url, row, salt) for row in sent] == list(zip(lengths, predicted, strict=True))
    assert predicted.n_unique() >= 4 and predicted[-3:].to_list() == [0, 16, 32]
