"""What a `Table` adds to a polars frame."""

import pandas as pd
import polars as pl

import analysis
from tests.analysis.odd_traces import FULL
from tests.analysis.traffic import START, trace_of


def test_a_table_is_a_polars_frame_that_shows_its_account():
    table = analysis.latency(trace_of([FULL, {**FULL, "ok": False}, {"at": START}]), by="model")
    assert isinstance(table, pl.DataFrame) and isinstance(table.to_pandas(), pd.DataFrame)
    account = "Rows used: 1. Left out: 2 (failed: 1; no end time: 1)."
    assert account in repr(table) and account in table._repr_html_()
    assert "Rows used" not in repr(table.filter(pl.col("count") > 5))
