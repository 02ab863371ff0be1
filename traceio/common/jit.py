"""Compiling kernels, with the machine code kept between runs wherever there is room to write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numba

from traceio.common.cache import cache_dir

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first call. Numba watches only a kernel's own file, so what it calls must be there too."""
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
