"""Replay a trace on vLLM, and compare what was reported, sent and served."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replay.backends.engine import Engine
    from replay.compare import compare_runs
    from replay.runner import run
    from replay.store.folder import Run, load

__all__ = ["Engine", "Run", "compare_runs", "load", "run"]

# Names load on first use, so that a command pays only for what it runs.
_HOMES = {
    "Engine": "backends.engine",
    "Run": "store.folder",
    "compare_runs": "compare",
    "load": "store.folder",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'replay' has no attribute {name!r}")
    return getattr(import_module(f"replay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
