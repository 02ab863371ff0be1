"""The command-line options for rows and load, which a replay and a simulation share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from replay.planning.settings import GOODPUT_LIMITS
from traceio.common.durations import DURATION, parse_duration


def _limits(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    limits = {}
    for pair in (pair for value in values for pair in value.split(",")):
        name, _, number = pair.partition("=")
        try:
            limits[name.strip().removesuffix("_ms") + "_ms"] = parse_duration(number, "ms")
        except ValueError:
            raise click.BadParameter(f"{pair!r} is not NAME=TIME, such as ttft=500ms") from None
    return limits or None


goodput_option = click.option(
    "--goodput",
    multiple=True,
    metavar="NAME=TIME",
    callback=_limits,
    help=f"A limit on {', '.join(GOODPUT_LIMITS)}, such as ttft=2s. A bare number is in ms. Repeatable.",
)


def load_options(rows: str, max_gap: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The arguments say, for the help, what the command does by default."""
    options = [
        click.option("--all", is_flag=True, help=f"Take every row. {rows}"),
        click.option("--limit", type=int, metavar="N", help="Take the first N usable rows."),
        click.option("--speed", type=float, metavar="X", help="Run the trace's clock X times as fast."),
        click.option(
            "--concurrency",
            type=int,
            metavar="N",
            help="Ignore the clock; keep N requests or sessions going.",
        ),
        click.option(
            "--turns",
            type=click.Choice(["wait", "clock"]),
            help="Wait for earlier turns (the default with links), or follow the clock alone.",
        ),
        click.option("--session-rate", type=float, metavar="R", help="Start R sessions a second, at random."),
        click.option("--max-gap", type=DURATION, help=f"Cap idle gaps; inf keeps them (default {max_gap})."),
        click.option("--max-output", type=int, metavar="N", help="Cap each output at N tokens."),
        click.option(
            "--over-context",
            type=click.Choice(["skip", "clip"]),
            help="For rows past the context length (default skip).",
        ),
        goodput_option,
    ]
    return lambda callback: reduce(lambda inner, option: option(inner), reversed(options), callback)
