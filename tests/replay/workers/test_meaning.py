"""Several workers send what one process would."""

import json
import random

import polars as pl
import pytest

import replay
from replay.report.terminal import detail_lines
from replay.store.folder import summary_of
from replay.workers import launch
from tests.replay.planning.test_turns import chains
from tests.replay.replaying import NO_TOKENIZER, blocks, trace_of
from tests.replay.sending.test_dependent import times
from tests.replay.text_support import ask, small_tokenizer
from traceio import TraceError

SETTLED = ("id", "status", "cause", "sent_input", "real_input", "real_output", "replica", "planned_s")


def mixed(count, gap_s=0.0):
    chance = random.Random(3)
    return [
        blocks(
            33 + n % 15, [chance.randrange(3), chance.randrange(2), n + 9], at=n * gap_s, temperature=n / 40
        )
        | {"session": chance.choice([None, "a", "b", "c", "d"]), "ok": n != 5}
        for n in range(count)
    ]


def got(server):
    """Each request with its headers, but for the salt and the port."""
    both = zip(server.bodies(), server.headers(), strict=True)
    return sorted(json.dumps([body | {"cache_salt": 0}, headers | {"host": 0}]) for body, headers in both)


def test_the_same_requests_leave_on_one_clock(play, loopback, monkeypatch):
    monkeypatch.setenv("DATASYS_TRACE_API_KEY", "key-0123456789")
    trace = trace_of(*mixed(40, 0.01))
    options = {"headers": {"X-Team": "team-0123456789"}, "session_header": "X-Session", "warmup": 1}
    servers = [[loopback(keep_bodies=True, api_key="key-0123456789") for _ in range(2)] for _ in range(2)]
    one = play(trace, [each.url for each in servers[0]], **options)
    three = play(trace, [each.url for each in servers[1]], workers=3, **options)
    assert list(map(got, servers[0])) == list(map(got, servers[1]))
    assert three.requests.select(SETTLED).equals(one.requests.select(SETTLED))
    assert three.summary["metrics"]["agrees"] and three.summary["settings"]["workers"] == 3
    assert "worker" not in one.requests.columns and one.summary["workers"] == []

    sent = three.requests.filter(status="ok")
    assert set(sent["worker"]) == {0, 1, 2}
    assert sent.drop_nulls("session").select("session", "worker").n_unique() == 4
    assert [each["requests"] for each in three.summary["workers"]] == [
        (sent["worker"] == n).sum() for n in range(3)
    ]
    due_s = sent["sent_s"] - sent["lag_ms"] / 1000
    assert (
        due_s.to_list() == pytest.approx(sent["planned_s"].to_list(), abs=1e-6) and sent["lag_ms"].min() >= 0
    )
    # These processes share the machine's clock, so the true offset is known to be 0.
    for each in three.summary["workers"]:
        assert abs(each["clock_offset_ms"]) <= each["clock_uncertainty_ms"] + 0.1
    assert dict(detail_lines(summary_of(three)))["Workers"].startswith("3 on 1 machine; clock offsets")
    assert not [file for file in three.path.iterdir() if b"-0123456789" in file.read_bytes()]


def test_a_concurrency_is_that_of_all_workers_together(play, loopback):
    # The second request holds its place throughout, and its worker's later ones must pass it in order.
    server = loopback(keep_bodies=True, ttft_s=0.005, when={'"max_tokens":7': {"ttft_s": 2.0}})
    rows = [{"input_tokens": 20 + n, "output_tokens": 7 if n == 1 else 4} for n in range(20)]
    run = play(trace_of(*rows), server, workers=3, concurrency=2)
    assert [len(body["prompt"]) for body in server.bodies()][2:] == list(range(22, 40))
    assert server.stats()["peak_open"] == 2
    at = times(run)
    assert at["r0"]["due"] is None and at["r2"]["due"] == pytest.approx(at["r0"]["end"])
    assert at["r19"]["end"] < at["r1"]["end"]


@pytest.mark.parametrize("router", ["session", "least-loaded", "cache-aware", "kv-aware"])
def test_one_router_serves_all_workers(play, loopback, router):
    rows = [*mixed(24), *({"body": json.dumps({"prompt": [1000 + n % 2] * 40})} for n in range(4))]
    urls = [loopback(cached="prefix").url for _ in range(3)]
    one, two = (play(trace_of(*rows), urls, router=router, concurrency=1, workers=n).requests for n in (1, 2))
    assert two.select(*SETTLED, "real_cached").equals(one.select(*SETTLED, "real_cached"))
    assert two["predicted_cached"].equals(two["real_cached"]) and two["real_cached"].sum()


def test_the_router_hears_of_load_and_first_tokens_at_other_workers(play, loopback):
    # As in test_kv_aware_hears_of_the_first_token. With no word of the first token, the third would go to 1.
    rows = {"input_tokens": 100}, {"input_tokens": 80, "at": 0.3}, {"at": 0.9}
    urls = [loopback(script={0: pace}).url for pace in ({"ttft_s": 0.6, "tpot_s": 0.3}, {"ttft_s": 1.2})]
    run = play(trace_of(*rows), urls, router="kv-aware", workers=3)
    assert run.requests["replica"].to_list() == [0, 1, 0]


@pytest.mark.parametrize("load", [{}, {"concurrency": 2}, {"session_rate": 50}], ids=str)
def test_turns_wait_within_their_worker(play, loopback, load):
    rows = chains(7, 3, think_s=0.01)
    skipped = next(row for row in rows if row["id"] == "2:1")
    skipped["output_tokens"] = 0
    rows.append({"id": "join", "after": ["0:2", "4:2"], "think_s": 0.02, "at": 9})
    servers = [loopback(ttft_s=0.01) for _ in range(2)]
    run = play(trace_of(*rows), [one.url for one in servers], workers=3, speed=100, **load)
    table, at = run.requests.filter(status="ok"), times(run)
    assert len(table) == 21 and sorted(one.stats()["requests"] for one in servers) == [10, 11]
    assert table.select("session_number", "worker").n_unique() == 6 and set(table["worker"]) == {0, 1, 2}
    assert at["join"]["due"] == pytest.approx(max(at["0:2"]["end"], at["4:2"]["end"]) + 0.0002)
    assert at["6:2"]["due"] == pytest.approx(at["6:1"]["end"] + 0.0001)
    assert at["2:2"]["sent_s"] > at["2:0"]["end"]
    spans = (
        table.group_by("session_number")
        .agg(
            due=(pl.col("sent_s") - pl.col("lag_ms") / 1000).min(),
            end=(pl.col("sent_s") + pl.col("latency_ms") / 1000).max(),
            planned=pl.col("planned_s").min(),
        )
        .sort("session_number")
    )
    if "concurrency" in load:
        assert sorted(spans["due"]) == pytest.approx([0, 0, *sorted(spans["end"])[:4]], abs=1e-6)
    else:
        assert spans["due"].to_list() == pytest.approx(spans["planned"].to_list(), abs=1e-6)


def test_text_is_written_with_the_runs_own_tokenizer(play, loopback, tmp_path):
    rows = [*mixed(4), {"body": json.dumps(ask("Hi"))}, {"body": json.dumps({"messages": 3})}]
    servers, options = [loopback(keep_bodies=True) for _ in range(2)], {"api": "chat"}
    options |= {
        "tokenizer": small_tokenizer(tmp_path / "tokens", "{{ messages[0].content }}"),
        "constraint": {"json": {"type": "object"}},
    }
    one, two = (play(trace_of(*rows), server, workers=n + 1, **options) for n, server in enumerate(servers))
    assert got(servers[0]) == got(servers[1]) and len(got(servers[0])) == 5
    assert two.requests.select(*SETTLED, "text", "error").equals(
        one.requests.select(*SETTLED, "text", "error")
    )


def test_one_session_has_one_worker_and_says_so(play, loopback, capsys):
    run = play(trace_of(*[{"session": "a"}] * 3), loopback(), workers=2)
    assert run.requests["worker"].to_list() == [0, 0, 0] and len(run.summary["workers"]) == 1
    assert "Only 1 of the 2 workers can send" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "--workers must be a whole number from 1 to 256, not 0"),
        ({"workers": 2.0}, "--workers must be a whole number"),
        ({"workers": 2, "engine": replay.Engine(kind="offline")}, "offline runs in this process"),
        ({"ray": "auto"}, "--ray needs --url"),
    ],
)
def test_what_workers_cannot_do_is_refused(tmp_path, options, words):
    with pytest.raises(TraceError, match=words):
        replay.run(trace_of({}), out=tmp_path / "out", tokenizer=NO_TOKENIZER, **options)
    assert not (tmp_path / "out").exists()


def test_a_row_that_cannot_be_sent_takes_no_turn_from_those_without_a_session(play, loopback):
    rows = [{"body": json.dumps({"messages": 3}), "session": "a"}, *[{}] * 3]
    urls = [loopback().url for _ in range(2)]
    for workers in (1, 2):
        run = play(trace_of(*rows), urls, router="session", concurrency=1, workers=workers)
        assert run.requests["replica"].to_list() == [1, 0, 1, 0]


def test_slow_prompts_are_no_queue_because_their_worker_has_sent_more_than_another(play, loopback):
    quick = [*[{"session": "a"}] * 60, {"session": "b", "at": 1}]
    slow = [{"session": "a", "at": 1.4 + n * 0.4, "output_tokens": 7} for n in range(6)]
    server = loopback(when={'"max_tokens":7': {"ttft_s": 1.4}})
    run = play(trace_of(*quick, *slow, *[{"session": "b", "at": 4.9}] * 60), server, workers=2)
    assert run.summary["backlog"] == {"overloaded": False, "backlog_share": 0, "suggested_pace": None}


def test_a_queue_is_seen_by_a_worker_that_had_nothing_in_it(play, loopback):
    server = loopback(slots=1, ttft_s=0.01, script={1: {"ttft_s": 2.5}})
    run = play(trace_of(*({"at": n * 0.1} for n in range(8))), server, workers=3)
    assert run.summary["backlog"]["backlog_share"] == 7 / 8


# Each free place takes 5 ms longer to arrive, as over a network. That is too little to count as late.
FAR_AWAY = """
import asyncio
from replay.sending.sources import SharedLoop
admit = SharedLoop.admit
SharedLoop.admit = lambda self, at_s: asyncio.get_running_loop().call_later(0.005, admit, self, at_s)
serve("""


def test_places_that_stand_empty_between_workers_are_told(play, loopback, monkeypatch):
    def told(run):
        return [text for text in run.summary["notes"] if "stood empty" in text]

    trace, server = trace_of(*[{}] * 40), loopback(ttft_s=0.02)
    monkeypatch.setattr(launch, "PROGRAM", launch.PROGRAM.replace("\nserve(", FAR_AWAY))
    run = play(trace, server, concurrency=2, workers=2)
    empty = run.requests["lag_ms"].sum() / 1000 / run.summary["duration_s"] / 2
    assert len(told(run)) == 1 and f"stood empty {empty:.0%} of the time" in told(run)[0]
    assert not told(play(trace, server, concurrency=2))
    assert not told(play(trace_of({}, {}), server, concurrency=2, workers=2))
