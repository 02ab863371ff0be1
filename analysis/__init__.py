"""Table in, tables and figures out: latency, tokens, arrivals and reuse."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.overview import summary
    from analysis.table import Table

__all__ = ["Table", "summary"]

# Names load on first use, so that a command pays only for what it runs.
_HOMES = {"Table": "table", "summary": "overview"}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("analysis.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    return getattr(import_module(f"analysis.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plots"]
