"""The one table that every format becomes, and the record of how its rows were counted."""

from __future__ import annotations

from dataclasses import dataclass, field

import polars as pl

# Unknown values are null. A column that the format lacks is all null.
SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "source_row": pl.Int64(),  # position among the source's rows, from 0, counted on across files
        "source_file": pl.Int32(),  # which of several files, from 0
        "arrival": pl.Datetime("ns", "UTC"),
        "latency_s": pl.Float64(),
        "model": pl.String(),
        "ok": pl.Boolean(),
        "input_tokens": pl.Int64(),
        "output_tokens": pl.Int64(),
        "token_count": pl.Int64(),
        "block_ids": pl.List(pl.Int64()),
        "reused_buckets": pl.Int64(),  # the publisher's own prefix reuse, in the SwissAI reuse files
        "temperature": pl.Float64(),
        "top_p": pl.Float64(),
        "frequency_penalty": pl.Float64(),
        "presence_penalty": pl.Float64(),
        "seed": pl.Int64(),
        "max_tokens": pl.Int64(),
        "body": pl.String(),  # the request as JSON text, where a row holds `messages` or `prompt`
    }
)


@dataclass(frozen=True)
class Quality:
    """What reading found in the whole source. `read = used + duplicates + skipped`."""

    read: int
    used: int
    duplicates: int = 0
    skip_reasons: dict[str, int] = field(default_factory=dict)

    @property
    def skipped(self) -> int:
        return sum(self.skip_reasons.values())


@dataclass(frozen=True, eq=False)
class Trace:
    """Requests in arrival order, ties in file order."""

    requests: pl.LazyFrame
    quality: Quality
    name: str = "trace"
    format: str = "table"
    block_size: int | None = None  # None where the trace has no block ids
    relative_clock: bool = False  # arrivals count from the epoch, so dates and weekdays mean nothing
    timed: bool = True  # false for prompts that come with no times; every arrival is then the epoch
    synthetic: bool = False
