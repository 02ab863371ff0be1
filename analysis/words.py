"""Numbers and trace text as people read them, in sentences, tables and figure labels."""

from __future__ import annotations

import math
from datetime import datetime, timedelta
from typing import Any


def printable(text: str, width: int | None = None) -> str:
    """Control and invisible characters spelled out, and the middle cut to fit `width`."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if width and len(text) > width:
        head = (width - 1) // 3
        return f"{text[:head]}…{text[head + 1 - width :]}"
    return text


def number(value: float) -> str:
    """Four significant digits, but never fewer than the whole part has."""
    if not math.isfinite(value):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 1)):
        if seconds >= size * least:
            return f"{round(seconds / size, 1):,g} {unit}"
    return f"{seconds:.3g} s"


def cell(value: Any) -> str:
    """One table value as text."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return number(value)
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S").removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        return str(value - timedelta(microseconds=value.microseconds))
    return printable(str(value), 300)
