"""Notes, progress bars and tables for a terminal. Text from a trace is never read as markup."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import xxhash

from traceio.common import interrupts

if TYPE_CHECKING:
    import polars as pl

_BAR_DELAY_S = 0.5
_LOG_INTERVAL_S = 10.0

_KEY_PREFIX = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|pk|rk|gsk|xai|pplx|nvapi|glpat|xox[a-z])[-_]|hf_|gh[pousr]_|github_pat_"
    r"|AKIA|ASIA|AIza|eyJ|[Bb]earer )[A-Za-z0-9_.+/=-]{12,}"
)
_UNBROKEN_RUN = re.compile(r"[A-Za-z0-9+]{20,}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def mask_model(name: str | None, is_id: bool = False) -> str:
    """A model name fit to show. An id is random by nature, so only a key's prefix speaks against one."""
    if name is None:
        return "(unknown)"
    is_key = _KEY_PREFIX.search(name) if is_id else looks_like_key(name)
    return key_label(name) if is_key else printable(name)


def key_label(key: str) -> str:
    """Long enough to keep millions of keys apart."""
    return f"(masked key {xxhash.xxh3_64_hexdigest(key.encode(errors='replace'))})"


def looks_like_key(text: str) -> bool:
    return bool(_KEY_PREFIX.search(text)) or any(map(_looks_random, _UNBROKEN_RUN.findall(text)))


def _looks_random(run: str) -> bool:
    # Words joined in CamelCase change between digits, capitals and small letters less often than keys do.
    return len(re.findall(r"[0-9]+|[A-Z][a-z]+|[A-Z]+|[a-z]+", run)) >= 8


def note(text: str) -> None:
    """Tell the user something on standard error."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


@contextmanager
def progress(
    description: str, total: float | None = None, unit: str = "rows"
) -> Iterator[Callable[[float], None]]:
    """Give a function that advances a bar on standard error.

    Short work shows nothing. Where standard error is no terminal, a line is written now and then.
    """
    live = sys.stderr.isatty()
    due = time.monotonic() + (_BAR_DELAY_S if live else _LOG_INTERVAL_S)
    done = 0.0
    bar: Any = None

    def amount(value: float) -> str:
        return f"{value / 1e6:,.0f}" if unit == "bytes" else f"{value:,.0f}"

    def advance(step: float = 1) -> None:
        nonlocal done, due, bar
        interrupts.check()
        done += step
        if (now := time.monotonic()) < due:
            return
        due = now + (0.1 if live else _LOG_INTERVAL_S)
        count = f"{amount(done)}{f' of {amount(total)}' if total else ''} {'MB' if unit == 'bytes' else unit}"
        if not live:
            note(f"{description}: {count}")
            return
        if bar is None:
            bar = _start_bar(description, total)
        bar.update(bar.task_ids[0], completed=done, count=count, refresh=True)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _start_bar(description: str, total: float | None) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}", markup=False),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    )
    bar.add_task(printable(description), total=total, count="")
    bar.start()
    return bar


def format_cell(value: object) -> str:
    """A table's value as text. Unknown is a dash."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return printable(str(value))


def print_table(frame: pl.DataFrame, title: str | None = None, figures: bool = False) -> None:
    """Print every row in aligned columns. Nothing is cut to fit: half a number is a wrong number.

    With `figures`, every column but the first is set to the right, as numbers are.
    """
    from rich.cells import cell_len

    encoding = sys.stdout.encoding or "utf-8"
    columns: list[list[str]] = []
    for series in frame:
        cells = [printable(series.name), *map(format_cell, series.to_list())]
        cells = [cell.encode(encoding, "backslashreplace").decode(encoding) for cell in cells]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        pads = [" " * (width - cell_len(cell)) for cell in cells]
        right = series.dtype.is_numeric() or (figures and bool(columns))
        columns.append([p + c if right else c + p for c, p in zip(cells, pads, strict=True)])
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    print("\n".join([*([printable(title)] if title else []), *lines, ""]))
