"""One pass over a source: parse, type, sort, and account for every row."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from traceio import stored
from traceio.common import cache
from traceio.common.ahead import read_ahead
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.formats.known import Options
from traceio.formats.record import Layout
from traceio.ingest.normalise import Normaliser, Tally
from traceio.ingest.ordering import Sorter
from traceio.ingest.sources import is_parquet
from traceio.parse import csvbatches, framebatches, jsonbatches, jsonlines, textfile
from traceio.parse.batch import Batch, gather
from traceio.trace import Quality, Trace
from traceio.values import coerce

_RELATIVE_BEFORE_NS = 315_532_800 * 10**9  # 1980: no calendar of LLM requests starts earlier
_MAY_BE_UNKNOWN = ("model", "latency_s", "input_tokens", "output_tokens", "token_count", "block_ids")


class Build:
    """Takes in files, or one table. Go through `windows`, and only then ask for `facts`."""

    def __init__(
        self, parts: Sequence[Any], name: str, options: Options, spill_folder: Callable[[], Path] | None
    ) -> None:
        self._name, self._options = name, options
        self.sorter, self._tally = Sorter(spill_folder), Tally()
        self._content = xxhash.xxh3_128()
        self._layouts: list[tuple[str, Layout]] = []
        self._known: Counter[str] = Counter()
        self._failed = False
        # Typing a batch overlaps with parsing the next.
        with self.sorter.filling(), closing(read_ahead(self._batches(parts))) as batches:
            for normalise, batch in batches:
                self.sorter.add(normalise(batch))
        if not self.sorter.rows:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._tally.skipped.items())
            first = f" The first: {self._tally.bad_rows[0]}." if self._tally.bad_rows else ""
            rows = f"usable rows ({reasons})" if reasons else "rows"
            raise TraceError(f"{name} holds no {rows}.{first}")
        self.sorter.find_copies(self._layouts[0][1].timed)

    def _batches(self, parts: Sequence[Any]) -> Generator[tuple[Normaliser, Batch], None, None]:
        files, skip_bad = isinstance(parts[0], Path), self._options.skip_bad
        total = sum(path.stat().st_size for path in parts) if files else None
        with progress(f"Reading {self._name}", total, "bytes" if files else "rows") as advance:
            for index, part in enumerate(parts):
                name = str(part) if len(parts) > 1 else self._name
                with self._open(part, name, advance) as (layout, pieces, place):
                    self._admit(name, layout)
                    normalise = Normaliser(name, index, layout, skip_bad, self._tally, place)
                    awaited = list(layout.awaited)
                    for batch in gather(pieces, stop_at_fault=not skip_bad):
                        awaited = [role for role in awaited if role not in batch.columns]
                        yield normalise, batch
                if awaited:
                    raise TraceError(layout.awaited[awaited[0]])

    @contextmanager
    def _open(
        self, part: Any, name: str, advance: Callable[[float], None]
    ) -> Iterator[tuple[Layout, Iterator[Batch], str]]:
        options = self._options

        def watch(data: bytes) -> None:
            self._content.update(data)
            advance(len(data))

        def watch_frames(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
            for frame in frames:
                hashes = frame.select(pl.exclude(pl.Object)).hash_rows() if frame.width else pl.Series([0])
                objects = [coerce.text(column.to_list()) for column in frame if column.dtype == pl.Object]
                self._content.update(hashes.to_numpy().tobytes() + repr((frame.columns, objects)).encode())
                advance(len(frame))
                yield frame

        if not isinstance(part, Path):
            yield *framebatches.read(watch_frames(framebatches.slices(part)), name, options), "row"
            return
        try:
            file = part.open("rb")
        except OSError as error:
            raise TraceError(f"Cannot open {name}: {error.strerror}.") from error
        with file:
            if is_parquet(part):
                for data in iter(lambda: file.read(textfile.CHUNK_BYTES), b""):
                    watch(data)
                if (facts := stored.read_facts(part)) and not options.block_size:
                    options = dataclasses.replace(options, block_size=facts["block_size"])
                yield *framebatches.read(framebatches.parquet_slices(part), name, options), "row"
            else:
                text = textfile.chunks(file, name, watch)
                head = next(text)
                read = jsonbatches.read if jsonlines.is_json(head) else csvbatches.read
                yield *read(itertools.chain([head], text), name, options), "line"

    def _admit(self, name: str, layout: Layout) -> None:
        """Refuse files that are not parts of one trace, such as the SwissAI trace and its buckets file."""
        self._layouts.append((name, layout))
        first_name, first = self._layouts[0]
        if _kind(layout) != _kind(first):
            raise TraceError(
                f"{first_name} ({_kind(first)}) and {name} ({_kind(layout)}) are not parts of one trace. "
                "Name one of them, or a pattern that matches one kind."
            )

    def windows(self) -> Iterator[pl.DataFrame]:
        with progress(f"Sorting {self._name}", self.sorter.rows) as advance:
            for window in self.sorter.windows():
                self._known.update({name: window[name].count() for name in _MAY_BE_UNKNOWN if name in window})
                self._failed |= not window["ok"].all()
                window = window.match_to_schema(stored.CACHE_SCHEMA, missing_columns="insert")
                if window["id"].has_nulls():
                    window = window.with_columns(pl.col("id").fill_null(pl.col("source_row").cast(pl.String)))
                yield window
                advance(len(window))

    def facts(self) -> dict[str, Any]:
        tally, sorter, layout = self._tally, self.sorter, self._layouts[0][1]
        quality = Quality(
            read=tally.read,
            used=sorter.rows - sorter.copies,
            duplicates=sorter.copies,
            skip_reasons=dict(tally.skipped),
            bad_rows=tally.bad_rows,
            out_of_order=sorter.out_of_order,
            duplicates_that_differ=sorter.copies_that_differ(),
            ids_at_other_times=sorter.ids_at_other_times,
            time_spellings=_nest(tally.spellings),
            unknown={name: sorter.rows - known for name, known in self._known.items()},
            coerced=_nest(tally.coerced),
        )
        trace = Trace(
            pl.LazyFrame(),
            quality,
            name=self._name,
            format=layout.format.name,
            block_size=layout.block_size if tally.has_block_ids else None,
            relative_clock=sorter.first_arrival < _RELATIVE_BEFORE_NS,
            timed=layout.timed,
            synthetic=tally.synthetic,
            records_failures="ok" in layout.present or layout.format.fails_without_output or self._failed,
            fingerprint=cache.digest(self._content.hexdigest(), self._options.key()),
        )
        return stored.describe(trace)


def _kind(layout: Layout) -> str:
    blocks = f" with blocks of {layout.block_size}" if "block_ids" in layout.present else ""
    return f"{layout.format.name}{blocks}{'' if layout.timed else ', no times'}"


def _nest(counts: Counter[tuple[str, str]]) -> dict[str, dict[str, int]]:
    nested: dict[str, dict[str, int]] = {}
    for (column, kind), count in sorted(counts.items()):
        nested.setdefault(column, {})[kind] = count
    return nested
