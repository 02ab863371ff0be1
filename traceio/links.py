"""Which requests the ids in `after` stand for."""

from __future__ import annotations

import polars as pl

UNIQUE_ID_BYTES = 20  # shorter ids may be counters, which start anew in each file


def waits(requests: pl.LazyFrame) -> pl.DataFrame:
    """A row for each wait: `source_row` waited for the end of `after_row`, which is a `source_row` too.

    An id means a request of the same file. It reaches another file only if it is too long for a counter, or
    if the two share their id scope. A request that is not among these, as after a selection, gives no row.
    """
    keys = ("source_row", "source_file", "id_scope", "session", "arrival")
    waiting = requests.select(*keys, id="after").filter(pl.col("id").list.len() > 0).explode("id")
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
