"""The public face of the reuse analysis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from analysis.cache import capacity, eviction, fleet, recorded, sharing, sizes, timing
from analysis.cache.demand import Demand
from analysis.cache.sizes import Size, Sizes, Units
from analysis.core.rows import By, listed, whole_number
from analysis.core.several import Traces, each
from analysis.core.table import Table
from traceio.common.durations import Seconds, duration_given
from traceio.common.errors import TraceError
from traceio.trace import Trace

# The tables that need no argument.
_TABLES = "curve needed policies time_to_reuse ttl working_set popularity prefixes duplicates published"
_GROUPED = ("totals", "traced", "sessions")


def reuse(trace: Traces, by: By = None, *, table: str = "totals", **settings: Any) -> Table:
    """One table on reuse. The default is bucket reuse and prefix reuse, by blocks and by tokens.

    by: "request", or any keys of `analysis.latency`, such as "model", "session" or "day".
    table: a method of `Reuse`, such as "curve", run with its defaults. `settings` go to `Reuse`, which is
        the way to choose sizes and to get several tables from one pass.
    """
    if isinstance(trace, Mapping):
        return each(trace, by, lambda one, keys: reuse(one, keys, table=table, **settings))
    if table in _GROUPED:
        return getattr(Reuse(trace, **settings), table)(by)
    if table not in _TABLES.split():
        names = ", ".join([*_GROUPED, *_TABLES.split()])
        raise TraceError(f"Choose a table from {names}, or use analysis.Reuse.")
    if by and table != "working_set":
        raise TraceError(
            f"The table {table!r} cannot be grouped. Select rows, as in trace.select(model=...)."
        )
    study = Reuse(trace, **settings)
    return study.working_set(by) if by else getattr(study, table)()


class Reuse:
    """Every table on a trace's reuse, from one pass over its block ids. Each is computed when asked for.

    cache_block_size: tokens in a cached block; the trace's, or a multiple of it.
    warmup: this many leading requests fill the cache and are not scored.
    kv_model: for sizes in GiB, a built-in name such as "Qwen3-32B", a config.json, or the bytes a token.
        The default is the trace's model, where it has just one and that shape is built in.
    kv_dtype: "bf16" (the default), "fp16", "fp8" or "fp32".

    A size is a number of blocks, or text with a unit: "50000 tokens", "40GiB".
    """

    def __init__(
        self,
        trace: Trace,
        *,
        cache_block_size: int | None = None,
        warmup: int = 0,
        kv_model: str | Path | int | None = None,
        kv_dtype: str | None = None,
    ) -> None:
        token_bytes = None if kv_model is None else sizes.bytes_per_token(kv_model, kv_dtype)
        self._demand = self._traced = Demand.of(trace, warmup)
        if cache_block_size is not None:
            self._demand = self._traced.at_block_size(cache_block_size)
        if kv_model is None:
            models = self._demand.models
            # A name from a trace only ever picks a built-in shape. It is never opened as a path.
            kv_model = sizes.built_in(models[0]) if len(models) == 1 else None
            if kv_model:
                token_bytes = sizes.SHAPES[kv_model] * sizes.value_bytes(kv_dtype)
            elif kv_dtype is not None:
                raise TraceError(f"The KV type {kv_dtype} needs a model too. Give --kv-model (kv_model=).")
        self.trace = trace
        self.block_size: int = self._demand.block_size
        self.kv_model: str | None = None if kv_model is None else str(kv_model)
        self.bytes_per_token: int | None = token_bytes
        self._units = Units(self.block_size, token_bytes)

    def totals(self, by: By = None) -> Table:
        """Bucket reuse, prefix reuse and whole-prompt repeats, with no eviction. `by` is as in `reuse`."""
        return sharing.totals(self._demand, by)

    def traced(self, by: By = None) -> Table:
        """The traced server's `cached_tokens` beside the ceiling, over successful requests that have both."""
        return recorded.traced(self._demand, by)

    def sessions(self, by: By = None) -> Table:
        """Prefix reuse in tokens, split into that within a session and what other requests add."""
        return recorded.sessions(self._demand, by)

    def curve(self, capacities: Sizes | None = None) -> Table:
        """Exact LRU hits at these sizes, or at round sizes up to the one that gives every possible hit."""
        return capacity.curve(self._demand, self._units, capacities)

    def needed(self, shares: float | Iterable[float] = (0.5, 0.9, 0.99)) -> Table:
        """The least LRU capacity that reaches each share of the ceiling, which is the prefix hits."""
        return capacity.needed(self._demand, self._units, listed(shares))

    def tiers(self, gpu: Size, cpu: Size) -> Table:
        """The hits of a GPU tier and of a CPU tier behind it."""
        return capacity.tiers(self._demand, self._units, self._units.blocks(gpu), self._units.blocks(cpu))

    def fleet(self, replicas: int, router: str | None = None, capacities: Sizes | None = None) -> Table:
        """Exact LRU hits of so many replicas, each with a cache of these sizes, or of round ones.

        `router` is "round-robin" or "session". The default is both, where the trace has sessions.
        """
        count = whole_number(replicas, "The number of replicas", 1)
        return fleet.fleet(self._demand, self._units, count, router, capacities)

    def policies(
        self, capacities: Sizes | None = None, policies: eviction.Policies = eviction.USUAL
    ) -> Table:
        """Eviction policies at these sizes, or at those of `needed`.

        policies: a list of "fifo", "lru", "lfu", "s3fifo", "optimal", "all" and classes, or a dict that names
            them. A class is made with the capacity in blocks. Its `use(request)` is told of every request's
            `blocks`, and its `evict()` returns a cached block to drop.
        """
        if capacities is None:
            capacities = self.needed()["capacity_blocks"].unique(maintain_order=True)
        return capacity.compare_policies(
            self._demand, self._units, self._units.all_blocks(capacities), policies
        )

    def engine(self, size: Size, by: By = None, *, block_size: int | None = None) -> Table:
        """The `cached_tokens` of a vLLM with a pool of this size that serves one request at a time.

        `block_size` is the server's, and need not be a multiple of the trace's. `by` is as in `reuse`.
        """
        tokens = self.block_size if block_size is None else whole_number(block_size, "The block size", 1)
        return capacity.engine(self._traced, Units(tokens, self.bytes_per_token), size, by)

    def time_to_reuse(self) -> Table:
        """Percentiles, over prefix hits, of the time since the block was last used."""
        return timing.time_to_reuse(self._demand, self._gaps)

    def ttl(self, seconds: Seconds | Iterable[Seconds] = timing.USUAL_TTLS_S) -> Table:
        """The hits of an unbounded cache that drops a block this long after its last use."""
        return timing.ttl(self._demand, self._gaps, [duration_given(ttl, "ttl") for ttl in listed(seconds)])

    def working_set(self, period: By = "period") -> Table:
        """Distinct prefix blocks used in each period: "second" to "month", or by default one that suits."""
        return timing.working_set(self._demand, self._units, period)

    def popularity(self) -> Table:
        """Distinct ids by the number of requests that hold them."""
        return sharing.popularity(self._demand)

    def prefixes(self, top: int = 10) -> Table:
        """The prefixes that the most requests begin with, each as long as all of them share."""
        return sharing.prefixes(self._demand, whole_number(top, "top", 1))

    def duplicates(self) -> Table:
        """What the rows that were exported twice would add to reuse."""
        return sharing.duplicates(self._demand)

    def published(self) -> Table:
        """The requests whose prefix hits, in file order, differ from the file's own `reused_buckets`."""
        return sharing.published(self._traced)

    @cached_property
    def _gaps(self) -> timing.Gaps:
        return timing.Gaps(self._demand)
