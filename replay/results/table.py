"""requests.parquet: its columns, and writing it a batch at a time, so that memory stays flat."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from replay.results.audit import SIZING, Audit
from replay.results.facts import RunFacts
from traceio.common.atomic import replacing
from traceio.common.display import progress
from traceio.trace import Trace

COLUMNS: dict[str, Any] = {
    "id": pl.String,
    "source_row": pl.Int64,
    **dict.fromkeys(("model", "status", "error", "fault"), pl.String),
    "http_status": pl.Int64,
    "cause": pl.String,
    **dict.fromkeys(("reported_input", "sent_input", "real_input", "template_overhead", "drift"), pl.Int64),
    **dict.fromkeys(("reported_output", "requested_output", "real_output"), pl.Int64),
    "finish_reason": pl.String,
    **dict.fromkeys(("predicted_cached", "real_cached", "part"), pl.Int64),
    **dict.fromkeys(("planned_s", "sent_s", "lag_ms", "ttft_ms", "tpot_ms", "latency_ms"), pl.Float64),
    **dict.fromkeys(("traced_latency_ms", "max_gap_ms"), pl.Float64),
    "gaps_ms": pl.List(pl.Float32),
    **dict.fromkeys(("text", "reasoning"), pl.String),
    **dict.fromkeys(("complete", "valid"), pl.Boolean),
    "captures": pl.String,
    "replica": pl.Int64,
}
_EACH_ITS_OWN = re.compile("id|source_row|.*_m?s")


def planned_columns(batch: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """What one of `Plan.batches` settles of the table. A row that is not skipped is pending."""
    masks = {name: trace._shown_model(name) for name in batch["model"].drop_nulls().unique()}
    return batch.select(
        *("id", "source_row", "planned_s", "requested_output", *SIZING),
        *(("session", "session_number", "turn") if "turn" in batch.columns else ()),
        model=pl.col("model").replace(masks) if masks else "model",
        status=pl.when(pl.col("skip").is_null()).then(pl.lit("pending")).otherwise(pl.lit("skipped")),
        cause=pl.col("skip").cast(pl.String),
        reported_input="input_tokens",
        reported_output="output_tokens",
        traced_latency_ms=pl.col("latency_s") * 1000,
    )


class TableWriter:
    """After `write`, `audit` and `gaps` hold the totals of what the file leaves out or rounds."""

    def __init__(self, facts: RunFacts) -> None:
        self._rows = facts.plan.rows
        self.audit = Audit(facts.trace_offset, facts.plan.context, served=facts.simulation is None)
        self.gaps = pl.DataFrame(schema={"ms": pl.Float64, "count": pl.Int64})  # how often each occurred
        self.gaps = self.gaps if facts.gaps is None else facts.gaps

    def write(self, path: Path, batches: Iterable[pl.DataFrame]) -> None:
        import pyarrow.parquet as pq

        with replacing(path) as temporary, progress("Comparing", self._rows) as advance:
            tables = (self._completed(batch).to_arrow() for batch in batches)
            first = next(tables)
            # A dictionary of values that never repeat only costs time and room.
            repetitive = [name for name in first.column_names if not _EACH_ITS_OWN.fullmatch(name)]
            with pq.ParquetWriter(
                temporary, first.schema, compression="zstd", use_dictionary=repetitive
            ) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
                    advance(len(table))

    def _completed(self, batch: pl.DataFrame) -> pl.DataFrame:
        given = batch.columns
        rows = batch.with_columns(**{name: None for name in COLUMNS if name not in given})
        gaps_ms = rows["gaps_ms"].cast(pl.List(pl.Float64))
        self._count_gaps(gaps_ms)
        rows = rows.cast(pl.Schema(COLUMNS))
        rows = rows.with_columns(**{name: SIZING[name] for name in SIZING if name not in given})
        causes = pl.col("cause").fill_null(self.audit.add(rows))
        rows = rows.with_columns(cause=causes, max_gap_ms=pl.coalesce(gaps_ms.list.max(), "max_gap_ms"))
        return rows.select(*COLUMNS, pl.exclude(*COLUMNS, *SIZING))

    def _count_gaps(self, gaps_ms: pl.Series) -> None:
        if gaps_ms.null_count() == len(gaps_ms):
            return
        # To the microsecond, which bounds the number of lengths.
        gaps_us = np.rint(pl.Series(gaps_ms.to_arrow().flatten()).to_numpy() * 1000)
        lengths_us, counts = np.unique(gaps_us, return_counts=True)
        seen = pl.DataFrame({"ms": lengths_us / 1000, "count": counts}, self.gaps.schema)
        self.gaps = pl.concat([self.gaps, seen]).group_by("ms").sum()
