import heapq
import math
import random
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import replay
import traceio
from replay.planning.choose import choose
from replay.planning.plan import concurrency_for, make_plan
from replay.planning.settings import Settings
from replay.planning.workload import Workload
from replay.sending.turns import Dependent
from tests.replay.planning.turn_oracle import random_rows, send_times
from tests.replay.replaying import plan_of, trace_of, write_lines
from traceio import TraceError


def planned(trace, **options):
    settings = Settings(**options)
    with Workload(trace, choose(trace, settings), lambda body: (None, False), keep=False) as workload:
        return make_plan(workload, settings, concurrency_for(trace, settings), None)


def walk(turns, latency, watch=lambda source: None):
    """Each node's send time from the real job source, on a clock that jumps."""
    source = Dependent(turns, lambda node: SimpleNamespace(row=node))
    source.start, flying, times = -1, [], {}
    while source.ready or flying:
        while source.build():
            pass
        watch(source)
        if flying and (not source.ready or flying[0][0] <= source.ready[0][0]):
            end_s, node = heapq.heappop(flying)
            source.ended(SimpleNamespace(row=node), end_s - 1 + 1e-12)
        else:
            due_s, node = source.ready[0][0], source.take().row
            assert node not in times and due_s >= max(times.values(), default=0)
            times[node] = due_s
            heapq.heappush(flying, (due_s + latency(node), node))
    return [times[node] for node in range(len(turns.session))]


def chains(sessions, turns, every=1.0, think_s=1.0):
    rows = [
        {"at": s * every + t * 2, "id": f"{s}:{t}", "session": str(s), "after": [f"{s}:{t - 1}"][:t]}
        | {"think_s": think_s if t else None}
        for s in range(sessions)
        for t in range(turns)
    ]
    return sorted(rows, key=lambda row: row["at"])


@pytest.mark.parametrize("seed", range(60))
def test_send_times_equal_the_plain_rules(seed):
    rng, rows = random.Random(seed), random_rows(seed)
    load = {
        "speed": rng.choice([1, 2]),
        "max_gap": rng.choice([2, math.inf]),
        "concurrency": rng.choice([None, 1, 3]),
    }
    latencies = [rng.uniform(0.1, 3) for _ in rows]
    plan = planned(trace_of(*rows), turns="wait", **load)
    sent, expected = np.flatnonzero(plan.to_send()), send_times(rows, latencies.__getitem__, **load)
    assert walk(plan.turns, lambda node: latencies[sent[node]]) == pytest.approx(
        [expected[n] for n in sent], abs=1e-9
    )


@pytest.mark.parametrize("seed", range(20))
def test_what_is_left_of_a_run_is_all_sent_in_order(seed):
    rng = random.Random(seed)
    turns = planned(trace_of(*random_rows(seed)), turns="wait", concurrency=rng.choice([None, 2])).turns
    wanted = np.array([rng.random() < 0.6 for _ in turns.session[1:]] + [True])
    times = dict(zip(np.flatnonzero(wanted), walk(turns.left(wanted), lambda node: 1), strict=True))
    for waiter, awaited in turns.edges().T:
        if waiter in times and awaited in times:
            assert times[waiter] >= times[awaited] + 1 + turns.think_s[waiter] - 1e-9


def test_a_resumed_run_goes_on_with_its_sessions_and_restarts_the_clock_at_the_next_one():
    turns = planned(trace_of(*chains(3, 3, every=7))).turns
    left = turns.left(np.arange(9) > 0)
    assert walk(left, lambda node: 0.5) == pytest.approx([1, 2.5, 0, 1.5, 3, 7, 8.5, 10])


@pytest.mark.parametrize("load", [{}, {"concurrency": 10}])
def test_only_live_sessions_are_held(load):
    held = []
    turns = planned(trace_of(*chains(400, 3, think_s=0)), all=True, **load).turns
    walk(turns, lambda node: 1, lambda source: held.append(len(source.ready) + len(source._built)))
    assert max(held) < 100


def test_sessions_start_at_the_given_rate_whatever_the_traces_clock():
    plan = planned(trace_of(*chains(401, 2, every=0)), session_rate=4)
    gaps = np.diff(plan.turns.start_s)
    assert plan.turns.start_s[[0, -1]].tolist() == [0, 100] and gaps.min() >= 0
    assert gaps.std() == pytest.approx(0.25, rel=0.2)  # as exponential gaps have
    assert plan.facts.duration_s == 102 and plan.facts.concurrency is None


@pytest.mark.parametrize(
    ("facts", "options", "waits", "concurrency"),
    [
        ({}, {}, True, None),
        ({}, {"turns": "clock"}, False, None),
        ({"format": "bailian"}, {}, False, None),
        ({"format": "bailian"}, {"turns": "wait"}, True, None),
        ({"format": "weka"}, {"speed": 2}, True, 16),
        ({"format": "weka"}, {"concurrency": 3, "speed": 2}, True, 3),
        ({"timed": False}, {"speed": 2}, True, 16),
    ],
)
def test_defaults(facts, options, waits, concurrency):
    plan, text = plan_of(trace_of(*chains(2, 2), **facts), **options)
    assert (plan["sessions"]["wait"], plan["concurrency"]) == (waits, concurrency)
    assert ("links are ignored: 2 turns" in text) != waits


def test_a_label_alone_orders_nothing():
    trace = trace_of({"session": "a"}, {"session": "a"})
    assert planned(trace).turns is None and planned(trace).columns["turn"].to_list() == [1, 2]
    assert "so none waits" in plan_of(trace, turns="wait")[1]
    assert planned(trace_of({}, {})).facts.sessions is None


def test_short_labels_hold_within_their_file():
    rows = [{"session": label, "source_file": file} for label in ("a", "u" * 36) for file in (0, 1)]
    assert planned(trace_of(*rows)).columns["session_number"].to_list() == [0, 1, 2, 2]


def test_the_in_process_engine_does_not_wait():
    with pytest.raises(TraceError, match="need a server"):
        replay.run(trace_of(*chains(1, 2)), engine=replay.Engine(kind="offline"), turns="wait")


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ([[], ["r0", "nobody"], []], "row 2: request 'r1' waits for 'nobody', an unknown id"),
        ([[], ["r1"], []], "row 2: request 'r1' waits for itself"),
        ([["r2"], ["r0"], ["r1"]], "3 requests .* circle: 'r0' waits for 'r2' waits for 'r1' waits for 'r0'"),
    ],
)
def test_bad_links_are_refused_before_anything_is_sent(play, loopback, after, message):
    trace, server = trace_of(*({"after": ids} for ids in after)), loopback()
    with pytest.raises(TraceError, match=message + ".*--turns clock"):
        play(trace, server)
    assert not server.arrivals()
    assert plan_of(trace, turns="clock")[0]["requests"] == 3


def test_a_link_to_a_later_row_is_followed():
    turns = planned(trace_of({"after": ["r1"], "think_s": 0.5}, {"at": 1})).turns
    assert walk(turns, lambda node: 2) == pytest.approx([3.5, 1])


def test_order_survives_a_selection_and_the_cut_is_said():
    rows = [row | {"model": "small" if row["id"] == "0:1" else "big"} for row in chains(1, 3)]
    trace = trace_of(*rows).select(model="big")
    assert walk(planned(trace).turns, lambda node: 9) == pytest.approx([0, 10])
    assert walk(planned(trace).turns, lambda node: 1) == pytest.approx([0, 4])
    assert planned(trace).columns["turn"].to_list() == [1, 3]
    text = plan_of(trace)[1]
    assert "cut 1 session short, by 1 row" in text and "1 turn followed one that is skipped" in text


def test_a_link_that_a_stored_selection_cut_is_no_unknown_id(tmp_path):
    rows = [
        {"session_id": "a", "timestamp": n * 1000, "input_length": 9, "output_length": 2} for n in range(3)
    ]
    late = traceio.read(write_lines(tmp_path / "t.jsonl", rows)).select(since=0.5)
    traceio.convert(late, tmp_path / "late.parquet")
    assert plan_of(traceio.read(tmp_path / "late.parquet"))[0]["sessions"]["after_unsent"] == 1


def test_the_default_cut_takes_whole_sessions_and_a_limit_says_what_it_cuts():
    rows = chains(200, 7, every=0.01)
    plan = plan_of(trace_of(*rows))[0]
    assert (plan["requests"], plan["sessions"]["sessions"], plan["sessions"]["cut_rows"]) == (994, 142, 0)
    for format, sessions, cut in (("table", (10, 10), 60), ("weka", (2, 1), 4)):
        found = plan_of(trace_of(*rows, format=format), limit=10)[0]["sessions"]
        assert ((found["sessions"], found["cut_sessions"]), found["cut_rows"]) == (sessions, cut)


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_keeps_sessions_whole(seed):
    rows = [row | {"block_ids": [0, number + 1]} for number, row in enumerate(chains(100, 5))]
    rows[-1]["after"] = ["0:4", "99:3"]
    sample = trace_of(*rows).select(sample=0.3, seed=seed)
    sizes = dict(sample.requests.group_by("session").agg(pl.len()).collect().rows())
    assert set(sizes.values()) == {5} and 28 <= len(sizes) <= 32 and ("0" in sizes) == ("99" in sizes)
    assert sample.selection[0].endswith("in whole sessions")


def test_an_endless_think_time_is_refused():
    with pytest.raises(TraceError, match="over 30 years"):
        planned(trace_of(*chains(1, 2, think_s=1e12)), max_gap=math.inf)


def test_a_client_with_no_time_to_build_ahead_keeps_nothing_of_sent_turns():
    turns = planned(trace_of(*chains(50, 4, think_s=0.0)), concurrency=2).turns
    source, most = Dependent(turns, lambda node: SimpleNamespace(row=node)), 0
    while source.ready:
        source.ended(source.take())
        most = max(most, len(source._soon))
    assert 0 < most <= 4 and not source._soon


@pytest.mark.parametrize("load", [{}, {"concurrency": 2}, {"session_rate": 1.0}])
def test_capped_gaps_of_turns_with_no_think_time_are_counted(load):
    facts, text = plan_of(trace_of(*chains(1, 3, think_s=None)), max_gap=0.5, **load)
    assert facts["capped_gaps"] == 2 and "--max-gap shortens 2 gaps between traced times" in text


def test_a_capped_gap_that_no_turn_waits_for_is_not_counted():
    facts, text = plan_of(trace_of(*chains(2, 3, think_s=0.1)), max_gap=0.5, concurrency=2)
    assert facts["capped_gaps"] == 0 and "--max-gap" not in text
