"""Tables on caches of a given size: the LRU curve, tiers, other policies and vLLM's own rules."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import numpy as np
import polars as pl

from analysis.cache import eviction, policies
from analysis.cache.blocks import Array
from analysis.cache.demand import Demand, share
from analysis.cache.engine_cache import check_pool
from analysis.cache.sharing import is_per_request, per_request
from analysis.cache.sizes import Size, Sizes, Units
from analysis.core.measures import count, ratio
from analysis.core.rows import By
from analysis.core.table import Table
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.words import plural

_ROUND_SIZES = [step * 10**power for power in range(13) for step in (1, 2, 5)]
_MOST_TOKENS = 2**31  # keeps sums over a trace within 64 bits; no pool holds such a request


def usual_sizes(full: int) -> list[int]:
    """1, 2, 5, 10, ... over the four decades below the size that gives every hit, then that size."""
    return [*(size for size in _ROUND_SIZES if full / 10**4 <= size < full), full]


def curve(demand: Demand, units: Units, capacities: Sizes | None) -> Table:
    usual = usual_sizes(demand.curve.saturation)
    points = _points(demand, units, units.all_blocks(usual if capacities is None else capacities))
    return demand.table(points, "curve", units.titled("LRU hits by capacity"), demand.sizing_note)


def needed(demand: Demand, units: Units, shares: Sequence[float]) -> Table:
    for wanted in shares:
        if not isinstance(wanted, Real) or not 0 < wanted <= 1:
            raise TraceError(f"A share of the ceiling lies above 0 and up to 1, such as 0.9, not {wanted!r}.")
    ceiling = demand.total(demand.tree.hits)
    # In floats 0.55 of 100 is a hair above 55, which would ask for one more hit.
    sizes = [demand.curve.reaching(math.ceil(Fraction(str(wanted)) * ceiling)) for wanted in shares]
    return demand.table(
        {"target": pl.Series(shares, dtype=pl.Float64), **_points(demand, units, np.array(sizes, np.int64))},
        "needed",
        units.titled("The least LRU capacity that reaches a share of the ceiling"),
        demand.sizing_note if ceiling else "No prefix is reused, so no cache helps.",
    )


def _points(demand: Demand, units: Units, sizes: Array) -> dict[str, object]:
    rates = demand.rates(demand.curve.hits(sizes), demand.curve.hit_tokens(sizes))
    ceiling = demand.total(demand.tree.hits)
    return {**units.columns("capacity", sizes), **rates, "of_ceiling": share(rates["hits"], ceiling)}


def tiers(demand: Demand, units: Units, gpu: int, cpu: int) -> Table:
    # Both layouts keep the top of one LRU stack, so each tier is a stretch of the same curve.
    lines = [
        (layout, *tier)
        for layout, both in (("exclusive", gpu + cpu), ("inclusive", max(gpu, cpu)))
        for tier in (("gpu", gpu, 0, gpu), ("cpu", cpu, gpu, both), ("both", both, 0, both))
    ]
    layout, tier, size, low, high = (list(column) for column in zip(*lines, strict=True))
    lru = demand.curve
    rates = demand.rates(lru.hits(high) - lru.hits(low), lru.hit_tokens(high) - lru.hit_tokens(low))
    return demand.table(
        {"layout": layout, "tier": tier, **units.columns("capacity", size), **rates},
        "tiers",
        units.titled("A GPU tier and a CPU tier, both LRU"),
        "Exclusive: a block moves to the CPU when the GPU evicts it. Inclusive: every block is in both.",
        demand.sizing_note,
    )


def compare_policies(demand: Demand, units: Units, sizes: Array, wanted: eviction.Policies) -> Table:
    chosen, hits, tokens = eviction.chosen(wanted), [], []
    with progress("Comparing policies", len(sizes) * len(chosen), "caches") as advance:
        for size, hits_of in itertools.product(sizes.tolist(), chosen.values()):
            each = hits_of(demand, size)
            hits.append(demand.total(each))
            tokens.append(demand.total(demand.tokens_in(each)))
            advance(1)
    columns = {
        **units.columns("capacity", np.repeat(sizes, len(chosen))),
        "policy": pl.Series([*chosen] * len(sizes), dtype=pl.String),
        **demand.rates(hits, tokens),
    }
    notes = ["The optimum knows the future: it evicts the block needed last."] if "optimal" in chosen else []
    if wanted is eviction.USUAL:
        notes.append("--policy (policies=) also takes lfu, s3fifo, all, or a class of your own.")
    return demand.table(columns, "policies", units.titled("Eviction policies"), *notes, demand.sizing_note)


def engine(demand: Demand, units: Units, size: Size, by: By) -> Table:
    """`units` are in the server's blocks."""
    block_size = units.block_size
    check_pool(block_size, None)
    num_blocks = units.blocks(size)
    check_pool(block_size, num_blocks)
    outputs = demand.rows["output_tokens"].fill_null(1).clip(1, _MOST_TOKENS).to_numpy()
    cached = policies.engine_cached(
        demand.blocks, demand.numbered[0], demand.block_size, demand.tokens, outputs, block_size, num_blocks
    )
    values = pl.DataFrame({"tokens": demand.tokens, "cached_tokens": pl.Series(cached).replace(-1, None)})
    title = units.titled("vLLM's cached tokens, one request at a time")
    notes = [f"The pool has {num_blocks:,} blocks of {block_size:,} tokens.", demand.sizing_note]
    if unknown := demand.rows["output_tokens"].null_count():
        notes.append(f"The output of {plural(unknown, 'request')} is unknown, and takes no room in the pool.")
    if is_per_request(by):
        return per_request(
            demand, values, "engine", title, *notes, "Null: the request is larger than the pool."
        )
    kept = demand.grouped(values, by, {"larger than the pool": pl.col("cached_tokens").is_not_null()})
    sums = kept.aggregate(count(), pl.col("tokens", "cached_tokens").sum())
    rate = ratio(pl.col("cached_tokens"), pl.col("tokens"))
    return demand.table(sums.with_columns(token_hit_rate=rate), "engine", title, *notes, kept=kept)
