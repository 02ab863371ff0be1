"""report.html: one run on one self-contained page, whose size does not grow with the run."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import polars as pl
from matplotlib.axes import Axes
from msgspec.structs import asdict

from analysis.pages.page import Element, Figure, Section, Titled, write_page
from analysis.plots.style import mark_synthetic
from replay.report import plots
from replay.report.facts import as_text, caveats, settings_of
from replay.report.plots import OK, collect
from replay.report.terminal import comparisons, result_lines, timing_table
from replay.store.folder import REPORT, REQUESTS, Run, scan, summary_of
from replay.store.summary import Summary
from traceio.common.words import duration

_EXAMPLES = 10
_COUNTS = {
    "input": ("reported_input", "sent_input", "real_input"),
    "output": ("reported_output", "requested_output", "real_output"),
}


def write_report(run: Run) -> Path:
    summary, rows = summary_of(run), scan(run)
    parts = {
        "Summary": _overview(summary),
        "Token counts": _counts(summary, rows),
        "Prefix cache": _cache(summary, rows),
        "Latency": _latency(summary, rows),
        "Load and lag": _load(summary, rows),
        "Failed and skipped": _failures(summary, rows),
        "Settings": _settings(run),
    }
    sections = [Section(title, blocks) for title, part in parts.items() if (blocks := list(part))]
    server = summary.server
    version = f"server version {server.version}" if server.version else None
    facts = (server.model, version, f"started {summary.started_at}")
    title = f"Replay of {Path(summary.trace.name).name}{caveats(summary)}"
    return write_page(run.path / REPORT, title, sections, subtitle=" · ".join(filter(None, facts)))


def _figure(summary: Summary, ax: Axes | None, name: str, caption: str = "") -> Iterator[Element]:
    if ax is not None:
        if summary.trace.synthetic:
            mark_synthetic(ax)
        yield Figure(ax, name, caption)


def _overview(summary: Summary) -> Iterator[Element]:
    yield [f"{label}: {text}." for label, text in result_lines(summary)]
    if summary.notes:
        yield "Before you use these figures:"
        yield list(summary.notes)


def _counts(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not summary.requests.ok:
        return
    totals, causes = [], []
    sides = summary.counts.sides()
    for name, side in sides.items():
        for pair, found in comparisons(side).items():
            key = {"tokens": name, "comparison": " - ".join(pair)}
            totals.append(key | asdict(found))
            causes += [key | asdict(cause) for cause in found.causes]
    yield Titled(
        pl.DataFrame(totals, ["tokens", "comparison", "compared", "matched", "unknown", "difference"]),
        "Successful requests",
        "Reported is the trace's count, sent is what was built, and real is the server's usage. "
        "Real - sent tests the server and the replay; sent - reported tests the trace.",
    )
    if causes:
        yield Titled(pl.DataFrame(causes), "Causes", "Differences in tokens: in all, then for one request.")
    for name, (reported, sent, real) in _COUNTS.items():
        against = reported if sides[name].sent_vs_reported.compared else sent
        title = f"{name.capitalize()}: real against {against.removesuffix('_' + name)}"
        yield from _figure(summary, plots.parity(rows, against, real, title), name)
    differences = [(pl.col(real) - pl.col(sent)).abs() for _, sent, real in _COUNTS.values()]
    columns = [name for names in _COUNTS.values() for name in names]
    yield from _largest(rows, pl.max_horizontal(differences), [*columns, "cause"], "real from sent")


def _largest(rows: pl.LazyFrame, size: pl.Expr, columns: list[str], what: str) -> Iterator[Element]:
    differing = rows.filter(OK, size > 0).select("source_row", *columns, size=size)
    worst = collect(differing.top_k(_EXAMPLES, by="size")).sort(
        "size", "source_row", descending=[True, False]
    )
    if len(worst):
        yield Titled(worst.drop("size"), f"Largest differences of {what}", f"{REQUESTS} has every request.")


def _cache(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    cache = summary.cache
    tokens = {"predicted": cache.predicted_tokens, "real": cache.real_tokens}
    hit_rates = {"predicted": cache.predicted_hit_rate, "real": cache.real_hit_rate}
    known = [name for name, total in tokens.items() if total is not None]
    if not known:
        return
    totals = [{"": name, "cached tokens": tokens[name]} for name in known]
    table = pl.DataFrame(totals).with_columns(pl.lit(cache.prompt_tokens).alias("prompt tokens"))
    percent = [None if (rate := hit_rates[name]) is None else 100 * rate for name in known]
    note = "" if len(known) == 2 else f"Only the {known[0]} total is known; the summary says why. "
    if cache.compared:
        note += f"Requests with both counts: {cache.compared:,}. Exact: {cache.matched:,}."
    yield Titled(
        table.with_columns(pl.Series("hit rate, %", percent, pl.Float64)), "Cached tokens", note.strip()
    )
    if not any(tokens.values()):
        return
    parity = plots.parity(rows, "predicted_cached", "real_cached", "Cached tokens: real against predicted")
    yield from _figure(summary, parity, "cached")
    rates = plots.hit_rate(rows, summary.requests.selected, [f"{name}_cached" for name in known])
    yield from _figure(summary, rates, "hit-rate")
    gap = (pl.col("real_cached") - pl.col("predicted_cached")).abs()
    columns = ["sent_s", "real_input", "predicted_cached", "real_cached"]
    yield from _largest(rows, gap, columns, "real from predicted")


def _latency(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not summary.latency_ms.count:
        return
    yield Titled(
        timing_table(summary, ""),
        "Milliseconds",
        "Lag is send time minus planned time, over all requests sent; the rest is over the successful ones. "
        "TTFT runs from sending to the first token, and TPOT is (last - first token time) / (tokens - 1).",
    )
    series, caption = {"this replay": (rows, "latency_ms")}, ""
    if summary.traced_latency_ms.count:
        series["the trace"] = (rows, "traced_latency_ms")
        caption = "The same requests. The trace's latencies come from its own models, hardware and load."
        output = summary.counts.output.sent_vs_reported
        if output.matched < output.compared:
            caption += " Output lengths differ from the trace's too."
    yield from _figure(summary, plots.cdfs(series, "Latency", "Milliseconds"), "latency", caption)
    series = {"TTFT": (rows, "ttft_ms"), "TPOT": (rows, "tpot_ms")}
    yield from _figure(summary, plots.cdfs(series, "TTFT and TPOT", "Milliseconds"), "token-times")


def _load(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not (summary.latency_ms.count or summary.lag_ms.count):
        return
    requests = summary.requests
    periods = plots.Periods.of(summary.duration_s, requests.ok + requests.failed)
    caption = f"In periods of {duration(periods.seconds)}."
    yield from _figure(summary, plots.load(rows, periods), "load", caption)
    lag = plots.over_time(rows, periods, "lag_ms", "Lag")
    yield from _figure(summary, lag, "lag", "How late the client sent. It is not part of TTFT or latency.")
    ttft = plots.over_time(rows, periods, "ttft_ms", "TTFT")
    yield from _figure(summary, ttft, "ttft", "A TTFT that keeps rising is a queue in the server.")


def _failures(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    status, first = pl.col("status"), pl.col("source_row").first().alias("first source_row")
    if summary.requests.failed:
        # Messages that differ only in their numbers are one kind.
        kind = pl.col("error").str.replace_all(r"[0-9a-f]*[0-9][0-9a-f]*", "").str.head(80).alias("kind")
        kinds = rows.filter(status == "failed").group_by("fault", "http_status", kind)
        found = collect(kinds.agg(pl.len().alias("requests"), first, pl.col("error").first()))
        yield Titled(
            found.drop("kind").sort("requests", "error", descending=[True, False]),
            "Failed",
            "The first message of each kind. Failed requests are left out of the latencies and the counts.",
        )
    if summary.requests.skipped:
        causes = rows.filter(status == "skipped").group_by("cause").agg(pl.len().alias("requests"), first)
        yield Titled(collect(causes).sort("requests", "cause", descending=[True, False]), "Skipped")


def _settings(run: Run) -> Iterator[Element]:
    given = [(name, as_text(value)) for name, value in settings_of(run).items() if value not in (None, [])]
    yield Titled(pl.DataFrame(given, ["name", "value"], orient="row"), "", "summary.json has them all.")
