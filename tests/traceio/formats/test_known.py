"""A format is its record, and the rest of the reader knows none by name."""

import ast
import json
from pathlib import Path

import polars as pl
import pytest

import traceio
from tests.traceio.reader_rows import refusal, write
from traceio import scopes
from traceio.formats import known
from traceio.formats.record import Format

LEDGER = Format(
    "ledger",
    marks=("tick cost.read pages",),
    columns={
        "arrival": "tick",
        "input_tokens": "cost.read",
        "output_tokens": "cost.written",
        "block_ids": "pages",
    },
    time_unit="us",
    block_size=8,
    id_scope="trace",
    models_by_file={"north": "org/north"},
    fails_without_output=True,
)


@pytest.fixture
def ledgers(tmp_path, monkeypatch):
    monkeypatch.setitem(known.FORMATS, LEDGER.name, LEDGER)
    rows = [{"Tick": 5 + n, "cost": {"read": 9, "written": 2 * n}, "pages": [4, 7]} for n in range(2)]
    return [write(tmp_path / f"north-{n}.jsonl", [row]) for n, row in enumerate(rows)]


def test_an_invented_format_needs_only_its_record(ledgers, tmp_path):
    trace = traceio.read(ledgers)
    assert (trace.format, trace.block_size, trace.records_failures) == ("ledger", 8, True)
    rows = trace.requests.select(pl.col("arrival").to_physical(), "model", "ok", "input_tokens", "block_ids")
    assert rows.collect().rows() == [
        (5000, "org/north", False, 9, [4, 7]),
        (6000, "org/north", True, 9, [4, 7]),
    ]
    assert "no column 'tick'" in refusal(write(tmp_path / "other.jsonl", [{"a": 1}]), format="ledger")


def test_ids_that_match_across_files_still_do_once_converted(ledgers, tmp_path):
    traceio.convert(traceio.read(ledgers), tmp_path / "both.parquet")
    rows = traceio.read(tmp_path / "both.parquet").requests.collect()
    assert (rows["source_file"].to_list(), scopes.Numbering().of(rows).tolist()) == ([0, 1], [0, 0])
    # A reader of version 1 would match ids by file.
    assert (
        json.loads(pl.read_parquet_metadata(tmp_path / "both.parquet")["datasys_trace"])["format_version"]
        == 2
    )


def test_no_code_compares_a_format_with_a_name():
    root = Path(traceio.__file__).parent.parent
    files = [file for package in ("traceio", "analysis", "replay") for file in (root / package).rglob("*.py")]
    found = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.Compare | ast.Match):
                continue
            texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            # An API is called "chat" too, and an option "table".
            names = known.FORMATS.keys() - (set() if "format" in ast.unparse(node) else {"chat", "table"})
            if texts & names:
                found.append(f"{file.name}: {ast.unparse(node)}")
    assert len(files) > 100 and found == []
