"""The records that describe a format and one file of it, and the roles that columns can play."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "token_count",
    "reused_buckets",
    "total_buckets",
    "block_size",
)
# A column of seconds -> the roles that can give it. A time among them counts from the arrival.
SPANS = {
    "latency_s": ("latency_s", "latency_ms", "end"),
    "ttft_s": ("ttft_s", "ttft_ms", "first_token"),
    "think_s": ("think_s", "think_ms"),
}
TIMES = ("arrival", "end", "first_token")
DURATIONS = {  # units in a second
    role: 1000 if role.endswith("_ms") else 1
    for roles in SPANS.values()
    for role in roles
    if role not in TIMES
}
PROMPTS = ("messages", "prompt")
REQUEST_KEYS = (*PROMPTS, "prompt_token_ids")
# What a record of another shape raises in the code that takes it apart.
MISSHAPEN = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError)


class BadRow(ValueError):
    """A row that cannot be used. `reason` names its kind, under which skipped rows are counted."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, str(self))


class NoRequest(NamedTuple):
    """A sound record that is not a generation request. It is counted as skipped, and stops nothing."""

    reason: str


class Skip(NamedTuple):
    """Rows that are no requests, by one column's value in small letters. A row with no value is a request."""

    reason: str
    column: str
    when: Collection[str] = ()
    unless: Collection[str] = ()


class Reading(NamedTuple):
    """What `Format.unfold` may know beside the records."""

    name: str
    path: Path | None  # None for a frame
    options: Mapping[str, Any]  # the fields of `Options`
    tell: Callable[[str], None]  # adds to the format's `notes`; a repeat adds nothing


Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line
Unfolded = Iterator[tuple[int, Mapping[str, Any] | NoRequest | BadRow]]


class Cells(Protocol):
    """A batch's columns by name. A value of the wrong kind makes its row a bad one."""

    def text(self, name: str) -> pl.Series: ...
    def number(self, name: str) -> pl.Series: ...
    def count(self, name: str) -> pl.Series: ...


class Derived(NamedTuple):
    """A role's values as a function of each row's own cells. Where it gives null, its plain names count."""

    names: str
    compute: Callable[[Cells], pl.Series]


@dataclass(frozen=True)
class Format:
    """All that the reader knows of a format. Column names are as `coerce.fold` gives them."""

    name: str
    # A file is of this format if its first rows meet all terms of any one entry. A term is a column's name,
    # `!name` for one that must be absent, or `name=a|b` for a value, in small letters, that some row has.
    marks: tuple[str, ...]
    # Role -> names, the likeliest first. A dot reaches into an object, `a+b` adds up, and "" reads none.
    columns: Mapping[str, str]
    # A file must have a role of each entry. Unless "arrival" is an entry, it may come with no times.
    needs: tuple[str, ...] = ("arrival", "input_tokens", "output_tokens block_ids")
    time_unit: str | None = None
    # From a batch's arrivals in ns, and whether it starts the file: doubt -> the rows that raise it.
    doubt_time_unit: Callable[[pl.Series, bool], Mapping[str, pl.Series]] | None = None
    block_size: int | None = None
    id_scope: Literal["file", "session", "trace"] = "file"  # within which block ids match
    covered_by_ids: tuple[str, ...] = ("token_count", "input_tokens")  # a row's first known count must fit
    unknown_models: Collection[str] = coerce.NULL_WORDS
    models_are_ids: bool = False  # such as UUIDs, which elsewhere are masked as keys
    models_by_file: Mapping[str, str] = field(default_factory=dict)  # the start of a file's name -> its model
    fails_without_output: bool = False  # with no status column, 0 output tokens mark a failure
    rows_are_prompts: bool = False
    common_clock: bool = True  # false where each session counts from its own start
    turns_wait: bool = True  # whether a replay follows the links unless it is told otherwise
    with_prompts: Format | None = None  # what a file is instead where it turns out to hold prompts
    derived: Mapping[str, Derived] = field(default_factory=dict)  # by role
    # The derived `session` and `after` are a row's id and its parent's, which are followed up in the end.
    chained: bool = False
    skips: tuple[Skip, ...] = ()  # a row counts under the first that it meets
    # From the first records, by folded name: the format as this file has it, or None if it is not of it.
    refine: Callable[[Format, Sequence[Mapping[str, Any]]], Format | None] | None = None
    # From a file's records to flat rows, of which `columns` then speaks. All it yields counts as rows read.
    unfold: Callable[[Records, Reading], Unfolded] | None = None
    settled: tuple[str, ...] = ()  # roles that `unfold` works out from several records, so none can be mapped
    recorder: str = ""  # the column that names who logged a row, where several may log one call
    companions: tuple[str, ...] = ()  # names of files that lie beside it, and are no parts of the trace
    notes: Collection[str] = ()  # told on every read, such as which of two meanings was taken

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
    sums: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # role -> the names of each sum
    derived: Mapping[str, Derived] = field(default_factory=dict)
    empty: bool = False  # the first records gave no request, so nothing above is settled
    samples: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # every column's first values
    declined: frozenset[str] = frozenset()  # the roles that the user has mapped, if only to nothing
    kept: Sequence[str] = ()  # further columns that the trace is to have, as the user names them

    def names(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.columns.get(role, ())]

    def spelled(self, role: str) -> str:
        seen = [self.spellings[name] for name in self.names(role) if name in self.spellings]
        return " or ".join(seen) or next(iter(self.names(role)), role)

    @property
    def watched(self) -> set[str]:
        return {role for role in self.columns if role.startswith(watched_role())}

    @property
    def has_prompts(self) -> bool:
        return self.format.rows_are_prompts or not self.present.isdisjoint((*PROMPTS, "body"))


def helper(name: str) -> str:
    """The role under which a batch holds a column that a sum, a derived role or a skip rule needs."""
    return f"={name}"


def kept_role(name: str) -> str:
    """The role of a column that is kept as it is, and its name until the rows are sorted."""
    return f"+{name}"


def watched_role(*words: str) -> str:
    """The role of a column that is only looked at, or with no words the start of all such roles."""
    return "?" + " ".join(words)


def each(take_apart: Callable[[dict[str, Any]], Iterable[Any]]) -> Callable[[Records, Reading], Unfolded]:
    """An `unfold` for records that stand alone. One of another shape is a bad row, which can be skipped."""

    def unfold(records: Records, reading: Reading) -> Unfolded:
        for line, record in records:
            try:
                rows = list(take_apart(record))
            except BadRow as fault:
                rows = [BadRow(fault.reason, str(fault))]
            except MISSHAPEN as error:
                rows = [BadRow("not of the format", misfit(error))]
            yield from ((line, row) for row in rows)

    return unfold


def misfit(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the record has no {error}"
    return f"the record holds a value of the wrong kind ({str(error)[:80]})"


def flatten(row: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """A row's values by folded name, with those of inner objects under dotted names too."""
    flat = {}
    for key, value in row.items():
        name = coerce.fold(str(key))
        flat[name] = value
        if isinstance(value, str) and value.startswith("{"):  # as a table holds an object
            value = coerce.structure(value)
        if depth and isinstance(value, dict):
            flat |= {f"{name}.{inner}": item for inner, item in flatten(value, depth - 1).items()}
    return flat
