"""`python -m tracesim`"""

from typing import Any

import click
import msgspec
import polars as pl

from analysis.routing.rules import ROUTERS
from replay.backends.engine import Engine
from replay.backends.engine_options import EngineCommand, engine_options
from replay.planning.options import load_options
from replay.report.terminal import print_run, wrapped
from traceio.cli.commandline import print_json, rare_collection, trace_options
from traceio.common.display import note, print_table, printable
from traceio.common.durations import DURATION
from traceio.common.words import plural
from traceio.text.request import thinking_option
from traceio.trace import Trace
from tracesim.planning.command import main as plan
from tracesim.profile import Profile
from tracesim.sweeping.command import sweep_command


@click.group("tracesim")
def main() -> None:
    """Simulate vLLM on a trace, from a profile of a real card."""


@main.command(no_args_is_help=True)
@click.option("--profile", required=True, metavar="NAME_OR_FILE", help="A shipped one, or from `calibrate`.")
@click.option("--out", "-o", metavar="DIR", help="The run folder (default runs/DATE-TIME).")
@click.option("--replicas", type=int, metavar="N", help="Servers in the fleet (default 1).")
@click.option("--router", metavar="NAME", help=f"One of {', '.join(ROUTERS)}. Default: the first.")
@click.option(
    "--kv-blocks", type=int, metavar="N", help="Each cache's size. Limits default to the profile's."
)
@click.option("--max-num-seqs", type=int, metavar="N", help="The most requests in one step.")
@click.option("--max-num-batched-tokens", type=int, metavar="N", help="The most tokens in one step.")
@click.option("--max-model-len", type=int, metavar="N", help="The context length.")
@click.option("--async-scheduling/--no-async-scheduling", default=None, help="Plan a step during the last.")
@click.option("--prefix-caching/--no-prefix-caching", default=None, help="Keep blocks for later prompts.")
@click.option("--offload-size", metavar="SIZE", help="A CPU tier for each replica, such as 64GiB. Unchecked.")
@click.option("--offload-bandwidth", type=float, metavar="GB/S", help="From the CPU tier (default 25).")
@click.option("--kv-model", metavar="MODEL", help="For the CPU tier: a name, config.json or bytes a token.")
@click.option("--tokenizer", help="For rows with their own text. Default: that of the profile's model.")
@load_options(rows="The default.", max_gap="inf")
@thinking_option(default=None, help="Set enable_thinking for rows with their own messages.")
@click.option("--json", "as_json", is_flag=True, help="Print summary.json.")
@rare_collection()
@trace_options
def simulate(
    trace: Trace, profile: str, out: str | None, tokenizer: str | None, as_json: bool, **options: Any
) -> None:
    """Predict each request's TTFT and TPOT on a fleet of vLLM servers, and write a run folder."""
    from tracesim.simulation.simulate import Simulator

    run = Simulator.of(trace, profile, tokenizer, options, note if as_json else click.echo).run(out)
    if as_json:
        print_json(run.summary)
    else:
        print_run(run)


@main.command(cls=EngineCommand, no_args_is_help=True)
@click.argument("runs", metavar="[RUN...]", nargs=-1)
@click.option("--url", help="An idle server to probe. With no RUN either, vLLM is started for you.")
@click.option("--out", "-o", required=True, metavar="FILE", help="The profile to write, such as card.json.")
@click.option("--hardware", metavar="LABEL", help="What the server runs on. It is stored in the profile.")
@click.option(
    "--gpus-per-replica", type=int, metavar="N", help="The cards of a server that we did not start."
)
@click.option("--kv-blocks", type=int, metavar="N", help="The cache's size, where it is not published.")
@click.option("--async-scheduling/--no-async-scheduling", default=None, help="Default: from the timings.")
@click.option("--probe-seconds", type=DURATION, help="About how long the probe takes (default 90s).")
@click.option("--keep", metavar="DIR", help="Keep the probe's run folders here.")
@click.option("--json", "as_json", is_flag=True, help="Print the profile.")
@engine_options
def calibrate(runs: tuple[str, ...], engine: Engine, out: str, as_json: bool, **options: Any) -> None:
    """Fit a profile to the folders of replays, or to a probe of a server.

    For RUN and --url, --max-num-seqs and --max-num-batched-tokens say what the server had. Limits that are
    neither given nor recorded are inferred from the timings.
    """
    from tracesim.calibration.calibrate import calibrate

    profile = calibrate(*runs, engine=engine, out=out, **options)
    if as_json:
        print_json(profile)
    else:
        _print_profile(profile)
        print(f"The profile is in {printable(out)}. Give it to `simulate --profile`.")


main.add_command(plan)
main.add_command(sweep_command(simulate))


def _print_profile(profile: Profile) -> None:
    fit, error = profile.fit, profile.fit.error
    limits = [
        (name, str(value), "inferred" if name in fit.inferred else "")
        for name, value in msgspec.structs.asdict(profile.limits).items()
    ]
    title = " on ".join(filter(None, (profile.model, profile.hardware)))
    print_table(pl.DataFrame(limits, ["limit", "value", " "], orient="row"), title)
    curve = profile.step_time.curve_ms
    shown = {f"{tokens:,}": ms for tokens, ms in curve.items() if tokens.bit_count() == 1}
    print_table(pl.DataFrame({"tokens in a step": "ms", **shown}), "Step time, before attention")
    lines = [
        f"On its own {plural(fit.requests, 'request')} in {plural(fit.runs, 'run')}, the fit is "
        f"{error.mean_ttft:.1%} off in mean TTFT, {error.mean_tpot:.1%} in mean TPOT and "
        f"{error.request_latency:.1%} in the median request's latency. `replay --profile` tests it anew.",
        *(
            [f"The data does not settle {', '.join(fit.unsettled)}, which stay near usual values."]
            if fit.unsettled
            else []
        ),
        *(f"Warning: {warning}" for warning in profile.warnings),
    ]
    print(*(wrapped(printable(line)) for line in lines), sep="\n")
