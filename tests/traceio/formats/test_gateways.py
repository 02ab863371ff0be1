"""The logs of gateways and providers. docs/code.md says how the captures were made."""

import csv
import gzip
import json
from pathlib import Path

import polars as pl
import pytest

import traceio
from tests.traceio.reader_rows import refusal, table, write

CAPTURES = Path(__file__).with_name("captures")
COUNTS = ("input_tokens", "output_tokens", "cached_tokens")
START, END = "2026-03-02T09:00:00Z", "2026-03-02T09:00:02Z"
HELLO = [{"role": "user", "content": "hello"}]


def seen(trace, *columns):
    return trace.requests.select(*(columns or (*COUNTS, "ok"))).collect().rows()


def advised(trace):
    """The mapping that the trace's one note gives."""
    (note,) = trace.quality.notes
    return dict([note.rstrip(".").rpartition("--column ")[2].split("=")])


def as_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in r.items()} for r in rows
        )
    return path


@pytest.fixture(params=["lines", "array", "pages", "csv", "parquet"])
def saved(request, tmp_path):
    """Reads rows back from each form that the tools write."""

    def read(rows, **options):
        path = tmp_path / "log"
        if request.param == "csv":
            as_csv(path, rows)
        elif request.param == "parquet":
            pl.read_csv(as_csv(tmp_path / "table", rows), infer_schema=False).write_parquet(path)
        elif request.param == "pages":
            write(path, [{"data": part, "meta": {"page": 1}} for part in (rows[:1], rows[1:])])
        else:
            write(path, rows if request.param == "lines" else json.dumps(rows, indent=1))
        return traceio.read(path, **options)

    return read


@pytest.mark.parametrize("name", ["litellm-spend", "litellm-payload"])
def test_what_a_real_litellm_proxy_wrote(name, saved):
    with gzip.open(CAPTURES / f"{name}.jsonl.gz") as file:
        trace = saved(list(map(json.loads, file)))
    assert (trace.format, trace.quality.notes) == ("litellm", [])
    assert trace.quality.no_requests == {"gateway cache hit": 1, "embedding": 1}
    plain, streamed, failed = trace.requests.collect().to_dicts()
    assert seen(trace)[:2] == [(20, 3, 0, True), (40, 5, 16, True)] and not failed["ok"]
    assert (plain["ttft_s"], plain["temperature"], plain["max_tokens"]) == (None, 0.5, 3)
    assert (streamed["ttft_s"], streamed["latency_s"]) == pytest.approx((0.113258, 0.523842), abs=1e-5)
    assert set(seen(trace, "session", "user")) == {("session-1", "ana")}
    assert json.loads(plain["body"])["messages"] == [{"role": "user", "content": " ".join(["word"] * 20)}]


def spend(**changes):
    row = {"call_type": "acompletion", "startTime": START, "prompt_tokens": 9, "completion_tokens": 2}
    return row | {"messages": {}, "created_at": END} | changes


def test_litellm_call_types(read_records):
    kept = ["aresponses", "anthropic_messages", "/v1/chat/completions", ""]
    rows = [spend(call_type=call) for call in (*kept, "/embeddings", "call_mcp_tool", "aimage_generation")]
    trace = read_records(rows)
    assert (trace.num_requests, trace.quality.no_requests) == (4, {"not a generation": 2, "embedding": 1})
    assert {(str(at), body) for at, body in seen(trace, "arrival", "body")} == {
        ("2026-03-02 09:00:00+00:00", None)
    }


@pytest.mark.parametrize(
    "content",
    ["a... (litellm_truncated skipped 9 chars) ...z", "redacted-by-litellm", [{"type": "tool_result"}]],
)
def test_a_prompt_that_cannot_be_sent_again_leaves_its_lengths(read_records, content):
    requests = [
        {"messages": HELLO, "api_key": "secret"},
        {"messages": [{"role": "user", "content": content}]},
    ]
    trace = read_records([spend(proxy_server_request=request) for request in requests])
    assert seen(trace, "input_tokens", "body") == [(9, json.dumps({"messages": HELLO})), (9, None)]


def test_text_is_left_out_and_other_columns_are_kept_on_request():
    path = CAPTURES / "litellm-spend.jsonl.gz"
    rows = table(path, columns={"body": "", "model": "model_group"}, keep_columns=["custom_llm_provider"])
    assert set(rows.select("body", "model", "custom_llm_provider").rows()) == {(None, "chat", "hosted_vllm")}


def observation(usage, **changes):
    row = {
        "trace_id": "t",
        "type": "GENERATION",
        "start_time": "2026-03-02 09:00:00.000000",
        "level": "DEFAULT",
    }
    return row | {"created_at": END, "model_parameters": "{}", "usage_details": usage} | changes


@pytest.mark.parametrize("camel", [False, True])
def test_langfuse_adds_up_the_parts_of_its_usage(saved, camel):
    rows = [
        observation(
            {"input": 6, "input_cached_tokens": 4, "output": 2, "output_reasoning_tokens": 3, "total": 15}
        ),
        observation(
            {"input": 1, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 5, "output": 5}
        ),
        observation({"input": 10, "input_cached_tokens": 4, "output": 5, "total": 15}),
        observation({}, level="ERROR"),
        observation({}, type="SPAN"),
        observation({"input": 7}, type="EMBEDDING"),
    ]
    trace = saved([{key.replace("_", ""): v for key, v in row.items()} for row in rows] if camel else rows)
    assert (trace.format, trace.quality.no_requests) == ("langfuse", {"not a generation": 1, "embedding": 1})
    assert seen(trace) == [(10, 5, 4, True)] * 3 + [(None, None, None, False)]
    assert {at.second for (at,) in seen(trace, "arrival")} == {0}


def test_langfuse_usage_as_a_parquet_map_and_one_that_is_no_count(tmp_path):
    pairs = [{"key": "input", "value": 6}, {"key": "input_cached_tokens", "value": 4}]
    assert table(pl.DataFrame([observation(pairs)])).select(COUNTS).rows() == [(10, None, 4)]
    assert "line 1" in refusal(write(tmp_path / "log", [observation({"input": "many"})]))


def helicone(**changes):
    row = {"request_created_at": START, "response_status": 200, "delay_ms": 2000, "time_to_first_token": 0}
    return row | {"prompt_tokens": 6, "prompt_cache_read_tokens": 4, "completion_tokens": 2} | changes


def test_helicone_splits_its_counts(saved):
    rows = [
        helicone(prompt_cache_write_tokens=1, reasoning_tokens=3, time_to_first_token=250),
        helicone(response_status=-3),
        helicone(cache_reference_id="11111111-0000-0000-0000-000000000000"),
        helicone(target_url="https://example.com/v1/embeddings"),
    ]
    trace = saved(rows)
    assert trace.quality.no_requests == {"gateway cache hit": 1, "embedding": 1}
    assert seen(trace, *COUNTS, "ok", "ttft_s") == [(11, 5, 4, True, 0.25), (10, 2, 4, False, None)]
    assert seen(saved(rows, columns=advised(trace)), "input_tokens") == [(6,), (6,)]


def test_a_helicone_table_with_no_written_count_says_what_it_took(read_records):
    trace = read_records([helicone()])
    assert seen(trace, "input_tokens", "latency_s") == [(6, 2)]
    assert seen(read_records([helicone()], columns=advised(trace)), "input_tokens") == [(10,)]


def test_envoy_keeps_generations_and_their_failures(saved):
    def line(path, code=200, tokens=(None, None), **more):
        counts = dict(zip(("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"), tokens, strict=True))
        return (
            {"start_time": START, "duration": 250, "response_code": code, "x-envoy-origin-path": path}
            | counts
            | more
        )

    rows = [line("/v1/chat/completions?a=b", tokens=(9, 2)), line("/anthropic/v1/messages", code=0)]
    rows += [
        line("/v1/models"),
        line("/v1/embeddings", tokens=(3, 0)),
        line("/mcp", **{"mcp.method.name": "ping"}),
    ]
    trace = saved(rows)
    assert seen(trace, "input_tokens", "latency_s", "ok") == [(9, 0.25, True), (None, 0.25, False)]
    assert trace.quality.no_requests == {"not a generation": 1, "embedding": 1, "tool call": 1}


USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
RESPONSES_USAGE = {"input_tokens": 10, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}
SPLIT = {
    "input_tokens": 1,
    "cache_read_input_tokens": 4,
    "cache_creation_input_tokens": 5,
    "output_tokens": 2,
}


@pytest.mark.parametrize(
    "row",
    [
        USAGE,
        RESPONSES_USAGE,
        SPLIT,
        {"object": "chat.completion", "created": 1772442000, "usage": USAGE},
        {"object": "response", "created_at": 1772442000, "status": "incomplete", "usage": RESPONSES_USAGE},
        {"timestamp": START, "usage": RESPONSES_USAGE},
        {"type": "message", "usage": SPLIT},
        {"timestamp": START, "usage": SPLIT, "messages": HELLO},
        {"timestamp": START, "usage": USAGE | {"cache_read_input_tokens": 4, "input_tokens": 6}},
        {"custom_id": "a", "result": {"type": "succeeded", "message": {"usage": SPLIT}}},
        {"custom_id": "a", "response": {"status_code": 200, "body": {"usage": USAGE}}, "error": None},
    ],
)
def test_every_usage_object_gives_the_whole_prompt(read_records, row):
    trace = read_records([row])
    assert seen(trace) == [(10, 2, 4, True)]
    assert trace.timed == bool(row.keys() & {"timestamp", "created", "created_at"})


def test_anthropic_counts_outside_their_object_say_that_they_were_added(read_records):
    assert seen(read_records([SPLIT], columns=advised(read_records([SPLIT]))), "input_tokens") == [(1,)]


def test_a_stream_is_one_request(read_records):
    chunk = {"id": "a", "object": "chat.completion.chunk", "created": 1772442000}
    going = chunk | {"choices": [{"delta": {"content": "x"}}], "usage": USAGE | {"completion_tokens": 1}}
    trace = read_records([going, chunk | {"choices": [], "usage": USAGE}])
    assert (seen(trace), trace.quality.no_requests) == ([(10, 2, 4, True)], {"part of a stream": 1})


def test_failures_in_batches(read_records):
    expired = {"custom_id": "a", "response": None, "error": {"code": "batch_expired"}}
    refused = {"custom_id": "b", "response": {"status_code": 400, "body": {}}, "error": None}
    assert seen(read_records([expired, refused]), "id", "ok") == [("a", False), ("b", False)]
    results = [{"custom_id": kind, "result": {"type": kind}} for kind in ("errored", "canceled", "expired")]
    assert seen(read_records(results), "ok") == [(False,)] * 3


@pytest.mark.parametrize(
    ("name", "format", "totals"),
    [
        ("openai-batch/batch_output.jsonl", "openai-batch", (3, 178, 2091)),
        ("otel-flat/prefix_sharing_example.json", "otel", (7, 1065, 280)),
    ],
)
def test_published_files(real_traces, name, format, totals):
    trace = traceio.read(real_traces / name)
    assert (trace.format, seen(trace, pl.len(), pl.col(COUNTS[:2]).sum())) == (format, [totals])


def test_a_table_may_start_its_rows_with_an_empty_object(tmp_path):
    assert table(as_csv(tmp_path / "log", [{"messages": {}} | spend()]))["input_tokens"].to_list() == [9]


def test_langfuse_parts_do_not_stand_for_an_unknown_whole(read_records):
    trace = read_records([observation({"input": None, "input_cached_tokens": 4, "output": 2})])
    assert seen(trace, "input_tokens", "output_tokens") == [(None, 2)]


def test_a_log_may_mix_the_usage_objects_of_providers(saved):
    usages = [
        {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 90}, "completion_tokens": 5},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 5},
    ]
    trace = saved([{"timestamp": START, "usage": usage} for usage in usages])
    assert (seen(trace), trace.quality.notes) == ([(100, 5, 90, True)] * 3, [])


def test_other_records_among_anthropics_counts_are_told(read_records):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5}
    (note,) = read_records([{"type": "system"}, {"type": "result", "usage": usage}]).quality.notes
    assert "1 row with no failure and no token count" in note


def test_a_spend_log_whose_names_a_warehouse_has_split(saved):
    row = {"call_type": "acompletion", "spend": 0, "start_time": START, "end_time": END, "prompt_tokens": 9}
    row |= {"completion_start_time": "2026-03-02T09:00:01Z"}
    assert seen(saved([row, row | {"cache_hit": "True"}]), "latency_s", "ttft_s") == [(2, 1)]


@pytest.mark.parametrize(
    ("changes", "right"),
    [
        ({"metadata": {"status": "failure"}}, {"ok": False}),
        ({"prompt_tokens": 0, "completion_tokens": 0}, {"input_tokens": None, "output_tokens": None}),
        ({"response": {"usage": {"prompt_tokens_details": {"cached_tokens": 4}}}}, {"cached_tokens": 4}),
        (
            {"stream": False, "completionStartTime": "2026-03-02T09:00:01.999Z", "endTime": END},
            {"ttft_s": None},
        ),
    ],
)
def test_litellm_rows_with_less_in_them(saved, changes, right):
    assert seen(saved([spend(**changes)]), *right) == [tuple(right.values())]


@pytest.mark.parametrize(
    ("more", "right"),
    [
        ({"usage": {"input": 0, "output": 0}, "promptTokens": 0, "usage_details": {}}, (None, None)),
        ({"usage": {"input": 9, "output": 2, "unit": "CHARACTERS"}}, (None, None)),
        ({"usage_details": {"input": 0, "output": 0, "input_cached_tokens": 9}}, (9, 0)),
        (
            {
                "usage_details": {
                    "prompt_tokens": 9,
                    "completion_tokens": 5,
                    "reasoning_tokens": 3,
                    "total_tokens": 14,
                }
            },
            (9, 5),
        ),
    ],
)
def test_langfuse_counts_only_tokens_and_each_once(saved, more, right):
    embedding = observation({"input": 900}) | {"id": "other", "provided_model_name": "text-embedding-3-small"}
    trace = saved([observation({"input": 9, "output": 2}) | more, embedding])
    assert (seen(trace, *COUNTS[:2]), trace.quality.no_requests) == ([right], {"embedding": 1})
