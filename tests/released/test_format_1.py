"""Files that commit 5790e36 wrote, from made-up traces and the fake server. Never write them again."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import analysis
import replay
import traceio
from replay.generate import generate

SOURCES = ["monday.jsonl", "tuesday.jsonl"]
AS_BEGUN = {"tokenizer": "no-tokenizer/", "concurrency": 1}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


def leaves(value, path=()):
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, inner in value.items() for key, leaf in leaves(inner, (*path, name)).items()}


def test_a_converted_trace_opens_whole():
    trace, written = traceio.read("converted.parquet"), pl.read_parquet("converted.parquet")
    requests = trace.requests.collect()
    kept = written.drop("model_parameters")
    assert requests.select(kept.columns).equals(kept)
    assert (trace.format, trace.block_size, trace.left_out) == ("mooncake", 16, 1)
    assert trace.selection == ("model m", "since 0.05")
    # Each of the two files has its own ids: 1 + 2 hits among three requests, and 1 + 2 + 2 among four.
    assert analysis.reuse(trace)["prefix_hits"].item() == 8


def test_a_finished_run_opens_whole():
    run = replay.load("finished-run")
    written, loaded = leaves(json.loads(Path("finished-run/summary.json").read_text())), leaves(run.summary)
    assert loaded == dict.fromkeys(loaded) | written  # a key of a later release is null
    assert run.requests["real_cached"].to_list() == [0, 16, 32, None, 0, 16, 32, 32]
    compared = replay.compare_runs("finished-run", "interrupted-run").to_json()
    assert compared["metrics"]["requests.ok"]["values"] == [7, 5]


def test_a_finished_runs_journal_gives_the_same_results_again(loopback):
    server, before = loopback(), replay.load("finished-run")
    rows = before.requests
    Path("finished-run/summary.json").unlink()
    after = replay.run(SOURCES, url=server.url, out="finished-run", resume=True, **AS_BEGUN)
    assert server.stats()["requests"] == 0
    assert after.requests.select(rows.columns).equals(rows)
    old, new = (leaves(run.summary | {"notes": None}) for run in (before, after))
    assert {key: new[key] for key in old} == old
    assert Path("finished-run/report.html").is_file()


def test_an_interrupted_run_resumes_with_the_same_prompts(loopback):
    server = loopback()
    run = replay.run(SOURCES, url=server.url, out="interrupted-run", resume=True, **AS_BEGUN)
    assert [body["prompt"] for body in server.bodies()] == json.loads(Path("prompts-sent.json").read_text())[
        5:
    ]
    assert run.requests.select("real_input", "part").rows() == [(40 + n, int(n >= 5)) for n in range(8)]
    assert run.summary["finished"]


@pytest.mark.parametrize(("kind", "topic"), [("jsonl", "t{}"), ("csv", " t{}")])
def test_an_interrupted_generation_resumes(loopback, kind, topic):
    server, out = loopback(natural_tokens=2), f"interrupted-generation-{kind}"
    generate(f"prompts.{kind}", out, url=server.url, resume=True, prompt_column="prompt", concurrency=1)
    rows = pl.read_parquet(f"{out}/**/*.parquet")
    assert server.stats()["requests"] == 2
    assert rows["topic"].to_list() == [topic.format(n) for n in range(6)]
    assert rows["outputs"].struct["prompt_tokens"].to_list() == [1, 2, 3, 4, 5, 6]
