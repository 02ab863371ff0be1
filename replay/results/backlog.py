"""Whether a fleet keeps up with its arrivals.

A backlog is a stretch of one replica's requests in which each arrives before the one ahead is admitted, and
in which the wait grows long. Every load has short ones, so only its length tells overload from a burst.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from replay.store.summary import Queueing

_LONG_WAIT_S = 1.0
_FEWEST = 10  # requests in a backlog
# The share of a replica's requests, and of the time of its arrivals, that makes a backlog an overload:
_UNCLEARED = 0.2  # if the last arrival still meets it
_CLEARED = 0.5
_GROWTH = 2  # of the median wait, from the first third of those that waited to a later one


@dataclass(frozen=True)
class Backlogs:
    overloaded: int = 0  # replicas
    share: float = 0.0  # of all requests
    longest_s: float = 0.0
    longest_wait_s: float = 0.0


def backlogs(
    replica: Array, sent_s: Array, ready_s: Array, queue_s: Array, crowded: Array | bool = False
) -> Backlogs:
    """The arrays go by request, in the order sent. `ready_s` is when the scheduler could first see it.

    A request that is `crowded` met a queue, even if the one ahead of it had left.
    """
    rows = pl.LazyFrame({"replica": replica, "sent": sent_s, "ready": ready_s, "queue": queue_s})
    rows = rows.with_columns(crowded=crowded)
    sent, admitted = pl.col("sent"), pl.col("ready") + pl.col("queue")
    fresh = (sent > admitted.shift().over("replica")).fill_null(True) & ~pl.col("crowded")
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


def queueing(rows: pl.LazyFrame, speed: float | None) -> Queueing | None:
    """Of a real run, whose queue shows only in TTFT. `speed` is what the client's watch found, if anything.

    A wait counts where it is well above the server's shortest, as a prompt takes time with no queue too.
    """
    times = rows.select("sent_s", pl.col("replica", "part").fill_null(0), wait=pl.col("ttft_ms") / 1000)
    times, wait = times.drop_nulls(), pl.col("wait")
    spans = times.group_by("replica", "part").agg(least=wait.min(), most=wait.max(), requests=pl.len())
    servers = spans.collect(engine="streaming")
    if not (total := int(servers["requests"].sum())):
        return None
    overloaded, joined, queued = False, 0.0, 0
    # One at a time, and only those with a queue, which spares the memory of a long run.
    for replica, part, least, _, size in servers.filter(
        pl.col("most") - pl.col("least") > _LONG_WAIT_S
    ).rows():
        queue = pl.when(wait - least > _LONG_WAIT_S).then(wait - least).otherwise(0.0)
        own = (
            times.filter(replica=replica, part=part).select("sent_s", queue=queue).collect(engine="streaming")
        )
        sent_s, queue_s = (column.to_numpy() for column in own.sort("sent_s", maintain_order=True))
        found = backlogs(np.zeros(size, np.int8), sent_s, sent_s, queue_s, _crowded(sent_s, queue_s))
        overloaded |= bool(found.overloaded)
        joined += found.share * size
        queued += int(np.count_nonzero(queue_s))
    share = (joined or (queued if speed else 0)) / total
    # Requests that timed out have no TTFT, and were the longest waits.
    timed_out = rows.select((pl.col("fault") == "timeout").any()).collect(engine="streaming").item()
    overloaded |= bool(speed and timed_out)
    # No speed is sure to spread out a burst, so only a queue that lasts gets one.
    return Queueing(overloaded, share, speed if overloaded else None)


def _crowded(sent_s: Array, queue_s: Array) -> Array | bool:
    """The requests that arrived while many waited. It finds the queue of a server that lets some go first.

    Long prompts keep many waiting with no queue too, so this counts only where the waits grow.
    """
    waits = queue_s[queue_s > 0]
    if len(waits) < _FEWEST:
        return False
    first, *later = map(np.median, np.array_split(waits, 3))
    if max(later) < _GROWTH * first:
        return False
    came, left = (np.searchsorted(np.sort(times), sent_s, "right") for times in (sent_s, sent_s + queue_s))
    return came - left > _FEWEST
