"""What a newcomer meets in an empty folder: the version, the sample, and durations with units."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import click
import polars as pl
import pytest

import _datasys_trace_cli
import traceio
from traceio.common.durations import parse_duration

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = Path(sys.executable).with_name("datasys-trace")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("start", [[SCRIPT], [sys.executable, "-m", "replay"]], ids=["script", "module"])
def test_version(start):
    version = importlib.metadata.version("datasys-trace")
    assert printed(*start, "--version").stdout == f"datasys-trace {version}\n"


def test_the_sample_needs_no_file_and_says_what_it_is(tmp_path):
    done = printed(SCRIPT, "replay", "-h")
    assert "--max-gap TIME" in done.stdout
    done = printed(SCRIPT, "summary", "sample", "--json")
    assert "synthetic-sample.jsonl is synthetic" in done.stderr
    assert json.loads(done.stdout)["trace"]["synthetic"] is True
    assert list(tmp_path.glob("*.jsonl")) == []


def test_a_users_own_file_named_sample_comes_first():
    Path("sample").write_text('{"timestamp": 0, "input_length": 5, "output_length": 2}\n')
    trace = traceio.read("sample")
    assert (trace.num_requests, trace.synthetic) == (1, False)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"250ms": 0.25, "90": 90, "1e3": 1000, "5m": 300, "5 min": 300, "1.1H": 3960, ".5d": 43_200}.items(),
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "1h30m", "5 parsecs", "nan", "1,5h", "-1h"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="not a duration such as"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("verb", "flag", "text", "value"),
    [
        ("arrivals", "--window", "1h", 3600),
        ("latency", "--within", "500ms,10,1m", [0.5, 10, 60]),
        ("reuse", "--ttl", "5m,1h", [300, 3600]),
        ("reshape", "--shift", "30m", 1800),
        ("synth", "--span", "2d", 172_800),
        ("publish", "--round-times", "1m", 60),
        ("calibrate", "--probe-seconds", "2m", 120),
        *((verb, "--max-gap", "1m", 60) for verb in ("replay", "simulate", "plan", "sweep")),
        ("replay", "--max-gap", "inf", float("inf")),
        *((verb, "--timeout", "10m", 600) for verb in ("replay", "generate", "sweep")),
        ("compare", "--goodput", ("ttft=2s,tpot_ms=50",), {"ttft_ms": 2000, "tpot_ms": 50}),
    ],
)
def test_options_take_units(verb, flag, text, value):
    verbs = _datasys_trace_cli._Verbs()
    context = click.Context(verbs)
    (option,) = (one for one in verbs.get_command(context, verb).params if flag in one.opts)
    assert option.process_value(context, text) == value


def test_a_relative_clock_is_selected_by_duration():
    log = pl.DataFrame({"timestamp": [500, 60_000, 3_600_000], "input_length": 5, "output_length": 2})
    assert traceio.read(log).select(since="1m", until="1h").num_requests == 1


def test_nothing_that_is_installed_points_at_the_clones_scripts():
    packages = "traceio", "analysis", "replay", "tracesim"
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    assert [file for file in files if "scripts/" in file.read_text()] == []
