"""NVIDIA's AISimulate as a peer: a prediction or a search, on its own tables for the H100."""

import json
from pathlib import Path
from typing import Any

from benchmarks.harness import Measured, measure, peer
from tracesim.profile import ServerLimits

REQUIREMENTS = ("--only-binary", ":all:", "aisimulate==0.13.0.dev202610270000000085")


def predict(
    trace: Path,
    id_tokens: int,
    model: str,
    limits: ServerLimits,
    folder: Path,
    *options: str,
    replicas: int = 1,
) -> Measured:
    """`trace` is in Mooncake's layout. The results are in `folder / "out"`."""
    config = _config(trace, id_tokens, model, limits, {"replicas": replicas, "tensor": 1})
    return _run("predict", config, folder, *options)


def recommend(
    trace: Path,
    id_tokens: int,
    model: str,
    limits: ServerLimits,
    folder: Path,
    sizes: list[int],
    sla: dict[str, int],
) -> tuple[Measured, list[int]]:
    """Search these numbers of one-GPU replicas, and give those that it simulated too.

    Its target of the fewest GPUs refuses a trace, so the target is goodput for each GPU.
    """
    single = dict.fromkeys(("tensor", "pipeline", "attention_data", "moe_tensor", "moe_expert"), 1)
    config = _config(trace, id_tokens, model, limits, {"preset": [{"replicas": n, **single} for n in sizes]})
    config |= {
        "evaluation": {"sla": sla},
        "optimization": {"target": "goodput_per_gpu", "constraints": {"max_candidate_gpus": max(sizes)}},
        "optimizer": {"algorithm": "random", "max_trials": len(sizes)},
    }
    took = _run("recommend", config, folder)
    found = json.loads((folder / "out/recommendation.json").read_text())
    return took, [each["used_gpus"] for each in found["candidates"] if each["status"] == "feasible"]


def _config(
    trace: Path, id_tokens: int, model: str, limits: ServerLimits, parallelism: dict[str, Any]
) -> dict[str, Any]:
    worker = {
        "parallelism": parallelism,
        "scheduler": {
            "max_batched_tokens": limits.max_num_batched_tokens,
            "max_sequences": limits.max_num_seqs,
        },
        "kv_cache": {
            "block_size": limits.block_size,
            "capacity": {"type": "fixed", "blocks": limits.kv_blocks - 1},
        },
    }
    return {
        "traffic": {
            "source": {"type": "trace", "format": "mooncake", "block_size": id_tokens, "paths": [str(trace)]},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "aggregated",
            "model": model,
            "hardware": "h100_sxm",
            "backend": "vllm",
            "context_length": limits.max_model_len,
            "workers": {"aggregated": worker},
        },
    }


def _run(verb: str, config: dict[str, Any], folder: Path, *options: str) -> Measured:
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(config))
    program = peer("aisimulate", *REQUIREMENTS) / "aisimulate"
    command = [program, verb, "-c", "config.yaml", "--output-dir", "out", *options]
    return measure(command, cwd=folder, env={"HF_HUB_OFFLINE": 1, "DO_NOT_TRACK": 1})
