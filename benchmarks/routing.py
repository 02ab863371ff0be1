"""Our cache-aware router against the real vllm-router, in front of loopback servers.

python -m benchmarks.routing [--mooncake CONVERSATION_TRACE] [--rows 1000]

A trace is replayed through the real router. Ours is then told the same sendings and ends, and is asked
before each request which workers it would accept. It follows the real choice, so names and ties cannot
part the two. The other workloads are synthetic.

Mooncake's requests come in bursts with one timestamp. The router takes those in an order of its own, which a
client cannot see, so its choices are judged on the same requests evenly spaced. Balance is judged on both.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
import polars as pl

import replay
import traceio
from analysis.routing.router import Routable, Routed, Router
from benchmarks.harness import Results, peer, scratch, synthetic
from fakeserver.loopback import Loopback
from replay.wire.endpoint import is_ready

PEER = "vllm-router==0.1.17"
WORKERS = 4
AGREEMENT = 95
BUSIEST_OFF = 20  # %. Ties count as agreement, so a wrong rule for them shows only in the balance.
_START_S = 120


@contextmanager
def real_router(workers: list[str], log: Path) -> Iterator[str]:
    python = peer("router", "--only-binary=:all:", PEER) / "python"
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = (str(free.getsockname()[1]) for free in (one, other))
    command = [str(python), "-m", "vllm_router.launch_router", "--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    command += ["--policy", "cache_aware", "--worker-urls", *workers]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_S
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"vllm-router did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def replayed(trace: traceio.Trace, pace: dict[str, Any], real: bool, **load: Any) -> pl.DataFrame:
    """The requests in the order sent, with their ids. Worker n signs by counting n prompt tokens more."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(scratch()))
        workers = [Loopback(cached="prefix", prompt_extra=n, **pace) for n in range(WORKERS)]
        urls = [stack.enter_context(worker).url for worker in workers]
        if real:
            load["url"] = stack.enter_context(real_router(urls, folder / "router.log"))
        else:
            load |= {"url": urls, "router": "cache-aware"}
        rows = replay.run(trace, out=folder / "run", tokenizer=folder / "none", **load).requests
    if failed := rows["error"].drop_nulls().to_list():
        sys.exit(f"{len(failed):,} requests failed: {failed[0]}")
    ids = trace.requests.select("source_row", "block_ids").collect()
    rows = rows.filter(status="ok").with_columns(worker=pl.col("real_input") - pl.col("sent_input"))
    return rows.join(ids, on="source_row").sort("sent_s")


def follow(name: str, rows: pl.DataFrame, id_tokens: int) -> pl.DataFrame:
    """For each request, whether the real choice is among ours, and how many ours were."""
    router, verdicts = Router(name, WORKERS, id_tokens), []
    flying: dict[Routed, float] = {}
    for row in rows.iter_rows(named=True):
        for ended in [routed for routed, end_s in flying.items() if end_s <= row["sent_s"]]:
            router.end(ended)
            del flying[ended]
        request = Routable(row["sent_input"], row["block_ids"])
        best = router.best(request)
        verdicts.append({"agrees": row["worker"] in best, "ties": len(best)})
        flying[router.send(request, row["worker"])] = row["sent_s"] + row["latency_ms"] / 1000
    return pl.DataFrame(verdicts)


def compare(
    results: Results,
    label: str,
    trace: traceio.Trace,
    pace: dict[str, Any],
    bursts: bool = False,
    **load: Any,
) -> None:
    theirs, ours = (replayed(trace, pace, real, **load) for real in (True, False))
    verdicts, blind = (
        follow(name, theirs, trace.block_size or 1) for name in ("cache-aware", "least-loaded")
    )
    single = verdicts.filter(ties=1)

    def share(rows: pl.DataFrame) -> float:
        return 100 * int(rows["agrees"].sum()) / max(len(rows), 1)

    title = f"{label}: same worker, of {len(verdicts):,}"
    if bursts:
        results.show(title, f"{share(verdicts):.2f}%, if it kept our order within a burst")
    else:
        results.at_least(title, share(verdicts), AGREEMENT, "%")
    results.show(f"  of the {len(single):,} with no tie", f"{share(single):.2f}%")
    results.show("  a rule that ignores prefixes would score", f"{share(blind):.2f}%")
    busiest = []
    for name, rows in (("vllm-router", theirs), ("ours", ours)):
        counts = sorted(rows["worker"].value_counts()["count"])
        hit_rate = int(rows["real_cached"].sum()) / int(rows["sent_input"].sum())
        results.show(f"  {name} on its own: hit rate, requests by worker", f"{hit_rate:.1%}, {counts}")
        busiest.append(counts[-1])
    off = 100 * abs(busiest[1] / busiest[0] - 1)
    results.at_most("  our busiest worker's requests differ by", off, BUSIEST_OFF, "%")


def hot_prefix(rows: int) -> traceio.Trace:
    """Every prompt begins alike, so only the rule against imbalance spreads them."""
    columns = {"timestamp": [20 * n for n in range(rows)], "hash_ids": [[0, n + 1] for n in range(rows)]}
    return traceio.read(pl.DataFrame(columns).with_columns(input_length=1024, output_length=1))


def evenly_spaced(mooncake: str, rows: int) -> traceio.Trace:
    """The first requests, in their order and at their mean rate."""
    at = pl.col("timestamp")
    even = pl.int_range(pl.len()) * (at.max() - at.min()) // (pl.len() - 1)
    return traceio.read(pl.read_ndjson(mooncake, n_rows=rows).with_columns(timestamp=even))


@click.command(help=__doc__)
@click.option("--mooncake", type=click.Path(exists=True, dir_okay=False))
@click.option("--rows", type=click.IntRange(min=100), default=1_000)
def main(mooncake: str | None, rows: int) -> None:
    results = Results(f"cache-aware against {PEER}, on {WORKERS} loopback servers")
    paced = {"ttft_s": 0.1, "tpot_s": 0.03}
    buckets = traceio.read(synthetic("qwen3-32b-buckets", rows, span_s=rows / 40))
    compare(results, "synthetic buckets", buckets, paced, all=True, max_output=16)
    compare(results, "synthetic hot prefix", hot_prefix(rows), {"ttft_s": 4.01}, all=True)
    if mooncake:
        load: dict[str, Any] = {"limit": rows, "speed": 8.0, "max_output": 16}
        compare(results, "Mooncake, evenly spaced", evenly_spaced(mooncake, rows), paced, **load)
        compare(results, "Mooncake, in its bursts", traceio.read(mooncake), paced, bursts=True, **load)
    results.finish()


if __name__ == "__main__":
    main()
