"""The simulator's speed and memory, beside AISimulate on the same requests and limits.

    python -m benchmarks.simulating [peer] [scaling] [routers] [idle] [compiling] [--mooncake FILE]

All traces but Mooncake's are synthetic. A large one repeats a small one with new ids, at the same load.
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import click
import polars as pl
import pyarrow.parquet as pq

import traceio
from analysis.routing.rules import ROUTERS
from benchmarks import aisimulate
from benchmarks.harness import Measured, Results, measure, scratch, synthetic
from benchmarks.reuse import CONFIG, as_mooncake
from tracesim.engine.traffic import Traffic
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.simulate import Simulator, run_deployment

PROFILE = "h100-qwen3-32b"
FLEET = {"replicas": 8, "kv_blocks": 16_832, "max_model_len": 131_072}
BASE_ROWS, RATE, FULL_REQUESTS = 20_000, 20, 4_000_000
REPEATS = 3


@dataclass(frozen=True)
class Setting:
    results: Results
    folder: Path
    mooncake: Path | None
    scale: float

    @cached_property
    def buckets(self) -> Path:
        source = synthetic(CONFIG, BASE_ROWS, span_s=BASE_ROWS / RATE)
        path = as_mooncake(source, self.folder / "buckets.jsonl")
        pl.read_ndjson(path).filter(pl.col("output_length") > 0).write_ndjson(path)
        return path

    def ours(self, trace: Path, id_tokens: int, **env: object) -> Measured:
        """A whole process, which has no copy of the trace yet, and writes the run folder with its page."""
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in FLEET.items())
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            command = [sys.executable, "-m", "tracesim", "simulate", trace, "--profile", PROFILE, *flags]
            command += ["--block-size", id_tokens, "--out", f"{name}/run", "--json"]
            return measure(command, env={"DATASYS_TRACE_CACHE": f"{name}/cache", **env})

    def theirs(self, trace: Path, id_tokens: int) -> tuple[Measured, float]:
        """The whole process, and the seconds that it gives for the simulation."""
        fleet, folder = Deployment(profile=PROFILE, **FLEET), self.folder / f"peer-{trace.stem}"  # type: ignore[arg-type]
        model = fleet.measured.model
        process = aisimulate.predict(trace, id_tokens, model, fleet.limits, folder, replicas=fleet.replicas)
        return process, json.loads((folder / "out/prediction.json").read_text())["wall_time_ms"] / 1000


def prepared(trace: Path, id_tokens: int, **options: object) -> tuple[Traffic, Deployment]:
    rows = traceio.read(trace, block_size=id_tokens, cache=False)
    simulator = Simulator.of(rows, PROFILE, None, FLEET | options, lambda plan: None)
    return simulator.prepare()[1], simulator.deployment


def simulation_s(traffic: Traffic, fleet: Deployment, clock: Callable[[], float] = time.thread_time) -> float:
    """The median, from setting the fleet up to the last request's end. Ours runs on one thread."""
    seconds = []
    for _ in range(REPEATS):
        start = clock()
        run_deployment(traffic, fleet, None, quiet=True)
        seconds.append(clock() - start)
    return statistics.median(seconds)


def peer(setting: Setting) -> None:
    results, trace = setting.results, setting.mooncake
    if trace is None:
        results.show("Mooncake conversation", "not run: give --mooncake FILE")
        return
    own_s = simulation_s(*prepared(trace, 512), time.perf_counter)
    process, their_s = setting.theirs(trace, 512)
    own = sorted((setting.ours(trace, 512) for _ in range(REPEATS)), key=lambda run: run.wall_s)[REPEATS // 2]
    results.show("AISimulate on Mooncake conversation", f"{process}; simulation {their_s:.2f} s")
    results.show(f"ours, median of {REPEATS}", f"{own}; simulation {own_s:.2f} s")
    results.at_least("whole process", process.wall_s / own.wall_s, 5)
    results.show("  in CPU time", f"{process.cpu_s / own.cpu_s:.2f}x")
    results.at_least("the simulation itself", their_s / own_s, 15)


def repeated(base: pl.DataFrame, times: int, path: Path) -> Path:
    """The ids are numbered without gaps first, so that all fit 32 bits, as those of the real file do."""
    distinct = base["hash_ids"].explode(empty_as_null=False).unique().sort()
    span_ms, ids = base["timestamp"][-1] + 1, len(distinct)
    base = base.with_columns(pl.col("hash_ids").list.eval(pl.element().replace_strict(distinct, range(ids))))
    with pq.ParquetWriter(path, base.to_arrow().schema) as writer:
        for number in range(times):
            later = pl.col("timestamp") + number * span_ms, pl.col("hash_ids") + number * ids
            writer.write_table(base.with_columns(later).to_arrow())
    return path


def scaling(setting: Setting) -> None:
    results, base = setting.results, pl.read_ndjson(setting.buckets)
    own_s = simulation_s(*prepared(setting.buckets, 16), time.perf_counter)
    process, their_s = setting.theirs(setting.buckets, 16)
    results.show(f"AISimulate on {len(base):,} bucket requests", f"{process}; simulation {their_s:.2f} s")
    results.show("  our simulation of the same", f"{own_s:.3f} s, {their_s / own_s:.1f}x")
    tenth, runs = -(-round(FULL_REQUESTS * setting.scale) // (10 * len(base))), []
    for times in (tenth, 10 * tenth):
        runs.append(setting.ours(repeated(base, times, setting.folder / "large.parquet"), 16))
        requests = json.loads(runs[-1].stdout)["requests"]["ok"]
        ids = times * int(base["hash_ids"].list.len().sum())
        results.show(f"ours on {requests:,} requests, {ids:,} ids, from Parquet", runs[-1])
    small, large = runs
    results.at_most("peak memory", large.peak_gb, 6, " GB")
    results.at_most("time for ten times the requests", large.wall_s / small.wall_s, 12)
    results.show("  in CPU time", f"{large.cpu_s / small.cpu_s:.2f}x")
    rate = requests / large.wall_s
    results.show(
        "requests a second, whole process against whole", f"{rate * process.wall_s / len(base):.1f}x"
    )
    results.at_least(
        "requests a second, our whole process against its simulation", rate * their_s / len(base), 30
    )


def routers(setting: Setting) -> None:
    """Eight times the replicas get eight times the rate."""
    for trace, id_tokens in ((setting.buckets, 16), (setting.mooncake, 512)):
        if trace is not None:
            traffic, fleet = prepared(trace, id_tokens, replicas=64, speed=8)
            seconds = {name: simulation_s(traffic, replace(fleet, router=name)) for name in ROUTERS}
            setting.results.show(trace.stem, ", ".join(f"{name} {s:.2f} s" for name, s in seconds.items()))
            ratio = seconds["kv-aware"] / seconds["round-robin"]
            setting.results.at_most(f"{trace.stem}: kv-aware against round-robin, 64 replicas", ratio, 3)


def idle(setting: Setting) -> None:
    traffic, fleet = prepared(setting.buckets, 16)
    bursts = traffic.sent_s // 60
    brief, long = (
        simulation_s(replace(traffic, sent_s=traffic.sent_s + bursts * pause_s), fleet)
        for pause_s in (3600, 30 * 86400)
    )
    setting.results.show("an hour's pause after each minute, and a month's", f"{brief:.3f} s, {long:.3f} s")
    setting.results.at_most("time with the long pauses", long / brief, 1.25)


def compiling(setting: Setting) -> None:
    results, trace = setting.results, setting.folder / "few.jsonl"
    pl.read_ndjson(setting.buckets).head(100).write_ndjson(trace)
    first, second = (setting.ours(trace, 16, NUMBA_CACHE_DIR=setting.folder / "kernels") for _ in range(2))
    results.show("100 requests, first run ever", first)
    results.show("  next run", second)
    results.at_most("compiling", first.wall_s - second.wall_s, 30, " s")
    results.check(
        "it is announced, and kept", "Compiling" in first.stderr and "Compiling" not in second.stderr
    )


PARTS = {part.__name__: part for part in (peer, scaling, routers, idle, compiling)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--mooncake",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="Mooncake's conversation_trace.jsonl.",
)
@click.option("--scale", default=1.0, help="Multiplies the requests of `scaling`. The targets are set for 1.")
def main(parts: tuple[str, ...], mooncake: Path | None, scale: float) -> None:
    results = Results(f"Simulating replicas of {PROFILE}, scale {scale:g}")
    with scratch() as name:
        setting = Setting(results, Path(name), mooncake, scale)
        for part in parts or PARTS:
            print(part, flush=True)
            PARTS[part](setting)
    results.finish()


if __name__ == "__main__":
    main()
