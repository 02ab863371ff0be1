"""Join the plan and the journal into requests.parquet, a batch at a time, so that memory stays flat."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from replay.planning.bodies import Prompts
from replay.planning.plan import Plan, Row, rows_of
from replay.prompts.constraints import Verdict
from replay.prompts.text import Count
from replay.results.audit import Audit, usual_offset
from replay.results.prediction import Predictor
from replay.store.records import History, Result
from traceio.common.atomic import replacing
from traceio.common.display import mask_model, progress

_BATCHES_A_GROUP = 16
_MEASURED = {
    "error": pl.String,
    "fault": pl.String,
    "http_status": pl.Int64,
    "real_input": pl.Int64,
    "real_output": pl.Int64,
    "real_cached": pl.Int64,
    "finish_reason": pl.String,
    "part": pl.Int64,
    "sent_s": pl.Float64,
    "lag_ms": pl.Float64,
    "ttft_ms": pl.Float64,
    "tpot_ms": pl.Float64,
    "latency_ms": pl.Float64,
    "text": pl.String,
    "reasoning": pl.String,
    "predicted_cached": pl.Int64,
    "template_overhead": pl.Int64,
    "drift": pl.Int64,
    "complete": pl.Boolean,
    "valid": pl.Boolean,
    "captures": pl.String,
}
COLUMNS = (
    *("id", "source_row", "model", "status", "error", "fault", "http_status", "cause"),
    *("reported_input", "sent_input", "real_input", "template_overhead", "drift"),
    *(
        "reported_output",
        "requested_output",
        "real_output",
        "finish_reason",
        "predicted_cached",
        "real_cached",
    ),
    *("part", "planned_s", "sent_s", "lag_ms", "ttft_ms", "tpot_ms", "latency_ms", "traced_latency_ms"),
    *("max_gap_ms", "gaps_ms", "text", "reasoning", "complete", "valid", "captures"),
)


class Results:
    """After `write`, `audit`, `predictor` and `gaps` hold the totals that the table cannot give back."""

    def __init__(self, plan: Plan, prompts: Prompts, history: History) -> None:
        self._plan, self._prompts, self._history = plan, prompts, history
        facts, lengths = plan.facts, plan.workload.lengths
        offsets = pl.when(pl.col("skip").is_null() & ~pl.col("own_prompt")).then("trace_offset")
        self.audit = Audit(usual_offset(lengths.select(offsets).to_series()), facts["context"])
        shares = prompts.as_chat or facts["without_block_ids"] < facts["requests"]
        self.predictor = Predictor(history, shares)
        self.gaps = pl.DataFrame(schema={"us": pl.Int64, "count": pl.Int64})  # how often each length occurred
        self._part_starts = [0.0, *itertools.accumulate(part.duration_s for part in history.parts)]

    def write(self, path: Path) -> None:
        import pyarrow.parquet as pq

        with replacing(path) as temporary, progress("Comparing", len(self._plan.columns)) as advance:
            tables = (self._table(group).to_arrow() for group in self._groups())
            first = next(tables)
            with pq.ParquetWriter(temporary, first.schema, compression="zstd") as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
                    advance(len(table))

    def _groups(self) -> Iterator[pl.DataFrame]:
        batches = self._plan.batches()
        while group := list(itertools.islice(batches, _BATCHES_A_GROUP)):
            yield pl.concat(group, rechunk=True)

    def _table(self, planned: pl.DataFrame) -> pl.DataFrame:
        measured, gaps, sizes = [], array("q"), []
        results = self._history.results(planned["number"].to_numpy())
        for row, skip, result in zip(rows_of(planned), planned["skip"].to_list(), results, strict=True):
            measured.append((None,) * len(_MEASURED) if skip else self._measure(row, result))
            streamed = result.gaps_us if result and not result.error and result.first_s is not None else None
            gaps.fromlist(streamed or [])
            sizes.append(None if streamed is None else len(streamed))
        gaps_us = np.asarray(gaps, np.int64)
        self._count_gaps(gaps_us)
        gaps_ms = _lists(gaps_us / 1000, sizes)

        c = pl.col
        sent, models = c("part").is_not_null(), planned["model"].drop_nulls().unique()
        status = (
            pl.when(c("skip").is_not_null())
            .then(pl.lit("skipped"))
            .when(~sent)
            .then(pl.lit("pending"))
            .when(c("error").is_null())
            .then(pl.lit("ok"))
            .otherwise(pl.lit("failed"))
        )
        rows = planned.hstack(pl.DataFrame(measured, _MEASURED, orient="row")).with_columns(
            status=status,
            model=c("model").replace({name: mask_model(name) for name in models})
            if len(models)
            else c("model"),
            reported_input="input_tokens",
            reported_output="output_tokens",
            sent_input=pl.when(sent).then(
                c("length") + c("template_overhead").fill_null(0) + c("drift").fill_null(0)
            ),
            traced_latency_ms=c("latency_s") * 1000,
            max_gap_ms=gaps_ms.list.max(),
            gaps_ms=gaps_ms.cast(pl.List(pl.Float32)),
        )
        return rows.with_columns(cause=c("skip").cast(pl.String).fill_null(self.audit.add(rows))).select(
            COLUMNS
        )

    def _measure(self, row: Row, result: Result | None) -> tuple[Any, ...]:
        """The values of `_MEASURED`, in its order."""
        written = result is not None and self._prompts.as_chat and row.body is None
        count = self._prompts.count(row) if written else Count()
        predicted = self.predictor.predict(row.number, result, lambda: count.ids or self._prompts.ids(row))
        if result is None:
            return (None,) * len(_MEASURED)
        verdict = Verdict()
        if result.error is None and (constraint := self._prompts.constraint(row)):
            verdict = constraint.check(result.text, result.finish_reason)
        part = int(self._history.part[row.number])
        return (
            *(result.error, result.fault, result.http_status),
            *(result.prompt_tokens, result.completion_tokens, result.cached_tokens, result.finish_reason),
            *(part, self._part_starts[part] + result.sent_s if result.timed else None, *_timings_ms(result)),
            *(result.text, result.reasoning, predicted, count.template_overhead, count.drift, *verdict),
        )

    def _count_gaps(self, gaps_us: np.ndarray) -> None:
        lengths, counts = np.unique(gaps_us, return_counts=True)
        seen = pl.DataFrame({"us": lengths, "count": counts}, self.gaps.schema)
        self.gaps = pl.concat([self.gaps, seen]).group_by("us").sum()


def _timings_ms(result: Result) -> tuple[float | None, ...]:
    """Lag, TTFT, TPOT and latency. A failed request has a lag only."""
    lag = None if result.due_s is None else (result.sent_s - result.due_s) * 1000
    if result.error is not None or not result.timed:
        return lag, None, None, None
    ttft = tpot = None
    if result.first_s is not None and result.last_s is not None:
        ttft = (result.first_s - result.sent_s) * 1000
        if (result.completion_tokens or 0) > 1:
            tpot = (result.last_s - result.first_s) * 1000 / ((result.completion_tokens or 0) - 1)
    return lag, ttft, tpot, (result.end_s - result.sent_s) * 1000


def _lists(values: np.ndarray, sizes: list[int | None]) -> pl.Series:
    """Cut `values` into one list a row, without making a Series of each."""
    import pyarrow as pa

    offsets = pl.Series([0, *sizes], dtype=pl.Int64).fill_null(0).cum_sum().to_arrow()
    missing = pl.Series([size is None for size in sizes]).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, pl.Series(values).to_arrow(), mask=missing))
