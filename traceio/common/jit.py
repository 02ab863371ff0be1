"""Compiling kernels, with the machine code kept between runs wherever there is room to write."""

from __future__ import annotations

import inspect
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.extending import _Intrinsic, is_jitted, register_jitable

from traceio.common.cache import cache_dir
from traceio.common.display import note

Function = TypeVar("Function", bound=Callable[..., Any])

_STEPS: set[Callable[..., Any]] = set()


def step(function: Function) -> Function:
    """A part of kernels that makes no array and never divides by zero.

    Inlined and without reference counts, it is free to pass arrays around.
    """
    _STEPS.add(function)
    return register_jitable(_nrt=False, error_model="numpy", forceinline=True)(function)


def kernel(function: Function) -> Function:
    """Compile on first call. Import the steps of other files by name, so that a change to them is noticed."""
    # Numba watches only the kernel's own file, but names what it keeps after the function.
    for name in sorted(_borrowed(function.__module__, {function.__module__})):
        function.__qualname__ += f"_{zlib.crc32(Path(inspect.getfile(sys.modules[name])).read_bytes()):x}"
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:
        pass  # neither the installed package nor the home folder can be written
    usual = numba.config.CACHE_DIR
    try:
        numba.config.CACHE_DIR = str(cache_dir() / "kernels")
        return numba.njit(cache=True, nogil=True)(function)
    except (RuntimeError, OSError):
        return numba.njit(nogil=True)(function)
    finally:
        numba.config.CACHE_DIR = usual


def announce(compiled: Callable[..., Any], text: str) -> None:
    """Tell the user when a kernel that is slow to compile has to be, and not when it is only loaded."""

    class Announcer(event.Listener):
        def on_start(self, started: event.Event) -> None:
            if started.data["dispatcher"] is compiled:
                note(text)

        def on_end(self, ended: event.Event) -> None:
            pass

    event.register("numba:compile", Announcer())


def _borrowed(module: str, seen: set[str]) -> set[str]:
    """The other modules whose compiled functions and named tuples a module can reach."""
    found = set()
    for value in vars(sys.modules[module]).values():
        is_tuple = isinstance(value, type) and hasattr(value, "_fields")
        compiled = (
            is_jitted(value)
            or isinstance(value, _Intrinsic)
            or (inspect.isfunction(value) and value in _STEPS)
        )
        if (is_tuple or compiled) and (other := value.__module__) not in seen:
            seen.add(other)
            found |= {other} | _borrowed(other, seen)
    return found
