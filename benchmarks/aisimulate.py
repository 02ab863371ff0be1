"""NVIDIA's AISimulate as a peer: one prediction, on its own tables for the H100."""

import json
from pathlib import Path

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
    worker = {
        "parallelism": {"replicas": replicas, "tensor": 1},
        "scheduler": {
            "max_batched_tokens": limits.max_num_batched_tokens,
            "max_sequences": limits.max_num_seqs,
        },
        "kv_cache": {
            "block_size": limits.block_size,
            "capacity": {"type": "fixed", "blocks": limits.kv_blocks - 1},
        },
    }
    config = {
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
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(config))
    program = peer("aisimulate", *REQUIREMENTS) / "aisimulate"
    command = [program, "predict", "-c", "config.yaml", "--output-dir", "out", *options]
    return measure(command, cwd=folder, env={"HF_HUB_OFFLINE": 1, "DO_NOT_TRACK": 1})
