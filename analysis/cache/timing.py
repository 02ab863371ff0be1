"""Tables on when blocks come back: time to reuse, time to live and the working set."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from analysis.cache.curve import running
from analysis.cache.demand import Demand, share
from analysis.cache.sizes import Units
from analysis.core.distribution import weighted_quantiles
from analysis.core.measures import NS, count
from analysis.core.rows import By, Kept, Rows
from analysis.core.table import Table
from traceio.common.errors import TraceError

USUAL_TTLS_S = (1, 10, 60, 300, 1800, 3600, 6 * 3600, 86400, 7 * 86400)


class Gaps:
    """Prefix hits in order of the time since their block was last used."""

    def __init__(self, demand: Demand) -> None:
        runs = demand.runs
        gaps = demand.arrivals_ns[runs["request"]] - demand.arrivals_ns[runs["owner"]]
        order = np.argsort(gaps)
        self.ns: Array = gaps[order]
        self.hits, self.padding = (
            running(runs["length"][order]),
            running(demand.run_padding(demand.runs)[order]),
        )


def time_to_reuse(demand: Demand, gaps: Gaps) -> Table:
    hits = int(gaps.hits[-1])
    names = ["mean_s", "p50_s", "p90_s", "p95_s", "p99_s", "max_s"]
    values: Sequence[float | None] = [None] * len(names)
    if hits:
        seconds, counts = gaps.ns / NS, np.diff(gaps.hits)
        shares = [Fraction(percent, 100) for percent in (50, 90, 95, 99, 100)]
        values = [float(np.average(seconds, weights=counts)), *weighted_quantiles(seconds, counts, shares)]
    frame = pl.DataFrame([values], schema=dict.fromkeys(names, pl.Float64), orient="row")
    title = "Time from a block's last use to its prefix hit"
    frame = frame.select(pl.lit(hits, pl.Int64).alias("hits"), pl.all())
    return demand.table(frame, "time_to_reuse", title, kept=_timed(demand))


def ttl(demand: Demand, gaps: Gaps, seconds: Sequence[float]) -> Table:
    for value in seconds:
        if not isinstance(value, Real) or not value >= 0:
            raise TraceError(f"A time to live is 0 or more seconds, not {value!r}.")
    limits = np.array([round(min(value * NS, 2**63 - 1)) for value in seconds], np.int64)
    # A parent is used whenever its child is, so what has not expired is always a leading run.
    alive = np.searchsorted(gaps.ns, limits, "right")
    rates = demand.rates(gaps.hits[alive], gaps.hits[alive] * demand.block_size - gaps.padding[alive])
    columns: dict[str, object] = {
        "ttl_s": pl.Series([float(value) for value in seconds], dtype=pl.Float64),
        **rates,
        "of_ceiling": share(rates["hits"], int(gaps.hits[-1])),
    }
    note = "Capacity is unbounded and every use renews a block."
    return demand.table(columns, "ttl", "Hits by time to live", note, kept=_timed(demand))


def _timed(demand: Demand) -> Kept:
    """With no times every gap is 0, and the shortest time to live would seem to give every hit."""
    return demand.grouped(None, None, Rows.of(demand.trace).timed)


def working_set(demand: Demand, units: Units, period: By) -> Table:
    new = demand.blocks.lengths - demand.tree.hits
    kept = demand.grouped(
        pl.DataFrame({"blocks": demand.blocks.lengths, "new": new, "seen": new.cumsum()}), period
    )
    if kept.rows.series or not kept.rows.period:
        raise TraceError(f"The working set is counted per period, such as hour or day, not per {period!r}.")
    # A block counts once in a period: a hit adds nothing if its last use lies in the same period.
    rows = kept.frame.select("period", "blocks", "new", "seen").collect()
    periods = np.concatenate([np.full(demand.warmup, -1), rows["period"].rle_id().to_numpy()])
    runs = demand.runs if kept.used else demand.runs[:0]
    period_of = periods[runs["request"]]
    lengths = np.where(period_of == periods[runs["owner"]], runs["length"], 0)
    again = np.bincount(period_of, lengths, periods.max(initial=-1) + 1).astype(np.int64)
    sums = rows.group_by("period", maintain_order=True).agg(
        count(), pl.col("blocks").sum(), new_blocks=pl.col("new").sum(), distinct_so_far=pl.col("seen").last()
    )
    frame = sums.with_columns(**units.columns("working_set", sums["blocks"] - pl.Series(again)))
    note = "These are the distinct prefix blocks used in a period. Periods with no request are left out."
    return demand.table(
        frame, "working_set", units.titled("Working set"), note, demand.sizing_note, kept=kept
    )
