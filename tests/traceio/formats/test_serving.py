"""The files of serving stacks, benchmark tools and research groups."""

import json
import zlib
from pathlib import Path

import polars as pl
import pytest

import analysis
import traceio
from tests.traceio.formats.agent_rows import hits
from tests.traceio.reader_rows import refusal, table, write
from traceio.values import coerce, vectors

SEEN = ("input_tokens", "output_tokens", "latency_s", "ttft_s", "ok")
FILES = Path(__file__).with_name("serving_files")


@pytest.mark.parametrize(
    ("name", "format", "rows", "sums"),
    [
        # `vllm bench serve` 0.35 and AIPerf 0.13 wrote the first two, against a mock. The rest are made up.
        ("vllm_bench_detailed_tool_output.json", "vllm-bench", (12, 11, 0), (427, 0, 71)),
        ("aiperf_run", "aiperf", (5, 3, 1), (306, 96, 9)),
        ("chutes.parquet", "chutes", (4, 3, 1), (4800, 2496, 140)),
        ("baseten.parquet", "baseten", (3, 3, 0), (4800, 0, 140)),
        ("dynamo_shards", "dynamo", (3, 3, 0), (4672, 0, 140)),
        ("own_log_status_code.jsonl", "table", (4, 3, 0), (4800, 0, 140)),
    ],
)
def test_files_read_with_no_options_and_every_row_is_accounted_for(name, format, rows, sums):
    trace = traceio.read(FILES / name)
    quality, ok = trace.quality, trace.select(status="ok")
    assert (trace.format, quality.notes) == (format, [])
    assert (quality.read, ok.num_requests, quality.skipped) == rows
    assert quality.read == trace.num_requests + quality.duplicates + sum(quality.no_requests.values())
    counts = ok.requests.select("input_tokens", "cached_tokens", "output_tokens")
    assert counts.sum().collect().row(0) == sums


def test_dynamo_prefixes_hit_across_shards_and_a_torn_shard_gives_its_whole_records():
    assert hits(traceio.read(FILES / "dynamo_shards")) == (41, 73)
    assert "--skip-bad" in refusal(FILES / "dynamo_torn.jsonl.gz")
    quality = traceio.read(FILES / "dynamo_torn.jsonl.gz", skip_bad=True).quality
    assert (quality.used, quality.skip_reasons) == (2, {"cut off": 1})


def test_the_real_ragpulse_folder_gives_the_independent_counts(real_traces):
    if not (real_traces / "ragpulse").is_dir():
        pytest.skip("needs RAGPulse")
    expected = json.loads((real_traces / "ragpulse/EXPECTED.json").read_text())
    trace = traceio.read(real_traces / "ragpulse")
    found = trace.requests.select(
        pl.col("input_tokens", "output_tokens").sum(),
        requests=pl.len(),
        sessions=pl.n_unique("session"),
        last_s=pl.max("arrival").dt.epoch("s"),
    ).collect()
    assert found.to_dicts() == [{name: expected[name] for name in found.columns}]
    # Each request's shared prefix is rounded down to whole blocks.
    assert 0 <= expected["prefix_hit_tokens"] - 16 * hits(trace)[0] < 16 * expected["requests"]


def test_vidurs_real_lengths_are_a_trace_with_no_times(real_traces):
    if not (folder := real_traces / "vidur-lengths").is_dir():
        pytest.skip("needs Vidur's lengths")
    trace = traceio.read(folder / "arxiv_head.csv")
    found = trace.requests.select(pl.col("input_tokens", "output_tokens").sum(), requests=pl.len()).collect()
    assert not trace.timed
    assert found.to_dicts() == list(json.loads((folder / "EXPECTED.json").read_text()).values())


def test_dynamo_shards_share_ids_and_tool_events_are_counted(tmp_path):
    replay = {"trace_block_size": 64, "input_length": 70, "input_sequence_hashes": [2**64 - 1, 2]}
    request = {"request_received_ms": 1772442000000, "output_tokens": 3, "ttft_ms": 20, "replay": replay}
    end = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}
    write(tmp_path / "t.0.jsonl", [{"event": end}, {"event": end | {"event_type": "tool_end"}}])
    write(tmp_path / "t.1.jsonl", [end | {"request": request | {"output_tokens": 4}}])
    trace = traceio.read(tmp_path)
    assert (trace.format, trace.block_size, trace.quality.skipped) == ("dynamo", 64, 1)
    rows = trace.requests.select("block_ids", "ttft_s", "id_scope").collect().rows()
    assert rows[0] == rows[1] and rows[0][:2] == ([-1, 2], 0.02)


def test_long_hashes_are_read_as_the_plain_parser_reads_them():
    lists = [[2**64 - 1, 2**63, 2**63 - 1, 0], [-(2**63), 2**63 + 5], [], [7]]
    found = vectors.block_ids(pl.Series([*map(json.dumps, lists), f"[1, {2**64}]", None]))
    assert found.values.to_list() == [*map(coerce.block_ids, lists), None, None]
    assert list(found.problems) == [4]


def test_baseten_has_ids_or_else_text():
    row = {"timestamp_start_unix_ms": 5, "prompt": "hi", "input_tokens": 70, "output_tokens": 3}
    rows = table(pl.DataFrame([row | {"total_hashes": [1, 2], "block_size": 64}]))
    assert rows.select("block_ids", "body", "ok").rows() == [([1, 2], None, True)]
    assert json.loads(table(pl.DataFrame([row]))["body"][0])["prompt"] == "hi"


def test_aiperf_errors_are_failures_and_warm_up_is_left_out(tmp_path):
    times = {"request_start_ns": 10**18, "request_end_ns": 10**18 + 2 * 10**9, "was_cancelled": False}
    metrics = {"input_sequence_length": {"value": 9}, "output_sequence_length": {"value": 2}}
    rows = [
        {"metadata": times | {"benchmark_phase": "warmup"}, "metrics": metrics},
        {"metadata": times, "metrics": metrics | {"time_to_first_token": {"value": 50.0}}, "error": None},
        {"metadata": times, "metrics": {}, "error": {"code": 503}},
    ]
    found = table(write(tmp_path / "log", rows)).select(SEEN).rows()
    assert found == [(9, 2, 2, 0.05, True), (None, None, 2, None, False)]


def test_latencies_are_those_that_aiperf_itself_reports():
    lines = (FILES / "aiperf_run/profile_export.jsonl").read_text().splitlines()[1:]  # less the warm-up
    reported = [json.loads(line)["metrics"].get("request_latency", {}).get("value") for line in lines]
    assert (table(FILES / "aiperf_run")["latency_s"] * 1000).to_list() == pytest.approx(reported)


def test_a_vllm_bench_result_is_a_row_for_each_request(tmp_path):
    run = {"input_lens": [9, 8], "output_lens": [3, 0], "start_times": [50, 51], "ttfts": [0.5, 0]}
    run |= {"itls": [[1, 1], []], "errors": ["", "busy"]}
    found = table(write(tmp_path / "run.json", json.dumps(run, indent=1))).select(SEEN).rows()
    assert found == [(9, 3, 2.5, 0.5, True), (8, None, None, None, False)]
    assert "not all of one length" in refusal(write(tmp_path / "odd.json", [run | {"errors": []}]))
    as_text = json.loads(json.dumps(run), parse_int=str, parse_float=str)
    assert table(write(tmp_path / "text.json", [as_text])).select(SEEN).rows() == found
    del run["start_times"]
    older = traceio.read(write(tmp_path / "older.json", [run]))
    assert not older.timed and older.requests.select(SEEN).collect().rows() == found
    totals = {"num_prompts": 2, "total_input_tokens": 9, "request_throughput": 1.5}
    assert "--save-detailed" in refusal(write(tmp_path / "totals.json", [totals]))


def test_chutes_keeps_only_generations():
    row = {"chute_id": "m", "started_at": "1970-01-02", "it": 9, "ot": 2, "ct": 4, "user_id": 7}
    rows = table(pl.DataFrame([row | {"function_name": name} for name in ("chat_stream", "get_models")]))
    assert rows.select("model", "input_tokens", "cached_tokens", "user").rows() == [("m", 9, 4, "7")]


def test_model_ids_of_chutes_are_shown_and_those_of_other_logs_masked_apart(tmp_path):
    ids = ["47074405-f330-4a2f-afc8-a4aef1b8bffd", "e87e109e-f1bd-4dde-a094-b7aa99ad8d70"]
    assert zlib.crc32(ids[0].encode()) == zlib.crc32(ids[1].encode())
    row = {"function_name": "chat", "started_at": "1970-01-02", "it": 9, "ot": 2}
    trace = traceio.read(pl.DataFrame([row | {"chute_id": name} for name in (*ids, "sk-" + "a" * 30)]))
    traceio.convert(trace, tmp_path / "t.parquet")
    for same in (trace, traceio.read(tmp_path / "t.parquet"), traceio.read(trace.requests)):
        *shown, key = analysis.tokens(same, "model", table="totals")["model"]
        assert shown == ids and key.startswith("(masked key ")
    assert trace.select(model=ids[0]).selection == (f"model {ids[0]}",)
    assert ids[0] in trace._repr_html_()
    log = traceio.read(trace.requests.select("arrival", "model", "input_tokens", "output_tokens"))
    labels = analysis.tokens(log, "model", table="totals")["model"]
    assert labels.n_unique() == 3 and labels.str.starts_with("(masked key ").all()


def test_a_filtered_scan_of_chutes_is_a_trace():
    trace = traceio.read(pl.scan_parquet(FILES / "chutes.parquet").filter(pl.col("instance_id") == "i-2"))
    assert (trace.format, trace.requests.collect()["input_tokens"].to_list()) == ("chutes", [2100])


def test_ragpulse_chunks_become_blocks_that_match_as_far_as_the_chunks_do(tmp_path):
    chunks = [{"sys_prompt": [1], "passages_ids": [n]} for n in (1, 2)]
    rows = [{"timestamp": "82", "input_length": 66, "output_length": 1, "hash_ids": ids} for ids in chunks]
    path = write(tmp_path / "0_trace.jsonl", rows)
    assert "Give --column block_ids=" in refusal(path)
    assert traceio.read(path, columns={"block_ids": ""}).describe_span().endswith("82 s to 82 s")
    write(tmp_path / "1_sys_prompt.jsonl", [{"sys_prompt_id": 1, "token_length": 40}])
    write(tmp_path / "2_passages.jsonl", [{"passage_id": n, "token_length": 20} for n in (1, 2)])
    for name in ("3_history", "4_user_input", "5_web_search"):
        write(tmp_path / f"{name}.jsonl", "")
    first, second = table(path)["block_ids"].to_list()
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, False, False]
    assert table(tmp_path)["block_ids"].to_list() == [first, second]
    write(tmp_path / "1_sys_prompt.jsonl", [{"sys_prompt_id": 1, "token_length": 20}])
    first, second = table(path)["block_ids"].to_list()  # not the cached copy
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False, False]
