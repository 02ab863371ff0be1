"""The report: every analysis of one trace on one page."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from analysis.core.rows import Groups, Rows, held
from analysis.core.table import Table
from analysis.pages import findings
from analysis.pages.page import Element, Figure, Section, write_page
from analysis.pages.reuse_section import reuse_section
from analysis.plots import style
from analysis.plots.tables import draw
from analysis.tables.arrivals import arrivals
from analysis.tables.latency import latency
from analysis.tables.overview import overview, row_sentences, summary
from analysis.tables.sessions import sessions, with_turns
from analysis.tables.tokens import reuse_without_ids, tokens
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.trace import Trace

_REASONING = {"reasoning": ["*thinking*", "*reason*", "*-r1", "*-r1-*", "*qwq*", "*gpt-oss*", "*magistral*"]}
_HOT_COLUMNS = ("arrival", "latency_s", "model", "ok", "input_tokens", "output_tokens")
_STEPS = 45


def report(
    trace: Trace,
    path: str | Path = "report.html",
    *,
    groups: Groups | None = None,
    figures: str | Path | None = None,
    figure_format: str = "pdf",
) -> Path:
    """Write one self-contained HTML page, and with `figures` every figure as a file in that folder.

    `groups` names the sets of models to compare. By default, reasoning models are guessed from their names.
    """
    Rows.of(trace)  # refuses what is not a Trace
    if figure_format not in style.FORMATS:
        raise TraceError(f"Cannot save figures as {figure_format!r}. Choose from {', '.join(style.FORMATS)}.")
    refuse_source(trace.files, path)
    with progress("Analysing", _STEPS, "tables") as advance:
        sections = _sections(trace, groups, advance)
    if figures is not None:
        drawn = [block for section in sections for block in section.blocks if isinstance(block, Figure)]
        files = {Path(figures, f"{figure.name}.{figure_format}"): figure.axes for figure in drawn}
        refuse_source(trace.files, *files)
        for file, axes in files.items():
            style.save(axes, file)
    span = f"It has {trace.describe_span()}."
    subtitle = f"Synthetic data: these figures describe no real service. {span}" if trace.synthetic else span
    return write_page(path, f"Trace report: {trace.name}", sections, subtitle=subtitle)


class _Tables:
    """Makes each table once, and keeps it by name for the sentences."""

    def __init__(self, trace: Trace, advance: Callable[[float], None]) -> None:
        # Most tables need only these columns. They are read once, with each model's name held once.
        self.held = held(trace, "ttft_s", "cached_tokens", "session")
        columns = [*_HOT_COLUMNS, *(name for name in self.held if name != "session")]
        hot = trace.requests.select(columns).with_columns(pl.col("model").cast(pl.Categorical)).collect()
        self.whole, self.hot = trace, replace(trace, requests=hot.lazy(), kept=())
        self.turns = with_turns(trace) if "session" in self.held else trace
        self.by_model = "model" if hot["model"].n_unique() > 1 else None
        self.made: dict[str, Table] = {}
        self.advance = advance

    def __call__(
        self, analyse: Callable[..., Table], name: str, by: str | None = None, **options: Any
    ) -> Table:
        trace = self.whole if name in ("offset", "max_tokens", "parameters") else self.hot
        table = analyse(self.turns if analyse is sessions else trace, by, table=name, **options)
        self.made[f"{table.name}.{by}" if by else table.name] = table
        self.advance(1)
        return table


def _sections(trace: Trace, groups: Groups | None, advance: Callable[[float], None]) -> list[Section]:
    make = _Tables(trace, advance)
    statistics = summary(make.hot)
    facts = overview(make.hot, statistics)
    what, accounting = row_sentences(trace, facts)
    body = [
        Section("Data quality", [[accounting, *findings.quality(trace)], make(tokens, "unknown", "status")]),
        Section("Latency", _latency(make)),
        *_first_tokens(make),
        *_side_by_side(make, groups),
        Section("Tokens", _tokens(make)),
        Section("Arrivals", _arrivals(make, facts["duration_s"] or 0)),
        *_sessions(make),
        *_callers(trace),
    ]
    headlines = [what, *findings.headlines(facts, make.made)]
    without_ids: list[Element] = ["Left out: the trace has no block ids.", *_cached(make)]
    del make  # its columns make room for the block ids
    reuse = reuse_section(trace) or Section("Reuse", without_ids)
    if isinstance(sentences := reuse.blocks[0], list):
        headlines.append(sentences[0])
    return [Section("Findings", [headlines, statistics]), *body, reuse]


def _figures(*tables: Table) -> list[Element]:
    """The figures of the tables that have lines, then a sentence for each that has none."""
    figures: list[Element] = [
        Figure(draw(t, style.blank()), re.sub(r"\W", "-", "-".join([t.name, *t._series])), t.account)
        for t in tables
        if t.height
    ]
    return figures + [f"{t.title}: {'too few rows.' if t.used else t.note}" for t in tables if not t.height]


def _latency(make: _Tables) -> list[Element]:
    by = make.by_model
    percentiles = make(latency, "percentiles", by)
    if not percentiles.used:
        return [percentiles.account]
    per_token = make(latency, "per_token", by)
    shapes = [make(latency, name) for name in ("cdf", "over_time", "by_input", "by_output")]
    shapes.append(make(latency, "concurrency", by))
    if by:
        shapes += [make(latency, "cdf", by), percentiles, per_token]
    return [*_figures(*shapes), percentiles, make(latency, "within"), per_token, make(latency, "fit", by)]


def _first_tokens(make: _Tables) -> list[Section]:
    if "ttft_s" not in make.held:
        return []
    shapes = [
        make(latency, "ttft_cdf", make.by_model),
        make(latency, "ttft_over_time"),
        make(latency, "ttft_by_input"),
    ]
    tables = [make(latency, name, make.by_model) for name in ("ttft", "tpot")]
    return [Section("Time to first token", [*_figures(*shapes), *tables])]


def _sessions(make: _Tables) -> list[Section]:
    if "session" not in make.held:
        return []
    shapes = [make(sessions, name) for name in ("turns_cdf", "think_cdf", "by_turn")]
    return [Section("Sessions", [*_figures(*shapes), make(sessions, "percentiles"), make(sessions, "each")])]


def _callers(trace: Trace) -> list[Section]:
    """A section for the user, and for each kept column."""
    sections = []
    for name in held(trace, "user", *trace.kept):
        totals = tokens(trace, [name], table="totals")
        tables = [totals, latency(trace, [name]), tokens(trace, [name], table="cached")]
        sections.append(Section(f"By {name}", [*_figures(totals), *(t for t in tables if t.used)]))
    return sections


def _cached(make: _Tables) -> list[Element]:
    """All that a trace with no block ids says on reuse."""
    if make.whole.block_size or not held(make.whole, "cached_tokens", "body"):
        return []
    sentences: list[Element] = [*reuse_without_ids(make.whole)]
    if "cached_tokens" not in make.held:
        return sentences
    return [*sentences, *_figures(make(tokens, "cached", "period")), make(tokens, "cached", make.by_model)]


def _side_by_side(make: _Tables, groups: Groups | None) -> list[Section]:
    chosen = groups or _REASONING
    lengths = make(tokens, "output_cdf", groups=chosen)
    if not groups and lengths["group"].n_unique() < 2:
        return []
    members = "; ".join(f"{name}: {m if isinstance(m, str) else ', '.join(m)}" for name, m in chosen.items())
    origin = "" if groups else " These patterns are a guess from the names; set your own with --group."
    blocks = _figures(make(latency, "cdf", groups=chosen), lengths)
    table = summary(make.hot, groups=chosen)
    return [Section("Groups of models", [f"Models by name. {members}.{origin}", *blocks, table])]


def _tokens(make: _Tables) -> list[Element]:
    by = make.by_model
    totals = make(tokens, "totals", by)
    tables = [totals, make(tokens, "offset"), make(tokens, "max_tokens", by), make(tokens, "parameters")]
    if not totals.used:
        return [*tables]
    shapes = [make(tokens, "input_cdf", by), make(tokens, "output_cdf", by)]
    shapes += [make(tokens, "joint"), make(tokens, "output_share")]
    if by:
        shapes.append(totals)
    return [*_figures(*shapes), *tables]


def _arrivals(make: _Tables, duration_s: float) -> list[Element]:
    by = make.by_model
    rates = make(arrivals, "rates")
    if not rates.used:
        return [rates.account]
    peaks, errors = make(arrivals, "peaks", by), make(arrivals, "errors")
    shapes = [make(arrivals, name) for name in ("over_time", "gap_cdf", "burstiness", "in_flight")]
    tables = [rates, make(arrivals, "gaps"), peaks, make(arrivals, "idle"), make(arrivals, "busiest")]
    if by:
        shapes += [make(arrivals, "over_time", by), peaks]
        tables.append(make(arrivals, "busiest", by, top=1))
    remarks = []
    if errors["failed"].sum():
        shapes.append(errors)
    else:
        remarks.append(f"Error rate: {'no selected request failed.' if errors.used else errors.note}")
    if duration_s >= 86400:
        shapes.append(make(arrivals, "heatmap"))
    else:
        remarks.append("Requests by hour and weekday: the trace is shorter than a day.")
    return [*_figures(*shapes), *remarks, *tables]
