"""From a file's first rows to its layout: the format, the column behind each role, and the units."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from traceio.common.display import mask_model
from traceio.common.errors import TraceError
from traceio.formats import doubts, own, table, unread
from traceio.formats.known import FORMATS, Options, recognise
from traceio.formats.record import (
    COUNTS,
    DURATIONS,
    PROMPTS,
    REQUEST_KEYS,
    SPANS,
    TIMES,
    Format,
    Layout,
    flatten,
    helper,
    kept_role,
)
from traceio.values import coerce

_SAMPLES = 50
_ONE_NAME = ("arrival", *PROMPTS, "body")  # the first rows settle these: a name may carry the time unit


class _Head:
    """A file's first rows, by folded name."""

    def __init__(self, file: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self.file, self.rows = file, [flatten(row) for row in rows]
        self.names = dict.fromkeys(name for row in self.rows for name in row)
        self.spellings = {name: key for row in rows for name, key in _spellings(row)}

    def first_of(self, names: Sequence[str]) -> str:
        return next(filter(self.has, names), names[0])

    def terms(self, name: str) -> list[str]:
        """The columns that `a+b` adds up, unless one column has that very name."""
        return [name] if name in self.names else [term.strip("_") for term in name.split("+")]

    def has(self, name: str) -> bool:
        return self.terms(name)[0] in self.names

    def values(self, *names: str | None) -> list[Any]:
        cells = (row.get(name) for name in names if name and name in self.names for row in self.rows)
        return [cell for cell in cells if not coerce.is_missing(cell)]

    def proven(self, proof: Callable[[str], str | None], *names: str | None) -> str | None:
        """What the columns' text shows, unless it shows two things."""
        found = {proof(value) for value in self.values(*names) if isinstance(value, str)} - {None}
        return found.pop() if len(found) == 1 else None

    def samples(self) -> dict[str, list[Any]]:
        """Each column's first values."""
        return {name: [_brief(v) for v in self.values(name)[:_SAMPLES]] for name in list(self.names)[:500]}

    def listed(self) -> str:
        shown = [mask_model(self.spellings.get(name, name))[:40] for name in list(self.names)[:20]]
        return ", ".join(shown) + (", ..." if len(self.names) > 20 else "")


def _brief(value: Any) -> Any:
    return "an object" if isinstance(value, dict) and value else value


def _spellings(row: Mapping[str, Any], depth: int = 4) -> Iterator[tuple[str, str]]:
    for key, value in row.items():
        name, key = coerce.fold(str(key)), str(key).strip()
        yield name, key
        if depth and isinstance(value, dict):
            yield from (
                (f"{name}.{inner}", f"{key}.{as_is}") for inner, as_is in _spellings(value, depth - 1)
            )


def choose_format(rows: Sequence[Mapping[str, Any]], options: Options) -> Format | None:
    return _format_of(_Head("", rows), options)


def _format_of(head: _Head, options: Options) -> Format | None:
    if _source_format(head, options):
        return own.TABLE
    if not options.format:
        return recognise(head.names, options, head.rows)
    format = FORMATS[options.format]
    return (format.refine and format.refine(format, head.rows)) or format


def choose_layout(
    name: str,
    rows: Sequence[Mapping[str, Any]],
    options: Options,
    keys_vary: bool = False,
    format: Format | None = None,
) -> Layout:
    """Decide from a file's first rows how to read all of it. With `keys_vary`, later rows may have more."""
    head = _Head(name, rows)
    if format and not rows:
        return Layout(format, {}, empty=True)
    format = format or _format_of(head, options)
    if format is None and not options.columns:
        raise TraceError(f"{name}: no known format has the columns {head.listed()}. {_mapping_advice(head)}")
    format = format or own.TABLE
    source = _source_format(head, options)
    if source:
        format = _as_table(FORMATS.get(source.name, own.TABLE), source)
    synonyms = _names(format, head, options)
    if head.names.keys() >= table.MARKS:
        synonyms |= {role: [name] for role, name in table.COLUMNS.items()}
    if source:
        always = ("source_format", "body", *coerce.PARAMETERS)
        synonyms = {role: [role] for role in always if role not in options.columns} | synonyms
        if not source.timed and "arrival" not in options.columns:
            del synonyms["arrival"]
    if format.id_scope == "session" and "id_scope" not in options.columns and "session" in synonyms:
        synonyms["id_scope"] = synonyms["session"]
    columns = {role: head.first_of(names) for role, names in synonyms.items()}
    present = frozenset(role for role, column in columns.items() if head.has(column))
    derived = {role: rule for role, rule in format.derived.items() if role not in _overridden(options)}
    present |= {role for role, rule in derived.items() if any(map(head.has, rule.names.split()))}
    sums = {
        role: [head.terms(n) for n in names if len(head.terms(n)) > 1] for role, names in synonyms.items()
    }
    sums = {role: some for role, some in sums.items() if some}
    if odd := sums.keys() - {*COUNTS, *DURATIONS}:
        raise TraceError(f"{name}: only counts and durations add up. Give --column {min(odd)}=NAME one name.")
    helpers = [term for some in sums.values() for terms in some for term in terms]
    helpers += [term for rule in derived.values() for term in rule.names.split()]
    helpers += [skip.column for skip in format.skips]
    synonyms = {role: [n for n in names if len(head.terms(n)) == 1] for role, names in synonyms.items()}
    synonyms |= {helper(term): [term] for term in helpers}
    if source and not source.block_size and not head.values(columns.get("block_ids")):
        present -= {"block_ids"}
    if format.with_prompts and present.intersection(PROMPTS) and not options.format:
        format = format.with_prompts
    lengths_only = "arrival" not in present and "input_tokens" in present
    if format is own.TABLE and lengths_only:
        format = dataclasses.replace(format, needs=())
    needed = [roles[0] for roles in map(str.split, format.needs) if present.isdisjoint(roles)]
    awaited = {}
    for role in sums.keys() & options.columns.keys():
        for term in filter(lambda term: term not in head.names, sums[role][0]):
            awaited[helper(term)] = f"{name} has no column {term!r}, only {head.listed()}."
            if not keys_vary:
                raise TraceError(awaited[helper(term)])
    unseen = [role for role, column in options.columns.items() if column and role not in {*present, *sums}]
    for role in unseen + needed:
        wanted = options.columns.get(role) or columns.get(role, role)
        awaited[role] = f"{name} has no column {wanted!r}, only {head.listed()}. Give --column {role}=NAME."
        if not keys_vary or role in (*needed, *_ONE_NAME):
            raise TraceError(awaited[role])
    for column in options.keep_columns:
        synonyms[kept_role(column)] = [coerce.fold(column)]
        if coerce.fold(column) not in head.names:
            awaited[kept_role(column)] = f"{name} has no column {column!r} to keep, only {head.listed()}."
            if not keys_vary:
                raise TraceError(awaited[kept_role(column)])
    # A format's unit holds for its own time column, not for one that the user maps.
    usual_unit = None if "arrival" in options.columns and not options.format else format.time_unit
    unit, end_unit = _time_units(head, columns, options.time_unit, usual_unit)
    sizes = [n for n in map(coerce.integer, head.values(columns.get("block_size"))) if n and n > 0]
    layout = Layout(
        format,
        synonyms,
        present,
        time_unit=unit,
        end_unit=end_unit,
        unit_assumed=bool(unit and usual_unit and not options.time_unit and not options.format),
        block_size=options.block_size or max(sizes, key=sizes.count, default=format.block_size),
        decimal=options.decimal
        or head.proven(coerce.decimal_mark, *map(columns.get, (*COUNTS, *TIMES, *DURATIONS, "max_tokens"))),
        date_order=options.date_order or head.proven(coerce.proven_date_order, *map(columns.get, TIMES)),
        spellings=head.spellings,
        awaited=awaited,
        model=format.model_of(Path(name).name),
        timed="arrival" in format.needs or "arrival" in derived or bool(head.values(columns.get("arrival"))),
        read_before=source is not None,
        sums=sums,
        derived=derived,
        samples=head.samples(),
        declined=frozenset(options.columns),
        kept=options.keep_columns,
    )
    return dataclasses.replace(layout, columns=synonyms | doubts.watched(layout, head.names))


def _mapping_advice(head: _Head) -> str:
    samples = {head.spellings.get(name, name): values for name, values in head.samples().items()}
    hints = [hint for hint in unread.first_mapping(samples) if mask_model(hint.column) == hint.column]
    sure = " ".join(hint.options for hint in hints if not hint.otherwise or hint.what == "a time")
    advice = "Map your own with --column arrival=NAME --column input_tokens=NAME --column output_tokens=NAME."
    return f"{advice} By their names: {sure}" if "arrival=" in sure or "input_tokens=" in sure else advice


def _source_format(head: _Head, options: Options) -> table.SourceFormat | None:
    """What the rows say that they were read from, if they are those of a `Trace`."""
    if options.format not in (None, own.TABLE.name) or "arrival" not in head.names:
        return None
    stated = filter(None, map(table.SourceFormat.parse, head.values("source_format")))
    if (source := next((source for source in stated if source.name in FORMATS), None)) is None:
        return None
    if not source.timed and any(map(_is_a_time, head.values("arrival"))):
        return source._replace(timed=True)  # the user has given them times since
    return source


def _is_a_time(value: Any) -> bool:
    """Whether it is other than the epoch, which stands for no time."""
    return not re.match(
        r"0(?:\.0*)?(?:( elapsed)? ticks)?$|1970-01-01(?:.00:00:00(?:\.0+)?(?:Z|\+00:?00)?)?$", str(value)
    )


def _as_table(format: Format, source: table.SourceFormat) -> Format:
    """The format's rules for values, under the table's own columns and units."""
    return dataclasses.replace(
        own.TABLE,
        name=format.name,
        needs=(),
        block_size=source.block_size,
        covered_by_ids=format.covered_by_ids,
        unknown_models=format.unknown_models,
        with_prompts=None,
        notes=format.notes,
    )


def _names(format: Format, head: _Head, options: Options) -> dict[str, list[str]]:
    """Each role's names: the format's, then those of a user's log, which may only look like the format."""
    mapped = {role: coerce.fold(column) for role, column in options.columns.items()}
    batch_file = "custom_id" in head.names and "body" in head.names
    columns: dict[str, list[str]] = {}
    for role in {**format.columns, **own.COLUMNS}:
        spellings = format.columns.get(role, "")
        if format.columns.get(role) == "":
            columns[role] = []
            continue
        if role != "arrival":
            spellings += " " + own.COLUMNS.get(role, "")
        choices = list(dict.fromkeys(spellings.split()))
        if format.columns is own.COLUMNS or role not in format.columns:
            choices = [c for c in choices if not own.means_another_thing(c, head.values(c))]
            if "duration_ms" in choices and head.values(*own.COLUMNS["end"].split()):
                choices.remove("duration_ms")  # it may be that of a part, such as the model's
        if batch_file and role in ("model", *coerce.PARAMETERS):
            choices += [f"body.{choice}" for choice in choices]
        if role in _ONE_NAME and choices:
            choices = [head.first_of(choices)]
        columns[role] = [c for c in choices if c not in mapped.values() or role in ("session", "user")]
    for role in PROMPTS:
        if not format.rows_are_prompts and own.are_stand_ins(head.values(*columns[role])):
            columns[role] = []
    # A log's own `body` may be anything, so it counts only where it looks like a request.
    bodies = map(coerce.structure, head.values("body"))
    stated = batch_file or (format.unfold and format.columns.get("body"))
    if not (stated or any(isinstance(body, dict) and body.keys() & REQUEST_KEYS for body in bodies)):
        columns.pop("body", None)
    if head.names.keys() & columns["parameters"]:
        columns = {role: found for role, found in columns.items() if role not in coerce.PARAMETERS}
    columns = {role: found for role, found in columns.items() if role not in _overridden(options)}
    columns |= {role: [column] if column else [] for role, column in mapped.items()}
    return {role: found for role, found in columns.items() if found}


def _overridden(options: Options) -> set[str]:
    """The roles that the user maps, and those that would give the same column."""
    rivals = (roles for roles in SPANS.values() if not options.columns.keys().isdisjoint(roles))
    return set(options.columns).union(*rivals)


def _time_units(
    head: _Head, columns: dict[str, str], given: str | None, usual: str | None
) -> tuple[str | None, str | None]:
    """The units of the arrival and of the end. None where times are dates."""
    arrival, end = columns.get("arrival", ""), columns.get("end", "")
    times = head.values(arrival)
    numbers = _numeric_times(times)
    if times and not numbers:
        return None, None
    unit = given or (coerce.named_unit(arrival) if numbers else None) or usual
    if numbers and unit is None:
        guess = coerce.epoch_unit(numbers[0])
        remedy = (
            f"As a Unix time, --time-unit {guess} fits." if guess else "Give --time-unit s, ms, us or ns."
        )
        raise TraceError(
            f"{head.file}: {head.spellings.get(arrival, arrival)} holds numbers such as {numbers[0]:.15g}, "
            f"in no stated unit. {remedy}"
        )
    if unit and coerce.named_unit(end) not in (None, coerce.named_unit(arrival)):
        return unit, coerce.named_unit(end)
    return unit, unit


def _numeric_times(times: Sequence[Any]) -> list[float]:
    """The times as numbers, if most of them are. One odd value must not decide for the file."""
    numbers = []
    for value in times:
        try:
            numbers.append(float(coerce.quantity(value, ".") or 0))
        except ValueError:
            continue
    return numbers if 2 * len(numbers) >= len(times) else []
