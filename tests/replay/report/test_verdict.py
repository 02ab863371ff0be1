"""What a run's page and terminal output lead with, and the table that compares runs, on real recordings."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import replay
from analysis.pages.page import Cards, Section, write_page
from replay.report.page import write_report
from replay.report.terminal import print_run
from replay.report.verdict import passed, verdict, verdict_lines
from replay.results.backlog import queueing
from replay.store.folder import scan, summary_of
from replay.store.summary import Queueing, Spread
from tests.replay.replaying import trace_of

RECORDED = Path(__file__).resolve().parents[3] / "benchmarks/recordings/h100-32b"
CALM = Queueing(False, 0, None)


@pytest.fixture
def calm():
    return replace(summary_of(replay.load(RECORDED / "chat-3.2")), backlog=CALM)


@pytest.mark.parametrize(
    ("name", "overloaded", "queued"),
    [("chat-3.2", False, False), ("probe", False, True), ("chat-6", True, True)],
)
def test_only_a_lasting_queue_gets_a_speed(name, overloaded, queued):
    rows = scan(replay.load(RECORDED / name)).with_columns(replica=0)
    found = queueing(rows, 0.3 if queued else None)
    assert (found.overloaded, found.backlog_share > 0) == (overloaded, queued)
    assert found.suggested_pace == (0.3 if overloaded else None)


def table_of(ttft_ms, **columns):
    sent_s = np.arange(len(ttft_ms)) / 100
    columns = {"replica": 0, "part": 0, "fault": pl.lit(None, pl.String)} | columns
    return pl.LazyFrame({"sent_s": sent_s, "ttft_ms": ttft_ms}).with_columns(**columns)


def test_overlapping_prompts_and_one_hiccup_are_no_backlog():
    assert queueing(table_of([20.0, *[300.0] * 500, 2500.0, *[300.0] * 500]), None) == CALM


def test_one_overloaded_replica_is_found_among_calm_ones():
    rows = table_of([20.0 if n % 2 else 20.0 * n for n in range(400)], replica=pl.int_range(400) % 2)
    assert queueing(rows, 0.5).suggested_pace == 0.5


def test_a_queue_that_some_requests_pass_is_found():
    growing = [20.0 if n % 3 == 0 else 20.0 * n for n in range(600)]
    assert queueing(table_of(growing), None).overloaded
    long_prompts = [20.0 if n % 3 == 0 else 2000.0 + n % 7 * 300 for n in range(600)]
    assert queueing(table_of(long_prompts), None) == CALM


def test_a_queue_that_ends_in_timeouts_is_an_overload():
    fault = pl.when(pl.col("ttft_ms").is_null()).then(pl.lit("timeout"))
    assert queueing(table_of([20.0, 700.0, 1400.0, *[None] * 50], fault=fault), 0.1).overloaded


def test_the_verdict_claims_no_more_than_the_run_shows(calm):
    def counted(**counts):
        return replace(calm.requests, **counts)

    assert verdict(calm) == "kept up: no backlog built up"
    for change, words in [
        ({"requests": counted(ok=90, failed=10)}, "10 of 100 requests FAILED"),
        ({"requests": counted(ok=90, failed=1), "failures": {"timeout": 1}}, "fell behind at times"),
        ({"requests": counted(ok=0, failed=3)}, "NO request succeeded"),
        ({"requests": counted(ok=3)}, "too few requests"),
        ({"plan": replace(calm.plan, concurrency=8)}, "8 at a time"),
        ({"lag_ms": Spread(90, p99=8000, max=9000)}, "CLIENT fell behind, by 8 s"),
        ({"backlog": Queueing(False, 0.25, None)}, "25.0% of requests joined a backlog"),
    ]:
        said = verdict(replace(calm, **change))
        assert words in said and "kept up" not in said
    assert verdict(replace(calm, finished=False)).startswith("UNFINISHED")
    assert verdict(replace(calm, backlog=None)).endswith("was not measured")


def test_a_check_that_failed_or_did_not_run_has_not_passed(calm):
    assert len(passed(calm)) == 4
    calm.counts.output.real_vs_sent.matched -= 1
    calm.cache.matched -= 1
    assert passed(replace(calm, metrics=None, lag_ms=Spread(9, p99=50, max=50))) == []


def test_goodput_says_how_many_rows_its_share_leaves_out(play, loopback):
    trace, server = trace_of({}, {}, {"input_tokens": 500}), loopback(max_model_len=100)
    line = dict(verdict_lines(summary_of(play(trace, server, goodput={"ttft_ms": 60_000}))))["Goodput"]
    assert "(100.0% of those sent, with 1 row skipped)" in line


def test_the_answer_comes_first_and_passed_checks_take_a_line(tmp_path, capsys):
    run = replay.load(shutil.copytree(RECORDED / "chat-6", tmp_path / "run"))
    print_run(run)
    lines = capsys.readouterr().out.splitlines()
    labels = ["Verdict", "TTFT", "TPOT", "Goodput", "Cache", "Preempted", "Hardware"]
    assert [line.split()[0] for line in lines[1:8]] == labels
    assert "fell behind" in lines[1] and "p99 18.2 s" in lines[2] and "Token counts" not in lines
    html = write_report(run).read_text()
    assert "real = sent = reported in 210 of 210" in html
    assert "real against" not in html and 'alt="Lag"' not in html

    run.summary["cache"]["matched"] -= 1
    run.summary["lag_ms"]["p99"] = 50
    html = write_report(run).read_text()
    assert 'alt="Cached tokens: real against predicted"' in html and 'alt="Lag"' in html


def test_the_comparison_has_plain_names_units_and_signs():
    light, heavy = (replay.load(RECORDED / name) for name in ("chat-3.2", "chat-6"))
    light.summary["cache"]["real_hit_rate"], light.summary["metrics"]["preemptions"] = 0.7, 0
    light.summary["ttft_ms"]["p99"], heavy.summary["ttft_ms"]["p99"] = 400, 18_000
    table = replay.compare_runs(light, heavy)._table
    assert table.columns == ["", "chat-3.2", "chat-6", "change"]
    rows = {name: rest for name, *rest in table.rows()}
    assert rows["TTFT p99"] == ["400 ms", "18,000 ms", "+4,400.0%"]
    assert rows["Cache hit rate"] == ["70.00%", "62.69%", "-7.31 points"]
    assert rows["Preemptions"] == ["0", "80", "+80"]


def test_cards_and_a_phones_headings_stay_text(tmp_path):
    markup = '"><script>'
    wide = pl.DataFrame({f"{markup}{n}": [1] for n in range(9)})
    html = write_page(tmp_path / "page.html", "", [Section("", [Cards({markup: markup}), wide])]).read_text()
    assert 'data-h="&quot;&gt;&lt;script&gt;8"' in html and "<script" not in html
