import json
import shlex
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

import replay
from tests.replay.replaying import (
    command,
    finish,
    mooncake,
    start,
    trace_of,
    wait_for,
)
from traceio.common.errors import TraceError


def times_sent(*servers):
    return Counter(len(body["prompt"]) - 513 for server in servers for body in server.bodies())


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes_with_each_request_once(play, loopback, tmp_path, how, status):
    path, out = mooncake(tmp_path / "trace.jsonl", 12, gap_ms=50), tmp_path / "out"
    server = loopback(cached="prefix", script={4: {"fault": "hang"}, 9: {"fault": "hang"}})
    process = start(path, "--url", server.url, "--out", out)
    wait_for(
        lambda: server.stats()["requests"] == 12 and (out / "journal.jsonl").read_text().count("\n") == 12
    )
    process.send_signal(how)
    assert finish(process).returncode == status
    if how == signal.SIGINT:
        partial = replay.load(out)
        assert partial.requests["status"].to_list().count("pending") == 2 and not partial.summary["finished"]
    else:
        with pytest.raises(TraceError, match="--resume"):
            replay.load(out)

    run = play(path, server, out=out, resume=True)
    assert run.requests.select("real_input", "status").rows() == [(513 + n, "ok") for n in range(12)]
    assert times_sent(server) == Counter([*range(12), 4, 9])
    # The clock starts again at the first unfinished request, and only rows before it had a known cache.
    resumed = run.requests.filter(part=1)
    assert (resumed["sent_s"] - resumed["lag_ms"] / 1000).diff()[1] == pytest.approx(0.25)
    assert run.requests["predicted_cached"].to_list() == [0, 512, 512, 512] + [None] * 8
    assert run.summary["finished"] and run.summary["metrics"] is None
    assert any("not those of an unbroken run" in note for note in run.summary["notes"])


@pytest.mark.parametrize("load", [{"concurrency": 3}, {"speed": 1}])
def test_a_dead_server_ends_the_run_and_its_victims_are_sent_again(play, loopback, tmp_path, load):
    path, out = mooncake(tmp_path / "trace.jsonl", 30, gap_ms=100), tmp_path / "out"
    dying = loopback(ttft_s=0.01, script={1: {"status": 400}, 6: {"fault": "die", "after": 1}})
    with pytest.raises(TraceError, match=r"The server is gone: cannot reach .* resume=True"):
        play(path, dying, out=out, **load)
    counts = replay.load(out).summary["requests"]
    assert counts["pending"] > 0 and counts["failed"] > 1

    revived = loopback()
    run = play(path, revived, out=out, resume=True, **load)
    assert sorted(run.requests["http_status"]) == [200] * 29 + [400]
    assert set(times_sent(revived).values()) == {1}
    assert len(times_sent(revived)) == 30 - counts["ok"] - 1


def test_a_server_that_dies_on_the_last_request_leaves_the_run_unfinished(loopback, tmp_path):
    server = loopback(script={2: {"fault": "die"}})
    path = mooncake(tmp_path / "trace.jsonl", 3)
    done = command(path, "--url", server.url, "--out", tmp_path / "out", "--concurrency", 1, "--json")
    assert (done.returncode, json.loads(done.stdout)["finished"]) == (1, False)
    assert "server is gone" in done.stderr and "--resume" in done.stderr


def test_victims_are_sent_again_when_the_client_was_killed_before_it_noticed(play, loopback, tmp_path):
    path, out = mooncake(tmp_path / "trace.jsonl", 8, gap_ms=100), tmp_path / "out"
    with pytest.raises(TraceError, match="gone"):
        play(path, loopback(script={2: {"fault": "die"}}), out=out)
    journal = out / "journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    assert play(path, loopback(), out=out, resume=True).summary["requests"]["ok"] == 8


def test_requests_failed_by_a_server_that_restarts_at_once_are_sent_again(play, loopback, tmp_path):
    path, out = mooncake(tmp_path / "trace.jsonl", 8), tmp_path / "out"
    # A dying engine fails one request in words and cuts the next. Its totals then start again.
    script = {1: {"status": 400}, 3: {"fault": "error", "after": 1}, 4: {"fault": "close", "after": 1}}
    server = loopback(script=script, samples={"prompt_tokens_total": 0})
    first = play(path, server, out=out, concurrency=1)
    assert (first.summary["requests"]["failed"], first.summary["resendable"]) == (3, 2)
    assert first.requests["predicted_cached"].to_list() == [0, None, 512, 512] + [None] * 4
    said = " ".join(first.summary["notes"])
    assert "Add --resume" in said and "it restarted" in said and not first.summary["server"]["features"]

    run = play(path, server, out=out, concurrency=1, resume=True)
    assert times_sent(server) == Counter([*range(8), 3, 4])
    assert (run.summary["requests"]["ok"], run.summary["resendable"]) == (7, 0)
    assert "--resume sent 2 failed requests again" in " ".join(run.summary["notes"])


@pytest.mark.parametrize("was_down", [True, False])
def test_errors_are_sent_again_only_if_the_server_was_down(play, loopback, tmp_path, monkeypatch, was_down):
    answers = iter(["no healthy upstream"] * was_down)
    monkeypatch.setattr("replay.backends.backend.why_unhealthy", lambda *_: next(answers, None))
    path, server = mooncake(tmp_path / "trace.jsonl", 3), loopback(script={2: {"status": 503}})
    for resume in (False, True):
        run = play(path, server, out=tmp_path / "out", concurrency=1, resume=resume)
    assert run.summary["requests"]["ok"] == 2 + was_down


FAKE_VLLM = """
import os, pathlib, sys, time
from fakeserver.loopback import Loopback
first = not (marker := pathlib.Path(__file__).with_name("started")).exists()
marker.touch()
settings = {"cached": "prefix", "max_model_len": 2000, "script": {3: {"fault": "die"}} if first else {}}
Loopback(int(sys.argv[sys.argv.index("--port") + 1]), **settings).process.wait()
sys.exit("RuntimeError: the card fell out")
"""


def test_our_own_server_is_restarted_with_a_cache_known_to_be_empty(play, tmp_path):
    (tmp_path / "fake.py").write_text(FAKE_VLLM)
    words = [
        "env",
        f"PYTHONPATH={Path(__file__).parents[3]}",
        "HF_TOKEN=hush",
        sys.executable,
        tmp_path / "fake.py",
    ]
    engine = replay.Engine(model="any", vllm_command=shlex.join(map(str, words)))
    path, options = mooncake(tmp_path / "trace.jsonl", 6), {"out": tmp_path / "out", "concurrency": 1}
    with pytest.raises(TraceError, match="the card fell out"):
        play(path, None, engine=engine, **options)
    run = play(path, None, engine=engine, resume=True, **options)
    assert (
        run.requests["predicted_cached"].to_list()
        == run.requests["real_cached"].to_list()
        == [0, 512, 512] * 2
    )
    assert not [file.name for file in run.path.iterdir() if b"hush" in file.read_bytes()]


def test_a_changed_trace_settings_or_server_is_refused(play, loopback, tmp_path):
    path, out = mooncake(tmp_path / "trace.jsonl", 4), tmp_path / "out"
    with pytest.raises(TraceError, match="gone"):
        play(path, loopback(script={1: {"fault": "die"}}), out=out, concurrency=1)
    before, server = (out / "journal.jsonl").read_bytes(), loopback()
    same = {"out": out, "resume": True, "concurrency": 1}
    attempts = {
        "concurrency was 1, now 2": lambda: play(path, server, **same | {"concurrency": 2}),
        "max_output was not set, now 2": lambda: play(path, server, max_output=2, **same),
        "served_model was": lambda: play(path, loopback(model="other"), **same),
        "context was": lambda: play(path, loopback(max_model_len=4096), **same),
        "the trace or its selection changed": lambda: play(mooncake(path, 4, output=5), server, **same),
    }
    for message, attempt in attempts.items():
        with pytest.raises(TraceError, match=message):
            attempt()
    assert ((out / "journal.jsonl").read_bytes(), server.bodies()) == (before, [])


def test_a_finished_run_is_never_overwritten_or_sent_again(play, loopback, tmp_path):
    path, out, server = mooncake(tmp_path / "trace.jsonl", 3), tmp_path / "out", loopback()
    first = play(path, server, out=out)
    with pytest.raises(TraceError, match="already holds a run"):
        play(path, server, out=out)
    assert play(path, server, out=out, resume=True).summary == first.summary
    (out / "summary.json").unlink()  # as after a kill while the results were being written
    assert play(path, server, out=out, resume=True).summary == first.summary
    (out / "journal.jsonl").unlink()
    with pytest.raises(TraceError, match="never overwritten"):
        play(path, server, out=out, resume=True)
    assert server.stats()["requests"] == 3


def test_new_goodput_limits_on_a_finished_run_are_not_ignored_silently(play, loopback, tmp_path, capsys):
    path, out, server = mooncake(tmp_path / "trace.jsonl", 1), tmp_path / "out", loopback()
    for limit, said in ((500, False), (500, False), (5, True)):
        play(path, server, out=out, resume=True, goodput={"ttft_ms": limit})
        assert ("--goodput has no effect" in capsys.readouterr().err) is said


def test_a_folders_name_is_not_a_pattern(play, loopback, tmp_path):
    play(trace_of({}), loopback(), out=tmp_path / "tp2")
    assert play(trace_of({}, {}), loopback(), out=tmp_path / "tp[2]").summary["requests"]["ok"] == 2


def test_a_newer_or_foreign_folder_is_refused(tmp_path):
    with pytest.raises(TraceError, match="not a run folder"):
        replay.load(tmp_path)
    (tmp_path / "summary.json").write_text('{"format_version": 2}')
    with pytest.raises(TraceError, match="newer"):
        replay.load(tmp_path)
