"""The stream parser, on captures from real servers and on the shapes that other servers send."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.wire.reply import Reply
from replay.wire.stream import StreamParser, error_message, one_line

WIRE = Path(__file__).parent / "captures"
DONE = b"data: [DONE]\n\n"

# capture: (chunks that carried tokens, prompt, completion and cached tokens, finish reason, fault)
CAPTURES = {
    "vllm-0.35.0/stream_usage.sse": (3, 5, 3, 0, "length", None),
    "vllm-0.35.0/stream_plain.sse": (3, None, None, None, "length", None),
    "vllm-0.35.0/stream_continuous.sse": (3, 5, 3, 0, "length", None),
    "vllm-0.35.0/stream_empty_text.sse": (3, 5, 3, 0, "length", None),
    "vllm-0.35.0/stream_interval_4.sse": (4, 5, 10, 0, "length", None),
    "vllm-0.35.0/stream_partial_utf8.sse": (6, 12, 6, 0, "length", None),
    "vllm-0.35.0/chat_stream.sse": (3, 31, 3, 16, "length", None),
    "vllm-0.35.0/reason_stream.sse": (10, 10, 20, 0, "stop", None),
    "vllm-0.35.0/reason_hidden_stream.sse": (4, 10, 20, 0, "stop", None),
    "vllm-0.35.0/err_engine_died_stream.sse": (3, None, None, None, None, "server"),
    "vllm-0.35.0/err_oov_stream.sse": (0, None, None, None, None, "refused"),
    "llama-server-b9222/stream_usage.sse": (3, 5, 3, 4, "length", None),
    "llama-server-b9222/stream_partial_utf8.sse": (3, 12, 6, 0, "length", None),
    "transformers-5.25.1/stream_usage.sse": (3, 3, 3, None, "length", None),
}


def parse(*pieces, broken=None):
    parser = StreamParser(Reply(), keep_text=True)
    for piece in pieces:
        parser.feed(piece, 1.0)
    return parser.finish(2.0, broken)


def parse_timed(*events):
    """Event number i arrives at time i."""
    parser = StreamParser(Reply(), keep_text=True)
    for now, payload in enumerate(events):
        parser.feed(sse(payload), float(now))
    parser.feed(DONE, 99.0)
    return parser.finish(99.0)


def sse(*payloads):
    return b"".join(b"data: %b\n\n" % json.dumps(p, ensure_ascii=False).encode() for p in payloads)


def text(value, finish=None):
    return {"choices": [{"text": value, "finish_reason": finish}]}


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def usage(completion, **more):
    return {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": completion, **more}}


def check_every_cut(data):
    whole = parse(data)
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    choices = [event["choices"][0] for event in events if event.get("choices")]
    assert whole.text == "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
    assert (whole.error is not None) == any("error" in event for event in events)
    for variant in (data, data.replace(b"\n", b"\r\n")):
        for cut in range(len(variant)):
            assert parse(variant[:cut], variant[cut:]) == whole, cut
        assert parse(*(variant[i : i + 1] for i in range(len(variant)))) == whole
    return whole


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_cut_at_every_byte(name):
    reply = check_every_cut((WIRE / name).read_bytes())
    chunks = 0 if reply.first_token_at is None else len(reply.gaps_s) + 1
    counts = (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
    assert (chunks, *counts, reply.finish_reason, reply.fault) == CAPTURES[name]


def test_every_other_capture_cut_at_every_byte():
    paths = [p for p in WIRE.glob("*/*.sse") if f"{p.parent.name}/{p.name}" not in CAPTURES]
    assert paths
    for path in paths:
        check_every_cut(path.read_bytes())


@pytest.mark.parametrize("name", [name for name, expected in CAPTURES.items() if expected[-1] is None])
def test_a_capture_that_stops_at_any_byte_is_never_a_wrong_success(name):
    data = (WIRE / name).read_bytes()
    whole = parse(data)
    for end in range(len(data)):
        lost = parse(data[:end], broken="the connection was reset")
        assert lost == whole if b"[DONE]" in data[:end] else lost.fault == "cut", end
        ended = parse(data[:end])
        if ended.fault != "cut":
            assert (ended.error, ended.text, ended.finish_reason) == (None, whole.text, whole.finish_reason)
            assert ended.completion_tokens in (None, whole.completion_tokens)


def test_reasoning_is_kept_apart_from_text():
    reply = parse((WIRE / "vllm-0.35.0/reason_stream.sse").read_bytes())
    assert (reply.reasoning, reply.text) == ("I add them", "Four")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.text('a \n\r:\u2028\x85🦒"\\', min_size=1, max_size=4), min_size=1, max_size=5),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    field=st.sampled_from([b"data: ", b"data:", b": ping\ndata: ", b"id: 1\nevent: message\ndata: "]),
    cuts=st.lists(st.integers(0, 400), max_size=6),
)
def test_any_framing_and_any_cuts_give_the_text_that_was_sent(texts, newline, field, cuts):
    data = sse(*map(text, texts), usage(len(texts))) + DONE
    data = data.replace(b"data: ", field).replace(b"\n", newline)
    edges = [0, *sorted(cuts), len(data) + 400]
    reply = parse(*(data[start:end] for start, end in zip(edges, edges[1:], strict=False)))  # noqa: RUF007
    assert (reply.error, reply.text, reply.completion_tokens) == (None, "".join(texts), len(texts))


def test_an_event_may_span_lines_and_follow_a_byte_order_mark():
    reply = parse(b'\xef\xbb\xbfdata: {"choices":\ndata: [{"text": "a"}]}\n\n' + DONE)
    assert (reply.error, reply.text) == (None, "a")


@pytest.mark.parametrize(
    "event",
    [
        {},
        {"choices": None, "usage": None, "created": None, "model": None, "system_fingerprint": None},
        {"choices": [], "error": None},
        {"choices": [{}]},
        {"choices": [{"delta": None, "finish_reason": None, "text": None}]},
        delta(content=None, refusal=None, reasoning=None, tool_calls=[]),
        delta(role="assistant", content=""),
        {"usage": {"prompt_tokens": None, "completion_tokens": -1, "prompt_tokens_details": []}},
        {"usage": {"prompt_tokens": True, "completion_tokens": "3"}},
    ],
)
def test_an_empty_event_is_neither_a_token_nor_a_fault(event):
    reply = parse_timed(event, delta(content="a"), event)
    assert (reply.error, reply.text, reply.first_token_at, reply.last_token_at) == (None, "a", 1, 1)
    assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (None, None, None)


@pytest.mark.parametrize(
    "first",
    [
        delta(refusal="no"),
        delta(tool_calls=[{"index": 0}]),
        delta(role="assistant", content="a"),
        delta(content=[{"type": "text", "text": "a"}]),
    ],
)
def test_any_generated_output_is_the_first_token(first):
    assert parse_timed(delta(role="assistant"), first, delta(content="b")).first_token_at == 1


@pytest.mark.parametrize(
    ("events", "first", "last"),
    [
        ([text(""), text("a"), text("", "stop"), usage(3)], 0, 2),  # special tokens have no text
        ([text(""), text("a"), text("", "stop"), usage(2)], 0, 1),
        ([text(""), text("a"), text("", "stop"), usage(1)], 1, 1),
        ([text("a"), text("", "stop")], 0, 0),
        ([delta(role="assistant"), delta("stop"), usage(0)], None, None),
    ],
)
def test_a_chunk_without_text_is_a_token_only_if_the_count_leaves_room(events, first, last):
    reply = parse_timed(*events)
    assert (reply.error, reply.first_token_at, reply.last_token_at) == (None, first, last)


@pytest.mark.parametrize(
    ("data", "fault", "words"),
    [
        (sse({"error": "plain words"}), "server", "plain words"),
        (sse({"error": {"message": "slow down", "code": 429}}), "server", "slow down"),
        (sse({"object": "error", "message": "bad id", "code": 400}), "refused", "bad id"),
        (b"event: error\ndata: overloaded\n\n", "server", "overloaded"),
        (b'error: {"message": "no slot"}\n\n', "server", "no slot"),
        (sse(text("", "abort")), "server", "'abort'"),
        (b"data: {oops\n\n", "server", "unreadable response: {oops"),
        (b"data: " + b"[" * 100_000 + b"\n\n", "server", "unreadable"),
    ],
    ids=range(8),
)
def test_a_fault_inside_the_stream_keeps_its_words(data, fault, words):
    reply = parse(sse(text("a")), data, DONE)
    assert reply.fault == fault
    assert words in reply.error


def test_a_stream_with_nothing_in_it_is_a_failure():
    assert parse().fault == parse(DONE).fault == "cut"


@pytest.mark.parametrize(
    ("events", "fault"),
    [
        ([delta(role="assistant", content=""), usage(0)], "server"),
        ([usage(0)], "server"),
        ([text(""), usage(0)], "server"),
        ([text("", "stop"), usage(0)], None),
        ([text("a"), usage(0)], None),
        ([usage(3)], None),
    ],
)
def test_no_token_and_no_finish_reason_is_a_failure(events, fault):
    assert parse(sse(*events), DONE).fault == fault


def test_json_that_only_python_writes_is_read():
    odd = b'data: {"choices":[{"text":"a\\ud83e\xff","logprobs":{"x":-Infinity}}]}\n\n'
    reply = parse(odd + DONE)
    assert (reply.error, reply.text) == (None, "a?\ufffd")


def test_an_unstreamed_reply_has_counts_and_no_token_times():
    body = (WIRE / "vllm-0.35.0/chat.json").read_bytes()
    reply = StreamParser(Reply(), keep_text=True).finish_unstreamed(body, 1.0)
    assert (reply.error, reply.text, reply.completion_tokens) == (None, "Hello! How", 3)
    assert reply.first_token_at is None
    assert StreamParser(Reply()).finish_unstreamed(b'{"status": "up"}', 1.0).fault == "server"


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_an_unstreamed_reply_that_was_aborted_failed(reason):
    body = json.dumps({"choices": [{"message": {"content": "par"}, "finish_reason": reason}]}).encode()
    assert reason in StreamParser(Reply()).finish_unstreamed(body, 1.0).error


def test_error_bodies_give_the_servers_words():
    assert error_message((WIRE / "vllm-0.35.0/err_too_long.json").read_bytes()).startswith("This model's max")
    assert error_message((WIRE / "transformers-5.25.1/chat_stream.json").read_bytes()).startswith(
        "Unexpected"
    )
    assert error_message(b"<h1>Bad Gateway</h1>") == "<h1>Bad Gateway</h1>"


def test_a_message_is_short_printable_and_holds_no_part_of_the_key():
    assert one_line("a\n\x1b[31m b") == "a ?[31m b"
    assert "sk-" not in one_line("x" * 995 + "sk-secret-key", "sk-secret-key")


@pytest.mark.parametrize("data", [b"", b"data: ping\n", b'data: "abc"\n', b'data: {"message": "alive"}\n'])
def test_a_named_event_is_passed_over_wherever_the_bytes_are_cut(data):
    body = sse(text("a")) + b"event: ping\n" + data + b"\nevent: chunk\n" + sse(text("b", "stop")) + DONE
    for cut in range(len(body)):
        reply = parse(body[:cut], body[cut:])
        assert (reply.error, reply.text) == (None, "ab"), cut
