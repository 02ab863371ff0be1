"""`reshape`: a derived workload, written as a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from traceio.common.overwrite import refuse_source
from traceio.reading import read
from traceio.stored import convert
from traceio.trace import Trace


def reshape(
    trace: Any, out: str | os.PathLike[str] | None = None, *, mix: Iterable[Any] = (), **changes: Any
) -> Trace:
    """`Trace.mix`, then `Trace.reshape` with these changes, and with `out` a Parquet file of the result.

    `trace` and each of `mix` is a `Trace`, or anything that `read` takes.
    """
    others = [mix] if isinstance(mix, str | os.PathLike | Trace) else mix
    first, *rest = parts = [read(source) for source in (trace, *others)]
    if out is not None:
        refuse_source([file for part in parts for file in part.files], out)
    derived = (first.mix(*rest) if rest else first).reshape(**changes)
    if out is not None:
        convert(derived, out)
    return derived
