"""Whatever ends a run with workers, none is left, and a resumed run holds each request once."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import replay
from replay.report.verdict import pace, verdict
from replay.store.folder import summary_of
from replay.workers import launch
from tests.replay.planning.test_turns import chains
from tests.replay.replaying import NO_TOKENIZER, finish, mooncake, start, trace_of, wait_for
from traceio import TraceError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def state(pid):
    """A process's state and its parent's id."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return "Z", "0"


def children(pid):
    return [int(one.name) for one in Path("/proc").glob("[0-9]*") if state(one.name)[1] == str(pid)]


def lengths(server):
    return Counter(len(body["prompt"]) - 513 for body in server.bodies())


@pytest.mark.parametrize(
    ("victim", "status", "words", "then"),
    [
        ("parent", -9, "", 3),
        ("worker", 1, "is gone: it ended with SIGKILL.", 1),
        ("group", 130, "--resume", 2),
    ],
)
def test_a_killed_run_is_resumed_with_any_number_of_workers(
    play, loopback, tmp_path, victim, status, words, then
):
    trace, out = mooncake(tmp_path / "trace.jsonl", 30), tmp_path / "out"
    first = loopback(keep_bodies=True, script={n: {"fault": "hang"} for n in (10, 11, 12)})
    options = "--workers", 2, "--concurrency", 3, "--header", "X-Team=secret-word"
    process = start(trace, "--url", first.url, "--out", out, *options, start_new_session=True)
    journal = out / "journal.jsonl"
    wait_for(lambda: first.stats()["requests"] == 13 and journal.read_text().count('"result"') == 10)
    workers = children(process.pid)
    assert len(workers) == 2
    for pid in workers:
        assert b"secret-word" not in b"".join(
            Path(f"/proc/{pid}/{n}").read_bytes() for n in ("cmdline", "environ")
        )
    if victim == "group":
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    else:
        os.kill(process.pid if victim == "parent" else workers[1], signal.SIGKILL)
    done = finish(process)
    assert done.returncode == status and words in done.stderr
    wait_for(lambda: all(state(pid)[0] == "Z" for pid in workers) and not first.stats()["open"])
    assert first.stats()["requests"] == 13
    if victim != "parent":
        assert replay.load(out).summary["requests"]["ok"] == 10

    second = loopback(keep_bodies=True)
    run = play(trace, second, out=out, resume=True, concurrency=3, workers=then)
    assert run.requests["status"].to_list() == ["ok"] * 30
    assert sorted((lengths(first) + lengths(second)).values()) == [1] * 27 + [2] * 3
    assert Counter(one["part"] for one in run.summary["workers"]) == Counter({0: 2, 1: then * (then > 1)})


def test_a_dead_server_stops_all_workers_and_turns_go_on_in_mid_session(play, loopback, tmp_path):
    trace, out, before = trace_of(*chains(6, 4, think_s=0.01)), tmp_path / "out", children(os.getpid())
    dying = loopback(script={10: {"fault": "die"}})
    with pytest.raises(TraceError, match="The server is gone"):
        play(trace, dying, out=out, concurrency=3, workers=2)
    assert set(children(os.getpid())) <= {*before, dying.process.pid}
    kept, server = replay.load(out).summary["requests"]["ok"], loopback()
    run = play(trace, server, out=out, concurrency=3, workers=3, resume=True)
    assert 8 <= kept == 24 - server.stats()["requests"] and run.summary["requests"]["ok"] == 24


def test_all_workers_leave_a_dead_replica(play, loopback):
    urls = [loopback(script={2: {"fault": "die"}}).url, loopback().url]
    run = play(trace_of(*[{}] * 40), urls, concurrency=2, workers=2)
    assert run.summary["finished"] and run.summary["replicas"][0]["gone"]
    assert run.summary["resendable"] == run.summary["requests"]["failed"] <= 4
    assert set(run.requests["replica"][12:]) == {1}


def test_a_worker_that_cannot_start_is_named_and_costs_the_run_nothing(play, loopback, tmp_path):
    trace, server, out = mooncake(tmp_path / "trace.jsonl", 4), loopback(cached="prefix"), tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replay.workers.launch.PROGRAM", "raise SystemExit(7)")
        with pytest.raises(TraceError, match=r"Worker \d is gone: it ended with status 7"):
            play(trace, server, out=out, concurrency=1, workers=2)
    run = play(trace, server, out=out, concurrency=1, resume=True)
    assert run.requests.select("part", "predicted_cached").rows() == [(0, 0), *[(0, 512)] * 3]
    assert run.summary["metrics"]["agrees"] and "parts" not in " ".join(run.summary["notes"])


def test_a_resume_whose_workers_cannot_start_says_so_and_leaves_the_figures(play, loopback, tmp_path, capsys):
    trace, out = trace_of(*[{}] * 6), tmp_path / "out"
    server = loopback(script={2: {"fault": "cut", "after": 1}})
    before = play(trace, server, out=out, concurrency=1).summary
    assert before["finished"] and before["resendable"] == 1 and before["metrics"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replay.workers.launch.PROGRAM", "raise SystemExit(7)")
        after = play(trace, server, out=out, concurrency=1, workers=2, resume=True).summary
    assert after | {"settings": 0} == before | {"settings": 0}
    assert "Worker 0 is gone: it ended with status 7." in capsys.readouterr().err


# As a node that loses its power, worker 1 closes nothing.
FALLS_SILENT = """
import os, signal
from replay.workers.worker import Worker
send = Worker._send
async def freezing(self, job, due):
    if job.row == 3:
        os.kill(os.getpid(), signal.SIGSTOP)
    return await send(self, job, due)
Worker._send = freezing
serve("""


def test_no_server_has_kept_up_with_a_load_that_a_silent_worker_halved(play, loopback, tmp_path):
    trace, out = trace_of(*({"at": n * 0.05} for n in range(40))), tmp_path / "out"
    server = loopback(slots=1, ttft_s=0.09)  # enough for every other request
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "PROGRAM", launch.PROGRAM.replace("\nserve(", FALLS_SILENT))
        patch.setattr("replay.workers.crew.SILENT_S", 10)
        with pytest.raises(TraceError, match="Worker 1 is gone: it has not answered"):
            play(trace, server, out=out, workers=2)
    summary = summary_of(play(trace, server, out=out, resume=True))
    assert summary.requests.ok == 40 and pace(summary) is None
    assert verdict(summary) == "a WORKER fell silent, so the server did not get the trace's load"
    assert [(one.silent_ms or 0) >= 10_000 for one in summary.workers] == [False, True]
    assert any(text.startswith("Worker 1 was silent for 1") for text in summary.notes)


def test_inside_a_running_loop_as_in_jupyter(play, loopback):
    async def cell():
        return play(trace_of({}, {}), loopback(), workers=2)

    assert asyncio.run(cell()).requests["worker"].to_list() == [0, 1]


def test_a_script_needs_no_main_guard_and_its_folder_hides_nothing(loopback, tmp_path):
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd/msgspec.py").write_text("raise SystemExit('the wrong msgspec')")
    arguments = f"url={loopback().url!r}, workers=2, out='out', tokenizer={NO_TOKENIZER!r}"
    trace = mooncake(tmp_path / "trace.jsonl", 4)
    script = tmp_path / "script.py"
    script.write_text(
        f"import replay\nprint(replay.run({str(trace)!r}, {arguments}).summary['requests']['ok'])"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path / "cwd", capture_output=True, text=True)
    assert done.stdout == "4\n", done.stderr
    assert "clock uncertainty, ms" in (tmp_path / "cwd/out/report.html").read_text()
