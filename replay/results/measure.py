"""The totals of a run, read back from requests.parquet a column at a time."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from replay.planning.settings import Settings
from replay.results.journalled import Results
from replay.store.records import History

TIMINGS = ("lag_ms", "ttft_ms", "tpot_ms", "gap_ms", "latency_ms", "traced_latency_ms")
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_OK = pl.col("status") == "ok"


def measure(path: Path, results: Results, history: History, settings: Settings) -> dict[str, Any]:
    rows = pl.scan_parquet(path, glob=False)
    ok = rows.filter(_OK)
    duration_s = sum(part.duration_s for part in history.parts)
    statuses = ("ok", "failed", "skipped", "pending")
    requests = _one(rows, selected=pl.len(), **{s: (pl.col("status") == s).sum() for s in statuses})
    failures = rows.filter(pl.col("status") == "failed").group_by("fault").len().sort("fault")
    real = _one(ok, **{name: _known_sum(f"real_{name}") for name in ("input", "output", "cached")})
    timings = {
        name: _gaps(results.gaps) if name == "gap_ms" else _spread(rows if name == "lag_ms" else ok, name)
        for name in TIMINGS
    }
    return {
        "requests": requests,
        "failures": dict(failures.collect(engine="streaming").rows()),
        "duration_s": duration_s,
        "throughput": {
            "requests_per_s": _ratio(requests["ok"], duration_s),
            "input_tokens_per_s": _ratio(real["input"], duration_s),
            "output_tokens_per_s": _ratio(real["output"], duration_s),
        },
        "goodput": _goodput(ok, settings.goodput, requests["ok"] + requests["failed"], duration_s),
        **timings,
        "counts": results.audit.totals(),
        "cache": _cache(ok, requests["ok"]),
        "constraints": _constraints(ok),
        "metrics": _cross_check(history, real),
    }


def _one(rows: pl.LazyFrame, **totals: pl.Expr) -> dict[str, Any]:
    return rows.select(**totals).collect(engine="streaming").row(0, named=True)


def _known_sum(name: str) -> pl.Expr:
    """A total with unknown parts is unknown."""
    return pl.when(pl.col(name).null_count() == 0).then(pl.col(name).sum())


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _spread(rows: pl.LazyFrame, name: str) -> dict[str, Any]:
    values = rows.select(name).drop_nulls().collect(engine="streaming").to_series().to_numpy()
    if not len(values):
        return {"count": 0, "mean": None, **dict.fromkeys(_PERCENTILES)}
    points = np.quantile(values, list(_PERCENTILES.values())).tolist()
    return {
        "count": len(values),
        "mean": float(values.mean()),
        **dict(zip(_PERCENTILES, points, strict=True)),
    }


def _gaps(seen: pl.DataFrame) -> dict[str, Any]:
    """The same figures as `_spread`, from each length and how often it occurred."""
    if seen.is_empty():
        return {"count": 0, "mean": None, **dict.fromkeys(_PERCENTILES)}
    seen = seen.sort("us")
    values, counts = seen["us"].to_numpy() / 1000, seen["count"].to_numpy()
    total = int(counts.sum())
    ranks = np.array(list(_PERCENTILES.values())) * (total - 1)
    below, above = (
        values[np.searchsorted(counts.cumsum(), r, "right")] for r in (np.floor(ranks), np.ceil(ranks))
    )
    points = (below + (above - below) * (ranks % 1)).tolist()
    return {
        "count": total,
        "mean": float(values @ counts) / total,
        **dict(zip(_PERCENTILES, points, strict=True)),
    }


def _goodput(
    ok: pl.LazyFrame, limits: dict[str, float] | None, attempts: int, duration_s: float
) -> dict[str, Any] | None:
    """A request that misses no limit but lacks a time is `unmeasured`. A single token needs no TPOT."""
    if not limits:
        return None
    met = [pl.col(name) <= limit for name, limit in limits.items() if name != "tpot_ms"]
    if "tpot_ms" in limits:
        met.append((pl.col("tpot_ms") <= limits["tpot_ms"]) | pl.col("real_output").eq_missing(1))
    verdict = pl.all_horizontal(met)
    good, unmeasured = _one(ok, good=verdict.sum(), unmeasured=verdict.null_count()).values()
    known = good or not unmeasured
    return {
        "limits": limits,
        "requests": good if known else None,
        "unmeasured": unmeasured,
        "share": _ratio(good, attempts) if known else None,
        "requests_per_s": _ratio(good, duration_s) if known else None,
    }


def _cache(ok: pl.LazyFrame, successes: int) -> dict[str, Any]:
    """The totals are over the requests with a real count, or over all where none has one.

    Predictions often end early, when the cache is still cold, so a total of only some would mislead.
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
    gap = _one(ok.filter(both), excess=100 * (real - predicted).sum(), prompt=prompt.sum())
    rates = {
        "predicted_hit_rate": _ratio(tokens["predicted_tokens"], tokens["prompt_tokens"]),
        "real_hit_rate": _ratio(tokens["real_tokens"], tokens["prompt_tokens"]),
        "gap_points": _ratio(gap["excess"], gap["prompt"]),
    }
    return counts | {"known_share": _ratio(known, successes)} | tokens | rates


def _constraints(ok: pl.LazyFrame) -> dict[str, int] | None:
    complete, valid = pl.col("complete"), pl.col("valid")
    totals = _one(
        ok.filter(complete.is_not_null() | valid.is_not_null()),
        requests=pl.len(),
        complete=complete.sum(),
        valid=valid.sum(),
        unchecked=valid.null_count(),
    )
    return totals if totals["requests"] else None


def _cross_check(history: History, real: dict[str, int | None]) -> dict[str, Any] | None:
    """Only an unbroken run can be checked: the server also counts the requests that a stop cut off."""
    end = history.parts[0].end
    if len(history.parts) > 1 or end is None or not end.counters:
        return None
    moved = end.counters
    pairs = {
        "input_tokens": (moved.get("prompt_tokens"), real["input"]),
        "output_tokens": (moved.get("generation_tokens"), real["output"]),
        "cached_tokens": (moved.get("cached_tokens", moved.get("prefix_cache_hits")), real["cached"]),
    }
    compared = [server == ours for server, ours in pairs.values() if server is not None and ours is not None]
    return {
        "agrees": all(compared) if compared else None,
        **{name: {"server": server, "responses": ours} for name, (server, ours) in pairs.items()},
        "preemptions": moved.get("preemptions"),
    }
