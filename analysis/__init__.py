"""Table in, tables and figures out: latency, tokens, arrivals and reuse. Figures are in `analysis.plots`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.arrival_tables import arrivals
    from analysis.cache.study import Reuse, reuse
    from analysis.engine import EngineCache
    from analysis.latency_tables import latency
    from analysis.overview import summary
    from analysis.report_page import report
    from analysis.table import Table
    from analysis.token_tables import tokens

__all__ = ["EngineCache", "Reuse", "Table", "arrivals", "latency", "report", "reuse", "summary", "tokens"]

# Names load on first use, so that a command pays only for what it runs.
_HOMES = {
    "EngineCache": "engine",
    "Reuse": "cache.study",
    "Table": "table",
    "arrivals": "arrival_tables",
    "latency": "latency_tables",
    "report": "report_page",
    "reuse": "cache.study",
    "summary": "overview",
    "tokens": "token_tables",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("analysis.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    return getattr(import_module(f"analysis.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plots"]
