"""The keys and kinds of value that JSON rows have shown, to which the fast parsers hold all later rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from traceio.formats.record import COUNTS, DURATIONS, PROMPTS, TIMES, Layout
from traceio.parse.batch import examples_of, first_examples, first_known, reached
from traceio.values import coerce

_NESTED_ROLES = ("parameters", "block_ids", "after")
_MAX_KEYS = 200

_Path = tuple[str, ...]  # the keys that lead to a value


class Field(NamedTuple):
    key: str
    parent: int | None  # the field that holds it, unless the row does
    name: str  # the keys that lead to it, folded and joined by dots
    role: str | None = None  # the first that it plays
    is_object: bool = False  # roles reach into it
    raw: bool = False  # its value stays JSON text
    numeric: bool = False
    only_null: bool = False  # a value must go the plain way, which keeps the first as an example


def is_numeric(role: str) -> bool:
    return role in COUNTS or role in DURATIONS or role in TIMES or role == "reuse_percentage"


class Keys:
    """Never changed once it is made, so that parts can share it."""

    def __init__(
        self,
        layout: Layout,
        seen: Mapping[_Path, bool] | None = None,
        examples: Mapping[str, Any] | None = None,
    ) -> None:
        self.layout = layout
        self._seen = seen or {}  # whether each has held a list or an object
        self.examples = examples or {}
        self._objects = {
            outer for name in layout.names(*layout.columns) for outer in coerce.outer_names(name)
        }
        self.fields = self._fields()
        self._places = {field.name: at for at, field in enumerate(self.fields) if field.role}

    def with_rows(self, rows: Sequence[Mapping[str, Any]]) -> Keys:
        """These very keys, if the rows show nothing new."""
        if self.layout.has_prompts or len(self._seen) > _MAX_KEYS:
            return self
        seen, samples = dict(self._seen), self.layout.samples
        for row in rows:
            self._see(row, (), "", seen)
        examples = first_examples(
            self.examples, examples_of([reached(row, self._objects) for row in rows], self._objects, samples)
        )
        if (seen, len(examples)) == (self._seen, len(self.examples)):
            return self
        return Keys(self.layout, seen, examples)

    def _see(self, row: Mapping[str, Any], path: _Path, prefix: str, seen: dict[_Path, bool]) -> None:
        for key, value in row.items():
            inner = (*path, key)
            seen[inner] = seen.get(inner, False) or isinstance(value, list | dict)
            if isinstance(value, dict) and (name := prefix + coerce.fold(key)) in self._objects:
                self._see(value, inner, f"{name}.", seen)

    def _fields(self) -> list[Field]:
        layout = self.layout
        roles: dict[str, list[str]] = {}
        for role in layout.columns:
            for name in layout.names(role):
                roles.setdefault(name, []).append(role)
        # Keys left out here are unknown to the fast parsers, so rows that have them go the plain way.
        plain_only = set(layout.names(*PROMPTS, "body"))
        fields: list[Field] = []
        objects: dict[_Path, int | None] = {(): None}
        for path, nested in list(self._seen.items())[:_MAX_KEYS]:
            key, name = path[-1], ".".join(map(coerce.fold, path))
            if name in plain_only or path[:-1] not in objects or not key.isprintable() or {*key} & {*'"\\'}:
                continue
            field, played = Field(key, objects[path[:-1]], name), roles.get(name, [])
            whole = [role for role in played if role in _NESTED_ROLES]
            if whole and len(played) > 1:
                continue
            if played or name in self._objects:
                plain_only.update([name, *layout.names(*whole)])
            if name in self._objects and not played:
                objects[path] = len(fields)
                fields.append(field._replace(is_object=True))
                continue
            only_null = name in self._objects or not (layout.samples.get(name) or name in self.examples)
            raw = not only_null and (bool(whole) or (nested and not played))
            first, numeric = next(iter(played), None), any(map(is_numeric, played))
            fields.append(field._replace(role=first, raw=raw, numeric=numeric, only_null=only_null))
        return fields

    def columns(self, cells: Callable[[int, str], pl.Series]) -> dict[str, pl.Series]:
        """Each role's column, given those of the fields by their place and the role."""
        found = {
            role: [cells(self._places[name], role) for name in names if name in self._places]
            for role, names in self.layout.columns.items()
        }
        return {role: first_known(some) for role, some in found.items() if some}
