"""Starting workers, here or on Ray. Each is reached by one socket, and ends when that closes."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from replay.backends.delivery import Delivery
from replay.workers.channel import Channel
from traceio.common.errors import TraceError

# A new interpreter, which imports nothing of the caller's. Ctrl-C is for the run's own process to answer.
PROGRAM = """
import signal, socket, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path.insert(0, sys.argv[1])
from replay.workers.worker import serve
serve(socket.socket(fileno=0))
"""
_ONE_THREAD = dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@contextmanager
def launched(delivery: Delivery, urls: Sequence[str]) -> Iterator[list[Channel]]:
    with ExitStack() as stack:
        if delivery.ray is None:
            yield [_start(stack) for _ in range(delivery.workers or 1)]
        else:
            from replay.workers import on_ray

            yield on_ray.start(stack, delivery.ray, delivery.workers, urls)


def _start(stack: ExitStack) -> Channel:
    if sys.platform == "win32":
        raise TraceError("--workers needs Linux or macOS.")
    ours, theirs = socket.socketpair()
    stack.enter_context(ours)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM, Path(__file__).parents[2]],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env=os.environ | _ONE_THREAD,
        )
    stack.callback(process.wait)
    stack.callback(process.kill)  # it holds nothing that needs putting away
    return Channel(ours, partial(_fate, process))


def _fate(process: "subprocess.Popen[bytes]") -> str:
    with suppress(subprocess.TimeoutExpired):
        status = process.wait(1)
        return f"it ended with {f'status {status}' if status >= 0 else signal.Signals(-status).name}"
    return "it does not answer"
