"""Cache sizes in blocks, tokens and bytes, and the bytes that a model keeps for each token."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from analysis.core.rows import listed
from traceio.common.errors import TraceError

Size = int | str  # blocks, or text with a unit: "1000", "50000 tokens", "40GiB"
Sizes = Size | Iterable[Size]

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "fp32": 4}
# Values kept for each token: layers x (key and value) x KV heads x head size, or layers x latent size.
SHAPES = {
    "Qwen3-0.6B": 28 * 2 * 8 * 128,
    "Qwen3-8B": 36 * 2 * 8 * 128,
    "Qwen3-14B": 40 * 2 * 8 * 128,
    "Qwen3-32B": 64 * 2 * 8 * 128,
    "Qwen3-30B-A3B": 48 * 2 * 4 * 128,
    "Qwen3-235B-A22B": 94 * 2 * 4 * 128,
    "Qwen2.5-72B": 80 * 2 * 8 * 128,
    "Llama-3.1-8B": 32 * 2 * 8 * 128,
    "Llama-3.1-70B": 80 * 2 * 8 * 128,
    "Llama-3.3-70B": 80 * 2 * 8 * 128,
    "DeepSeek-V3": 61 * (512 + 64),
    "DeepSeek-R1": 61 * (512 + 64),
}
_UNIT_BYTES = {"mib": 2**20, "gib": 2**30, "tib": 2**40, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZE = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([a-z]*)\s*", re.IGNORECASE | re.ASCII)
_MOST_BLOCKS = 2**61  # two tiers still add up within 64 bits
# Settings of models whose layers differ, or keep a window or a state and not every token.
_HYBRID_KEY = re.compile(
    "mamba|ssm_|hybrid|linear_attn|full_attention_interval|full_attn_idxs|attn_layer_|layers_block_type"
    "|block_configs|attention_chunk_size|cross_attention_layers|kv_shared|_per_layer$|index_head_dim"
)


@dataclass(frozen=True)
class Units:
    block_size: int
    bytes_per_token: int | None

    def blocks(self, size: Size) -> int:
        """The whole blocks that fit in `size`."""
        match = None if isinstance(size, bool) else _SIZE.fullmatch(str(size))
        unit = match[2].lower() if match else None
        if match is None or unit not in ("", "block", "blocks", "token", "tokens", *_UNIT_BYTES):
            raise TraceError(f"{size!r} is not a cache size. Give blocks (1000), 50000tokens or 40GiB.")
        amount = Fraction(match[1])
        if unit in _UNIT_BYTES:
            if self.bytes_per_token is None:
                raise TraceError(
                    f"A size of {size} needs the model's KV shape. Give --kv-model (kv_model=): "
                    "a name such as Qwen3-32B, a config.json, or the bytes a token."
                )
            amount = amount * _UNIT_BYTES[unit] / (self.bytes_per_token * self.block_size)
        elif unit in ("token", "tokens"):
            amount /= self.block_size
        elif amount.denominator != 1:
            raise TraceError(f"A cache holds whole blocks, not {size}. For bytes add a unit, as in 1.5GiB.")
        if amount > _MOST_BLOCKS:
            raise TraceError(f"A cache of {size} is too large to count. The ceiling is the prefix reuse.")
        return int(amount)

    def all_blocks(self, sizes: Sizes) -> np.ndarray[Any, Any]:
        return np.array([self.blocks(size) for size in listed(sizes)], dtype=np.int64)

    def titled(self, title: str) -> str:
        """A size in GiB means nothing without the shape, which may have been our choice."""
        return (
            title if self.bytes_per_token is None else f"{title}, at {self.bytes_per_token:,} bytes a token"
        )

    def columns(self, prefix: str, blocks: Any) -> dict[str, pl.Series]:
        """The same sizes in blocks, tokens and, where the model is known, GiB."""
        blocks = pl.Series(blocks, dtype=pl.Int64)
        tokens = blocks.set(blocks > _MOST_BLOCKS // self.block_size, None) * self.block_size
        columns = {f"{prefix}_blocks": blocks, f"{prefix}_tokens": tokens}
        if self.bytes_per_token is not None:
            columns[f"{prefix}_gib"] = blocks * (self.block_size * self.bytes_per_token / 2**30)
        return columns


def built_in(name: str | None) -> str | None:
    """The built-in shape for a name such as "meta-llama/Llama-3.3-70B-Instruct"."""
    short = (name or "").lower().rpartition("/")[2].removeprefix("meta-").removesuffix("-instruct")
    return next((shape for shape in SHAPES if shape.lower() == short), None)


def bytes_per_token(model: str | Path | int, dtype: str | None = None) -> int:
    """KV bytes for one token over all GPUs, from a config.json, a built-in name, or the number itself."""
    if re.fullmatch(r"[1-9][0-9]{0,11}", str(model)):
        if dtype is not None:
            raise TraceError(f"{model} bytes a token already fixes the KV type. Leave --kv-dtype out.")
        return int(str(model))
    path = Path(str(model)).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if path.is_file():
        values = _read_config(path)
    elif shape := built_in(str(model)):
        values = SHAPES[shape]
    else:
        raise TraceError(
            f"{str(model)!r} is neither a config.json nor a built-in shape ({', '.join(SHAPES)}). "
            "Give one of those, or the bytes a token."
        )
    return values * value_bytes(dtype)


def value_bytes(dtype: str | None) -> int:
    # vLLM serves even a float32 checkpoint in 16 bits unless told otherwise, so a config's type is not used.
    if dtype is not None and dtype not in DTYPE_BYTES:
        raise TraceError(f"There is no KV type {dtype!r}. Choose from {', '.join(DTYPE_BYTES)}.")
    return DTYPE_BYTES[dtype or "bf16"]


def _read_config(path: Path) -> int:
    remedy = "Give --kv-model the bytes a token instead."
    try:
        outer = json.loads(path.read_bytes())
        config = {**outer, **(outer.get("text_config") or {})}
    except (OSError, ValueError, TypeError) as error:
        raise TraceError(f"{path} is not a model's config.json ({error}). {remedy}") from error

    def setting(*names: str) -> int:
        value = next((config[name] for name in names if config.get(name) is not None), None)
        if type(value) is not int or value < 1:
            found = "no" if value is None else f"{value!r} for"
            raise TraceError(f"{path} has {found} {names[0]}. {remedy}")
        return value

    windowed = config.get("sliding_window") and config.get("use_sliding_window") is not False
    mixed = any(kind != "full_attention" for kind in config.get("layer_types") or ())
    mixed = mixed or any(kind != 1 for kind in config.get("attn_type_list") or ())
    if windowed or mixed or any(value and _HYBRID_KEY.search(key) for key, value in config.items()):
        raise TraceError(
            f"{path} has layers other than plain full attention, whose memory depends on the engine. {remedy}"
        )
    heads = ("num_attention_heads", "n_head")
    if config.get("kv_lora_rank"):
        per_layer = setting("kv_lora_rank") + setting("qk_rope_head_dim")
    else:
        shared = config.get("multi_query") and not config.get("new_decoder_architecture")
        groups = ["multi_query_group_num"] if config.get("multi_query_attention") else []
        kv_heads = (
            1 if shared else setting(*groups, "num_key_value_heads", "num_kv_heads", "n_head_kv", *heads)
        )
        if config.get("head_dim") or config.get("kv_channels"):
            key_size = setting("head_dim", "kv_channels")
        else:
            key_size = setting("hidden_size", "n_embd") // setting(*heads)
        per_layer = kv_heads * (key_size + (setting("v_head_dim") if config.get("v_head_dim") else key_size))
    return setting("num_hidden_layers", "n_layer", "num_layers") * per_layer
