"""Real vLLM servers on the CPU, for the tests marked `vllm`."""

import os
import subprocess
from pathlib import Path

import pytest

from replay.backends.engine import TINY, Engine, fit
from replay.backends.launch import serve

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def vllm_python():
    check = subprocess.run([ROOT / "scripts/vllm-cpu/supported"], capture_output=True, text=True)
    if check.returncode:
        pytest.skip(f"NOT TESTED AGAINST A REAL vLLM: {check.stdout.strip()}")
    python = ROOT / ".venv-vllm/bin/python"
    if not python.exists():
        pytest.fail("The CPU build of vLLM is missing; scripts/test makes it.")
    return python


@pytest.fixture(scope="session")
def vllm_command(vllm_python):
    return vllm_python.with_name("vllm")


def _serve(command, folder, **settings):
    engine = Engine(model=TINY.name, vllm_command=str(command), **settings)
    return serve(fit(engine, block_size=16, gpus=[]), folder / "vllm.log")


@pytest.fixture(scope="session")
def vllm_url(vllm_command, tmp_path_factory):
    """A context of 2,048 tokens and room to spare in the cache. A request may bring its own chat template."""
    if running := os.environ.get("DATASYS_TEST_VLLM_URL"):
        yield running
        return
    settings = {"max_model_len": 2048, "vllm_args": ("--trust-request-chat-template",)}
    with _serve(vllm_command, tmp_path_factory.mktemp("vllm"), **settings) as server:
        yield server.url


@pytest.fixture(scope="module")
def small_cache_vllm_url(vllm_command, tmp_path_factory):
    """A context of 512 tokens and a cache of 40 blocks of 16."""
    settings = {"max_model_len": 512, "vllm_args": ("--num-gpu-blocks-override", "40")}
    with _serve(vllm_command, tmp_path_factory.mktemp("vllm"), **settings) as server:
        yield server.url
