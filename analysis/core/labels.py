"""Grouping by a session, a user or a kept column, of which a trace may hold millions."""

from __future__ import annotations

import polars as pl

from analysis.core.measures import count
from analysis.core.stream import Stream
from traceio.common.display import mask_model
from traceio.trace import Trace

MOST_LABELS = 10_000
OTHERS = "(all others)"
_KEPT = "kept:"  # so that a kept column may be called as any of a table's own


def names(trace: Trace) -> tuple[str, ...]:
    return ("session", "user", *(name for name in trace.kept if name != "period"))


def key_of(name: str) -> str:
    return name if name in ("session", "user") else _KEPT + name


def keyed(name: str) -> pl.Expr:
    """The label as its key, for a frame that has columns of its own beside the trace's."""
    return pl.selectors.by_name(name).alias(key_of(name))


def is_label(key: str) -> bool:
    return key in ("session", "user") or key.startswith(_KEPT)


def bounded(rows: Stream, name: str) -> tuple[Stream, str]:
    """The rows with the key column, in which all but the busiest labels are one, and a note on that."""
    key = key_of(name)
    if key not in rows.blank().collect_schema():
        rows = rows.with_column(key, pl.col(name))
    label = pl.col(key)
    counts = rows.filter(label.is_not_null()).add_up([key], count("_rows")).collect()
    if counts.is_empty():
        return rows, f"No request has a {name}."
    if counts.height <= MOST_LABELS:
        return rows, ""
    busiest = counts.top_k(MOST_LABELS, by=["_rows", key], reverse=[False, True])[key].implode()
    folded = pl.when(label.is_in(busiest) | label.is_null()).then(label).otherwise(pl.lit(OTHERS))
    note = f"Of {counts.height:,} values of {name}, all but the {MOST_LABELS:,} busiest count as {OTHERS}."
    return rows.with_column(key, folded), note


def shown(frame: pl.DataFrame, trace: Trace) -> tuple[pl.DataFrame, dict[str, str]]:
    """Key-like models and kept values masked, and each kept key under its own name where that is free."""
    renamed = {}
    for key in frame.columns:
        if key == "model" or key.startswith(_KEPT):
            text = pl.col(key).cast(pl.String)
            values = frame.select(text.unique().drop_nulls()).to_series()
            mask = trace._shown_model if key == "model" else mask_model
            frame = frame.with_columns(text.replace({value: mask(value) for value in values}))
            if (name := key.removeprefix(_KEPT)) not in (*frame.columns, "period"):
                renamed[key] = name
    return frame.rename(renamed), renamed
