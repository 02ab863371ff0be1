"""What every command shares: the options that read and select a trace, JSON output and exit codes."""

from __future__ import annotations

import atexit
import copy
import functools
import gc
import inspect
import io
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from traceio.common import interrupts
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.formats.known import FORMATS
from traceio.values.coerce import NS_PER_UNIT

if TYPE_CHECKING:
    from traceio.trace import Trace


def _mapping(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    columns = {}
    for value in values:
        for pair in value.split(",") if value.count("=") > 1 else [value]:
            role, equals, name = pair.partition("=")
            if not equals:
                raise click.BadParameter(f"{pair!r} is not ROLE=NAME, such as arrival=ts")
            columns[role.strip()] = name
    return columns


# Keyed by the argument of `read` or `select`. Click gets longer names, which no command's own can meet.
_READ: dict[str, tuple[str, dict[str, Any]]] = {
    "format": (
        "--format",
        {"type": click.Choice(list(FORMATS)), "help": "The format, if not told by content."},
    ),
    "columns": (
        "--column",
        {
            "multiple": True,
            "metavar": "ROLE=NAME",
            "callback": _mapping,
            "help": "Map a column of your own log, such as arrival=ts. Repeatable.",
        },
    ),
    "time_unit": ("--time-unit", {"type": click.Choice(list(NS_PER_UNIT)), "help": "Of numeric times."}),
    "block_size": ("--block-size", {"type": int, "help": "Tokens per block id in the trace."}),
    "decimal": ("--decimal", {"metavar": "MARK", "help": "The decimal mark, where 1,234 could be either."}),
    "date_order": ("--date-order", {"type": click.Choice(["dmy", "mdy"]), "help": "For 01/02/2025."}),
    "turn_lengths": (
        "--turn-lengths",
        {"type": click.Choice(["whole", "new"]), "help": "What a Mooncake session's lengths cover."},
    ),
    "shared_ids": ("--shared-ids", {"is_flag": True, "help": "The files are pieces of one log: ids match."}),
    "keep_columns": (
        "--keep-column",
        {"multiple": True, "metavar": "NAME", "help": "Keep a further column, as for --by. Repeatable."},
    ),
    "keep_duplicates": ("--keep-duplicates", {"is_flag": True, "help": "Keep rows exported twice."}),
    "skip_bad": ("--skip-bad", {"is_flag": True, "help": "Go on past bad rows, and list them."}),
    "cache": ("--cache/--no-cache", {"default": True, "help": "Keep a Parquet copy for later reads."}),
    "jobs": (
        "--jobs",
        {"type": click.IntRange(1), "metavar": "N", "help": "Cores that parse (default all)."},
    ),
    "ray": ("--ray", {"metavar": "ADDRESS", "help": "Use the Ray cluster at HOST:PORT, or auto."}),
}
_SELECT: dict[str, tuple[str, dict[str, Any]]] = {
    "model": ("--only-model", {"multiple": True, "metavar": "NAME", "help": "Keep this model. Repeatable."}),
    "status": ("--only-status", {"type": click.Choice(["ok", "failed"]), "help": "Keep this outcome."}),
    "since": ("--since", {"metavar": "TIME", "help": "An ISO time, or as 10m on a relative clock."}),
    "until": ("--until", {"metavar": "TIME", "help": "Up to, but not including, this time."}),
    "sample": ("--sample", {"type": float, "metavar": "SHARE", "help": "Keep about this share, or count."}),
    "seed": ("--sample-seed", {"type": int, "default": 0, "help": "The sample's seed (default 0)."}),
}


def _add_options(callback: Callable[..., Any], options: dict[str, tuple[str, dict[str, Any]]]) -> None:
    for name, (flag, settings) in reversed(options.items()):
        click.option(flag, f"trace_{name}", **settings)(callback)


def selection_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add the selection options, and pass `selection`, the arguments of `Trace.select`, in their place."""

    @functools.wraps(callback)
    def with_selection(*args: Any, **options: Any) -> Any:
        selection = {name: options.pop(f"trace_{name}") for name in _SELECT}
        return callback(*args, selection=selection | {"model": selection["model"] or None}, **options)

    _add_options(with_selection, _SELECT)
    return with_selection


def trace_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add the TRACE... argument and the read and selection options, and pass `trace` in their place.

    A callback with a parameter `ray` gets that address too, for work of its own.
    """
    uses_ray = "ray" in inspect.signature(callback).parameters

    @selection_options
    @functools.wraps(callback)
    def with_trace(
        *args: Any, trace_sources: tuple[str, ...], selection: dict[str, Any], **options: Any
    ) -> Any:
        address = options["trace_ray"]
        with rare_collection():
            from traceio.common.remote import done
            from traceio.reading import read

            done.clear()
            whole = read(list(trace_sources), **{name: options.pop(f"trace_{name}") for name in _READ})
        trace = whole.select(**selection)
        if trace.selection:
            _report_selection(whole, trace)
        of_reading = done.total()
        status = callback(*args, trace=trace, **options, **({"ray": address} if uses_ray else {}))
        if address is not None:
            _report_ray(whole, done, of_reading)
        if out := options.get("out"):
            _report_joining(trace_sources, whole, out if isinstance(out, tuple) else [out])
        return status

    _add_options(with_trace, _READ)
    return click.argument("trace_sources", nargs=-1, required=True, metavar="TRACE...")(with_trace)


def _report_ray(trace: Trace, done: Counter[str], of_reading: int) -> None:
    tasks = f"{plural(done.total(), 'task')} on {plural(len(done), 'node')}"
    rest = "The rest of this command ran on this machine alone."
    if done.total() > of_reading:
        note(f"Ray ran {tasks}.")
    elif done:
        note(f"Ray only read {trace.name}, in {tasks}. {rest}")
    else:
        note(f"Ray had nothing to do: {trace.name} was already read or converted. {rest}")


def _report_joining(named: Sequence[str], trace: Trace, outputs: Sequence[str | Path]) -> None:
    """An output that lands among the sources would be read as one of them, and its rows counted again."""
    from traceio.ingest import sources

    with suppress(TraceError):  # a source may have gone meanwhile
        new = {path.absolute() for path in sources.files(named)} - {*trace.files}
        for path in sorted(new):
            if any(path.resolve().is_relative_to(Path(out).resolve()) for out in outputs):
                note(f"{path} would be read as a part of this trace next time. Move it to another folder.")


def _report_selection(whole: Trace, trace: Trace) -> None:
    selection = ", ".join(trace.selection)
    if trace.num_requests:
        note(f"Selected {trace.num_requests:,} requests and left out {trace.left_out:,} ({selection}).")
        return
    models = whole._by_model().drop_nulls("model").sort("len", "model", descending=[True, False])["model"]
    named = ", ".join(map(whole._shown_model, models[:5])) + (", ..." if len(models) > 5 else "")
    raise TraceError(
        f"No request of {whole.name} is left by the selection ({selection}). It has {whole.describe_span()}"
        + (f", and the models {named}." if named else ", and names no model.")
    )


def print_json(value: Any) -> None:
    """Print one JSON object. A number that is not finite is null, as JSON has no word for it."""
    import msgspec

    text = msgspec.json.encode(
        value, enc_hook=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd)
    )
    # In ASCII, so that any output can take it.
    print(re.sub(r"[^\x00-\x7e]+", lambda run: json.dumps(run[0])[1:-1], msgspec.json.format(text).decode()))


@contextmanager
def rare_collection() -> Iterator[None]:
    """Imports make a great many objects and no garbage, and the collector adds a third to their time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def run_command(
    command: click.Command, args: Sequence[str] | None = None, prog_name: str | None = None
) -> NoReturn:
    """Run a command and exit: with the number it returns, 2 for bad usage or input, 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's name may be in a script that the output lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    command = copy.copy(command)
    command.params = [*command.params]
    click.version_option(package_name="datasys-trace", message="%(package)s %(version)s")(command)
    try:
        with interrupts.watching():
            status = command.main(args, prog_name, standalone_mode=False, help_option_names=["-h", "--help"])
        sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        note("Interrupted.")
        status = 130
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f"\nSee `{context.command_path} --help`." if context else ""
        note(f"Error: {error.format_message()}{hint}")
        status = 2
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except (TraceError, OSError) as error:
        note(f"Error: {error}")
        status = 2
    atexit.register(gc.freeze)  # spares the last garbage collection, a tenth of a short command's time
    sys.exit(status if isinstance(status, int) else 0)
