"""Which rows' block ids match: those of one model and one scope."""

from __future__ import annotations

import numpy as np
import polars as pl
from numpy.typing import NDArray

COLUMNS = ("model", "id_scope", "source_file")  # what the definitions below read

SCOPE = pl.coalesce("id_scope", "source_file", 0).alias("id_scope")
# A replay derives its tokens from this text, so a stored run resumes only while the text stays as it is.
NAMESPACE = pl.format("{} {}", SCOPE, pl.col("model").fill_null("")).alias("namespace")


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
