"""Ctrl-C that a library has swallowed, as pyarrow and numba do when it falls into one of their imports."""

import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_listening: list[socket.socket] = []


@contextmanager
def watching() -> Iterator[None]:
    """After a Ctrl-C the block ends in KeyboardInterrupt, whatever became of the first one."""
    # Python reports each signal to the socket. A handler of ours would displace those of polars and asyncio.
    heard, told = socket.socketpair()
    with heard, told:
        heard.setblocking(False)
        told.setblocking(False)
        earlier = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
        _listening.append(heard)
        try:
            yield
        finally:
            _listening.remove(heard)
            signal.set_wakeup_fd(earlier)
            if _interrupted(heard):
                raise KeyboardInterrupt


def check() -> None:
    """Stop here if a Ctrl-C went unheeded. Work that is done in answer to one, such as saving, goes on."""
    watched = _listening and threading.current_thread() is threading.main_thread()
    if watched and _interrupted(_listening[-1]) and not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _interrupted(heard: socket.socket) -> bool:
    with suppress(BlockingIOError):
        return signal.SIGINT in heard.recv(4096)
    return False
