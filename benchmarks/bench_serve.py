"""`vllm bench serve` as a peer on a real server: its figures, and its requests as a trace to replay."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.harness import measure
from replay.backends.launch import vllm_command
from traceio.formats.mooncake import MOONCAKE_BLOCK_SIZE

_TIMINGS = [(timing, point) for timing in ("ttft", "tpot") for point in ("mean", "p50", "p99")]


def figures_of_replay(summary: dict[str, Any]) -> dict[str, float]:
    timings = {f"{timing}_ms, {point}": summary[f"{timing}_ms"][point] for timing, point in _TIMINGS}
    return timings | {rate: summary["throughput"][rate] for rate in ("output_tokens_per_s", "requests_per_s")}


class BenchServe:
    """One finished run on random prompts. Its seed is fixed, so the same options give the same load."""

    def __init__(self, url: str, model: str, result: Path, *options: object):
        measure(
            [
                *(*vllm_command(None), "bench", "serve", "--base-url", url, "--model", model),
                *("--dataset-name", "random", "--ignore-eos", "--seed", 0, *options),
                *("--ready-check-timeout-sec", 0, "--disable-tqdm"),
                *("--save-result", "--save-detailed", "--result-filename", result),
            ]
        )
        self._result = json.loads(result.read_bytes())
        if self._result["failed"]:
            raise SystemExit(f"{self._result['failed']} of the peer's requests failed; see {result}")
        self._first_s = min(self._result["start_times"])

    @property
    def reported_s(self) -> float:
        """Its own clock, which includes a random wait before the first request."""
        return float(self._result["duration"])

    @property
    def busy_s(self) -> float:
        """From its first request to its last token, as our clock runs."""
        timings = zip(*(self._result[key] for key in ("start_times", "ttfts", "itls")), strict=True)
        return float(max(start + ttft + sum(gaps) for start, ttft, gaps in timings) - self._first_s)

    def figures(self) -> dict[str, float]:
        result = self._result
        timings = {
            f"{timing}_ms, {point}": result[f"{point.replace('p50', 'median')}_{timing}_ms"]
            for timing, point in _TIMINGS
        }
        return timings | {
            "output_tokens_per_s": result["total_output_tokens"] / self.busy_s,
            "requests_per_s": result["completed"] / self.busy_s,
        }

    def write_trace(self, path: Path) -> None:
        """The times and lengths that it sent, in Mooncake's format, with no shared prefix."""
        lengths = self._result["input_lens"]
        pl.DataFrame(
            {
                "timestamp": [round(1000 * (start - self._first_s)) for start in self._result["start_times"]],
                "input_length": lengths,
                "output_length": self._result["output_lens"],
                "hash_ids": [
                    [row * 1000 + block for block in range(-(-length // MOONCAKE_BLOCK_SIZE))]
                    for row, length in enumerate(lengths)
                ],
            }
        ).write_ndjson(path)
