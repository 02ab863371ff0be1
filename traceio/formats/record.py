"""The records that describe a format and one file of it, and the roles that columns can play."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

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

    def model_of(self, file_name: str) -> str | None:
        name = coerce.fold(file_name)
        return next((model for start, model in self.models_by_file.items() if name.startswith(start)), None)


@dataclass(frozen=True)
class Layout:
    """How to read one file: its format, as its first rows and the user's options have settled it."""

    format: Format
    # Role -> folded names, of which a row's first that is not null counts. A dot reaches into an object.
    columns: Mapping[str, Sequence[str]]
    present: frozenset[str] = frozenset()  # the roles seen in the first rows
    time_unit: str | None = None  # None where times are dates
    end_unit: str | None = None
    unit_assumed: bool = False  # the unit is the format's, and the user has confirmed neither
    block_size: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    model: str | None = None
    timed: bool = True
    read_before: bool = False  # the rows are those of a `Trace`, and say what their source was
    spellings: Mapping[str, str] = field(default_factory=dict)  # folded name -> as the file has it
    awaited: Mapping[str, str] = field(default_factory=dict)  # role -> the error, if no later row has it

    def names(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.columns.get(role, ())]

    def spelled(self, role: str) -> str:
        seen = [self.spellings[name] for name in self.names(role) if name in self.spellings]
        return " or ".join(seen) or self.columns[role][0]

    @property
    def has_prompts(self) -> bool:
        return self.format.rows_are_prompts or not self.present.isdisjoint((*PROMPTS, "body"))


def flatten(row: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """A row's values by folded name, with those of inner objects under dotted names too."""
    flat = {}
    for key, value in row.items():
        name = coerce.fold(str(key))
        flat[name] = value
        if depth and isinstance(value, dict):
            flat |= {f"{name}.{inner}": item for inner, item in flatten(value, depth - 1).items()}
    return flat
