"""The `reshape` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import traceio
from traceio.cli.commandline import print_json, trace_options
from traceio.common.display import note
from traceio.common.durations import DURATION
from traceio.common.words import derivation, plural

if TYPE_CHECKING:
    from traceio.trace import Trace


def _factor(name: str, text: str) -> Any:
    return click.option(f"--{name}", type=float, metavar="X", help=text)


def _limit(name: str, text: str) -> Any:
    return click.option(f"--{name}", type=int, metavar="TOKENS", help=f"Drop sessions with a {text}.")


@click.command()
@click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False), help="The Parquet file to write."
)
@_factor("users", "X times the sessions. New ones share common prefixes, and not private ones.")
@_factor("speed", "Divide all gaps and think times by X.")
@_factor("prompts", "Prompts X times as long, their shared parts too.")
@_factor("outputs", "Outputs X times as long.")
@_factor("prefixes", "Common prefixes, such as system prompts, X times as long.")
@_limit("min-input", "shorter prompt")
@_limit("max-input", "longer prompt")
@_limit("min-output", "shorter output")
@_limit("max-output", "longer output")
@click.option("--mix", multiple=True, metavar="TRACE", help="First mix in this trace, whole. Repeatable.")
@click.option("--common", type=int, metavar="N", help="A prefix is common once N sessions use it.")
@click.option("--shift", "shift_s", type=DURATION, help="How far new users move in time.")
@click.option("--seed", type=int, help="Decides the shifts, and who is drawn (default 0).")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@trace_options
def reshape(trace: Trace, out: str, mix: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Derive a workload: more users, another speed, other lengths, or a mix.

    The file says how it was made, and so does every report on it.
    """
    changes = {name: value for name, value in options.items() if value is not None}
    if not mix and not changes.keys() - {"seed"}:
        raise click.UsageError("Name a change, such as --users 2, --speed 0.5 or --mix OTHER.")
    result = traceio.reshape(trace, out, mix=mix, **changes)
    note(f"Wrote {plural(result.num_requests, 'request')} to {out}. {derivation(result.derived)}")
    if as_json:
        print_json({"out": out, "requests": result.num_requests, "derived": result.derived})
