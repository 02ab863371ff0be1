"""The selected requests of a source that is read in place, as tasks that share nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import polars as pl

from traceio import stored
from traceio.common import cache
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.workers import Runner
from traceio.formats.record import kept_role
from traceio.inplace.part import RowGroups

Result = TypeVar("Result")
Frames = Iterator[pl.DataFrame]

COPIES = pl.Schema({"source_row": pl.Int64(), "copy_of": pl.Int64()})


class Extent(NamedTuple):
    """What the first pass learnt of a part that holds requests."""

    first: int  # arrival, in ns
    last: int
    source_file: int
    has_bad_rows: bool


@dataclass(frozen=True, eq=False)
class ScanPart:
    """A part, with all that it takes to give its rows as the stored copy would."""

    part: RowGroups
    extent: Extent
    copies: pl.DataFrame

    def frames(self, columns: Collection[str], keep: Sequence[pl.Expr], duplicates: bool) -> Frames:
        kept = {kept_role(name): name for name in self.part.file.layout.kept}
        names = {"arrival", *columns, *(name for test in keep for name in test.meta.root_names())}
        schema = {name: kind for name, kind in stored.CACHE_SCHEMA.items() if name in names}
        schema |= {role: pl.String() for role, name in kept.items() if name in names}
        for frame, tally in self.part.slices(schema, self.extent.has_bad_rows):
            if tally.error:
                raise TraceError(tally.error)
            if not len(frame):
                continue
            if len(self.copies):
                frame = frame.join(self.copies, "source_row", "left", maintain_order="left")
                frame = frame if duplicates else frame.filter(pl.col("copy_of").is_null())
            if "source_file" in schema:
                frame = frame.with_columns(source_file=pl.lit(self.extent.source_file, pl.Int32))
            if "id" in schema:
                own = [pl.col("id").cast(pl.String)] if "id" in frame else []
                frame = frame.with_columns(id=pl.coalesce(*own, pl.col("source_row").cast(pl.String)))
            if schema.items() <= frame.schema.items():
                frame = frame[list(schema)]  # which plans no query
            else:
                frame = frame.match_to_schema(schema, missing_columns="insert", extra_columns="ignore")
            frame = frame.rename(kept, strict=False) if kept else frame
            yield frame.filter(keep) if keep else frame


@dataclass(frozen=True, eq=False)
class RowScan:
    name: str
    parts: Sequence[RowGroups]  # all of the source, whatever the selection
    shares: Sequence[ScanPart]
    run: Runner
    filled: frozenset[str]  # the columns that may hold a value
    kept: tuple[str, ...] = ()
    keep: tuple[pl.Expr, ...] = ()  # the selection
    duplicates: bool = False  # whether they are kept

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema({**stored.CACHE_SCHEMA, **dict.fromkeys(self.kept, pl.String())})

    def surely_holds(self, column: str) -> bool:
        """Whether the first pass has seen a value in a row that is still there. It does not count labels."""
        all_rows = not self.keep and (self.duplicates or not any(len(s.copies) for s in self.shares))
        return all_rows and column in self.filled and self.schema[column].is_numeric()

    def between(self, start: int | None, end: int | None) -> RowScan:
        """The requests that arrive from `start` and before `end`. Parts with none are never opened."""
        shares, keep, arrival = self.shares, self.keep, pl.col("arrival").to_physical()
        if start is not None:
            shares, keep = [s for s in shares if s.extent.last >= start], (*keep, arrival >= start)
        if end is not None:
            shares, keep = [s for s in shares if s.extent.first < end], (*keep, arrival < end)
        return replace(self, shares=shares, keep=keep)

    def map(
        self, reduce: Callable[[Frames], Result], columns: Collection[str]
    ) -> Generator[Result, None, None]:
        """What `reduce` makes of each part's frames, in file order. They have `arrival` and these columns."""
        tasks = (partial(_reduced, s, reduce, columns, self.keep, self.duplicates) for s in self.shares)
        return each(self.run, f"Scanning {self.name}", [share.part for share in self.shares], tasks)

    def refuse_changed(self) -> None:
        _refuse_changed(self.parts)

    def span(self) -> tuple[int, int | None, int | None]:
        """How many requests there are, and the first and last arrival."""
        spans = [span for some in self.map(_spans, ()) for span in some]
        counts, firsts, lasts = zip(*spans, strict=True) if spans else ((), (), ())
        return sum(counts), min(firsts, default=None), max(lasts, default=None)


def _reduced(share: ScanPart, reduce: Callable[[Frames], Result], *choice: Any) -> Result:
    return reduce(share.frames(*choice))


def _spans(frames: Frames) -> list[tuple[Any, ...]]:
    times = (frame["arrival"].to_physical() for frame in frames if len(frame))
    return [(len(some), some.min(), some.max()) for some in times]


def each(
    run: Runner, title: str, parts: Sequence[RowGroups], tasks: Generator[Callable[[], Result], None, None]
) -> Generator[Result, None, None]:
    """The result of a task for each part. A file that changes before the last one is an error."""
    _refuse_changed(parts)
    try:
        with progress(title, sum(part.size for part in parts)) as advance, closing(run(tasks)) as results:
            for part, result in zip(parts, results, strict=True):
                yield result
                advance(part.size)
    except (TraceError, GeneratorExit):
        _refuse_changed(parts)  # which is then the true cause, or spoils the results so far
        raise
    _refuse_changed(parts)


def _refuse_changed(parts: Sequence[RowGroups]) -> None:
    for file in {part.file.path: part.file for part in parts}.values():
        if not file.path.is_file() or cache.stamp(file.path) != file.stamp:
            raise TraceError(
                f"{file.name} has changed or gone since it was read, and no copy is kept of so large a "
                "Parquet source. Read it again."
            )
