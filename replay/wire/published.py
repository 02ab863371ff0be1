"""What a server's /metrics, configuration and log say of it. No I/O happens here."""

import math
import re
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple


class Feature(StrEnum):
    """How a server differs from one engine with full attention, one pool of blocks and one token a step."""

    CPU_OFFLOAD = "CPU offload"
    KV_CONNECTOR = "an external KV cache"
    DISAGGREGATED = "disaggregated prefill"
    SLIDING_WINDOW = "a sliding-window model"
    HYBRID = "a hybrid model"
    REPLICAS = "several replicas"
    SPECULATIVE = "speculative decoding"


class BatchLimits(NamedTuple):
    """The scheduler's settings, under vLLM's names. What is not known is None."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    async_scheduling: bool | None = None

    def filled_from(self, other: "BatchLimits") -> "BatchLimits":
        return BatchLimits._make(b if a is None else a for a, b in zip(self, other, strict=True))


_SAMPLE = re.compile(r"^((?:vllm|sglang|lmcache):\w+)(?:\{(.*)\})?[ \t]+(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# The engine logs its compile ranges even in eager mode, and the last one ends at the token budget.
_LAST_COMPILE_RANGE = r"'compile_ranges_endpoints': \[(?:\d+, )*(\d+)\]"
_COUNTERS = {
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:prompt_tokens_cached_total": "cached_tokens",
    "vllm:prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:request_success_total": "requests",
    "vllm:external_prefix_cache_queries_total": "external_queries",
    "sglang:prompt_tokens_total": "prompt_tokens",
    "sglang:generation_tokens_total": "generation_tokens",
    "sglang:cached_tokens_total": "cached_tokens",
    "sglang:num_requests_total": "requests",
}
# vLLM registers these families of metrics only where the feature is on.
_FAMILIES = {
    Feature.CPU_OFFLOAD: ("vllm:kv_offload_", "vllm:simple_kv_offload_", "vllm:hisparse_"),
    Feature.DISAGGREGATED: ("vllm:nixl_", "vllm:mooncake_xfer_"),
    Feature.KV_CONNECTOR: ("vllm:num_requests_kv_fetch_", "vllm:mooncake_store_", "lmcache:"),
    Feature.SPECULATIVE: ("vllm:spec_decode_",),
}
# The features that explain why an engine looks for blocks outside its own pool.
CONNECTORS = frozenset({Feature.CPU_OFFLOAD, Feature.DISAGGREGATED, Feature.KV_CONNECTOR})


class Metrics:
    """One reading of /metrics. The cache's facts are those of the first engine."""

    def __init__(self, page: str) -> None:
        self._samples: list[tuple[str, str, str]] = _SAMPLE.findall(page)
        configs = [labels for name, labels, _ in self._samples if name == "vllm:cache_config_info"]
        self.engines = len(configs)
        self._cache: dict[str, str] = dict(_LABEL.findall(configs[0])) if configs else {}
        # Hits come in blocks of the effective size, which context parallelism makes the larger.
        self.block_size = self._whole("effective_attention_block_size") or self._whole("block_size")
        self.num_blocks = self._whole("num_gpu_blocks") if self.engines == 1 else None
        self.prefix_caching = {"True": True, "False": False}.get(self._cache.get("enable_prefix_caching", ""))

    def counters(self) -> dict[str, int]:
        """Summed over the engines. Those that are not published are left out, as is an unused connector's."""
        totals: dict[str, int] = {}
        for name, _, text in self._samples:
            with suppress(KeyError, ValueError, OverflowError):  # another metric, or no finite number
                totals[_COUNTERS[name]] = totals.get(_COUNTERS[name], 0) + round(float(text))
        return {name: total for name, total in totals.items() if total or name != "external_queries"}

    def features(self, context: int | None) -> tuple[Feature, ...]:
        names = {name for name, _, _ in self._samples}
        found = {
            feature: any(name.startswith(prefixes) for name in names)
            for feature, prefixes in _FAMILIES.items()
        }
        found[Feature.CPU_OFFLOAD] |= self._number("kv_offloading_size") > 0
        found[Feature.KV_CONNECTOR] |= "external_queries" in self.counters()
        found[Feature.KV_CONNECTOR] &= not (found[Feature.CPU_OFFLOAD] or found[Feature.DISAGGREGATED])
        found[Feature.SLIDING_WINDOW] = 0 < self._number("sliding_window") < (context or math.inf)
        found[Feature.HYBRID] = (
            self._cache.get("is_attention_free") == "True"
            or any(self._whole(name) for name in ("mamba_block_size", "mamba_page_size_padded"))
            or self._has_layer_groups(context)
        )
        found[Feature.REPLICAS] = self.engines > 1
        return tuple(feature for feature in Feature if found[feature])

    def _has_layer_groups(self, context: int | None) -> bool:
        """No label names a mix of sliding and full layers, but each group takes blocks of its own."""
        requests = self._number("kv_cache_max_concurrency")
        if not (context and self.block_size and self.num_blocks and requests > 0):
            return False
        if abs(requests * context - self._number("kv_cache_size_tokens")) > 1:
            return False  # the engine's context is not the one that is listed
        return self.num_blocks / requests > 1.01 * context / self.block_size + 2

    def _whole(self, label: str) -> int | None:
        return positive(self._cache.get(label))

    def _number(self, label: str) -> float:
        try:
            return float(self._cache.get(label, 0))
        except ValueError:
            return 0


def configured_limits(server_info: dict[str, Any]) -> BatchLimits:
    """From /server_info, which vLLM has under VLLM_SERVER_DEV_MODE=1."""
    config = server_info.get("vllm_config")
    scheduler = config.get("scheduler_config") if isinstance(config, dict) else None
    if not isinstance(scheduler, dict):
        return BatchLimits()
    sequences, tokens, overlap = map(scheduler.get, BatchLimits._fields)
    return BatchLimits(positive(sequences), positive(tokens), overlap if isinstance(overlap, bool) else None)


def logged_limits(log: str) -> BatchLimits:
    """From what one vLLM wrote while it started. Which of these it writes depends on its version."""

    def last(pattern: str) -> str | None:
        return next(reversed(re.findall(pattern, log)), None)

    return BatchLimits(
        positive(last(r"non-default args: .*'max_num_seqs': (\d+)")),
        positive(last(r"with max_num_batched_tokens=(\d+)") or last(_LAST_COMPILE_RANGE)),
        {"enabled": True, "disabled": False}.get(last(r"Asynchronous scheduling is (\w+)") or ""),
    )


def positive(value: object) -> int | None:
    text = str(value)
    return (int(text) or None) if re.fullmatch(r"[0-9]{1,18}", text) else None
