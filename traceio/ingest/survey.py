"""Which columns of a source were read, which were not, and what the user should hear of that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from traceio.formats import unread
from traceio.formats.record import Layout
from traceio.ingest.tally import Tally
from traceio.values import coerce

_MAX_NAMES = 500  # keys may be data themselves
_MAX_NOTES = 20


class Survey:
    """`add` each file once it is read."""

    def __init__(self) -> None:
        self._used: dict[str, dict[str, None]] = {}
        self._unread: dict[str, None] = {}
        self._notes: dict[str, None] = {}

    def add(self, layout: Layout, tally: Tally) -> None:
        samples = dict(layout.samples)
        for name, value in tally.examples.items():
            if len(samples) < _MAX_NAMES:
                samples[name] = [] if coerce.is_missing(value) else [value]
        roles = tally.filled | (layout.present - (set() if layout.timed else {"arrival"}))
        if layout.format.fails_without_output:
            roles.add("ok")
        for role, column in unread.used(layout, samples).items():
            self._used.setdefault(role, {})[column] = None
        self._unread |= {unread.spelled(layout, name): None for name in unread.unread(layout, samples)}
        self.tell(layout.format.notes)
        if not layout.read_before:
            self.tell(unread.warnings(layout, samples, roles))

    def tell(self, notes: Iterable[str]) -> None:
        self._notes |= dict.fromkeys(notes)

    def facts(self) -> dict[str, Any]:
        """As fields of `Quality`."""
        used = {role: " or ".join(columns) for role, columns in self._used.items()}
        return {
            "columns": {"used": used, "unread": list(self._unread)[:_MAX_NAMES]},
            "notes": list(self._notes)[:_MAX_NOTES],
        }
