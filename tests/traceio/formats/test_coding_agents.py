"""The logs of Claude Code and Codex."""

import pytest

import traceio
from tests.traceio.formats.agent_rows import column, totals, turns, written
from traceio import TraceError
from traceio.formats import coding_agents


def at(second):
    return {"timestamp": f"1970-01-01T00:00:{second:06.3f}Z"}


def said(second, **keys):
    line = {"sessionId": "s", "uuid": f"u{second}", "type": "user", "message": {"role": "user"}}
    return at(second) | line | keys


def replied(second, id, output=30, model="m", **keys):
    usage = {"input_tokens": 4, "cache_creation_input_tokens": 296, "cache_read_input_tokens": 1000}
    message = {"id": id, "role": "assistant", "model": model, "usage": usage | {"output_tokens": output}}
    return said(second, type="assistant", message=message, **keys)


SESSION = [said(1), replied(2, "a", 1), said(3), replied(4, "a", 90), said(6), replied(8, "b")]
MAPPING = {"arrival": "timestamp", "input_tokens": "message.usage.input_tokens"}


@pytest.mark.parametrize("columns", [{}, MAPPING], ids=["as it is", "mapped"])
def test_a_claude_reply_is_one_request_with_its_whole_prompt(columns, read_records, monkeypatch):
    monkeypatch.setattr(coding_agents, "_OPEN_REPLIES", 1)
    trace = read_records(*SESSION, replied(9, "c", model="<synthetic>"), columns=columns)
    assert turns(trace) == {"a": (1, [], None), "b": (6, ["a"], 2)}
    assert list(totals(trace).values()) == [2600, 2000, 120, 2, 1]
    assert column(trace, "latency_s") == [3, 2]
    reasons = {"not a model call": 3, "further line of a reply": 1, "reply made up by the client": 1}
    assert (trace.quality.read, trace.quality.skip_reasons) == (7, reasons)
    assert len(trace.quality.notes) == bool(columns)


def test_claude_turns_follow_their_parents_through_sub_agents_and_rewinds(read_records):
    side = {"isSidechain": True}
    trace = read_records(
        *(said(1, parentUuid=None), replied(2, "main", parentUuid="u1")),
        *(said(3, parentUuid=None, **side), replied(4, "x", parentUuid="u3", **side)),
        *(said(5, parentUuid=None, **side), said(6, parentUuid="u4", **side)),
        *(replied(7, "y", parentUuid="u5", **side), replied(8, "x2", parentUuid="u6", **side)),
        *(said(9, parentUuid="u2"), replied(10, "undone", parentUuid="u9")),
        *(said(11, parentUuid="u2"), replied(12, "again", parentUuid="u11")),
    )
    after = {id: after for id, (_, after, _) in turns(trace).items()}
    assert after == {"main": [], "x": [], "y": [], "x2": ["x"], "undone": ["main"], "again": ["main"]}


def test_a_project_folder_counts_resumed_history_once(tmp_path):
    dated = [line | {"timestamp": line["timestamp"].replace("1970", "2026")} for line in SESSION]
    written(tmp_path / "a.jsonl", {"type": "summary", "leafUuid": "u1"})
    written(tmp_path / "b.jsonl", *dated[:4])
    written(tmp_path / "c.jsonl", *dated)
    trace = traceio.read(tmp_path)
    assert (trace.num_requests, trace.quality.duplicates) == (2, 1)


def test_a_bad_claude_line_is_named_and_can_be_skipped(read_records):
    lines = [*SESSION, said(9) | {"timestamp": "later"}]
    with pytest.raises(TraceError, match="line 7: timestamp 'later'"):
        read_records(*lines)
    assert read_records(*lines, skip_bad=True).num_requests == 2


def record(second, type, /, **payload):
    return at(second) | {"type": type, "payload": payload}


def item(second, type, **payload):
    return record(second, "response_item", type=type, **payload)


def counted(second, tokens, total):
    usage = {"input_tokens": tokens, "cached_input_tokens": 100, "output_tokens": 60}
    info = {"last_token_usage": usage, "total_token_usage": {"total_tokens": total}}
    return record(second, "event_msg", type="token_count", info=info)


def test_codex_counts_a_request_once_and_times_it_by_its_items(read_records):
    trace = read_records(
        *(record(0, "session_meta", id="s"), record(0, "turn_context", model="m")),
        *(item(1, "message", role="user"), record(1, "event_msg", type="token_count", info=None)),
        *(item(2, "reasoning"), item(3, "function_call"), item(5, "function_call_output")),
        *(counted(5, 1200, 1260), counted(6, 1200, 1260), record(6, "turn_context", model="n")),
        *(item(7, "message", role="assistant"), counted(8, 1500, 2820)),
        *(
            item(10, "message", role="user"),
            item(11, "reasoning"),
            record(12, "event_msg", type="turn_aborted"),
        ),
        *(item(20, "message", role="user"), item(21, "reasoning"), counted(22, 1600, 4480)),
    )
    assert turns(trace) == {"s:0": (1, [], None), "s:1": (5, ["s:0"], 2), "s:2": (20, ["s:1"], 13)}
    assert (column(trace, "latency_s"), column(trace, "model")) == ([2, 2, 1], ["m", "n", "n"])
    assert (totals(trace)["input_tokens"], trace.quality.skip_reasons["repeated count"]) == (4300, 1)


@pytest.mark.parametrize(
    ("copied", "own"),
    [([10.01, 10.02], 15), ([2, 7], 15), ([10.01, 10.02], 10.5)],
    ids=["stamped anew", "with their own times", "with a quick first reply"],
)
def test_a_codex_fork_leaves_out_its_parents_requests(copied, own, read_records):
    fork, older, newer = (f"0190000{n}-0000-7000-8000-000000000000" for n in (5, 1, 6))
    trace = read_records(
        record(10, "session_meta", id=fork, forked_from_id="parent"),
        *(record(copied[0], "session_meta", id="parent"), record(copied[0], "turn_context", turn_id=older)),
        *(counted(copied[0], 100, 1), counted(copied[1], 200, 2)),
        record(10.1, "turn_context", turn_id=newer if own < 11 else None),
        counted(own, 300, 3),
    )
    assert (column(trace, "input_tokens"), column(trace, "session")) == ([300], [fork])
    assert trace.quality.skip_reasons["copied from the session it forks"] == 2
