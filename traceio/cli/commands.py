"""`python -m traceio`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from traceio.cli.commandline import print_json, source_files, trace_options
from traceio.cli.data_commands import download, export, synth
from traceio.common.display import note
from traceio.common.overwrite import refuse_source

if TYPE_CHECKING:
    from traceio.trace import Trace


@click.group(commands=[download, export, synth], context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Fetch, check, convert, export and make LLM serving traces."""


@main.command()
@trace_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(trace: Trace, as_json: bool) -> None:
    """Show a trace's quality record.

    It counts the rows, duplicates, time spellings, unknown values, and values coerced or nulled, over the
    whole source.
    """
    from traceio.cli.check import record, show

    if as_json:
        print_json(record(trace))
    else:
        show(trace)


class _OutputLast(click.Command):
    """Takes `TRACE OUT.parquet` for `TRACE -o OUT.parquet`, as long as that cannot overwrite anything."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        parsed, _, _ = self.make_parser(context).parse_args(list(args))
        named = parsed.get("trace_sources")
        last = named[-1] if isinstance(named, tuple) and len(named) > 1 else ""
        if not isinstance(parsed.get("out"), str) and last.endswith(".parquet") and not Path(last).exists():
            args.insert(args.index(last), "--out")
        return super().parse_args(context, args)


@main.command(cls=_OutputLast)
@trace_options
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False), help="The file to write.")
def convert(trace: Trace, out: str) -> None:
    """Write a trace as Parquet, in arrival order.

    The file keeps the raw parameters and the quality record, and reads back as the same trace.
    """
    from traceio import stored

    refuse_source(Path(out), source_files())
    stored.convert(trace, out)
    note(f"Wrote {trace.num_requests:,} requests to {out}.")
