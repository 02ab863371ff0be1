"""Numbers and trace text as people read them, in sentences, tables and figure labels."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from traceio.common.display import format_cell


def shorten(text: str, width: int) -> str:
    """The middle cut out to fit `width`. Model names differ most at their ends."""
    head = (width - 1) // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def number(value: float) -> str:
    return format_cell(value)


def percent(share: float) -> str:
    return f"{share:.1%}" if share == 0 or abs(share) >= 0.001 else f"{100 * share:.2g}%"


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 1)):
        if seconds >= size * least:
            return f"{round(seconds / size, 1):,g} {unit}"
    return f"{seconds:.3g} s"


def time_of(ms: float) -> str:
    """Milliseconds as people read them."""
    value, unit = (ms, "ms") if ms < 1000 else (ms / 1000, "s")
    return f"{float(f'{value:.4g}'):,.12g} {unit}"


def instant(ns: int, relative: bool) -> str:
    """To the nanosecond, as `--since` and `--until` read it."""
    whole, fraction = divmod(abs(ns) if relative else ns, 10**9)
    decimals = f".{fraction:09d}".rstrip("0").rstrip(".")
    if relative:
        return f"{'-' if ns < 0 else ''}{whole}{decimals}"
    return f"{datetime.fromtimestamp(whole, UTC):%Y-%m-%dT%H:%M:%S}{decimals}Z"


def cell(value: Any) -> str:
    """One table value as text."""
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S").removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        whole, milliseconds = divmod(abs(value) // timedelta(milliseconds=1), 1000)
        decimals = f".{milliseconds:03d}".rstrip("0").rstrip(".")
        sign = "-" if value < timedelta(0) else ""
        return f"{sign}{timedelta(seconds=whole)}{decimals}"
    return shorten(format_cell(value), 500)


def capital(text: str) -> str:
    """Unlike `str.capitalize`, it leaves TTFT as it is."""
    return text[:1].upper() + text[1:]


def plural(size: int, noun: str) -> str:
    return f"{size:,} {noun}{'' if size == 1 else 's'}"


def derivation(steps: Sequence[str]) -> str:
    """`Trace.derived` as a sentence. Empty for a trace that is as it was recorded."""
    return f"Derived, not recorded: {'; '.join(steps)}." if steps else ""


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with a number after those that repeat."""
    return [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
