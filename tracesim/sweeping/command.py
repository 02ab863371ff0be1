"""`python -m tracesim sweep`"""

from typing import Any

import click

from replay.cli import main as replay
from replay.planning.options import load_options
from replay.report.terminal import wrapped
from traceio.cli.commandline import print_json, trace_options
from traceio.common.display import note, print_table, printable
from traceio.text.request import thinking_option
from traceio.trace import Trace
from tracesim.slo import HELP

_OF_SIMULATE = (
    "replicas router kv_blocks max_num_seqs max_num_batched_tokens max_model_len async_scheduling "
    "prefix_caching offload_size offload_bandwidth kv_model"
)
_OF_REPLAY = (
    "headers session_header model_map model tokenizer trust_remote_code dummy_weights hardware api timeout "
    "warmup free_output workers"
)


@click.command("sweep", no_args_is_help=True)
@click.option("--speeds", metavar="X,X,...", help="Run the trace's clock at each of these speeds.")
@click.option("--concurrencies", metavar="N,N,...", help="Or keep so many requests or sessions going.")
@click.option("--session-rates", metavar="R,R,...", help="Or start so many sessions a second.")
@click.option("--url", multiple=True, help="A running server; repeat it for replicas.")
@click.option("--profile", metavar="NAME_OR_FILE", help="Simulate each load. With --url, do both.")
@click.option("--repeats", type=int, default=1, metavar="N", help="Real runs of each load (default 1).")
@click.option("--slo", multiple=True, metavar="TARGETS", help=HELP)
@click.option("--out", "-o", metavar="DIR", help="The sweep's folder (default runs/DATE-TIME).")
@click.option("--resume", is_flag=True, help="Keep the finished runs in --out, and make the others.")
@click.option("--json", "as_json", is_flag=True, help="Print sweep.json.")
@load_options(rows="The default with no --url, and else 1,000.", max_gap="10 with --url, else inf")
@thinking_option(default=None, help="Set enable_thinking for rows with their own messages.")
@trace_options
def _sweep(
    trace: Trace, out: str | None, resume: bool, as_json: bool, ray: str | None, **options: Any
) -> int:
    """Run TRACE at several loads, and find the knee and the highest load that meets latency targets.

    The options for a server are those of `replay`, and the options for a fleet those of `simulate`.
    """
    from tracesim.sweeping.loads import Loads
    from tracesim.sweeping.sweep import Sweeper, how_to_finish
    from tracesim.sweeping.telling import sentences, table_of

    take = options.pop
    loads = Loads.of(
        speed=take("speeds"), concurrency=take("concurrencies"), session_rate=take("session_rates")
    )
    named = take("url"), take("profile"), take("repeats"), ",".join(take("slo")) or None
    unset = {option.name for option in _sweep.params if _is_default(option)}
    given = {name: value for name, value in options.items() if name not in unset}
    path, results = Sweeper(trace, loads, *named, given | {"ray": ray}).run(out, resume)
    if as_json:
        print_json(results)
    elif results.curves:
        for curve in results.curves:
            print_table(*table_of(results, curve))
        lines = [*sentences(results), *(f"Note: {text}" for text in results.notes)]
        print(*(wrapped(printable(line)) for line in lines), sep="\n")
        print(f"\nThe page is {printable(str(path / 'report.html'))}")
    if not results.finished:
        note(f"Error: {results.stopped} {how_to_finish(path)}")
        return 1
    return 1 if any(point.failed for curve in results.curves for point in curve.points) else 0


def _is_default(option: click.Parameter) -> bool:
    source = click.get_current_context().get_parameter_source(option.name or "")
    return source is click.core.ParameterSource.DEFAULT


def sweep_command(simulate: click.Command) -> click.Command:
    """The command, with the options that it hands on to `simulate` and `replay`."""
    for command, names in ((replay, _OF_REPLAY), (simulate, _OF_SIMULATE)):
        _sweep.params += [option for option in command.params if option.name in names.split()]
    return _sweep
