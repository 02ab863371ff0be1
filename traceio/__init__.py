"""Read LLM serving traces of any format into one typed table."""

from typing import TYPE_CHECKING

from traceio.common.errors import TraceError
from traceio.common.lazy import on_first_use

if TYPE_CHECKING:
    from traceio.deriving import reshape
    from traceio.export.publishing import publish
    from traceio.reading import read
    from traceio.stored import convert
    from traceio.text.bucketing import bucketize
    from traceio.trace import Quality, Trace

__all__ = ["Quality", "Trace", "TraceError", "bucketize", "convert", "publish", "read", "reshape"]

__getattr__, __dir__ = on_first_use(
    __name__,
    Quality="trace",
    Trace="trace",
    bucketize="text.bucketing",
    convert="stored",
    publish="export.publishing",
    read="reading",
    reshape="deriving",
)
