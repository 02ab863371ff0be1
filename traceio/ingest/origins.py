"""Where each row comes from: its file, its place there, and the scope of its block ids.

Rows that were read before bring these along, so a trace is the same whether its sources are read directly or
by way of converted files and frames. A new scope is a hash of its rows, which lets the pieces of one source
find each other wherever they meet again, and keeps other sources apart.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio import scopes
from traceio.trace import SCHEMA

_HASHED = {name: SCHEMA[name] for name in ("id", "arrival", "model", "input_tokens", "output_tokens")}
_KEYS = ("source_file", "id_scope")


@dataclass
class Origin:
    """A file or frame that is being read."""

    scope: int | None = None  # of all its block ids, where the format or a shard's name or metadata says so
    real_ids: bool = False  # even an id that equals its `source_row` is the source's own
    rows_before_selection: int = 0
    selected_from: str | None = None  # the same for all converted selections of one source
    has_waits: bool = False  # a row with no `after` then waited for nothing
    first_row: int = 0
    first_file: int = 0
    earlier_rows: list[pl.DataFrame] = field(default_factory=list)


class Origins:
    """`note` every batch in order, then `settle`, then `apply` to the sorted rows."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._origins: list[Origin] = []
        self._files = 0
        self._digests: list[pl.DataFrame] = []
        self._scopes: pl.DataFrame | None = None
        self._rows: NDArray[np.int64] | None = None

    def note(self, origin: Origin, first_row: int, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows with `source_file`, and with no id that was only made up.

        Selections of one source may overlap, so their rows get a `row_key` by which the sorter finds copies.
        """
        if not self._origins or self._origins[-1] is not origin:
            origin.first_row, origin.first_file = first_row, self._files
            self._origins.append(origin)
        file, label = pl.lit(0), pl.col("id_scope") if "id_scope" in frame else pl.lit(None, pl.Int64)
        if read_before := "earlier_row" in frame and "earlier_file" in frame:
            origin.earlier_rows.append(frame.select("source_row", "earlier_row"))
            file = pl.col("earlier_file").fill_null(0)
            if origin.selected_from:
                row = pl.struct("earlier_file", *(name for name in _HASHED if name in frame))
                frame = frame.with_columns(row_key=pl.struct(row, of=pl.lit(origin.selected_from)).hash())
            if "id" in frame and not origin.real_ids:
                is_real = pl.col("id").ne_missing(pl.col("earlier_row").cast(pl.String))
                if "after" in frame:  # other rows may name it
                    is_real |= pl.col("after").is_not_null()
                frame = frame.with_columns(pl.when(is_real).then("id"))
        elif origin.scope is not None:
            label = label.fill_null(0) ^ origin.scope
        frame = frame.with_columns(source_file=(file + origin.first_file).cast(pl.Int32), id_scope=label)
        last_file = frame.select(pl.max("source_file").fill_null(origin.first_file)).item()
        self._files = max(self._files, last_file + 1)
        if "block_ids" in frame and frame["block_ids"].count():
            lasting = pl.col("id_scope").is_not_null() & (read_before or origin.scope is not None)
            self._digests.append(_digests(frame).with_columns(lasting=lasting))
        return frame.drop("earlier_row", "earlier_file", strict=False)

    def settle(self, rows_read: int) -> None:
        if any(origin.earlier_rows for origin in self._origins):
            self._rows = self._row_numbers(rows_read)
        if not self._digests:
            return
        digest, found = pl.col("digest"), pl.concat(self._digests)
        found = found.group_by(*_KEYS, "lasting", maintain_order=True).agg(digest.sum())
        scope = pl.when("lasting").then("id_scope").otherwise(scopes.from_hash(digest))
        # Files with the very same rows are still different sources.
        twin = pl.int_range(pl.len()).over("scope", "digest")
        apart = scopes.from_hash(pl.struct("scope", twin=twin, whole=digest.sum()).hash())
        found = found.with_columns(scope=scope)
        self._scopes = found.select(
            *_KEYS,
            scope=scopes.from_hash(digest.sum())
            if self._shared
            else pl.when(twin == 0).then("scope").otherwise(apart),
        )

    def _row_numbers(self, rows_read: int) -> NDArray[np.int64]:
        """Each row's `source_row`, by its position among the rows read."""
        numbers, start = [], 0
        for origin, end in zip(
            self._origins, [*(origin.first_row for origin in self._origins[1:]), rows_read], strict=True
        ):
            within = np.arange(end - origin.first_row)
            if origin.earlier_rows:
                now, earlier = pl.concat(origin.earlier_rows)
                if not earlier.has_nulls() and earlier.n_unique() == len(earlier):  # not so in stacked frames
                    within[now.to_numpy() - origin.first_row] = earlier.to_numpy()
            numbers.append(within + start)
            start += max(int(within.max()) + 1, origin.rows_before_selection)
        return np.concatenate(numbers)

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._rows is not None:
            numbers = pl.Series(self._rows)
            rows = rows.with_columns(
                **{name: numbers.gather(rows[name]) for name in ("source_row", "copy_of")}
            )
        if "after" in rows and (files := [origin.first_file for origin in self._origins if origin.has_waits]):
            none = pl.when(pl.col("source_file").is_in(files)).then(pl.lit([], SCHEMA["after"]))
            rows = rows.with_columns(pl.col("after").fill_null(none))
        scope = pl.lit(None, pl.Int64)
        if self._scopes is not None:
            keys = rows.select(_KEYS).join(
                self._scopes, _KEYS, "left", nulls_equal=True, maintain_order="left"
            )
            scope = pl.lit(keys["scope"])
        if rows["id"].has_nulls():
            rows = rows.with_columns(pl.col("id").fill_null(pl.col("source_row").cast(pl.String)))
        return rows.with_columns(id_scope=scope)


def _digests(frame: pl.DataFrame) -> pl.DataFrame:
    """A hash of each scope's rows that adds up over batches, whatever the rows' order."""
    plain = frame.match_to_schema(_HASHED, missing_columns="insert", extra_columns="ignore")
    hashes = plain.with_columns(frame["block_ids"].list.sum()).hash_rows() * frame["block_ids"].is_not_null()
    return frame.select(*_KEYS, digest=hashes).group_by(_KEYS, maintain_order=True).sum()
