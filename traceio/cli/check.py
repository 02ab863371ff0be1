"""The quality record as `check` shows it."""

from __future__ import annotations

import dataclasses
import textwrap
from typing import Any

import polars as pl

from traceio.common.display import print_table, printable
from traceio.common.words import derivation
from traceio.trace import Trace


def record(trace: Trace) -> dict[str, Any]:
    quality = trace.quality
    details = dataclasses.asdict(quality)
    rows = {name: details.pop(name) for name in ("read", "used", "duplicates")}
    return {
        "name": trace.name,
        "format": trace.format,
        "synthetic": trace.synthetic,
        "derived": list(trace.derived),
        "block_size": trace.block_size,
        "relative_clock": trace.relative_clock,
        "rows": rows | {"skipped": quality.skipped, "selected": trace.num_requests},
        **details,
    }


def show(trace: Trace) -> None:
    quality = trace.quality
    blocks = f", blocks of {trace.block_size} tokens" if trace.block_size else ""
    print(printable(f"{trace.name}: {trace.format} format{blocks}, {trace.describe_span()}"), end="\n\n")
    if trace.derived:
        print(printable(derivation(trace.derived)), end="\n\n")
    counts = {
        "read": quality.read,
        "used": quality.used,
        "duplicates, left out": quality.duplicates,
        "skipped": quality.skipped,
        **{f"  {reason}": count for reason, count in quality.skip_reasons.items()},
        **({"selected": trace.num_requests} if trace.selection else {}),
        "earlier than the row above": quality.out_of_order,
        "duplicates that differ from their first copy": quality.duplicates_that_differ,
        "repeated ids at another time, kept": quality.ids_at_other_times,
        **({"on another clock than the rest": quality.stray_times} if quality.stray_times else {}),
    }
    _table("Rows", ["which", "rows"], list(counts.items()))
    _table(
        "Columns read",
        ["role", "column"],
        [*quality.columns["used"].items(), *(("kept", name) for name in trace.kept)],
    )
    if unread := quality.columns["unread"]:
        print(
            "Columns not read",
            textwrap.fill(printable(", ".join(unread)), 100, break_long_words=False),
            "",
            sep="\n",
        )
    _table("Time spellings", ["time", "spelling", "rows"], _flat(quality.time_spellings))
    _table("Unknown values", ["column", "rows"], list(quality.unknown.items()))
    _table("Values coerced or nulled", ["column", "kind", "rows"], _flat(quality.coerced))
    if quality.bad_rows:
        print(f"Bad rows (the first {len(quality.bad_rows)})", *map(printable, quality.bad_rows), sep="\n")


def _flat(nested: dict[str, dict[str, int]]) -> list[tuple[Any, ...]]:
    return [(column, kind, count) for column, kinds in nested.items() for kind, count in kinds.items()]


def _table(title: str, names: list[str], rows: list[tuple[Any, ...]]) -> None:
    if rows:
        print_table(pl.DataFrame(rows, schema=names, orient="row"), title)
