"""The first look at a trace. It reads a few columns and imports nothing heavy."""

from __future__ import annotations

from typing import Any

import polars as pl

from analysis.core.measures import NS
from analysis.core.rows import By, Groups, Rows, held
from analysis.core.several import Traces, each
from analysis.core.stream import Stream
from analysis.core.table import FORMAT_VERSION, Table, records
from traceio.common import words
from traceio.trace import Trace

_MEASURES = ("latency_s", "input_tokens", "output_tokens")


def summary(trace: Traces, by: By = None, *, groups: Groups | None = None) -> Table:
    """Count, sum, mean and percentiles of latency and of both token counts, over successful requests.

    The traced TTFT and cached tokens follow, where the trace has them.
    """

    def of(one: Trace, by: By) -> Table:
        rows = Rows.of(one, by, groups)
        return describe(
            rows, (*_MEASURES, *held(one, "ttft_s", "cached_tokens")), "summary", "Latency and tokens"
        )

    return each(trace, by, of)


def describe(rows: Rows, measures: tuple[str, ...], name: str, title: str) -> Table:
    kept = rows.keep(rows.succeeded)
    found = kept.statistics([pl.col(measure) for measure in measures])
    parts = [
        part.select(pl.lit(measure).alias("measure"), pl.all())
        for measure, part in zip(measures, found, strict=True)
    ]
    frame = pl.concat(parts)
    absent = [part["measure"][0] for part in parts if part.height and not part["count"].sum()]
    note = f"The trace has no {' and no '.join(absent)} for these rows." if absent else ""
    return kept.table(frame, name, title, note)


def overview(trace: Trace, statistics: Table) -> dict[str, Any]:
    """The object that `summary --json` prints. `statistics` is the ungrouped summary."""
    failed, (first, last) = statistics.left_out.get("failed", 0), Stream(trace).span()
    selected = (statistics.used or 0) + failed
    quality = trace.quality
    facts: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "trace": {"name": trace.name, "format": trace.format, "synthetic": trace.synthetic},
        "derived": list(trace.derived),
        "rows": {
            "read": quality.read,
            "used": quality.used,
            "duplicates": quality.duplicates,
            "skipped": quality.skipped,
            "selected": selected,
            "failed": failed,
        },
        "duration_s": (last - first) / NS if selected and trace.timed else None,
    }
    lines = {line.pop("measure"): line for line in records(statistics)}
    for measure in dict.fromkeys([*_MEASURES, *lines]):
        nothing = {**dict.fromkeys(statistics.columns[1:]), "count": 0, "unknown": 0}
        line = facts[measure] = lines.get(measure, nothing)
        if measure.endswith("_tokens"):
            line.update({key: int(line[key]) for key in ("sum", "max") if line[key] is not None})
    return facts


def row_sentences(trace: Trace, facts: dict[str, Any]) -> list[str]:
    rows, seconds = facts["rows"], facts["duration_s"]
    lasting = "" if seconds is None else f" over {words.duration(seconds)}"
    name = f"{trace.name} ({'synthetic, ' if trace.synthetic else ''}{trace.format} format)"
    what = f"{name} has {words.plural(rows['selected'], 'request')}{lasting}"
    if rows["failed"]:
        what += f", of which {rows['failed']:,} failed ({rows['failed'] / rows['selected']:.1%})"
    reasons = "".join(f"; {reason}: {n:,}" for reason, n in trace.quality.skip_reasons.items())
    accounting = (
        f"Rows read: {rows['read']:,} = {rows['used']:,} used + {rows['duplicates']:,} duplicates + "
        f"{rows['skipped']:,} skipped{reasons}."
    )
    if trace.selection:
        what = f"The selection from {what}"
        accounting += f" The selection ({', '.join(trace.selection)}) keeps {rows['selected']:,}."
    return [f"{what}. {words.derivation(trace.derived)}".rstrip(), accounting]
