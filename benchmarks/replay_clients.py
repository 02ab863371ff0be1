"""The replayers that `benchmarks.replaying` sets side by side, each as its own documentation runs it."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, WORK, peer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
BLOCK_SIZE = 512
VLLM = ROOT / ".venv-vllm"
# Nothing leaves the machine, and no client meets prompts that it cached in an earlier run.
ENVIRONMENT = {
    **dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"), "1"
    ),
    **dict.fromkeys(("NO_PROXY", "no_proxy", "VLLM_HOST_IP"), "127.0.0.1"),
    "HF_HUB_CACHE": str(WORK / "hub"),
    "AIPERF_DATASET_MMAP_CACHE_ENABLED": "false",
    "PYTHONHASHSEED": "0",
}


class Job(NamedTuple):
    trace: Path  # in Mooncake's format
    requests: int
    url: str
    out: Path


class Reported(NamedTuple):
    """What a client says of its own run. Times are p50 and p99 in milliseconds."""

    ok: int
    ttft_ms: tuple[float, float]
    tpot_ms: tuple[float, float]


@dataclass(frozen=True)
class Replayer:
    name: str
    command: Callable[[Job], list[object]]
    reported: Callable[[Path], Reported]
    environment: dict[str, str] = field(default_factory=dict)


@functools.cache
def fetch_tokenizer() -> Path:
    """File by file, into a cache of its own: offline, AIPerf refuses a snapshot that it knows is partial."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        file = hf_hub_download(MODEL, name, cache_dir=ENVIRONMENT["HF_HUB_CACHE"])
    return Path(file).parent


def _ours(job: Job) -> list[object]:
    return [sys.executable, "-m", "replay", job.trace, "--all", "--url", job.url, "--out", job.out]


def _ours_reported(out: Path) -> Reported:
    summary = json.loads((out / "summary.json").read_text())
    ttft, tpot = ((summary[name]["p50"], summary[name]["p99"]) for name in ("ttft_ms", "tpot_ms"))
    return Reported(summary["requests"]["ok"], ttft, tpot)


def _vllm(job: Job) -> list[object]:
    if not (VLLM / "bin/vllm").exists():
        sys.exit(f"vLLM's clients need {VLLM}; scripts/vllm-cpu/install makes it")
    return [
        *(VLLM / "bin/vllm", "bench", "serve", "--backend", "openai", "--base-url", job.url),
        # A folder, because the Rust client asks the Hub for a name even when told to stay offline.
        *("--endpoint", "/v1/completions", "--model", MODEL, "--tokenizer", fetch_tokenizer()),
        *("--dataset-name", "timed_trace", "--dataset-path", job.trace, "--self-timed"),
        *("--timed-trace-chunk-hash-size", BLOCK_SIZE, "--timed-trace-sec-multiplier", 0.001),
        *("--num-prompts", job.requests, "--num-warmups", 0, "--ready-check-timeout-sec", 0),
        *("--percentile-metrics", "ttft,tpot", "--disable-tqdm"),
        *("--save-result", "--result-dir", job.out, "--result-filename", "vllm.json"),
    ]


def _rust_binary(job: Job) -> list[object]:
    return [next(VLLM.glob("lib/*/site-packages/vllm/vllm-rs")), *_vllm(job)[1:]]


def _vllm_reported(out: Path) -> Reported:
    result = json.loads((out / "vllm.json").read_text())
    ttft, tpot = ((result[f"median_{name}_ms"], result[f"p99_{name}_ms"]) for name in ("ttft", "tpot"))
    return Reported(result["completed"], ttft, tpot)


def _aiperf(job: Job) -> list[object]:
    return [
        *(peer("aiperf", "aiperf==0.13.0") / "aiperf", "profile", "--model", MODEL, "--tokenizer", MODEL),
        *("--url", job.url, "--endpoint-type", "completions", "--streaming", "--input-file", job.trace),
        *("--custom-dataset-type", "mooncake_trace", "--isl-block-size", BLOCK_SIZE),
        *("--fixed-schedule", "--fixed-schedule-auto-offset", "--extra-inputs", "ignore_eos:true"),
        *("--random-seed", 0, "--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"),
        # Counting on the server spares it the tokenising of every reply, which we do not do either.
        *("--use-server-token-count", "--export-level", "records", "--artifact-dir", job.out),
    ]


def _aiperf_reported(out: Path) -> Reported:
    result = json.loads((out / "profile_export_aiperf.json").read_text())
    # Its inter-token latency is one value a request, by the formula of our TPOT.
    names = ("time_to_first_token", "inter_token_latency")
    ttft, tpot = ((result[name]["p50"], result[name]["p99"]) for name in names)
    return Reported(round(result["request_count"]["avg"]), ttft, tpot)


OURS = Replayer("datasys-trace", _ours, _ours_reported)
VLLM_RUST = Replayer("vLLM Rust", _vllm, _vllm_reported, {"VLLM_USE_RUST_BENCH": "1"})
VLLM_PYTHON = Replayer("vLLM Python", _vllm, _vllm_reported, {"VLLM_USE_RUST_BENCH": "0"})
AIPERF = Replayer("AIPerf", _aiperf, _aiperf_reported)
# The same Rust client without the Python launcher in front of it.
RUST_BINARY = Replayer("vllm-rs, run directly", _rust_binary, _vllm_reported)
