"""What serving stacks and their benchmark tools write."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from traceio.formats.record import BadRow, Cells, Derived, Format, Skip, each

if TYPE_CHECKING:
    import polars as pl


def _in_event(*names: str) -> str:
    """Dynamo's file sink wraps each record in `event`, and its other sinks do not."""
    return " ".join(f"event.{name} {name}" for name in names)


DYNAMO = Format(
    "dynamo",
    marks=("schema=dynamo.request.trace.v1", "event.schema=dynamo.request.trace.v1"),
    columns={
        "id": _in_event("request.request_id"),
        "arrival": _in_event("request.request_received_ms"),
        "latency_ms": _in_event("request.total_time_ms"),
        "ttft_ms": _in_event("request.ttft_ms"),
        "model": _in_event("request.model"),
        "input_tokens": _in_event("request.replay.input_length", "request.input_tokens"),
        "output_tokens": _in_event("request.output_tokens"),
        "cached_tokens": _in_event("request.cached_tokens"),
        "block_ids": _in_event("request.replay.input_sequence_hashes"),
        "block_size": _in_event("request.replay.trace_block_size"),
        "session": _in_event(*(f"agent_context.{key}_id" for key in ("session", "trajectory", "program"))),
    },
    needs=("arrival",),
    id_scope="trace",
    skips=tuple(
        Skip("not a request's end", name, unless={"request_end"}) for name in _in_event("event_type").split()
    ),
)


def _text_or_ids(format: Format, rows: Sequence[Mapping[str, Any]]) -> Format:
    if any(row.get("total_hashes") for row in rows):
        return dataclasses.replace(format, columns={**format.columns, "prompt": ""})
    return dataclasses.replace(format, columns={**format.columns, "block_ids": ""})


BASETEN = Format(
    "baseten",
    marks=("timestamp_start_unix_ms input_tokens output_tokens",),
    columns={
        "arrival": "timestamp_start_unix_ms",
        "latency_ms": "duration_e2e_ms",
        "ttft_ms": "duration_ttft_ms",
        "cached_tokens": "cached_tokens_reference",
        "block_ids": "total_hashes",
        "session": "provided_session_id poor_man_session_id",
    },
    refine=_text_or_ids,
)


def _measured_end(cells: Cells) -> pl.Series:
    """AIPerf gives a refused request its start as its end."""
    end = cells.text("metadata.request_end_ns")
    return end.set(end.eq_missing(cells.text("metadata.request_start_ns")), None)


AIPERF = Format(
    "aiperf",
    marks=("metadata.request_start_ns metadata.request_end_ns",),
    columns={
        "id": "metadata.x_request_id",
        "arrival": "metadata.request_start_ns",
        "end": "",
        "ttft_ms": "metrics.time_to_first_token.value",
        "input_tokens": "metrics.input_sequence_length.value",
        "output_tokens": "metrics.output_sequence_length.value",
        "cached_tokens": "metrics.usage_prompt_cache_read_tokens.value",
        "session": "metadata.x_correlation_id",
        "error": "error",
    },
    needs=("arrival",),
    derived={
        "end": Derived("metadata.request_end_ns metadata.request_start_ns", _measured_end),
        "ok": Derived(
            "metadata.was_cancelled",
            lambda cells: cells.text("metadata.was_cancelled").str.to_lowercase().ne_missing("true"),
        ),
    },
    skips=(Skip("warm-up", "metadata.benchmark_phase", when={"warmup"}),),
    companions=(
        *(
            f"profile_export_{end}"
            for end in ("aiperf.csv", "aiperf_timeslices.csv", "network_latency.jsonl")
        ),
        *(f"server_metrics_export.{end}" for end in ("csv", "jsonl", "parquet")),
        "gpu_telemetry_export.jsonl",
    ),
)


def _bench_requests(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "input_lens" not in run:
        raise BadRow("totals only", "the run has only totals. Run `vllm bench serve` with --save-detailed")
    names = ["input_lens", "output_lens", "ttfts", "errors", "latencies" if "latencies" in run else "itls"]
    starts = run.get("start_times") or [None] * len(run["input_lens"])  # older releases save none
    lists = [starts, *(run[name] for name in names)]
    if len(set(map(len, lists))) > 1:
        raise BadRow("lists of unequal length", "the run's lists are not all of one length")
    for start, read, written, ttft, error, rest in zip(*lists, strict=True):
        ttft = float(ttft or 0)
        answered = bool(float(written or 0) or ttft)
        latency = float(rest or 0) if "latencies" in run else ttft + sum(map(float, rest))
        # The tool writes 0 for what it never measured, and a failure may have no message.
        yield {
            "arrival_s": None if start == 0 and not answered else start,
            "model": run.get("model_id"),
            "ok": not error and answered,
            "input_tokens": read,
            "output_tokens": written,
            "ttft_s": ttft or None,
            "latency_s": latency or None,
        }


VLLM_BENCH = Format(
    "vllm-bench",
    marks=("input_lens output_lens ttfts", "num_prompts total_input_tokens request_throughput"),
    columns={"arrival": "arrival_s"},
    needs=("input_tokens",),
    unfold=each(_bench_requests),
)
