"""Logs that the first release read correctly give the same rows, whichever newer format they resemble."""

import json

import pytest

import traceio
from tests.traceio.reader_rows import refusal, write

ASKED, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
TURNS = [ASKED, ANSWER, ASKED, ANSWER]
ROW = {"timestamp": "2026-03-02T09:00:00Z", "input_tokens": 3, "output_tokens": 2}


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([{"messages": TURNS, "ts": "2026-03-02"}], {"arrival": "ts"}),
        ([{"messages": TURNS, "wanted": 5}], {"output_tokens": "wanted"}),
        ([{"messages": TURNS, "top_k": 3}], {}),
        ([{"messages": TURNS, "chat_template_kwargs": {"continue_final_message": True}}], {}),
        ([{"messages": [ASKED, ANSWER | {"prefix": True}]}], {}),
        ([{"messages": [ASKED, ANSWER | {"partial": True}]}], {}),
        ([{"messages": [ANSWER]}], {}),
        ([{"messages": TURNS}, {"messages": TURNS}, {"messages": TURNS[:3]}], {}),
        ([{"messages": [ASKED], "conversations": []}], {}),
    ],
)
def test_a_logged_request_is_sent_whole_even_if_it_ends_with_an_answer(rows, columns, tmp_path):
    trace = traceio.read(write(tmp_path / "log", rows), columns=columns)
    sent = [json.loads(body)["messages"] for body in trace.requests.collect()["body"]]
    assert (trace.format, sent) == ("chat", [row["messages"] for row in rows])


def test_conversations_with_other_keys_are_one_option_away(tmp_path):
    path = write(tmp_path / "log", [{"messages": TURNS, "topic": "x"}])
    assert "--format sharegpt" in traceio.read(path).quality.notes[0]
    assert traceio.read(path, format="sharegpt").num_requests == 2


def test_a_late_request_is_not_taken_for_a_conversation(tmp_path):
    path = write(tmp_path / "log", [*[{"messages": TURNS}] * 300, {"messages": TURNS, "max_tokens": 5}])
    assert "line 301: the row looks like a logged request" in refusal(path)
    assert traceio.read(path, format="chat").num_requests == 301


@pytest.mark.parametrize(
    ("more", "role"),
    [
        ({"status_code": "UNSET"}, "ok"),
        ({"status_code": 0}, "ok"),
        ({"after": [{"page": 1}]}, "after"),
        ({"cached_tokens": "yes"}, "cached_tokens"),
        ({"first_token": "Hello"}, "first_token"),
        ({"duration_ms": "12ms"}, "latency_ms"),
    ],
)
def test_a_familiar_name_with_another_meaning_is_told_and_left_unread(more, role, tmp_path):
    path = write(tmp_path / "log", [ROW | more])
    trace = traceio.read(path)
    assert trace.requests.select("ok", "input_tokens").collect().rows() == [(True, 3)]
    (note,) = trace.quality.notes
    assert f"Give --column {role}= " in note
    assert traceio.read(path, columns={role: ""}).quality.notes == []


@pytest.mark.parametrize(
    ("row", "format", "right"),
    [
        (ROW | {"conversations": ["c1"]}, "table", {"input_tokens": 3}),
        (ROW | {"payload": {"messages": [ASKED]}}, "table", {"body": None}),
        (ROW | {"end": "2026-03-02T09:00:02Z", "duration_ms": 5}, "table", {"latency_s": 2}),
        ({"created_at": "2026-03-02", "model_parameters": {"top_p": 1}}, "swissai", {"top_p": 1}),
    ],
)
def test_a_newer_name_takes_nothing_from_an_older_one(row, format, right, tmp_path):
    trace = traceio.read(write(tmp_path / "log", [row]))
    assert (trace.format, trace.requests.select(list(right)).collect().to_dicts()) == (format, [right])
