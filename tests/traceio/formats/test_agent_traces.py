"""Weka, FreeInference, TraceLab and ShareGPT."""

import json

import polars as pl
import pytest

import traceio
from tests.traceio.formats.agent_rows import column, hits, totals, turns, written
from traceio import TraceError, links
from traceio.parse import jsonlines, textfile


def call(t, tokens=130, **keys):
    ids = list(range(1, tokens // 64 + 1))
    return {
        "t": t,
        "type": "s",
        "model": "m",
        "in": tokens,
        "out": 8,
        "hash_ids": ids,
        "api_time": 1.0,
        **keys,
    }


def weka(id, *requests, scope="local"):
    requests = requests or [call(0.0, think_time=0.0), call(3.0, 200, think_time=2.5, ttft=0.25)]
    return {"id": id, "block_size": 64, "requests": requests} | ({"hash_id_scope": scope} if scope else {})


def helper(t, *requests, **keys):
    return {"t": t, "type": "subagent", "agent_id": "x", "duration_ms": 1000, "requests": requests, **keys}


@pytest.mark.parametrize(("scope", "hit"), [("local", 4), ("global", 7), (None, 4)])
@pytest.mark.parametrize("form", ["lines", "files", "frame", "pandas"])
def test_weka_ids_match_within_their_scope(scope, hit, form, tmp_path):
    sessions = [weka(id, scope=scope) for id in "vw"]
    trace = traceio.read(
        {
            "lines": written(tmp_path / "t.jsonl", *sessions),
            "files": [written(tmp_path / f"{one['id']}.json", one) for one in sessions],
            "frame": pl.read_ndjson(tmp_path / "t.jsonl"),
            "pandas": pl.read_ndjson(tmp_path / "t.jsonl").to_pandas(),
        }[form]
    )
    assert (trace.format, totals(trace)["input_tokens"], hits(trace)) == ("weka", 660, (hit, 10))
    assert turns(trace)["w:1"] == (3, ["w:0"], 2.5)
    assert column(trace, "ttft_s") == [None, None, 0.25, 0.25]
    assert any("--shared-ids" in note for note in trace.quality.notes) == (scope is None)


@pytest.mark.parametrize("origin", [0, 10], ids=["from the entry", "from the session"])
def test_weka_sub_agents_fork_and_join(origin, read_records):
    inner = [call(origin + 0.0, think_time=0.0), call(origin + 12.0)]
    background = helper(11.0, call(0.0), duration_ms=None, status="async_launched")
    session = weka(
        "w", call(0.0), helper(10.0, *inner), background, helper(12.0), call(25.0, think_time=24.0)
    )
    trace = read_records(session)
    assert turns(trace) == {
        "w:0": (0, [], None),
        "w:1:0": (10, ["w:0"], 9),
        "w:2:0": (11, ["w:0"], 10),
        "w:1:1": (22, ["w:1:0"], 11),
        "w:4": (25, ["w:0", "w:1:1"], 2),
    }
    assert set(column(trace, "session")) == {"w"}


@pytest.mark.parametrize(
    ("session", "problem"),
    [
        (weka("x", {"t": 0}), "has no 'in'"),
        (weka("x", call("noon")), "t 'noon' is not a number"),
        (weka("x", scope="team"), "neither local nor global"),
        (weka("x", 7), "not a list of objects"),
    ],
)
def test_a_bad_session_is_named_and_can_be_skipped(session, problem, read_records):
    with pytest.raises(TraceError, match=f"line 2: .*{problem}"):
        read_records(weka("w"), session)
    assert read_records(weka("w"), session, skip_bad=True).num_requests == 2


def test_a_line_that_holds_a_session_has_a_limit_of_its_own(read_records, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(textfile, "MAX_LINE_BYTES", 10_000)
    monkeypatch.setattr(jsonlines, "MAX_SESSION_BYTES", 100_000)
    trace = read_records(*(weka(str(n), *map(call, range(n))) for n in (500, 5000)), skip_bad=True)
    assert (trace.num_requests, trace.quality.skip_reasons) == (500, {"line too long": 1})


def step(number, start, blocks, *subagents, end=None):
    return {
        "step": number,
        "start_ms": 1000 * start,
        "end_ms": 1000 * (end or start + 1),
        "ttft_ms": 200,
        "model": "m",
        "provider_tokens": {"prompt": 16 * blocks + 40, "completion": 8, "cached": 16 * number},
        "role_tokens": {"system": 19, "user": str(16 * blocks - 16)},
        "block_ids": list(range(blocks)),
        "tool_calls": [{"subagent": inner} for inner in (None, *subagents)],
    }


def agent(name, *steps, **keys):
    return {"session_id": name, "user_id": "u", "harness": "h", "start_ms": 0, "requests": steps, **keys}


def test_freeinference_waits_for_a_sub_agent_once_it_has_ended(read_records):
    quick, slow = agent("quick", step(0, 2, 2)), agent("slow", step(0, 2, 2, end=6))
    trace = read_records(agent("s", step(0, 0, 4, quick, slow), step(1, 4, 6), step(2, 8, 6)))
    assert turns(trace) == {
        "s:0": (0, [], None),
        "quick:0": (2, ["s:0"], 1),
        "slow:0": (2, ["s:0"], 1),
        "s:1": (4, ["s:0", "quick:0"], 1),
        "s:2": (8, ["s:1", "slow:0"], 2),
    }
    names = ("session", "user", "input_tokens", "token_count", "cached_tokens", "ttft_s", "latency_s")
    assert [column(trace, name)[3] for name in names] == ["s", "u", 136, 99, 16, 0.2, 1]
    assert hits(trace) == (14, 20)


def test_freeinference_ids_match_within_a_week(tmp_path):
    weeks = {"a": "first", "b": "first", "c": "second"}
    days = [written(tmp_path / f"{s}.jsonl", agent(s, step(0, 0, 4), week=week)) for s, week in weeks.items()]
    assert hits(traceio.read(days)) == (4, 12)


def test_freeinferences_table_of_requests():
    rows = [step(0, 0, 4), step(1, 4, 6)]
    table = (
        pl.DataFrame(rows).drop("tool_calls").unnest("provider_tokens").with_columns(session_id=pl.lit("s"))
    )
    names = {"prompt": "prompt_tokens", "completion": "completion_tokens", "cached": "cache_read_tokens"}
    trace = traceio.read(table.rename(names))
    assert (trace.format, hits(trace), column(trace, "token_count")) == ("freeinference", (4, 10), [67, 99])
    assert turns(trace) == {"s:0": (0, [], None), "s:1": (4, ["s:0"], None)}
    assert totals(trace)["cached_tokens"] == 16


def round_of(id, **seconds):
    events = [{"event_type": kind, "timestamp": f"1970-01-01T00:00:{at:02}Z"} for kind, at in seconds.items()]
    counts = {"input_tokens_total": 90, "prefix_tokens": 60, "output_tokens": 5}
    return {"session_id": "s", "round_index": 0, "round_id": id, "timing_events": events, **counts}


def test_a_tracelab_round_runs_from_its_last_input_to_its_last_output(read_records):
    trace = read_records(
        round_of("a", user_message=1, reasoning=2, tool_call=4, usage_report=9),
        round_of("b", tool_result=10, user_message=11, text=13),
        round_of("c", text=20),
    )
    assert turns(trace) == {"s:a": (1, [], None), "s:b": (11, ["s:a"], 7), "s:c": (20, ["s:b"], 7)}
    assert (column(trace, "latency_s"), column(trace, "cached_tokens")) == ([3, 2, None], [60] * 3)


def test_tracelabs_csv_adds_the_prefix_and_waits_after_a_reply(tmp_path):
    header = "session_id,arrival_time,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\n"
    rows = ["0,100,0,0,2000,200,300\n", "0,100,1,2200,50,9,0\n"]
    (path := tmp_path / "t.csv").write_text(header + "".join(rows))
    trace = traceio.read(path)
    assert turns(trace) == {"0:0": (0.1, [], None), "0:1": (0.4, ["0:0"], 0.3)}
    assert (column(trace, "input_tokens"), column(trace, "cached_tokens")) == ([2000, 2250], [0, 2200])
    path.write_text(header + "".join(rows) + "Total,200,1,2200,2050,209,300\n")
    with pytest.raises(TraceError, match="line 4: session_id 'Total'"):
        traceio.read(path)
    path.write_text(header + "".join(rows[::-1]))
    with pytest.raises(TraceError, match="line 3: round 0 of session '0' follows round 1"):
        traceio.read(path)


def prompts(trace):
    return [
        "".join(message["content"] for message in json.loads(body)["messages"])
        for body in column(trace, "body")
    ]


def test_each_sharegpt_prompt_is_a_request_with_its_history(read_records):
    speakers = {"q": "human", "a": "gpt", "s": "system"}
    chats = ["qaqa", "sqqaq", "aqa", "", "a"]
    rows = [{"id": "x", "conversations": [{"from": speakers[c], "value": c} for c in chat]} for chat in chats]
    trace = read_records(*rows)
    assert (trace.format, trace.timed) == ("sharegpt", False)
    assert prompts(trace) == ["q", "qaq", "sqq", "sqqaq", "q"]
    assert column(trace, "after") == [[], ["0:0"], [], ["1:0"], []]
    assert trace.quality.skip_reasons == {"answer with no prompt": 2, "conversation with no prompt": 1}
    with pytest.raises(TraceError, match="line 1: from 'narrator' is not a speaker"):
        read_records({"conversations": [{"from": "narrator", "value": "x"}]})


def test_the_last_answer_under_messages_is_the_output(read_records):
    roles = {"q": "user", "a": "assistant"}
    row = {"id": "c", "messages": [{"role": roles[c], "content": c} for c in "qaqa"]}
    trace = read_records(row)
    assert (prompts(trace), column(trace, "session")) == (["q", "qaq"], ["c", "c"])
    assert "--format chat" in trace.quality.notes[0]
    assert prompts(read_records(row, format="chat")) == ["qaqa"]
    logged, continued = (
        read_records(row | {"max_tokens": 9}),
        read_records(row | {"continue_final_message": True}),
    )
    assert prompts(logged) == prompts(continued) == ["qaqa"]
    assert (len(logged.quality.notes), continued.quality.notes) == (1, [])


@pytest.mark.parametrize("folder", ["weka", "tracelab", "tracelab-csv", "claude-code", "codex", "sharegpt"])
def test_real_files_give_the_independent_counts(folder, real_traces):
    listed = json.loads((real_traces / folder / "EXPECTED.json").read_text())
    listed.pop("method", None)
    for name, expected in listed.items():
        trace = traceio.read(real_traces / folder / ("trace_*.json" if name == "all" else name))
        found = totals(trace) | {"lines": trace.quality.read, "requests_if_every_turn": trace.num_requests}
        if trace.block_size:
            found["prefix_hit_blocks_within_model"], found["blocks"] = hits(trace)
            found["last_arrival_s"] = max(turns(trace).values())[0]
        common = found.keys() & expected.keys()
        assert (trace.format, {key: found[key] for key in common}) == (
            folder,
            {k: expected[k] for k in common},
        )
        assert len(common) >= 2
        assert len(links.waits(trace.requests)) == sum(map(len, column(trace, "after"))) > 0


def test_raw_logs_give_the_times_that_tracelab_published_for_them(real_traces):
    logs = [traceio.read(real_traces / name) for name in ("codex/rollout.jsonl", "claude-code/session.jsonl")]
    published = traceio.read(real_traces / "tracelab/round_trace.jsonl")
    for name in (
        "arrival",
        "latency_s",
        "think_s",
        "model",
        "input_tokens",
        "cached_tokens",
        "output_tokens",
    ):
        assert column(logs[0], name) + column(logs[1], name) == column(published, name)
