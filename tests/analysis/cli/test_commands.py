"""`python -m analysis` as a user runs it."""

import json
import os
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest
from pytest import approx

import analysis
from analysis import plots


def instant(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.fixture(scope="module")
def requests(samples):
    rows = [json.loads(line) for line in (samples / "trace.jsonl").read_text().splitlines()]
    return len(rows), list({(row["id"], instant(row["created_at"])): row for row in reversed(rows)}.values())


@pytest.mark.parametrize("zone", ["UTC0", "NPT-5:45"])
def test_numbers_match_the_raw_file_in_any_machine_zone(samples, requests, tmp_path, zone):
    def fresh(*args):
        command = [sys.executable, "-m", "analysis", *args, samples / "trace.jsonl", "--json"]
        env = {**os.environ, "TZ": zone, "DATASYS_TRACE_CACHE": str(tmp_path)}
        return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)

    read, rows = requests
    arrivals = [instant(row["created_at"]) for row in rows]
    ok = [row for row in rows if row["status"] == "DEFAULT"]
    ended = [row for row in ok if row["finished_at"] != "\\N"]
    wanted = {
        "latency_s": [(instant(r["finished_at"]) - instant(r["created_at"])).total_seconds() for r in ended],
        "input_tokens": [r["reported_token_input"] for r in ok if r["reported_token_input"] >= 0],
        "output_tokens": [r["reported_token_output"] for r in ok if r["reported_token_output"] >= 0],
    }
    summary = fresh("summary")
    assert (
        summary["rows"].items() >= {"read": read, "used": len(rows), "duplicates": read - len(rows)}.items()
    )
    assert summary["duration_s"] == approx((max(arrivals) - min(arrivals)).total_seconds(), abs=1e-6)
    for name, values in wanted.items():
        got = [summary[name][key] for key in ("count", "sum", "mean", "p50", "p90", "p99")]
        assert got == approx(
            [len(values), sum(values), np.mean(values), *np.percentile(values, [50, 90, 99])]
        )
    days = fresh("arrivals", "--table", "over_time", "--by", "day")["data"]
    counts = {day["period"]: day["requests"] for day in days if day["requests"]}
    assert counts == Counter(f"{at:%Y-%m-%d}T00:00:00Z" for at in arrivals)
    cells = fresh("arrivals", "--table", "heatmap")["data"]
    counts = {(cell["weekday"], cell["hour"]): cell["requests"] for cell in cells if cell["requests"]}
    assert counts == Counter((f"{at:%a}", at.hour) for at in arrivals)


def test_summary_imports_nothing_heavy(samples):
    command = [sys.executable, "-X", "importtime", "-m", "analysis", "summary", samples / "trace.jsonl"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "polars" in modules and not modules & {"matplotlib", "numba", "pandas", "datasets"}


def test_real_azure_medians_and_missing_end_times(run, real_traces):
    azure = real_traces / "azure/AzureLLMInferenceTrace_conv.csv"
    summary = json.loads(run("summary", azure, "--json")[1])
    assert (summary["input_tokens"]["p50"], summary["output_tokens"]["p50"]) == (1020, 129)
    assert (summary["input_tokens"]["sum"], summary["output_tokens"]["sum"]) == (22_361_870, 4_088_665)
    assert [summary["latency_s"][key] for key in ("count", "sum", "p50")] == [0, None, None]
    status, out, _ = run("latency", azure)
    assert status == 0 and "no end time: 19,366" in out


def test_real_mooncake_summary(run, real_traces):
    summary = json.loads(run("summary", real_traces / "mooncake/conversation_trace.jsonl", "--json")[1])
    assert (summary["rows"]["used"], summary["input_tokens"]["mean"]) == (12_031, approx(12_035.06, abs=0.01))


@pytest.mark.parametrize("command", ["summary", "latency", "tokens", "arrivals"])
def test_tables_print_with_their_account(run, samples, command):
    status, out, _ = run(command, samples / "trace.jsonl", "--by", "model")
    assert status == 0 and "Qwen/Qwen3-32B" in out and "Rows used:" in out


def test_options_choose_their_table_and_files_are_written(run, samples, tmp_path):
    files = [tmp_path / name for name in ("t.csv", "t.parquet", "t.svg")]
    options = ["--within", "1,60", "--group", "qwen=qwen/*", *(f"--out={file}" for file in files), "--json"]
    status, out, _ = run("latency", samples / "trace.jsonl", *options)
    lines = {(line["group"], line["limit_s"]) for line in json.loads(out)["data"]}
    assert (status, lines) == (0, {("qwen", 1), ("qwen", 60), ("rest", 1), ("rest", 60)})
    assert files[0].read_text().startswith("group,") and all(file.stat().st_size for file in files)


def test_a_table_never_overwrites_its_trace(run, tmp_path):
    log, text = tmp_path / "log.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,5,6\n"
    log.write_text(text)
    status, _, err = run("tokens", log, "-o", log)
    assert (status, log.read_text()) == (2, text) and "is a source of this command" in err


def test_report_with_reuse_and_saved_figures(run, samples, tmp_path):
    page = tmp_path / "report.html"
    options = ["-o", page, "--figures", tmp_path / "figures", "--figure-format", "svg"]
    assert run("report", samples / "qwen3-32b-buckets.jsonl", *options)[0] == 0
    text = page.read_text()
    assert "Synthetic data" in text and text.count("A prefix cache can save") == 2
    assert len(list((tmp_path / "figures").glob("*.svg"))) == text.count("<img") > 15


@pytest.mark.parametrize(
    "args",
    [
        ("latency", "--by", "colour"),
        ("latency", "--within", "soon"),
        ("latency", "--within", "1", "--table", "fit"),
        ("tokens", "--group", "reasoning"),
        ("tokens", "-o", "table.xlsx"),
        ("arrivals", "--window", "-5"),
        ("report", "-o", "trace.jsonl"),
    ],
)
def test_bad_usage_is_a_line_or_two(run, samples, args):
    status, out, err = run(*args, samples / "trace.jsonl")
    assert (status, out) == (2, "") and 1 <= len(err[err.index("Error") :].splitlines()) <= 2


def test_public_names():
    analyses = {"arrivals", "latency", "reuse", "sessions", "tokens"}
    assert set(analysis.__all__) == {*analyses, "EngineCache", "Reuse", "Table", "report", "summary"}
    assert set(plots.__all__) == {*analyses, "draw", "save"}
    assert all(callable(getattr(module, name)) for module in (analysis, plots) for name in module.__all__)


def test_a_table_too_long_to_print_can_still_be_saved(run, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("analysis.cli.terminal._MOST_PRINTED", 50)
    command = "arrivals", sample, "--table", "errors", "--by", "day"
    for status, out, err in (run(*command), run(*command, "--json")):
        assert (status, out) == (2, "") and "at most 50 are printed" in err
    assert run(*command, "-o", tmp_path / "t.csv")[0] == 0
    assert len((tmp_path / "t.csv").read_text().splitlines()) > 50
