"""How to read one file: its format, as its first rows and the user's options have settled it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from traceio.formats.record import PROMPTS, Format
from traceio.values import coerce


@dataclass(frozen=True)
class Layout:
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
