"""`python -m replay.generate`."""

from collections.abc import Callable
from typing import Any

import click

from replay.backends.engine_options import EngineCommand, engine_options
from replay.generate.job import Generation, generate
from replay.generate.settings import GenerationSettings, flag
from replay.prompts.constraints import constraint_options
from traceio.cli.commandline import print_json
from traceio.common.display import note, printable
from traceio.common.durations import DURATION
from traceio.common.words import plural
from traceio.text.request import thinking_option


def _setting(name: str, kind: type | click.ParamType, text: str) -> Callable[..., Any]:
    default = getattr(GenerationSettings, name)
    return click.option(flag(name), name, type=kind, default=default, show_default=True, help=text)


@click.command("generate", cls=EngineCommand)
@click.argument("source")
@click.argument("out", type=click.Path())
@click.option("--url", help="A running OpenAI-style server. Without it, vLLM is started and stopped.")
@_setting("messages_column", str, "The column of chat messages.  [default: messages]")
@_setting("prompt_column", str, "A column of text instead, each sent as one user message.")
@_setting("output_column", str, "The new column's name.")
@_setting("split", str, "The source's split.")
@_setting("config", str, "The source's configuration, where it has several.")
@_setting("max_samples", int, "Only the first rows.")
@_setting("temperature", float, "0 is greedy.")
@_setting("top_p", float, "Sample from the likeliest tokens that make up this share.")
@_setting("top_k", int, "Sample from this many tokens; 0 is all.")
@_setting("min_p", float, "Leave out tokens below this share of the likeliest one's probability.")
@_setting("repetition_penalty", float, "1 is none.")
@_setting("max_tokens", int, "The longest answer, or what the context leaves.")
@_setting("seed", int, "Row n is sampled with SEED + n.")
@thinking_option(help="enable_thinking in chat_template_kwargs.  [default: off]")
@constraint_options
@_setting("concurrency", int, "Requests in flight.")
@_setting("retries", int, "Further tries after a timeout, a 429, a 5xx or a cut connection.")
@_setting("timeout_s", DURATION, "How long one request may take, as 90s or 5m.")
@click.option("--resume", is_flag=True, help="Continue in OUT: answer the rows that are left or failed.")
@click.option("--push-to-hub", metavar="REPO", help="Upload the data and its card to this Hub data set.")
@click.option("--public/--private", default=False, help="The uploaded data set.  [default: private]")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
@engine_options
def main(as_json: bool, **options: Any) -> int:
    """Answer every row of SOURCE, a Hub data set, file or folder, into the data set folder OUT."""
    try:
        result = generate(**options)
    except KeyboardInterrupt:
        note("The answers so far are kept. Add --resume to continue.")
        raise
    summary = result.summary
    if as_json:
        print_json(summary)
    if not summary["finished"]:
        note(f"{summary['error']}\nThe answers so far are kept. Add --resume to continue.")
        return 1
    if not as_json:
        _print(result)
    return 1 if summary["rows"]["failed"] else 0


def _print(result: Generation) -> None:
    summary = result.summary
    rows = summary["rows"]
    lines = [
        f"{plural(rows['total'], 'row')}: {rows['ok']:,} answered, "
        f"{rows['skipped']:,} skipped as too long, {rows['failed']:,} failed"
    ]
    if rows["incomplete"]:
        lines.append(f"Cut at the token limit: {rows['incomplete']:,}")
    if rows["invalid"]:
        lines.append(f"Not valid under their constraint: {rows['invalid']:,}")
    if summary["first_error"]:
        lines += [f"First failure, {summary['first_error']}", "--resume tries the failed rows again."]
    lines.append(f"Open it with datasets.load_dataset({str(result.path)!r})")
    if summary["pushed_to"]:
        lines.append(f"Uploaded to {summary['pushed_to']}")
    print("\n".join(map(printable, lines)))
