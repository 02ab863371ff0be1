"""report.html: one run on one self-contained page, whose size does not grow with the run."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
from matplotlib.axes import Axes
from msgspec.structs import asdict

from analysis.pages.page import Cards, Element, Figure, Section, Titled, write_page
from analysis.plots.style import fix_margins, mark_synthetic
from replay.report import plots
from replay.report.plots import OK, collect
from replay.report.terminal import (
    detail_lines,
    error_note,
    error_table,
    replica_table,
    timing_table,
    turn_table,
    worker_table,
)
from replay.report.verdict import counts_agree, differs, verdict_lines
from replay.results.errors import TIMES, errors_of, paired
from replay.results.groups import session_times
from replay.results.notes import is_late
from replay.store.folder import REPORT, REQUESTS, SIMULATED, Run, as_text, load, scan, settings_of, summary_of
from replay.store.summary import Summary, caveats
from traceio.common.words import capital, duration

_EXAMPLES = 10
_NEAR = 0.1
_CLOCKS = "Each clock is held against that of the run's own process. Offset and drift are corrected for."
_COUNTS = {
    "input": ("reported_input", "sent_input", "real_input"),
    "output": ("reported_output", "requested_output", "real_output"),
}


def write_report(run: Run) -> Path:
    summary, rows, beside = summary_of(run), scan(run), run.path / SIMULATED
    given = [(name, as_text(value)) for name, value in settings_of(run).items() if value not in (None, [])]
    settings = pl.DataFrame(given, ["name", "value"], orient="row")
    warnings: list[Element] = ["Before you use these figures:", summary.notes] if summary.notes else []
    parts: dict[str, Iterable[Element]] = {
        "Summary": [
            Cards(dict(verdict_lines(summary))),
            [f"{label}: {text}." for label, text in detail_lines(summary)],
            *warnings,
        ],
        "Simulated against real": against(paired(run, load(beside))) if summary.profile_errors else [],
        "Latency": _latency(summary, rows),
        "Load" if summary.simulated else "Load and lag": _load(summary, rows),
        "Prefix cache": _cache(summary, rows),
        "Replicas": _replicas(summary),
        "Sessions": _sessions(summary, rows),
        "Workers": [Titled(worker_table(summary), "", _CLOCKS)] if summary.workers else [],
        "Token counts": [] if summary.simulated or counts_agree(summary) else _counts(summary, rows),
        "Failed and skipped": _failures(summary, rows),
        "Settings": [Titled(settings, "", "summary.json has them all.")],
    }
    sections = [Section(title, blocks) for title, part in parts.items() if (blocks := list(part))]
    marks = {
        "simulated": summary.simulated,
        "synthetic data": summary.trace.synthetic,
        "derived trace": bool(summary.trace.derived),
    }
    finish_figures(sections, ", ".join(filter(marks.get, marks)))
    server = summary.server
    version = f"server version {server.version}" if server.version else None
    facts = (server.model, server.hardware, version, f"started {summary.started_at}")
    kind = "Simulation" if summary.simulated else "Replay"
    title = f"{kind} of {Path(summary.trace.name).name}{caveats(summary)}"
    return write_page(run.path / REPORT, title, sections, subtitle=" · ".join(filter(None, facts)))


def finish_figures(sections: Iterable[Section], mark: str) -> None:
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Figure):
            fix_margins(block.axes)
            if mark:
                mark_synthetic(block.axes, mark)


def against(pairs: pl.DataFrame) -> Iterator[Element]:
    """A simulated run against a real one, from `errors.paired`."""
    errors = errors_of(pairs)
    yield Titled(error_table(errors), "Errors of the simulation", error_note(errors))
    for column, name in TIMES.items():
        x, y = f"Real {name}, ms", f"Simulated {name}, ms"
        rows = pairs.lazy().rename({f"real_{column}": x, f"simulated_{column}": y})
        ax = plots.parity(
            rows.with_columns(status=pl.lit("ok")), x, y, f"{capital(name)} of each request", _NEAR
        )
        yield from _figure(ax, f"simulated-{column}")


def _figure(ax: Axes | None, name: str, caption: str = "") -> list[Figure]:
    return [] if ax is None else [Figure(ax, name, caption)]


def _counts(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    totals, causes = [], []
    for side, ours, theirs, found in summary.counts.each():
        key = {"tokens": side, "comparison": f"{ours} - {theirs}"}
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
        if not differs(getattr(summary.counts, name)):
            continue
        other = reported if getattr(summary.counts, name).sent_vs_reported.compared else sent
        title = f"{name.capitalize()}: real against {other.removesuffix('_' + name)}"
        yield from _figure(plots.parity(rows, other, real, title), name)
    differences = [(pl.col(real) - pl.col(sent)).abs() for _, sent, real in _COUNTS.values()]
    columns = [name for names in _COUNTS.values() for name in names]
    yield from _largest(rows, pl.max_horizontal(differences), [*columns, "cause"], "real from sent")


def _largest(rows: pl.LazyFrame, size: pl.Expr, columns: list[str], what: str) -> Iterator[Element]:
    differing = rows.filter(OK, size > 0).select("source_row", *columns, size=size)
    worst = collect(differing.top_k(_EXAMPLES, by="size")).sort(-pl.col("size"), "source_row")
    if len(worst):
        yield Titled(worst.drop("size"), f"Largest differences of {what}", f"{REQUESTS} has every request.")


def _cache(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    cache = summary.cache
    totals = [
        ("predicted", cache.predicted_tokens, cache.prompt_tokens, cache.predicted_hit_rate),
        ("real", cache.real_tokens, cache.prompt_tokens, cache.real_hit_rate),
    ]
    schema = {"": str, "cached tokens": int, "prompt tokens": int, "hit rate, %": float}
    table = pl.DataFrame(totals, schema, orient="row").drop_nulls("cached tokens")
    if not (known := table[""].to_list()):
        return
    note = "" if len(known) == 2 else f"Only the {known[0]} total is known; the summary says why. "
    note = "Simulated." if summary.simulated else note
    if cache.compared:
        note += f"Requests with both counts: {cache.compared:,}. Exact: {cache.matched:,}."
    yield Titled(table.with_columns(pl.col("hit rate, %") * 100), "Cached tokens", note.strip())
    if not table["cached tokens"].sum():
        return
    if cache.matched < cache.compared:
        title = "Cached tokens: real against predicted"
        yield from _figure(plots.parity(rows, "predicted_cached", "real_cached", title), "cached")
    yield Figure(plots.hit_rate(rows, summary.requests.selected, [f"{n}_cached" for n in known]), "hit-rate")
    gap = (pl.col("real_cached") - pl.col("predicted_cached")).abs()
    columns = ["sent_s", "real_input", "predicted_cached", "real_cached"]
    yield from _largest(rows, gap, columns, "real from predicted")


def _latency(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not summary.latency_ms.count:
        return
    first = (
        "Lag is send time minus planned time, over all requests sent; the rest is over the successful ones."
    )
    yield Titled(
        timing_table(summary, ""),
        "Simulated milliseconds" if summary.simulated else "Milliseconds",
        f"{'The queue is the wait for admission, and part of TTFT.' if summary.simulated else first} "
        "TTFT runs from sending to the first token, and TPOT is the mean time of each token after it.",
    )
    series, caption = {"simulated" if summary.simulated else "this replay": (rows, "latency_ms")}, ""
    if summary.traced_latency_ms.count:
        series["the trace"] = (rows, "traced_latency_ms")
        caption = "The same requests. The trace's latencies come from its own models, hardware and load."
        output = summary.counts.output.sent_vs_reported
        if output.matched < output.compared:
            caption += " Output lengths differ from the trace's too."
    yield from _figure(plots.cdfs(series, "Latency", "Milliseconds"), "latency", caption)
    series = {"TTFT": (rows, "ttft_ms"), "TPOT": (rows, "tpot_ms")}
    yield from _figure(plots.cdfs(series, "TTFT and TPOT", "Milliseconds"), "token-times")


def _replicas(summary: Summary) -> Iterator[Element]:
    if not summary.replicas:
        return
    table = replica_table(summary)
    yield Titled(table, "By replica", "Tokens, hits and times are of the successful requests.")
    shown = {
        "Balance": ("Requests", ["requests", "failed"][: 1 + bool(summary.requests.failed)]),
        "Hit rate by replica": ("Prompt tokens cached, %", ["predicted hits, %", "real hits, %"]),
        "TTFT by replica": ("Milliseconds", ["TTFT p50, ms", "TTFT p99, ms"]),
        "Latency by replica": ("Milliseconds", ["latency p50, ms", "latency p99, ms"]),
    }
    for title, (unit, columns) in shown.items():
        yield from _figure(plots.by_group(table, columns, title, unit), title.lower().replace(" ", "-"))


def _sessions(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not (summary.sessions and summary.sessions.turns):
        return
    table = turn_table(summary.sessions, summary)
    yield Titled(
        table, "By turn", "A request's turn is its place in its session. Of the successful requests."
    )
    ttft = plots.by_group(table, ["TTFT p50, ms", "TTFT p99, ms"], "TTFT by turn", "Milliseconds")
    yield from _figure(ttft, "ttft-by-turn")
    whole = {"sessions": (session_times(rows).with_columns(status=pl.lit("ok")), "time_s")}
    yield from _figure(
        plots.cdfs(whole, "Time for a whole session", "Seconds", "sessions"),
        "session-time",
        "From its first sending to its last end, with think times. Of those with no failure or break.",
    )


def _load(summary: Summary, rows: pl.LazyFrame) -> Iterator[Element]:
    if not (summary.latency_ms.count or summary.lag_ms.count):
        return
    requests = summary.requests
    periods = plots.Periods.of(summary.duration_s, requests.ok + requests.failed)
    yield from _figure(plots.load(rows, periods), "load", f"In periods of {duration(periods.seconds)}.")
    ttft = plots.over_time(rows, periods, "ttft_ms", "TTFT")
    yield from _figure(ttft, "ttft", "A TTFT that keeps rising is a queue in the server.")
    if is_late(summary.lag_ms):
        lag = plots.over_time(rows, periods, "lag_ms", "Lag")
        yield from _figure(lag, "lag", "How late the client sent. It is not part of TTFT or latency.")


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
