"""A simulated run against a real one, request by request."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from replay.store.folder import Run, scan, summary_of
from replay.store.summary import Errors, TimeError
from traceio.common.words import plural

TIMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "latency_ms": "latency"}

# Two rows are one request if they have the same place in the trace, and the trace gave them the same lengths.
_KEYS = ("source_row", "reported_input", "reported_output")
_LIMITS = ("model", "block_size", "num_blocks", "max_num_seqs", "max_num_batched_tokens", "prefix_caching")


def paired(real: Run, simulated: Run) -> pl.DataFrame:
    """A row for each request that succeeded in both. An error is simulated over real, less 1."""

    def side(run: Run, name: str, cached: str) -> pl.LazyFrame:
        lengths = {"input": pl.coalesce("real_input", "sent_input"), "cached": pl.col(cached)}
        lengths["output"] = pl.coalesce("real_output", "requested_output")
        own = [*(value.alias(f"{name}_{what}") for what, value in lengths.items())]
        own.append(pl.col("planned_s", *TIMES).name.prefix(f"{name}_"))
        return scan(run).filter(status="ok").select(*_KEYS, *own)

    sides = side(real, "real", "real_cached"), side(simulated, "simulated", "predicted_cached")
    both = sides[0].join(sides[1], on=_KEYS, nulls_equal=True, maintain_order="left")
    errors = {
        name.replace("_ms", "_error"): pl.col(f"simulated_{name}") / pl.col(f"real_{name}").replace(0, None)
        - 1
        for name in TIMES
    }
    return both.drop(_KEYS[1:]).with_columns(**errors).collect()


def errors_of(pairs: pl.DataFrame) -> Errors:
    exact = pairs.select((pl.col("real_cached") == pl.col("simulated_cached")).mean()).item()
    ttft, tpot, latency = (_time_error(pairs, name) for name in TIMES)
    return Errors(len(pairs), ttft, tpot, latency, exact)


def doubts(real: Run, simulated: Run, pairs: pl.DataFrame) -> Iterator[str]:
    """What would make the errors those of the set-up, and not of the simulator."""
    ours, theirs = summary_of(simulated), summary_of(real)
    if pairs.is_empty():
        yield "No request is in both it and the real run, so there are no errors. Simulate the same rows."
        return
    if len(pairs) < (most := max(ours.requests.ok, theirs.requests.ok)):
        yield f"Only {len(pairs):,} of {plural(most, 'request')} are in both runs, whose loads thus differ."
    for name, tolerance in (("input", 0), ("output", 0), ("planned_s", 1e-3)):
        apart = (pl.col(f"real_{name}") - pl.col(f"simulated_{name}")).abs() > tolerance
        if count := pairs.select(apart.sum()).item():
            what = "send time (--speed, --max-gap)" if tolerance else f"{name} length"
            yield f"The real run has another {what} in {plural(count, 'request')}."
    differing = {name: (getattr(ours.server, name), getattr(theirs.server, name)) for name in _LIMITS}
    differing["concurrency"] = ours.plan.concurrency or "none", theirs.plan.concurrency or "none"
    assert ours.simulation
    differing["replicas"] = ours.simulation.replicas, len(theirs.replicas) or 1
    differing["router"] = ours.simulation.router, theirs.settings.get("router") if ours.replicas else None
    for name, (one, other) in differing.items():
        if other is not None and one != other:
            yield f"It was simulated with {name} {one}, and the real run had {other}."


def _time_error(pairs: pl.DataFrame, name: str) -> TimeError | None:
    known = pairs.select(f"real_{name}", f"simulated_{name}", name.replace("_ms", "_error")).drop_nulls()
    if known.is_empty():
        return None
    real, ours, errors = (column.to_numpy() for column in known)
    means, p99s = (real.mean(), ours.mean()), (np.quantile(real, 0.99), np.quantile(ours, 0.99))
    misses = (means[1] / means[0] - 1, p99s[1] / p99s[0] - 1, *np.quantile(np.abs(errors), (0.5, 0.9)))
    return TimeError(len(known), *map(float, (*means, *misses)))
