"""Several servers, headers and mapped models."""

import shlex
import sys
from pathlib import Path

import polars as pl
import pytest

import replay
from replay.backends.gpus import Gpu
from replay.report.page import write_report
from tests.replay.replaying import NO_TOKENIZER, blocks, command, mooncake, trace_of
from traceio.common.errors import TraceError

# `vllm serve`, as far as a replay can tell. It lasts as long as its own input is open.
STAND_IN = """
import os, sys, time
sys.path.insert(0, {root!r})
from fakeserver.loopback import Loopback
print("cards", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
server = Loopback(int(sys.argv[sys.argv.index("--port") + 1]), model=sys.argv[2])
time.sleep(120)
"""


def notes(run):
    return " ".join(run.summary["notes"])


def test_each_replica_has_its_own_cache_and_totals(loopback, play):
    servers = [loopback(cached="prefix"), loopback(cached="prefix")]
    trace = trace_of(*(blocks(40, [1, 2, 10 + n]) for n in range(5)))
    run = play(trace, [server.url for server in servers], concurrency=1, warmup=1)
    assert run.requests["replica"].to_list() == [0, 1, 0, 1, 0]
    assert [server.stats()["requests"] for server in servers] == [4, 3]
    assert (
        run.requests["predicted_cached"].to_list()
        == run.requests["real_cached"].to_list()
        == [0, 0, 32, 32, 32]
    )
    totals = [
        (one["url"], one["requests"], one["input_tokens"], one["real_hit_rate"])
        for one in run.summary["replicas"]
    ]
    assert totals == [(servers[0].url, 3, 120, 64 / 120), (servers[1].url, 2, 80, 32 / 80)]
    assert run.summary["metrics"]["input_tokens"] == {"server": 200, "responses": 200}
    assert run.summary["server"]["features"] == ["several replicas"]
    assert "Hit rate by replica" in write_report(run).read_text()


def test_a_replica_that_dies_is_named_and_the_others_finish(loopback, play, tmp_path):
    alive, dying = loopback(cached="prefix"), loopback(cached="prefix", script={1: {"fault": "die"}})
    trace = trace_of(*(blocks(40, [1, 2, 10 + n]) for n in range(12)))
    run = play(trace, [alive.url, dying.url], concurrency=1, out=tmp_path / "run")
    assert run.summary["finished"] and f"Replica 1 at {dying.url} went away" in notes(run)
    failed = run.requests.filter(status="failed")
    assert set(failed["replica"]) == {1} and len(failed) == run.summary["resendable"] <= 3
    kept = run.requests.filter(replica=0)
    assert len(kept) >= 8 and kept["predicted_cached"].equals(kept["real_cached"])

    again = play(trace, [alive.url, loopback().url], concurrency=1, out=tmp_path / "run", resume=True)
    assert again.requests["status"].to_list() == ["ok"] * 12 and again.requests["part"].sum() == len(failed)
    assert f"Replica 1 at {dying.url} went away" in notes(again)


def test_a_run_that_is_resumed_on_the_survivor_keeps_every_replica_in_its_totals(loopback, play, tmp_path):
    alive, dying = loopback(), loopback(script={1: {"fault": "die"}})
    trace, options = (
        trace_of(*[{}] * 8),
        {"concurrency": 1, "out": tmp_path / "run", "router": "least-loaded"},
    )
    play(trace, [alive.url, dying.url], **options)
    with pytest.raises(TraceError, match="router was 'least-loaded', now 'session'"):
        play(trace, alive, resume=True, **options | {"router": "session"})
    run = play(trace, alive, resume=True, **options)
    assert [one["requests"] for one in run.summary["replicas"]] == [7, 1]
    assert "had 2 and then 1 replicas" in notes(run)


def test_the_run_stops_when_every_replica_is_gone(loopback, play):
    with pytest.raises(TraceError, match="Every replica is gone"):
        play(trace_of(*[{}] * 12), [loopback(fault="die").url for _ in range(2)], concurrency=2)


def test_started_replicas_get_their_own_cards_and_are_all_stopped(monkeypatch, tmp_path, play):
    cards = [Gpu("L4", 22 << 30, 22 << 30, str(number)) for number in range(4, 9)]
    monkeypatch.setattr("replay.backends.engine.visible_gpus", lambda: cards)
    (tmp_path / "fake.py").write_text(STAND_IN.format(root=str(Path(replay.__file__).parent.parent)))
    engine = replay.Engine(model="m", vllm_command=shlex.join([sys.executable, str(tmp_path / "fake.py")]))
    run = play(trace_of({}, {}), None, engine=engine, replicas=2)
    logs = [(run.path / f"vllm-{number}.log").read_text() for number in (0, 1)]
    assert "cards 4,5\n" in logs[0] and "cards 6,7\n" in logs[1] and "--tensor-parallel-size=2" in logs[1]
    for one in run.summary["replicas"]:
        assert one["requests"] == 1
        with pytest.raises(TraceError, match="cannot reach"):
            play(trace_of({}), one["url"])
    with pytest.raises(TraceError, match="6 replicas need 6 GPUs of their own, and 5 can be seen"):
        play(trace_of({}), None, engine=engine, replicas=6)


def test_headers_are_sent_and_their_values_never_stored(loopback, tmp_path):
    server = loopback(api_key="open-sesame", script={1: {"status": 400, "message": "no tenant hush-hush-1"}})
    given = ["--header", "authorization=Bearer open-sesame", "--header", "X-Tenant=hush-hush-1"]
    done = command(mooncake(tmp_path / "t.jsonl", 2), "--url", server.url, "--out", tmp_path / "run", *given)
    assert [one["x-tenant"] for one in server.headers()] == ["hush-hush-1"] * 2
    run = replay.load(tmp_path / "run")
    assert run.requests["error"].drop_nulls().item().endswith("no tenant [X-Tenant]")
    assert run.summary["settings"]["headers"] == ["X-Tenant", "authorization"]
    kept = b"".join(file.read_bytes() for file in run.path.iterdir()) + (done.stdout + done.stderr).encode()
    assert b"hush-hush" not in kept and b"sesame" not in kept


def test_a_session_stays_text_in_its_header(loopback, play):
    server = loopback()
    play(
        trace_of({"session": "a-1"}, {"session": "é\r\nX: y"}, {}),
        server,
        session_header="X-Session",
        concurrency=1,
    )
    assert [one.get("x-session") for one in server.headers()] == ["a-1", "%C3%A9%0D%0AX:%20y", None]


def test_mapped_models_go_to_their_adapters_which_share_no_blocks(loopback, play):
    server = loopback(adapters=["tuned"], cached="prefix")
    body = '{"prompt": %s}' % list(range(1000, 1040))  # noqa: UP031
    trace = trace_of(*({"model": name, "body": body} for name in ("a", "b", "b", None)))
    run = play(trace, server, model_map={"b": "tuned"}, concurrency=1)
    assert [one["model"] for one in server.bodies()] == ["loopback", "tuned", "tuned", "loopback"]
    assert run.requests.select(pl.col("^.*_cached$")).rows() == [(0, 0), (0, 0), (32, 32), (32, 32)]
    assert "tuned gets 2 requests" in notes(run)


def test_what_cannot_work_is_refused_before_anything_is_sent(loopback, tmp_path):
    server, other = loopback(), loopback(model="other")
    refusals = {
        "does not serve 'loopback'": {"url": [server.url, other.url]},
        "given twice": {"url": [server.url, f"{server.url}/v1"]},
        "cannot go with --url": {"replicas": 2},
        "--replicas must be": {"replicas": 0},
        "no router 'random'": {"router": "random"},
        "does not serve 'x'": {"model_map": {"a": "x"}},
        "no request is of 'z'": {"model_map": {"z": "loopback"}},
        "holds a line break": {"headers": {"A": "b\r\nC: d"}},
        "frames the request": {"headers": {"Content-Length": "1"}},
        "must be one word": {"session_header": "a b"},
    }
    for message, options in refusals.items():
        with pytest.raises(TraceError, match=message):
            replay.run(
                trace_of({"model": "a"}),
                **{"url": server.url} | options,
                out=tmp_path / "run",
                tokenizer=NO_TOKENIZER,
            )
    assert not server.arrivals() and not (tmp_path / "run").exists()
