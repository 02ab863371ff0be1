"""Parquet past memory: python -m benchmarks.past_memory [growth | billion | linked] [--rows N]"""

from __future__ import annotations

import argparse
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
# Exact quantiles hold every value, so those take one measure at a time.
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


def _summary(shards: Path, *options: str) -> tuple[Measured, dict[str, Any]]:
    command = [sys.executable, "-m", "analysis", "summary", shards, "--json", *options]
    run = measure(command, env={"DATASYS_TRACE_CACHE": shards.with_name("cache")})
    return run, json.loads(run.stdout)


def _duckdb(shards: Path, quantile: str) -> tuple[Measured, dict[str, list[float]]]:
    python = peer("duckdb", "duckdb", "pyarrow") / "python"
    run = measure([python, "-c", _DUCKDB, shards, shards.with_name("spill"), quantile, json.dumps(_MEASURES)])
    found = iter(json.loads(run.stdout))
    return run, {name: [next(found), next(found), next(found), *next(found)] for name in _MEASURES}


def _figures(summary: dict[str, Any], name: str) -> list[float]:
    return [summary[name][key] for key in ("count", "sum", "max", "p50", "p90", "p95", "p99")]


def _beside_duckdb(results: Results, rows: int, exact: bool) -> Measured:
    with scratch() as folder:
        ours, summary = _summary(shards := _linked(folder, rows))
        results.show(f"first summary of {summary['rows']['read']:,} rows", ours)
        results.at_most("its peak memory", ours.peak_gb, 4, " GB")
        theirs, figures = _duckdb(shards, "quantile_cont" if exact else "approx_quantile")
    results.show(f"DuckDB, with {'exact' if exact else 'approximate'} percentiles", theirs)
    same = slice(None if exact else 3)
    agree = all(np.allclose(_figures(summary, n)[same], figures[n][same], 1e-10, 0) for n in _MEASURES)
    results.check("the exact figures equal DuckDB's", agree, "")
    results.at_most("CPU time against DuckDB's", ours.cpu_s / theirs.cpu_s, 3)
    return ours


def growth(results: Results, rows: int = 200_000_000) -> None:
    small = _beside_duckdb(results, rows // 10, exact=True)
    with scratch() as folder:
        large, summary = _summary(_linked(folder, rows))
    results.show(f"first summary of {summary['rows']['read']:,} rows", large)
    results.at_most("CPU time at ten times the rows", large.cpu_s / small.cpu_s, 11)


def billion(results: Results, rows: int = 10**9) -> None:
    _beside_duckdb(results, rows, exact=False)


def linked(results: Results, rows: int = 4_700_000_000) -> None:
    """Counts past 2^32 must be those of one shard, times the shards."""
    with scratch() as folder:
        _, one = _summary(_linked(folder, 1))
    with scratch() as folder:
        run, many = _summary(_linked(folder, rows))
    times = math.ceil(rows / SHARD_ROWS)
    results.show(f"first summary of {many['rows']['selected']:,} requests", run)
    results.at_most("its peak memory", run.peak_gb, 4, " GB")
    results.check("the rows add up", many["rows"] == {k: times * n for k, n in one["rows"].items()}, "")
    for name in _MEASURES:
        count, total, most, *_ = _figures(one, name)
        right = many[name]["count"] == times * count and many[name]["max"] == most
        results.check(name, right and math.isclose(many[name]["sum"], times * total), f"{times * count:,}")


def main() -> None:
    parts = {part.__name__: part for part in (growth, billion, linked)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    results = Results("Synthetic rows of the Chutes shape")
    parts[given.part](results, *filter(None, [given.rows]))
    results.finish()


if __name__ == "__main__":
    main()
