"""A trace's rows in a form that can be copied, cut and joined without breaking a session or a link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio import links, scopes
from traceio.common.errors import TraceError

Ints = NDArray[np.int64]

MOST_REQUESTS = 30_000_000
MOST_IDS = 500_000_000
ARRIVAL = pl.col("arrival").to_physical()
LENGTH = pl.coalesce("token_count", "input_tokens")
NUM_IDS = pl.col("block_ids").list.len().cast(pl.Int64)
PLACE = pl.int_range(pl.len())


@dataclass(frozen=True, eq=False)
class Requests:
    """What reshaping takes from a `Trace`, and gives back to it."""

    rows: pl.LazyFrame
    name: str
    format: str
    block_size: int | None
    timed: bool
    fingerprint: str
    derived: tuple[str, ...]
    selection: tuple[str, ...] = ()

    def described(self) -> str:
        history = "; ".join([*self.derived, *self.selection])
        return f"{self.name} ({history})" if history else self.name


def limit(requests: float, ids: float) -> None:
    if requests > MOST_REQUESTS or ids > MOST_IDS:
        raise TraceError(
            f"That takes {requests:,.0f} requests and {ids:,.0f} block ids in memory, and the limits are "
            f"{MOST_REQUESTS:,} and {MOST_IDS:,}. Select a window first, as with --since and --until."
        )


def size(requests: pl.LazyFrame) -> tuple[int, int]:
    """The requests, and their block ids."""
    return requests.select(pl.len(), NUM_IDS.sum()).collect(engine="streaming").row(0)


def gathered(parts: Sequence[pl.LazyFrame], salt: str) -> list[pl.DataFrame]:
    """Each part's rows as those of one file: every id, session and scope means one thing among them all.

    A link to a request that is not there is dropped, and with it the think time that counted from it.
    """
    limit(*np.sum([size(part) for part in parts], axis=0))
    return [
        _one_file(part.collect(), f"{number}:" if len(parts) > 1 else "", scopes.named(salt, number))
        for number, part in enumerate(parts, 1)
    ]


def _one_file(rows: pl.DataFrame, tag: str, salt: int) -> pl.DataFrame:
    places = links.wait_places(rows.lazy())
    sessions = pl.lit(pl.Series(links.session_numbers(rows.lazy(), places)))
    nth = pl.col("_session").rank("dense").over("session")
    name = pl.col("id") if rows["id"].is_unique().all() else pl.format("{}:{}", "source_row", "id")
    rows = rows.with_columns(_session=sessions).with_columns(
        id=tag + name,
        session=tag + pl.when(nth > 1).then(pl.format("{}#{}", "session", nth)).otherwise("session"),
        user=tag + pl.col("user"),
        # A short session label holds within its scope, so a turn with no block ids needs the scope too.
        id_scope=pl.when(NUM_IDS.count() > 0).then(scopes.SCOPE.cast(pl.Int64) ^ salt),
        source_file=pl.lit(0, pl.Int32),
    )
    found = pl.DataFrame({"_place": places[0], "_after": rows["id"].gather(places[1])}).group_by("_place")
    rows = rows.with_columns(_place=PLACE).join(found.agg("_after"), "_place", "left", maintain_order="left")
    after = pl.col("_after").fill_null([])
    lost = after.list.len() < pl.col("after").list.n_unique()
    return rows.with_columns(
        after=pl.when(pl.col("after").is_not_null()).then(after),
        think_s=pl.when(lost).then(None).otherwise("think_s"),
    ).drop("_session", "_place", "_after")


def sessions(rows: pl.DataFrame) -> Ints:
    return links.session_numbers(rows.lazy(), links.wait_places(rows.lazy()))


def with_arrivals(rows: pl.DataFrame, ns: Ints) -> pl.DataFrame:
    return rows.with_columns(arrival=pl.Series(ns).cast(rows.schema["arrival"]))
