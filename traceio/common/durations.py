"""Durations as people type them: 250ms, 90s, 5m, 2h or 30d."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any

import click

from traceio.common.errors import TraceError

Seconds = float | str | timedelta  # a duration as a Python argument

_SECONDS: dict[str, Decimal | int] = {
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86_400,
}
_WRITTEN = re.compile(rf"([0-9]{{1,18}}\.?[0-9]{{0,18}}|\.[0-9]{{1,18}}) *({'|'.join(_SECONDS)})")


def with_unit(text: str, unit: str = "s") -> float | None:
    """The duration as a number of `unit`s. None unless the text is a number and its own unit."""
    found = _WRITTEN.fullmatch(text.strip().lower())
    return float(Decimal(found[1]) * _SECONDS[found[2]] / _SECONDS[unit]) if found else None


def parse_duration(text: str, unit: str = "s") -> float:
    """As `with_unit`, but a bare number is in `unit`s already. Its range is for the caller to check."""
    if (value := with_unit(text, unit)) is not None:
        return value
    with suppress(ValueError):
        if not math.isnan(value := float(text)):
            return value
    raise ValueError(f"{text[:60]!r} is not a duration such as 250ms, 90s, 5m, 2h or 30d")


def unwrapped(value: Any) -> Any:
    """A NumPy scalar as Python's. A span in nanoseconds would pass for a whole number."""
    if getattr(value, "ndim", None) != 0:
        return value
    return (value.astype("timedelta64[us]") if value.dtype.kind == "m" else value).item()


def duration_given(value: Any, name: str, unit: str = "s") -> Any:
    """A Python argument in `unit`s, if it is a text or a time span. The caller checks anything else."""
    if isinstance(value := unwrapped(value), timedelta):
        return value / timedelta(seconds=float(_SECONDS[unit]))
    try:
        return parse_duration(value, unit) if isinstance(value, str) else value
    except ValueError as error:
        raise TraceError(f"{name}: {error}.") from None


class _Duration(click.ParamType):
    """An option's seconds, or with `several` a list of them."""

    def __init__(self, several: bool = False):
        self.several, self.name = several, "times" if several else "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return list(map(parse_duration, value.split(","))) if self.several else parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Duration()
DURATIONS = _Duration(several=True)
