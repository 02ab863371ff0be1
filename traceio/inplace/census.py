"""The first pass over a source that is read in place: its quality record, and where its requests lie."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.workers import Runner
from traceio.formats.known import Options
from traceio.formats.record import kept_role
from traceio.ingest import building
from traceio.ingest.ordering import Sorter
from traceio.ingest.parts import Typed
from traceio.ingest.tally import Tally
from traceio.ingest.watching import WatchedFile
from traceio.inplace import repeats
from traceio.inplace.part import RowGroups
from traceio.inplace.scan import COPIES, Extent, ScanPart
from traceio.trace import DATED_FROM_NS

_HASHED_BYTES = 4 << 20
MARK_ROWS = 50_000  # one arrival in so many is noted, by which a refusal finds a window that fits


@dataclass
class PartCounts(Tally):
    """A part's tally, and what the sorter would have counted of its rows."""

    rows: int = 0
    has_requests: bool = False  # even if none of them is usable
    known: Counter[str] = field(default_factory=Counter)  # values, by column
    failed: bool = False
    uncounted: int = 0  # successes with no token count
    early: int = 0
    out_of_order: int = 0  # within a slice
    edges: list[tuple[int, int]] = field(default_factory=list)  # each slice's first and last row's arrival
    bounds: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    ids: list[repeats.Ids] = field(default_factory=list)

    def take(self, frame: pl.DataFrame) -> None:
        self.has_requests |= frame.width > 0
        if not len(frame):
            return
        times = frame["arrival"].to_physical().to_numpy()
        self.marks += times[-self.rows % MARK_ROWS :: MARK_ROWS].tolist()
        self.rows += len(frame)
        self.known.update({column.name: column.count() for column in frame})
        self.failed |= not frame["ok"].all()
        lacking = (frame[name].is_null() for name in ("input_tokens", "output_tokens") if name in frame)
        self.uncounted += int(reduce(operator.and_, lacking, frame["ok"]).sum())
        self.early += int(np.count_nonzero(times < DATED_FROM_NS))
        self.out_of_order += int(np.count_nonzero(times[1:] < times[:-1]))
        self.edges.append((int(times[0]), int(times[-1])))
        self.bounds += [int(times.min()), int(times.max())]
        if "id" in frame and (ids := frame["id"]).count():
            self.ids.append(repeats.Ids.of(ids.drop_nulls() if ids.has_nulls() else ids))


def _count(part: RowGroups) -> Typed:
    counted = PartCounts()
    for frame, tally in part.slices(["id"], checked=True, noted=True):
        counted.add(tally)
        if tally.error:
            break
        counted.take(frame)
    return Typed(pl.DataFrame(), counted)


class Census(building.Build):
    """A `Build` whose parts keep their rows, and hand over only counts."""

    def __init__(
        self, parts: Sequence[RowGroups], name: str, options: Options, run: Runner, scratch: repeats.Scratch
    ) -> None:
        self._row_groups, self._counts = parts, list[PartCounts]()
        super().__init__(list(dict.fromkeys(part.file.path for part in parts)), name, options, None, run)
        counts, none = self._counts, pl.DataFrame(schema=COPIES)
        files = dict.fromkeys(p.file.path for p, c in zip(parts, counts, strict=True) if c.has_requests)
        numbers = {path: number for number, path in enumerate(files)}
        self._extents = [
            Extent(min(c.bounds), max(c.bounds), numbers[p.file.path], bool(c.bad_rows)) if c.rows else None
            for p, c in zip(parts, counts, strict=True)
        ]
        shares = [ScanPart(p, extent, none) for p, extent in zip(parts, self._extents, strict=True) if extent]
        ids = [(e.source_file, ids) for e, c in zip(self._extents, counts, strict=True) if e for ids in c.ids]
        rows, early = self.sorter.rows, sum(c.early for c in counts)
        sorter = self.sorter = Sorter(None)
        with sorter.filling():
            for frame in repeats.suspects(name, shares, ids, early == rows, run, scratch):
                sorter.add(frame)
        sorter.find_copies(timed=True)
        copies = (w.select(COPIES.names()).drop_nulls() for w in sorter.windows())
        self._copies = pl.concat([none, *copies]).sort("source_row")

        edges = itertools.pairwise(edge for c in counts for edge in c.edges)
        sorter.out_of_order = sum(c.out_of_order for c in counts) + sum(b[0] < a[1] for a, b in edges)
        sorter.rows, sorter.relative_clock, sorter.stray_times = (
            rows,
            2 * early > rows,
            min(early, rows - early),
        )
        known = self._values = Counter[str]()
        for counted in counts:
            known.update(counted.known)
        self._known.update({name: known[name] for name in building.MAY_BE_UNKNOWN if name in known})
        self._failed, self._own_ids = any(c.failed for c in counts), known["id"]
        self._uncounted = sum(c.uncounted for c in counts) if "input_tokens" in known else 0

    def _parts(self, sources: Sequence[Any]) -> Generator[Callable[[], Typed | None], None, None]:
        parts = deque(self._row_groups)
        with progress(f"Checking {self._name}", sum(part.size for part in parts)) as advance:
            for path in sources:
                file, own = parts[0].file, []
                while parts and parts[0].file is file:
                    own.append(parts.popleft())
                self._opened.append(building.Input(file.name, file.layout))
                self._admit(file.name, file.layout)
                for part, _ in zip(own, self._hashing(path, file.name, len(own)), strict=True):
                    advance(part.size)
                    yield partial(_count, part)
                yield type(None)

    def _hashing(self, path: Path, name: str, steps: int) -> Iterator[None]:
        """Take a file into the fingerprint in step with its parts, so that the disk gives each byte once."""
        try:
            self._files.append(watched := WatchedFile(path, name, self._content))
            watched.may_grow, size, buffer = False, path.stat().st_size, memoryview(bytearray(_HASHED_BYTES))
            with path.open("rb", buffering=0) as file:
                for step in range(1, steps + 1):
                    while file.tell() * steps < size * step and (count := file.readinto(buffer)):
                        watched.saw(buffer[:count])
                    yield
        except OSError as error:
            raise TraceError(f"Cannot open {name}: {error.strerror}.") from error

    def _take(self, into: building.Input, typed: Typed) -> None:
        assert isinstance(typed.tally, PartCounts)
        super()._take(into, typed)
        self._counts.append(typed.tally)
        self.sorter.rows += typed.tally.rows

    def record(self) -> dict[str, Any]:
        """All that later passes need, fit for JSON."""
        roles = {"session": "session", "user": "user"} | {kept_role(name): name for name in self._kept}
        labels = [name for role, name in roles.items() if role in self._tally.filled]
        return {
            "facts": self.facts(),
            "extents": self._extents,
            "copies": self._copies.to_dict(as_series=False),
            "filled": sorted({*(+self._values), *labels}),
            "marks": sorted(mark for counted in self._counts for mark in counted.marks),
        }
