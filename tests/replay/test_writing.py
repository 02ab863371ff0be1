"""A run folder is a function of a requests table and typed facts, whoever made them."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest

import replay
from replay.planning.choose import choose
from replay.planning.plan import concurrency_for, make_plan
from replay.planning.settings import Settings
from replay.planning.workload import Workload
from replay.report.terminal import print_run
from replay.results.facts import RunFacts, trace_facts
from replay.results.table import planned_columns
from replay.store.folder import dotted, summary_of
from replay.store.summary import PlanFacts, ServerFacts, TraceFacts
from replay.writing import write_run
from tests.replay.replaying import trace_of
from traceio.common.errors import TraceError

RELEASED = Path(__file__).parents[1] / "released/format-1/finished-run"
COMMON = {"server": ServerFacts(model="m"), "started_at": "2026-01-01T00:00:00+00:00", "duration_s": 2.0}


def test_a_table_made_by_hand_becomes_an_ordinary_run(tmp_path, capsys):
    gaps_ms = [[1.001, 3.0], [40_000.001], None]  # the file's 32 bits cannot hold the longest
    table = pl.DataFrame(
        {
            "source_row": [0, 1, 2],
            "status": ["ok", "ok", "failed"],
            "fault": [None, None, "timeout"],
            "error": [None, None, "too slow"],
            "reported_input": [10, 20, 30],
            "sent_input": [10, 20, 30],
            "real_input": [10, 22, None],
            "requested_output": [3, 2, 5],
            "real_output": [3, 2, None],
            "sent_s": [0.0, 0.5, 1.0],
            "ttft_ms": [100, 300, None],
            "latency_ms": [104.0, 40_300.0, None],
            "gaps_ms": gaps_ms,
            "replica": [0, 1, 0],
        }
    )
    plan = PlanFacts(rows=3, rule="by hand", requests=3, input_tokens=60, output_tokens=10, forced=3)
    facts = RunFacts(
        trace=TraceFacts("made up", "table", synthetic=True),
        plan=plan,
        settings=Settings(goodput={"ttft_ms": 200}),
        notes=["Made by hand."],
        **COMMON,
    )
    write_run(tmp_path / "run", table.iter_slices(2), facts)

    run, released = replay.load(tmp_path / "run"), replay.load(RELEASED)
    summary = summary_of(run)
    assert [key for key in run.summary if key in released.summary] == list(released.summary)
    assert list(run.requests.schema.items()) == [*released.requests.schema.items(), ("replica", pl.Int64)]
    assert (summary.requests.ok, summary.failures, summary.goodput.share) == (2, {"timeout": 1}, 1 / 3)
    assert (summary.throughput.input_tokens_per_s, summary.ttft_ms.mean) == (16, 200)
    assert (summary.gap_ms.count, summary.gap_ms.p50, summary.gap_ms.max) == (3, 3, 40_000.001)
    assert summary.gap_ms.p90 == pytest.approx(np.percentile([1.001, 3, 40_000.001], 90), rel=1e-12)
    assert run.requests["cause"].to_list() == [None, "unexplained", None]
    assert summary.notes[-1] == "Made by hand."
    assert "Replay of made up (synthetic trace)" in (run.path / "report.html").read_text()
    print_run(run)
    assert "2 ok, 1 failed (timeout 1) in 2 s" in capsys.readouterr().out
    assert replay.compare_runs(released, run).to_json()["metrics"]["ttft_ms.mean"]["values"][1] == 200


def test_a_plan_needs_no_backend_and_explains_its_own_cuts(tmp_path, monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)
    trace = trace_of({"output_tokens": 50}, {"ok": False}, {"token_count": 17, "output_tokens": 30})
    settings = Settings(max_output=9)
    with Workload(trace, choose(trace, settings), lambda body: (None, False), keep=True) as workload:
        plan = make_plan(workload, settings, concurrency_for(trace, settings), context=100)
        batches = (
            planned_columns(batch, trace).with_columns(
                pl.col("status").replace("pending", "ok"), sent_input="length"
            )
            for batch in plan.batches()
        )
        facts = RunFacts(trace=trace_facts(trace), plan=plan.facts, settings=settings, **COMMON)
        run = write_run(tmp_path, batches, facts)
    assert run.requests["status"].to_list() == ["ok", "skipped", "ok"]
    assert run.summary["counts"]["output"]["sent_vs_reported"]["causes"] == [
        {"cause": "capped output", "requests": 2, "difference": -62, "min": -41, "max": -21}
    ]


def test_the_typed_summary_holds_every_stored_key_in_order():
    run = replay.load(RELEASED)
    stored, typed = dotted(run.summary), dotted(msgspec.to_builtins(summary_of(run)))
    assert json.dumps({key: typed[key] for key in typed if key in stored}) == json.dumps(stored)


def test_a_run_stored_without_batch_limits_has_them_as_null():
    server = replay.load(RELEASED).summary["server"]
    assert [server["max_num_seqs"], server["max_num_batched_tokens"], server["async_scheduling"]] == [
        None
    ] * 3


def test_unknown_keys_are_kept_for_users_and_a_missing_one_is_named(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    stored = replay.load(folder).summary
    stored["later"] = stored["server"]["later"] = stored["plan"]["later"] = 1
    (folder / "summary.json").write_text(json.dumps(stored))
    assert replay.load(folder).summary == stored
    assert replay.compare_runs(RELEASED, folder).settings.rows() == [("server.later", None, "1")]
    del stored["cache"]
    (folder / "summary.json").write_text(json.dumps(stored))
    with pytest.raises(TraceError, match=r"not a whole run folder .*cache"):
        replay.compare_runs(RELEASED, folder)
