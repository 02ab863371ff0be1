"""Which rows' block ids match."""

import random

import polars as pl

from traceio import Quality, Trace, scopes


def test_scopes_are_numbered_by_first_appearance_however_the_rows_are_cut():
    draw = random.Random(0)
    rows = [
        (draw.choice(["a", "b", None]), draw.choice([None, None, 1, 7]), draw.randrange(3))
        for _ in range(200)
    ]
    seen = {}
    expected = [
        seen.setdefault((model, file if scope is None else scope), len(seen)) for model, scope, file in rows
    ]
    frame, numbering = (
        pl.DataFrame(rows, ["model", "id_scope", "source_file"], orient="row"),
        scopes.Numbering(),
    )
    assert [number for part in frame.iter_slices(7) for number in numbering.of(part)] == expected


def test_a_hand_made_trace_has_the_namespaces_that_stored_runs_know():
    trace = Trace(pl.LazyFrame({"model": ["m", None], "source_file": [3, None]}), Quality(2, 2))
    assert namespaces(trace) == ["3 m", "0 "]


def namespaces(trace):
    return trace.requests.select(scopes.namespace(trace.requests)).collect().to_series().to_list()


def test_a_namespace_follows_the_scope_and_not_the_file():
    rows = {"source_row": range(4), "source_file": [0, 1, 1, 1], "id_scope": [9, 9, 8, 7]}
    assert namespaces(Trace(pl.LazyFrame(rows), Quality(4, 4))) == ["0 ", "0 ", "1 ", "1.1 "]
