"""Cache sizes in blocks, tokens and bytes."""

import json

import pytest

from analysis import Reuse
from analysis.cache.sizes import Units, bytes_per_token
from tests.analysis.cache.traces import make_trace
from traceio.common.errors import TraceError

QWEN = {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 5120}
GLM = {"num_layers": 40, "num_attention_heads": 32, "kv_channels": 128, "multi_query_group_num": 2}


def config(tmp_path, content):
    (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return tmp_path


@pytest.mark.parametrize(
    ("model", "dtype", "expected"),
    [
        ("Qwen3-32B", None, 262_144),
        ("qwen/qwen3-32b", "fp8", 131_072),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", "fp16", 327_680),
        ("deepseek-ai/DeepSeek-V3", None, 70_272),
        ("1000", None, 1000),
    ],
)
def test_built_in_shapes(model, dtype, expected):
    assert bytes_per_token(model, dtype) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({**QWEN, "head_dim": 128, "sliding_window": 4096, "use_sliding_window": False}, 262_144),
        ({**QWEN, "head_dim": None}, 163_840),
        ({"text_config": {**QWEN, "head_dim": 128, "layer_types": ["full_attention"] * 64}}, 262_144),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864),
        ({**QWEN, "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 70_272),
        ({**GLM, "multi_query_attention": True}, 40_960),
        ({**GLM, "multi_query_attention": False}, 655_360),
        ({**QWEN, "head_dim": 192, "v_head_dim": 128, "attn_type_list": [1] * 64}, 327_680),
    ],
)
def test_shapes_from_a_config(tmp_path, content, expected):
    folder = config(tmp_path, content)
    assert bytes_per_token(folder) == 2 * bytes_per_token(folder / "config.json", "fp8") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a model's config"),
        ("[]", "not a model's config"),
        ({}, "has no num_key_value_heads"),
        ({**QWEN, "num_hidden_layers": "64"}, "'64' for num_hidden_layers"),
        ({**QWEN, "sliding_window": 128}, "full attention"),
        ({**QWEN, "layer_types": ["linear_attention", "full_attention"]}, "full attention"),
        ({**QWEN, "full_attention_interval": 4}, "full attention"),
        ({**QWEN, "kv_lora_rank": 512, "linear_attn_config": {"kda_layers": [1]}}, "full attention"),
        ({**QWEN, "num_key_value_heads": None, "block_configs": [{}]}, "full attention"),
        ({**QWEN, "mamba_d_state": 128}, "full attention"),
        ({**QWEN, "attention_chunk_size": 8192}, "full attention"),
        ({**QWEN, "attn_type_list": [0, 1]}, "full attention"),
    ],
)
def test_a_config_that_gives_no_sure_figure_is_refused(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        bytes_per_token(config(tmp_path, content))


@pytest.mark.parametrize(
    ("model", "dtype"), [("Qwen3-33B", None), ("Qwen3-32B", "int3"), (1000, "fp8"), (0, None)]
)
def test_unknown_models_and_types_are_refused(model, dtype):
    with pytest.raises(TraceError):
        bytes_per_token(model, dtype)


def test_sizes_round_down_to_whole_blocks():
    sizes = [7, 7.0, "1e3", "12 blocks", "47tokens", "1GiB", "0.5 gib", "1GB", "3MiB"]
    assert Units(16, 262_144).all_blocks(sizes).tolist() == [7, 7, 1000, 12, 2, 256, 128, 238, 0]


def test_the_traces_own_model_picks_a_built_in_shape_and_is_never_a_path(tmp_path):
    study = Reuse(make_trace([[1], [1]], 16, model=["Qwen/Qwen3-32B"] * 2), kv_dtype="fp8")
    assert study.curve("1GiB")["capacity_blocks", "capacity_tokens", "capacity_gib"].rows() == [
        (512, 8192, 1)
    ]
    for names in ([str(config(tmp_path, QWEN))] * 2, ["Qwen/Qwen3-32B", "other"], ["1000"] * 2):
        assert Reuse(make_trace([[1], [1]], model=names)).bytes_per_token is None
