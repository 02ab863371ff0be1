"""A part of a source becomes a frame and a tally, with no state shared between parts. Tallies add up.

So parts may be read in any order and in any place. Their tallies, added in file order, give the counts and
the first error of one pass, wherever the cuts lie. Only the checks of the time unit and of the block size
judge a file by its first part.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from traceio.common.errors import TraceError
from traceio.formats.record import Layout
from traceio.ingest.normalise import Normaliser
from traceio.ingest.tally import Tally
from traceio.parse.batch import Parse


class Typed(NamedTuple):
    frame: pl.DataFrame  # `source_row` counts from the part's start. With no request, it has no column
    tally: Tally


@dataclass(frozen=True)
class Partition:
    """A task for a `Runner`. It holds its own input, and opens no file."""

    parse: Parse
    layout: Layout
    name: str  # of the file
    place: str  # what a row's number is called: "line" or "row"
    skip_bad: bool
    first: bool  # of its file

    def __call__(self) -> Typed:
        batch = self.parse()
        tally = Tally(read=len(batch), roles=set(batch.columns), examples=batch.examples)
        tally.filled = {role for role, column in batch.columns.items() if column.count()}
        try:
            frame = Normaliser(self.name, self.layout, self.skip_bad, tally, self.place, self.first)(batch)
        except TraceError as error:
            frame, tally.error = pl.DataFrame(), str(error)
        return Typed(frame, tally)
