"""The rows of a `Trace` themselves, when they come back as a frame or a file."""

from __future__ import annotations

import re
from typing import NamedTuple

MARKS = frozenset({"source_row", "source_file", "arrival"})
COLUMNS = {"earlier_row": "source_row", "earlier_file": "source_file"}

_SPELLING = re.compile(r"([^,]+)(?:, blocks of ([1-9][0-9]{0,9}))?(, no times)?(, no status)?(, derived)?")


class SourceFormat(NamedTuple):
    """What rows cannot show of their source. A frame has no metadata, so this is a column of text."""

    name: str
    block_size: int | None
    timed: bool
    records_failures: bool
    derived: bool = False

    def __str__(self) -> str:
        blocks = f", blocks of {self.block_size}" if self.block_size else ""
        lacks = ("" if self.timed else ", no times") + ("" if self.records_failures else ", no status")
        return self.name + blocks + lacks + (", derived" if self.derived else "")

    @classmethod
    def parse(cls, text: object) -> SourceFormat | None:
        if not isinstance(text, str) or not (parts := _SPELLING.fullmatch(text)):
            return None
        return cls(parts[1], int(parts[2]) if parts[2] else None, not parts[3], not parts[4], bool(parts[5]))
