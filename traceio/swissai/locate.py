"""The files of the SwissAI trace: whose they are, what each holds, and where it is looked for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from traceio.common.errors import TraceError

REPOSITORY = "eth-easl/swissai-serving-trace"
REVISION = "c3dd66602b564ce189f7db81115620413e646cd5"
HOMEPAGE = f"https://huggingface.co/datasets/{REPOSITORY}"
CREDIT = (
    "The SwissAI serving trace is the work of the Swiss AI Initiative and the authors of OpenTela "
    f"(Yao et al., OSDI '26), published at {HOMEPAGE} under the licence 'other'."
)
DESCRIPTIONS = {
    "trace": "Requests to the SwissAI serving platform, with times, model, parameters and token counts.",
    "buckets": "Requests to Qwen3-32B, each with its prompt as the ids of 16-token buckets.",
    "reuse": "One model's prompts as the ids of 16-token buckets, with the publishers' prefix reuse.",
}
ENDINGS = ("", ".gz", ".zst")  # of a config's file, in the order in which they are looked for
OWN_ROWS = "Requests from a log of an LLM service."

# Real ids end in one constant of this length. Synthetic ids end in this one, so the mark is in every row.
SYNTHETIC_SUFFIX = "synthetic0datasys0trace00"
SYNTHETIC = "is synthetic: its rows say nothing about real traffic."


class Provenance(Enum):
    """Whose a file's rows are. Its name and keys do not tell, as anyone may write the format."""

    PUBLISHED = auto()
    SYNTHETIC = auto()
    OWN = auto()


@dataclass(frozen=True)
class Config:
    """One published file. `size` is in bytes, and rounded where the exact one is not known."""

    file: str
    kind: str  # "trace", "buckets" or "reuse"
    size: int
    sha256: str | None = None


CONFIGS = {
    "trace": Config(
        "trace.jsonl",
        "trace",
        6_981_478_609,
        "79c92fd40752e40a6cac1fc897491ea2f54f37939dc4dcc48c96ea06383c81b7",
    ),
    "qwen3-32b-buckets": Config(
        "qwen3-32b-buckets.jsonl",
        "buckets",
        4_617_817_342,
        "58b2265b98a10ec3bb2a0b455c520731c1296967906c7adc7b6d3710a013e402",
    ),
    "qwen3-32b-bucket-reuse": Config("qwen3-32b-bucket-reuse.jsonl", "reuse", 3_700_000_000),
    "llama3-70b-bucket-reuse": Config("llama3-70b_bucket-reuse.jsonl", "reuse", 4_900_000_000),
    "qwen380b-thinking-bucket-reuse": Config(
        "qwen380b_thinking_bucket-reuse.jsonl",
        "reuse",
        385_000_000,
        "e0f035e0cf1cf99c15d28571f9eb6d1de8d76f637676dbf675a0a4338b1c35e9",
    ),
    "qwen380b-instruct-bucket-reuse": Config("qwen380b_instruct_bucket-reuse.jsonl", "reuse", 307_000_000),
    "apertus-70b-bucket-reuse": Config("apertus-70b-bucket-reuse.jsonl", "reuse", 40_014_197),
}


def find_local(config: str, data_dir: str | os.PathLike[str] | None = None) -> Path | None:
    """The config's file in `data_dir`, else in $DATASYS_TRACE_DIR, else in ./data.

    A folder that the user named must hold the file: going on could put the sample in its place.
    """
    file = CONFIGS[config].file
    named = data_dir or os.environ.get("DATASYS_TRACE_DIR")
    folder = Path(named or "data").expanduser().absolute()
    for ending in ENDINGS:
        if (path := folder / (file + ending)).is_file():
            return path
    if named:
        raise not_found(config, f"it is not in {folder} ({'data_dir' if data_dir else '$DATASYS_TRACE_DIR'})")
    return None


def not_found(config: str, why: str, remedy: str = "") -> TraceError:
    synth = "" if CONFIGS[config].kind == "reuse" else " `datasys-trace synth data` makes synthetic rows."
    return TraceError(
        f"Cannot find {CONFIGS[config].file}: {why}. {remedy}".rstrip() + "\n"
        "Give its path (data_files= or data_dir= in load_dataset), set DATASYS_TRACE_DIR to its folder, "
        f"put it in ./data, or run `datasys-trace download {config}`.{synth}"
    )
