"""The in-process engine as a backend, on a stand-in for vLLM. The tests marked `vllm` use the real one."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import replay
from replay.backends import offline
from replay.backends.engine import Engine, fit
from replay.generate import generate
from replay.wire.endpoint import ServerInfo
from replay.wire.reply import Reply
from tests.replay.replaying import trace_of
from tests.replay.text_support import ask, write_rows
from traceio.common.errors import TraceError

ENGINE = Engine(kind="offline", model="any", max_model_len=100_000)


@pytest.fixture
def vllm(monkeypatch):
    """Each step ends the oldest request. `batches` has the steps' sizes, and step `dies_at` raises."""
    state = SimpleNamespace(queue=[], batches=[], dies_at=None)

    def step():
        if len(state.batches) == state.dies_at:
            raise RuntimeError("out of memory")
        state.batches.append(len(state.queue))
        return [SimpleNamespace(request_id=state.queue.pop(0), finished=True)]

    def start(self):
        state.queue.clear()
        self._llm, self.info = MagicMock(), ServerInfo("any")
        self._llm.llm_engine.step = step

    def add(self, name, api, body, answer):
        state.queue.append(name)
        self._running[name] = SimpleNamespace(answer=answer)

    monkeypatch.setitem(sys.modules, "vllm", MagicMock(__spec__=MagicMock()))
    monkeypatch.setattr(offline.OfflineEngine, "_start", start)
    monkeypatch.setattr(offline.OfflineEngine, "_add", add)
    monkeypatch.setattr(offline, "_reply", lambda *_: Reply(prompt_tokens=20, completion_tokens=4, text="a"))
    return state


def test_a_missing_vllm_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(TraceError, match="imports vLLM"):
        offline.OfflineEngine(fit(ENGINE, gpus=[]), tmp_path / "vllm.log")


def test_every_step_has_a_full_batch_and_nothing_is_timed(vllm, play):
    run = play(trace_of(*[{}] * 8), None, engine=ENGINE, concurrency=4)
    assert vllm.batches == [4, 4, 4, 4, 4, 3, 2, 1]
    assert run.requests.select("status", "sent_s", "latency_ms", "text").unique().rows() == [
        ("ok", None, None, None)
    ]
    assert "VLLM_CONFIGURE_LOGGING" not in os.environ


def test_a_replay_stops_with_its_engine_and_resumes(vllm, play, tmp_path):
    trace, options = trace_of(*[{}] * 8), {"engine": ENGINE, "concurrency": 3, "out": tmp_path / "out"}
    vllm.dies_at = 2
    with pytest.raises(TraceError, match="The engine is gone: vLLM died: out of memory"):
        play(trace, None, **options)
    counts = replay.load(tmp_path / "out").summary["requests"]
    assert (counts["ok"], counts["failed"], counts["pending"]) == (2, 3, 3)
    assert "Traceback" in (tmp_path / "out/vllm.log").read_text()
    vllm.dies_at = None
    assert play(trace, None, resume=True, **options).summary["requests"]["ok"] == 8


def test_a_generation_stops_with_its_engine_and_resumes(vllm, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [ask("Hi")] * 8)
    vllm.dies_at = 2
    stopped = generate(source, tmp_path / "out", engine=ENGINE, concurrency=3).summary
    assert not stopped["finished"] and stopped["error"].startswith("vLLM died: out of memory")
    vllm.dies_at = None
    assert generate(source, tmp_path / "out", engine=ENGINE, resume=True).summary["rows"]["ok"] == 8
    assert len(vllm.batches) == 8
