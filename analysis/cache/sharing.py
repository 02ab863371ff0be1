"""Tables on what requests share when nothing is evicted."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from analysis.cache import buckets
from analysis.cache.demand import Workload, share
from analysis.cache.tree import build_tree
from analysis.core.distribution import log_bins
from analysis.core.rows import By, count, ratio
from analysis.core.table import Table
from traceio.common.errors import TraceError

_RATES = {
    "bucket_rate": ratio(pl.col("bucket_hits"), pl.col("blocks")),
    "prefix_rate": ratio(pl.col("prefix_hits"), pl.col("blocks")),
    "bucket_token_rate": ratio(pl.col("bucket_hit_tokens"), pl.col("tokens")),
    "prefix_token_rate": ratio(pl.col("prefix_hit_tokens"), pl.col("tokens")),
}


def totals(work: Workload, by: By) -> Table:
    title = f"Reuse in blocks of {work.block_size} tokens"
    if is_per_request(by):
        return per_request(work, work.reuse.with_columns(**_RATES), "requests", title)
    kept = work.grouped(work.reuse, by)
    sums = kept.aggregate(
        count(),
        pl.col([name for name in work.reuse.columns if name != "repeat"]).sum(),
        pl.col("repeat").sum().cast(pl.Int64).alias("repeat_requests"),
        (pl.col("repeat") * pl.col("blocks")).sum().alias("repeat_blocks"),
        _RATES["prefix_rate"].mean().alias("mean_request_prefix_rate"),
    )
    return work.table(sums.with_columns(**_RATES), "totals", title, kept=kept)


def is_per_request(by: By) -> bool:
    return ([by] if isinstance(by, str) else list(by or ())) == ["request"]


def per_request(work: Workload, values: pl.DataFrame, name: str, title: str, *notes: str) -> Table:
    return work.table(work.labels().hstack(values)[work.warmup :], name, title, *notes)


def popularity(work: Workload) -> Table:
    histogram = buckets.popularity(work.blocks, work.tree.hits, work.warmup)
    requests = np.flatnonzero(histogram)
    bins = (
        pl.DataFrame({"requests": requests, "ids": histogram[requests]})
        .group_by(log_bins(pl.col("requests"), "requests"))
        .agg(pl.col("ids").sum(), uses=(pl.col("ids") * pl.col("requests")).sum())
        .sort("requests_from")
    )
    shares = {f"share_of_{name}": share(bins[name], int(bins[name].sum())) for name in ("ids", "uses")}
    note = "A use is one request that holds the id, at any position."
    return work.table(
        bins.with_columns(**shares), "popularity", "Distinct ids by how many requests hold them", note
    )


def prefixes(work: Workload, top: int) -> Table:
    if top < 1:
        raise TraceError(f"Ask for at least one prefix, not {top}.")
    # Counts cover the scored requests only, so after a warm-up they need a tree of their own.
    blocks = work.blocks.take(np.arange(work.warmup, len(work.blocks))) if work.warmup else work.blocks
    nodes = (build_tree(blocks) if work.warmup else work.tree).nodes
    shared = np.flatnonzero(nodes["requests"] > 1)
    lengths = nodes["start"][shared] + nodes["length"][shared] - blocks.starts[nodes["owner"][shared]]
    order = np.lexsort((-lengths, -nodes["requests"][shared]))[:top]
    best, lengths = nodes[shared[order]], lengths[order]
    # A parent has more requests than its child, so it is listed whenever the child is.
    ranks = {node: rank for rank, node in enumerate(shared[order].tolist(), 1)}
    last = best["owner"] + work.warmup
    labels = work.labels(last)
    frame = pl.DataFrame(
        {
            "rank": np.arange(1, len(best) + 1),
            "requests": best["requests"].astype(np.int64),
            "blocks": lengths,
            "tokens": np.minimum(lengths * work.block_size, work.covered[last]),
            "extends": pl.Series([ranks.get(parent) for parent in best["parent"].tolist()], dtype=pl.Int64),
            "hits": (best["requests"].astype(np.int64) - 1) * best["length"],
            "model": labels["model"],
            "last_source_row": labels["source_row"],
        }
    )
    note = "Hits are those of the blocks that a prefix adds to the one it extends."
    return work.table(frame, "prefixes", "The most shared prefixes", note)


def duplicates(work: Workload) -> Table:
    """The totals without and with the rows that were exported twice, over all requests."""
    title = "What the rows exported twice add to reuse"
    lines = [_sums(work)]
    note = "A warm-up does not apply here." if work.warmup else ""
    whole = work.trace.with_duplicates()
    if whole is None:
        raise TraceError(
            f"This copy of {work.trace.name} no longer holds its duplicates. Read the source file."
        )
    if work.trace.quality.duplicates:
        lines.append(_sums(Workload.of(whole).at_block_size(work.block_size)))
    elif work.trace.requests.select("source_file", "id", "arrival").collect().is_duplicated().any():
        raise TraceError("The duplicates were kept. To compare, read the trace without --keep-duplicates.")
    else:
        lines.append(lines[0])
        note = "No row was dropped as a duplicate when the trace was read."
    without, kept = (line.with_columns(**_RATES) for line in lines)
    frame = pl.concat([without, kept, kept - without])
    frame = frame.select(pl.Series("duplicates", ["dropped", "kept", "difference"]), pl.all())
    return replace(work, warmup=0).table(frame, "duplicates", title, note)


def _sums(work: Workload) -> pl.DataFrame:
    return work.reuse.select(count(), pl.exclude("repeat").sum())


def published(work: Workload) -> Table:
    """The requests whose prefix reuse differs from the file's own `reused_buckets`.

    The publisher counted every row in file order, so this does too, duplicates included.
    """
    trace, title = work.trace, "Requests whose prefix reuse differs from the file's reused_buckets"
    if work.rows["reused_buckets"].is_null().all():
        raise TraceError(f"{trace.name} has no reused_buckets to compare with; SwissAI's reuse files do.")
    if trace.selection:
        raise TraceError("reused_buckets counts every earlier row of the file. Compare with no selection.")
    # A converted file lacks its duplicates. An exact copy adds no prefix, so the other rows still compare.
    if trace.quality.duplicates and (whole := trace.with_duplicates()):
        work = Workload.of(whole)
    if work.rows["source_row"].is_sorted():
        hits = work.tree.hits
    else:
        order = np.argsort(work.rows["source_row"].to_numpy())
        hits = np.empty(len(order), np.int64)
        hits[order] = build_tree(work.blocks.take(order)).hits

    theirs = work.rows["reused_buckets"]
    differing = (theirs != pl.Series(hits)).arg_true().to_numpy()
    labels = (
        work.labels(differing) if len(differing) else work.rows.select("source_row", id=pl.lit("")).clear()
    )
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
    left_out = {"no block ids": work.without_ids, "no reused_buckets": theirs.null_count()}
    return Table.of(frame, "reuse.published", title, used=compared, left_out=left_out, note=note)
