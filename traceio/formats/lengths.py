"""The published tables of times and lengths."""

from traceio.formats.record import Format

AZURE = Format(
    "azure",
    marks=("timestamp contexttokens", "timestamp context_tokens generated_tokens"),
    columns={
        "arrival": "timestamp",
        "input_tokens": "contexttokens context_tokens",
        "output_tokens": "generatedtokens generated_tokens",
    },
)
BURSTGPT = Format(
    "burstgpt",
    marks=("timestamp request_tokens response_tokens",),
    columns={
        "arrival": "timestamp",
        "latency_s": "elapsed_time",
        "model": "model",
        "input_tokens": "request_tokens",
        "output_tokens": "response_tokens",
    },
    time_unit="s",
    fails_without_output=True,
)
VIDUR = Format(
    "vidur",
    marks=("num_prefill_tokens num_decode_tokens",),
    columns={
        "arrival": "arrived_at",
        "input_tokens": "num_prefill_tokens",
        "output_tokens": "num_decode_tokens",
    },
    needs=("input_tokens", "output_tokens"),
    time_unit="s",
)
