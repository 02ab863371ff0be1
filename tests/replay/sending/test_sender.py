import threading

from tests.replay.replaying import trace_of, wait_for


def test_only_vllm_is_asked_for_its_health(play, loopback):
    for owner, asked in (("vllm", True), ("sglang", False), ("openai", False)):
        server = loopback(owned_by=owner, script={1: {"status": 500}})
        play(trace_of({}, {}), server, concurrency=1)
        assert ("/health" in server.stats()["paths"]) == asked


def test_workers_go_on_while_a_failure_is_checked(play, loopback, monkeypatch):
    server, checked = loopback(script={n: {"status": 500} for n in range(0, 30, 3)}), threading.Event()

    def answer_after_the_last_request(*_):
        wait_for(lambda: server.stats()["requests"] == 30)
        checked.set()

    monkeypatch.setattr("replay.backends.backend.why_unhealthy", answer_after_the_last_request)
    summary = play(trace_of(*[{}] * 30), server, concurrency=1).summary
    assert (summary["requests"]["ok"], summary["finished"], checked.is_set()) == (20, True, True)
