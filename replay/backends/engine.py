"""The settings of a vLLM that we start ourselves, and their defaults on this machine."""

import json
import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from replay.backends.gpus import Gpu, visible_gpus
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain

GIB = 2**30
PRIVATE_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class _Model:
    name: str
    download_bytes: float
    context: int
    heads: int


LARGE = _Model("Qwen/Qwen3-32B", 65.5e9, 40_960, 64)
SMALL = _Model("Qwen/Qwen3-0.6B", 1.5e9, 40_960, 16)
TINY = _Model("HuggingFaceTB/SmolLM2-135M-Instruct", 0.27e9, 8_192, 9)
_KNOWN = {model.name: model for model in (LARGE, SMALL, TINY)}
_LARGE_NEEDS_BYTES = LARGE.download_bytes + LARGE.context * 262_144  # weights and one full context
_WORKSPACE_BYTES = 3 * GIB  # activations and CUDA graphs, on each card
_CPU_CACHE_BYTES = 2 * GIB

_REFUSED_ARGUMENTS = {
    "--host": "the server is ours alone, on loopback; start your own and use --url",
    "--port": "a free port is chosen; to fix one, start your own server and use --url",
    "--uds": "the server is reached on a loopback port",
    "--model": "give --model before the `--`",
    "--api-key": "it would be stored with the run; set VLLM_API_KEY instead",
    "--hf-token": "it would be stored with the run; set HF_TOKEN instead",
}
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
}
_SECRET = re.compile(
    r"""((?:key|token|secret|password)(?:=|["']\s*:\s*["']))[^\s"'&]+|(://)[^/\s@]+(?=@)""", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class Engine:
    """Which model runs and how. A setting left at None is fitted to the machine, or left to vLLM."""

    model: str | None = None
    tokenizer: str | None = None
    kind: Literal["server", "offline"] = "server"
    dtype: str | None = None
    tensor_parallel: int | None = None
    gpu_memory: float | None = None
    max_model_len: int | None = None
    reasoning_parser: str | None = None
    dummy_weights: bool = False
    eager: bool | None = None
    prefix_caching: bool | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    seed: int | None = None
    trust_remote_code: bool = False
    vllm_command: str | None = None
    vllm_args: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        make_plain(self)
        if isinstance(self.vllm_args, str):
            raise TraceError(f"vllm_args is one string, {self.vllm_args!r}; give a list of arguments.")
        object.__setattr__(self, "vllm_args", tuple(self.vllm_args))
        if self.kind not in ("server", "offline"):
            raise TraceError(f"The engine {self.kind!r} is unknown; use 'server' or 'offline'.")
        if flag := next((flag for flag in _flags_in(self.vllm_args) if flag in _REFUSED_ARGUMENTS), None):
            raise TraceError(f"{flag} can't be passed on to vLLM: {_REFUSED_ARGUMENTS[flag]}.")


def stored_engine(engine: Engine) -> dict[str, Any]:
    return asdict(engine) | {
        "vllm_command": without_secrets(engine.vllm_command) if engine.vllm_command else engine.vllm_command,
        "vllm_args": list(map(without_secrets, engine.vllm_args)),
    }


def without_secrets(text: str) -> str:
    """Hide `HF_TOKEN=...`, `{"api_key": "..."}` and a URL's password in a command that will be stored."""
    return _SECRET.sub(lambda match: f"{match[1] or match[2]}***", text)


@dataclass(frozen=True)
class FittedEngine:
    """An `Engine` with its defaults filled in, ready to start."""

    settings: Engine
    model: str
    gpus: tuple[Gpu, ...]
    on_cpu: bool
    block_size: int | None

    @property
    def hardware(self) -> str:
        if not self.gpus:
            return "CPU" if self.on_cpu else "AMD GPU"
        return f"{len(self.gpus)} x {self.gpus[0].name}"

    def flags(self) -> list[str]:
        """vLLM's engine arguments, but for the model. What the user passes through replaces ours."""
        engine = self.settings
        ours: dict[str, Any] = {
            "--tokenizer": engine.tokenizer,
            "--dtype": engine.dtype,
            "--tensor-parallel-size": engine.tensor_parallel,
            "--gpu-memory-utilization": engine.gpu_memory,
            "--kv-cache-memory-bytes": _CPU_CACHE_BYTES if self.on_cpu else None,
            "--max-model-len": engine.max_model_len or -1,  # -1: the longest that the cache holds
            "--block-size": self.block_size,
            "--reasoning-parser": engine.reasoning_parser,
            "--load-format": "dummy" if engine.dummy_weights else None,
            "--enforce-eager": bool(engine.eager),
            "--enable-prefix-caching": bool(engine.prefix_caching),
            "--no-enable-prefix-caching": engine.prefix_caching is False,
            "--max-num-seqs": engine.max_num_seqs,
            "--max-num-batched-tokens": engine.max_num_batched_tokens,
            "--seed": engine.seed,
            "--trust-remote-code": bool(engine.trust_remote_code),
        }
        passed = _flags_in(engine.vllm_args)
        flags = []
        for flag, value in ours.items():
            if value is not None and value is not False and flag not in passed:
                flags.append(flag if value is True else f"{flag}={value}")
        return [*flags, *engine.vllm_args]

    def describe(self) -> list[str]:
        """The plan's lines on what will be started."""
        engine = self.settings
        if engine.dummy_weights:
            weights = "dummy weights: counts, caching and timing are real, the text is not"
        elif Path(self.model).is_dir():
            weights = "a local folder"
        elif self.model in _KNOWN:
            weights = f"a download of {_KNOWN[self.model].download_bytes / 1e9:.3g} GB, unless it is cached"
        else:
            weights = "a download from the Hub, unless it is cached"
        context = f"{engine.max_model_len:,} tokens" if engine.max_model_len else "as long as the cache holds"
        how = "in this process" if engine.kind == "offline" else "as a server"
        memory = f", {engine.gpu_memory:.0%} of its memory" if engine.gpu_memory else ""
        return [
            f"{self.model} ({weights})",
            f"vLLM starts {how} on {self.hardware}{memory}; context {context}",
        ]


def fit(given: Engine, block_size: int | None = None, gpus: list[Gpu] | None = None) -> FittedEngine:
    """Fill in the defaults for this machine's GPUs and for a trace with blocks of `block_size`."""
    gpus = visible_gpus() if gpus is None else gpus
    passed = _flags_in(given.vllm_args)
    # On AMD cards, which nvidia-smi does not list, vLLM's own defaults stand.
    on_cpu = not gpus and not Path("/dev/kfd").exists()
    share = given.gpu_memory or _memory_share(gpus)
    width = given.tensor_parallel or _whole(passed.get("--tensor-parallel-size"))
    used = gpus[: width or _widest(len(gpus), LARGE.heads)]
    holds_large = sum(g.total_bytes * (share or 0) - _WORKSPACE_BYTES for g in used) >= _LARGE_NEEDS_BYTES
    model = given.model or (LARGE if holds_large else TINY if on_cpu else SMALL).name
    known = _KNOWN.get(model)
    if gpus and not width and not passed.keys() & {"--pipeline-parallel-size", "--data-parallel-size"}:
        width = _widest(len(gpus), known.heads if known else _heads(model))
    context = given.max_model_len or _whole(passed.get("--max-model-len"))
    if not context and known and (known is TINY or (known is LARGE and holds_large)):
        context = known.context
    engine = replace(
        given,
        model=model,
        tensor_parallel=width,
        gpu_memory=share,
        max_model_len=context,
        dtype=given.dtype or ("float32" if on_cpu else None),
        eager=on_cpu if given.eager is None else given.eager,
        # vLLM's 1,024 on large cards takes the memory that Qwen3-32B needs for its cache.
        max_num_seqs=given.max_num_seqs or (16 if on_cpu else 256 if gpus else None),
        dummy_weights=given.dummy_weights or passed.get("--load-format") == "dummy",
    )
    # vLLM's attention kernels take multiples of 16.
    allowed = block_size is not None and block_size % 16 == 0 and "--block-size" not in passed
    return FittedEngine(engine, model, tuple(gpus[: width or None]), on_cpu, block_size if allowed else None)


def _flags_in(arguments: tuple[str, ...]) -> dict[str, str | None]:
    """Each flag, in its long and hyphenated spelling, with the word after it."""
    flags = {}
    for word, following in zip(arguments, (*arguments[1:], None), strict=False):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[_SHORT_FLAGS.get(flag, flag.replace("_", "-"))] = value if equals else following
    return flags


def _whole(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def _memory_share(gpus: list[Gpu]) -> float | None:
    """Qwen3-32B needs 95% of an 80 GB card. vLLM refuses a share that is not free."""
    if not gpus or not all(gpu.total_bytes for gpu in gpus):
        return None
    wanted = 0.95 if gpus[0].total_bytes > 70 * GIB else 0.9
    free = min((gpu.free_bytes - GIB) / gpu.total_bytes for gpu in gpus)
    return max(0.05, min(wanted, math.floor(free * 100) / 100))


def _widest(gpu_count: int, heads: int | None) -> int:
    """The largest power of two of GPUs over which the attention heads divide evenly."""
    return math.gcd(1 << max(gpu_count.bit_length() - 1, 0), heads or 8)


def _heads(model: str) -> int | None:
    try:
        return int(json.loads((Path(model) / "config.json").read_bytes())["num_attention_heads"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
