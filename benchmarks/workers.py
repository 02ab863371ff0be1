"""The highest rate that one worker holds, and that several do. It needs no peer and no network.

    python -m benchmarks.workers [one] [several] [--seconds 80] [--workers N] [--servers N]

Each trial replays 5 s of synthetic Poisson arrivals against fresh loopback servers, one process each, which
are the run's replicas. A request's seed names it, so lag is its own arrival at its server against its planned
time, less the smallest such difference. The search starts at the target, and ends with its time.
Shares of a core are taken while requests arrive. The one that nears 100% limits the rate.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import polars as pl

import traceio
from benchmarks.harness import Results, scratch
from benchmarks.replaying import HELD_MS, OUTPUT, PROMPT, write_trace
from fakeserver.loopback import Loopback
from replay import Engine
from replay.backends.delivery import Delivery
from replay.planning.settings import Settings
from replay.runner import Replay
from replay.store.folder import summary_of
from replay.wire.endpoint import KEY_VARIABLES

TRIAL_S = 5
ONE, SEVERAL, CORES = 3000, 15_000, 16  # the targets, and the cores that the second is set for
STEP, NEAR = 1.5, 1.1


@contextmanager
def own_cpu() -> Iterator[list[tuple[float, float]]]:
    """Readings of the clock and of this process's CPU time."""
    readings, over = list[tuple[float, float]](), threading.Event()

    def read() -> None:
        while not over.wait(0.2):
            readings.append((time.monotonic(), time.process_time()))

    threading.Thread(target=read, daemon=True).start()
    try:
        yield readings
    finally:
        over.set()


def holds(results: Results, rate: int, workers: int, servers: int) -> bool:
    began = time.monotonic()
    with scratch() as name, ExitStack() as stack:
        # With no /metrics, no cache is modelled after the run, which keeps a trial short.
        fleet = [stack.enter_context(Loopback(metrics=False)) for _ in range(servers)]
        planned_ms = write_trace(file := Path(name, "synthetic.jsonl"), rate * TRIAL_S, rate, OUTPUT)
        trace = traceio.read(file, cache=False)
        trace = replace(trace, requests=trace.requests.with_columns(seed=pl.col("source_row").cast(pl.Int64)))
        engine, urls = Engine(tokenizer=f"{name}/none"), [server.url for server in fleet]
        quiet = list[str]().append
        replay = Replay(
            trace, Settings(all=True), engine, urls, quiet, None, None, Delivery(workers=workers), quiet
        )
        before, readings = [server.stats() for server in fleet], stack.enter_context(own_cpu())
        summary = summary_of(replay.run(Path(name, "out"), resume=False, page=False))
        after = [server.stats() for server in fleet]
        rows = np.concatenate([server.seeds() for server in fleet]).astype(np.int64)
        arrivals_s = np.concatenate([server.arrivals() for server in fleet])
    label = f"  at {rate:,}/s"
    if summary.requests.ok != len(planned_ms) or not np.array_equal(
        np.sort(rows), np.arange(len(planned_ms))
    ):
        results.show(
            label, f"{summary.requests.ok:,} of {len(planned_ms):,} succeeded; {len(rows):,} arrived"
        )
        return False
    lags_ms = arrivals_s * 1000 - planned_ms[rows]
    lags_ms -= lags_ms.min()
    p50, p99 = np.percentile(lags_ms, (50, 99))
    results.show(
        label, f"lag p50 {p50:,.1f} ms, p99 {p99:,.1f} ms (the run's own: {summary.lag_ms.p99:,.1f})"
    )
    seconds = np.minimum(planned_ms[rows] // 1000, TRIAL_S - 1)
    each = (f"{np.percentile(lags_ms[seconds == second], 99):,.1f}" for second in range(TRIAL_S))
    results.show("    p99 of each second, ms", ", ".join(each))
    span = arrivals_s.min(), arrivals_s.max()
    server_s = max(then["cpu_s"] - first["cpu_s"] for first, then in zip(before, after, strict=True))
    own_s = np.ptp(np.interp(span, *np.transpose(readings)))
    text = f"busiest server {server_s / np.ptp(span):.0%}, the run's own process {own_s / np.ptp(span):.0%}"
    if summary.workers:
        shares = [one.cpu_share or 0 for one in summary.workers]
        text += f", workers {min(shares):.0%} to {max(shares):.0%}"
    results.show("    share of a core", text)
    if summary.workers:
        stall_ms = max(one.longest_stall_ms or 0 for one in summary.workers)
        unsure_ms = max(one.clock_uncertainty_ms for one in summary.workers)
        results.show("    workers", f"longest stall {stall_ms:,.1f} ms, clocks within {unsure_ms:.3f} ms")
    results.show("    connections", f"{sum(one['connections'] for one in after):,}")
    phases_s = np.diff([began, *span, time.monotonic()])
    results.show("    seconds before, during and after the sending", ", ".join(f"{s:.1f}" for s in phases_s))
    return bool(p99 < HELD_MS)


def highest(results: Results, rate: int, workers: int, servers: int, seconds: float) -> int:
    results.show(f"--workers {workers}, with {servers} server processes", "")
    held, failed, began = 0, math.inf, time.monotonic()
    while True:
        trial_began, tried = time.monotonic(), rate
        held, failed = (rate, failed) if holds(results, rate, workers, servers) else (held, rate)
        wanted = (
            math.sqrt(held * failed) if held and failed < math.inf else rate * STEP ** (1 if held else -1)
        )
        rate, now = int(round(wanted, -1)), time.monotonic()
        if failed <= held * NEAR or now + (now - trial_began) * max(1, rate / tried) > began + seconds:
            results.show("  lowest rate that was not held", "none" if failed == math.inf else f"{failed:,}/s")
            return held


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["one", "several"]))
@click.option("--seconds", default=80.0, help="For all the searches together.")
@click.option("--workers", type=int, help="Default: five eighths of the cores, and at least 2.")
@click.option("--servers", type=int, help="For several workers. Default: a quarter of the cores.")
def main(parts: tuple[str, ...], seconds: float, workers: int | None, servers: int | None) -> None:
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)
    parts, cores, end = parts or ("one", "several"), pl.thread_pool_size(), time.monotonic() + seconds
    results = Results(f"Synthetic requests of {PROMPT:,} tokens in and {OUTPUT} out, on loopback servers")
    label = f"highest rate with p99 lag under {HELD_MS} ms"
    if "one" in parts:
        held = highest(results, ONE, 1, 1, seconds * (0.35 if "several" in parts else 1))
        results.at_least(f"one worker, {label}", held, ONE, "/s")
    if "several" in parts:
        workers, servers = workers or max(2, cores * 5 // 8), servers or max(1, cores // 4)
        first = max(ONE, SEVERAL * min(cores, CORES) // CORES)
        held = highest(results, first, workers, servers, end - time.monotonic())
        if cores >= CORES:
            results.at_least(f"{workers} workers, {label}", held, SEVERAL, "/s")
        else:
            results.show(f"{workers} workers, {label}", f"{held:,}/s (the target is for {CORES} cores)")
    results.finish()


if __name__ == "__main__":
    main()
