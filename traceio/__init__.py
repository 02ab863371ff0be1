"""Read LLM serving traces of any format into one typed table."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from traceio.common.errors import TraceError

if TYPE_CHECKING:
    from traceio.deriving import reshape
    from traceio.export.publishing import publish
    from traceio.reading import read
    from traceio.stored import convert
    from traceio.text.bucketing import bucketize
    from traceio.trace import Quality, Trace

__all__ = ["Quality", "Trace", "TraceError", "bucketize", "convert", "publish", "read", "reshape"]

# Imported on first use, so that `--help` and the data set builder do not wait for polars.
_HOMES = {
    "Quality": "trace",
    "Trace": "trace",
    "bucketize": "text.bucketing",
    "convert": "stored",
    "publish": "export.publishing",
    "read": "reading",
    "reshape": "deriving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
