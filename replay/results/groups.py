"""A run's totals by replica, by session and by turn, from its requests table."""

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
    transferred = Feature.DISAGGREGATED in facts.server.features
    totals = rows.group_by("replica").agg(
        *_times("ttft"),
        *_times("latency"),
        requests=pl.len(),
        failed=(pl.col("status") == "failed").sum(),
        input_tokens=_PROMPT.filter(_OK).sum(),
        output_tokens=pl.col("real_output").filter(_OK).sum(),
        predicted_hit_rate=_hit_rate("predicted_cached"),
        real_hit_rate=pl.lit(None) if transferred else _hit_rate("real_cached"),
    )
    found = totals.collect(engine="streaming").rows_by_key("replica", named=True, unique=True)
    return [ReplicaTotals(replica=n, **one._asdict(), **found.get(n, {})) for n, one in enumerate(known)]


def session_times(rows: pl.LazyFrame) -> pl.LazyFrame:
    """A row for each session. Its `time_s` is null unless all its requests succeeded in one part."""
    sent_s = pl.col("sent_s")
    span_s = (sent_s + pl.col("latency_ms") / 1000).max() - sent_s.min()
    whole = _OK.all() & pl.col("part").min().eq_missing(pl.col("part").max())
    planned = rows.filter(pl.col("status") != "skipped")
    return planned.group_by("session_number").agg(time_s=pl.when(whole).then(span_s))


def by_turn(rows: pl.LazyFrame, simulated: bool) -> list[TurnTotals]:
    turn = pl.col("turn")
    group = (
        pl.when(turn > _SINGLE_TURNS).then(-(turn - 1).bitwise_leading_zeros().cast(pl.Int64)).otherwise(turn)
    )
    totals = (
        rows.filter(_OK, turn.is_not_null())
        .group_by(group.alias("group"))
        .agg(
            *_times("ttft"),
            first=turn.min(),
            last=turn.max(),
            requests=pl.len(),
            mean_input=_PROMPT.mean(),
            hit_rate=_hit_rate("predicted_cached" if simulated else "real_cached"),
        )
    )
    return [TurnTotals(**row) for row in totals.sort("first").drop("group").collect().iter_rows(named=True)]


def _times(name: str) -> list[pl.Expr]:
    times = pl.col(f"{name}_ms")
    return [times.quantile(point / 100, "linear").alias(f"{name}_p{point}_ms") for point in (50, 99)]


def _hit_rate(column: str) -> pl.Expr:
    """Unknown unless each successful request has a count."""
    cached, prompt = pl.col(column).filter(_OK), _PROMPT.filter(_OK).sum()
    return pl.when(cached.null_count() == 0, prompt > 0).then(cached.sum() / prompt)
