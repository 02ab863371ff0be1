"""Dependent turns over four loopback servers, beside the plain replay of the same file.

    python -m benchmarks.turns [lag] [memory] [--scale 0.1]

The trace is synthetic: 1,000 sessions are going at any time, and each has a turn about every second.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

import replay
from benchmarks import replay_clients as clients
from benchmarks.harness import Measured, Results, measure, scratch
from benchmarks.replaying import CACHE, OUTPUT, PLAN_BYTES, PROMPT
from fakeserver.loopback import Loopback
from replay.wire.client import raise_open_file_limit
from replay.wire.endpoint import KEY_VARIABLES

LIVE, SERVERS, TURNS = 1000, 4, 10
REPLY_S = 0.2
HEADER = "x-session"


def write_trace(path: Path, waves: int, output: int) -> dict[str, list[float]]:
    """Each wave of sessions starts as the one before ends. Gives each session's think times in seconds."""
    rng, sessions = np.random.default_rng(0), waves * LIVE
    think_ms = rng.uniform(0, 2 * (1 - REPLY_S), (sessions, TURNS)).round(3) * 1000
    steps = (think_ms + REPLY_S * 1000).reshape(waves, LIVE, TURNS).transpose(1, 0, 2).reshape(LIVE, -1)
    times = steps.cumsum(axis=1).reshape(LIVE, waves, TURNS).transpose(1, 0, 2)
    row = pl.int_range(pl.len())
    pl.DataFrame(
        {"timestamp": times.ravel().round().astype(np.int64), "delay": think_ms.ravel()}
    ).with_columns(
        session_id=(row // TURNS).cast(pl.String),
        input_length=PROMPT,
        output_length=output,
        hash_ids=pl.concat_list(row // TURNS, row + sessions),
    ).sort("timestamp", maintain_order=True).write_ndjson(path)
    return {str(number): times_ms / 1000 for number, times_ms in enumerate(think_ms)}


@contextmanager
def fleet(
    trace: Path, *options: object, **settings: Any
) -> Iterator[tuple[Measured, replay.Run, list[Loopback]]]:
    """A whole process, after a dry run has read the trace."""
    with scratch() as name, ExitStack() as stack:
        servers = [
            stack.enter_context(Loopback(model=clients.MODEL, **CACHE, **settings)) for _ in range(SERVERS)
        ]
        job = clients.Job(trace, 0, servers[0].url, Path(name) / "out")
        command = [*clients.OURS.command(job), *(f"--url={server.url}" for server in servers[1:]), *options]
        environment = clients.ENVIRONMENT | {"DATASYS_TRACE_CACHE": str(trace.parent / "cache")}
        measure([*command, "--dry-run"], env=environment)
        yield measure(command, env=environment), replay.load(job.out), servers


def seen_by(servers: list[Loopback], think_s: dict[str, list[float]]) -> float:
    """p99 in ms of a turn's arrival, less that of the turn before, the set reply time and the think time."""
    arrivals = defaultdict(list)
    for server in servers:
        for at, headers in zip(server.arrivals(), server.headers(), strict=True):
            arrivals[headers[HEADER]].append(at)
    late_s = [np.diff(sorted(times)) - REPLY_S - think_s[name][1:] for name, times in arrivals.items()]
    return float(np.percentile(late_s, 99)) * 1000


def lag(results: Results, scale: float) -> None:
    p99_ms = {}
    with scratch() as name:
        think_s = write_trace(trace := Path(name) / "synthetic.jsonl", max(1, round(3 * scale)), OUTPUT)
        for turns in ("clock", "wait"):
            options = "--turns", turns, "--session-header", HEADER
            with fleet(trace, *options, ttft_s=REPLY_S, keep_bodies=True) as (process, run, servers):
                lags, requests = run.summary["lag_ms"], run.summary["requests"]
                p99_ms[turns], sent_s = lags["p99"], run.requests["sent_s"].to_numpy()
                rate = len(sent_s) / 2 / np.ptp(np.quantile(sent_s, [0.25, 0.75]))
                text = f"{rate:,.0f}/s, lag p50 {lags['p50']:.1f} ms, p99 {lags['p99']:.1f} ms; {process}"
                results.show(f"--turns {turns}, {requests['selected']:,} requests", text)
                results.check("  every request succeeded", requests["ok"] == requests["selected"])
                results.at_least("  the rate was held, or its lag is no measure", rate, 0.95 * LIVE, "/s")
                if turns == "wait":
                    results.show(
                        "  p99 at the servers, with their own lateness", f"{seen_by(servers, think_s):.1f} ms"
                    )
    target = max(5, 2 * p99_ms["clock"])
    results.at_most("p99 lag: under 5 ms, or twice the plain replay's", p99_ms["wait"], target, " ms")


def memory(results: Results, scale: float) -> None:
    """Think times all but vanish, which keeps the large run brief and a prompt built for every session."""
    peaks = {}
    for waves in (2, max(3, round(100 * scale))):
        with scratch() as name:
            write_trace(trace := Path(name) / "synthetic.jsonl", waves, 4)
            with fleet(trace, "--concurrency", LIVE, "--speed", 1000) as (process, run, _):
                requests = run.summary["requests"]
        peaks[requests["selected"]] = process.peak_gb * 1e9
        results.show(f"{requests['selected']:,} requests, {LIVE:,} sessions at a time", process)
        results.check("  every request succeeded", requests["ok"] == requests["selected"])
    (few, small), (many, large) = peaks.items()
    results.at_most(
        "peak memory for each further request", (large - small) / (many - few), PLAN_BYTES, " bytes"
    )


PARTS: dict[str, Callable[[Results, float], None]] = {part.__name__: part for part in (lag, memory)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--scale", default=1.0, help="Multiplies the number of sessions in all. The targets are set for 1."
)
def main(parts: tuple[str, ...], scale: float) -> None:
    clients.fetch_tokenizer()
    raise_open_file_limit()
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)
    results = Results(f"Synthetic sessions of {TURNS} turns on {SERVERS} loopback servers, scale {scale:g}")
    for part in parts or PARTS:
        print(part, flush=True)
        PARTS[part](results, scale)
    results.finish()


if __name__ == "__main__":
    main()
