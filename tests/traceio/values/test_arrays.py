import random

import polars as pl
import pytest

from traceio.values import arrays


@pytest.mark.parametrize("seed", range(20))
def test_the_items_of_any_slice_of_lists(seed):
    chance = random.Random(seed)
    choices = [[], [1], [2, None], [3, 4, 5], *[None] * (seed % 2)]
    parts = [chance.choices(choices, k=chance.randrange(6)) for _ in range(2)]
    column = pl.concat([pl.Series(part, dtype=pl.List(pl.Int64)) for part in parts], rechunk=False)
    column = column.slice(chance.randrange(4), chance.randrange(9))
    items = arrays.items(column)
    assert items.dtype == pl.Int64
    assert items.to_list() == [item for one in column.to_list() for item in one or ()]
