"""The options and the output that the analysis commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from traceio.common import words
from traceio.common.atomic import replacing
from traceio.common.display import note, print_table, printable
from traceio.common.errors import TraceError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from analysis.core.table import Table

FIGURE_FORMATS = ("png", "svg", "pdf")
_MOST_PRINTED = 1_000_000
_MOST_LABELLED = 200  # lines, where there may be some for each session or user
_TABLE_FORMATS = ("csv", "parquet", *FIGURE_FORMATS)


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


def out_option(formats: Sequence[str] = _TABLE_FORMATS, multiple: bool = True, **settings: Any) -> Any:
    def checked(text: str) -> Path:
        if Path(text).suffix.lower()[1:] not in formats:
            raise click.BadParameter(f"{text!r} must end in .{', .'.join(formats)}")
        return click.Path(dir_okay=False, path_type=Path)(text)

    return click.option("-o", "--out", type=checked, metavar="FILE", multiple=multiple, **settings)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
by_option = click.option(
    "--by",
    multiple=True,
    metavar="KEY",
    callback=lambda context, parameter, keys: ",".join(keys) or None,
    help="Group by model, status, session, user, a --keep-column, second, minute, hour, day, week, month, "
    "or period for one that suits. Combine as model,day.",
)
group_option = click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="NAME=MODELS",
    callback=_groups,
    help="Compare a named set of models with the rest, such as 'reasoning=*Thinking*,*-R1*'. Repeatable.",
)


def kv_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    dtype = click.option(
        "--kv-dtype", type=click.Choice(["bf16", "fp16", "fp8", "fp32"]), help="Default bf16."
    )
    text = "For GiB: Qwen3-32B, a config.json, or the bytes a token."
    return click.option("--kv-model", metavar="MODEL", help=text)(dtype(callback))


def only_for(flag: str, table: str | None, *tables: str) -> str:
    if table not in (None, *tables):
        raise click.UsageError(f"{flag} goes with --table {' or '.join(tables)}, not {table}.")
    return table or tables[0]


def save_table(table: Table, paths: Iterable[Path], draw: Callable[[Axes], Axes] | None = None) -> None:
    """`draw` makes the figure, where the table alone does not."""
    for path in paths:
        if (kind := path.suffix.lower()[1:]) in FIGURE_FORMATS:
            from analysis.plots import style, tables

            style.save((draw or partial(tables.draw, table))(style.blank()), path)
        else:
            with replacing(path) as temporary:
                (table.write_csv if kind == "csv" else table.write_parquet)(temporary)
        note(f"Wrote {path}. {table.account}")


def limit_printing(table: Table) -> None:
    """A printed line takes many times the memory that it does in a table."""
    if table.height > _MOST_PRINTED:
        raise TraceError(
            f"The table has {table.height:,} lines, and at most {_MOST_PRINTED:,} are printed. "
            "Save it with -o table.csv or -o table.parquet, or group by a longer period."
        )


def show_table(table: Table) -> None:
    import polars as pl

    labelled = table.name == "sessions.each" or {*table._series} - {"model", "status", "group"}
    shown = table.head(_MOST_LABELLED) if labelled else table
    times = [pl.Series(s.name, [words.cell(value) for value in s]) for s in shown if s.dtype.is_temporal()]
    if table.is_empty():
        print(table.title)
    else:
        print_table(shown.with_columns(times), table.title)
    if shown.height < table.height:
        print(f"These are the first {shown.height} of {table.height:,} lines. --json and -o give all.")
    print(printable(table.account))
