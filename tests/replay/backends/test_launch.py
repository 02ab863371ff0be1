"""Starting and stopping the server, with a stand-in that misbehaves as vLLM can."""

import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from replay.backends import launch
from replay.backends.engine import Engine, fit
from traceio.common.errors import TraceError

STUBBORN = """
import http.server, os, pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "120"])
pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {worker.pid}")
pathlib.Path(__file__).with_name("key").write_text(os.environ["VLLM_API_KEY"])
model = sys.argv[2]
if model == "picky" and "--block-size=16" in sys.argv:
    sys.exit("(EngineCore pid=7) ValueError: block_size not supported")
if model == "broken":
    print("(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: No memory for the cache.")
    sys.exit("(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.")
if model == "slow":
    time.sleep(120)
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Health).serve_forever()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_GRACE_S", 0.2)
    (tmp_path / "fake.py").write_text(STUBBORN)
    return shlex.join([sys.executable, str(tmp_path / "fake.py")])


def serve(model, command, folder):
    return launch.serve(fit(Engine(model=model, vllm_command=command), 16, []), folder / "vllm.log")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def all_gone(folder):
    pids = ",".join((folder / "pids").read_text().split())
    states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout
    return all(state.startswith("Z") for state in states.split())


def test_the_whole_group_is_stopped_even_if_it_ignores_sigterm(command, tmp_path):
    with serve("fine", command, tmp_path) as server:
        assert server.exit_message() is None
        assert not all_gone(tmp_path)
    assert eventually(lambda: all_gone(tmp_path))
    assert "--enable-prompt-tokens-details" in (tmp_path / "vllm.log").read_text()


def test_the_server_gets_the_key_that_we_send_and_only_in_its_environment(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "another")
    monkeypatch.setenv("DATASYS_TRACE_API_KEY", " hunter2\n")
    with serve("fine", command, tmp_path) as server:
        assert (tmp_path / "key").read_text() == "hunter2"
        assert "hunter2" not in str(server.process.args) + server.log.read_text()


def test_a_failed_start_gives_the_root_cause_and_the_log(command, tmp_path):
    message = r"status 1: ValueError: No memory for the cache\. Its log is .*vllm\.log"
    with pytest.raises(TraceError, match=message), serve("broken", command, tmp_path):
        pass
    assert eventually(lambda: all_gone(tmp_path))


def test_a_death_while_serving_is_noticed(command, tmp_path):
    with serve("fine", command, tmp_path) as server:
        os.kill(server.process.pid, signal.SIGKILL)
        assert "signal 9" in eventually(server.exit_message)


def test_a_refused_block_size_is_dropped(command, tmp_path, capsys):
    with serve("picky", command, tmp_path) as server:
        assert "--block-size=16" not in server.process.args
    assert "refuses blocks of 16" in capsys.readouterr().err


def test_only_vllms_own_words_can_refuse_a_block_size(command, tmp_path):
    with pytest.raises(TraceError, match="No memory"), serve("broken", command, tmp_path / "block-size-16"):
        pass
    assert (tmp_path / "block-size-16/vllm.log").read_text().count("$ ") == 1


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_us(command, tmp_path, sent):
    program = f"""
import pathlib
from replay.backends import engine
from replay.backends import launch
launch._GRACE_S = 0.2
fitted = engine.fit(engine.Engine(model="slow", vllm_command={command!r}), 16, [])
with launch.serve(fitted, pathlib.Path({str(tmp_path)!r}) / "vllm.log"):
    pass
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as parent:
        assert eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        parent.send_signal(sent)
    assert eventually(lambda: all_gone(tmp_path))


def test_with_no_vllm_the_error_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(launch.shutil, "which", lambda name: None)
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TraceError, match=r"--url.*pip install vllm.*--vllm-command"):
        launch.vllm_command(None)
