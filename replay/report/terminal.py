"""The plan and the results, as the command prints them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

import polars as pl

from replay.backends.target import Target
from replay.planning.choose import OVER_CONTEXT
from replay.planning.settings import Settings
from replay.results.measure import TIMINGS
from replay.store.folder import REPORT, Run
from traceio.common.display import print_table, printable
from traceio.common.words import duration, number, plural
from traceio.trace import Trace

_WIDTH = 110
TIMING_NAMES = ("lag", "TTFT", "TPOT", "gap between tokens", "latency", "latency in the trace")


def plan_text(trace: Trace, facts: dict[str, Any], settings: Settings, target: Target) -> str:
    timeout = f"{duration(settings.timeout)} a request (--timeout); no retries"
    lines = [
        ("Trace", f"{trace.name} ({trace.format}{', synthetic' if trace.synthetic else ''})"),
        _rows(facts),
        ("Requests", f"{facts['requests']:,} to send{_listed('; skipped: ', facts['skipped'])}"),
        ("Tokens", _tokens(facts, settings)),
        *_load(facts),
        *(("" if index else "Model", line) for index, line in enumerate(target.describe())),
        ("Timeout", "none in process" if target.in_process else timeout),
        *(("Note", text) for text in _plan_notes(facts, settings)),
    ]
    return "\n".join(["Plan", *(_labelled(label, text) for label, text in lines), ""])


def _rows(facts: dict[str, Any]) -> tuple[str, str]:
    return "Rows", f"{facts['rows']:,} chosen: {facts['rule']}"


def _labelled(label: str, text: str) -> str:
    indents: dict[str, Any] = {"initial_indent": f"  {label:<10}", "subsequent_indent": " " * 12}
    return textwrap.fill(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)


def _listed(lead: str, counts: dict[str, int]) -> str:
    return lead + ", ".join(f"{name} {count:,}" for name, count in counts.items()) if counts else ""


def _tokens(facts: dict[str, Any], settings: Settings) -> str:
    text = f"{facts['input_tokens']:,} in; "
    if facts["forced"] == facts["requests"]:
        text += f"{facts['output_tokens']:,} out, forced"
    else:
        text += f"{plural(facts['requests'] - facts['forced'], 'output')} not forced to a length"
        text += f", of at most {plural(settings.max_output, 'token')}" if settings.max_output else ""
    if facts["capped"]:
        text += f"; {plural(facts['capped'], 'output')} capped at {settings.max_output:,}"
    return text


def _load(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if facts["concurrency"]:
        yield "Load", f"{facts['concurrency']:,} at a time (--concurrency), with no clock"
        return
    seconds = facts["duration_s"]
    text = f"{duration(seconds)} on the trace's clock at speed {facts['speed']:g}"
    if facts["capped_gaps"]:
        text += f"; --max-gap shortens {plural(facts['capped_gaps'], 'idle gap')} "
        text += f"in a span of {duration(facts['traced_s'])}"
    yield "Duration", text
    if not seconds:
        yield "Load", "every request at once"
        return
    rates = {"requests": "requests", "input_tokens": "tokens in"}
    if facts["forced"] == facts["requests"]:
        rates["output_tokens"] = "tokens out"
    yield (
        "Load",
        "each second " + ", ".join(f"{number(facts[key] / seconds)} {unit}" for key, unit in rates.items()),
    )


def _plan_notes(facts: dict[str, Any], settings: Settings) -> Iterator[str]:
    if (bare := facts["without_block_ids"]) == facts["requests"]:
        yield "The trace has no block ids, so the prompts share nothing and the cache will see no hits."
    elif bare:
        yield f"Prompts with no block ids share nothing and will see no hits: {plural(bare, 'row')}."
    if facts["context"] is None:
        yield "The context length is unknown, so no row is checked against it; --max-model-len states it."
    if over := facts["skipped"].get(OVER_CONTEXT):
        yield (
            f"Skipped as past the context length: {plural(over, 'row')}."
            + (" --over-context clip shortens such rows." if settings.over_context == "skip" else "")
            + (" A row's own prompt is never cut." if facts["own_prompts"] else "")
        )
    if facts["clipped"]:
        yield (
            f"Clipped to the context length: {plural(facts['clipped'], 'row')}. The output is cut first, "
            "and the prompt's end where it leaves no room."
        )
    if facts["uncounted"]:
        yield f"We cannot count the prompt of {plural(facts['uncounted'], 'row')}; only the server does."
    if facts["dropped_parameters"]:
        yield _listed("Values that vLLM would refuse are dropped: ", facts["dropped_parameters"]) + "."
    if settings.shared_cache:
        yield "No cache salt is sent, so this run can meet the cache of earlier ones."


def print_run(run: Run) -> None:
    summary = run.summary
    lines = ["Results", *(_labelled(label, text) for label, text in result_lines(summary)), ""]
    print("\n".join(lines))
    timings = [
        {"ms": name, **summary[key]}
        for key, name in zip(TIMINGS, TIMING_NAMES, strict=True)
        if summary[key]["count"]
    ]
    if timings:
        print_table(pl.DataFrame(timings))
    if summary["requests"]["ok"]:
        print("\n".join(["Token counts", *(_labelled(label, text) for label, text in _counts(summary)), ""]))
    for text in summary["notes"]:
        print(
            textwrap.fill(
                f"Note: {printable(text)}", _WIDTH, subsequent_indent=" " * 6, break_on_hyphens=False
            )
        )
    print(f"The run is in {printable(str(run.path))}; open its {REPORT}.")


def result_lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    requests, rates = summary["requests"], summary["throughput"]
    yield _rows(summary["plan"])
    text = f"{requests['ok']:,} ok, {requests['failed']:,} failed"
    text += f" ({_listed('', summary['failures'])})" if summary["failures"] else ""
    text += "".join(f", {requests[name]:,} {name}" for name in ("skipped", "pending") if requests[name])
    yield "Requests", f"{text} in {duration(summary['duration_s'])}"
    units = ("requests", "tokens in", "tokens out")
    if known := [f"{number(rate)} {unit}" for rate, unit in zip(rates.values(), units, strict=True) if rate]:
        yield "Served", "each second " + ", ".join(known)
    if (goodput := summary["goodput"]) and goodput["requests_per_s"] is not None:
        limits = " and ".join(f"{name} <= {limit:g}" for name, limit in goodput["limits"].items())
        yield (
            "Goodput",
            f"{number(goodput['requests_per_s'])} requests a second ({goodput['share']:.1%}) met {limits}",
        )
    yield from _cache(summary["cache"])
    if (metrics := summary["metrics"]) and metrics["agrees"] is not None:
        pairs = {side: metrics[f"{side}_tokens"] for side in ("input", "output", "cached")}
        differing = [
            f"{side} {pair['server']:,} against {pair['responses']:,}"
            for side, pair in pairs.items()
            if None not in pair.values() and pair["server"] != pair["responses"]
        ]
        verdict = (
            f"differ from the responses': {', '.join(differing)}" if differing else "agree with the responses"
        )
        yield "/metrics", f"the server's token totals {verdict}"
    if held := summary["constraints"]:
        text = f"{held['requests']:,} constrained: {held['complete']:,} complete, {held['valid']:,} valid"
        yield "Outputs", text + (f", {held['unchecked']:,} that we cannot check" if held["unchecked"] else "")


def _cache(cache: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rates = {"predicted": cache["predicted_hit_rate"], "real": cache["real_hit_rate"]}
    if cache["compared"] and rates["predicted"] is None:
        predicted = f"{plural(cache['compared'], 'request')} predicted"
        gap = f"{cache['matched']:,} exact ({cache['gap_points']:+.2f} points)"
        yield "Cache", f"hit rate real {rates['real']:.2%}; only {predicted}, {gap}"
        return
    if all(rate is None for rate in rates.values()):
        return
    text = ", ".join(f"{name} {'unknown' if rate is None else f'{rate:.2%}'}" for name, rate in rates.items())
    if cache["compared"]:
        text += f" ({cache['gap_points']:+.2f} points); "
        text += f"{cache['matched']:,} of {plural(cache['compared'], 'request')} exact"
    yield "Cache", f"hit rate {text}"


def _counts(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for side, comparisons in summary["counts"].items():
        label = side.capitalize()
        for name, totals in comparisons.items():
            ours, theirs = name.split("_vs_")
            text = f"{ours} = {theirs} in {totals['matched']:,} of {totals['compared'] + totals['unknown']:,}"
            if not totals["compared"]:
                text = f"{ours} against {theirs}: unknown"
            elif totals["unknown"]:
                text += f", unknown in {totals['unknown']:,}"
            if totals["matched"] < totals["compared"]:
                text += f"; {ours} - {theirs} = {totals['difference']:+,} tokens"
            yield label, text
            label = ""
            for cause in totals["causes"]:
                yield (
                    "",
                    f"  {cause['cause']}: {plural(cause['requests'], 'request')}{_range(cause)}",
                )


def _range(cause: dict[str, Any]) -> str:
    least, most = cause["min"], cause["max"]
    if least is None:
        return ""
    each = " each" if cause["requests"] > 1 else ""
    return f", {least:+,}{each}" if least == most else f", {least:+,} to {most:+,}{each}"
