"""The record that describes a format, and the roles that its columns can play."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

COUNTS = ("input_tokens", "output_tokens", "token_count", "reused_buckets", "total_buckets", "block_size")
DURATIONS = {"latency_s": 1, "latency_ms": 1000}  # units in a second
TIMES = ("arrival", "end")
PROMPTS = ("messages", "prompt")
REQUEST_KEYS = (*PROMPTS, "prompt_token_ids")


@dataclass(frozen=True)
class Format:
    """All that the reader knows of a format. Column names are as `coerce.fold` gives them."""

    name: str
    marks: tuple[str, ...]  # a file is of this format if it has all the columns of any one entry
    columns: Mapping[str, str]  # role -> names, the likeliest first; a dot reaches into an object
    # A file must have a role of each entry. Unless "arrival" is an entry, it may come with no times.
    needs: tuple[str, ...] = ("arrival", "input_tokens", "output_tokens block_ids")
    time_unit: str | None = None
    # From a batch's arrivals in ns, and whether it starts the file: doubt -> the rows that raise it.
    doubt_time_unit: Callable[[pl.Series, bool], Mapping[str, pl.Series]] | None = None
    block_size: int | None = None
    id_scope: Literal["file", "trace"] = "file"  # within which block ids match
    covered_by_ids: tuple[str, ...] = ("token_count", "input_tokens")  # a row's first known count must fit
    unknown_models: Collection[str] = coerce.NULL_WORDS
    models_by_file: Mapping[str, str] = field(default_factory=dict)  # the start of a file's name -> its model
    fails_without_output: bool = False  # with no status column, 0 output tokens mark a failure
    rows_are_prompts: bool = False
    with_prompts: Format | None = None  # what a file is instead where it turns out to hold prompts
