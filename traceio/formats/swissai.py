"""The SwissAI serving trace: its request and bucket files, and its reuse files."""

from traceio.formats.record import Format
from traceio.values import coerce

SWISSAI = Format(
    "swissai",
    marks=(
        "created_at reported_token_input",
        "created_at bucket_ids",
        "created_at model_parameters !start_time !starttime !input_tokens !prompt_tokens",
    ),
    columns={
        "id": "id",
        "arrival": "created_at",
        "end": "finished_at",
        "model": "model",
        "ok": "status",
        "input_tokens": "reported_token_input",
        "output_tokens": "reported_token_output",
        "token_count": "token_count",
        "block_ids": "bucket_ids",
        "parameters": "model_parameters",
        **{name: f"{name} model_parameters.{name}" for name in coerce.PARAMETERS},
    },
    needs=("arrival",),
    block_size=16,
    covered_by_ids=("token_count",),  # the reported input includes a chat header that the buckets leave out
    unknown_models={"", "\\n"},  # a model is whatever a user typed, and only \N marks none
)
REUSE = Format(
    "swissai-reuse",
    marks=("created_at bucket_ids reused_buckets",),
    columns={
        "id": "id",
        "arrival": "created_at",
        "block_ids": "bucket_ids",
        "total_buckets": "total_buckets",
        "reused_buckets": "reused_buckets",
    },
    needs=("arrival",),
    block_size=16,
    models_by_file={
        "qwen3_32b_": "Qwen/Qwen3-32B",
        "llama3_70b_": "meta-llama/Llama-3.3-70B-Instruct",
        "qwen380b_thinking_": "Qwen/Qwen3-Next-80B-A3B-Thinking",
        "qwen380b_instruct_": "Qwen/Qwen3-Next-80B-A3B-Instruct",
        "apertus_70b_": "swissai/Apertus-70B-Instruct",
    },
)
