"""Which columns of a source were read, which were not, and what the user should hear of that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from traceio.formats import unread
from traceio.formats.record import Layout
from traceio.parse.batch import Batch

_MAX_NAMES = 500  # keys may be data themselves
_MAX_NOTES = 20


class Survey:
    """For each file: `start`, `see` every batch, then `finish`."""

    def __init__(self) -> None:
        self._used: dict[str, dict[str, None]] = {}
        self._unread: dict[str, None] = {}
        self._notes: dict[str, None] = {}

    def start(self, layout: Layout) -> None:
        self._layout, self._samples = layout, dict(layout.samples)
        self._roles = set(layout.present) - (set() if layout.timed else {"arrival"})
        if layout.format.fails_without_output:
            self._roles.add("ok")

    def see(self, batch: Batch) -> None:
        self._roles.update(role for role, column in batch.columns.items() if column.count())
        for name, value in batch.examples.items():
            if not self._samples.get(name) and len(self._samples) < _MAX_NAMES:
                self._samples[name] = [value]

    def finish(self) -> None:
        layout, samples = self._layout, self._samples
        for role, column in unread.used(layout, samples).items():
            self._used.setdefault(role, {})[column] = None
        self._unread |= {unread.spelled(layout, name): None for name in unread.unread(layout, samples)}
        self.tell(layout.format.notes)
        if not layout.read_before:
            self.tell(unread.warnings(layout, samples, self._roles))

    def tell(self, notes: Iterable[str]) -> None:
        self._notes |= dict.fromkeys(notes)

    def facts(self) -> dict[str, Any]:
        """As fields of `Quality`."""
        used = {role: " or ".join(columns) for role, columns in self._used.items()}
        return {
            "columns": {"used": used, "unread": list(self._unread)[:_MAX_NAMES]},
            "notes": list(self._notes)[:_MAX_NOTES],
        }
