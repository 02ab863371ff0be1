"""For a command's start. It imports nothing of ours, so that it can come first."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Read once, when numpy loads. By default its idle threads then spin for a tenth of a second each.
_SPIN = "OPENBLAS_THREAD_TIMEOUT"


@contextmanager
def lasting() -> Iterator[None]:
    """What is imported inside stays until the process ends, so the garbage collector need never visit it."""
    gc.disable()
    if unset := _SPIN not in os.environ:
        os.environ[_SPIN] = "4"
    try:
        yield
    finally:
        if unset:
            del os.environ[_SPIN]  # a server that we start keeps its own default
        gc.freeze()
        gc.enable()
