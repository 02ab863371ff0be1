"""The account of some rows: a part's, a file's or a source's."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from traceio.formats.doubts import Doubts
from traceio.formats.record import TIMES
from traceio.formats.table import SourceFormat
from traceio.parse.batch import first_examples

MAX_LISTED = 100
TIMELESS = "no arrival time"
NO_STATUS = "missing: taken as ok"
NO_KEY = "no key"


@dataclass
class Tally:
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    no_requests: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)
    spellings: Counter[tuple[str, str]] = field(default_factory=Counter)
    coerced: Counter[tuple[str, str]] = field(default_factory=Counter)
    sources: set[SourceFormat] = field(default_factory=set)  # of rows that were read before
    roles: set[str] = field(default_factory=set)  # for which some row has a key
    filled: set[str] = field(default_factory=set)  # for which some row has a value
    examples: dict[str, Any] = field(default_factory=dict)
    doubted: Doubts = field(default_factory=Counter)
    parents: list[pl.DataFrame] = field(default_factory=list)  # for `Chains`
    cached_past_input: int = 0
    has_block_ids: bool = False
    synthetic: bool = False
    # Of the next two, the first that is not None counts.
    wrong_size: str | None = None  # the error if the block size fails most rows, and "" if it does not
    size_hint: str | None = None  # ends the first row that the block size fails
    error: str | None = None  # at which reading stops

    def add(self, later: Tally) -> None:
        """Take in the tally of the rows that follow."""
        self.read += later.read
        self.parents += later.parents
        self.cached_past_input += later.cached_past_input
        for name in (
            "skipped",
            "no_requests",
            "spellings",
            "coerced",
            "doubted",
            "sources",
            "roles",
            "filled",
        ):
            getattr(self, name).update(getattr(later, name))
        self.examples = first_examples(self.examples, later.examples)
        self.has_block_ids |= later.has_block_ids
        self.synthetic |= later.synthetic
        repeat = "" if self.size_hint is None else later.size_hint or ""
        listed = later.bad_rows[: max(0, MAX_LISTED - len(self.bad_rows))]
        self.bad_rows += [row.removesuffix(repeat) for row in listed]
        for name in ("wrong_size", "size_hint", "error"):
            if getattr(self, name) is None:
                setattr(self, name, getattr(later, name))

    def end_file(self) -> None:
        """A part counts a value as missing whether or not other parts have its key. Now that is known."""
        if "ok" not in self.roles:
            del self.coerced["ok", NO_STATUS]
        for role in TIMES:
            if (count := self.spellings.pop((role, NO_KEY), 0)) and role in self.roles:
                self.spellings[role, "missing"] += count

    def skip_reasons(self) -> dict[str, int]:
        """Bad rows by their first appearance, then the others."""
        bad = sorted(self.skipped.items(), key=lambda item: item[0] == TIMELESS)
        return dict(Counter(dict(bad)) + Counter(self.no_requests_by_count()))

    def no_requests_by_count(self) -> dict[str, int]:
        return dict(sorted(self.no_requests.items(), key=lambda item: (-item[1], item[0])))
