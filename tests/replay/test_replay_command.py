import asyncio
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import replay
from replay.wire.endpoint import KEY_VARIABLES
from tests.replay.replaying import command, mooncake, trace_of
from traceio.common.errors import TraceError


def test_the_sample_replays_with_its_plan_first_and_one_line_for_the_offset(loopback, samples, tmp_path):
    server = loopback(cached="prefix", api_key="hush-hush")
    arguments = [samples / "qwen3-32b-buckets.jsonl", "--url", server.url + "/v1", "--limit", 50]
    environment = os.environ | {"DATASYS_TRACE_API_KEY": "hush-hush"}
    done = command(*arguments, "--concurrency", 1, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Plan\n") and "synthetic" in done.stdout
    assert done.stdout.count("real = sent in 50 of 50") == 2
    assert done.stdout.count("trace offset") == 1 and "-3 each" in done.stdout
    assert "50 of 50 requests exact" in done.stdout
    (folder,) = (tmp_path / "runs").iterdir()
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert files.keys() == {"journal.jsonl", "requests.parquet", "summary.json", "report.html"}
    assert not any(b"hush" in data for data in files.values())
    assert server.stats()["requests"] == 50


@pytest.mark.parametrize(
    ("behaviour", "options", "status"),
    [({"prompt_extra": 1}, ["--strict"], 1), ({"script": {0: {"status": 429}}}, [], 1)],
)
def test_json_is_the_summary_alone_and_failures_exit_1(loopback, tmp_path, behaviour, options, status):
    path = mooncake(tmp_path / "trace.jsonl", 2)
    done = command(path, "--url", loopback(**behaviour).url, "-o", tmp_path / "out", "--json", *options)
    assert (done.returncode, json.loads(done.stdout)) == (status, replay.load(tmp_path / "out").summary)


def test_a_dry_run_sends_and_writes_nothing(loopback, tmp_path):
    path, server = mooncake(tmp_path / "trace.jsonl", 5), loopback(max_model_len=520)
    done = command(path, "--url", server.url, "--dry-run", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["plan"]["skipped"] == {"context limit": 1}
    assert (server.stats()["requests"], list(tmp_path.iterdir())) == (0, [path])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--resume"], "--resume needs --out"),
        (["--goodput", "fast"], "NAME=TIME"),
        (["--dtype", "float16"], "--dtype would have no effect"),
        (["--model", "other"], "does not serve"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(loopback, tmp_path, options, words):
    path = mooncake(tmp_path / "trace.jsonl", 2)
    done = command(path, "--url", loopback().url, *options, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [path])
    assert words in done.stderr


def test_a_password_in_the_url_is_neither_stored_nor_shown(play, loopback):
    with pytest.raises(TraceError) as caught:
        play(trace_of({}), loopback().url.replace("//", "//me:hush@"))
    assert "hush" not in str(caught.value)


def test_run_works_inside_a_running_event_loop(play, loopback):
    async def cell():
        return play(trace_of({}, {}), loopback())

    assert asyncio.run(cell()).summary["requests"]["ok"] == 2


def test_an_unknown_setting_is_a_type_error():
    with pytest.raises(TypeError, match="sped"):
        replay.run(trace_of({}), sped=2)


def test_nothing_heavy_is_imported_before_the_first_request(loopback, tmp_path):
    code = """
import os, sys, replay.cli, replay.wire.client
async def send(*arguments):
    heavy = {"transformers", "matplotlib", "numba", "pandas", "datasets"}
    heavy |= {"pyarrow.compute", "numpy.ma", "replay.writing"}
    print(sorted(heavy & set(sys.modules)), flush=True)
    os._exit(0)
replay.wire.client.Client.send = send
replay.cli.main([*sys.argv[1:], "--json", "--tokenizer", "/none"])
"""
    arguments = [mooncake(tmp_path / "trace.jsonl", 1), "--url", loopback().url]
    assert subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path) == b"[]\n"


def test_the_plan_names_whose_key_goes_where(play, loopback, monkeypatch, capsys):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, "sk-hush" if name == "OPENAI_API_KEY" else "")
    server = loopback()
    play(trace_of({}), server)
    said = capsys.readouterr().err
    assert f"the key in OPENAI_API_KEY goes to 127.0.0.1:{server.port}, unencrypted" in said
    assert said.index("not OpenAI's") < said.index("Plan") and "sk-hush" not in said


@pytest.mark.parametrize("timeout", [None, "soon", [5], np.ma.masked, math.nan, math.inf, 1e10, -1], ids=repr)
def test_a_timeout_that_is_no_time_is_refused_before_anything_is_written(play, loopback, tmp_path, timeout):
    with pytest.raises(TraceError, match=r"--timeout must be|timeout: .soon. is not a duration"):
        play(trace_of({}), loopback(), timeout=timeout, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
