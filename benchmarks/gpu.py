"""Check the replayer on a GPU, against a real vLLM with random weights.

usage: python -m benchmarks.gpu [PART ...] [--mooncake conversation_trace.jsonl] [--out DIR]

Random weights need no download beyond each model's config and tokenizer. Token counts, caching and
timing are real; the text is not. The parts `clock`, `mooncake` and `agreement` need an 80 GB card.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

from benchmarks.harness import WORK, Results, measure, synthetic
from replay.engine import LARGE, SMALL, Engine, fit
from replay.launch import serve, vllm_command

BUCKETS = "qwen3-32b-buckets"


@dataclass
class Experiment:
    results: Results
    out: Path
    large: str
    small: str
    mooncake_file: Path | None
    requests: int
    rate: float
    mooncake_rows: int
    mooncake_speed: float
    cache_blocks: tuple[int, ...]
    max_output: int | None

    def clock(self) -> None:
        """Synthetic bucket requests on their own clock, on a server that the replayer starts."""
        trace = synthetic(BUCKETS, round(self.requests * 1.2), span_s=self.requests / self.rate)
        summary = self._self_started("clock", trace, "--all")
        self.results.at_least("requests", summary["requests"]["ok"], self.requests, "")

    def mooncake(self) -> None:
        """The start of the real Mooncake conversation trace, likewise."""
        if self.mooncake_file is None:
            sys.exit("the part `mooncake` needs --mooncake FILE")
        options = ("--limit", self.mooncake_rows, "--speed", self.mooncake_speed)
        self._self_started("mooncake", self.mooncake_file, *options)

    def agreement(self) -> None:
        """`vllm bench serve` goes first, and we replay the very times and lengths that it sent."""
        engine = fit(Engine(model=self.large, dummy_weights=True))
        with serve(engine, self.out / "agreement.log") as server:
            self._bench_serve(server.url, max(2, self.requests // 100), seed=1)  # warms the server up
            peer = self._bench_serve(server.url, max(2, self.requests // 10), seed=0)
            first_s = min(peer["start_times"])
            trace = self.out / "agreement.jsonl"
            pl.DataFrame(
                {
                    "timestamp": [round(1000 * (start_s - first_s)) for start_s in peer["start_times"]],
                    "input_length": peer["input_lens"],
                    "output_length": peer["output_lens"],
                    "hash_ids": [
                        [row * 1000 + block for block in range(-(-length // 512))]
                        for row, length in enumerate(peer["input_lens"])
                    ],
                }
            ).write_ndjson(trace)
            options = ("--url", server.url, "--dummy-weights", "--all", "--max-gap", "inf")
            ours = self._replay("agreement", trace, *options)
            self._generate("generate-server", "--url", server.url)
        pairs = {
            f"{name.upper()}, {ours_key}, ms": (ours[f"{name}_ms"][ours_key], peer[f"{key}_{name}_ms"])
            for name in ("ttft", "tpot")
            for ours_key, key in (("mean", "mean"), ("p50", "median"), ("p99", "p99"))
        }
        # Its clock includes a random wait before the first request. Ours starts at that request.
        timings = zip(peer["start_times"], peer["ttfts"], peer["itls"], strict=True)
        busy_s = max(start_s + ttft_s + sum(gaps_s) for start_s, ttft_s, gaps_s in timings) - first_s
        self.results.show(
            "the peer's seconds: as it reports, and from its first request",
            f"{peer['duration']:.1f}, {busy_s:.1f}",
        )
        rates = ours["throughput"]
        pairs["output tokens/s"] = rates["output_tokens_per_s"], peer["total_output_tokens"] / busy_s
        pairs["requests/s"] = rates["requests_per_s"], peer["completed"] / busy_s
        for label, (mine, theirs) in pairs.items():
            self.results.at_most(
                f"{label}: {mine:.2f} against {theirs:.2f}", abs(mine / theirs - 1) * 100, 5, "%"
            )

    def cache(self) -> None:
        """Predicted against real cached tokens, in caches small enough to evict."""
        trace = synthetic(BUCKETS, self.requests, span_s=300)
        reuse = json.loads(measure([sys.executable, "-m", "analysis", "reuse", trace, "--json"]).stdout)
        self.results.show("prefix reuse with no eviction", f"{reuse['prefix_hits'] / reuse['blocks']:.2%}")
        for blocks in self.cache_blocks:
            arguments = ("--num-gpu-blocks-override", str(blocks))
            engine = Engine(model=self.small, dummy_weights=True, max_model_len=8192, vllm_args=arguments)
            with serve(fit(engine, 16), self.out / f"cache-{blocks}.log") as server:
                for concurrency, output in ((1, 8), (8, 64), (64, 256)):
                    cache = self._replay(
                        f"cache-{blocks}-{concurrency}",
                        *(trace, "--url", server.url, "--dummy-weights", "--all"),
                        *("--concurrency", concurrency, "--max-output", output),
                    )["cache"]
                    if concurrency == 1:
                        self.results.check("every request exact", cache["matched"] == cache["compared"] > 0)
                    else:
                        self.results.at_most("hit rate, gap", abs(cache["gap_points"]), 1, " points")

    def offline(self) -> None:
        """Both commands on the in-process engine."""
        engine = ("--engine", "offline", "--model", self.small, "--dummy-weights", "--enforce-eager")
        trace = synthetic(BUCKETS, max(2, self.requests // 5), span_s=300)
        self._replay("offline", trace, "--all", "--max-output", 64, *engine)
        self._generate("generate-offline", *engine)

    def _self_started(self, name: str, trace: Path, *options: object) -> dict[str, Any]:
        before = _vllm_processes()
        summary = self._replay(name, trace, "--model", self.large, "--dummy-weights", *options)
        self.results.at_most("processes left behind", len(_vllm_processes() - before), 0, "")
        return summary

    def _replay(self, name: str, *options: object) -> dict[str, Any]:
        cap = ("--max-output", self.max_output) if self.max_output else ()
        run = measure([sys.executable, "-m", "replay", *options, *cap, "--out", self.out / name, "--json"])
        summary: dict[str, Any] = json.loads(run.stdout)
        server, cache, show = summary["server"], summary["cache"], self.results.show
        print(f"{name}: vLLM {server['version']}, {server['num_blocks']} blocks of {server['block_size']}")
        show("requests", f"{summary['requests']} in {summary['duration_s']:.0f} s")
        show("throughput", {key: round(value, 2) for key, value in summary["throughput"].items()})
        for timing in ("lag_ms", "ttft_ms", "tpot_ms"):
            if summary[timing]["count"]:
                show(
                    f"{timing}, p50 and p99", f"{summary[timing]['p50']:,.1f}, {summary[timing]['p99']:,.1f}"
                )
        if cache["compared"] == summary["requests"]["ok"] > 0:
            rates = f"{cache['predicted_hit_rate']:.2%} and {cache['real_hit_rate']:.2%}"
            show("hit rate, predicted and real", f"{rates}; {cache['matched']} of {cache['compared']} exact")
        if summary["metrics"]:
            show("preemptions", summary["metrics"]["preemptions"])
        for side in ("input", "output"):
            matched = summary["counts"][side]["real_vs_sent"]["matched"]
            self.results.check(f"{side}: real = sent", matched == summary["requests"]["ok"] > 0, f"{matched}")
        return summary

    def _bench_serve(self, url: str, requests: int, seed: int) -> dict[str, Any]:
        measure(
            [
                *(*vllm_command(None), "bench", "serve", "--base-url", url, "--model", self.large),
                *("--dataset-name", "random", "--random-input-len", 1024, "--ignore-eos"),
                *("--random-output-len", self.max_output or 128, "--seed", seed),
                *("--num-prompts", requests, "--request-rate", self.rate / 2),
                *("--num-warmups", 0, "--ready-check-timeout-sec", 0, "--disable-tqdm"),
                *("--save-result", "--save-detailed", "--result-filename", self.out / f"peer-{seed}.json"),
            ]
        )
        return dict(json.loads((self.out / f"peer-{seed}.json").read_bytes()))

    def _generate(self, name: str, *options: object) -> None:
        """Every second row is held to a regex, which even random weights must then meet."""
        rows = max(2, self.requests // 5)
        source = self.out / "prompts.jsonl"
        with source.open("w") as file:
            for row in range(rows):
                constraint = {"regex": "[0-9]{3}"} if row % 2 else None
                print(
                    json.dumps({"prompt": f"Name number {row}.", "structured_outputs": constraint}), file=file
                )
        command = ["-m", "replay.generate", source, self.out / name, "--prompt-column", "prompt"]
        measure([sys.executable, *command, "--max-tokens", 16, *options])
        outputs = pl.read_parquet(self.out / name / "**/*.parquet")["outputs"].struct.unnest()
        print(name)
        self.results.at_least("rows answered", outputs["error"].null_count(), rows, "")
        self.results.at_least("constrained rows valid", int(outputs["valid"].sum()), rows // 2, "")


def _vllm_processes() -> set[str]:
    listing = subprocess.run(["ps", "-eo", "pid,args"], capture_output=True, text=True, check=True).stdout
    marks = ("VLLM::", " serve ", "resource_tracker")
    return {line.split()[0] for line in listing.splitlines() if any(mark in line for mark in marks)}


PARTS = ("clock", "mooncake", "agreement", "cache", "offline")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--out", type=Path, help="A new folder for the runs and logs.")
@click.option("--large", default=LARGE.name, help="A Hub name, or a folder with a config and a tokenizer.")
@click.option("--small", default=SMALL.name, help="Likewise, for the parts `cache` and `offline`.")
@click.option("--mooncake", "mooncake_file", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--requests", default=1000, help="The size of `clock` and `cache`; the others scale with it.")
@click.option(
    "--rate", default=2.2, help="Requests a second in `clock`. An H100 falls behind in bursts at 2.2."
)
@click.option("--mooncake-rows", default=50)
@click.option("--mooncake-speed", default=0.1)
@click.option("--cache-blocks", multiple=True, default=[3000])
@click.option("--max-output", type=int, help="Cap every output, to rehearse on a CPU.")
def main(parts: tuple[str, ...], out: Path | None, **settings: Any) -> None:
    results = Results(f"vLLM with random weights on {fit(Engine()).hardware}; bucket requests are synthetic")
    out = out or WORK / time.strftime("gpu-%Y%m%d-%H%M%S")
    out.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(results, out.resolve(), **settings)
    for part in parts or [part for part in PARTS if part != "mooncake" or experiment.mooncake_file]:
        try:
            getattr(experiment, part)()
        except SystemExit as failure:  # the other parts are still worth their GPU time
            results.check(f"{part} ran", False, str(failure))
    results.finish()


if __name__ == "__main__":
    main()
