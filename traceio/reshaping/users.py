"""More or fewer users: whole parties are drawn, and copies get their own times, names and private blocks."""

from __future__ import annotations

import math

import numpy as np
import polars as pl

from traceio import scopes
from traceio.reshaping import prefixes
from traceio.reshaping.rows import NUM_IDS, PLACE, Ints, limit, sessions, size, with_arrivals
from traceio.values.chain import flat, nested

_USUAL_SHIFT_S = 1800  # keeps the shape of a day


def scaled(
    rows: pl.DataFrame,
    factor: float,
    block_size: int | None,
    *,
    timed: bool,
    common: int | None,
    shift_s: float | None,
    seed: int,
    tag: str,
) -> pl.DataFrame:
    """`tag` makes the copies' names differ from those of any earlier copies."""
    limit(*(count * factor for count in size(rows.lazy())))
    if block_size:
        shared, party = prefixes.split(rows, prefixes.Prefixes.of(rows, block_size), common)
    else:
        shared, party = np.zeros(len(rows), np.int64), sessions(rows)
    draws = np.random.RandomState(seed % 2**32)  # numpy never changes this stream
    drawn = _drawn(party, factor % 1, draws, at_least_one=factor < 1)
    if factor < 1:
        return rows.filter(drawn)
    # With no times, the order of the rows is the clock.
    times = rows["arrival"].to_physical().to_numpy() if timed else np.arange(len(rows)) * 10**9
    copy, place = np.divmod(np.arange(len(rows) * int(factor)), len(rows))
    copy, place = np.r_[copy, np.full(drawn.sum(), int(factor))], np.r_[place, np.flatnonzero(drawn)]
    shifts = _shifts(math.ceil(factor), int(np.ptp(times)), shift_s, draws)
    times = times[place] + _moves(times, party, shifts, draws)[copy, party[place]]
    order = np.argsort(times, kind="stable")
    copy, place = copy[order], place[order]
    copies = _renamed(rows, copy, place, tag)
    if block_size:
        copies = copies.with_columns(_own_blocks(rows, shared, copy, place, tag))
    return with_arrivals(copies, times[order]) if timed else copies


def _drawn(party: Ints, share: float, draws: np.random.RandomState, at_least_one: bool) -> np.ndarray:
    """Marks whole parties that hold about this share of the requests."""
    sizes = np.bincount(party)
    order = draws.permutation(len(sizes))
    taken = np.count_nonzero(np.cumsum(sizes[order]) - sizes[order] / 2 <= share * len(party))
    return np.isin(party, order[: max(int(taken), at_least_one)])


def _shifts(copies: int, span_ns: int, most_s: float | None, draws: np.random.RandomState) -> Ints:
    """One for each copy, spread over both directions. A copy moves as one, so its bursts stay bursts."""
    most = min(_USUAL_SHIFT_S * 1e9, span_ns / 4) if most_s is None else min(most_s * 1e9, span_ns)
    around = (np.arange(copies) + draws.uniform(-0.25, 0.25, copies)) / copies
    return (((2 * around + 1) % 2 - 1) * most).astype(np.int64)


def _moves(times: Ints, party: Ints, shifts: Ints, draws: np.random.RandomState) -> Ints:
    """How far each party moves in each copy. What a shift pushes over one end comes in at the other.

    A party that would be cut in two goes whole to the end that holds most of it, within one of its own gaps.
    It then stands for the sessions that a recording cuts off there, and keeps the load even.
    """
    span, times = int(np.ptp(times)), times - times.min()
    first, last = np.full(party.max() + 1, span), np.zeros(party.max() + 1, np.int64)
    np.minimum.at(first, party, times)
    np.maximum.at(last, party, times)
    lasts, start = last - first, (first + shifts[:, None]) % (span + 1)
    # One that lasts as long as the trace still has to move, or its copies would arrive together.
    room = np.minimum(np.maximum(span - lasts, span // 100), lasts // np.bincount(party))
    inset = (draws.random_sample(start.shape) * room).astype(np.int64)
    at_an_end = np.where((start + lasts // 2 < span) & (lasts + inset <= span), span - lasts - inset, inset)
    moves = np.where(start + lasts > span, at_an_end, start) - first
    moves[0] = 0
    return moves


def _renamed(rows: pl.DataFrame, copy: Ints, place: Ints, tag: str) -> pl.DataFrame:
    number = pl.col("_copy")
    mark = pl.when(number > 0).then(pl.format(f"{tag}.{{}}:", number)).otherwise(pl.lit(""))
    copies = rows.with_columns(block_ids=None)[place].with_columns(_copy=copy)
    copies = copies.with_columns(mark.alias("_mark"), _place=PLACE)
    waits = (
        copies.filter(pl.col("after").list.len() > 0)
        .select("_place", "_mark", "after")
        .explode("after", empty_as_null=False)
    )
    after = waits.group_by("_place").agg(_after=pl.col("_mark") + pl.col("after"))
    return (
        copies.join(after, "_place", "left", maintain_order="left")
        .with_columns(
            *((pl.col("_mark") + pl.col(name)).alias(name) for name in ("id", "session", "user")),
            after=pl.coalesce("_after", "after"),
            block_ids=pl.lit(None, rows.schema["block_ids"]),
        )
        .select(rows.columns)
    )


def _own_blocks(rows: pl.DataFrame, shared: Ints, copy: Ints, place: Ints, tag: str) -> pl.DataFrame:
    """Common blocks keep one id in all copies. Each copy has its own range of ids for the others."""
    listed = rows.select(NUM_IDS.fill_null(0)).to_series().to_numpy()
    distinct, ids = np.unique(flat(rows["block_ids"].fill_null([])), return_inverse=True)
    ids = flat(nested(ids, listed).gather(place))
    stretches = np.stack([shared, listed - shared], axis=1)[place]
    ids = ids + np.repeat(np.outer(copy, [0, len(distinct)]).ravel(), stretches.ravel())
    # Where each session numbers its own ids, each new one does too.
    alone = (pl.col("session").n_unique() == 1) & (pl.col("session").count() > 0) & (pl.max("_shared") == 0)
    facts = rows.with_columns(_shared=shared).select(
        "id_scope", alone=alone.over("id_scope"), known=NUM_IDS.is_not_null()
    )
    salts = pl.Series([scopes.named(tag, number) for number in range(copy.max() + 1)]).gather(copy)
    scope = pl.col("id_scope")
    return facts[place].select(
        block_ids=pl.when("known").then(nested(ids, listed[place])),
        id_scope=pl.when("alone").then(scope ^ pl.lit(salts)).otherwise(scope),
    )
