"""The SwissAI files as a data set: their features and credit, for the builder and for exported cards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from traceio.swissai.locate import REPOSITORY, SYNTHETIC_SUFFIX

HOMEPAGE = f"https://huggingface.co/datasets/{REPOSITORY}"
CREDIT = (
    "The SwissAI serving trace is the work of the Swiss AI Initiative and the authors of OpenTela "
    f"(Yao et al., OSDI '26), published at {HOMEPAGE} under the licence 'other'."
)
SYNTHETIC = "is synthetic: its rows say nothing about real traffic."
DESCRIPTIONS = {
    "trace": "Requests to the SwissAI serving platform, with times, model, parameters and token counts.",
    "buckets": "Requests to Qwen3-32B, each with its prompt as the ids of 16-token buckets.",
    "reuse": "One model's prompts as the ids of 16-token buckets, with the publishers' prefix reuse.",
}

_PARAMETERS = {
    "temperature": pa.float64(),
    "max_tokens": pa.string(),
    "top_p": pa.float64(),
    "frequency_penalty": pa.float64(),
    "presence_penalty": pa.float64(),
    "seed": pa.int64(),
}
_TRACE = {
    "id": pa.string(),
    "status": pa.string(),
    "created_at": pa.string(),
    "finished_at": pa.string(),
    "model": pa.string(),
    "model_parameters": pa.struct(_PARAMETERS),
    "reported_token_input": pa.int64(),
    "reported_token_output": pa.int64(),
}
_REUSE = {
    "id": pa.string(),
    "created_at": pa.string(),
    "bucket_ids": pa.list_(pa.int64()),
    "total_buckets": pa.int64(),
    "reused_buckets": pa.int64(),
    "reuse_percentage": pa.float64(),
}
SCHEMAS = {
    "trace": pa.schema(_TRACE),
    "buckets": pa.schema(_TRACE | {"token_count": pa.int64(), "bucket_ids": pa.list_(pa.int64())}),
    "reuse": pa.schema(_REUSE),
}


def is_synthetic(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Whether a file's first rows come from `synth`."""
    return any((row["id"] or "").endswith(SYNTHETIC_SUFFIX) for row in itertools.islice(rows, 20))
