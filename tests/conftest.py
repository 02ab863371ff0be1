"""Fixtures that several test folders share."""

import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
pytest_plugins = ["tests.vllm_fixtures", "tests.loopback_fixture", "tests.ray_fixture"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker takes all that needs vLLM, first, and starts each server once. One takes all for Ray."""
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not item.get_closest_marker("vllm"))
        for item in items:
            group = "ray" if "ray_cluster" in item.fixturenames else item.path.stem
            group = "vllm" if item.get_closest_marker("vllm") else group
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests away from the user's own cache and trace files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATASYS_TRACE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DATASYS_TRACE_DIR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would every process that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def samples():
    return ROOT / "data"


@pytest.fixture(scope="session")
def real_traces():
    """Real public traces, which are not part of the project. docs/code.md says where to get them."""
    if not (folder := os.environ.get("DATASYS_TEST_TRACES")):
        pytest.skip("needs the real public traces in DATASYS_TEST_TRACES")
    return Path(folder).resolve(strict=True)
