"""The Hub's part, against a stand-in on loopback."""

import hashlib
import itertools

import huggingface_hub.constants
import pytest

from tests.traceio.processes import python, stand_in
from traceio import TraceError
from traceio.common import refusals
from traceio.swissai.download import hub_size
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


def test_a_download_outlasts_a_busy_hub(hub, tmp_path):
    hub.refusals = {
        method: iter([(status, {"Retry_After": 0})])
        for method, status in (("HEAD", 429), ("GET", 503), ("POST", 503))
    }
    done = download(REUSE, "--dir", "real", cwd=tmp_path, hub=hub)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "real" / CONFIGS[REUSE].file).read_bytes() == REUSE_ROW * 3
    assert not any(map(list, hub.refusals.values()))


@pytest.fixture
def pauses(hub, monkeypatch):
    """Points this process at the stand-in, and keeps the pauses in place of making them."""
    monkeypatch.setattr("traceio.swissai.download.hub_url", lambda config: f"{hub.url}/plain/trace.jsonl")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(refusals.time, "sleep", (pauses := []).append)
    return pauses


def test_the_pause_is_the_one_that_the_hub_asks_for(hub, pauses):
    past = "Wed, 21 Oct 2015 07:28:00 GMT"
    hub.refusals["HEAD"] = iter([(429, {"Retry_After": 37}), (429, {"Retry_After": past}), (429, {})])
    assert (hub_size("trace", token=False), pauses) == (len(TRACE_ROW), [37, 0, 4])


@pytest.mark.parametrize(
    ("status", "headers", "tries", "remedy"),
    [
        (429, {}, 5, "try again later"),
        (429, {"Retry_After": 86400}, 0, "try again in 86,400 s"),
        (401, {"X_Error_Code": "GatedRepo"}, 0, "set HF_TOKEN"),
        (403, {}, 0, "set HF_TOKEN"),
    ],
)
def test_a_lasting_refusal_ends_with_its_remedy(hub, pauses, status, headers, tries, remedy):
    hub.refusals["HEAD"] = itertools.repeat((status, headers))
    with pytest.raises(TraceError, match=remedy):
        hub_size("trace", token=False)
    assert len(pauses) == tries
