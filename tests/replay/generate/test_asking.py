"""Servers that freeze or ask for a pause."""

import signal

import pytest

from replay.generate import asking, generate, job
from tests.replay.text_support import ask, write_rows


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "FIRST_WAIT_S", 0.01)

    def run(server, rows, **options):
        source = write_rows(tmp_path / "rows.jsonl", [ask(f"row {n}") for n in range(rows)])
        return generate(source, tmp_path / "out", url=server.url, **options).summary

    return run


def test_an_engine_that_hangs_behind_a_healthy_page_ends_the_run(loopback, run):
    summary = run(loopback(fault="hang"), 50, timeout_s=0.2, concurrency=4)
    assert not summary["finished"] and "The server is frozen" in summary["error"]
    assert run(loopback(natural_tokens=1), 50, resume=True)["rows"]["ok"] == 50


def test_rows_that_hang_on_a_working_server_fail_alone(loopback, run):
    server = loopback(natural_tokens=1, when={f"row {n}": {"fault": "hang"} for n in range(3)})
    rows = run(server, 5, timeout_s=1, retries=0, concurrency=1)["rows"]
    assert (rows["failed"], rows["ok"]) == (3, 2)


def test_a_stopped_process_is_noticed_long_before_the_timeout(loopback, run, monkeypatch):
    server = loopback(natural_tokens=1)

    def stopped(*arguments):
        server.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr("replay.backends.backend.why_unhealthy", lambda *_: "it does not answer")
        asking.ask(*arguments)

    monkeypatch.setattr(job, "ask", stopped)
    monkeypatch.setattr(asking, "SILENCE_S", 0.2)
    summary = run(server, 5)
    assert not summary["finished"] and "frozen: no token for" in summary["error"]


def test_a_server_that_streams_is_not_frozen_whatever_its_health(loopback, run, monkeypatch):
    monkeypatch.setattr(asking, "SILENCE_S", 1)
    assert run(loopback(natural_tokens=100, tpot_s=0.02, health=503), 1)["rows"]["ok"] == 1


@pytest.mark.parametrize(("retries", "failed"), [(1, 0), (0, 1)])
def test_nothing_is_sent_during_the_pause_that_the_server_asks_for(loopback, run, retries, failed):
    server = loopback(natural_tokens=1, script={0: {"status": 429, "headers": {"Retry-After": "1"}}})
    assert run(server, 2, concurrency=1, retries=retries)["rows"]["failed"] == failed
    first, second, *_ = server.arrivals()
    assert second - first >= 1


def test_a_pause_of_a_day_ends_the_run(loopback, run):
    server = loopback(status=429, headers={"Retry-After": "86400"})
    summary = run(server, 9, concurrency=1)
    assert not summary["finished"] and "asks for a wait of" in summary["error"]
    assert server.stats()["requests"] == 1
