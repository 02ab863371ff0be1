"""Any trace as Mooncake JSON lines, the format that AIPerf and `vllm bench serve` replay."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from traceio import links, scopes
from traceio.common.atomic import replacing
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.formats.mooncake import MOONCAKE_BLOCK_SIZE
from traceio.trace import Trace
from traceio.values import blockcounts
from traceio.values.chain import Chain, flat, nested


def export_mooncake(trace: Trace, out: Path) -> None:
    """Write the requests that succeeded and have both lengths, in arrival order, timed from the first."""
    refuse_source(trace.files, out)
    block_size = trace.block_size or MOONCAKE_BLOCK_SIZE
    left_out: Counter[str] = Counter()
    written = without_ids = 0
    length = pl.coalesce("token_count", "input_tokens")
    reason = (
        pl.when(~pl.col("ok"))
        .then(pl.lit("failed"))
        .when(length.fill_null(0) <= 0)
        .then(pl.lit("with no input length"))
        .when(pl.col("output_tokens").fill_null(0) <= 0)
        .then(pl.lit("with no output length"))
    )
    columns = ["arrival", "ok", "token_count", "input_tokens", "output_tokens", "block_ids"]
    # Under our names, which other tools pass over: given `session_id`, AIPerf adds earlier turns to a prompt.
    filled = trace.requests.select(pl.col("session", "after", "think_s").count()).collect()
    names = {name: pl.col(name) for name in ("id", *(column.name for column in filled if column.item()))}
    if "session" in names:
        names["session"] = links.labels_in_one_scope(trace.requests)
    if _files_share_ids(trace):
        names["id"] = pl.format("{}:{}", "source_file", "id")
        if "after" in names:
            after = pl.format(
                "{}:{}", "source_file", pl.col("after").explode(empty_as_null=False)
            ).drop_nulls()
            names["after"] = after.implode().over(pl.int_range(pl.len()))
    chain, numbering, start_ns = Chain(), scopes.Numbering(), None
    with (
        replacing(out) as partial,
        partial.open("wb") as file,
        progress("Exporting", trace.num_requests) as advance,
    ):
        for batch in trace.batches([*columns, *names, *scopes.COLUMNS]):
            advance(len(batch))
            left_out.update(batch.select(reason.drop_nulls()).to_series())
            rows = batch.filter(reason.is_null()).with_columns(pl.col("arrival").to_physical(), length=length)
            if rows.is_empty():
                continue
            start_ns = rows["arrival"][0] if start_ns is None else start_ns
            rows.select(
                timestamp=(pl.col("arrival") - start_ns + 500_000) // 1_000_000,
                input_length="length",
                output_length="output_tokens",
                hash_ids=_chained(rows, numbering.of(rows), chain, block_size),
                block_size=block_size,
                **names,
            ).write_ndjson(file)
            written += len(rows)
            without_ids += rows.filter(pl.col("block_ids").list.len().fill_null(0) == 0).height
            duration_s = (rows["arrival"][-1] - start_ns) / 1e9
        why = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        if not written:
            raise TraceError(
                f"{trace.name} has no request to export ({why}). Mooncake rows need both lengths."
            )
    note(f"Wrote {written:,} requests over {duration_s:,.1f} s to {out}.")
    if trace.derived:
        note("The format has no place to say that the trace is derived. Say so wherever you use the file.")
    if left_out:
        note(f"Left out {why}.")
    if trace.quality.duplicates:
        note(f"The source's {trace.quality.duplicates:,} duplicate rows are left out; see --keep-duplicates.")
    if without_ids:
        note(f"{without_ids:,} requests have no block ids, and got prompts that share nothing.")
    if duration_s > 3600:
        note("Replaying it takes that long, idle gaps included. --since and --until choose a window.")
    note(
        f"AIPerf needs --isl-block-size {block_size}. vllm bench serve needs "
        f"--timed-trace-chunk-hash-size {block_size} --timed-trace-sec-multiplier 0.001."
    )


def _files_share_ids(trace: Trace) -> bool:
    """Ids that each file counts from its own start would make different requests duplicates in one file."""
    if not trace.relative_clock or not trace.requests.select(pl.max("source_file")).collect().item():
        return False
    files = trace.requests.group_by("id").agg(pl.col("source_file").n_unique())
    return files.select((pl.col("source_file") > 1).any()).collect().item()


def _chained(rows: pl.DataFrame, numbers: np.ndarray, chain: Chain, block_size: int) -> pl.Series:
    """One id for each block of each prompt. Blocks that the trace does not list get ids used nowhere else."""
    wanted = blockcounts.needed(rows["length"].to_numpy(), block_size)
    lists = rows["block_ids"].fill_null([])
    listed = lists.list.len().to_numpy().astype(np.int64)
    return nested(chain.renumber(flat(lists), listed, wanted, numbers), wanted)
