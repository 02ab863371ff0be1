"""`python -m analysis`. Each command imports what it needs only when it runs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import analysis
from analysis import words
from traceio.atomic import replacing
from traceio.commandline import print_json, trace_options
from traceio.display import note, print_table, printable

if TYPE_CHECKING:
    from analysis.table import Table
    from traceio.trace import Trace

_FIGURE_FORMATS = ("png", "svg", "pdf")
_OUTPUT_FORMATS = ("csv", "parquet", *_FIGURE_FORMATS)
# The first is the default. A test holds these lists to the analyses, which are too slow to import here.
TABLE_NAMES = {
    "latency": "percentiles cdf over_time by_input by_output per_token fit concurrency within",
    "tokens": "percentiles input_cdf output_cdf joint totals output_share offset max_tokens "
    "unknown parameters",
    "arrivals": "rates over_time gaps gap_cdf burstiness peaks published_peaks heatmap "
    "in_flight errors idle busiest",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["summary", "latency", "tokens", "arrivals", "reuse", "report"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "reuse":
            from analysis.reuse_command import reuse_command

            return reuse_command
        return super().get_command(ctx, cmd_name)


@click.group(cls=_Commands)
def main() -> None:
    """Analyse an LLM serving trace."""


def _groups(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for value in values:
        name, _, patterns = value.partition("=")
        if not name or not patterns:
            raise click.BadParameter(f"{value!r} is not NAME=MODELS, such as 'reasoning=*Thinking*,*-R1*'")
        groups.setdefault(name, []).extend(pattern.strip() for pattern in patterns.split(","))
    return groups


def _seconds(context: click.Context, parameter: click.Parameter, value: str | None) -> list[float] | None:
    try:
        return None if value is None else [float(part) for part in value.split(",")]
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of seconds, such as 1,10,60") from None


def _outputs(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    for path in paths:
        if path.suffix.lower()[1:] not in _OUTPUT_FORMATS:
            raise click.BadParameter(f"{str(path)!r} must end in .{', .'.join(_OUTPUT_FORMATS)}")
    return paths


def _page_path(context: click.Context, parameter: click.Parameter, path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{str(path)!r} must end in .html")
    return path


_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_by_option = click.option(
    "--by",
    multiple=True,
    metavar="KEY",
    help="Group by model, status, second, minute, hour, day, week, month, or period for one that suits. "
    "Combine as model,day.",
)
_group_option = click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="NAME=MODELS",
    callback=_groups,
    help="Compare a named set of models with the rest, such as 'reasoning=*Thinking*,*-R1*'. Repeatable.",
)


def _table_command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    tables = TABLE_NAMES[name].split()

    def decorate(callback: Callable[..., Any]) -> click.Command:
        for option in (
            trace_options,
            _json_option,
            click.option(
                "-o",
                "--out",
                multiple=True,
                type=click.Path(dir_okay=False, path_type=Path),
                callback=_outputs,
                help="Save the table (.csv, .parquet) or its figure (.png, .svg, .pdf). Repeatable.",
            ),
            _group_option,
            _by_option,
            click.option("--table", type=click.Choice(tables), help=f"Which table (default {tables[0]})."),
        ):
            callback = option(callback)
        return main.command(name)(callback)

    return decorate


@main.command()
@_by_option
@_json_option
@trace_options
def summary(trace: Trace, by: tuple[str, ...], as_json: bool) -> None:
    """Rows, duration, and the percentiles of latency and tokens."""
    from analysis.overview import overview, row_sentences

    table = analysis.summary(trace)
    facts = overview(trace, table)
    if by:
        table = analysis.summary(trace, ",".join(by))
        facts["groups"] = table.to_json()["data"]
    if as_json:
        return print_json(facts)
    print("\n".join(map(printable, row_sentences(trace, facts))), end="\n\n")
    _print(table)


@_table_command("latency")
@click.option("--within", "within_s", metavar="SECONDS", callback=_seconds, help="Limits, such as 1,10,60.")
def latency(table: str | None, **options: Any) -> None:
    """Latency: its distribution, and what it depends on."""
    if options["within_s"]:
        table = _only_for("--within", table, "within")
    _run(analysis.latency, table=table, **options)


@_table_command("tokens")
def tokens(**options: Any) -> None:
    """Input and output lengths, and the request parameters."""
    _run(analysis.tokens, **options)


@_table_command("arrivals")
@click.option(
    "--window", "window_s", type=float, metavar="SECONDS", help="Of the busiest windows (default 300)."
)
@click.option("--top", type=int, help="How many busiest or idle stretches (default 5).")
def arrivals(table: str | None, **options: Any) -> None:
    """Rates, burstiness, load, and the busiest windows."""
    if options["window_s"] is not None:
        table = _only_for("--window", table, "busiest")
    if options["top"] is not None:
        table = _only_for("--top", table, "busiest", "idle")
    _run(analysis.arrivals, table=table, **options)


@main.command()
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    callback=_page_path,
    help="The page (default report.html).",
)
@click.option("--figures", type=click.Path(file_okay=False), help="Also save every figure in this folder.")
@click.option("--figure-format", type=click.Choice(_FIGURE_FORMATS), default="pdf", help="Default pdf.")
@_group_option
@trace_options
def report(trace: Trace, out: Path, **options: Any) -> None:
    """Write one self-contained HTML page with every analysis."""
    note(f"Wrote {analysis.report(trace, out, **options)}")


def _only_for(flag: str, table: str | None, *tables: str) -> str:
    if table not in (None, *tables):
        raise click.UsageError(f"{flag} goes with --table {' or '.join(tables)}, not {table}.")
    return table or tables[0]


def _run(
    analyse: Callable[..., Table],
    trace: Trace,
    by: tuple[str, ...],
    out: tuple[Path, ...],
    as_json: bool,
    **options: Any,
) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    table = analyse(trace, ",".join(by) or None, **given)
    for path in out:
        _save(table, path)
        note(f"Wrote {path}. {table.account}")
    if as_json:
        print_json({**table.to_json(), "synthetic": trace.synthetic})
    elif not out:
        _print(table)


def _save(table: Table, path: Path) -> None:
    kind = path.suffix.lower()[1:]
    if kind in _FIGURE_FORMATS:
        from analysis import plots

        plots.save(plots.draw(table, plots.style.blank()), path)
        return
    with replacing(path) as temporary:
        (table.write_csv if kind == "csv" else table.write_parquet)(temporary)


def _print(table: Table) -> None:
    import polars as pl

    times = [pl.Series(s.name, [words.cell(value) for value in s]) for s in table if s.dtype.is_temporal()]
    if table.is_empty():
        print(table.title)
    else:
        print_table(table.with_columns(times), table.title)
    print(printable(table.account))
