"""The page that puts several traces side by side: one aligned table, then shared figures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import polars as pl

from analysis.core.rows import held
from analysis.pages import findings
from analysis.pages.page import Figure, Section, Titled
from analysis.pages.reuse_section import Kv, study_of
from analysis.pages.tidying import figures_of, tidy
from analysis.plots import reuse_plots, style
from analysis.tables.arrivals import arrivals
from analysis.tables.latency import latency
from analysis.tables.overview import overview, row_sentences, summary
from analysis.tables.sessions import sessions
from analysis.tables.tokens import tokens
from traceio.common.words import derivation, duration, number, percent
from traceio.trace import Trace

if TYPE_CHECKING:
    from analysis.cache.study import Reuse

Measure = tuple[str, float | None, Callable[[Any], str]]  # its name, its value, and how to show that

_MEASURES = {
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
    "latency_s": "Latency (s)",
    "ttft_s": "TTFT (s)",
}
_FIGURES: dict[str, list[tuple[Any, str]]] = {
    "Tokens": [(tokens, "input_cdf"), (tokens, "output_cdf")],
    "Latency": [(latency, "cdf"), (latency, "ttft_cdf")],
    "Arrivals": [(arrivals, "over_time"), (arrivals, "burstiness")],
    "Sessions": [(sessions, "turns_cdf"), (sessions, "think_cdf")],
}


def comparison(traces: Mapping[str, Trace], kv: Kv) -> list[Section]:
    studies = {name: study for name, trace in traces.items() if (study := study_of(trace, kv))}
    measures, about = {}, []
    for name, trace in traces.items():
        facts = overview(trace, summary(trace))
        measures[name] = [*_traffic(trace, facts), *_reuse(studies.get(name))]
        remarks = [*row_sentences(trace, facts), *trace.quality.notes]
        if step_s := findings.clock_step_s(trace):
            remarks.append(findings.clock_remark(step_s))
        if name in studies:
            remarks += [studies[name]._demand.counting_note, studies[name]._demand.sizing_note]
        about.append(" ".join(filter(None, [f"{name}:" * (name != trace.name), *remarks])))
    note = f"A change is from {next(iter(traces))}. Lengths and times are of successful requests."
    caveats = [
        f"{name}: {text}"
        for name, trace in traces.items()
        for text in (
            derivation(trace.derived),
            name in studies and studies[name]._demand.coverage_note,
            trace.selection and f"Selected by {', '.join(trace.selection)}.",
        )
        if text
    ]
    sections = [Section("Side by side", [Titled(_aligned(measures), "", note, folded=False), *caveats])]
    for title, figures in _FIGURES.items():
        if title != "Sessions" or any(held(trace, "session") for trace in traces.values()):
            sections.append(Section(title, figures_of(*(make(traces, table=name) for make, name in figures))))
    if studies:
        sections.append(
            Section("Reuse", [_reuse_figure({**traces, **studies}, name) for name in ("curve", "ttl")])
        )
    return tidy([*sections, Section("The traces", [about])])


def _traffic(trace: Trace, facts: dict[str, Any]) -> Iterator[Measure]:
    rows, rates = facts["rows"], arrivals(trace).rows_by_key("per", named=True, unique=True)
    yield "Requests", rows["selected"], number
    yield "Duration", facts["duration_s"], duration
    yield "Requests a second", rates.get("second", {}).get("mean_requests"), number
    yield "Tokens a second", rates.get("second", {}).get("mean_tokens"), number
    yield "Requests in the peak minute", rates.get("minute", {}).get("peak_requests"), number
    known = trace.records_failures and rows["selected"]
    yield "Failed", rows["failed"] / rows["selected"] if known else None, percent
    for measure, name in _MEASURES.items():
        for key, word in (("p50", "median"), ("mean", "mean"), ("p99", "p99")):
            yield f"{name}, {word}", facts.get(measure, {}).get(key), number
    turns = sessions(trace).row(0, named=True) if held(trace, "session") else {}
    yield "Sessions", turns.get("count"), number
    yield "Turns a session, median", turns.get("p50"), number
    yield (
        "Prompt tokens cached, as traced",
        next(iter(tokens(trace, table="cached")["traced_rate"]), None),
        percent,
    )


def _reuse(study: Reuse | None) -> Iterator[Measure]:
    needed = study.needed(0.9).row(0, named=True) if study else {}
    yield "Prompt tokens a cache can save", study.totals()["prefix_token_rate"][0] if study else None, percent
    yield "Cache for 90% of the hits (tokens)", needed.get("capacity_tokens"), number
    yield "Cache for 90% of the hits (GiB)", needed.get("capacity_gib"), number


def _aligned(measures: Mapping[str, list[Measure]]) -> pl.DataFrame:
    lines = []
    for row in zip(*measures.values(), strict=True):
        (name, first, show), values = row[0], [value for _, value, _ in row]
        if any(value is not None for value in values):
            shown = [None if value is None else show(value) for value in values]
            others = (
                (text, _change(first, value, show)) for text, value in zip(shown[1:], values[1:], strict=True)
            )
            lines.append([name, shown[0], *(cell for pair in others for cell in pair)])
    first_name, *names = measures
    # A frame's columns need names of their own, and the page shows no trailing space.
    heads = [
        " ",
        first_name,
        *(head for n, name in enumerate(names, 1) for head in (name, "change" + " " * n)),
    ]
    return pl.DataFrame(lines, schema=dict.fromkeys(heads, pl.String), orient="row")


def _change(first: float | None, value: float | None, show: Callable[[Any], str]) -> str | None:
    if first is None or value is None:
        return None
    if show is percent:
        return f"{100 * (value - first):+.1f} points"
    if not first:
        return None
    change = value / first - 1
    return f"{change:+.1%}" if abs(change) < 1 else f"{100 * change:+,.0f}%"


def _reuse_figure(traces: Mapping[str, Trace | Reuse], table: str) -> Figure:
    return Figure(reuse_plots.reuse(traces, table=table, ax=style.blank()), f"reuse-{table}")
