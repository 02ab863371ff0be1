"""Servers that are not one plain vLLM: a run says of each only what its facts support."""

import json

import polars as pl
import pytest

import replay
from replay.report.terminal import result_lines
from replay.results.facts import RunFacts
from replay.store.folder import summary_of
from replay.store.summary import PlanFacts, ServerFacts, TraceFacts
from replay.writing import write_run
from tests.replay.replaying import blocks, trace_of
from traceio.common.errors import TraceError

# The last of four requests finds two of its blocks: 32 of 160 tokens.
TRACE = trace_of(*(blocks(40, [first, 2, 3]) for first in (10, 11, 12, 10)))


def notes(run):
    return " ".join(run.summary["notes"])


def blames_others(run):
    return "other clients" in notes(run) or "cache_salt" in notes(run)


@pytest.mark.parametrize("metrics", [True, False])
def test_a_miss_with_no_cache_details_counts_as_a_miss(play, loopback, metrics):
    run = play(TRACE, loopback(cached="hits only", metrics=metrics), concurrency=1)
    assert run.requests["real_cached"].to_list() == [0, 0, 0, 32]
    assert run.summary["cache"]["real_hit_rate"] == 0.2
    assert "3 responses with no count had 0" in notes(run)


def test_a_missing_count_stays_unknown_where_the_server_also_reports_zeros(play, loopback):
    run = play(TRACE, loopback(cached="prefix", script={1: {"cached": "absent"}}), concurrency=1)
    assert run.requests["real_cached"].to_list() == [0, None, 0, 32]


@pytest.mark.parametrize(
    ("setup", "feature"),
    [
        ({"cache_labels": {"kv_offloading_size": 8.0}}, "CPU offload"),
        ({"cache_labels": {"sliding_window": 4096}}, "a sliding-window model"),
        ({"cache_labels": {"mamba_block_size": 528}}, "a hybrid model"),
        ({"cached": "transferred"}, "disaggregated prefill"),
        ({"samples": {"prompt_tokens_total": 7}}, "several replicas"),
    ],
)
def test_the_prediction_is_withheld_with_its_cause(play, loopback, setup, feature):
    run = play(TRACE, loopback(**{"cached": "prefix"} | setup), concurrency=1)
    assert run.summary["server"]["features"] == [feature]
    assert run.requests["predicted_cached"].null_count() == 4
    assert f"not predicted for this run: the server has {feature}" in notes(run)
    assert not blames_others(run)
    assert run.summary["cache"]["real_hit_rate"] == (None if feature == "disaggregated prefill" else 0.2)


def test_a_warm_cache_is_not_taken_for_disaggregated_prefill(play, loopback):
    run = play(trace_of(*[blocks(33, [1, 2, 3])] * 3), loopback(cached=32), concurrency=1)
    assert run.summary["server"]["features"] == [] and "ignores cache_salt" in notes(run)


def test_speculative_decoding_is_recorded_and_its_predictions_are_estimates(play, loopback):
    run = play(TRACE, loopback(cached="prefix", samples={"spec_decode_num_drafts_total": 0}), concurrency=1)
    assert run.summary["server"]["features"] == ["speculative decoding"]
    assert run.summary["cache"]["matched"] == 4 and "predictions are estimates" in notes(run)


def test_predictions_use_the_effective_block_size(play, loopback):
    labels = {"block_size": 8, "effective_attention_block_size": 32}
    server = loopback(cached="prefix", block_size=32, cache_labels=labels)
    run = play(trace_of(*[blocks(60, [1, 2, 3, 4])] * 2), server, concurrency=1)
    assert run.requests.select("predicted_cached", "real_cached").rows() == [(0, 0), (32, 32)]


def test_batch_limits_and_the_hardware_label_are_stored(play, loopback):
    limits = {"max_num_seqs": 64, "max_num_batched_tokens": 4096, "async_scheduling": False}
    known = play(trace_of({}), loopback(scheduler=limits), hardware="2 x H100").summary["server"]
    assert known.items() >= (limits | {"hardware": "2 x H100"}).items()
    unknown = play(trace_of({}), loopback()).summary["server"]
    assert [unknown[name] for name in (*limits, "hardware")] == [None] * 4
    with pytest.raises(TraceError, match="--hardware must be a label"):
        replay.run(trace_of({}), hardware=8)


def stream(sizes, counted):
    """A token every 20 ms, in chunks of these sizes."""
    events, tokens = [], 0
    for size in sizes:
        tokens += size
        usage = {"prompt_tokens": 20, "completion_tokens": tokens}
        chunk = {"choices": [{"text": " a" * size}], "usage": usage if counted else None}
        events.append((tokens * 0.02, f"data: {json.dumps(chunk)}\n\n"))
    return [*events, (tokens * 0.02, f"data: {json.dumps({'usage': usage})}\n\ndata: [DONE]\n\n")]


def test_tpot_is_over_the_tokens_after_the_first_chunk(play, loopback):
    streams = [stream([6, 1, 1], True), stream([6, 1, 1], False), stream([8], False)]
    server = loopback(metrics=False, script={n: {"events": events} for n, events in enumerate(streams)})
    run = play(trace_of(*[{"output_tokens": 8}] * 3), server, concurrency=1)
    spans, tpots = run.requests["gaps_ms"].list.sum(), run.requests["tpot_ms"]
    assert tpots.to_list() == pytest.approx([spans[0] / 2, spans[1] / 7, None], abs=0.01)
    assert "In 1 response the chunks held several tokens" in notes(run)


def test_a_refused_salt_suggests_the_shared_cache(play, loopback):
    run = play(trace_of({}), loopback(status=400, message="unknown field cache_salt"))
    assert "--shared-cache sends none" in notes(run)


def test_preemptions_are_shown(play, loopback, monkeypatch):
    readings = iter([{"preemptions": 5}, {"preemptions": 8, "requests": 1}])
    monkeypatch.setattr("replay.backends.backend.read_counters", lambda *_: next(readings))
    run = play(trace_of({}), loopback())
    assert dict(result_lines(summary_of(run)))["Preempted"].startswith("3 times")
    assert "preempted requests 3 times" in notes(run)


def summary_of_times(table, folder, monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)
    table = table.with_columns(status=pl.lit("ok"), real_input=30, real_output=100)
    requests = len(table)
    facts = RunFacts(
        trace=TraceFacts("made up", "table"),
        plan=PlanFacts(rows=requests, rule="", requests=requests, input_tokens=0, output_tokens=0, forced=0),
        server=ServerFacts(model="any"),
        started_at="",
        duration_s=(table["sent_s"] + table["latency_ms"] / 1000).max(),
    )
    return summary_of(write_run(folder, [table], facts))


@pytest.mark.parametrize(
    ("requests", "queue_s", "rate"),
    [(600, 0, 10), (600, 0.1, 5), (100, 0, None)],
    ids=["kept up", "overloaded", "too short"],
)
def test_the_steady_rate_leaves_out_the_ramp_and_the_drain(tmp_path, monkeypatch, requests, queue_s, rate):
    """Ten requests a second, each of which writes 100 tokens in 20 s."""
    number = pl.int_range(requests)
    table = pl.select(sent_s=number / 10, ttft_ms=50 + number * queue_s * 1000)
    summary = summary_of_times(
        table.with_columns(latency_ms=pl.col("ttft_ms") + 20_000), tmp_path, monkeypatch
    )
    assert ("Steady" in dict(result_lines(summary))) == bool(rate)
    if steady := summary.steady:
        found = steady.requests_per_s, steady.input_tokens_per_s, steady.output_tokens_per_s
        assert found == pytest.approx((rate, rate * 30, rate * 100), rel=0.01)
        assert summary.throughput.output_tokens_per_s < 0.9 * rate * 100


def test_prompts_that_come_in_waves_give_their_true_steady_rate(tmp_path, monkeypatch):
    """A closed loop of 20, whose requests all take a second."""
    table = pl.select(sent_s=pl.int_range(100) // 20 * 1.0, ttft_ms=0.0, latency_ms=1000.0)
    steady = summary_of_times(table, tmp_path, monkeypatch).steady
    assert (steady.requests_per_s, steady.input_tokens_per_s) == pytest.approx((20, 600))


def test_several_models_sent_to_one_are_said(play, loopback):
    run = play(trace_of({"model": "base"}, {"model": "adapter"}), loopback())
    assert "of 2 models, and all go to loopback" in notes(run)


@pytest.mark.parametrize(("cached", "rates"), [("prefix", [0, 0, 0, 0.8]), ("transferred", [None] * 4)])
def test_transferred_tokens_make_no_hit_rate_by_turn(play, loopback, cached, rates):
    trace = trace_of(*(blocks(40, [first, 2, 3], session="a") for first in (10, 11, 12, 10)))
    run = play(trace, loopback(cached=cached), concurrency=1)
    assert [turn["hit_rate"] for turn in run.summary["sessions"]["turns"]] == rates
