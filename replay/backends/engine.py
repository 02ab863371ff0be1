"""The settings of a vLLM that we start ourselves, and their defaults on this machine."""

import json
import math
import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from replay.backends.arguments import VllmOptions, read_arguments, read_config
from replay.backends.gpus import Gpu, has_amd_gpu, visible_gpus
from replay.wire.endpoint import KEY_VARIABLES, ServerInfo, api_key
from replay.wire.published import CONNECTORS, BatchLimits, Feature, logged_limits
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

_UNREACHABLE = ("uds", "ssl-keyfile", "ssl-certfile", "grpc", "headless")  # refused in a config file too
_REFUSED_ARGUMENTS = {
    "host": "the server is ours alone, on loopback; start your own and use --url",
    "port": "a free port is chosen; to fix one, start your own server and use --url",
    **dict.fromkeys(_UNREACHABLE, "the server is reached by plain HTTP on a loopback port"),
    "model": "give --model before the `--`",
    "api-key": "it would be stored with the run; set VLLM_API_KEY instead",
    "hf-token": "it would be stored with the run; set HF_TOKEN instead",
}
# The fields of an `Engine` that are one of vLLM's options.
_OPTION_OF = {
    "tokenizer": "tokenizer",
    "dtype": "dtype",
    "tensor_parallel": "tensor-parallel-size",
    "gpu_memory": "gpu-memory-utilization",
    "max_model_len": "max-model-len",
    "reasoning_parser": "reasoning-parser",
    "eager": "enforce-eager",
    "prefix_caching": "enable-prefix-caching",
    "max_num_seqs": "max-num-seqs",
    "max_num_batched_tokens": "max-num-batched-tokens",
    "seed": "seed",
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
        for name in read_arguments(self.vllm_args):
            if name in _REFUSED_ARGUMENTS:
                raise TraceError(f"--{name} can't be passed on to vLLM: {_REFUSED_ARGUMENTS[name]}.")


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
    """An `Engine` ready to start. `settings` has the values that will hold, wherever they were given."""

    settings: Engine
    model: str
    gpus: tuple[Gpu, ...]  # those of this machine that it uses
    on_cpu: bool
    block_size: int | None  # the trace's, where we ask for it
    config: VllmOptions
    pinned: bool = False  # it may see no other cards, as they are other replicas'

    def option(self, name: str) -> Any:
        """The value that vLLM runs with, or None where it is left to vLLM.

        What follows `--` comes first, then our own options, then the `--config` file, then our defaults.
        `name` is any spelling of the option. A switch gives a bool, and JSON is parsed.
        """
        return VllmOptions(self.config | read_arguments(self.flags())).value(name)

    @property
    def gpu_count(self) -> int:
        """Of all replicas together, on other machines too."""
        widths = (self.option(name) or 1 for name in ("-tp", "-pp", "-pcp", "-dp"))
        return 0 if self.on_cpu else math.prod(widths)

    @property
    def hardware(self) -> str:
        if not self.gpus:
            return "CPU" if self.on_cpu else f"{self.gpu_count} x AMD GPU"
        cards = Counter(gpu.name for gpu in self.gpus)
        here = " + ".join(f"{count} x {name}" for name, count in cards.items())
        return here + (f" of {self.gpu_count} GPUs" if self.gpu_count > len(self.gpus) else "")

    def flags(self) -> list[str]:
        """vLLM's engine arguments, but for the model. What the user gave to vLLM itself is not repeated."""
        engine, passed = self.settings, read_arguments(self.settings.vllm_args)
        defaults = {"kv-cache-memory-bytes": _CPU_CACHE_BYTES if self.on_cpu else None, "max-model-len": -1}
        ours = {name: value for name, value in defaults.items() if name not in self.config}
        ours |= _options_of(engine) | {"block-size": self.block_size}
        flags = []
        for name, value in ours.items():
            if value is not None and name not in passed and value != self.config.get(name):
                switch = f"--{name}" if value else f"--no-{name}"
                flags.append(switch if isinstance(value, bool) else f"--{name}={value}")
        for word in engine.vllm_args:  # vLLM takes `--config=FILE` and then does not read the file
            flags += word.split("=", 1) if word.startswith("--config=") else [word]
        return flags

    def completed(self, info: ServerInfo, log: str = "") -> ServerInfo:
        """What the started engine says of itself, and where it is silent, what its log and options say."""
        overlap = False if self.on_cpu else self.option("async-scheduling")  # vLLM turns it off on a CPU
        asked = BatchLimits(self.option("max-num-seqs"), self.option("max-num-batched-tokens"), overlap)
        found = {
            Feature.CPU_OFFLOAD: self.option("kv-offloading-size"),
            Feature.SPECULATIVE: self.option("speculative-config"),
            Feature.REPLICAS: (self.option("-dp") or 1) > 1,
            Feature.KV_CONNECTOR: self.option("kv-transfer-config") and CONNECTORS.isdisjoint(info.features),
        }
        return replace(
            info,
            limits=info.limits.filled_from(logged_limits(log)).filled_from(asked),
            features=tuple(feature for feature in Feature if feature in info.features or found.get(feature)),
        )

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
        replicas = f", as {count} replicas" if (count := self.option("-dp") or 1) > 1 else ""
        return [
            f"{self.model} ({weights})",
            f"vLLM starts {how} on {self.hardware}{memory}{replicas}; context {context}",
        ]


def fit(given: Engine, block_size: int | None = None, gpus: list[Gpu] | None = None) -> FittedEngine:
    """Fill in the defaults for this machine's GPUs and for a trace with blocks of `block_size`."""
    # On AMD cards, which nvidia-smi does not list, vLLM's own defaults stand.
    amd = gpus is None and has_amd_gpu()
    gpus = visible_gpus() if gpus is None else gpus
    on_cpu = not gpus and not amd
    passed = read_arguments(given.vllm_args)
    config = _config(passed.get("config"))
    chosen = VllmOptions(config | _options_of(given) | passed)
    if gpus and (ids := re.fullmatch(r"\d+(, ?\d+)*", str(chosen.get("device-ids")))):
        gpus = [gpus[index] for index in map(int, ids[0].split(",")) if index < len(gpus)]
    stages = math.prod(chosen.value(name) or 1 for name in ("-pp", "-pcp"))
    replicas = chosen.value("-dp") or 1

    def layout(heads: int | None) -> tuple[int, list[Gpu], float | None]:
        """The tensor-parallel width, the cards of all replicas, and the share of each that is taken."""
        width = chosen.value("-tp") or (_widest(len(gpus), heads) if stages * replicas == 1 else 1)
        used = gpus[: width * stages * replicas]
        return width, used, chosen.get("gpu-memory-utilization") or _memory_share(used)

    width, used, share = layout(LARGE.heads)
    each = min((gpu.total_bytes * (share or 0) - _WORKSPACE_BYTES for gpu in used), default=0)
    holds_large = each * width * (chosen.value("-pp") or 1) >= _LARGE_NEEDS_BYTES  # each replica holds it all
    model = given.model or str(
        config.get("model") or (LARGE if holds_large else TINY if on_cpu else SMALL).name
    )
    known = _KNOWN.get(model)
    width, used, share = layout(known.heads if known else _heads(model))
    defaults = {
        "tensor_parallel": width if gpus else None,
        "gpu_memory": share,
        "max_model_len": known.context
        if known and (known is TINY or (known is LARGE and holds_large))
        else None,
        "dtype": "float32" if on_cpu else None,
        "eager": on_cpu or None,
        # vLLM's 1,024 on large cards takes the memory that Qwen3-32B needs for its cache.
        "max_num_seqs": 16 if on_cpu else 256 if gpus else None,
    }
    values: dict[str, Any] = {
        field: chosen.get(name, defaults.get(field)) for field, name in _OPTION_OF.items()
    }
    if values["max_model_len"] == -1:  # the longest that the cache holds
        values["max_model_len"] = None
    engine = replace(given, model=model, dummy_weights=chosen.get("load-format") == "dummy", **values)
    # vLLM's attention kernels take multiples of 16.
    allowed = block_size is not None and block_size % 16 == 0 and "block-size" not in chosen
    return FittedEngine(engine, model, tuple(used), on_cpu, block_size if allowed else None, config)


def fit_replicas(given: Engine, count: int, block_size: int | None = None) -> list[FittedEngine]:
    """Each replica gets an equal share of the cards. With no GPU, they share the CPU."""
    if count == 1:
        return [fit(given, block_size)]
    if given.kind == "offline":
        raise TraceError("--replicas starts servers, and --engine offline has none. Drop one of the two.")
    gpus = visible_gpus()
    each = len(gpus) // count
    first = fit(given, block_size, gpus[: each or 1])
    if first.option("device-ids") is not None:
        raise TraceError("--device-ids would put every replica on the same cards. Set CUDA_VISIBLE_DEVICES.")
    if not gpus and has_amd_gpu():
        raise TraceError("--replicas cannot share out AMD GPUs. Start them, and give a --url for each.")
    if first.gpu_count > each:
        raise TraceError(
            f"{count} replicas need {count * first.gpu_count} GPUs of their own, and {len(gpus)} can be "
            "seen. Lower --replicas, or start the servers and give a --url for each."
        )
    same = replace(given, model=first.model)
    shares = (gpus[number * each : (number + 1) * each] for number in range(count))
    return [replace(fit(same, block_size, share), pinned=bool(share)) for share in shares]


def _options_of(engine: Engine) -> dict[str, Any]:
    options = {name: getattr(engine, field) for field, name in _OPTION_OF.items()} | {
        "load-format": "dummy" if engine.dummy_weights else None,
        "trust-remote-code": engine.trust_remote_code or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _config(path: object) -> VllmOptions:
    """A host or port in the file does no harm, since ours on the command line come first."""
    config = VllmOptions() if path is None else read_config(path)
    for name in _UNREACHABLE:
        if config.get(name):
            raise TraceError(f"Take `{name}` out of {path}: {_REFUSED_ARGUMENTS[name]}.")
    keys = config.get("api-key")
    if keys and (api_key() or "") not in map(str, keys if isinstance(keys, list) else [keys]):
        raise TraceError(
            f"{path} sets an api-key that is not the one we would send, so every request would be refused. "
            f"Set {KEY_VARIABLES[0]} to it, or take it out of the file."
        )
    return config


def usual_share(card_bytes: int) -> float:
    """Of a card's memory, for a server that we start. Qwen3-32B needs 95% of an 80 GB card."""
    return 0.95 if card_bytes > 70 * GIB else 0.9


def _memory_share(gpus: list[Gpu]) -> float | None:
    """vLLM refuses a share that is not free."""
    if not gpus or not all(gpu.total_bytes for gpu in gpus):
        return None
    wanted = usual_share(gpus[0].total_bytes)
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
