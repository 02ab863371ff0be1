"""`python -m replay`"""

from dataclasses import fields
from typing import Any

import click
import msgspec

from analysis.routing.rules import ROUTERS
from replay.backends.delivery import Delivery
from replay.backends.engine import Engine
from replay.backends.engine_options import EngineCommand, engine_options
from replay.planning.options import load_options
from replay.planning.settings import Settings
from replay.prompts.constraints import constraint_options
from replay.report.terminal import print_run
from replay.results.audit import unexplained
from replay.runner import Replay
from replay.store.folder import how_to_finish, summary_of
from replay.wire.client import DEFAULT_TIMEOUT_S
from traceio.cli.commandline import print_json, trace_options
from traceio.common.display import note
from traceio.common.durations import DURATION
from traceio.text.request import thinking_option
from traceio.trace import Trace


def _pairs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """No message shows a value, which may be a secret."""
    pairs = {
        name.strip(): value.strip()
        for name, equals, value in (text.partition("=") for text in values)
        if equals
    }
    if len(pairs) < len(values):
        raise click.BadParameter(f"write each as {parameter.metavar}, and no name twice")
    return pairs


@click.command("replay", cls=EngineCommand, no_args_is_help=True)
@click.option(
    "--url",
    multiple=True,
    help="A running server; repeat it for replicas. Without it, vLLM is started for you.",
)
@click.option("--replicas", type=int, metavar="N", help="Start N servers, each on its own cards.")
@click.option(
    "--router",
    type=click.Choice(ROUTERS),
    default=ROUTERS[0],
    help="Chooses the replica (default round-robin).",
)
@click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_pairs,
    help="Send this header. Its value is never stored. Repeatable.",
)
@click.option("--session-header", metavar="NAME", help="Send each request's session in this header.")
@click.option(
    "--map-model",
    "model_map",
    multiple=True,
    metavar="TRACED=SERVED",
    callback=_pairs,
    help="Send a trace's model to this served model or adapter. Repeatable.",
)
@click.option("--workers", type=int, metavar="N", help="Send from N processes, here or on --ray.")
@click.option("--out", "-o", metavar="DIR", help="The run folder (default runs/DATE-TIME).")
@click.option(
    "--resume", is_flag=True, help="Finish the run in --out, and send again what a lost server failed."
)
@click.option("--dry-run", is_flag=True, help="Print the plan only.")
@load_options(rows="With no selection, the default is 1,000.", max_gap="10s")
@click.option("--free-output", is_flag=True, help="Let outputs stop by themselves, at any length.")
@click.option("--api", type=click.Choice(["completions", "chat"]), help="chat sends made-up prompts as text.")
@click.option("--timeout", type=DURATION, help=f"For each request (default {DEFAULT_TIMEOUT_S:g}s).")
@click.option("--warmup", type=int, metavar="N", help="First send N requests that are not counted.")
@click.option("--shared-cache", is_flag=True, help="Send no cache salt, so runs can meet each other's cache.")
@click.option("--hardware", metavar="LABEL", help="What the server runs on. It is stored with the run.")
@click.option("--profile", metavar="NAME_OR_FILE", help="Simulate the run too, and report the errors.")
@click.option("--strict", is_flag=True, help="Exit 1 when real and sent counts differ for no known reason.")
@click.option("--json", "as_json", is_flag=True, help="Print summary.json, or with --dry-run the plan.")
@thinking_option(
    default=None,
    help="Set enable_thinking in chat_template_kwargs. By default the row or the template decides.",
)
@constraint_options
@engine_options
@trace_options
def main(
    trace: Trace,
    engine: Engine,
    url: tuple[str, ...],
    out: str | None,
    resume: bool,
    dry_run: bool,
    as_json: bool,
    hardware: str | None,
    profile: str | None,
    ray: str | None,
    **options: Any,
) -> int:
    """Replay TRACE on vLLM, then compare token counts and cache hits request by request.

    Arguments after `--` go to `vllm serve`. An API key is read from DATASYS_TRACE_API_KEY, VLLM_API_KEY or
    OPENAI_API_KEY.
    """
    options["ray"] = ray
    delivery = Delivery(**{field.name: options.pop(field.name) for field in fields(Delivery)})
    settings = Settings(**{name: value for name, value in options.items() if value is not None})
    replay = Replay(
        trace, settings, engine, url, note if as_json else click.echo, hardware, profile, delivery
    )
    if dry_run:
        plan = replay.dry_run()
        if as_json:
            print_json(
                {"synthetic": trace.synthetic, "derived": trace.derived, "plan": msgspec.to_builtins(plan)}
            )
        return 0
    run = replay.run(out, resume)
    if as_json:
        print_json(run.summary)
    else:
        print_run(run)
    summary = summary_of(run)
    if not summary.finished:
        note(f"Error: {summary.stopped} {how_to_finish(run.path)}")
        return 1
    return 1 if summary.requests.failed or (settings.strict and unexplained(summary.counts)) else 0
