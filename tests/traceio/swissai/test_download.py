"""The Hub's part, against a stand-in on loopback."""

import hashlib

import pytest

from tests.traceio.processes import python, stand_in
from traceio.swissai.locate import CONFIGS, REPOSITORY

REUSE = "apertus-70b-bucket-reuse"
REUSE_ROW = b'{"id": "r", "created_at": "2025-09-01 10:00:00.000", "bucket_ids": [4], "reused_buckets": 0}\n'
TRACE_ROW = b'{"id": "t", "created_at": "2025-09-01 10:00:00.000", "reported_token_input": 5}\n'


@pytest.fixture
def hub():
    with stand_in({CONFIGS[REUSE].file: REUSE_ROW * 3, "trace.jsonl": TRACE_ROW}) as hub:
        yield hub


@pytest.fixture
def elsewhere():
    """An empty Hub, beside which the other stand-in is a plain web server."""
    with stand_in({}) as hub:
        yield hub


def download(*arguments, **options):
    return python("-m", "traceio", "download", *arguments, check=False, **options)


def test_load_dataset_falls_back_on_the_hub_once_and_says_the_size_first(hub, tmp_path):
    code = f"""
import sys, datasets, traceio
datasets.load_dataset_builder("datasys_trace", {REUSE!r})
print("built", file=sys.stderr)
print(len(datasets.load_dataset("datasys_trace", {REUSE!r}, split="train")))
print(len(list(datasets.load_dataset("datasys_trace", {REUSE!r}, split="train", streaming=True))))
print(traceio.read({REUSE!r}).quality.read)
"""
    done = python("-c", code, cwd=tmp_path, hub=hub)
    assert done.stdout.split() == ["3", "3", "3"]
    assert done.stderr.startswith(f"built\nDownloading {CONFIGS[REUSE].file} (0.0 MB)")
    assert hub.sent == len(REUSE_ROW) * 3
    assert python("-c", code, cwd=tmp_path).stdout == done.stdout  # now with no Hub at all


def test_streaming_from_the_hub_fetches_only_a_part(hub, tmp_path):
    hub.files["trace.jsonl"] = TRACE_ROW * 500_000
    code = """
import datasets
print(next(iter(datasets.load_dataset("datasys_trace", split="train", streaming=True)))["id"])
"""
    done = python("-c", code, cwd=tmp_path, hub=hub)
    assert done.stdout == "t\n"
    assert "Streaming trace.jsonl (40.0 MB)" in done.stderr
    assert 0 < hub.sent < 20e6


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_changed_file_behind_a_url_is_read_again(on_hub, hub, elsewhere, tmp_path):
    hub.revision = "main"
    url = f"hf://datasets/{REPOSITORY}" if on_hub else f"{hub.url}/plain"
    code = f"""
from datasets import load_dataset
for streaming in (False, True):
    rows = load_dataset("datasys_trace", data_files="{url}/trace.jsonl", streaming=streaming)
    print([row["id"] for row in rows["train"]])
"""
    for name in ("t", "u"):
        hub.files["trace.jsonl"] = TRACE_ROW.replace(b'"t"', f'"{name}"'.encode())
        assert (
            python("-c", code, cwd=tmp_path, hub=hub if on_hub else elsewhere).stdout == f"['{name}']\n" * 2
        )


def test_download_checks_and_then_only_checks(hub, tmp_path):
    done = download(REUSE, "--dir", "real", cwd=tmp_path, hub=hub)
    path = tmp_path / "real" / CONFIGS[REUSE].file
    assert (done.returncode, done.stdout, path.read_bytes()) == (0, f"{path}\n", REUSE_ROW * 3)
    assert f"export DATASYS_TRACE_DIR={path.parent}" in done.stderr

    done = download(REUSE, cwd=tmp_path, hub=hub, DATASYS_TRACE_DIR="real")
    assert (done.returncode, done.stdout, hub.sent) == (0, f"{path}\n", len(REUSE_ROW) * 3)
    assert "export" not in done.stderr

    path.write_text("my own rows")
    done = download(REUSE, "--dir", "real", cwd=tmp_path, hub=hub)
    assert (done.returncode, path.read_text()) == (2, "my own rows")
    assert "is not the published file" in done.stderr


def test_a_damaged_download_is_removed_and_the_next_one_works(hub, tmp_path):
    hub.damaging = True
    done = download(REUSE, cwd=tmp_path, hub=hub)
    assert done.returncode == 2
    assert hashlib.sha256(REUSE_ROW * 3).hexdigest() in done.stderr
    assert not list(tmp_path.rglob("*.jsonl"))
    hub.damaging = False
    assert download(REUSE, cwd=tmp_path, hub=hub).returncode == 0


def test_a_published_hash_outranks_the_hubs_own(hub, tmp_path):
    done = download("trace", cwd=tmp_path, hub=hub)
    assert done.returncode == 2
    assert f"not {CONFIGS['trace'].sha256}" in done.stderr


def test_a_file_that_the_hub_lacks(hub, tmp_path):
    done = download("qwen3-32b-buckets", cwd=tmp_path, hub=hub)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2)
    assert "4.6 GB" in done.stderr
