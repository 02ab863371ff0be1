"""The report: every analysis of one trace on one page."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from analysis.cache.sizes import bytes_per_token
from analysis.core.rows import Groups, Rows, held, listed
from analysis.core.several import Traces, named
from analysis.core.table import Table
from analysis.pages import findings
from analysis.pages.comparison import comparison
from analysis.pages.page import Element, Figure, Section, write_page
from analysis.pages.reuse_section import Kv, reuse_section
from analysis.pages.tidying import figures_of, lacking, tidy
from analysis.plots import style
from analysis.tables.arrivals import arrivals
from analysis.tables.latency import latency
from analysis.tables.overview import overview, row_sentences, summary
from analysis.tables.sessions import sessions, with_turns
from analysis.tables.tokens import reuse_without_ids, tokens
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.common.words import distinct
from traceio.trace import Trace

_REASONING = {"reasoning": ["*thinking*", "*reason*", "*-r1", "*-r1-*", "*qwq*", "*gpt-oss*", "*magistral*"]}
_HOT_COLUMNS = ("arrival", "latency_s", "model", "ok", "input_tokens", "output_tokens")
_STEPS = 45


def report(
    trace: Traces,
    path: str | Path = "report.html",
    *,
    groups: Groups | None = None,
    figures: str | Path | None = None,
    figure_format: str = "pdf",
    against: Trace | Sequence[Trace] = (),
    kv_model: str | Path | int | None = None,
    kv_dtype: str | None = None,
) -> Path:
    """Write one self-contained HTML page, and with `figures` every figure as a file in that folder.

    `groups` names the sets of models to compare. By default, reasoning models are guessed from their names.
    A dict of named traces, or `against`, gives a page that puts them side by side.
    `kv_model` and `kv_dtype` give cache sizes in GiB, as in `Reuse`.
    """
    traces = _named(trace, listed(against))
    if figure_format not in style.FORMATS:
        raise TraceError(f"Cannot save figures as {figure_format!r}. Choose from {', '.join(style.FORMATS)}.")
    if groups and len(traces) > 1:
        raise TraceError("A page compares traces or groups of models, not both. Leave out --group.")
    if kv_model is not None:
        bytes_per_token(kv_model, kv_dtype)  # a typo shows before the work, not after it
    sources, kv = [file for one in traces.values() for file in one.files], (kv_model, kv_dtype)
    refuse_source(sources, path)
    if len(traces) > 1:
        title, subtitle = "Traces compared", f"{', '.join(traces)}."
        sections = comparison(traces, kv)
    else:
        ((name, one),) = traces.items()
        title, subtitle = f"Trace report: {name}", f"It has {one.describe_span()}."
        title += " (derived)" if one.derived else ""
        with progress("Analysing", _STEPS, "tables") as advance:
            sections = _sections(one, groups, kv, advance)
    if figures is not None:
        drawn = [block for section in sections for block in section.blocks if isinstance(block, Figure)]
        files = {Path(figures, f"{figure.name}.{figure_format}"): figure.axes for figure in drawn}
        refuse_source(sources, *files)
        for file, axes in files.items():
            style.save(axes, file)
    if made_up := [name for name, one in traces.items() if one.synthetic]:
        whose = "these figures" if len(made_up) == len(traces) else f"the figures of {', '.join(made_up)}"
        subtitle = f"Synthetic data: {whose} describe no real service. {subtitle}"
    return write_page(path, title, sections, subtitle=subtitle)


def _named(trace: Traces, against: list[Trace]) -> dict[str, Trace]:
    given = named(trace) if isinstance(trace, Mapping) else {}
    traces = [*(given.values() or [trace]), *against]
    for one in traces:
        Rows.of(one)  # refuses what is not a Trace
    names = [*given, *(one.name for one in traces[len(given) :])]
    return dict(zip(distinct(names), traces, strict=True))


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


def _sections(trace: Trace, groups: Groups | None, kv: Kv, advance: Callable[[float], None]) -> list[Section]:
    make = _Tables(trace, advance)
    statistics, step_s = summary(make.hot), findings.clock_step_s(make.hot)
    facts = overview(make.hot, statistics)
    what, accounting = row_sentences(trace, facts)
    body = [
        Section("Latency", _latency(make)),
        *_first_tokens(make),
        *_side_by_side(make, groups),
        Section("Tokens", _tokens(make)),
        Section("Arrivals", _arrivals(make, facts["duration_s"] or 0, step_s)),
        *_sessions(make),
        *_callers(trace),
    ]
    quality: list[Element] = [[accounting, *findings.quality(trace)], make(tokens, "unknown", "status")]
    headlines = [what, *findings.headlines(facts, make.made, step_s)]
    without_ids = _cached(make)
    del make  # its columns make room for the block ids
    if reuse := reuse_section(trace, kv):
        headlines.append(reuse.blocks[0][0])  # type: ignore[index,arg-type]
    body.append(reuse or Section("Reuse", [lacking("Reuse", "no block ids"), *without_ids]))
    return tidy([Section("Findings", [headlines, statistics]), *body, Section("Data quality", quality)])


def _latency(make: _Tables) -> list[Element]:
    by = make.by_model
    percentiles = make(latency, "percentiles", by)
    if not percentiles.used:
        return [percentiles]
    per_token = make(latency, "per_token", by)
    shapes = [make(latency, name) for name in ("cdf", "over_time", "by_input", "by_output")]
    shapes.append(make(latency, "concurrency", by))
    if by:
        shapes += [make(latency, "cdf", by), percentiles, per_token]
    return [*figures_of(*shapes), percentiles, make(latency, "within"), per_token, make(latency, "fit", by)]


def _first_tokens(make: _Tables) -> list[Section]:
    if "ttft_s" not in make.held:
        return []
    shapes = [
        make(latency, "ttft_cdf", make.by_model),
        make(latency, "ttft_over_time"),
        make(latency, "ttft_by_input"),
    ]
    tables = [make(latency, name, make.by_model) for name in ("ttft", "tpot")]
    return [Section("Time to first token", [*figures_of(*shapes), *tables])]


def _sessions(make: _Tables) -> list[Section]:
    if "session" not in make.held:
        return []
    shapes = [make(sessions, name) for name in ("turns_cdf", "think_cdf", "by_turn")]
    return [
        Section("Sessions", [*figures_of(*shapes), make(sessions, "percentiles"), make(sessions, "each")])
    ]


def _callers(trace: Trace) -> list[Section]:
    """A section for the user, and for each kept column."""
    sections = []
    for name in held(trace, "user", *trace.kept):
        totals = tokens(trace, [name], table="totals")
        tables = [totals, latency(trace, [name]), tokens(trace, [name], table="cached")]
        sections.append(Section(f"By {name}", [*figures_of(totals), *(t for t in tables if t.used)]))
    return sections


def _cached(make: _Tables) -> list[Element]:
    """All that a trace with no block ids says on reuse."""
    if make.whole.block_size or not held(make.whole, "cached_tokens", "body"):
        return []
    sentences: list[Element] = [*reuse_without_ids(make.whole)]
    if "cached_tokens" not in make.held:
        return sentences
    return [*sentences, *figures_of(make(tokens, "cached", "period")), make(tokens, "cached", make.by_model)]


def _side_by_side(make: _Tables, groups: Groups | None) -> list[Section]:
    chosen = groups or _REASONING
    lengths = make(tokens, "output_cdf", groups=chosen)
    if not groups and lengths["group"].n_unique() < 2:
        return []
    members = "; ".join(f"{name}: {m if isinstance(m, str) else ', '.join(m)}" for name, m in chosen.items())
    origin = "" if groups else " These patterns are a guess from the names; set your own with --group."
    blocks = figures_of(make(latency, "cdf", groups=chosen), lengths)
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
    return [*figures_of(*shapes), *tables]


def _arrivals(make: _Tables, duration_s: float, step_s: float) -> list[Element]:
    by = make.by_model
    rates = make(arrivals, "rates")
    if not rates.used:
        return [rates]
    peaks, errors = make(arrivals, "peaks", by), make(arrivals, "errors")
    shapes = [make(arrivals, name) for name in ("over_time", "gap_cdf", "burstiness", "in_flight")]
    tables = [rates, make(arrivals, "gaps"), peaks, make(arrivals, "idle"), make(arrivals, "busiest")]
    if by:
        shapes += [make(arrivals, "over_time", by), peaks]
        tables.append(make(arrivals, "busiest", by, top=1))
    remarks = [findings.clock_remark(step_s)] if step_s else []
    if errors["failed"].sum() or not errors.used:
        shapes.append(errors)
    else:
        remarks.append("No selected request failed.")
    if duration_s >= 86400:
        shapes.append(make(arrivals, "heatmap"))
    return [*remarks, *figures_of(*shapes), *tables]
