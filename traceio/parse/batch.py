"""Rows on their way from a parser to the typed table."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import polars as pl

from traceio.common import workers
from traceio.common.errors import TraceError
from traceio.formats.record import PROMPTS, REQUEST_KEYS, BadRow, Layout, NoRequest
from traceio.values import coerce

HEAD_ROWS = 200  # the rows from which a file's layout is decided
BATCH_BYTES = 16 << 20  # of a part
_MAX_EXAMPLES = 500

Item = TypeVar("Item")


@dataclass
class Batch:
    """Columns by role, not yet coerced: each is of one plain type, or else text as `coerce.text` gives it."""

    columns: dict[str, pl.Series]
    lines: pl.Series  # each row's line in the file
    size: int  # about how many bytes the rows took
    faults: dict[int, BadRow] = field(default_factory=dict)  # rows that did not parse; they are all null
    passed: dict[int, str] = field(default_factory=dict)  # rows that are no requests, and why
    examples: dict[str, Any] = field(default_factory=dict)  # the first value of each key with no samples
    compiled: bool = False  # numba is loaded, so that more kernels cost little

    def __len__(self) -> int:
        return len(self.lines)


Parse = Callable[[], Batch]  # the parsing that is left to do for one part


def from_rows(
    records: Sequence[Mapping[str, Any] | BadRow | NoRequest],
    numbers: Sequence[int],
    size: int,
    layout: Layout,
) -> Batch:
    """The plain way to a batch, which takes any value under any spelling of a key."""
    faults = {at: row for at, row in enumerate(records) if isinstance(row, BadRow)}
    passed = {at: row.reason for at, row in enumerate(records) if isinstance(row, NoRequest)}
    rows = [{} if isinstance(row, BadRow | NoRequest) else row for row in records]
    wanted = layout.names(*layout.columns)
    objects = {outer for name in wanted for outer in coerce.outer_names(name)}
    flat = [reached(row, objects) for row in rows]
    keys = set().union(*flat)
    columns = {}
    for role in layout.columns:
        found = [name for name in layout.names(role) if name in keys]
        if found and role not in (*PROMPTS, "body"):
            texts = ([coerce.text(row.get(name)) for row in flat] for name in found)
            columns[role] = first_known([pl.Series(role, values, pl.String) for values in texts])
    if layout.has_prompts or keys.intersection(layout.names(*PROMPTS, "body")):
        bodies = (_request(row, named, layout) for row, named in zip(rows, flat, strict=True))
        columns["body"] = pl.Series("body", list(bodies), pl.String)
    examples = examples_of(flat, objects, layout.samples)
    return Batch(columns, pl.Series(numbers, dtype=pl.Int64), size, faults, passed, examples)


def examples_of(
    flat: Sequence[Mapping[str, Any]], objects: Container[str], samples: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """The first value of each name that has no samples, in the order of their rows."""
    examples: dict[str, Any] = {}
    new = {name for name in set().union(*flat) if name not in objects and not samples.get(name)}
    for row in flat:
        if not new.isdisjoint(row) and len(examples) < _MAX_EXAMPLES:
            found = [name for name in row if name in new and row[name] is not None]
            examples |= {name: row[name] for name in found}
            new.difference_update(found)
    return examples


def first_examples(*examples: Mapping[str, Any]) -> dict[str, Any]:
    first: dict[str, Any] = {}
    for name, value in itertools.chain.from_iterable(some.items() for some in examples):
        if len(first) < _MAX_EXAMPLES:
            first.setdefault(name, value)
    return first


def reached(row: Mapping[str, Any], objects: Container[str], prefix: str = "") -> dict[str, Any]:
    """A row's values by folded name, and those inside these objects, which a table may hold as text."""
    flat = {}
    for key, value in row.items():
        flat[name := prefix + coerce.fold(str(key))] = value
        if name in objects and isinstance(inner := coerce.structure(value), dict):
            flat |= reached(inner, objects, f"{name}.")
    return flat


def first_known(columns: Sequence[pl.Series]) -> pl.Series:
    """For each row, the first value that is not null."""
    columns = [column for column in columns if column.count()] or columns[:1]
    if len(columns) == 1 or not columns[0].has_nulls():
        return columns[0]
    if len({column.dtype for column in columns}) > 1:
        columns = list(map(as_text, columns))
    return pl.select(pl.coalesce(columns)).to_series()


def as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype == pl.Object:
        return pl.Series(list(map(coerce.text, column.to_list())), dtype=pl.String)
    return column.cast(pl.String)


def _request(row: Mapping[str, Any], flat: Mapping[str, Any], layout: Layout) -> str | None:
    """The row's request as JSON text: its `body` if it has one, as in a batch file, else the row itself."""
    body = coerce.structure(next(map(flat.get, layout.names("body")), None))
    source = body if isinstance(body, dict) else row
    request = {coerce.fold(k) if coerce.fold(k) in REQUEST_KEYS else k: v for k, v in source.items()}
    for role in PROMPTS:
        for name in layout.names(role):
            if name not in REQUEST_KEYS and flat.get(name) is not None:
                request = {k: v for k, v in request.items() if coerce.fold(k) != name} | {role: flat[name]}
    for key in ("messages", "prompt_token_ids"):
        if key in request:
            request[key] = coerce.structure(request[key])
    if all(request.get(key) in (None, {}) for key in REQUEST_KEYS):
        return None
    text = coerce.text(request) or ""
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def cut(
    items: Iterable[Item], size: Callable[[Item], int], last: Callable[[Item], bool] = lambda _: False
) -> Iterator[list[Item]]:
    """The items in parts that are large enough for work on columns to pay."""
    held: list[Item] = []
    total = 0
    try:
        for item in items:
            workers.check()
            held.append(item)
            total += size(item)
            if last(item):
                break
            if total >= BATCH_BYTES:
                yield held
                held, total = [], 0
    except TraceError:
        if held:  # an error in an earlier row comes first
            yield held
        raise
    if held:
        yield held


def parsed(pieces: Iterable[Batch], skip_bad: bool) -> Iterator[Parse]:
    """The parts of a source that can only be parsed from its start on."""
    for held in cut(pieces, lambda piece: piece.size, lambda piece: bool(piece.faults) and not skip_bad):
        yield partial(join, held)


def gather(pieces: Iterable[Batch], skip_bad: bool) -> Batch:
    """Parse one part, up to the piece at which reading will stop."""
    held = []
    for piece in pieces:
        workers.check()
        held.append(piece)
        if piece.faults and not skip_bad:
            break
    return join(held)


def join(pieces: Sequence[Batch]) -> Batch:
    if not pieces:
        return Batch({}, pl.Series([], dtype=pl.Int64), 0)
    faults: dict[int, BadRow] = {}
    passed: dict[int, str] = {}
    start = 0
    for piece in pieces:
        passed |= {start + row: reason for row, reason in piece.passed.items()}
        faults |= {start + row: fault for row, fault in piece.faults.items()}
        start += len(piece)
    frames = (pl.DataFrame({**piece.columns, "line": piece.lines}) for piece in pieces)
    columns = pl.concat(frames, how="diagonal_relaxed").to_dict()
    examples = first_examples(*(piece.examples for piece in pieces))
    return Batch(columns, columns.pop("line"), sum(piece.size for piece in pieces), faults, passed, examples)
