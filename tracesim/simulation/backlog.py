"""Whether a fleet keeps up with its arrivals.

A backlog is a stretch of one replica's requests in which each arrives before the one ahead is admitted, and
in which the wait grows long. Every load has short ones, so only its length tells overload from a burst.
"""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from analysis.cache.blocks import Array

_LONG_WAIT_S = 1.0
_FEWEST = 10  # requests in a backlog
# The share of a replica's requests, and of the time of its arrivals, that makes a backlog an overload:
_UNCLEARED = 0.2  # if the last arrival still meets it
_CLEARED = 0.5


@dataclass(frozen=True)
class Backlogs:
    overloaded: int = 0  # replicas
    share: float = 0.0  # of all requests
    longest_s: float = 0.0
    longest_wait_s: float = 0.0


def backlogs(replica: Array, sent_s: Array, ready_s: Array, queue_s: Array) -> Backlogs:
    """The arrays go by request, in the order sent. `ready_s` is when the scheduler could first see it."""
    rows = pl.LazyFrame({"replica": replica, "sent": sent_s, "ready": ready_s, "queue": queue_s})
    sent, admitted = pl.col("sent"), pl.col("ready") + pl.col("queue")
    fresh = (sent > admitted.shift().over("replica")).fill_null(True)
    stretches = (
        rows.group_by("replica", fresh.cum_sum().over("replica").alias("number"))
        .agg(pl.len(), first=sent.min(), last=sent.max(), wait=(admitted - sent).max())
        .with_columns(span=pl.col("last") - pl.col("first"))
    )
    whole_s = (pl.col("last").max() - pl.col("first").min()).over("replica")
    least = (
        pl.when(pl.col("number") == pl.col("number").max().over("replica"))
        .then(_UNCLEARED)
        .otherwise(_CLEARED)
    )
    lasting = (pl.col("len") >= least * pl.col("len").sum().over("replica")) & (
        pl.col("span") >= least * whole_s
    )
    found = stretches.with_columns(lasting=lasting).filter(
        pl.col("len") >= _FEWEST, pl.col("wait") > _LONG_WAIT_S
    )
    totals = found.select(
        overloaded=pl.col("replica").filter("lasting").n_unique(),
        share=pl.col("len").sum() / len(sent_s),
        longest_s=pl.col("span").max(),
        longest_wait_s=pl.col("wait").max(),
    )
    return Backlogs(**totals.fill_null(0).collect().row(0, named=True))
