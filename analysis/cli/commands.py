"""`python -m analysis`. Each command imports what it needs only when it runs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import analysis
from analysis.cli import terminal
from analysis.cli.reuse_command import reuse_command
from analysis.cli.terminal import by_option, group_option, json_option, only_for, out_option
from traceio.cli.commandline import print_json, trace_options
from traceio.common.display import note, printable
from traceio.common.durations import DURATION, DURATIONS
from traceio.common.overwrite import refuse_source

if TYPE_CHECKING:
    from traceio.trace import Trace

# The first is the default. A test holds these lists to the analyses, which are too slow to import here.
TABLE_NAMES = {
    "latency": "percentiles cdf over_time by_input by_output per_token fit concurrency within "
    "ttft ttft_cdf ttft_over_time ttft_by_input tpot",
    "tokens": "percentiles input_cdf output_cdf joint totals output_share offset max_tokens "
    "unknown parameters cached",
    "arrivals": "rates over_time gaps gap_cdf burstiness peaks published_peaks heatmap "
    "in_flight errors idle busiest",
    "sessions": "percentiles each turns_cdf think_cdf by_turn",
}


@click.group(commands=[reuse_command])
def main() -> None:
    """Analyse an LLM serving trace."""


def _table_command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    tables = TABLE_NAMES[name].split()

    def decorate(callback: Callable[..., Any]) -> click.Command:
        for option in (
            trace_options,
            json_option,
            out_option(help="Save the table (.csv, .parquet) or its figure (.png, .svg, .pdf). Repeatable."),
            group_option,
            by_option,
            click.option("--table", type=click.Choice(tables), help=f"Which table (default {tables[0]})."),
        ):
            callback = option(callback)
        return main.command(name)(callback)

    return decorate


@main.command("summary")
@by_option
@group_option
@json_option
@trace_options
def summary_command(trace: Trace, by: str | None, groups: dict[str, list[str]], as_json: bool) -> None:
    """Rows, duration, and the percentiles of latency and tokens."""
    from analysis.tables.overview import overview, row_sentences, summary

    table = summary(trace)
    facts = overview(trace, table)
    if by or groups:
        table = summary(trace, by, groups=groups)
        facts["groups"] = table.to_json()["data"]
    if as_json:
        return print_json(facts)
    print("\n".join(map(printable, row_sentences(trace, facts))), end="\n\n")
    terminal.show_table(table)


@_table_command("latency")
@click.option("--within", "within_s", type=DURATIONS, help="Limits, such as 500ms,10s,1m.")
def latency_command(table: str | None, **options: Any) -> None:
    """Latency and the traced TTFT: their distributions, and what they depend on."""
    if options["within_s"]:
        table = only_for("--within", table, "within")
    _run("latency", table=table, **options)


@_table_command("tokens")
def tokens_command(**options: Any) -> None:
    """Input and output lengths, and the request parameters."""
    _run("tokens", **options)


@_table_command("arrivals")
@click.option("--window", "window_s", type=DURATION, help="Of the busiest windows (default 5m).")
@click.option("--top", type=int, help="How many busiest or idle stretches (default 5).")
def arrivals_command(table: str | None, **options: Any) -> None:
    """Rates, burstiness, load, and the busiest windows."""
    if options["window_s"] is not None:
        table = only_for("--window", table, "busiest")
    if options["top"] is not None:
        table = only_for("--top", table, "busiest", "idle")
    _run("arrivals", table=table, **options)


@_table_command("sessions")
def sessions_command(**options: Any) -> None:
    """Turns, think time and context growth."""
    _run("sessions", **options)


@main.command("report")
@out_option(("html", "htm"), multiple=False, default="report.html", help="The page (default report.html).")
@click.option("--figures", type=click.Path(file_okay=False), help="Also save every figure in this folder.")
@click.option(
    "--figure-format", type=click.Choice(terminal.FIGURE_FORMATS), default="pdf", help="Default pdf."
)
@click.option("--against", multiple=True, metavar="TRACE", help="Compare with this trace, whole. Repeatable.")
@terminal.kv_options
@group_option
@trace_options
def report_command(trace: Trace, out: Path, against: tuple[str, ...], **options: Any) -> None:
    """Write one self-contained HTML page with every analysis, or one that compares traces."""
    from traceio.reading import read

    note(f"Wrote {analysis.report(trace, out, against=[*map(read, against)], **options)}")


def _run(
    name: str, trace: Trace, by: str | None, out: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    refuse_source(trace.files, *out)
    given = {key: value for key, value in options.items() if value is not None}
    table = getattr(analysis, name)(trace, by, **given)
    terminal.save_table(table, out)
    if (as_json or not out) and (name == "arrivals" or (as_json and name == "sessions")):
        terminal.limit_printing(table)
    if as_json:
        print_json({**table.to_json(), "synthetic": trace.synthetic, "derived": trace.derived})
    elif not out:
        terminal.show_table(table)
        if "table" not in given:
            note(f"More with --table: {', '.join(TABLE_NAMES[name].split()[1:])}.")
