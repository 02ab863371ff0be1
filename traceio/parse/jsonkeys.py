"""The keys and kinds of value that JSON rows have shown, to which the fast parsers hold all later rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from traceio.formats.record import COUNTS, DURATIONS, PROMPTS, TIMES, Layout
from traceio.parse.batch import first_known
from traceio.values import coerce

_NESTED_ROLES = ("parameters", "block_ids", "after")
_MAX_KEYS = 200


class Field(NamedTuple):
    key: str
    name: str  # the key, folded
    role: str | None  # the first that it plays
    raw: bool  # its value stays JSON text
    numeric: bool
    only_null: bool  # its first value must go the plain way, which keeps it as an example


def is_numeric(role: str) -> bool:
    return role in COUNTS or role in DURATIONS or role in TIMES or role == "reuse_percentage"


class Keys:
    """Never changed once it is made, so that parts can share it."""

    def __init__(
        self,
        layout: Layout,
        seen: Mapping[str, bool] | None = None,
        examples: Mapping[str, Any] | None = None,
    ) -> None:
        self.layout = layout
        self._seen = seen or {}  # key -> whether it has held a list or an object
        self.examples = examples or {}
        self.fields = list(self._fields())
        self._places = {field.name: at for at, field in enumerate(self.fields) if field.role}

    def with_rows(self, rows: Sequence[Mapping[str, Any]]) -> Keys:
        """These very keys, if the rows show nothing new."""
        if self.layout.has_prompts or len(self._seen) > _MAX_KEYS:
            return self
        seen, examples, samples = dict(self._seen), dict(self.examples), self.layout.samples
        objects = self._objects()
        for row in rows:
            for key, value in row.items():
                seen[key] = seen.get(key, False) or isinstance(value, list | dict)
                if value is not None and not samples.get(name := coerce.fold(key)) and name not in objects:
                    examples.setdefault(name, value)
        if (seen, len(examples)) == (self._seen, len(self.examples)):
            return self
        return Keys(self.layout, seen, examples)

    def _objects(self) -> set[str]:
        return {
            outer for name in self.layout.names(*self.layout.columns) for outer in coerce.outer_names(name)
        }

    def _fields(self) -> Iterator[Field]:
        layout = self.layout
        roles: dict[str, list[str]] = {}
        for role in layout.columns:
            for name in layout.names(role):
                roles.setdefault(name, []).append(role)
        # Keys left out here are unknown to the fast parsers, so rows that have them go the plain way.
        plain_only = self._objects() | {*layout.names(*PROMPTS, "body")}
        for key, nested in list(self._seen.items())[:_MAX_KEYS]:
            name = coerce.fold(key)
            if name in plain_only or not key.isprintable() or '"' in key or "\\" in key:
                continue
            played = roles.get(name, [])
            whole = [role for role in played if role in _NESTED_ROLES]
            if whole and len(played) > 1:
                continue
            if played:
                plain_only.update([name, *layout.names(*whole)])
            only_null = not layout.samples.get(name) and name not in self.examples
            raw = not only_null and (bool(whole) or (nested and not played))
            yield Field(key, name, next(iter(played), None), raw, any(map(is_numeric, played)), only_null)

    def columns(self, cells: Callable[[int, str], pl.Series]) -> dict[str, pl.Series]:
        """Each role's column, given those of the fields by their place and the role."""
        found = {
            role: [cells(self._places[name], role) for name in names if name in self._places]
            for role, names in self.layout.columns.items()
        }
        return {role: first_known(some) for role, some in found.items() if some}
