"""The sorter's hold on memory."""

import random

import polars as pl
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import write
from traceio.ingest import ordering
from traceio.parse import batch, unfolding


def test_a_nested_log_is_sorted_on_disk_in_small_runs_and_reads_the_same(tmp_path, monkeypatch):
    draw = random.Random(0)

    def session(n):
        turns = [{"t": draw.randrange(90), "in": 64, "out": 1, "hash_ids": [k]} for k in range(10)]
        return {"id": f"s{n}", "block_size": 64, "hash_id_scope": "local", "requests": turns}

    path = write(tmp_path / "t.jsonl", [session(n) for n in range(200)])
    whole = traceio.read(path, cache=False)
    monkeypatch.setattr(unfolding, "_PIECE_ROWS", 40)
    monkeypatch.setattr(batch, "BATCH_BYTES", 1)
    monkeypatch.setattr(ordering, "LEAN_RUN_BYTES", 8000)
    monkeypatch.setattr(ordering, "PIECE_BYTES", ordering.RUN_BYTES // 2)
    held = []

    def add(self, frame: pl.DataFrame, lean, add=ordering.Sorter.add):
        add(self, frame, lean)
        self._wait(0)
        sorted_rows = sum(len(p) for run in self._runs for p in run if isinstance(p, pl.DataFrame))
        held.append(sorted_rows + sum(map(len, self._held)))

    monkeypatch.setattr(ordering.Sorter, "add", add)
    trace = traceio.read(path)
    assert len(held) == 50 and max(held) < 200
    assert_frame_equal(trace.requests, whole.requests)
    assert trace.quality == whole.quality
