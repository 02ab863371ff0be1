"""Any trace as Mooncake JSON lines, the format that AIPerf and `vllm bench serve` replay."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from traceio import scopes
from traceio.common.atomic import replacing
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.export.chain import Chain
from traceio.formats.mooncake import MOONCAKE_BLOCK_SIZE
from traceio.trace import Trace
from traceio.values import blockcounts


@dataclass
class Exported:
    block_size: int
    rows: int = 0
    without_ids: int = 0  # rows that got ids of their own, and so share nothing
    duration_s: float = 0.0
    left_out: Counter[str] = field(default_factory=Counter)


def export_mooncake(trace: Trace, out: Path) -> Exported:
    """Write the requests that succeeded and have both lengths, in arrival order, timed from the first."""
    result = Exported(trace.block_size or MOONCAKE_BLOCK_SIZE)
    length = pl.coalesce("token_count", "input_tokens")
    reason = (
        pl.when(~pl.col("ok"))
        .then(pl.lit("failed"))
        .when(length.fill_null(0) <= 0)
        .then(pl.lit("with no input length"))
        .when(pl.col("output_tokens").fill_null(0) <= 0)
        .then(pl.lit("with no output length"))
    )
    columns = ["id", "arrival", "ok", "token_count", "input_tokens", "output_tokens", "block_ids"]
    chain, numbering, start_ns = Chain(), scopes.Numbering(), None
    with (
        replacing(out) as partial,
        partial.open("wb") as file,
        progress("Exporting", trace.num_requests) as advance,
    ):
        for batch in trace.batches([*columns, *scopes.COLUMNS]):
            advance(len(batch))
            result.left_out.update(batch.select(reason.drop_nulls()).to_series())
            rows = batch.filter(reason.is_null()).with_columns(pl.col("arrival").to_physical(), length=length)
            if rows.is_empty():
                continue
            start_ns = rows["arrival"][0] if start_ns is None else start_ns
            rows.select(
                timestamp=(pl.col("arrival") - start_ns + 500_000) // 1_000_000,
                input_length="length",
                output_length="output_tokens",
                hash_ids=_chained(rows, numbering.of(rows), chain, result),
                block_size=result.block_size,
                id="id",
            ).write_ndjson(file)
            result.rows += len(rows)
            result.duration_s = (rows["arrival"][-1] - start_ns) / 1e9
        if not result.rows:
            why = ", ".join(f"{count:,} {reason}" for reason, count in result.left_out.items())
            raise TraceError(
                f"{trace.name} has no request to export ({why}). Mooncake rows need both lengths."
            )
    return result


def _chained(rows: pl.DataFrame, numbers: np.ndarray, chain: Chain, result: Exported) -> pl.Series:
    """One id for each block of each prompt. Blocks that the trace does not list get ids used nowhere else."""
    wanted = blockcounts.needed(rows["length"].to_numpy(), result.block_size)
    lists = rows["block_ids"].fill_null([])
    listed = lists.list.len().to_numpy().astype(np.int64)
    result.without_ids += int((listed == 0).sum())
    ids = lists.to_arrow().flatten().to_numpy()
    offsets = np.concatenate([[0], np.cumsum(wanted)])
    return pl.Series(pa.LargeListArray.from_arrays(offsets, chain.renumber(ids, listed, wanted, numbers)))
