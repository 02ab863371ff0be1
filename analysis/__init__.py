"""Table in, tables and figures out: latency, tokens, arrivals, sessions and reuse. Figures are in `plots`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.cache.engine_cache import EngineCache
    from analysis.cache.study import Reuse, reuse
    from analysis.core.table import Table
    from analysis.pages.report import report
    from analysis.tables.arrivals import arrivals
    from analysis.tables.latency import latency
    from analysis.tables.overview import summary
    from analysis.tables.sessions import sessions
    from analysis.tables.tokens import tokens

__all__ = [
    "EngineCache",
    "Reuse",
    "Table",
    "arrivals",
    "latency",
    "report",
    "reuse",
    "sessions",
    "summary",
    "tokens",
]

# Names load on first use, so that a command pays only for what it runs.
_HOMES = {
    "EngineCache": "cache.engine_cache",
    "Reuse": "cache.study",
    "Table": "core.table",
    "arrivals": "tables.arrivals",
    "latency": "tables.latency",
    "report": "pages.report",
    "reuse": "cache.study",
    "sessions": "tables.sessions",
    "summary": "tables.overview",
    "tokens": "tables.tokens",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("analysis.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    return getattr(import_module(f"analysis.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plots"]
