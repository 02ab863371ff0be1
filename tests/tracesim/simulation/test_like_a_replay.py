"""`simulate` sends each request when and where the replayer would, given the same replies."""

import itertools
import math
import random

import polars as pl
import pytest

import replay
import traceio
import tracesim
from analysis.routing.router import Routable, Router
from analysis.routing.rules import ROUTERS
from replay.results.errors import doubts, paired
from tests.replay.planning.test_turns import chains, planned, walk
from tests.replay.planning.turn_oracle import random_rows
from tests.replay.replaying import NO_TOKENIZER, blocks, trace_of, write_lines

PROFILE = "h100-qwen3-32b"
END_S = pl.col("sent_s") + pl.col("latency_ms") / 1000


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)
    folders = (tmp_path / f"simulated{number}" for number in itertools.count())
    return lambda trace, **options: tracesim.simulate(trace, profile=PROFILE, out=next(folders), **options)


def assert_sent_as_by_the_replayer(run, trace, **load):
    rows = run.requests.filter(status="ok")
    turns = planned(trace, **{"all": True, "max_gap": math.inf} | load).turns
    expected = walk(turns, lambda node: rows["latency_ms"][int(node)] / 1000)
    assert rows["sent_s"].to_list() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("seed", range(15))
def test_forks_joins_and_skipped_turns_leave_when_the_replayer_would_send_them(simulate, seed):
    rng, trace = random.Random(seed), trace_of(*random_rows(seed))
    load = {"turns": "wait", "speed": rng.choice([1, 40]), "max_gap": rng.choice([2, math.inf])}
    load |= [{}, {"concurrency": 1 + seed % 2}, {"session_rate": 5.0}][seed % 3]
    run = simulate(trace, replicas=1 + seed % 4, router=ROUTERS[seed % 5], **load)
    assert_sent_as_by_the_replayer(run, trace, **load)


def turn(ids, **more):
    return {"input_length": 512 * len(ids), "output_length": 8, "hash_ids": ids, **more}


def step(name, *awaited, **more):
    waits = [{"request_id": id, "trigger": "completion", "delay_ms": ms} for id, ms in awaited]
    return turn([1], request_id=name, play_id="p", not_before_ms=0.0, dependencies=waits, **more)


def call(at, ids, think_s=0.0):
    lengths = {"in": 64 * len(ids), "out": 8, "hash_ids": ids}
    return {"t": at, "type": "n", "model": "m", "api_time": 0.05, "think_time": think_s, **lengths}


AGENTIC = {
    "delays": [
        turn([1], session_id="x", timestamp=0),
        turn([1, 2], session_id="x", delay=300),
        turn([3], session_id="y", timestamp=150),
        turn([3, 4], session_id="y", delay=0),
    ],
    "timed turns": [turn([1], session_id="x", timestamp=ms) for ms in (0, 20, 700)],
    "no clock": [
        turn([1], session_id="x"),
        turn([1, 2], session_id="x", delay=150),
        turn([3], session_id="y"),
    ],
    "a tool's wait": [
        turn([1], request_id="plan", session_id="x", timestamp=0),
        turn([2], request_id="look", session_id="y", timestamp=5, wait_for=["plan"], delay=50),
        turn(
            [1, 3], request_id="sum", session_id="x", timestamp=9, wait_for=["plan", "look"], tool_wait_ms=120
        ),
    ],
    "dependencies": [
        {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": 512, "hash_id_scope": "local"},
        step("root", session_id="x"),
        step("slow", ("root", 250), session_id="y"),
        step("fast", ("root", 0), session_id="z"),
        step("join", ("slow", 60), ("fast", 60), session_id="x"),
    ],
    "Weka": [
        {"id": name, "models": ["m"], "block_size": 64, "hash_id_scope": "local"}
        | {"requests": [call(0.0, [1]), call(0.05 + think_s, [1, 2], think_s)]}
        for name, think_s in (("x", 0.3), ("y", 0.1))
    ],
}


@pytest.mark.parametrize("kind", AGENTIC)
def test_agents_leave_in_the_order_and_at_the_times_of_a_real_replay(simulate, loopback, tmp_path, kind):
    trace = traceio.read(write_lines(tmp_path / "agents.jsonl", AGENTIC[kind]))
    simulated = simulate(trace)
    assert_sent_as_by_the_replayer(simulated, trace)

    real = replay.run(trace, url=loopback(ttft_s=0.1).url, out=tmp_path / "real", tokenizer=NO_TOKENIZER)
    due_s = real.requests.select(pl.col("sent_s") - pl.col("lag_ms") / 1000).to_series()
    took_s = real.requests.select(END_S).to_series() - due_s
    turns = planned(trace, all=True).turns
    assert due_s.to_list() == pytest.approx(walk(turns, lambda node: took_s[int(node)]), abs=1e-4)
    same = ["id", "planned_s", "session", "turn", "sent_input", "requested_output"]
    assert simulated.requests[same].equals(real.requests[same])
    assert not any("send time" in text for text in doubts(real, simulated, paired(real, simulated)))


def test_turns_by_the_clock_ignore_their_links(simulate):
    trace = trace_of(*chains(2, 3))
    run = simulate(trace, turns="clock", speed=1000)
    assert run.requests["sent_s"].to_list() == pytest.approx([n / 1000 for n in range(6)])
    assert any("links are ignored" in note for note in run.summary["notes"])


def conversations(seed, count=150):
    """Some rows are skipped, some have no session or no ids, and two models share their ids."""
    rng, at, rows = random.Random(seed), 0.0, []
    for number in range(count):
        at += rng.expovariate(40)
        before = rng.choice(rows[-20:]) if rows and rng.random() < 0.7 else {"block_ids": None}
        ids = [
            *(before["block_ids"] or [rng.randrange(3)]),
            *range(number * 10, number * 10 + rng.randint(1, 6)),
        ]
        rows.append(
            blocks(16 * len(ids) - rng.randrange(16), ids, at=at, model=rng.choice("aaab"))
            | {"session": rng.choice([None, *"stuvwx"]), "output_tokens": rng.randrange(12)}
            | ({"block_ids": None} if rng.random() < 0.1 else {})
        )
    return rows


@pytest.mark.parametrize("load", [{}, {"concurrency": 7}])
@pytest.mark.parametrize("router", ROUTERS)
def test_each_replica_is_the_choice_of_the_replayers_router(simulate, router, load):
    rows = conversations(len(router))
    run = simulate(trace_of(*rows), replicas=3, router=router, kv_blocks=120, **load)
    done = run.requests.filter(status="ok")
    times = done.select(pl.col("sent_s") + pl.col("ttft_ms") / 1000, END_S.alias("end"), sent="sent_s")
    events = sorted(
        (round(at, 9), kind, number)
        for kind, column in enumerate(times)
        for at, number in zip(column, done["source_row"], strict=True)
    )
    real, routed = Router(router, 3, 16, 119 * 16), {}
    for _, kind, number in events:
        if kind == 2:
            row = rows[number]
            routed[number] = real.send(
                Routable(row["input_tokens"], row["block_ids"], row["model"], row["session"])
            )
        else:
            (real.first_token, real.end)[kind](routed[number])
    assert done["replica"].to_list() == [routed[number].replica for number in done["source_row"]]
    counts = [one["requests"] for one in run.summary["replicas"]]
    assert counts == [(done["replica"] == number).sum() for number in range(3)] and sorted(counts)[1] > 0


def test_sessions_and_replicas_are_totalled_as_in_a_replay(simulate):
    rows = chains(5, 3, think_s=0.5)
    for row in rows:
        session, turn = map(int, row["id"].split(":"))
        row |= blocks(32 * (turn + 1), range(100 * session, 100 * session + 2 * turn + 2))
    sticky, spread = (
        simulate(trace_of(*rows), replicas=4, router=name) for name in ("session", "round-robin")
    )
    sessions = sticky.summary["sessions"]
    assert [one["hit_rate"] for one in sessions["turns"]] == pytest.approx([0, 1 / 2, 2 / 3])
    spans = sticky.requests.group_by("session").agg(span=END_S.max() - pl.col("sent_s").min())["span"]
    assert (sessions["count"], sessions["time_s"]["mean"]) == (5, pytest.approx(spans.mean()))
    assert sum(one["output_tokens"] for one in sticky.summary["replicas"]) == 4 * len(rows)
    assert (
        spread.summary["cache"]["predicted_hit_rate"] < sticky.summary["cache"]["predicted_hit_rate"] == 0.5
    )
