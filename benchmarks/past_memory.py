"""Parquet past memory: python -m benchmarks.past_memory PART [--rows N]"""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import WORK, Measured, Results, measure, peer, scratch
from traceio.inplace.opening import FEWEST_ROWS

Figures = dict[str, list[Any]]  # by measure: the count, sum, maximum and four percentiles

SHARD_ROWS = 10_000_000
_GROUP_ROWS, _MODELS = 1_000_000, 2_000
_CALLS = {"chat_stream": 0.72, "chat": 0.2, "completion": 0.03, "completion_stream": 0.02, "get_models": 0.03}
_MEASURES = {
    "latency_s": "(epoch_us(completed_at) - epoch_us(started_at)) / 1e6",
    "input_tokens": "it",
    "output_tokens": "ot",
    "ttft_s": "ttft",
    "cached_tokens": "ct",
}
_DUCKDB = """
import duckdb, json, sys
folder, temporary, quantile, measures = sys.argv[1:]
duckdb.execute("SET enable_progress_bar = false")
duckdb.execute(f"SET memory_limit = '4GB'; SET temp_directory = '{temporary}'")
rows = f"FROM '{folder}/*.parquet' WHERE function_name <> 'get_models'"
figures = lambda v: f"count({v}), sum({v}), max({v}), {quantile}({v}, [0.5, 0.9, 0.95, 0.99])"
values = json.loads(measures).values()
# Exact quantiles hold every value. One measure at a time takes less memory, and less time too.
queries = [*map(figures, values)] if quantile == "quantile_cont" else [", ".join(map(figures, values))]
print(json.dumps([x for query in queries for x in duckdb.execute(f"SELECT {query} {rows}").fetchone()]))
"""


def _rows(number: int) -> pa.Table:
    """Made up, with the columns and types of Chutes, at its mean rate of 200 requests a second."""
    draw, size = np.random.default_rng(number), _GROUP_ROWS

    def some(values: Any, known: float) -> pa.Array:
        return pa.array(values, mask=draw.random(size) > known)

    def named(prefix: str, count: int) -> pa.Array:
        names = pa.array([f"{prefix}{n:07}-5f85-5e50-a513-7c5324e8e839" for n in range(count)])
        return names.take(draw.zipf(1.3, size) % count)

    started = number * size * 5000 + np.sort(draw.integers(size * 5000, size=size))
    latency, inputs = draw.lognormal(1.7, 1.3, size), draw.lognormal(8, 1.5, size).astype(np.int64)
    return pa.table(
        {
            "invocation_id": np.arange(size) + number * size,
            "function_name": pa.array(_CALLS).take(draw.choice(len(_CALLS), size, p=[*_CALLS.values()])),
            "chute_id": named("c", _MODELS),
            "user_id": draw.zipf(1.2, size) % 300_000,
            "rehash_round": np.zeros(size, np.int64),
            "instance_id": named("a", 5 * _MODELS),
            "started_at": pa.array(started, pa.timestamp("us")),
            "completed_at": pa.array(started + (latency * 1e6).astype(np.int64), pa.timestamp("us")),
            "it": some(inputs, 0.97),
            "ot": some(draw.lognormal(5.3, 1.3, size).astype(np.int64), 0.97),
            "ct": some((inputs * draw.random(size)).astype(np.int64) // 64 * 64, 0.4),
            "ttft": some(latency * draw.random(size) / 4, 0.7),
        }
    )


def _shard() -> Path:
    path = WORK / "chutes-shard.parquet"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        groups = map(_rows, range(SHARD_ROWS // _GROUP_ROWS))
        first, partial = next(groups), path.with_suffix(".tmp")
        coded = ["function_name", "chute_id", "user_id", "rehash_round", "instance_id", "it", "ot", "ct"]
        with pq.ParquetWriter(partial, first.schema, use_dictionary=coded) as writer:
            for table in (first, *groups):
                writer.write_table(table)
        partial.rename(path)
    return path


def _linked(folder: str, rows: int) -> Path:
    """Links to one shard. Its ids are counters on a relative clock, so no row repeats another file's."""
    (shards := Path(folder, "shards")).mkdir()
    for number in range(math.ceil(rows / SHARD_ROWS)):
        os.link(_shard(), shards / f"{number}.parquet")
    return shards


@functools.cache
def _expected(copies: int) -> tuple[int, Figures]:
    """The requests in so many copies of the shard, and each measure's figures, by plain NumPy."""
    columns = ["started_at", "completed_at", "it", "ot", "ttft", "ct"]
    rows = pq.read_table(_shard(), columns=columns, filters=[("function_name", "!=", "get_models")])
    start, end, *others = (column.drop_null().to_numpy() for column in rows.columns)
    measures = dict(zip(("input_tokens", "output_tokens", "ttft_s", "cached_tokens"), others, strict=True))
    figures = {}
    for name, unsorted in {"latency_s": (end - start).astype(np.int64) / 1e6, **measures}.items():
        values = np.sort(unsorted)
        ranks = (len(values) * copies - 1) * np.array([0.5, 0.9, 0.95, 0.99])
        below, above = (values[rounded(ranks).astype(np.int64) // copies] for rounded in (np.floor, np.ceil))
        between = below + (above - below) * (ranks % 1)
        figures[name] = [len(values) * copies, float(values.sum()) * copies, values[-1], *between]
    return len(rows) * copies, figures


def _agree(ours: Figures, theirs: Figures) -> bool:
    return all(ours[n][0] == theirs[n][0] and np.allclose(ours[n], theirs[n], 1e-10, 0) for n in _MEASURES)


def _summary(rows: int) -> tuple[Measured, dict[str, Any]]:
    with scratch() as folder:
        command = [sys.executable, "-m", "analysis", "summary", _linked(folder, rows), "--json"]
        run = measure(command, env={"DATASYS_TRACE_CACHE": Path(folder, "cache")})
    return run, json.loads(run.stdout)


def _ours(results: Results, rows: int) -> Measured:
    run, summary = _summary(rows)
    copies, keys = math.ceil(rows / SHARD_ROWS), ("count", "sum", "max", "p50", "p90", "p95", "p99")
    requests, expected = _expected(copies)
    results.show(f"first summary of {summary['rows']['read']:,} rows", run)
    results.at_most("its peak memory", run.peak_gb, 4, " GB")
    counts = [summary["rows"][key] for key in ("read", "used", "selected", "skipped")]
    right = counts == [copies * SHARD_ROWS, requests, requests, copies * SHARD_ROWS - requests]
    results.check("its counts of rows are right", right, f"{counts[1]:,} requests")
    found = {name: [summary[name][key] for key in keys] for name in _MEASURES}
    results.check("its counts, sums and percentiles equal NumPy's", _agree(found, expected))
    return run


def _duckdb(results: Results, rows: int, exact: bool = True) -> Measured:
    python, quantile = peer("duckdb", "duckdb", "pyarrow") / "python", "quantile_cont"
    with scratch() as folder:
        given = _linked(folder, rows), Path(folder, "spill"), quantile if exact else "approx_quantile"
        run = measure([python, "-c", _DUCKDB, *given, json.dumps(_MEASURES)])
    results.show(f"DuckDB on {rows:,} rows, {'exact' if exact else 'approximate'} percentiles", run)
    if exact:
        found = iter(json.loads(run.stdout))
        figures = {name: [next(found), next(found), next(found), *next(found)] for name in _MEASURES}
        results.check(
            "its figures equal NumPy's", _agree(figures, _expected(math.ceil(rows / SHARD_ROWS))[1])
        )
    return run


def _compare(
    results: Results, what: str, ours: Measured, theirs: Measured, most: int, scale: float = 1
) -> None:
    results.at_most(f"time {what}", ours.wall_s / theirs.wall_s / scale, most)
    results.at_most(f"CPU time {what}", ours.cpu_s / theirs.cpu_s / scale, most)


def _tenfold(results: Results, rows: int) -> tuple[Measured, Measured]:
    """Both tools on a tenth of the rows, then ours on all. Gives ours on all and DuckDB's on the tenth."""
    tenth = math.ceil(max(rows / 10, FEWEST_ROWS) / SHARD_ROWS) * SHARD_ROWS  # fewer would take the copy
    small, theirs = _ours(results, tenth), _duckdb(results, tenth)
    _compare(results, "against DuckDB's on the same rows", small, theirs, 3)
    large = _ours(results, 10 * tenth)
    _compare(results, "at ten times the rows", large, small, 11)
    return large, theirs


def growth(results: Results, rows: int = 200_000_000) -> None:
    _tenfold(results, rows)


def billion(results: Results, rows: int = 10**9) -> None:
    """DuckDB's exact percentiles hold every value, 8 GB a measure, so its time on all rows is an estimate."""
    ours, tenth = _tenfold(results, rows)
    results.show("DuckDB on all rows: not run, but scaled up tenfold", f"{10 * tenth.wall_s:.0f} s")
    _compare(results, "against that estimate", ours, tenth, 3, 10)


def approximate(results: Results, rows: int = 10**9) -> None:
    """DuckDB alone, in the way that fits all rows of `billion` in its memory."""
    _duckdb(results, rows, exact=False)


def linked(results: Results, rows: int = 4_600_000_000) -> None:
    """The requests, and the known values of three measures, are more than 2^32."""
    _ours(results, rows)


def main() -> None:
    parts = {part.__name__: part for part in (growth, billion, approximate, linked)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    results = Results("Synthetic rows of the Chutes shape: links to one shard, which the page cache holds")
    _summary(FEWEST_ROWS)  # compiles the kernels, which would make the smaller run look slow
    parts[given.part](results, *filter(None, [given.rows]))
    results.finish()


if __name__ == "__main__":
    main()
