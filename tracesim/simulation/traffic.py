"""A replay's plan as the simulator takes it: lengths, send times, and which prompts share a prefix."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np
import polars as pl

from analysis.cache.blocks import Array, Blocks, flatten
from analysis.cache.tree import build_tree, number_blocks
from analysis.routing.rules import session_keys
from replay.planning.bodies import Prompts
from replay.planning.choose import Skip
from replay.planning.plan import Plan, Row, rows_of
from replay.planning.settings import Settings
from replay.planning.workload import Workload
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.text.blocks import block_hashes
from tracesim.engine.state import NONE
from tracesim.engine.traffic import Traffic


def settle_lengths(workload: Workload, settings: Settings) -> list[str]:
    """Only a server finds the lengths that a row with its own prompt leaves open. Gives notes on those."""
    usable, output = pl.col("skip").is_null(), pl.col("output_tokens").fill_null(0) > 0
    limited = (pl.col("max_tokens").fill_null(0) > 0) | pl.lit(settings.max_output is not None)
    known = pl.coalesce("traced_input", "logged_input")
    lacking = (
        pl.when(known.fill_null(0) <= 0)
        .then(pl.lit("no input length", Skip))
        .when(~output & ~limited)
        .then(pl.lit("no output length", Skip))
    )
    rows = workload.lengths.with_columns(skip=pl.col("skip").fill_null(lacking), constrained=False)
    if rows["skip"].null_count() == 0:
        reasons = ", ".join(f"{reason}: {size:,}" for reason, size in Counter(rows["skip"]).items())
        raise TraceError(
            f"{workload.trace.name}: no row can be simulated ({reasons}). --tokenizer counts a prompt's "
            "text, and --max-output gives a length to outputs that have none."
        )
    uncounted, open_ended = rows.select(
        (usable & pl.col("traced_input").is_null()).sum(), (usable & ~output).sum().alias("open")
    ).row(0)
    workload.lengths = rows.with_columns(traced_input=known)
    notes = {
        f"The text of {plural(uncounted, 'prompt')} could not be tokenised, so each has the trace's length, "
        "and only block ids can give it a hit. --tokenizer takes a Hub name or a folder.": uncounted,
        f"The trace has no output length for {plural(open_ended, 'request')}. Each runs to its limit, so the "
        "load is an upper bound.": open_ended,
    }
    return [text for text, rows in notes.items() if rows]


def traffic_of(plan: Plan, prompts: Prompts, block_size: int, outputs: pl.Series | None = None) -> Traffic:
    """`outputs` has a length for each chosen row that is known better than from the plan."""
    length = pl.col("length") + pl.when("own_prompt").then(0).otherwise(prompts.overhead)
    output = pl.col("requested_output") if outputs is None else pl.coalesce(outputs, "requested_output")
    sent = plan.columns.select(pl.col("planned_s").fill_null(0), length, output.alias("output"), "skip")
    sent_s, lengths, outs, _ = (column.to_numpy() for column in sent.filter(pl.col("skip").is_null()))
    id_tokens = np.full(len(sent_s), prompts.block_size, np.int64)
    if turns := plan.turns:
        sent_s = turns.start_s[turns.session] + turns.traced_s
    numbers: Array = np.zeros(0, np.int32)
    starts = counts = np.zeros(len(sent_s), np.int64)
    if plan.facts.without_block_ids < plan.facts.requests:
        scopes: list[Array] = []
        ids, listed = flatten(_id_lists(plan, prompts, block_size, scopes, id_tokens))
        blocks = Blocks.of(ids, listed.fill_null(0).to_numpy().astype(np.int64), np.concatenate(scopes))
        numbers, starts, counts = number_blocks(blocks, build_tree(blocks))[0], blocks.starts, blocks.lengths
    keys = _session_keys(plan) if plan.facts.sessions else NONE
    return Traffic(sent_s, lengths, outs, numbers, starts, counts, id_tokens, session_keys=keys, turns=turns)


def _session_keys(plan: Plan) -> Array:
    batches = plan.read_again("id", "block_ids", "body")
    return session_keys(pl.concat(rows["session"].filter(rows["skip"].is_null()) for rows in batches))


def _id_lists(
    plan: Plan, prompts: Prompts, block_size: int, scopes: list[Array], id_tokens: Array
) -> Iterator[pl.DataFrame]:
    """The sent rows' ids, with text cut into blocks. Fills `scopes` and `id_tokens` on the way."""
    numbers: dict[str | None, int] = defaultdict(count().__next__)
    done = 0
    with progress("Reading prompts", plan.facts.requests) as advance:
        for batch in plan.read_again("id"):
            rows = batch.filter(pl.col("skip").is_null())
            if prompts.as_chat or rows["own_prompt"].any():
                blocks = [_text_blocks(prompts, row, block_size) for row in rows_of(rows)]
                text = pl.Series(blocks, dtype=pl.List(pl.Int64))
                id_tokens[done:][: len(rows)][text.is_not_null().to_numpy()] = block_size
                rows = rows.with_columns(
                    block_ids=pl.coalesce(text, "block_ids"),
                    namespace=pl.when(text.is_null()).then("namespace"),
                )
            names = rows["namespace"]
            known = {name: numbers[name] for name in names.unique(maintain_order=True)}
            scopes.append(names.replace_strict(known, return_dtype=pl.Int32).to_numpy())
            done += len(rows)
            advance(len(rows))
            yield rows


def _text_blocks(prompts: Prompts, row: Row, size: int) -> list[int] | None:
    """A 64-bit hash of each whole block of a prompt that is sent as text."""
    try:
        tokens = prompts.ids(row) if row.body is not None or prompts.as_chat else None
    except TraceError:
        return None  # `settle_lengths` has counted it
    if tokens is None:
        return None
    return block_hashes(tokens, size)[: len(tokens) // size].tolist()
