"""Which requests the ids in `after` stand for, and which requests make one session."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.scopes import SCOPE

UNIQUE_ID_BYTES = 20  # shorter ids may be counters, which start anew in each file
LINKED = (pl.col("after").list.len() > 0).fill_null(False)
IN_SESSION = pl.col("session").is_not_null() | LINKED


def any_row(requests: pl.LazyFrame, condition: pl.Expr) -> bool:
    return requests.select(condition.any()).collect(engine="streaming").item()


def waits(requests: pl.LazyFrame) -> pl.DataFrame:
    """A row for each wait: `source_row` waited for the end of `after_row`, which is a `source_row` too.

    An id means a request of the same file. It reaches another file only if it is too long for a counter, or
    if the two share their id scope. A request that is not among these, as after a selection, gives no row.
    """
    keys = ("source_row", "source_file", "id_scope", "session", "arrival")
    waiting = (
        requests.select(*keys, id="after")
        .filter(pl.col("id").list.len() > 0)
        .explode("id", empty_as_null=False)
    )
    pairs = waiting.join(requests.select(*keys, "id"), on="id", suffix="_to")
    file, scope, session = (pl.col(key).eq_missing(pl.col(f"{key}_to")) for key in keys[1:4])
    reaches = (pl.col("id").str.len_bytes() >= UNIQUE_ID_BYTES) | (scope & pl.col("id_scope").is_not_null())
    gap = pl.col("arrival") - pl.col("arrival_to")
    return (
        pairs.filter(file | reaches, pl.col("source_row") != pl.col("source_row_to"))
        .sort(~file, ~session, ~scope, gap.to_physical() < 0, gap.abs(), "source_row_to")
        .unique(["source_row", "id"], keep="first")
        .select("source_row", after_row="source_row_to")
        .sort("source_row", "after_row")
        .collect()
    )


def wait_places(requests: pl.LazyFrame) -> NDArray[np.int64]:
    """`waits` as two arrays of places among the requests: those that wait, and those that they wait for."""
    rows = requests.select("source_row").collect().to_series().to_numpy()
    order = np.argsort(rows)
    return order[np.searchsorted(rows, waits(requests).to_numpy().T, sorter=order)]


def session_numbers(requests: pl.LazyFrame, places: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Each request's session, from 0 in order of appearance. A request with no label is one of its own.

    A short label holds within its id scope, as a short id does. Sessions that `wait_places` link are one.
    """
    label = pl.col("session")
    scope = pl.when(label.str.len_bytes() < UNIQUE_ID_BYTES).then(SCOPE)
    first = pl.when(label.is_null()).then("place").otherwise(pl.min("place").over(label, scope))
    heads = requests.with_row_index("place").select(first).collect().to_series().to_numpy().astype(np.int64)
    return joined(heads, places)


def labels_in_one_scope(requests: pl.LazyFrame) -> pl.Expr:
    """`session` for a copy with one id scope: a short label that several use gets its scope's number."""
    label = pl.col("session")
    short = requests.select(label, SCOPE).filter(label.str.len_bytes() < UNIQUE_ID_BYTES)
    pairs = short.unique(maintain_order=True).collect()
    reused = pairs.filter(label.is_duplicated())
    if reused.is_empty():
        return label
    scopes = reused["id_scope"].unique(maintain_order=True)
    number = SCOPE.replace_strict(scopes, range(len(scopes)), default=None, return_dtype=pl.Int64)
    numbered = pl.when(label.is_in(reused["session"].implode())).then(pl.format("{}#{}", label, number))
    return numbered.otherwise(label).alias("session")


def joined(heads: NDArray[np.int64], places: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """Groups numbered from 0. `heads` is the first place of each one's group, and pairs of `places` merge."""
    while places is not None and (places := places[:, heads[places[0]] != heads[places[1]]]).size:
        ends = heads[places]
        np.minimum.at(heads, ends.max(axis=0), ends.min(axis=0))
        while (heads != (further := heads[heads])).any():
            heads = further
    return (np.cumsum(heads == np.arange(len(heads))) - 1)[heads]
