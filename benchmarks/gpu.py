"""Check the replayer on a GPU, against a real vLLM with random weights.

usage: python -m benchmarks.gpu [PART ...] [--mooncake conversation_trace.jsonl] [--out DIR]

Random weights need no download beyond each model's config and tokenizer. Token counts, caching and
timing are real; the text is not. Every part but `cache` needs an 80 GB card.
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

from benchmarks.bench_serve import BenchServe, figures_of_replay
from benchmarks.harness import WORK, Results, measure, synthetic
from replay.backends.engine import LARGE, SMALL, Engine, fit
from replay.backends.launch import serve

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
        summary = self._self_started("mooncake", self.mooncake_file, *options)
        sent = pl.read_parquet(self.out / "mooncake/requests.parquet").filter(status="ok")
        first_token_s = pl.col("sent_s") + pl.col("ttft_ms") / 1000
        bursts = sent.group_by("planned_s").agg(served_s=first_token_s.max()).sort("planned_s")
        late = bursts.filter(pl.col("served_s").cum_max().shift() > pl.col("planned_s"))
        self.results.show("arrival instants that met an earlier one's queue", f"{len(late)} of {len(bursts)}")
        self.results.check("the card kept up", not any("fell behind" in note for note in summary["notes"]))

    def agreement(self) -> None:
        """Our timings against the peer's on one server: on a Poisson clock, then with the card kept full."""
        # With no prefix cache, the peer can send the same prompts twice.
        engine = fit(Engine(model=self.large, dummy_weights=True, prefix_caching=False))
        clocked = max(2, self.requests // 10)
        in_flight = max(2, clocked // 3)
        with serve(engine, self.out / "agreement.log") as server:
            self._agree(
                "poisson",
                server.url,
                ("--num-prompts", clocked, "--request-rate", self.rate),
                ("--max-gap", "inf"),
            )
            self._agree(
                "closed",
                server.url,
                ("--num-prompts", 3 * in_flight, "--max-concurrency", in_flight),
                ("--concurrency", in_flight),
            )
            self._generate("generate-server", "--url", server.url)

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
        engine = ("--engine", "offline", "--model", self.large, "--dummy-weights")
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
        for note in summary["notes"]:
            print(f"  Note: {note}")
        for side in ("input", "output"):
            matched = summary["counts"][side]["real_vs_sent"]["matched"]
            self.results.check(f"{side}: real = sent", matched == summary["requests"]["ok"] > 0, f"{matched}")
        return summary

    def _agree(self, name: str, url: str, peer_load: tuple[object, ...], load: tuple[object, ...]) -> None:
        """The peer runs before and after us. We are held to its mean, and its two runs show the noise."""
        lengths = ("--random-input-len", 1024, "--random-output-len", self.max_output or 128)
        options = (*lengths, *peer_load, "--num-warmups", 2)
        before = BenchServe(url, self.large, self.out / f"{name}-before.json", *options)
        before.write_trace(trace := self.out / f"{name}.jsonl")
        ours = self._replay(name, trace, "--url", url, "--dummy-weights", "--all", "--warmup", 2, *load)
        after = BenchServe(url, self.large, self.out / f"{name}-after.json", *options)
        self.results.show(
            "the peer's seconds: as it reports, and from its first request",
            f"{before.reported_s:.2f}, {before.busy_s:.2f}",
        )
        figures_before, figures_after = before.figures(), after.figures()
        for label, mine in figures_of_replay(ours).items():
            first, second = figures_before[label], figures_after[label]
            gap = abs(2 * mine / (first + second) - 1) * 100
            self.results.at_most(f"{label}: {mine:.2f} against {first:.2f} and {second:.2f}", gap, 5, "%")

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
@click.option("--small", default=SMALL.name, help="Likewise, for the part `cache`.")
@click.option("--mooncake", "mooncake_file", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--requests", default=1000, help="The size of `clock` and `cache`; the others scale with it.")
@click.option("--rate", default=2.2, help="Requests a second in `clock` and `agreement`.")
@click.option("--mooncake-rows", default=80)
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
