"""The LRU hits of a fleet, behind the routers that need to know nothing of its load."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from analysis.cache.capacity import usual_sizes
from analysis.cache.curve import Curve
from analysis.cache.demand import Demand, share
from analysis.cache.sizes import Sizes, Units
from analysis.cache.tree import build_tree
from analysis.core.table import Table
from analysis.routing import rules
from traceio.common.errors import TraceError
from traceio.common.words import plural


def fleet(demand: Demand, units: Units, replicas: int, router: str | None, capacities: Sizes | None) -> Table:
    rules.check_replicas(replicas)
    if router is not None and rules.rule_of(router) in rules.BY_LOAD:
        raise TraceError(
            f"{router} goes by the replicas' load, which only a run gives. Choose round-robin or session, "
            f"or use `datasys-trace simulate --profile NAME --replicas {replicas} --router {router}`."
        )
    sessions = demand.trace.requests.select("session").collect().to_series()
    unlabelled = sessions.null_count()
    useful = ["round-robin", "session"] if unlabelled < len(sessions) else ["round-robin"]
    routers = useful if router is None else [router]
    positions = demand.rows["position"].to_numpy()
    chosen = {name: _replicas(sessions, replicas, name)[positions] for name in routers}
    curves = {name: _curve(demand, homes) for name, homes in chosen.items()}
    full = max(curve.saturation for curve in curves.values())
    sizes = units.all_blocks(usual_sizes(full) if capacities is None else capacities)

    parts = []
    for name, curve in curves.items():
        rates = demand.rates(curve.hits(sizes), curve.hit_tokens(sizes))
        taken = np.bincount(chosen[name][demand.warmup :])
        columns = {"router": pl.Series([name] * len(sizes), dtype=pl.String)}
        columns |= units.columns("capacity", sizes) | rates
        parts.append(
            pl.DataFrame(columns).with_columns(
                of_ceiling=share(rates["hits"], demand.total(demand.tree.hits)),
                busiest_share=taken.max() / taken.sum(),
            )
        )
    notes = ["A capacity is that of each replica.", demand.sizing_note]
    if unlabelled and "session" in routers:
        notes.append(f"The session of {plural(unlabelled, 'row')} is unknown, so those go round-robin.")
    title = units.titled(f"LRU hits of {plural(replicas, 'replica')} by capacity")
    return demand.table(pl.concat(parts), "fleet", title, *notes)


def _replicas(sessions: pl.Series, replicas: int, router: str) -> Array:
    """For every row of the trace, as one with no ids takes its turn too."""
    if router != "session":
        return np.arange(len(sessions)) % replicas
    keys = rules.session_keys(sessions)
    return np.where(keys < 0, np.cumsum(keys < 0) - 1, keys) % replicas


def _curve(demand: Demand, homes: Array) -> Curve:
    """One pass takes the replicas one after another. As they share no block, none is in another's way."""
    order = np.argsort(homes, kind="stable")
    scopes = np.unique(homes * len(homes) + demand.blocks.scopes, return_inverse=True)[1]
    runs = build_tree(replace(demand.blocks, scopes=scopes.astype(np.int32)).take(order)).runs
    runs["request"] = order[runs["request"]]
    return demand.curve_of(runs[runs["request"] >= demand.warmup])
