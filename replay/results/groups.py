"""A run's totals by replica, by session and by turn, from its requests table.

Each aggregate is a plain sum, minimum or maximum, which polars streams. For anything else it would hold
every column that the query names, so percentiles are taken apart, a column at a time.
"""

from typing import Any

import polars as pl

from replay.results.facts import ReplicaFacts, RunFacts
from replay.store.summary import ReplicaTotals, TurnTotals
from replay.wire.published import Feature

_OK = pl.col("status") == "ok"
_PROMPT = pl.coalesce("real_input", "sent_input")
_SINGLE_TURNS = 4  # later ones are grouped, up to each power of two


def by_replica(rows: pl.LazyFrame, facts: RunFacts) -> list[ReplicaTotals]:
    """One that got no request is listed too, as that is the worst balance."""
    known = list(facts.replicas)
    if facts.simulation and facts.simulation.replicas > 1:
        known = [ReplicaFacts(num_blocks=facts.server.num_blocks)] * facts.simulation.replicas
    if not known:
        return []
    found = _totals(
        rows.with_columns(group=pl.col("replica").cast(pl.Int32)),
        ("ttft", "latency"),
        {"predicted_hit_rate": pl.col("predicted_cached"), "real_hit_rate": _real_hits(facts)},
        requests=pl.len(),
        failed=(pl.col("status") == "failed").sum(),
        input_tokens=pl.when(_OK).then(_PROMPT).sum(),
        output_tokens=pl.when(_OK).then("real_output").sum(),
    )
    return [ReplicaTotals(replica=n, **one._asdict(), **found.get(n, {})) for n, one in enumerate(known)]


def session_times(rows: pl.LazyFrame) -> pl.LazyFrame:
    """A row for each session. Its `time_s` is null unless all its requests succeeded in one part."""
    sent_s, part = pl.col("sent_s"), pl.col("part")
    sessions = (
        rows.filter(pl.col("status") != "skipped")
        .group_by("session_number")
        .agg(
            start_s=sent_s.min(),
            end_s=(sent_s + pl.col("latency_ms") / 1000).max(),
            others=(~_OK).sum(),
            first=part.min(),
            last=part.max(),
        )
    )
    whole = (pl.col("others") == 0) & pl.col("first").eq_missing(pl.col("last"))
    return sessions.select("session_number", time_s=pl.when(whole).then(pl.col("end_s") - pl.col("start_s")))


def by_turn(rows: pl.LazyFrame, facts: RunFacts) -> list[TurnTotals]:
    turn = pl.col("turn")
    group = (
        pl.when(turn > _SINGLE_TURNS).then(-(turn - 1).bitwise_leading_zeros().cast(pl.Int32)).otherwise(turn)
    )
    found = _totals(
        rows.filter(_OK, turn.is_not_null()).with_columns(group=group),
        ("ttft",),
        {"hit_rate": pl.col("predicted_cached") if facts.simulation else _real_hits(facts)},
        first=turn.min(),
        last=turn.max(),
        requests=pl.len(),
        mean_input=_PROMPT.mean(),
    )
    return sorted((TurnTotals(**totals) for totals in found.values()), key=lambda totals: totals.first)


def _real_hits(facts: RunFacts) -> pl.Expr:
    """Tokens that came from a prefill server are counted as cached, and make no hit rate."""
    return pl.when(Feature.DISAGGREGATED not in facts.server.features).then("real_cached")


def _totals(
    rows: pl.LazyFrame, times: tuple[str, ...], hits: dict[str, pl.Expr], **plain: pl.Expr
) -> dict[int, dict[str, Any]]:
    """By `group`. A hit rate is unknown unless each successful request has a count."""
    sums = {name: pl.when(_OK).then(cached).sum() for name, cached in hits.items()}
    sums |= {f"no {name}": (_OK & cached.is_null()).sum() for name, cached in hits.items()}
    prompt = pl.col("prompt")
    totals = (
        rows.group_by("group")
        .agg(**plain, **sums, prompt=pl.when(_OK).then(_PROMPT).sum())
        .select(
            "group",
            *plain,
            **{
                name: pl.when(pl.col(f"no {name}") == 0, prompt > 0).then(pl.col(name) / prompt)
                for name in hits
            },
        )
        .collect(engine="streaming")
    )
    for name in times:
        values = rows.select("group", ms=f"{name}_ms").collect(engine="streaming")
        points = {f"{name}_p{point}_ms": pl.col("ms").quantile(point / 100, "linear") for point in (50, 99)}
        totals = totals.join(values.group_by("group").agg(**points), on="group")
    return totals.rows_by_key("group", named=True, unique=True)
