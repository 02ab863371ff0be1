"""Sessions from rows that name only their parent. A chain may run through any parts of its file."""

from __future__ import annotations

import numpy as np
import polars as pl

from traceio import links
from traceio.formats.record import Layout


class Chains:
    """`add` each file once it is read, then `apply` to the sorted rows."""

    def __init__(self) -> None:
        self._found = pl.DataFrame(schema={"source_row": pl.Int64, "root": pl.String, "lost": pl.Boolean})

    def add(self, layout: Layout, first_row: int, parts: list[pl.DataFrame]) -> None:
        """`parts` hold the `id` and the `parent` of every row read, so a bad row breaks no chain."""
        if not parts:
            return
        rows = pl.concat(parts).with_row_index("place")
        known = rows.select(parent="id", to="place").unique("parent", keep="first")
        rows = rows.join(known, "parent", "left", maintain_order="left")
        pairs = rows.select("place", "to").drop_nulls().to_numpy().T.astype(np.int64)
        rows = rows.with_columns(chain=links.joined(np.arange(len(rows)), pairs))
        # A parent from before the file's start names the session, but is nothing to wait for.
        starts = pl.col("to").is_null()
        root = pl.coalesce(pl.when(starts).then(pl.coalesce("parent", "id")).max(), pl.first("id"))
        found = rows.select(
            source_row=pl.col("place").cast(pl.Int64) + first_row,
            root=pl.when("session" in layout.derived).then(root.over("chain")),
            lost=starts & pl.col("parent").is_not_null() & ("after" in layout.derived),
        )
        self._found.vstack(found, in_place=True)

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._found.is_empty():
            return rows
        places = self._found["source_row"].search_sorted(rows["source_row"]).clip(0, len(self._found) - 1)
        found = self._found[places]
        here = pl.lit(found["source_row"]) == pl.col("source_row")
        mended = {
            "session": pl.coalesce(pl.when(here).then(found["root"]), "session"),
            "after": pl.when(~(here & pl.lit(found["lost"]))).then("after"),
        }
        return rows.with_columns(**{name: value for name, value in mended.items() if name in rows})
