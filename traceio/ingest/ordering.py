"""Rows into arrival order in bounded memory, and the rows that were exported twice.

Rows are held until they fill a run, which is sorted into pieces while the next one fills. The first runs stay
in memory. Of later ones, only each row's arrival and a hash of its id stay, and the pieces are written out.
From the arrivals, the merge knows how many rows to take from each run.

Large buffers pay only where rows come fast. For a lean source they start small, and grow with the rows
so far, which keeps the runs few.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from traceio.common import machine
from traceio.common.workers import beside_polars
from traceio.links import UNIQUE_ID_BYTES
from traceio.trace import DATED_FROM_NS, clock
from traceio.values import arrays

IN_MEMORY_BYTES = max(800 << 20, machine.memory_bytes() // 32)
RUN_BYTES = 160 << 20
PIECE_BYTES = 4 << 20
WINDOW_BYTES = 32 << 20
LEAN_RUN_BYTES = 4 << 20
_LEAN_RUNS = 16  # a lean run is this share of the rows so far
_NARROW = pl.List(pl.Int32)

Run = deque[pl.DataFrame | Path]  # its pieces in order, each in memory or in a file


class Sorter:
    """`add` the rows in file order while `filling`, then call `find_copies`, then go through `windows`."""

    def __init__(self, spill_folder: Callable[[], Path] | None, shared_ids: bool = False) -> None:
        self._spill_folder, self._shared_ids = spill_folder, shared_ids
        self._held: list[pl.DataFrame] = []
        self._held_bytes = self._bytes = 0
        self._runs: list[Run] = []
        self._run, self._sorting = beside_polars(), deque[Future[None]]()
        self._schema: dict[str, pl.DataType] = {}
        self._keys: list[pl.DataFrame] = []
        self._copies = pl.DataFrame(schema={"source_row": pl.Int64, "copy_of": pl.Int64})
        self._contents: list[pl.DataFrame] = []
        self.rows = self.copies = self.ids_at_other_times = self.out_of_order = self.stray_times = 0
        self.spilled = self.relative_clock = self._lean = False

    @contextmanager
    def filling(self) -> Iterator[None]:
        """At the end no run is still being sorted, and a failure to write one has been raised."""
        with ThreadPoolExecutor(self._run.jobs) as self._pool:
            yield
            self._wait(0)

    def _wait(self, unsorted: int) -> None:
        while len(self._sorting) > unsorted:
            self._sorting.popleft().result()

    def add(self, frame: pl.DataFrame, lean: bool = False) -> None:
        """`lean` is for rows that take far longer to parse than to write out."""
        if not len(frame):
            return
        self._lean = lean
        run = pl.lit(len(self._runs), pl.UInt16)
        self._keys.append(frame.select("source_row", "arrival", id=self._identity(frame), run=run))
        frame = self._narrowed(frame.drop("row_key", strict=False))
        size = int(frame.estimated_size())
        self._held.append(frame)
        self._schema |= frame.schema
        self._held_bytes += size
        self._bytes += size
        self.rows += len(frame)
        if self._held_bytes >= self._scaled(RUN_BYTES):
            self._wait((self._run.jobs or 1) - 1)
            held = self._sorted_held(self._scaled(PIECE_BYTES))
            pieces: Iterator[pl.DataFrame | Path] = held
            if (lean or self._bytes > IN_MEMORY_BYTES) and self._spill_folder:
                stem, self.spilled = self._spill_folder() / str(len(self._runs)), True
                pieces = (_put_away(piece, stem.with_suffix(f".{n}.arrow")) for n, piece in enumerate(held))
            self._runs.append(Run())
            self._sorting.append(self._pool.submit(self._runs[-1].extend, pieces))

    def _scaled(self, size: int) -> int:
        run = max(LEAN_RUN_BYTES, self._bytes // _LEAN_RUNS) if self._lean else RUN_BYTES
        return size if run >= RUN_BYTES else size * run // RUN_BYTES

    def _narrowed(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Block ids are most of the bytes to move, and take half as many for as long as all fit 32 bits."""
        if "block_ids" not in frame or self._schema.get("block_ids", _NARROW) != _NARROW:
            return frame
        ids = arrays.items(frame["block_ids"]).to_numpy()
        fits = ids.min(initial=0) >= -(2**31) and ids.max(initial=0) < 2**31
        return frame.with_columns(frame["block_ids"].cast(_NARROW, wrap_numerical=True)) if fits else frame

    def _identity(self, frame: pl.DataFrame) -> pl.Expr:
        """A hash of the id. Where both clock and ids count from a file's start, the file is part of it."""
        key = pl.col("row_key") if "row_key" in frame else pl.lit(None, pl.UInt64)
        if "id" not in frame:
            return key
        name, relative = pl.col("id"), pl.col("arrival").to_physical() < DATED_FROM_NS
        hashes = name.hash()
        if not self._shared_ids and frame.select(relative.any()).item():
            local = relative & (name.str.len_bytes() < UNIQUE_ID_BYTES)
            in_file = key.fill_null(pl.struct("id", "source_file", "id_scope").hash())
            hashes = pl.when(local).then(in_file).otherwise(hashes)
        return pl.when(name.is_not_null()).then(hashes).otherwise(key)

    def _sorted_held(self, piece_bytes: int) -> Iterator[pl.DataFrame]:
        """Gives up the held rows at once. They are sorted when the first piece is asked for."""
        frame = pl.concat(self._held, how="diagonal_relaxed")
        step = max(1, piece_bytes * len(frame) // self._held_bytes)
        self._held, self._held_bytes = [], 0
        return _sorted(frame, step)

    def find_copies(self, timed: bool) -> None:
        """Count the rows out of order, and find those that repeat an earlier row's id and arrival."""
        if not self._keys:
            return
        keys = pl.concat(self._keys)
        self.out_of_order = int((keys["arrival"].to_physical().diff() < 0).sum())
        self.relative_clock, self.stray_times = clock(keys.lazy())
        ids = keys["id"].drop_nulls().sort()
        repeated = ids.filter(ids == ids.shift())
        del ids
        # With no times, nothing shows that two rows with one id are one request.
        suspects = keys.filter(pl.col("id").is_in(repeated.implode())) if timed else keys.clear()
        suspects = suspects.with_columns(copy_of=pl.col("source_row").min().over("id", "arrival"))
        is_copy = pl.col("copy_of") != pl.col("source_row")
        self.copies = len(suspects.filter(is_copy))
        self.ids_at_other_times = len(repeated) - self.copies
        twins = suspects.filter(pl.len().over("copy_of") > 1)
        self._copies = twins.select("source_row", "arrival", "copy_of").sort("arrival")
        self._keys = [keys.select("arrival", "run")]

    def windows(self) -> Iterator[pl.DataFrame]:
        """The rows in order. `copy_of` is the `source_row` of the row that a row repeats."""
        for window in self._merged():
            arrivals = self._copies["arrival"].to_physical()
            times = window["arrival"].to_physical()
            start, end = arrivals.search_sorted(times[0], "left"), arrivals.search_sorted(times[-1], "right")
            twins = self._copies[start:end].drop("arrival")
            marks = window.select("source_row").join(
                twins, on="source_row", how="left", maintain_order="left"
            )
            if len(twins):
                fields = pl.struct(
                    pl.exclude("source_row", "source_file", "id_scope", "model_parameters", "copy_of")
                )
                rows = window.with_columns(marks["copy_of"]).drop_nulls("copy_of")
                self._contents.append(rows.select("source_row", "copy_of", content=fields.hash()))
            is_copy = pl.col("copy_of") != pl.col("source_row")
            yield window.with_columns(marks.select(pl.when(is_copy).then("copy_of")))

    def copies_that_differ(self) -> int:
        """How many copies differ in some field from the row they repeat. Known once `windows` is done."""
        if not self._contents:
            return 0
        content = pl.col("content")
        return pl.concat(self._contents).select((content != content.first().over("copy_of")).sum()).item()

    def _merged(self) -> Iterator[pl.DataFrame]:
        if not self._keys:
            return
        if not self._runs:
            self._keys.clear()
            yield from self._sorted_held(WINDOW_BYTES)
            return
        if self._held:
            self._runs.append(Run(self._sorted_held(self._scaled(PIECE_BYTES))))
        yield from self._run(self._merges(self._keys.pop().sort("arrival", "run")["run"]))

    def _merges(self, order: pl.Series) -> Generator[Callable[[], pl.DataFrame], None, None]:
        step = max(1, min(WINDOW_BYTES, self._scaled(RUN_BYTES)) * self.rows // self._bytes)
        for start in range(0, self.rows, step):
            counts = order.slice(start, step).value_counts().sort("run")
            parts = [part for run, count in counts.iter_rows() for part in _take(self._runs[run], count)]
            yield partial(_window, [pl.DataFrame(schema=self._schema), *parts])


def _window(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts, how="diagonal_relaxed", rechunk=True).sort("arrival", maintain_order=True)


def _sorted(frame: pl.DataFrame, step: int) -> Iterator[pl.DataFrame]:
    if frame["arrival"].is_sorted():
        yield from frame.iter_slices(step)
        return
    order = frame.select(pl.arg_sort_by("arrival", maintain_order=True)).to_series()
    # One column at a time, so that only one is ever held twice.
    frame = pl.DataFrame([frame.drop_in_place(name).rechunk() for name in frame.columns])
    for start in range(0, len(frame), step):
        yield frame[order.slice(start, step)]


def _take(run: Run, count: int) -> Iterator[pl.DataFrame]:
    while count > 0:
        piece = run.popleft()
        if isinstance(piece, Path):
            piece = _take_back(piece)
        if len(piece) > count:
            run.appendleft(piece.slice(count))
        yield piece.head(count)
        count -= len(piece)


def _put_away(piece: pl.DataFrame, path: Path) -> Path:
    with path.open("wb") as file:
        piece.write_ipc(file)
    return path


def _take_back(path: Path) -> pl.DataFrame:
    data = path.read_bytes()
    path.unlink()
    return pl.DataFrame(pa.ipc.open_file(data).read_all())  # polars' own reader would copy it
