"""Which rows' block ids match: those of one model and one scope."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.common import cache

COLUMNS = ("model", "id_scope", "source_file")  # what the definitions below read

SCOPE = pl.coalesce("id_scope", "source_file", 0).alias("id_scope")


def from_hash(hashes: pl.Expr) -> pl.Expr:
    """A scope of 53 bits, which a float holds exactly."""
    return (hashes // 2**11).cast(pl.Int64)


def named(*names: object) -> int:
    return int(cache.digest(*names), 16) % 2**53


def namespace(requests: pl.LazyFrame) -> pl.Expr:
    """A text for each model and scope of these requests.

    A replay derives its tokens from it, so a stored run resumes only while the text stays as it is. A scope
    is therefore called after its first file, and further ones in that file are counted.
    """
    file = pl.col("source_file").fill_null(0)
    found = requests.group_by(SCOPE).agg(file.min(), pl.min("source_row")).sort("source_row", "id_scope")
    nth = pl.int_range(pl.len()).over("source_file")
    name = pl.when(nth == 0).then(file.cast(pl.String)).otherwise(pl.format("{}.{}", file, nth))
    names = SCOPE.replace_strict(*found.select("id_scope", name).collect(), return_dtype=pl.String)
    return pl.format("{} {}", names, pl.col("model").fill_null("")).alias("namespace")


class Numbering:
    """One number for each pair of model and scope: from 0, in order of first appearance, across calls."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str | None, int], int] = {}

    def of(self, rows: pl.DataFrame) -> NDArray[np.int64]:
        keys = rows.select("model", SCOPE)
        pairs = keys.unique(maintain_order=True)
        numbers = [self._numbers.setdefault(pair, len(self._numbers)) for pair in pairs.iter_rows()]
        pairs = pairs.with_columns(number=pl.Series(numbers, dtype=pl.Int64))
        numbered = keys.join(pairs, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")
        return numbered["number"].to_numpy(writable=True)
