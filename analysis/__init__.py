"""Table in, tables and figures out: latency, tokens, arrivals, sessions and reuse. Figures are in `plots`."""

from typing import TYPE_CHECKING

from traceio.common.lazy import on_first_use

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

__getattr__, __dir__ = on_first_use(
    __name__,
    EngineCache="cache.engine_cache",
    Reuse="cache.study",
    Table="core.table",
    arrivals="tables.arrivals",
    latency="tables.latency",
    report="pages.report",
    reuse="cache.study",
    sessions="tables.sessions",
    summary="tables.overview",
    tokens="tables.tokens",
    plots="plots",
)
