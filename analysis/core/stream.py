"""Rows that may be too many to hold, and sums over them that are taken a part at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import polars as pl

from analysis.core.measures import ARRIVAL, aggregate
from traceio.trace import Trace

if TYPE_CHECKING:
    from traceio.inplace.scan import RowScan

Result = TypeVar("Result")
Keys = Sequence[str | pl.Expr]
Step = tuple[str | None, pl.Expr]  # a new column, or with no name a condition
Merge = Callable[[pl.DataFrame], pl.DataFrame]

MOST_LINES = 5_000_000  # of a result that is added up from parts
_SELDOM_MERGED = 200_000
_WIDE = pl.selectors.by_dtype(pl.get_index_type()).cast(pl.Int64)  # polars counts in 32 bits


class TooManyLines(Exception):
    """The table is then made from the sorted rows, if those fit."""


@dataclass(frozen=True, eq=False)
class Stream:
    """Each step must look at one row alone, and name its columns one by one."""

    source: Trace | pl.LazyFrame
    steps: tuple[Step, ...] = ()
    start: int | None = None
    end: int | None = None
    rider: Deferred | None = None  # sums that the first whole pass takes on its way

    @property
    def scan(self) -> RowScan | None:
        """Where the source is read in place."""
        scan: RowScan | None = getattr(self.source, "_scan", None)
        return scan and scan.between(self.start, self.end)

    def with_column(self, name: str, value: pl.Expr) -> Stream:
        return replace(self, steps=(*self.steps, (name, value)))

    def filter(self, condition: pl.Expr) -> Stream:
        return replace(self, steps=(*self.steps, (None, condition)))

    def between(self, start: int, end: int) -> Stream:
        inside = self.filter(ARRIVAL.is_between(start, end, "left"))
        return replace(inside, start=start, end=end, rider=None)

    def whole(self) -> pl.LazyFrame:
        """All rows in arrival order. A source that is read in place is sorted for this, or refuses."""
        return _stepped(self.source.requests if isinstance(self.source, Trace) else self.source, self.steps)

    def blank(self) -> pl.LazyFrame:
        scan = self.scan
        return _stepped(pl.LazyFrame(schema=scan.schema), self.steps) if scan else self.whole().clear()

    def map(
        self, reduce: Callable[[Iterator[pl.LazyFrame]], Result], *used: str | pl.Expr
    ) -> Generator[Result, None, None]:
        """What `reduce` makes of no rows, and then of each part's. They have the columns that are `used`."""
        scan = self.scan
        assert scan
        steps, names = self._needed(used)
        task = partial(_reduced, reduce, steps)
        yield reduce(iter([self.blank()]))
        if not self.rider or self.rider.found is not None:
            yield from scan.map(task, names)
            return
        adding = self.rider.stream._adding(self.rider.keys, self.rider.sums)
        steps, more = self.rider.stream._needed(adding.used)
        total = Sum(adding.merge)
        total.add(adding(iter([self.rider.stream.blank()])))
        with closing(scan.map(partial(_with_rider, task, steps, adding), names | more)) as parts:
            for result, sums in parts:
                total.add(sums)
                yield result
        self.rider.found = _narrowed(total.total().lazy()).collect()

    def _needed(self, used: Iterable[str | pl.Expr]) -> tuple[list[Step], set[str]]:
        """The steps and the source's columns that it takes to have those `used`."""
        names, steps = _names(used), list[Step]()
        for name, value in reversed(self.steps):
            if name is None or name in names:
                names = names - {name} | _names([value])
                steps.insert(0, (name, value))
        return steps, names

    def add_up(
        self, keys: Keys, *sums: pl.Expr, least: Sequence[pl.Expr] = (), most: Sequence[pl.Expr] = ()
    ) -> pl.LazyFrame:
        """Aggregates by group: sums and counts, then minima and maxima. Too large a sum is null."""
        if self.scan:
            with suppress(TooManyLines):
                return self.added(keys, *sums, least=least, most=most).lazy()
        return _narrowed(aggregate(self.whole(), keys, *sums, *least, *most))

    def added(
        self, keys: Keys, *sums: pl.Expr, least: Sequence[pl.Expr] = (), most: Sequence[pl.Expr] = ()
    ) -> pl.DataFrame:
        adding = self._adding(keys, sums, least, most)
        with closing(self.map(adding, *adding.used)) as parts:
            return _narrowed(Sum(adding.merge).of(parts).lazy()).collect()

    def _adding(
        self, keys: Keys, sums: Sequence[pl.Expr], least: Sequence[pl.Expr] = (), most: Sequence[pl.Expr] = ()
    ) -> _Adding:
        values = (*sums, *least, *most)
        names = aggregate(self.blank(), keys, *values).collect_schema().names()
        ways = [_sum] * len(sums) + [pl.Expr.min] * len(least) + [pl.Expr.max] * len(most)
        merges = [way(pl.col(name)) for way, name in zip(ways, names[len(keys) :], strict=True)]
        return _Adding(keys, values, partial(merging, names[: len(keys)], merges))

    def span(self) -> tuple[Any, Any]:
        """The first and last arrival in ns, which are None if there is none."""
        if self.scan and all(name for name, _ in self.steps):
            return self.source._span[1:]  # type: ignore[union-attr]
        ends = self.add_up([], least=[ARRIVAL.min().alias("first")], most=[ARRIVAL.max().alias("last")])
        return ends.collect().row(0)

    def held(self, *columns: str) -> list[str]:
        """Those of the source's columns that have a value."""
        if not (scan := self.scan):
            counts = self.whole().select(pl.col(columns).count()).collect(engine="streaming")
            return [name for name in columns if counts[name][0]]
        possible = [name for name in columns if name in scan.filled]
        found = {name for name in possible if not self.steps and scan.surely_holds(name)}
        with closing(self.map(partial(_filled, possible), *possible)) as parts:
            while len(found) < len(possible) and (some := next(parts, None)) is not None:
                found |= some
        return [name for name in columns if name in found]


@dataclass(eq=False)
class Deferred:
    """An `add_up` that is put off, so that it can share a pass with other work."""

    stream: Stream
    keys: Keys
    sums: Sequence[pl.Expr]
    found: pl.DataFrame | None = None

    def result(self) -> pl.DataFrame:
        if self.found is None:
            self.found = self.stream.add_up(self.keys, *self.sums).collect()
        return self.found


@dataclass(frozen=True, eq=False)
class _Adding:
    """The task of `add_up`."""

    keys: Keys
    values: Sequence[pl.Expr]
    merge: Merge

    @property
    def used(self) -> Keys:
        return [*self.keys, *self.values]

    def __call__(self, rows: Iterator[pl.LazyFrame]) -> pl.DataFrame:
        return Sum(self.merge).of(map(self.of, rows))

    def of(self, rows: pl.LazyFrame) -> pl.DataFrame:
        return aggregate(rows, self.keys, *self.values).with_columns(_WIDE).collect(engine="in-memory")


class Sum:
    """Results of parts, merged so seldom that the time stays linear."""

    def __init__(self, merge: Merge) -> None:
        self._merge, self._held = merge, list[pl.DataFrame]()

    def add(self, part: pl.DataFrame) -> None:
        self._held.append(part)
        first, lines = len(self._held[0]), sum(map(len, self._held))
        if lines > 2 * first + _SELDOM_MERGED or (len(self._held) > 256 and first < _SELDOM_MERGED):
            self.total()

    def total(self) -> pl.DataFrame:
        if len(self._held) > 1:
            self._held = [self._merge(pl.concat(self._held))]
        if len(self._held[0]) > MOST_LINES:
            raise TooManyLines
        return self._held[0]

    def of(self, parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
        for part in parts:
            self.add(part)
        return self.total()


def merging(keys: Sequence[str], values: Sequence[pl.Expr], lines: pl.DataFrame) -> pl.DataFrame:
    return aggregate(lines.lazy(), keys, *values).collect()


def _names(used: Iterable[str | pl.Expr]) -> set[str]:
    return {name for one in used for name in ([one] if isinstance(one, str) else one.meta.root_names())}


def _stepped(rows: pl.LazyFrame, steps: Sequence[Step]) -> pl.LazyFrame:
    for name, value in steps:
        rows = rows.filter(value) if name is None else rows.with_columns(value.alias(name))
    return rows


def _reduced(
    reduce: Callable[[Iterator[pl.LazyFrame]], Result], steps: Sequence[Step], frames: Iterator[pl.DataFrame]
) -> Result:
    return reduce(_stepped(frame.lazy(), steps) for frame in frames)


def _with_rider(
    task: Callable[[Iterator[pl.DataFrame]], Result],
    steps: Sequence[Step],
    adding: _Adding,
    frames: Iterator[pl.DataFrame],
) -> tuple[Result, pl.DataFrame]:
    total = Sum(adding.merge)

    def counted() -> Iterator[pl.DataFrame]:
        for frame in frames:
            total.add(adding.of(_stepped(frame.lazy(), steps)))
            yield frame

    result = task(passing := counted())
    deque(passing, 0)  # the task may have stopped early
    return result, total.total()


def _filled(columns: Sequence[str], rows: Iterator[pl.LazyFrame]) -> set[str]:
    return {column.name for some in rows for column in some.select(columns).collect() if column.count()}


def _sum(values: pl.Expr) -> pl.Expr:
    return pl.when(values.count() > 0).then(values.sum())


def _narrowed(sums: pl.LazyFrame) -> pl.LazyFrame:
    return sums.with_columns(
        pl.selectors.by_dtype(pl.Int128, pl.get_index_type()).cast(pl.Int64, strict=False)
    )
