"""The files of serving stacks, benchmark tools and research groups."""

import json

import polars as pl

import traceio
from tests.traceio.reader_rows import refusal, table, write

SEEN = ("input_tokens", "output_tokens", "latency_s", "ttft_s", "ok")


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


def test_baseten_has_ids_or_else_text():
    row = {"timestamp_start_unix_ms": 5, "prompt": "hi", "input_tokens": 70, "output_tokens": 3}
    rows = table(pl.DataFrame([row | {"total_hashes": [1, 2], "block_size": 64, "request_canceled": 1}]))
    assert rows.select("block_ids", "body", "ok").rows() == [([1, 2], None, False)]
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


def test_a_vllm_bench_result_is_a_row_for_each_request(tmp_path):
    run = {"input_lens": [9, 8], "output_lens": [3, 0], "start_times": [50, 51], "ttfts": [0.5, 0]}
    run |= {"itls": [[1, 1], []], "errors": ["", "busy"]}
    found = table(write(tmp_path / "run.json", json.dumps(run, indent=1))).select(SEEN).rows()
    assert found == [(9, 3, 2.5, 0.5, True), (8, None, None, None, False)]
    assert "not all of one length" in refusal(write(tmp_path / "odd.json", [run | {"errors": []}]))


def test_chutes_keeps_only_generations():
    row = {"chute_id": "m", "started_at": "1970-01-02", "it": 9, "ot": 2, "ct": 4, "user_id": 7}
    rows = table(pl.DataFrame([row | {"function_name": name} for name in ("chat_stream", "get_models")]))
    assert rows.select("model", "input_tokens", "cached_tokens", "user").rows() == [("m", 9, 4, "7")]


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
