"""The defaults that fit vLLM to a machine."""

import json

import pytest

from replay.backends.engine import GIB, Engine, fit
from replay.backends.gpus import Gpu, visible_gpus
from traceio.common.errors import TraceError

H100 = Gpu("NVIDIA H100 80GB HBM3", 81559 * 2**20, 81000 * 2**20)
L4 = Gpu("NVIDIA L4", 22 * GIB, 22 * GIB)


def test_one_80_gb_card_gets_qwen3_32b_with_room_for_a_full_context():
    fitted = fit(Engine(), 16, [H100])
    assert fitted.model == "Qwen/Qwen3-32B"
    wanted = [
        "--gpu-memory-utilization=0.95",
        "--max-model-len=40960",
        "--block-size=16",
        "--max-num-seqs=256",
    ]
    assert set(wanted) <= set(fitted.flags())
    assert "65.5 GB" in fitted.describe()[0]


@pytest.mark.parametrize(
    ("gpus", "model", "width"),
    [
        ([], "HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ([L4], "Qwen/Qwen3-0.6B", 1),
        ([L4] * 8, "Qwen/Qwen3-32B", 8),
        ([H100] * 3, "Qwen/Qwen3-32B", 2),
        ([Gpu("half taken", H100.total_bytes, 40 * GIB)], "Qwen/Qwen3-0.6B", 1),
    ],
)
def test_the_default_model_is_the_largest_that_the_gpus_hold(gpus, model, width):
    fitted = fit(Engine(), None, gpus)
    assert (fitted.model, fitted.settings.tensor_parallel) == (model, width)


def test_tensor_parallelism_divides_a_local_models_heads(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 28}))
    assert fit(Engine(model=str(tmp_path)), None, [H100] * 8).settings.tensor_parallel == 4


def test_passed_arguments_replace_ours_in_any_spelling():
    passed = ("--block_size=64", "-tp", "1", "--max-model-len", "99", "--load-format", "dummy")
    fitted = fit(Engine(vllm_args=passed), 16, [H100] * 2)
    assert fitted.flags() == ["--gpu-memory-utilization=0.95", "--max-num-seqs=256", *passed]
    assert (fitted.settings.max_model_len, fitted.settings.dummy_weights) == (99, True)


def test_a_block_size_that_no_kernel_takes_is_left_to_vllm():
    assert fit(Engine(), 10, []).block_size is None


@pytest.mark.parametrize("argument", ["--api-key=hunter2", "--hf_token=hunter2", "--port=1"])
def test_secrets_and_addresses_are_not_passed_on(argument):
    with pytest.raises(TraceError, match="can't be passed on") as error:
        Engine(vllm_args=(argument,))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("visible", "names"),
    [(None, ["A", "B, rev 2"]), ("1", ["B, rev 2"]), ("GPU-a", ["A"]), ("", []), ("0,7,1", ["A"])],
)
def test_gpus_are_counted_as_cuda_counts_them(tmp_path, monkeypatch, visible, names):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho '0, GPU-aa, 100, 90, A'\necho '1, GPU-bb, [N/A], [N/A], B, rev 2'\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in visible_gpus()] == names
