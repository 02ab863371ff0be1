"""Start `vllm serve` on loopback, watch it, and always stop its whole process group."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from replay.backends.engine import PRIVATE_ENVIRONMENT, FittedEngine, without_secrets
from replay.wire.endpoint import api_key, is_ready
from traceio.common.display import note
from traceio.common.errors import TraceError

_GRACE_S = 10  # vLLM can ignore SIGTERM while it starts
_PROGRESS_EVERY_S = 15
_LOG_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) ?)?([A-Z]+ \d\d-\d\d [\d:]+ \[\S+\] ?)?|\x1b\[[\d;]*m")
_ERROR_LINE = re.compile(r"^[\w.]*(Error|Exception)\b.*: |^usage: |: error: |^\s*Value error, ")
_FOLLOW_ON_ERROR = re.compile(r"See root cause above|Engine core initialization failed|EngineDeadError")


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    log_start: int  # where this server's lines begin; a resumed run appends to the log

    def exit_message(self) -> str | None:
        """Why the server is gone, or None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        reason = self.last_error()
        return f"vLLM {how}{': ' if reason else ''}{reason}. Its log is {self.log}"

    def last_error(self) -> str:
        """The root cause of an exit, in vLLM's words. A signal leaves none."""
        if self.process.returncode < 0:
            return ""
        lines = _bare(self._tail())
        errors = [line for line in lines if _ERROR_LINE.search(line) and not _FOLLOW_ON_ERROR.search(line)]
        return (errors or lines or [""])[-1][:600].rstrip(".")

    def output(self, last_bytes: int = 20_000_000) -> str:
        with self.log.open("rb") as log:
            log.seek(max(self.log_start, self.log.stat().st_size - last_bytes))
            return log.read().decode(errors="replace")

    def _tail(self) -> list[str]:
        return self.output(200_000).splitlines()

    def wait(self) -> str | None:
        """Wait until it is healthy, or return why it died. There is no limit: a download can take hours."""
        started = said = time.monotonic()
        while not is_ready(self.url):
            if message := self.exit_message():
                return message
            if time.monotonic() - said >= _PROGRESS_EVERY_S:
                said = time.monotonic()
                # A healthy start also logs errors, about optional parts that it can do without.
                steps = _bare([line for line in self._tail() if "INFO " in line or "%" in line])
                note(f"  starting, {said - started:.0f} s: {(steps or ['importing'])[-1][:90]}")
            time.sleep(0.2)
        note(f"vLLM is ready at {self.url} after {time.monotonic() - started:.0f} s")
        return None


def _bare(lines: list[str]) -> list[str]:
    return [line for raw in lines if (line := _LOG_PREFIX.sub("", raw).strip())]


def vllm_command(given: str | None) -> list[str]:
    """The words that stand for `vllm`: the user's, else the first vLLM found."""
    if given is not None:
        words = [given] if Path(given).is_file() else shlex.split(given)
        if not words or not shutil.which(words[0]):
            raise TraceError(f"--vllm-command {given!r} names no program that can be run; check the path.")
        return words
    if importlib.util.find_spec("vllm"):
        return [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]
    # The project's scripts keep vLLM in an environment beside ours.
    if found := shutil.which("vllm") or shutil.which(Path(sys.prefix).parent / ".venv-vllm/bin/vllm"):
        return [str(found)]
    raise TraceError(
        "No vLLM was found. Give a running server with --url, or install one: `pip install vllm` with a GPU, "
        "or vLLM's CPU build and then `--vllm-command PATH/TO/vllm` without. "
        "`datasys-trace simulate` needs no vLLM, and neither does --dry-run."
    )


@contextlib.contextmanager
def serve(engine: FittedEngine, log: Path) -> Iterator[Server]:
    """A healthy vLLM for the length of the block. Its output is appended to `log`."""
    with serve_all([engine], [log]) as (server,):
        yield server


@contextlib.contextmanager
def serve_all(engines: Sequence[FittedEngine], logs: Sequence[Path]) -> Iterator[list[Server]]:
    """They start side by side. If one cannot, all are stopped."""
    with contextlib.ExitStack() as stack:
        starts = map(_started, engines, logs, _free_ports(len(engines)))
        servers = [stack.enter_context(start) for start in starts]
        failed = next((server for server in servers if server.wait()), None)
        if failed is None:
            yield servers
            return
        failure, reason = failed.exit_message(), failed.last_error()
    if not ((size := engines[0].block_size) and re.search(r"block.size", reason, re.IGNORECASE)):
        raise TraceError(failure)
    note(f"This vLLM refuses blocks of {size} tokens, so it starts again with its own size.")
    with serve_all([replace(engine, block_size=None) for engine in engines], logs) as servers:
        yield servers


def _free_ports(count: int) -> list[int]:
    """They are held together, so no two are the same."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [free.getsockname()[1] for free in held]


@contextlib.contextmanager
def _started(engine: FittedEngine, log: Path, port: int) -> Iterator[Server]:
    cards = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.device for gpu in engine.gpus)} if engine.pinned else {}
    command = [
        *vllm_command(engine.settings.vllm_command),
        *("serve", engine.model, "--host", "127.0.0.1", "--port", str(port)),
        *("--enable-prompt-tokens-details", *engine.flags()),
    ]
    note(f"Starting vLLM; its log is {log}")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab", buffering=0) as output:
        output.write(f"$ {without_secrets(shlex.join(command))}\n".encode())
        log_start = output.tell()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={
                **PRIVATE_ENVIRONMENT,
                "PYTHONUNBUFFERED": "1",
                **os.environ,
                **cards,
                "VLLM_API_KEY": api_key() or "",
            },
            start_new_session=True,
        )
    # The guard kills the group when its input closes, which also happens when we are killed outright.
    guard = subprocess.Popen(
        ["sh", "-c", f"read _; kill -s KILL -- -{process.pid}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log, log_start)
    finally:
        try:
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE_S)
        finally:
            guard.communicate()
            process.wait()
