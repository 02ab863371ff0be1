"""The `bucketize` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from traceio.cli.commandline import print_json, trace_options
from traceio.common.display import note
from traceio.common.words import plural
from traceio.text.request import thinking_option

if TYPE_CHECKING:
    from traceio.trace import Trace


@click.command()
@click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False), help="The Parquet file to write."
)
@click.option("--tokenizer", metavar="NAME_OR_PATH", help="The served model's. Token ids need none.")
@click.option("--cache-block-size", type=int, default=16, show_default=True, help="Tokens per block id.")
@thinking_option(default=None, help="Set the chat template's enable_thinking for every row.")
@click.option("--trust-remote-code", is_flag=True, help="Allow a tokenizer that brings its own code.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@trace_options
def bucketize(trace: Trace, out: str, as_json: bool, ray: str | None, **options: Any) -> None:
    """Turn a log's prompts into block ids, and write a trace with no text.

    Rows with messages, a prompt or token ids go through the model's chat template and tokenizer. Rows with
    images or cut text get no ids, and are counted.
    """
    import polars as pl

    from traceio.text import bucketing

    result = bucketing.bucketize(trace, out, ray=ray, **options)
    with_ids = result.num_requests - result.quality.unknown["block_ids"]
    tokens = result.requests.select(pl.sum("token_count")).collect().item()
    note(
        f"Wrote {plural(result.num_requests, 'request')} to {out}, {with_ids:,} of them with block ids: "
        f"{plural(tokens, 'token')} in blocks of {result.block_size}."
    )
    if as_json:
        counts = {"requests": result.num_requests, "with_block_ids": with_ids, "tokens": tokens}
        lacking = result.quality.coerced.get("block_ids", {})
        print_json({"out": out, "block_size": result.block_size, **counts, "without_block_ids": lacking})
