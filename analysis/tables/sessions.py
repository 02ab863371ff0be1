"""Conversations and agent runs: their turns, the waits between them, and how the context grows."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from analysis.core import labels
from analysis.core.distribution import cdf, log_bins
from analysis.core.measures import ARRIVAL, NS, count, percentiles, seconds, total
from analysis.core.rows import INPUT, SESSION, By, Groups, Kept, Rows, Tables, choose, keys_of
from analysis.core.several import Traces, each
from analysis.core.table import Table
from traceio import links
from traceio.trace import Trace

_OF_SESSIONS = ("turns", "duration_s", "peak_input_tokens")
_OF_TURNS = ("think_s", "gap_s", "growth_tokens")
_READ = "source_row source_file arrival latency_s model ok input_tokens output_tokens session user think_s"
_INPUT = pl.col("input_tokens")


def sessions(
    trace: Traces, by: By = None, *, table: str = "percentiles", groups: Groups | None = None
) -> Table:
    """One table on sessions. Every request of a session is a turn, a failed one too.

    by, groups: as for `latency`. A whole session counts in the group of its first request.
    table: "percentiles", "each", "turns_cdf", "think_cdf" or "by_turn".
    """
    make = choose(TABLES, table)

    def of(one: Trace, by: By) -> Table:
        Rows.of(one)  # refuses what is not a Trace
        keys = [key for key in keys_of(by) if (key, table) != ("session", "each")]
        return make(Rows.of(with_turns(one), keys, groups))

    return each(trace, by, of)


def with_turns(trace: Trace) -> Trace:
    """The trace with each measure as a column. Those of a whole session stand on its first request."""
    if "_first" in trace.requests.collect_schema():
        return trace
    rows = trace.requests.select(
        *_READ.split(), *map(labels.keyed, trace.kept), linked=pl.col("after").is_not_null()
    ).collect()
    rows = rows.with_row_index("_at").with_columns(
        _first=pl.col("_at").min().over("session"), _label="session"
    )
    rows = rows.sort("_first", "_at")
    place, follows = pl.int_range(pl.len()), pl.col("_first") != pl.col("_at")
    end = ARRIVAL + (pl.col("latency_s") * NS).round().cast(pl.Int64, strict=False)
    before = {"_start": ARRIVAL, "_end": end, "_input": _INPUT}

    rows = rows.join(
        _awaited(trace, rows.select("source_row", "_first", **before)),
        "source_row",
        "left",
        maintain_order="left",
    )
    rows = rows.with_columns(
        pl.when("linked").then(name).when(follows).then(value.shift()) for name, value in before.items()
    )
    think = seconds(ARRIVAL - pl.col("_end"))
    span = pl.max_horizontal(ARRIVAL, end).max() - ARRIVAL.min()
    whole = rows.group_by("_first").agg(
        count("turns"),
        seconds(span).alias("duration_s"),
        _INPUT.max().alias("peak_input_tokens"),
        total(_INPUT).alias("_inputs"),
        total(pl.col("output_tokens")).alias("_outputs"),
    )
    rows = rows.with_columns(
        turn=place - pl.when(~follows).then(place).forward_fill() + 1,
        think_s=pl.coalesce("think_s", pl.when((think >= 0) & trace.timed).then(think)),
        gap_s=seconds(ARRIVAL - pl.col("_start")),
        growth_tokens=_INPUT - pl.col("_input"),
    ).join(whole, left_on="_at", right_on="_first", how="left")
    if not trace.timed:
        rows = rows.with_columns(pl.lit(None, pl.Float64).alias(name) for name in ("gap_s", "duration_s"))
    return replace(trace, requests=rows.sort("_at").lazy())


def _awaited(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """For a request with links: their last arrival and end, and their longest prompt of its own session."""
    pairs = links.waits(trace.requests).join(rows, left_on="after_row", right_on="source_row")
    pairs = pairs.join(rows.select("source_row", _own="_first"), "source_row")
    end = pl.col("_end")
    return pairs.group_by("source_row").agg(
        pl.max("_start"),
        pl.when(end.null_count() == 0).then(end.max()).alias("_end"),
        pl.when(pl.col("_first") == pl.col("_own")).then("_input").max(),
    )


def _table(kept: Kept, result: pl.LazyFrame | pl.DataFrame, name: str, title: str, note: str = "") -> Table:
    trace = kept.rows.trace
    spread = trace.requests.drop_nulls("session").group_by("_first").agg(pl.col("source_file").n_unique())
    if joined := spread.select((pl.col("source_file") > 1).sum()).collect().item():
        note += f" Sessions whose label occurs in several files, and that count as one each: {joined:,}."
    if trace.selection:
        note += " Only selected requests count as turns."
    return kept.table(result, f"sessions.{name}", title, note)


def _percentiles(rows: Rows) -> Table:
    kept = rows.keep(SESSION)
    parts = (
        kept.aggregate(*percentiles(pl.col(measure).cast(pl.Float64))).select(
            pl.lit(measure).alias("measure"), pl.all()
        )
        for measure in (*_OF_SESSIONS, *_OF_TURNS)
    )
    note = (
        "The first three measures count sessions, and the others turns. Since the turn before, think_s runs "
        "from its end, gap_s from its arrival, and growth_tokens is the change in input length."
    )
    return _table(kept, pl.concat(parts), "percentiles", "Sessions", note)


def _each(rows: Rows) -> Table:
    kept = rows.keep(SESSION)
    turns = kept.frame.group_by("_first").agg(
        median_think_s=pl.median("think_s"), median_growth_tokens=pl.median("growth_tokens")
    )
    result = (
        kept.frame.filter(turn=1)
        .join(turns, "_first")
        .sort(-pl.col("turns"), "_first")
        .select(
            *rows.keys,
            pl.col("_label").alias("session"),
            rows.instant(pl.when(rows.trace.timed).then(ARRIVAL)).alias("start"),
            *_OF_SESSIONS,
            pl.col("_inputs").alias("input_tokens"),
            pl.col("_outputs").alias("output_tokens"),
            "median_think_s",
            "median_growth_tokens",
        )
    )
    return _table(kept, result, "each", "Each session")


def _turns_cdf(rows: Rows) -> Table:
    kept = rows.keep(SESSION)
    return _table(kept, cdf(kept.frame.filter(turn=1), "turns", rows.keys), "turns_cdf", "Turns per session")


def _think_cdf(rows: Rows) -> Table:
    kept = rows.keep(SESSION, {"no think time": pl.col("think_s").is_not_null()})
    return _table(kept, cdf(kept.frame, "think_s", rows.keys), "think_cdf", "Think time distribution")


def _by_turn(rows: Rows) -> Table:
    kept = rows.keep(SESSION, INPUT)
    result = kept.aggregate(*percentiles(_INPUT), also=log_bins(pl.col("turn"), "turn", 2))
    note = "Later turns are those of the longer sessions alone."
    return _table(kept, result.sort("turn_from"), "by_turn", "Input length by turn", note)


TABLES: Tables = {
    "percentiles": _percentiles,
    "each": _each,
    "turns_cdf": _turns_cdf,
    "think_cdf": _think_cdf,
    "by_turn": _by_turn,
}
