"""Replay a trace on vLLM, and compare what was reported, sent and served."""

from typing import TYPE_CHECKING

from traceio.common.lazy import on_first_use

if TYPE_CHECKING:
    from replay.backends.engine import Engine
    from replay.compare import compare_runs
    from replay.runner import run
    from replay.store.folder import Run, load

__all__ = ["Engine", "Run", "compare_runs", "load", "run"]

__getattr__, __dir__ = on_first_use(
    __name__,
    Engine="backends.engine",
    Run="store.folder",
    compare_runs="compare",
    load="store.folder",
    run="runner",
)
