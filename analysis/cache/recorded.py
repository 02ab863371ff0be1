"""Reuse beside what else a trace records: the traced server's own hits, and sessions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from analysis.cache.demand import Demand
from analysis.cache.sharing import is_per_request, per_request
from analysis.cache.tree import build_tree
from analysis.core.measures import count, ratio
from analysis.core.rows import CACHED, SESSION, SUCCEEDED, By, keys_of
from analysis.core.table import Table


def traced(demand: Demand, by: By) -> Table:
    cached, ceiling = pl.col("cached_tokens"), pl.col("ceiling_tokens")
    values = demand.columns("input_tokens", "cached_tokens").with_columns(
        tokens=demand.tokens, ceiling_tokens=demand.tokens_in(demand.tree.hits)
    )
    title = "The traced hit rate beside the ceiling"
    if is_per_request(by):
        return per_request(demand, values, "traced", title)
    kept = demand.grouped(values, by, {} if "status" in keys_of(by) else SUCCEEDED, CACHED)
    sums = kept.aggregate(
        count(),
        pl.col(values.columns).sum(),
        (cached > ceiling).sum().cast(pl.Int64).alias("requests_above_ceiling"),
    )
    rates = {
        "traced_rate": ratio(cached, pl.col("input_tokens")),
        "ceiling_rate": ratio(ceiling, pl.col("tokens")),
    }
    note = (
        "A server can pass the ceiling: it also hits on generated tokens, on what it cached before the trace "
        "or outside it, and on parts of the trace's blocks."
    )
    return demand.table(sums.with_columns(**rates), "traced", title, note, kept=kept)


def sessions(demand: Demand, by: By) -> Table:
    """Within: the hits that a cache of the session's own would give. Across: the rest of the prefix hits."""
    labels = demand.columns("session")
    pair = pl.col("index").min().over("session", "scope")
    scopes = (
        labels.with_row_index()
        .with_columns(scope=demand.blocks.scopes)
        .select(pair.rank("dense") - 1)
        .to_series()
    )
    own = build_tree(replace(demand.blocks, scopes=scopes.to_numpy().astype(np.int32))).hits
    within = demand.tokens_in(own)
    values = pl.DataFrame(
        {
            "tokens": demand.tokens,
            "within_tokens": within,
            "across_tokens": demand.tokens_in(demand.tree.hits) - within,
        }
    )
    title = "Prefix reuse within and across sessions"
    if is_per_request(by):
        known = labels["session"].is_not_null()
        values = values.with_columns(pl.when(known).then(name) for name in ("within_tokens", "across_tokens"))
        return per_request(demand, labels.hstack(values), "sessions", title)
    kept = demand.grouped(labels.hstack(values), by, SESSION)
    rates = {
        f"{kind}_rate": ratio(pl.col(f"{kind}_tokens"), pl.col("tokens")) for kind in ("within", "across")
    }
    note = "Within is what a session's own earlier requests give. Across is what all other requests add."
    if demand.scoped_by_session:
        # No id says anything about another session, so 0 would be a wrong number.
        rates |= {"across_tokens": pl.lit(None, pl.Int64), "across_rate": pl.lit(None, pl.Float64)}
        note = "Within is what a session's own earlier requests give."
    sums = kept.aggregate(count(), pl.col(values.columns).sum())
    return demand.table(sums.with_columns(**rates), "sessions", title, note, kept=kept)
