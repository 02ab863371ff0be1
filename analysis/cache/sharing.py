"""Tables on what requests share when nothing is evicted."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from analysis.cache import buckets
from analysis.cache.demand import Demand, share
from analysis.cache.tree import build_tree
from analysis.core.distribution import log_bins
from analysis.core.measures import count, ratio
from analysis.core.rows import By, listed
from analysis.core.table import Table
from traceio.common.errors import TraceError

_RATES = {
    "bucket_rate": ratio(pl.col("bucket_hits"), pl.col("blocks")),
    "prefix_rate": ratio(pl.col("prefix_hits"), pl.col("blocks")),
    "bucket_token_rate": ratio(pl.col("bucket_hit_tokens"), pl.col("tokens")),
    "prefix_token_rate": ratio(pl.col("prefix_hit_tokens"), pl.col("tokens")),
}


def totals(demand: Demand, by: By) -> Table:
    title = f"Reuse in blocks of {demand.block_size} tokens"
    if is_per_request(by):
        return per_request(demand, demand.reuse.with_columns(**_RATES), "requests", title)
    kept = demand.grouped(demand.reuse, by)
    sums = kept.aggregate(
        count(),
        pl.col([name for name in demand.reuse.columns if name != "repeat"]).sum(),
        pl.col("repeat").sum().cast(pl.Int64).alias("repeat_requests"),
        pl.col("blocks").filter("repeat").sum().alias("repeat_blocks"),
        _RATES["prefix_rate"].mean().alias("mean_request_prefix_rate"),
    )
    return demand.table(sums.with_columns(**_RATES), "totals", title, kept=kept)


def is_per_request(by: By) -> bool:
    return listed(by) == ["request"]


def per_request(demand: Demand, values: pl.DataFrame, name: str, title: str, *notes: str) -> Table:
    return demand.table(demand.labels().hstack(values)[demand.warmup :], name, title, *notes)


def popularity(demand: Demand) -> Table:
    histogram = buckets.popularity(demand.blocks, demand.tree.hits, demand.warmup)
    requests = np.flatnonzero(histogram)
    bins = (
        pl.DataFrame({"requests": requests, "ids": histogram[requests]})
        .group_by(log_bins(pl.col("requests"), "requests"))
        .agg(pl.col("ids").sum(), uses=(pl.col("ids") * pl.col("requests")).sum())
        .sort("requests_from")
    )
    shares = {f"share_of_{name}": share(bins[name], int(bins[name].sum())) for name in ("ids", "uses")}
    note = "A use is one request that holds the id, at any position."
    return demand.table(
        bins.with_columns(**shares), "popularity", "Distinct ids by how many requests hold them", note
    )


def prefixes(demand: Demand, top: int) -> Table:
    # Counts cover the scored requests only, so after a warm-up they need a tree of their own.
    blocks = (
        demand.blocks.take(np.arange(demand.warmup, len(demand.blocks))) if demand.warmup else demand.blocks
    )
    nodes = (build_tree(blocks) if demand.warmup else demand.tree).nodes
    shared = np.flatnonzero(nodes["requests"] > 1)
    lengths = nodes["start"][shared] + nodes["length"][shared] - blocks.starts[nodes["owner"][shared]]
    order = np.lexsort((-lengths, -nodes["requests"][shared]))[:top]
    best, lengths = nodes[shared[order]], lengths[order]
    # A parent has more requests than its child, so it is listed whenever the child is.
    ranks = {node: rank for rank, node in enumerate(shared[order].tolist(), 1)}
    last = best["owner"] + demand.warmup
    labels = demand.labels(last)
    frame = pl.DataFrame(
        {
            "rank": np.arange(1, len(best) + 1),
            "requests": best["requests"].astype(np.int64),
            "blocks": lengths,
            "tokens": np.minimum(lengths * demand.block_size, demand.covered[last]),
            "extends": pl.Series([ranks.get(parent) for parent in best["parent"].tolist()], dtype=pl.Int64),
            "hits": (best["requests"].astype(np.int64) - 1) * best["length"],
            "model": labels["model"],
            "last_source_row": labels["source_row"],
        }
    )
    note = "Hits are those of the blocks that a prefix adds to the one it extends."
    return demand.table(frame, "prefixes", "The most shared prefixes", note)


def duplicates(demand: Demand) -> Table:
    """The totals without and with the rows that were exported twice, over all requests."""
    title = "What the rows exported twice add to reuse"
    lines = [_sums(demand)]
    note = "A warm-up does not apply here." if demand.warmup else ""
    whole = demand.trace.with_duplicates()
    if whole is None:
        raise TraceError(
            f"This copy of {demand.trace.name} no longer holds its duplicates. Read the source file."
        )
    if demand.trace.quality.duplicates:
        lines.append(_sums(Demand.of(whole).at_block_size(demand.block_size)))
    elif demand.trace.requests.select("source_file", "id", "arrival").collect().is_duplicated().any():
        raise TraceError("The duplicates were kept. To compare, read the trace without --keep-duplicates.")
    else:
        lines.append(lines[0])
        note = "No row was dropped as a duplicate when the trace was read."
    without, kept = (line.with_columns(**_RATES) for line in lines)
    frame = pl.concat([without, kept, kept - without])
    frame = frame.select(pl.Series("duplicates", ["dropped", "kept", "difference"]), pl.all())
    return replace(demand, warmup=0).table(frame, "duplicates", title, note)


def _sums(demand: Demand) -> pl.DataFrame:
    return demand.reuse.select(count(), pl.exclude("repeat").sum())


def published(demand: Demand) -> Table:
    """The requests whose prefix reuse differs from the file's own `reused_buckets`.

    The publisher counted every row in file order, so this does too, duplicates included.
    """
    trace, title = demand.trace, "Requests whose prefix reuse differs from the file's reused_buckets"
    if demand.rows["reused_buckets"].is_null().all():
        raise TraceError(f"{trace.name} has no reused_buckets to compare with; SwissAI's reuse files do.")
    if trace.selection:
        raise TraceError("reused_buckets counts every earlier row of the file. Compare with no selection.")
    # A converted file lacks its duplicates. An exact copy adds no prefix, so the other rows still compare.
    if trace.quality.duplicates and (whole := trace.with_duplicates()):
        demand = Demand.of(whole)
    if demand.rows["source_row"].is_sorted():
        hits = demand.tree.hits
    else:
        order = np.argsort(demand.rows["source_row"].to_numpy())
        hits = np.empty(len(order), np.int64)
        hits[order] = build_tree(demand.blocks.take(order)).hits

    theirs = demand.rows["reused_buckets"]
    differing = (theirs != pl.Series(hits)).arg_true().to_numpy()
    labels = demand.rows.select("source_row", id=pl.lit("")).clear()
    if len(differing):  # else the ids need not be read
        labels = demand.labels(differing)
    frame = (
        labels.select("id", "source_row")
        .with_columns(reused_buckets=theirs[differing], prefix_hits=pl.Series(hits[differing]))
        .with_columns(difference=pl.col("prefix_hits") - pl.col("reused_buckets"))
        .sort("source_row")
    )
    compared = theirs.count()
    equal = compared - frame.height
    note = f"In file order, {equal:,} of {compared:,} requests equal the file's reused_buckets."
    if frame.height and trace.quality.skipped:
        note += f" The {trace.quality.skipped:,} skipped rows may explain the rest."
    left_out = {"no block ids": demand.without_ids, "no reused_buckets": theirs.null_count()}
    return Table.of(frame, "reuse.published", title, used=compared, left_out=left_out, note=note)
