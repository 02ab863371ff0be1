"""The plan and the results, as the command prints them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict, astuple

from replay.planning.choose import OVER_CONTEXT
from replay.planning.settings import Settings
from replay.planning.turns import session_notes
from replay.report.verdict import counts_agree, passed, verdict_lines
from replay.results.errors import TIMES
from replay.store.folder import REPORT, Run, summary_of
from replay.store.summary import Errors, PlanFacts, SessionPlan, Sessions, Summary, WorkerFacts
from replay.wire.published import Feature
from traceio.common.display import print_table, printable
from traceio.common.words import duration, number, plural
from traceio.trace import Trace

_LISTED_REPLICAS = 16

wrapped = partial(textwrap.fill, width=110, break_on_hyphens=False)


def plan_text(
    trace: Trace,
    facts: PlanFacts,
    settings: Settings,
    model: list[str],
    in_process: bool | None,
    key: str | None = None,
) -> str:
    """`in_process` is None where nothing is sent."""
    timeout = f"{duration(settings.timeout)} a request (--timeout); no retries"
    lines = [
        ("Trace", f"{trace.name} ({trace.format}{', synthetic' if trace.synthetic else ''})"),
        *([("Derived", "; ".join(trace.derived))] if trace.derived else []),
        ("Rows", f"{facts.rows:,} chosen: {facts.rule}"),
        ("Requests", f"{facts.requests:,} to send{_listed('; skipped: ', facts.skipped)}"),
        ("Tokens", _tokens(facts, settings)),
        *_load(facts),
        *(("" if index else "Model", line) for index, line in enumerate(model)),
        *([("Key", key)] if key else []),
        *([] if in_process is None else [("Timeout", "none in process" if in_process else timeout)]),
        *(("Note", text) for text in _plan_notes(facts, settings)),
    ]
    return _block("Plan", lines)


def _block(title: str, lines: Iterable[tuple[str, str]]) -> str:
    fill = partial(wrapped, subsequent_indent=" " * 12, break_long_words=False)
    filled = (fill(printable(text), initial_indent=f"  {label:<10}") for label, text in lines)
    return "\n".join([title, *filled, ""])


def _listed(lead: str, counts: dict[str, int]) -> str:
    return lead + ", ".join(f"{name} {count:,}" for name, count in counts.items()) if counts else ""


def _tokens(facts: PlanFacts, settings: Settings) -> str:
    text = f"{facts.input_tokens:,} in; "
    if facts.forced == facts.requests:
        text += f"{facts.output_tokens:,} out, forced"
    else:
        text += f"{plural(facts.requests - facts.forced, 'output')} not forced to a length"
        text += f", of at most {plural(settings.max_output, 'token')}" if settings.max_output else ""
    if facts.capped:
        text += f"; {plural(facts.capped, 'output')} capped at {settings.max_output:,}"
    return text


def _load(facts: PlanFacts) -> Iterator[tuple[str, str]]:
    if facts.sessions and facts.sessions.wait:
        yield from _turns(facts, facts.sessions)
        return
    if facts.concurrency:
        yield "Load", f"{facts.concurrency:,} at a time (--concurrency), with no clock"
        return
    seconds = facts.duration_s or 0
    text = f"{duration(seconds)} on the trace's clock at speed {facts.speed:g}"
    if facts.capped_gaps:
        text += f"; --max-gap shortens {plural(facts.capped_gaps, 'idle gap')} "
        text += f"in a span of {duration(facts.traced_s)}"
    yield "Duration", text
    if seconds:
        forced = facts.output_tokens / seconds if facts.forced == facts.requests else None
        yield "Load", _each_second(facts.requests / seconds, facts.input_tokens / seconds, forced)
    else:
        yield "Load", "every request at once"


def _turns(facts: PlanFacts, turns: SessionPlan) -> Iterator[tuple[str, str]]:
    text = (
        f"{facts.requests - turns.linked:,} wait for nothing and {turns.linked:,} for replies (--turns wait)"
    )
    if turns.no_think_time:
        text += f"; with no think time, {turns.no_think_time:,} also wait for their traced time"
    yield "Turns", text
    if facts.concurrency:
        start = f"{facts.concurrency:,} at a time (--concurrency)"
    elif turns.rate:
        start = f"{turns.rate:g} starting each second, at random (--session-rate)"
    else:
        start = "starting on the trace's clock"
    yield "Load", f"{plural(turns.sessions, 'session')}, {start}; times within them at speed {turns.speed:g}"
    if facts.duration_s:
        yield "Duration", f"{duration(facts.duration_s)} by the traced times; the replies decide the real one"


def _each_second(requests: float | None, tokens_in: float | None, tokens_out: float | None) -> str:
    rates = {"requests": requests, "tokens in": tokens_in, "tokens out": tokens_out}
    known = (f"{number(rate)} {unit}" for unit, rate in rates.items() if rate is not None)
    return f"each second {', '.join(known)}"


def _plan_notes(facts: PlanFacts, settings: Settings) -> Iterator[str]:
    if (bare := facts.without_block_ids) == facts.requests:
        yield "The trace has no block ids, so the prompts share nothing and the cache will see no hits."
    elif bare:
        yield f"Prompts with no block ids share nothing and will see no hits: {plural(bare, 'row')}."
    if facts.context is None:
        yield "The context length is unknown, so no row is checked against it; --max-model-len states it."
    if over := facts.skipped.get(OVER_CONTEXT):
        yield (
            f"Skipped as past the context length: {plural(over, 'row')}."
            + (" --over-context clip shortens such rows." if settings.over_context == "skip" else "")
            + (" A row's own prompt is never cut." if facts.own_prompts else "")
        )
    if facts.clipped:
        yield (
            f"Clipped to the context length: {plural(facts.clipped, 'row')}. The output is cut first, "
            "and the prompt's end where it leaves no room."
        )
    yield from session_notes(facts)
    if facts.uncounted:
        yield f"We cannot count the prompt of {plural(facts.uncounted, 'row')}; only the server does."
    if facts.dropped_parameters:
        yield _listed("Values that vLLM would refuse are dropped: ", facts.dropped_parameters) + "."
    if settings.shared_cache:
        yield "No cache salt is sent, so this run can meet the cache of earlier ones."


def print_run(run: Run) -> None:
    summary = summary_of(run)
    print(_block("Simulated results" if summary.simulated else "Results", result_lines(summary)))
    if len(timings := timing_table(summary, "simulated ms" if summary.simulated else "ms")):
        print_table(timings)
    if 0 < len(summary.replicas) <= _LISTED_REPLICAS:
        print_table(replica_table(summary), "By replica")
    if errors := summary.profile_errors:
        print_table(error_table(errors), "Simulated against real")
        print(wrapped(error_note(errors)), end="\n\n")
    if not (summary.simulated or counts_agree(summary)):
        print(_block("Token counts", _counts(summary)))
    for text in summary.notes:
        print(wrapped(f"Note: {printable(text)}", subsequent_indent=" " * 6))
    print(f"The run is in {printable(str(run.path))}; open its {REPORT}.")


def timing_table(summary: Summary, heading: str) -> pl.DataFrame:
    spreads = {
        "lag": summary.lag_ms,
        "queue": summary.queue_ms,
        "TTFT": summary.ttft_ms,
        "TPOT": summary.tpot_ms,
        "gap between tokens": summary.gap_ms,
        "latency": summary.latency_ms,
        "latency in the trace": summary.traced_latency_ms,
    }
    return pl.DataFrame(
        [{heading: name, **asdict(one)} for name, one in spreads.items() if one and one.count]
    )


def replica_table(summary: Summary) -> pl.DataFrame:
    return _totals(summary.replicas, summary).drop("url", "num blocks", "gone", strict=False)


def turn_table(sessions: Sessions, summary: Summary) -> pl.DataFrame:
    names = [f"{one.first}" if one.first == one.last else f"{one.first}-{one.last}" for one in sessions.turns]
    return _totals(sessions.turns, summary).drop("first", "last").insert_column(0, pl.Series("turn", names))


def _totals(records: Sequence[Struct], summary: Summary) -> pl.DataFrame:
    """With headings for people, and without what no record knows."""
    table = pl.DataFrame(list(map(asdict, records)), infer_schema_length=None)
    table = table.select(column.name for column in table if column.count())
    table = table.with_columns((pl.col("^.*hit_rate$") * 100).round(1))
    table = table.drop(["failed"] if summary.simulated else [], strict=False)
    words = {"hit_rate": "hits, %", "_ms": ", ms", "ttft": "TTFT", "_tokens": "", "_": " "}
    return table.rename(lambda name: reduce(lambda text, pair: text.replace(*pair), words.items(), name))


def error_table(errors: Errors) -> pl.DataFrame:
    rows = [
        (name, one.real_mean, one.simulated_mean, *(round(100 * share, 1) for share in astuple(one)[3:]))
        for column, name in TIMES.items()
        if (one := getattr(errors, column))
    ]
    shares = (f"{name}, %" for name in ("mean off", "p99 off", "median request off", "p90 request off"))
    schema = {"": pl.String} | dict.fromkeys(["real mean, ms", "simulated mean, ms", *shares], pl.Float64)
    return pl.DataFrame(rows, pl.Schema(schema), orient="row")


def error_note(errors: Errors) -> str:
    text = f"Over the {plural(errors.requests, 'request')} that both runs completed."
    if errors.exact_cached_share is not None:
        text += f" The cached tokens are exact in {errors.exact_cached_share:.1%} of them."
    return text


def result_lines(summary: Summary) -> list[tuple[str, str]]:
    return [*verdict_lines(summary), *detail_lines(summary)]


def detail_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    requests, rates = summary.requests, summary.throughput
    if fleet := summary.simulation:
        router = f", {fleet.router}" if fleet.replicas > 1 else ""
        text = f"{plural(fleet.replicas, 'simulated replica')} of {fleet.profile}{router}"
        yield "Fleet", f"{text}; running steps {fleet.busy_share:.0%} of the time"
    yield "Rows", f"{summary.plan.rows:,} chosen: {summary.plan.rule}"
    text = f"{requests.ok:,} ok, {requests.failed:,} failed"
    text += f" ({_listed('', summary.failures)})" if summary.failures else ""
    text += f", {requests.skipped:,} skipped" if requests.skipped else ""
    text += f", {requests.pending:,} pending" if requests.pending else ""
    yield "Requests", f"{text} in {duration(summary.duration_s)}"
    if summary.replicas:
        yield "Balance", _balance(summary)
    if summary.workers:
        yield "Workers", _workers(summary.workers)
    if sessions := summary.sessions:
        text, whole = f"{sessions.count:,}", sessions.time_s
        if whole.p50 is not None and whole.p99 is not None:
            text += f"; the {whole.count:,} with no failure or break took {duration(whole.p50)} "
            text += f"at the median and {duration(whole.p99)} at p99"
        yield "Sessions", text
    if rates.requests_per_s:
        tokens = rates.input_tokens_per_s or None, rates.output_tokens_per_s or None  # 0 is not worth saying
        yield "Served", _each_second(rates.requests_per_s, *tokens)
    if steady := summary.steady:
        tokens = steady.input_tokens_per_s or None, steady.output_tokens_per_s or None
        span = f"{duration(steady.from_s)} to {duration(steady.to_s)}, without the ramp and the final drain"
        yield "Steady", f"{_each_second(steady.requests_per_s, *tokens)} ({span})"
    if (metrics := summary.metrics) and metrics.agrees is False:
        differing = ", ".join(
            f"{side} {one.server:,} against {one.responses:,}"
            for side in ("input", "output", "cached")
            if (one := getattr(metrics, f"{side}_tokens")).agrees is False
        )
        yield "/metrics", f"the server's token totals differ from the responses': {differing}"
    said = [Feature.REPLICAS] if summary.replicas else []
    if features := [one for one in summary.server.features if one not in said]:
        yield "Server", f"has {', '.join(features)}"
    if held := summary.constraints:
        text = f"{held.requests:,} constrained: {held.complete:,} complete, {held.valid:,} valid"
        yield "Outputs", text + (f", {held.unchecked:,} that we cannot check" if held.unchecked else "")
    if checks := passed(summary):
        yield "Passed", "; ".join(checks)


def worker_table(summary: Summary) -> pl.DataFrame:
    return _totals(summary.workers, summary)


def _workers(workers: Sequence[WorkerFacts]) -> str:
    counts = " and then ".join(map(str, Counter(one.part for one in workers).values()))
    offset, drift, uncertainty = (
        max(abs(getattr(one, f"clock_{name}_ms")) for one in workers)
        for name in ("offset", "drift", "uncertainty")
    )
    return (
        f"{counts} on {plural(len({one.host for one in workers}), 'machine')}; clock offsets of up to "
        f"{offset:,.3f} ms{f' and drift of up to {drift:,.3f} ms' if drift else ''} are corrected, "
        f"within {uncertainty:,.3f} ms"
    )


def _balance(summary: Summary) -> str:
    counts = [one.requests for one in summary.replicas]
    tokens = [one.input_tokens + one.output_tokens for one in summary.replicas]
    text = f"{len(counts):,} replicas took {min(counts):,} to {max(counts):,} requests each"
    if sum(tokens):
        text += f"; the busiest served {max(tokens) * len(tokens) / sum(tokens):.2f} times the mean of tokens"
    gone = ", ".join(str(one.replica) for one in summary.replicas if one.gone)
    return text + (f"; went away: replica {gone}" if gone else "")


def _counts(summary: Summary) -> Iterator[tuple[str, str]]:
    for side, ours, theirs, totals in summary.counts.each():
        text = f"{ours} = {theirs} in {totals.matched:,} of {totals.compared + totals.unknown:,}"
        if not totals.compared:
            text = f"{ours} against {theirs}: unknown"
        elif totals.unknown:
            text += f", unknown in {totals.unknown:,}"
        if totals.matched < totals.compared:
            text += f"; {ours} - {theirs} = {totals.difference:+,} tokens"
        yield side.capitalize() if ours == "real" else "", text
        for cause in totals.causes:
            text = f"  {cause.cause}: {plural(cause.requests, 'request')}"
            if cause.min is not None:
                text += f", {cause.min:+,}" + ("" if cause.min == cause.max else f" to {cause.max:+,}")
                text += " each" if cause.requests > 1 else ""
            yield "", text
