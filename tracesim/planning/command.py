"""`python -m tracesim plan`"""

from typing import Any

import click

from traceio.cli.commandline import print_json, trace_options
from traceio.common.durations import DURATION
from traceio.text.request import thinking_option
from traceio.trace import Trace
from tracesim.slo import HELP


@click.command("plan", no_args_is_help=True)
@click.option(
    "--profile", required=True, multiple=True, metavar="NAME_OR_FILE", help="Repeat it to compare cards."
)
@click.option("--slo", required=True, multiple=True, metavar="TARGETS", help=HELP)
@click.option("--window", metavar="TIME", help="Meet the targets in every window, such as 1h.")
@click.option(
    "--gpu-price", type=float, multiple=True, metavar="PRICE", help="Of a GPU-hour. One, or one a profile."
)
@click.option("--gpus-per-replica", type=int, multiple=True, metavar="N", help="If the profile lacks it.")
@click.option("--router", multiple=True, metavar="NAME", help="Search only this router. Repeatable.")
@click.option("--out", "-o", metavar="DIR", help="For the page and plan.json (default runs/DATE-TIME).")
@click.option("--max-replicas", type=int, metavar="N", help="The largest fleet to try (default 1000).")
@click.option(
    "--step-error", type=float, metavar="SHARE", help="For the uncertainty. Default: the profile's."
)
@click.option("--allow-backlog", is_flag=True, help="Accept a queue that grows until the trace ends.")
@click.option("--max-num-seqs", type=int, metavar="N", help="Fix the most requests in a step.")
@click.option("--max-num-batched-tokens", type=int, metavar="N", help="Fix the most tokens in a step.")
@click.option("--max-model-len", type=int, metavar="N", help="The context length. Default: the profile's.")
@click.option("--kv-blocks", type=int, metavar="N", help="Each cache's size. Default: the profile's.")
@click.option("--prefix-caching/--no-prefix-caching", default=None, help="Keep blocks for later prompts.")
@click.option("--offload-size", metavar="SIZE", help="Give every fleet a CPU tier, such as 64GiB. Unchecked.")
@click.option("--offload-bandwidth", type=float, metavar="GB/S", help="From the CPU tier (default 25).")
@click.option("--kv-model", metavar="MODEL", help="For the CPU tier: a name, config.json or bytes a token.")
@click.option(
    "--over-context",
    type=click.Choice(["skip", "clip", "exclude"]),
    help="Rows past the context length count as misses (skip, the default), are cut, or are left out.",
)
@click.option("--speed", type=float, metavar="X", help="Plan for X times the traffic, by a faster clock.")
@click.option("--turns", type=click.Choice(["wait", "clock"]), help="Whether turns wait for earlier replies.")
@click.option("--session-rate", type=float, metavar="R", help="Plan for R new sessions a second.")
@click.option("--limit", type=int, metavar="N", help="Take the first N usable rows.")
@click.option("--max-gap", type=DURATION, help="Cap idle gaps, which shortens the paid time too.")
@click.option("--max-output", type=int, metavar="N", help="Cap each output at N tokens.")
@click.option("--tokenizer", help="For rows with their own text. Default: that of the profile's model.")
@thinking_option(default=None, help="Set enable_thinking for rows with their own messages.")
@click.option("--json", "as_json", is_flag=True, help="Print plan.json.")
@trace_options
def main(trace: Trace, slo: tuple[str, ...], as_json: bool, ray: str | None, **options: Any) -> None:
    """Find the smallest fleet of vLLM servers that meets latency targets on a trace."""
    from tracesim.planning.plan import plan

    answer = plan(trace, slo=",".join(slo), ray=ray, **options)
    if as_json:
        print_json(answer)
    else:
        print(answer)
