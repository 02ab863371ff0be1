"""OpenTelemetry spans. docs/code.md says how the captures were made."""

import json
import random

import pytest

import analysis
import traceio
from tests.traceio.formats.test_gateways import CAPTURES, advised, seen
from tests.traceio.reader_rows import refusal, write
from traceio.formats import otel


def span(name, parent=None, operation="chat", tokens=None, failed=False, **attributes):
    if tokens:
        attributes |= {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": 2}
    return {
        "trace_id": "t",
        "span_id": name,
        "parent_span_id": parent,
        "start_time": "2026-03-02T09:00:00Z",
        "status": {"code": 2 if failed else 1},
        "attributes": {"gen_ai.operation.name": operation, **attributes},
    }


@pytest.mark.parametrize("name", ["client-otlp.jsonl.gz", "client-console.json.gz"])
def test_what_the_instrumented_openai_client_wrote(name):
    trace = traceio.read(CAPTURES / name)
    assert trace.quality.no_requests == {"agent or tool span": 1, "embedding": 1}
    assert seen(trace, "input_tokens", "output_tokens", "ok") == [
        (20, 3, True),
        (40, 5, True),
        (20, 3, True),
        (None, None, False),
    ]
    assert seen(trace, "latency_s")[1] == pytest.approx((0.600724,), abs=1e-6)
    assert json.loads(seen(trace, "body")[3][0]) == {
        "messages": [{"role": "user", "content": "busy busy busy busy"}]
    }


@pytest.mark.parametrize("names", [["litellm"], ["client", "litellm"], ["litellm", "client"]])
def test_client_and_gateway_spans_give_what_reached_the_server(tmp_path, names):
    joined = b"".join((CAPTURES / f"{name}-otlp.jsonl.gz").read_bytes() for name in names)
    trace = traceio.read(write(tmp_path / "spans.jsonl.gz", joined))
    assert seen(trace) == [(20, 3, 0, True), (40, 5, 16, True), (None, None, None, False)]
    assert (trace.quality.no_requests["gateway cache hit"], trace.quality.notes) == (1, [])


def test_the_innermost_span_counts_and_inherits_what_it_lacks(read_records):
    labels = {"gen_ai.request.model": "m", "gen_ai.usage.cache_read.input_tokens": 4}
    spans = [
        span("try", "client", failed=True),
        span("retry", "client", None, 9),
        span("client", "agent", tokens=9, **labels),
        span("agent", None, "invoke_agent", 9, **{"session.id": "s"}),
    ]
    trace = read_records(spans)
    found = seen(trace, "id", "model", "session", "cached_tokens", "ok")
    assert found == [("try", "m", "s", None, False), ("retry", "m", "s", 4, True)]
    assert trace.quality.no_requests == {"outer span of a call": 1, "agent or tool span": 1}


def test_a_call_inside_a_tool_or_after_its_parents_end_is_its_own(read_records):
    first = span("b", "tool", tokens=9) | {"end_time": "2026-03-02T09:00:01Z"}
    later = span("next", "b", "aresponses", 12) | {"start_time": "2026-03-02T09:00:02Z"}
    spans = [span("a", tokens=9), span("tool", "a", "execute_tool"), first, later]
    assert seen(read_records(spans), "id") == [("a",), ("b",), ("next",)]
    lengthened = span("served", "b", tokens=12)
    assert seen(read_records([first, lengthened]), "id") == [("served",)]


def test_what_a_real_vllm_wrote():
    trace = traceio.read(CAPTURES / "vllm-otlp.jsonl.gz")
    assert seen(trace, "input_tokens", "output_tokens") == [(20, 3), (40, 5), (30, 4), (30, 4)]
    assert seen(trace, "ttft_s", "latency_s")[0] == pytest.approx((0.458224, 0.90206), abs=1e-6)
    assert (trace.quality.no_requests, trace.quality.notes) == ({"not a generation": 9}, [])


@pytest.mark.parametrize("seed", range(5))
def test_each_call_counts_once_wherever_the_windows_fall(read_records, monkeypatch, seed):
    monkeypatch.setattr(otel, "WINDOW_SPANS", 7)
    draw, spans = random.Random(seed), []
    for call in range(1, 60):
        layers = range(draw.randint(1, 4))
        some = [span(f"{call}.{n}", f"{call}.{n + 1}", tokens=call) for n in layers]
        spans += draw.sample(some, len(some))
    assert seen(read_records(spans), "id", "input_tokens") == [(f"{call}.0", call) for call in range(1, 60)]


def test_an_input_count_that_leaves_out_the_cache_is_told(read_records):
    cached = {"gen_ai.usage.cache_read.input_tokens": 8}
    spans = [span("a", tokens=3, **cached), span("b", tokens=9, **cached)]
    trace = read_records(spans)
    assert seen(trace, "input_tokens") == [(11,), (9,)]
    assert seen(read_records(spans, columns=advised(trace)), "input_tokens") == [(11,), (17,)]


def test_typed_parts_become_chat_messages(read_records):
    messages = [
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "1", "name": "f", "arguments": {"x": 1}}],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "two"}]},
    ]
    texts = {"gen_ai.system_instructions": "Be brief.", "gen_ai.input.messages": json.dumps(messages)}
    cut = {"gen_ai.input.messages": json.dumps(messages)[:50]}
    (whole,), (lost,) = seen(read_records([{"spans": [span("a", **texts), span("b", **cut)]}]), "body")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    assert lost is None
    assert json.loads(whole)["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "two"},
    ]


def test_a_misshapen_batch_names_its_line_and_can_be_skipped(tmp_path):
    path = write(tmp_path / "spans", [span("a", tokens=9), {"resourceSpans": [7]}, {"resourceMetrics": []}])
    assert "line 2" in refusal(path)
    quality = traceio.read(path, skip_bad=True).quality
    assert (quality.read, quality.used, quality.no_requests) == (3, 1, {"metrics or logs": 1})


def test_a_logs_own_spans_do_not_make_it_telemetry(read_records):
    row = {"timestamp": "2026-03-02T09:00:00Z", "input_tokens": 9, "output_tokens": 2}
    assert read_records([row, row | {"spans": [[0, 4]]}]).format == "table"


@pytest.mark.parametrize(
    "status", [{"code": 2.0}, {"code": "STATUS_CODE_ERROR"}, {"status_code": "ERROR"}, "Error"]
)
def test_every_spelling_of_a_failure(read_records, status):
    assert seen(read_records([span("a") | {"status": status}, span("b")]), "ok") == [(False,), (True,)]


def test_services_that_may_repeat_each_others_calls_are_told():
    files = [CAPTURES / f"{name}-otlp.jsonl.gz" for name in ("client", "litellm")]
    (note,) = traceio.read(files).quality.notes
    assert "2 services" in note and "--keep-column service.name --by service.name" in note
    apart = analysis.tokens(
        traceio.read(files, keep_columns=["service.name"]), "service.name", table="totals"
    )
    assert dict(apart.select("service.name", "input_tokens").rows())["litellm"] == 60
