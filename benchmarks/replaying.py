"""The replayer's five targets, beside vLLM's Python and Rust clients and AIPerf.

    python -m benchmarks.replaying [lag] [start] [rate] [streams] [memory] [--scale 0.1]

Every client replays the same synthetic Mooncake file, with Poisson arrivals, as a whole process against a
fresh loopback server that generates nothing. Lag is taken at the server: the k-th arrival against the k-th
planned time, less the smallest such difference, since no client tells the server when its clock began.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

from benchmarks import replay_clients as clients
from benchmarks.harness import Measured, Results, measure, scratch
from benchmarks.replay_clients import AIPERF, OURS, RUST_BINARY, VLLM_PYTHON, VLLM_RUST, Replayer, Reported
from fakeserver.loopback import Loopback
from replay.wire.client import raise_open_file_limit
from replay.wire.endpoint import KEY_VARIABLES

PROMPT, OUTPUT = 1024, 64
HELD_MS = 10
RATES = [round(50 * 2 ** (step / 2)) for step in range(15)]  # 50 to 6,400 a second
PACE: dict[str, Any] = {"ttft_s": 0.2, "tpot_s": 0.1}
# A row's columns in the plan and the journal's index take about 80 bytes, and building them takes a few
# copies. Its prompt would take 4,096 as 32-bit ids.
PLAN_BYTES = 256
CACHE: dict[str, Any] = {"block_size": 64, "num_blocks": 5000}  # as the server publishes it


@dataclass(frozen=True)
class Outcome:
    requests: int
    process: Measured
    start_s: float  # from launch to the first arrival
    lags_ms: np.ndarray  # empty unless every request arrived exactly once
    rate: float
    server: dict[str, Any]
    paces_ms: np.ndarray
    reported: Reported
    dry_run: Measured | None

    @property
    def whole(self) -> bool:
        return self.requests == self.server["requests"] == self.server["finished"] == self.reported.ok

    @property
    def p99_ms(self) -> float:
        return float(np.percentile(self.lags_ms, 99)) if self.whole else np.inf

    def __str__(self) -> str:
        if not self.whole:
            return f"{self.reported.ok:,} of {self.requests:,} succeeded"
        return f"{self.rate:,.0f}/s, lag p50 {np.median(self.lags_ms):,.1f} ms, p99 {self.p99_ms:,.1f} ms"


def write_trace(path: Path, requests: int, rate: float, output: int) -> np.ndarray:
    """Prompts share one of 16 first blocks. Gives the planned times in milliseconds."""
    times = np.r_[0, np.random.default_rng(0).exponential(size=requests - 1).cumsum()]
    planned = (times / times[-1] * (requests - 1) * 1000 / rate).round().astype(np.int64)  # the exact rate
    row = pl.int_range(pl.len())
    pl.DataFrame({"timestamp": planned}).with_columns(
        input_length=PROMPT, output_length=output, hash_ids=pl.concat_list(row % 16, row + 16)
    ).write_ndjson(path)
    return planned


def replay(
    client: Replayer,
    requests: float,
    rate: float,
    *extra: object,
    output: int = OUTPUT,
    dry_run_first: bool = False,
    **settings: Any,
) -> Outcome:
    """Our client meets an empty trace cache, unless a dry run fills it first."""
    requests = max(10, round(requests))
    with scratch() as name, Loopback(model=clients.MODEL, **CACHE, **settings) as server:
        folder = Path(name)
        job = clients.Job(folder / "synthetic.jsonl", requests, server.url, folder / "out")
        planned = write_trace(job.trace, requests, rate, output)
        command = [*client.command(job), *extra]
        environment = clients.ENVIRONMENT | client.environment | {"DATASYS_TRACE_CACHE": f"{name}/cache"}
        dry_run = measure([*command, "--dry-run"], env=environment, cwd=folder) if dry_run_first else None
        launched = time.monotonic()
        process = measure(command, env=environment, cwd=folder)
        arrivals = np.array(server.arrivals())
        lags = arrivals * 1000 - planned if len(arrivals) == requests else np.empty(0)
        return Outcome(
            requests,
            process,
            arrivals[0] - launched,
            lags - lags.min(initial=np.inf),
            (len(arrivals) - 1) / np.ptp(arrivals),
            server.stats(),
            np.array(server.paces()) * 1000,
            client.reported(job.out),
            dry_run,
        )


def lag(results: Results, peers: Sequence[Replayer], scale: float) -> None:
    p99_ms = {}
    for client in (OURS, *peers):
        outcome = replay(client, 10_000 * scale, 1000)
        p99_ms[client.name] = outcome.p99_ms
        results.show(f"{client.name}, {outcome.requests:,} requests at 1,000/s", outcome)
        if client is OURS:
            spent = outcome.process.cpu_s, outcome.server["cpu_s"]
            results.show("  CPU s of its whole process, and of the server", "{:.2f}, {:.2f}".format(*spent))
    rust_ms = p99_ms.get(VLLM_RUST.name, np.inf)
    target = max(5, 2 * rust_ms) if rust_ms < np.inf else 5
    results.at_most("p99 lag: under 5 ms, or twice the Rust client's", p99_ms[OURS.name], target, " ms")


def start(results: Results, peers: Sequence[Replayer], scale: float) -> None:
    """A short trace, which favours the clients that build every prompt before they send one."""
    seconds = {}
    for client in (OURS, *peers, *([RUST_BINARY] if VLLM_RUST in peers else [])):
        tries = 3 if client in (OURS, RUST_BINARY) else 1  # the others take ten seconds each
        seconds[client.name] = float(np.median([replay(client, 100, 100).start_s for _ in range(tries)]))
        results.show(f"{client.name}, launch to first request", f"{seconds[client.name]:.2f} s")
    if peers:
        quickest = min(seconds[client.name] for client in peers)
        results.at_most(
            "time to first request, against the quickest peer's command", seconds[OURS.name] / quickest, 0.2
        )
    if VLLM_RUST in peers:
        results.at_most(
            "the same, against the bare Rust client", seconds[OURS.name] / seconds[RUST_BINARY.name], 2
        )


def rate(results: Results, peers: Sequence[Replayer], scale: float) -> None:
    def highest(client: Replayer) -> int | None:
        held, failed = -1, len(RATES)
        while failed - held > 1:
            step = (held + failed) // 2
            outcome = replay(client, RATES[step] * 5 * scale, RATES[step])
            results.show(f"{client.name} at {RATES[step]:,}/s", outcome)
            held, failed = (step, failed) if outcome.p99_ms < HELD_MS else (held, step)
        found = RATES[held] if held >= 0 else None
        results.show(f"{client.name}, highest rate with p99 lag under {HELD_MS} ms", f"{found or 'none'}")
        return found

    ours = highest(OURS) or 0
    for client in peers:
        if client is not VLLM_RUST:
            # A peer that holds no rate is credited with the lowest.
            results.at_least(f"highest rate, against {client.name}", ours / (highest(client) or RATES[0]), 4)


def streams(results: Results, peers: Sequence[Replayer], scale: float) -> None:
    def errors(ttft_ms: Sequence[float], tpot_ms: Sequence[float]) -> str:
        ttft, tpot = (
            np.array(ms) - PACE[name] * 1000 for ms, name in ((ttft_ms, "ttft_s"), (tpot_ms, "tpot_s"))
        )
        return f"TTFT {ttft[0]:+,.1f}, {ttft[1]:+,.1f}; TPOT {tpot[0]:+,.3f}, {tpot[1]:+,.3f}"

    results.show("set pace", f"TTFT {PACE['ttft_s'] * 1000:g} ms, TPOT {PACE['tpot_s'] * 1000:g} ms")
    for client in (OURS, *peers):
        outcome = replay(client, 2000 * scale, 1000, **PACE)
        peak, (ok, *measured) = outcome.server["peak_open"], outcome.reported
        results.show(f"{client.name}, streams", f"{ok:,} of {outcome.requests:,} done, {peak:,} open at once")
        results.show("  its error at p50, p99 (ms)", errors(*measured))
        results.show(
            "  the server's own part of that", errors(*np.percentile(outcome.paces_ms, (50, 99), axis=0).T)
        )
        if client is OURS:
            results.check(
                f"{outcome.requests:,} streams open at once, none lost",
                outcome.whole and peak == outcome.requests,
            )


def memory(results: Results, peers: Sequence[Replayer], scale: float) -> None:
    """Short outputs keep the large run brief: it is prompts that would fill the memory."""
    small, large = (
        replay(OURS, n * scale, 1000, "--concurrency", 64, output=4, dry_run_first=True)
        for n in (10_000, 1_000_000)
    )
    for outcome in (small, large):
        results.show(f"{OURS.name}, {outcome.requests:,} requests, 64 at a time", outcome.process)
        results.show("  before it, the dry run that first read the trace", outcome.dry_run)
    results.check("every request succeeded", small.whole and large.whole)
    growth = (large.process.peak_gb - small.process.peak_gb) * 1e9 / (large.requests - small.requests)
    results.at_most("peak memory for each further request", growth, PLAN_BYTES, " bytes")


PARTS: dict[str, Callable[[Results, Sequence[Replayer], float], None]] = {
    part.__name__: part for part in (lag, start, rate, streams, memory)
}
PEERS = {"rust": VLLM_RUST, "python": VLLM_PYTHON, "aiperf": AIPERF}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--scale", default=1.0, help="Multiplies the number of requests. The targets are set for 1.")
@click.option("--peer", "names", multiple=True, type=click.Choice([*PEERS, "none"]), help="Default: all.")
def main(parts: tuple[str, ...], scale: float, names: tuple[str, ...]) -> None:
    clients.fetch_tokenizer()
    raise_open_file_limit()  # the peers inherit it
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)
    peers = [client for name, client in PEERS.items() if name in names or not names]
    results = Results(
        f"Replaying synthetic requests of {PROMPT:,} tokens on a loopback server, scale {scale:g}"
    )
    for part in parts or PARTS:
        print(part, flush=True)
        PARTS[part](results, peers, scale)
    results.finish()


if __name__ == "__main__":
    main()
