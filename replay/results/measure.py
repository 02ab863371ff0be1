"""The totals of a run, read back from requests.parquet a column at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from analysis.core.distribution import weighted_quantiles
from replay.backends.engine import stored_engine
from replay.results.backlog import queueing
from replay.results.facts import RunFacts
from replay.results.groups import by_replica, by_turn, session_times
from replay.results.table import TableWriter
from replay.store import summary as records
from replay.store.journal import FORMAT_VERSION
from replay.store.records import End
from replay.wire.published import Feature

_SHARES = (0.5, 0.9, 0.99, 1.0)  # of a `Spread`
_LONGEST_RAMP = 0.75  # as a share of the time in which requests were sent
_STEADY_REQUESTS = 20  # fewer make no rate


def measure(rows: pl.LazyFrame, written: TableWriter, facts: RunFacts) -> records.Summary:
    """The summary but for its notes."""
    status, duration_s = pl.col("status"), facts.duration_s
    if simulated := facts.simulation is not None:
        rows = rows.with_columns(real_input="sent_input", real_output="requested_output")
    ok = rows.filter(status == "ok")
    statuses = {name: (status == name).sum() for name in ("ok", "failed", "skipped", "pending")}
    requests = records.Statuses(**_one(rows, selected=pl.len(), **statuses))
    failures = rows.filter(status == "failed").group_by("fault").len().sort("fault")
    real = _one(ok, **{name: _known_sum(f"real_{name}") for name in ("input", "output", "cached")})
    load = {
        "speed": facts.plan.speed or facts.settings.speed,
        "concurrency": facts.plan.concurrency,
        "cache_salt": facts.cache_salt,
    }
    return records.Summary(
        format_version=FORMAT_VERSION,
        finished=facts.stopped is None,
        stopped=facts.stopped,
        started_at=facts.started_at,
        trace=facts.trace,
        settings={
            **facts.settings.stored(),
            **load,
            **facts.delivery.stored(),
            **({"replicas": len(facts.replicas), "router": facts.delivery.router} if facts.replicas else {}),
            "engine": stored_engine(facts.engine),
        },
        server=facts.server,
        plan=facts.plan,
        requests=requests,
        failures=dict(failures.collect(engine="streaming").rows()),
        duration_s=duration_s,
        throughput=records.Throughput(
            *(_ratio(total, duration_s) for total in (requests.ok, real["input"], real["output"]))
        ),
        goodput=goodput_of(ok, facts.settings.goodput, requests.ok + requests.failed, duration_s),
        lag_ms=_spread(rows, "lag_ms"),
        gap_ms=_gaps(written.gaps),
        ttft_ms=_spread(ok, "ttft_ms"),
        tpot_ms=_spread(ok, "tpot_ms"),
        latency_ms=_spread(ok, "latency_ms"),
        traced_latency_ms=_spread(ok, "traced_latency_ms"),
        counts=written.audit.totals(),
        cache=_cache(ok, requests.ok, Feature.DISAGGREGATED in facts.server.features),
        constraints=_constraints(ok),
        metrics=_cross_check(facts.ends, real),
        steady=_steady(rows, real) if len(facts.ends) <= 1 else None,
        resendable=facts.resendable,
        simulated=simulated,
        simulation=facts.simulation,
        queue_ms=_spread(ok, "queue_ms") if simulated else None,
        replicas=by_replica(rows, facts),
        sessions=_sessions(rows, facts),
        backlog=_backlog(rows, facts),
        workers=[replace(one, part=part) for part, end in enumerate(facts.ends) for one in end.workers],
    )


def _one(rows: pl.LazyFrame, **totals: pl.Expr) -> dict[str, Any]:
    return rows.select(**totals).collect(engine="streaming").row(0, named=True)


def _known_sum(name: str) -> pl.Expr:
    """A total with unknown parts is unknown."""
    return pl.when(pl.col(name).null_count() == 0).then(pl.col(name).sum())


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _spread(rows: pl.LazyFrame, name: str) -> records.Spread:
    values = rows.select(name).drop_nulls().collect(engine="streaming").to_series().to_numpy()
    if not len(values):
        return records.Spread()
    return records.Spread(len(values), float(values.mean()), *np.quantile(values, _SHARES).tolist())


def _sessions(rows: pl.LazyFrame, facts: RunFacts) -> records.Sessions | None:
    """None unless some session has a second turn."""
    if "turn" not in rows.collect_schema() or (_one(rows, most=pl.col("turn").max())["most"] or 0) < 2:
        return None
    times = session_times(rows).collect(engine="streaming")
    after_failed = (
        _one(rows, count=pl.sum("after_failed"))["count"] if "after_failed" in rows.collect_schema() else 0
    )
    return records.Sessions(len(times), _spread(times.lazy(), "time_s"), by_turn(rows, facts), after_failed)


def _backlog(rows: pl.LazyFrame, facts: RunFacts) -> records.Queueing | None:
    if facts.simulation or facts.plan.concurrency:
        return None
    return queueing(rows, min(filter(None, (end.sustainable_speed for end in facts.ends)), default=None))


def _gaps(seen: pl.DataFrame) -> records.Spread:
    values, counts = (column.to_numpy() for column in seen.sort("ms"))
    if not (total := int(counts.sum())):
        return records.Spread()
    return records.Spread(total, float(values @ counts) / total, *weighted_quantiles(values, counts, _SHARES))


def _steady(rows: pl.LazyFrame, real: dict[str, int | None]) -> records.Steady | None:
    """From when the first requests have had time to finish, to the last sending.

    A request and its tokens count evenly from its first token to its end. Prompts counted at one instant
    would fall in or out by whole waves, which a closed loop has.
    """
    ok, sent = rows.filter(pl.col("status") == "ok"), pl.col("sent_s")
    wait_s, latency_s = pl.coalesce("ttft_ms", "latency_ms") / 1000, pl.col("latency_ms") / 1000
    began, to_s = _one(rows, began=sent.min(), last=sent.max()).values()
    # Waits are left out, or an overloaded server, whose queue only grows, would never count as steady.
    ramp_s = _one(ok, ramp=wait_s.min() + (latency_s - wait_s).quantile(0.9))["ramp"]
    if began is None or ramp_s is None or ramp_s >= _LONGEST_RAMP * (to_s - began):
        return None
    from_s, first, end = began + ramp_s, sent + wait_s, sent + latency_s
    overlap = (end.clip(from_s, to_s) - first.clip(from_s, to_s)) / (end - first)
    share = pl.when(end > first).then(overlap).otherwise(end.is_between(from_s, to_s))
    totals = _one(
        ok,
        requests=share.sum(),
        input=(pl.col("real_input") * share).sum(),
        output=(pl.col("real_output") * share).sum(),
    )
    if totals["requests"] < _STEADY_REQUESTS:
        return None
    known = (None if name in real and real[name] is None else total for name, total in totals.items())
    requests, tokens_in, tokens_out = (_ratio(total, to_s - from_s) for total in known)
    return records.Steady(requests, tokens_in, tokens_out, from_s, to_s)


def goodput_of(
    ok: pl.LazyFrame, limits: dict[str, float] | None, attempts: int, duration_s: float
) -> records.Goodput | None:
    """A request that misses no limit but lacks a time is `unmeasured`. A single token needs no TPOT."""
    if not limits:
        return None
    met = [pl.col(name) <= limit for name, limit in limits.items() if name != "tpot_ms"]
    if "tpot_ms" in limits:
        met.append((pl.col("tpot_ms") <= limits["tpot_ms"]) | pl.col("real_output").eq_missing(1))
    verdict = pl.all_horizontal(met)
    good, unmeasured = _one(ok, good=verdict.sum(), unmeasured=verdict.null_count()).values()
    if unmeasured and not good:
        good = None
    return records.Goodput(limits, good, unmeasured, _ratio(good, attempts), _ratio(good, duration_s))


def _cache(ok: pl.LazyFrame, successes: int, transferred: bool) -> records.CacheTotals:
    """The totals are over the requests with a real count, or over all where none has one.

    Predictions often end early, when the cache is still cold, so a total of only some would mislead.
    Tokens that were `transferred` from a prefill server are counted as cached, and make no hit rate.
    """
    predicted, real = pl.col("predicted_cached"), pl.col("real_cached")
    prompt, both = pl.coalesce("real_input", "sent_input"), predicted.is_not_null() & real.is_not_null()
    counts = _one(ok, compared=both.sum(), matched=(predicted == real).sum(), known=real.count())
    known = counts.pop("known")
    tokens = _one(
        ok.filter(real.is_not_null()) if known else ok,
        prompt_tokens=prompt.sum(),
        predicted_tokens=pl.when(pl.len() > 0).then(_known_sum("predicted_cached")),
        real_tokens=pl.when(pl.len() > 0).then(_known_sum("real_cached")),
    )
    if transferred:
        tokens["real_tokens"] = None
    gap = _one(ok.filter(both), excess=100 * (real - predicted).sum(), prompt=prompt.sum())
    return records.CacheTotals(
        **counts,
        **tokens,
        known_share=_ratio(known, successes),
        predicted_hit_rate=_ratio(tokens["predicted_tokens"], tokens["prompt_tokens"]),
        real_hit_rate=_ratio(tokens["real_tokens"], tokens["prompt_tokens"]),
        gap_points=_ratio(gap["excess"], gap["prompt"]),
    )


def _constraints(ok: pl.LazyFrame) -> records.Constrained | None:
    complete, valid = pl.col("complete"), pl.col("valid")
    held = ok.filter(complete.is_not_null() | valid.is_not_null())
    sums = {"complete": complete.sum(), "valid": valid.sum(), "unchecked": valid.null_count()}
    totals = records.Constrained(**_one(held, requests=pl.len(), **sums))
    return totals if totals.requests else None


def _cross_check(ends: Sequence[End], real: dict[str, int | None]) -> records.CrossCheck | None:
    """Only an unbroken run can be checked: the server also counts the requests that a stop cut off."""
    if len(ends) != 1 or not (moved := ends[0].counters):
        return None
    totals = (
        records.Counted(moved.get("prompt_tokens"), real["input"]),
        records.Counted(moved.get("generation_tokens"), real["output"]),
        records.Counted(moved.get("cached_tokens", moved.get("prefix_cache_hits")), real["cached"]),
    )
    compared = [total.agrees for total in totals if total.agrees is not None]
    # Totals below ours are those of one replica, or of the time since a restart.
    partial = min(moved.values()) < 0 or moved.get("prompt_tokens", math.inf) < (real["input"] or 0)
    preemptions = None if partial else moved.get("preemptions")
    return records.CrossCheck(all(compared) if compared else None, *totals, preemptions)
