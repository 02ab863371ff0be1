"""report.html and the comparison of runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import replay
from fakeserver.loopback import Loopback
from replay.compare import compare_runs
from replay.report import plots
from replay.report.page import write_report
from replay.store.folder import scan
from traceio.common.errors import TraceError

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def runs(samples, tmp_path_factory):
    """The same rows three times: with faults on the trace's clock, then twice in a closed loop."""
    folder, trace = tmp_path_factory.mktemp("runs"), samples / "qwen3-32b-buckets.jsonl"
    script = {
        1: {"status": 500, "message": MARKUP},
        2: {"fault": "short", "after": 1},
        3: {"prompt_extra": 7},
    }
    with pytest.MonkeyPatch.context() as patch, Loopback(cached="prefix", script=script) as server:
        patch.setenv("HF_HUB_OFFLINE", "1")

        def run(name, **settings):
            return replay.run(trace, url=server.url, out=folder / name, limit=30, max_output=4, **settings)

        faulty = run("faulty", max_gap=0.001)
        server.configure(ttft_s=0.01)
        quick = run("quick", concurrency=1)
        server.configure(ttft_s=0.1)
        return faulty, quick, run("slow", concurrency=8)


def page(run):
    return (run.path / "report.html").read_text()


def lines(ax):
    return {line.get_label(): line.get_data() for line in ax.lines}


def test_the_report_has_every_part_and_trusts_no_text(runs):
    html = page(runs[0])
    for title in ("Input: real against reported", "Output: real against reported", "Latency", "Load"):
        assert f'<img alt="{title}"' in html
    for words in ("(synthetic trace)", "stopped early", "unexplained", "HTTP 500: &lt;script&gt;"):
        assert words in html
    assert "<script" not in html
    assert 'alt="Lag"' not in page(runs[1])  # a closed loop has no plan to be late for


def test_the_report_names_dummy_weights(runs, tmp_path):
    run = replay.load(shutil.copytree(runs[1].path, tmp_path / "run [1]"))
    run.summary["server"]["dummy_weights"], run.summary["trace"]["synthetic"] = True, False
    assert "qwen3-32b-buckets.jsonl (dummy weights)</h1>" in write_report(run).read_text()


@pytest.mark.parametrize("settings", [{"status": 400}, {"usage": False}, {"cached": "null"}, {}])
def test_a_report_of_one_request_with_little_known(loopback, samples, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    server = loopback(metrics=False, version=None, **settings)
    run = replay.run(samples / "trace.jsonl", url=server.url, out=tmp_path, limit=1, max_output=1)
    assert ("1 failed" if "status" in settings else "1 ok") in page(run)
    assert ">nan<" not in page(run).lower()


def test_the_figures_draw_the_runs_numbers(runs):
    run = runs[0]
    ok, rows = run.requests.filter(status="ok"), scan(run)
    x, y = lines(plots.cdfs({"a": (rows, "latency_ms")}, "", ""))["a"]
    assert (list(x[1:]), y[-1]) == (sorted(ok["latency_ms"]), 1)
    x, y = lines(plots.parity(rows, "sent_input", "real_input", ""))["different: 1"]
    assert y[0] - x[0] == 7
    rates = lines(plots.hit_rate(rows, 30, ["predicted_cached", "real_cached"]))
    for name, (_, y) in rates.items():
        assert y[-1] == pytest.approx(run.summary["cache"][f"{name}_hit_rate"])
    periods = plots.Periods.of(run.summary["duration_s"], 30)
    steps = {step.get_label(): step.get_data().values for step in plots.load(rows, periods).patches}
    totals = {name: round(values.sum() * periods.seconds) for name, values in steps.items()}
    assert totals == {"planned": 30, "sent": 30, "finished": 29, "failed, by when sent": 1}


def test_the_report_of_a_million_requests_stays_small(runs, tmp_path):
    run, size = replay.load(shutil.copytree(runs[0].path, tmp_path / "run")), 1_000_000
    random = np.random.default_rng(0)
    counts = (
        "reported_input",
        "real_input",
        "reported_output",
        "real_output",
        "predicted_cached",
        "real_cached",
    )
    run.requests.drop("gaps_ms").sample(size, with_replacement=True, seed=0).with_columns(
        *(pl.Series(name, random.lognormal(6, 2, size).astype(np.int64)) for name in counts),
        *(pl.Series(name, random.lognormal(3, 1, size)) for name in ("lag_ms", "ttft_ms", "latency_ms")),
        sent_s=pl.Series(np.linspace(0, 1000, size)),
        error=pl.format("{} of request {}", "error", pl.int_range(size)),
    ).write_parquet(run.path / "requests.parquet")
    run.summary["requests"] |= {"selected": size, "ok": size}
    run.summary["duration_s"] = 1000
    assert write_report(run).stat().st_size < 1_500_000


def test_comparing_gives_each_runs_figures_and_the_settings_that_differ(runs):
    _, quick, slow = runs
    comparison = compare_runs(quick, slow.path)
    before, after = quick.summary["ttft_ms"]["p50"], slow.summary["ttft_ms"]["p50"]
    row = comparison.metrics.filter(metric="ttft_ms.p50").row(0, named=True)
    change = pytest.approx((after - before) / before * 100)
    assert row == {"metric": "ttft_ms.p50", "quick": before, "slow": after, "slow vs quick, %": change}
    assert comparison.settings.rows() == [("settings.concurrency", "1", "8")]
    assert any("synthetic" in note for note in comparison.notes)
    assert not any("different work" in note for note in comparison.notes)


def test_comparing_warns_of_different_work_and_keeps_unknown_apart_from_zero(runs):
    result = compare_runs(runs[1], runs[0]).to_json()
    assert "different work" in result["notes"][0]
    assert result["metrics"]["requests.failed"] == {"values": [0, 1], "change_percent": [None, None]}
    assert result["metrics"]["lag_ms.p99"]["values"][0] is None


def test_a_run_compares_with_itself(runs):
    comparison = compare_runs(runs[1], runs[1])
    assert comparison.settings.is_empty()
    assert set(comparison.metrics[:, -1].drop_nulls()) == {0}


def test_the_compare_command(runs, tmp_path):
    def command(*words):
        return subprocess.run(
            [sys.executable, "-m", "replay.compare", *words], capture_output=True, text=True
        )

    paths = [run.path for run in runs]
    done = command(*paths, "--json", "-o", tmp_path / "compare.html")
    assert (json.loads(done.stdout), done.stderr) == (compare_runs(*paths).to_json(), "")
    html = (tmp_path / "compare.html").read_text()
    assert html.index("different work") < html.index("TTFT p99") < html.index('alt="TTFT"')
    assert "slow: change" in command(*paths).stdout
    for words, message in (([paths[0]], "at least two"), ([paths[0], tmp_path], "not a run folder")):
        done = command(*words)
        assert (done.returncode, done.stdout) == (2, "")
        assert message in done.stderr


def test_a_damaged_run_is_named(runs, tmp_path):
    damaged = shutil.copytree(runs[1].path, tmp_path / "damaged")
    (damaged / "requests.parquet").write_bytes(b"half")
    with pytest.raises(TraceError, match=r"damaged.* not a whole run folder"):
        compare_runs(runs[1], damaged)
