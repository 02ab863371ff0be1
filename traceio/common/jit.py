"""Compiling kernels, with the machine code kept between runs wherever there is room to write."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import is_jitted

from traceio.common.cache import cache_dir

Function = TypeVar("Function", bound=Callable[..., Any])


def step(function: Function) -> Function:
    """A part of kernels that makes no array. Without reference counts, passing arrays around is free."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def kernel(function: Function) -> Function:
    """Compile on first call. Import the steps of other files by name, so that a change to them is noticed."""
    # Numba watches only the kernel's own file, but names what it keeps after the function.
    for file in sorted(_borrowed(function.__globals__, {function.__code__.co_filename})):
        function.__qualname__ += f"_{zlib.crc32(Path(file).read_bytes()):x}"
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


def _borrowed(names: dict[str, Any], seen: set[str]) -> set[str]:
    """The other files whose compiled functions a module can reach."""
    files = set()
    for function in [value.py_func for value in names.values() if is_jitted(value)]:
        if (file := function.__code__.co_filename) not in seen:
            seen.add(file)
            files |= {file} | _borrowed(function.__globals__, seen)
    return files
