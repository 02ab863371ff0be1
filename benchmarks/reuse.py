"""The LRU curve beside kvcache-simulator and libCacheSim, and its time and memory at full size.

    python -m benchmarks.reuse [--scale 0.05] [--mooncake conversation_trace.jsonl] [PART ...]

The parts are `process`, `kernel`, `scaling` and `agreement`. All inputs but the Mooncake file are synthetic.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import traceio
from analysis import Reuse
from analysis.cache.blocks import Blocks
from analysis.cache.curve import Curve
from analysis.cache.demand import Demand
from analysis.cache.tree import build_tree
from benchmarks.harness import Measured, Results, measure, peer, scratch, synthetic

CONFIG = "qwen3-32b-buckets"
ROWS, FULL_ROWS, FULL_IDS, TURNS = 300_000, 4_000_000, 293_000_000, 10_000

# libCacheSim reads its own binary format in C, which is its fastest path. The best of three counts.
_LIBCACHESIM = """
import sys, time
import libcachesim as lib
best = float("inf")
for _ in range(3):
    reader = lib.TraceReader(sys.argv[1], lib.TraceType.ORACLE_GENERAL_TRACE)
    cache = lib.LRU(int(sys.argv[2]))
    start = time.perf_counter()
    missed, _ = cache.process_trace(reader)
    best = min(best, time.perf_counter() - start)
print(best, 1 - missed)
"""


def ours(path: Path, cache: str, *options: object, **env: object) -> Measured:
    command = [sys.executable, "-m", "analysis", "reuse", path, "--json", *options]
    return measure(command, env={"DATASYS_TRACE_CACHE": cache, **env})


def simulator(path: Path, block_size: int, *options: object) -> Measured:
    program = peer("kvcache", "kvcache-simulator==0.1.3") / "kvcache-simulator"
    fixed = ["--model", "qwen3-32b", "--kv-precision", "bf16_fp16", "--policies", "lru", "--no-progress"]
    return measure(
        [program, "run", "--trace", path, "--block-size", block_size, "--format", "json", *fixed, *options]
    )


def as_mooncake(source: Path, target: Path) -> Path:
    """The same rows in arrival order, in the only layout that the simulator reads."""
    traceio.read(source, keep_duplicates=True, cache=False).requests.filter(pl.col("token_count") > 0).select(
        timestamp=pl.col("arrival").dt.epoch("ms") - pl.col("arrival").dt.epoch("ms").min(),
        input_length="token_count",
        output_length=pl.col("output_tokens").fill_null(1),
        hash_ids="block_ids",
    ).collect().write_ndjson(target)
    return target


def agree(results: Results, label: str, path: Path, block_size: int, theirs: dict[str, Any]) -> None:
    """The simulator scores the tokens of the last half only, so that half is ours too."""
    trace = traceio.read(path, block_size=block_size, cache=False)
    study = Reuse(trace, warmup=theirs["metadata"]["warmupRequests"])
    ceiling, expected = study.totals()["prefix_hit_tokens"][0], theirs["ceiling"]["hitTokens"]
    results.check(f"{label}: ceiling, hit tokens", ceiling == expected, f"{ceiling:,} and {expected:,}")
    points = {point["cacheBlocks"]: point["results"]["lru"]["hitTokens"] for point in theirs["points"]}
    gaps = {
        size: hits - points[size]
        for size, hits in study.curve(points)["capacity_blocks", "hit_tokens"].rows()
    }
    # The simulator has its own rule for a request larger than the cache, so smaller sizes are only shown.
    longest = trace.requests.select(pl.col("block_ids").list.len().max()).collect().item()
    fitting = [gap for size, gap in gaps.items() if size >= longest]
    equal = fitting.count(0)
    results.check(
        f"{label}: LRU sizes with equal hit tokens", 0 < equal == len(fitting), f"{equal} of {len(fitting)}"
    )
    results.show(
        f"  ours minus theirs below the longest request, {longest:,} blocks",
        [gap for size, gap in gaps.items() if size < longest],
    )


def process(results: Results, options: argparse.Namespace) -> None:
    rows = round(ROWS * options.scale)
    source = synthetic(CONFIG, rows)
    with scratch() as folder:
        small = as_mooncake(synthetic(CONFIG, 1000), Path(folder, "small.jsonl"))
        path = as_mooncake(source, Path(folder, "trace.jsonl"))
        # Both tools compile on first use, which neither is charged for.
        simulator(small, 16)
        kernels = {"NUMBA_CACHE_DIR": f"{folder}/kernels"}
        first, second = (ours(small, folder, "--block-size", 16, "--no-cache", **kernels) for _ in range(2))
        results.show("1,000 rows, first run ever (compiles)", first)
        results.show("1,000 rows, next run", second)
        trace = ours(small, folder, "--block-size", 16, NUMBA_DEBUG_CACHE=1, **kernels).stdout
        results.check("compiled kernels are cached", "data loaded" in trace and "data saved" not in trace)

        theirs = simulator(path, 16)
        results.show(f"kvcache-simulator --policies lru, {rows:,} rows", theirs)

        def median(file: Path, *flags: object) -> Measured:
            # Each run gets an empty cache folder, so it parses the JSONL and writes the Parquet copy.
            runs = [ours(file, f"{folder}/{file.stem}-{n}", *flags, **kernels) for n in range(3)]
            return sorted(runs, key=lambda run: run.wall_s)[1]

        same, swissai = median(path, "--block-size", 16), median(source)
        results.show("ours on the same file, median of 3", same)
        results.at_least("whole process against the simulator", theirs.wall_s / same.wall_s, 30)
        results.show("ours on the larger, unsorted SwissAI layout", swissai)
        results.show("  against the simulator's time above", f"{theirs.wall_s / swissai.wall_s:.2f}x")
        agree(results, "synthetic", path, 16, json.loads(theirs.stdout))


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def whole_curve(blocks: Blocks) -> Curve:
    runs = build_tree(blocks).runs
    return Curve(runs["above"], runs["length"], np.zeros(len(runs), np.int64), 1)


def kernel(results: Results, options: argparse.Namespace) -> None:
    demand = Demand.of(traceio.read(synthetic(CONFIG, round(ROWS * options.scale)), cache=False))
    count = len(demand.blocks.ids)
    seconds = best_seconds(lambda: whole_curve(demand.blocks))
    results.show(f"our curve at every size, {count:,} ids", f"{count / seconds / 1e6:,.1f} million ids/s")

    # libCacheSim has no prefix rule, so it is handed ids that are already chained, at no charge.
    chained, distinct = demand.numbered
    records = np.zeros(count, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = chained + 1, 1, -1
    with scratch() as folder:
        records.tofile(path := Path(folder, "trace.oracleGeneral.bin"))
        python = peer("libcachesim", "libcachesim==0.3.5") / "python"
        output = measure([python, "-c", _LIBCACHESIM, path, distinct // 10]).stdout
    theirs, hit_rate = map(float, output.split()[-2:])
    label = f"libCacheSim LRU, {distinct // 10:,} blocks ({hit_rate:.1%} hits)"
    results.show(label, f"{count / theirs / 1e6:,.1f} million ids/s")
    results.at_least("curve kernel against libCacheSim", theirs / seconds, 10)


def conversation(turns: int) -> Blocks:
    """Each turn repeats the one before, fills its padded last block and adds another."""
    lengths = np.arange(1, turns + 1)
    blocks = Blocks.of(np.empty(lengths.sum(), np.int32), lengths, np.zeros(turns))
    for start, end in zip(blocks.starts, blocks.ends, strict=True):
        blocks.ids[start:end] = np.arange(end - start)
    blocks.ids[blocks.ends - 1] = -lengths
    return blocks


def scaling(results: Results, options: argparse.Namespace) -> None:
    rows = round(FULL_ROWS * options.scale)
    cold, warm = [], []
    with scratch() as folder:
        ours(synthetic(CONFIG, 1000), folder)
        for size in (rows // 10, rows):
            # The real file's count is of all its rows, the twice-exported ones too.
            cold.append(ours(synthetic(CONFIG, size), folder, "--keep-duplicates"))
            warm.append(ours(synthetic(CONFIG, size), folder, "--keep-duplicates"))
            found = json.loads(warm[-1].stdout)
            results.show(f"{found['requests']:,} requests, {found['blocks']:,} ids, from JSONL", cold[-1])
            results.show("  from the Parquet copy", warm[-1])
    results.show("distinct ids, at most", f"{found['blocks'] - found['bucket_hits']:,}")
    wanted = FULL_IDS * options.scale
    results.check(
        "the input has the real file's ids",
        found["blocks"] >= wanted * 0.98,
        f"{found['blocks'] / wanted:.1%}",
    )
    results.at_most("peak memory", max(cold[1].peak_gb, warm[1].peak_gb), 6, " GB")
    results.at_most("time for ten times the rows, from JSONL", cold[1].wall_s / cold[0].wall_s, 12)
    results.at_most("time for ten times the rows, from Parquet", warm[1].wall_s / warm[0].wall_s, 12)

    # Every turn lists its whole history, so ten times the input is about 3.16 times the turns.
    seconds = []
    for turns in (round(TURNS * (options.scale / 10) ** 0.5), round(TURNS * options.scale**0.5)):
        blocks = conversation(turns)
        seconds.append(best_seconds(lambda blocks=blocks: whole_curve(blocks)))  # type: ignore[misc]
        results.show(
            f"kernel, one conversation of {turns:,} turns, {len(blocks.ids):,} ids", f"{seconds[-1]:.3f} s"
        )
    results.at_most("time for ten times the conversation's ids", seconds[1] / seconds[0], 12)


def agreement(results: Results, options: argparse.Namespace) -> None:
    if options.mooncake is None:
        results.show("Mooncake cross-check", "not run: give --mooncake FILE")
        return
    agree(
        results,
        "Mooncake",
        options.mooncake,
        512,
        json.loads(simulator(options.mooncake.resolve(), 512).stdout),
    )


PARTS = {"process": process, "kernel": kernel, "scaling": scaling, "agreement": agreement}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1, help="share of the full input sizes")
    parser.add_argument("--mooncake", type=Path, help="Mooncake's conversation_trace.jsonl")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}")
    results = Results(f"Reuse and the LRU curve, synthetic inputs at scale {options.scale:g}")
    for name in options.parts or PARTS:
        PARTS[name](results, options)
    results.finish()


if __name__ == "__main__":
    main()
