"""The `Trace` of a source that is read in place. Its rows are sorted only if somebody asks for them."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from traceio import copies, stored
from traceio.common import machine
from traceio.common.errors import TraceError
from traceio.formats.record import kept_role
from traceio.ingest.ordering import Sorter
from traceio.inplace import census
from traceio.inplace.repeats import Scratch
from traceio.inplace.scan import Frames, RowScan
from traceio.trace import ROW_COLUMNS, Condition, Quality, Trace

_BYTES_A_ROW = 100  # of memory, to sort a trace and analyse it whole
_LATE = ("requests", "_stored", "_selected_from")


def most_sorted_rows() -> int:
    return min(machine.memory_bytes() // _BYTES_A_ROW, 2**32 - 2)  # polars counts rows in 32 bits


@dataclass(frozen=True)
class Sorting:
    """The ways to a source's rows in order."""

    whole: Callable[[], Trace]  # by way of the usual copy
    scratch: Scratch
    new_file: Callable[[], Path]  # which lasts as long as this process
    rows: int
    marks: Sequence[int]


class ScannedTrace(Trace):
    """Selecting from it gives another. Whatever else makes a new trace of it gives a plain, sorted one."""

    _scan: RowScan
    _blank: Trace  # the same trace with no rows
    _sorting: Sorting
    _window: tuple[int, int]

    def __new__(cls, *args: Any, **values: Any) -> Any:
        return Trace(*args, **values)  # for `dataclasses.replace`

    def __reduce__(self) -> tuple[Any, ...]:
        return scanned, (self._blank, self._scan, self._sorting, self._window)

    @property
    def requests(self) -> pl.LazyFrame:  # type: ignore[override]
        return self._sorted.requests

    @property
    def _stored(self) -> pl.LazyFrame | None:  # type: ignore[override]
        return self._sorted._stored

    @property
    def _selected_from(self) -> tuple[pl.LazyFrame, pl.LazyFrame] | None:  # type: ignore[override]
        return self._sorted._selected_from

    @cached_property
    def _span(self) -> tuple[int, int | None, int | None]:
        if self.selection:
            return self._scan.span()
        extents = [share.extent for share in self._scan.shares]
        return self.quality.used, min(e.first for e in extents), max(e.last for e in extents)

    @cached_property
    def num_requests(self) -> int:
        return self._span[0]

    def describe_span(self) -> str:
        ends = pl.DataFrame({"arrival": self._span[1:]}).cast(self._scan.schema["arrival"])
        return replace(self._blank, requests=ends.lazy()).describe_span()

    def _by_model(self) -> pl.DataFrame:
        total = self._blank._by_model()
        for counts in self._scan.map(_count_models, ["model", "ok"]):
            total = pl.concat([total, *counts]).group_by("model").sum()
        return total

    def _narrowed(self, kind: Condition, shown: object, key: Any, keep: pl.Expr) -> Trace:
        start, end = self._window
        if kind is Condition.SINCE:
            scan, start = self._scan.between(key[1], None), max(start, key[1])
        elif kind is Condition.UNTIL:
            scan, end = self._scan.between(None, key[1]), min(end, key[1])
        else:
            scan = replace(self._scan, keep=(*self._scan.keep, keep))
        return scanned(self._blank._narrowed(kind, shown, key, keep), scan, self._sorting, (start, end))

    def _sampled(self, sample: float, seed: int) -> Trace:
        return self._sorted._sampled(sample, seed)

    def with_duplicates(self) -> Trace | None:
        if not self.quality.duplicates:
            return self
        blank = self._blank.with_duplicates()
        return blank and scanned(blank, replace(self._scan, duplicates=True), self._sorting, self._window)

    @cached_property
    def _sorted(self) -> Trace:
        scan, most = self._scan, most_sorted_rows()
        if self.num_requests > most:
            raise TraceError(
                f"This needs the {self.num_requests:,} requests of {self.name} in order, and this machine's "
                f"memory holds about {most:,}. Select fewer{self._window_of(most)}."
            )
        # Turns are numbered within the whole of their session.
        needs_all = not self.selection or ("session" in scan.filled and self._sorting.rows <= most)
        scan.refuse_changed()
        whole = self._sorting.whole() if needs_all else self._sorted_selection()
        scan.refuse_changed()
        whole = (whole.with_duplicates() or whole) if scan.duplicates else whole
        trace = replace(self._blank, requests=whole.requests, _stored=whole._stored, _selected_from=None)
        if not (needs_all and scan.keep):
            return trace
        assert whole._stored is not None
        requests = whole.requests.filter(scan.keep)
        source = requests, whole.requests
        return replace(
            trace, requests=requests, _stored=whole._stored.filter(scan.keep), _selected_from=source
        )

    def _window_of(self, most: int) -> str:
        """Options that leave somewhat fewer than `most` rows."""
        marks, (start, end) = self._sorting.marks, self._window
        marks = marks[bisect.bisect_left(marks, start) : bisect.bisect_left(marks, end)]
        if not marks or (until := marks[min(most * 4 // 5 // census.MARK_ROWS, len(marks) - 1)]) <= marks[0]:
            return " with --only-model, or name fewer files"
        whole, fraction = divmod(abs(until), 10**9)
        text = f"{'-' * (until < 0)}{whole}"
        if not self.relative_clock:
            whole, fraction = divmod(until, 10**9)
            text = pl.from_epoch(pl.Series([whole])).dt.strftime("%Y-%m-%dT%H:%M:%S").item()
        text += f".{fraction:09}".rstrip("0").rstrip(".") + "Z" * (not self.relative_clock)
        return f", as with --until {text}"

    def _sorted_selection(self) -> Trace:
        """Only the selected rows are copied."""
        scan = replace(self._scan, duplicates=True)
        columns = [*ROW_COLUMNS, "model_parameters", "copy_of", *self.kept]
        hidden = {name: kept_role(name) for name in self.kept} | {"copy_of": "repeats", "id": "name"}
        with self._sorting.scratch() as folder:
            sorter = Sorter(lambda: folder)
            with sorter.filling():
                for frames in scan.map(list, columns):
                    for frame in frames:  # the copies are known, so the sorter is shown no id
                        sorter.add(frame.drop("block_ids").rename(hidden))
            sorter.find_copies(timed=False)

            def windows() -> Iterator[pl.DataFrame]:
                for window in sorter.windows():
                    window = window.drop("copy_of").rename({to: name for name, to in hidden.items()})
                    yield window.match_to_schema(scan.schema, missing_columns="insert")

            facts = stored.describe(self._blank)
            if not sorter.rows:
                return stored.restore(pl.LazyFrame(schema=scan.schema), facts)
            copies.write(path := self._sorting.new_file(), windows(), lambda: facts)
        return copies.opened(path)


def _count_models(frames: Frames) -> list[pl.DataFrame]:
    return [Trace(frame.lazy(), Quality(0, 0))._by_model() for frame in frames]


def scanned(
    blank: Trace, scan: RowScan, sorting: Sorting, window: tuple[int, int] = (-(2**63), 2**63)
) -> ScannedTrace:
    trace = object.__new__(ScannedTrace)
    vars(trace).update({f.name: getattr(blank, f.name) for f in fields(blank) if f.name not in _LATE})
    vars(trace).update(_blank=blank, _scan=scan, _sorting=sorting, _window=window)
    return trace
