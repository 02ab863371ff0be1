"""Records that are not one request each into batches, by way of their format's `unfold`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from traceio.common.errors import TraceError
from traceio.formats.choice import choose_layout
from traceio.formats.known import Options
from traceio.formats.record import (
    MISSHAPEN,
    BadRow,
    Format,
    Layout,
    NoRequest,
    Reading,
    Records,
    Unfolded,
    misfit,
)
from traceio.parse.batch import HEAD_ROWS, Batch, Parse, from_rows, parsed, reached
from traceio.values import coerce

_PIECE_ROWS = 2_000
_PIECE_ITEMS = 500_000  # characters and block ids
_MAX_HEAD = 200_000
_SWELLING = 8  # every cell is text that will be typed, which takes about this many times its bytes


class _Line(int):
    """A record's line, which carries the columns that the user named through the format's own code."""

    named: dict[str, Any]


def read(
    records: Iterable[tuple[int, Any]],
    format: Format,
    name: str,
    options: Options,
    path: Path | None,
    place: str = "line",
) -> tuple[Layout, Iterator[Parse]]:
    notes = dict.fromkeys(format.notes)  # it grows until the last record is read
    format = dataclasses.replace(format, notes=notes)
    if unused := [role for role in format.settled if role in options.columns]:
        columns = {role: column for role, column in options.columns.items() if role not in unused}
        options = dataclasses.replace(options, columns=columns)
        notes.setdefault(
            f"The mapping of {', '.join(unused)} is not used: a {format.name} log needs none. "
            "--format table takes its lines as they are."
        )
    rows = _rows(iter(records), format, Reading(name, path, vars(options), notes.setdefault), place)
    taken = []
    head: list[Mapping[str, Any]] = []
    for item in rows:
        taken.append(item)
        if isinstance(item[1], Mapping):
            head.append(item[1])
        if len(head) >= HEAD_ROWS or len(taken) >= _MAX_HEAD:
            break
    layout = choose_layout(name, head, options, keys_vary=True, format=format)
    return layout, parsed(_batches(itertools.chain(taken, rows), layout), options.skip_bad)


def _rows(records: Iterator[tuple[int, Any]], format: Format, reading: Reading, place: str) -> Unfolded:
    """What the format makes of the records, and in between those that did not parse."""
    assert format.unfold
    unparsed: deque[tuple[int, BadRow]] = deque()
    line = 0
    mapped = (term for names in reading.options["columns"].values() for term in names.split("+"))
    wanted = set(map(coerce.fold, (*mapped, *reading.options["keep_columns"])))
    objects = {outer for name in wanted for outer in coerce.outer_names(name)}

    def sound() -> Records:
        nonlocal line
        for line, record in records:
            if isinstance(record, BadRow):
                unparsed.append((line, record))
                if not reading.options["skip_bad"]:
                    return
            else:
                if wanted:
                    line = _Line(line)
                    line.named = {k: v for k, v in reached(record, objects).items() if k in wanted}
                yield line, record

    source = sound()
    try:
        for at, row in format.unfold(source, reading):
            while unparsed:
                yield unparsed.popleft()
            yield int(at), {**at.named, **row} if isinstance(at, _Line) and isinstance(row, Mapping) else row
    except TraceError:
        raise
    except MISSHAPEN as error:
        raise TraceError(f"{reading.name}, {place} {line}: {misfit(error)}. Correct or remove it.") from error
    yield from unparsed


def _batches(rows: Unfolded, layout: Layout) -> Iterator[Batch]:
    while True:
        numbers: list[int] = []
        held: list[Mapping[str, Any] | BadRow | NoRequest] = []
        items = 0
        for number, row in itertools.islice(rows, _PIECE_ROWS):
            numbers.append(number)
            held.append(row)
            if isinstance(row, Mapping):
                items += sum(len(value) for value in row.values() if isinstance(value, str | list))
            if items >= _PIECE_ITEMS or isinstance(row, BadRow):
                break
        if not held:
            return
        batch = from_rows(held, numbers, 0, layout)
        size = 64 * len(held) + sum(int(column.estimated_size()) for column in batch.columns.values())
        batch.size = _SWELLING * size
        yield batch
