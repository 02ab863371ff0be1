"""Mooncake with sessions, delays, dependencies and text, and Bailian's parent links."""

import json

import polars as pl
import pytest

import replay
import traceio
from tests.replay.replaying import NO_TOKENIZER
from tests.traceio.formats.agent_rows import column, hits, turns, written
from traceio import TraceError, links
from traceio.export.mooncake import export_mooncake
from traceio.parse import batch, textfile

HEADER = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": 64, "hash_id_scope": "local"}


def row(*ids, size=512, **keys):
    return {"input_length": size * len(ids), "output_length": 8, "hash_ids": list(ids), **keys}


def node(id, *edges, at=0.0, **keys):
    dependencies = [{"request_id": to, "trigger": on, "delay_ms": delay} for to, on, delay in edges]
    return row(1, size=64, request_id=id, session_id="a", not_before_ms=at, dependencies=dependencies, **keys)


DELAYED = [
    row(1, 2, session_id="a", timestamp=0),
    row(1, 2, 3, session_id="a", delay=500),
    row(1, 2, 3, 4, session_id="a", delay=500.5),
    row(5, 6, session_id="b", timestamp=200),
    row(5, 6, 7, session_id="b", delay_ms=300),
]
DELTAS = [
    {"session_id": "a", "timestamp": 1000 * n, "input_length": length, "output_length": 50}
    for n, length in enumerate([1000, 100, 100])
]
LINKS = {
    "a:0": (0, [], None),
    "a:1": (0.5, ["a:0"], 0.5),
    "a:2": (1, ["a:1"], 0.5005),
    "b:0": (0.2, [], None),
    "b:1": (0.5, ["b:0"], 0.3),
}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_a_delay_counts_from_the_previous_reply(form, tmp_path):
    path, frame = tmp_path / f"t.{form}", pl.DataFrame(DELAYED)
    {
        "jsonl": lambda path: written(path, *DELAYED),
        "parquet": frame.write_parquet,
        "csv": frame.with_columns(pl.col("hash_ids").cast(pl.List(str)).list.join(" ")).write_csv,
    }[form](path)
    trace = traceio.read(path)
    assert (trace.format, turns(trace), hits(trace)) == ("mooncake", LINKS, (7, 14))
    assert "as if replies took no time" in trace.quality.notes[0]


def test_delays_stay_milliseconds_where_times_are_seconds(read_records):
    trace = read_records(
        row(1, session_id="a", timestamp=2), row(1, session_id="a", delay=500), time_unit="s"
    )
    assert turns(trace)["a:1"] == (2.5, ["a:0"], 0.5)


def test_links_follow_the_users_mapping(read_records):
    rows = [row(1, session_id="a", key="x", at=5), row(1, session_id="a", key="y", delay=500)]
    trace = read_records(*rows, columns={"id": "key", "arrival": "at"}, time_unit="ms")
    assert turns(trace) == {"x": (0.005, [], None), "y": (0.505, ["x"], 0.5)}


def test_a_delay_outside_a_session_leaves_the_unit_in_doubt(read_records):
    with pytest.raises(TraceError, match="has a fraction"):
        read_records(row(1, timestamp=1.5, delay=3))


def test_a_requests_own_words_are_not_taken_for_gaps(read_records):
    trace = read_records({"session_id": "a", "text_input": "-", "tool_choice": "none"})
    assert json.loads(column(trace, "body")[0]).items() >= {"prompt": "-", "tool_choice": "none"}.items()


def test_new_parts_are_refused_where_no_order_says_what_came_before(read_records):
    with pytest.raises(TraceError, match="Drop --turn-lengths"):
        read_records(HEADER, node("r0"), turn_lengths="new")


def test_untimed_sessions_keep_their_links(read_records):
    trace = read_records(*({key: value for key, value in r.items() if key != "timestamp"} for r in DELAYED))
    assert not trace.timed
    assert turns(trace) == {id: (0, *rest) for id, (_, *rest) in LINKS.items()}


def test_a_timed_turn_waits_with_no_known_think_time(read_records):
    trace = read_records(row(1, session_id="a", timestamp=0), row(1, 2, session_id="a", timestamp=100))
    assert turns(trace)["a:1"] == (0.1, ["a:0"], None)
    assert trace.quality.notes == []  # the ids show that each length is the whole prompt


def test_dynamos_names_are_mooncake_too(read_records):
    rows = [{"created_time": 100 * n, "input_tokens": 512 * n, "output_tokens": 8} for n in (1, 2)]
    trace = read_records(rows[0] | {"hash_ids": [1]}, rows[1] | {"hash_ids": [1, 2]})
    assert (trace.format, hits(trace), turns(trace)["1"][0]) == ("mooncake", (1, 3), 0.2)


def test_lengths_are_whole_prompts_and_every_read_says_so(tmp_path, capsys):
    path = written(tmp_path / "t.jsonl", *DELTAS)
    for _ in range(2):
        assert column(traceio.read(path), "input_tokens") == [1000, 100, 100]
        assert "--turn-lengths new" in capsys.readouterr().err
    assert traceio.read(path, turn_lengths="whole").quality.notes == []


def test_the_note_comes_however_late_the_first_follow_up(read_records):
    trace = read_records(*(DELTAS[0] | {"session_id": n % 3000} for n in range(3001)))
    assert "--turn-lengths new" in trace.quality.notes[0]


def test_new_parts_add_up_and_share_their_history(read_records):
    other = [turn | {"session_id": "b"} for turn in DELTAS]
    trace = read_records(*DELTAS, *other, turn_lengths="new", block_size=100)
    assert column(trace, "input_tokens") == [1000, 1000, 1150, 1150, 1300, 1300]
    assert hits(trace) == (2 * (10 + 11), 2 * (10 + 11 + 13))


def test_new_parts_keep_what_first_turns_share(read_records):
    rows = [row(1, 2, session_id="a"), row(9, session_id="a"), row(1, 3, session_id="b")]
    assert hits(read_records(*rows, turn_lengths="new")) == (2 + 1, 2 + 3 + 2)


def test_ids_may_cover_whole_blocks_only(read_records):
    rows = [row(1, 2) | {"input_length": 130}, row(1, 2, 3) | {"input_length": 200}]
    assert hits(read_records(*(one | {"block_size": 64} for one in rows))) == (2, 5)


def test_local_ids_match_within_a_session(read_records):
    rows = [
        row(*ids, size=64, block_size=64, session_id=name, hash_id_scope="local", timestamp=len(ids))
        for name in "vw"
        for ids in ([1, 2], [1, 2, 3])
    ]
    assert hits(read_records(*rows)) == (4, 10)


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
def test_wait_for_names_all_that_a_row_waits_for(order, read_records):
    rows = [
        row(1, request_id="r1", session_id="a", timestamp=0),
        row(1, request_id="r2", session_id="b", timestamp=10, wait_for=["r1"], delay=100),
        row(1, request_id="r3", session_id="a", wait_for=["r1", "r2"], delay=50, tool_wait_ms=400),
        row(1, request_id="r4", session_id="a", timestamp=30),
    ]
    assert turns(read_records(*rows[::order])) == {
        "r1": (0, [], None),
        "r2": (0.01, ["r1"], 0.1),
        "r3": (0.46, ["r1", "r2"], 0.45),
        "r4": (0.03, [], None),
    }


def test_a_circle_and_an_unknown_id_are_kept_as_written(read_records):
    waits = {"x": ["y"], "y": ["x"], "z": ["gone"]}
    trace = read_records(*(row(1, request_id=id, timestamp=0, wait_for=ids) for id, ids in waits.items()))
    assert {id: after for id, (_, after, _) in turns(trace).items()} == waits


def test_the_second_version_has_a_header_and_triggers(read_records):
    trace = read_records(
        HEADER,
        node("r0", at=100, recorded_api_time_ms=1000),
        node("r1", ("r0", "completion", 250), recorded_api_time_ms=500),
        node("beside r0", ("r0", "dispatch", 40)),
        node("beside r1", ("r1", "dispatch", 40), recorded_api_time_ms=100),
        node("join", ("r1", "completion", 0), ("beside r1", "completion", 400)),
        node("floor", ("r0", "completion", 0), at=9000),
    )
    assert (trace.block_size, trace.quality.skip_reasons) == (64, {"header": 1})
    assert turns(trace) == {
        "r0": (0.1, [], None),
        "r1": (1.35, ["r0"], 0.25),
        "beside r0": (0.14, [], None),
        "beside r1": (1.39, ["r0"], 0.29),
        "join": (1.89, ["r1", "beside r1"], 0.04),
        "floor": (9, ["r0"], None),
    }


@pytest.mark.parametrize("delay", ["soon", -5])
def test_a_bad_delay_is_a_bad_row(delay, read_records):
    rows = [*DELAYED[:2], DELAYED[2] | {"delay": delay}]
    with pytest.raises(TraceError, match=f"line 3: delay '{delay}'"):
        read_records(*rows)
    assert read_records(*rows, skip_bad=True).quality.skip_reasons == {"bad delay": 1}


def test_every_kind_of_input_is_sent_with_its_extra(read_records, loopback, tmp_path):
    ask = [{"role": "user", "content": "three"}]
    trace = read_records(
        {"timestamp": 0, "input_length": 30, "output_length": 8},
        {"timestamp": 10, "text_input": "one", "output_length": 8},
        {"timestamp": 20, "payload": {"prompt": "two", "max_tokens": 5}},
        {"timestamp": 30, "messages": ask, "output_length": 8, "extra": {"top_k": 5, "stream": False}},
    )
    server = loopback()
    replay.run(trace, url=server.url, out=tmp_path / "run", tokenizer=NO_TOKENIZER, concurrency=1)
    lengths, text, payload, chat = server.bodies()[-4:]
    assert (len(lengths["prompt"]), text["prompt"], text["max_tokens"]) == (30, "one", 8)
    assert (payload["prompt"], payload["max_tokens"]) == ("two", 5)
    assert (chat["messages"], chat["top_k"], chat["stream"]) == (ask, 5, True)


def test_text_may_first_come_late(read_records):
    lengths = [{"timestamp": n, "input_length": 30, "output_length": 8, "session_id": n} for n in range(300)]
    trace = read_records(*lengths, {"timestamp": 300, "text_input": "late"})
    assert json.loads(column(trace, "body")[-1])["prompt"] == "late"


@pytest.mark.parametrize("copies", [1, 2])
def test_an_export_keeps_sessions_and_links(copies, tmp_path):
    trace = traceio.read([written(tmp_path / f"{n}.jsonl", *DELAYED) for n in range(copies)])
    export_mooncake(trace, tmp_path / "out.jsonl")
    again = traceio.read(tmp_path / "out.jsonl")
    assert column(again, "think_s") == column(trace, "think_s")
    assert links.session_numbers(again.requests).tolist() == links.session_numbers(trace.requests).tolist()
    assert (column(again, "session") == column(trace, "session")) == (copies == 1)
    place = {source_row: at for at, source_row in enumerate(column(trace, "source_row"))}
    waits = {(place[row], place[after]) for row, after in links.waits(trace.requests).iter_rows()}
    assert set(links.waits(again.requests).iter_rows()) == waits
    assert len(waits) == 3 * copies


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_bailians_parents_make_sessions(batch_bytes, read_records, monkeypatch):
    monkeypatch.setattr(batch, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(textfile, "CHUNK_BYTES", batch_bytes + 100)
    parents = [(1, -1), (2, -1), (3, 1), (4, 3), (5, 0), (6, 5)] + [(n, -1) for n in range(7, 60)] + [(60, 4)]
    trace = read_records(
        *(row(1, size=16, chat_id=n, parent_chat_id=p, timestamp=n + 0.5) for n, p in parents)
    )
    sessions, after = column(trace, "session"), column(trace, "after")
    assert [*sessions[:6], sessions[-1]] == ["1", "2", "1", "1", "0", "0", "1"]
    assert [*after[:6], after[-1]] == [[], [], ["1"], ["3"], [], ["5"], ["4"]]
