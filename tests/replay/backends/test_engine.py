"""The defaults that fit vLLM to a machine."""

import json

import pytest

from replay.backends import gpus as devices
from replay.backends.engine import GIB, Engine, fit
from replay.backends.gpus import Gpu, visible_gpus
from replay.wire.endpoint import ServerInfo
from replay.wire.published import Feature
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


def configured(folder, text, *passed, cards=(), **given):
    (folder / "prod.yaml").write_text(text)
    return fit(Engine(vllm_args=("--config", str(folder / "prod.yaml"), *passed), **given), 16, list(cards))


def test_a_config_file_beats_our_defaults(tmp_path):
    text = """
model: org/prod
max_num_seqs: 3
load-format: dummy
dtype: bfloat16
enforce-eager: false
max-model-len: 2K
block-size: 32
kv-cache-memory-bytes: 1g
port: 8000
"""
    fitted = configured(tmp_path, text)
    assert fitted.flags() == ["--config", str(tmp_path / "prod.yaml")]
    settings = fitted.settings
    assert (fitted.model, settings.max_num_seqs, settings.max_model_len) == ("org/prod", 3, 2048)
    assert settings.dummy_weights and "dummy weights" in fitted.describe()[0]
    assert [fitted.option(name) for name in ("block-size", "enforce-eager")] == [32, False]
    assert fit(settings, 16, []).flags() == fitted.flags()


def test_passed_flags_beat_our_options_which_beat_the_file(tmp_path):
    text = "max-num-seqs: 3\nenforce-eager: true\nseed: 1"
    assert configured(tmp_path, "seed: 1").option("max-num-seqs") == 16
    assert configured(tmp_path, text).option("max-num-seqs") == 3
    assert configured(tmp_path, text, max_num_seqs=5).option("max-num-seqs") == 5
    assert configured(tmp_path, text, "--max-num-seqs=7", max_num_seqs=5).option("max-num-seqs") == 7
    assert "--no-enforce-eager" in configured(tmp_path, text, eager=False).flags()
    assert not configured(tmp_path, text, "--load-format=auto", dummy_weights=True).settings.dummy_weights


def test_a_config_named_with_an_equals_sign_is_passed_as_vllm_reads_it(tmp_path):
    (path := tmp_path / "a.yaml").write_text("max-num-seqs: 3")
    assert fit(Engine(vllm_args=(f"--config={path}",)), 16, []).flags()[-2:] == ["--config", str(path)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\napi-key: [hunter2", "not valid YAML at line 2"),
        ("", "must hold lines"),
        ("max-num-seqs: many", "takes a number"),
        ("ssl-certfile: a.pem", "Take `ssl-certfile` out"),
        ("api-key: hunter2", "not the one we would send"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_the_start(tmp_path, text, message):
    with pytest.raises(TraceError, match=message) as error:
        configured(tmp_path, text)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("passed", "name", "value"),
    [
        ("--max-model-len 128K", "max-model-len", 131072),
        ("--max-model-len=25.6k", "max_model_len", 25600),
        ("--max-model-len auto", "max-model-len", -1),
        ("--max-model-len -1 --seed 3", "max-model-len", -1),
        ("--max-num-batched 8k", "max-num-batched-tokens", 8000),
        ("--max-num-seqs 1 --max_num_seqs 2", "--max-num-seqs", 2),
        ("--no-async-scheduling -tp 1", "async-scheduling", False),
        ("--async-scheduling", "async-scheduling", True),
        ("--disable-prefix-caching", "enable-prefix-caching", False),
        ("--disable-sliding-window", "disable-sliding-window", True),
        ('-sc {"method":"ngram"}', "speculative-config", {"method": "ngram"}),
        ("--speculative-config.n 3 -sc.a b", "speculative-config", {"n": 3, "a": "b"}),
        ("--seed 3", "cpu-offload-gb", None),
    ],
)
def test_an_option_is_read_as_vllm_reads_it(passed, name, value):
    assert fit(Engine(vllm_args=tuple(passed.split())), 16, [H100]).option(name) == value


@pytest.mark.parametrize(
    ("passed", "cards", "model", "hardware"),
    [
        ("-dp 8", [L4] * 8, "Qwen/Qwen3-0.6B", "8 x NVIDIA L4"),
        ("-dp 2", [L4] * 8, "Qwen/Qwen3-0.6B", "2 x NVIDIA L4"),
        ("-dp 2 -tp 8", [L4] * 16, "Qwen/Qwen3-32B", "16 x NVIDIA L4"),
        ("--device-ids 1", [L4, H100], "Qwen/Qwen3-32B", f"1 x {H100.name}"),
        ("-pp 3 -tp 2", [L4] * 8, "Qwen/Qwen3-32B", "6 x NVIDIA L4"),
        ("-dp 4", [L4] * 2, "Qwen/Qwen3-0.6B", "2 x NVIDIA L4 of 4 GPUs"),
        ("-dp 2", [H100, L4], "Qwen/Qwen3-0.6B", f"1 x {H100.name} + 1 x NVIDIA L4"),
        ("--gpu-memory-utilization 0.5", [H100], "Qwen/Qwen3-0.6B", f"1 x {H100.name}"),
    ],
)
def test_each_replica_holds_the_model_and_all_their_cards_are_counted(passed, cards, model, hardware):
    fitted = fit(Engine(vllm_args=tuple(passed.split())), 16, cards)
    assert (fitted.model, fitted.hardware) == (model, hardware)


def test_a_busy_card_that_is_not_used_changes_nothing():
    busy = Gpu(H100.name, H100.total_bytes, 2 * GIB)
    assert fit(Engine(), 16, [H100, H100, busy]) == fit(Engine(), 16, [H100, H100])
    assert fit(Engine(tensor_parallel=1), 16, [H100, busy]) == fit(Engine(), 16, [H100])


def test_a_failing_nvidia_smi_is_not_taken_for_a_machine_without_gpus(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(TraceError, match=r"version mismatch.*CUDA_VISIBLE_DEVICES=-1"):
        fit(Engine())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert fit(Engine()).hardware == "CPU"


@pytest.mark.parametrize(("simds", "hardware"), [(24, "CPU"), (1216, "1 x AMD GPU")])
def test_integrated_radeon_graphics_are_not_a_gpu(tmp_path, monkeypatch, simds, hardware):
    for node, count in enumerate((0, simds)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"cpu_cores_count 0\nsimd_count {count}\n")
    monkeypatch.setattr(devices, "_AMD_DEVICE", tmp_path)
    monkeypatch.setattr(devices, "_AMD_NODES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert fit(Engine()).hardware == hardware


def test_what_a_started_server_does_not_publish_comes_from_its_log_and_options(tmp_path):
    text = "max-num-seqs: 3\nspeculative-config: {method: ngram}\nkv-transfer-config: {kv_connector: Mine}"
    fitted = configured(tmp_path, text, "-dp", "2", "--no-async-scheduling", cards=[H100] * 2)
    info = fitted.completed(ServerInfo("m"), "Chunked prefill is enabled with max_num_batched_tokens=8192.")
    assert info.limits == (3, 8192, False)
    assert info.features == (Feature.KV_CONNECTOR, Feature.REPLICAS, Feature.SPECULATIVE)
    plain = fit(Engine(), 16, [H100]).completed(ServerInfo("m"))
    assert (plain.limits, plain.features) == ((256, None, None), ())
