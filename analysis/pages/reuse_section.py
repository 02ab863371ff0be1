"""The report's part on reuse, and the sentences that the command shares with it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from analysis.core.rows import held
from analysis.core.table import Table
from analysis.pages.page import Element, Figure, Section
from traceio.common import words
from traceio.trace import Trace

if TYPE_CHECKING:
    from analysis.cache.study import Reuse

Kv = tuple[str | Path | int | None, str | None]  # `kv_model` and `kv_dtype`

# The file's stem, then the table, its grouping and the caption.
_FIGURES = {
    "curve": ("curve", None, "Exact at every size. Only a leading run of cached blocks counts as hits."),
    "ttl": ("ttl", None, "Every use renews a block, and nothing else evicts it."),
    "over-time": ("totals", "period", "Reused over all prompt tokens in each period, with no eviction."),
    "requests": ("totals", "request", "The share of requests that reuse at most this much of their prompt."),
    "working-set": ("working_set", None, "Distinct prefix blocks used in each period."),
    "popularity": ("popularity", None, "A use is one request that holds the id, at any position."),
}


def study_of(trace: Trace, kv: Kv) -> Reuse | None:
    """None where the trace has no block ids."""
    if trace.block_size is None:
        return None
    from analysis.cache.demand import NoBlockIds
    from analysis.cache.study import Reuse

    try:
        return Reuse(trace, kv_model=kv[0], kv_dtype=kv[1])
    except NoBlockIds:
        return None


def reuse_section(trace: Trace, kv: Kv = (None, None)) -> Section | None:
    from analysis.plots import reuse_plots, style

    if (study := study_of(trace, kv)) is None:
        return None
    totals, models = study.totals(), study.totals("model")
    beside = recorded(study)
    sentences = [*headlines(study, totals), *remarks(beside)]
    tables = [
        overview(totals),
        *beside,
        study.needed(),
        study.curve(),
        study.time_to_reuse(),
        study.prefixes(),
    ]
    figures = dict(_FIGURES)
    if not trace.timed:
        tables = [table for table in tables if table.used]
        figures = {name: figures[name] for name in ("curve", "requests", "popularity")}
    for name in (made.name.removeprefix("reuse.") for made in beside):
        figures[name] = (name, "period" if trace.timed else None, "Shares of the prompt tokens.")
    if models.height > 1:
        tables.insert(1, models)
        figures["models"] = ("totals", "model", "Ids of different models never match.")
    if trace.quality.duplicates and trace.with_duplicates():
        tables.append(duplicates := study.duplicates())
        without, kept, _ = duplicates["prefix_token_rate"]
        sentences.append(
            f"Keeping the rows exported twice would move prefix reuse from {without:.1%} to {kept:.1%}."
        )
    if (published := check_published(study)) is not None:
        sentences.append(published.note)
        if published.height:
            tables.append(published)
    blocks: list[Element] = [sentences]
    for name, (table, by, caption) in figures.items():
        ax = reuse_plots.reuse(study, by, table=table, ax=style.blank(), share_of="tokens")
        blocks.append(Figure(ax, f"reuse-{name}", caption))
    return Section("Reuse", [*blocks, *tables])


def recorded(study: Reuse) -> list[Table]:
    """The tables on the traced hits and on sessions, where the trace has those."""
    makers = {"cached_tokens": study.traced, "session": study.sessions}
    tables = (makers[column]() for column in held(study.trace, *makers))
    return [table for table in tables if table.used and table["tokens"][0]]


def remarks(tables: list[Table]) -> Iterator[str]:
    """A sentence on each table of `recorded`."""
    for row in (table.row(0, named=True) for table in tables):
        requests = words.plural(row["requests"], "request")
        if row.get("traced_rate") is not None:
            above = row["requests_above_ceiling"]
            yield (
                f"The traced server had {row['traced_rate']:.1%} of the prompt tokens cached, beside a "
                f"ceiling of {row['ceiling_rate']:.1%} for the same {requests}."
            ) + (f" In {above:,} it hit more than earlier prompts' blocks explain." if above else "")
        elif "within_rate" in row:
            across = "an unknown share" if row["across_rate"] is None else f"{row['across_rate']:.1%}"
            yield (
                f"In the {requests} with a session, {row['within_rate']:.1%} of the prompt tokens are reused "
                f"within the session, and {across} more across sessions."
            )


def check_published(study: Reuse) -> Table | None:
    """The check of the file's own `reused_buckets`, where it has them. That takes all of its rows."""
    lacking = study.trace.selection or not study._traced.rows["reused_buckets"].count()
    return None if lacking else study.published()


def headlines(study: Reuse, totals: Table) -> list[str]:
    row = totals.row(0, named=True)
    if not row["prefix_hits"]:
        return ["No request shares a prefix with an earlier one, so a cache of prompts saves nothing."]
    most = study.needed(0.9).row(0, named=True)
    size = f"{most['capacity_tokens']:,} tokens"
    if study.bytes_per_token is not None:
        size += f", {words.number(most['capacity_gib'])} GiB at {study.bytes_per_token:,} bytes a token"
    notes = filter(None, (study._demand.coverage_note, study._demand.sizing_note))
    return [
        f"A prefix cache can save at most {row['prefix_token_rate']:.1%} of the prompt tokens by reusing "
        "earlier prompts. "
        f"An LRU cache of {most['capacity_blocks']:,} blocks ({size}) gets 90% of the possible hits. "
        f"Running requests and their outputs need room on top. {' '.join(notes)}".strip(),
        f"{row['repeat_requests']:,} of {row['requests']:,} requests repeat an earlier prompt whole.",
    ]


def overview(totals: Table) -> Table:
    """The one wide line of totals, turned into a line for each kind of reuse."""
    row = totals.row(0, named=True)
    kinds = {"bucket": "bucket reuse (any position)", "prefix": "prefix reuse (leading run)"}
    lines = [["all", row["blocks"], None, row["tokens"], None]]
    for kind, name in kinds.items():
        values = [row[f"{kind}_{column}"] for column in ("hits", "rate", "hit_tokens", "token_rate")]
        lines.append([name, *values])
    frame = pl.DataFrame(lines, schema=["kind", "blocks", "of_blocks", "tokens", "of_tokens"], orient="row")
    return Table.of(
        frame, totals.name, totals.title, used=row["requests"], left_out=totals.left_out, note=totals.note
    )
