"""One pass over a source: parse, type, sort, and account for every row."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from traceio import stored
from traceio.common import cache
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.common.workers import Runner
from traceio.formats import doubts, own
from traceio.formats.known import Options
from traceio.formats.record import Layout, kept_role
from traceio.ingest.chains import Chains
from traceio.ingest.ordering import Sorter
from traceio.ingest.origins import Origin, Origins
from traceio.ingest.parts import Partition, Typed
from traceio.ingest.sources import is_parquet, shard_scope
from traceio.ingest.survey import Survey
from traceio.ingest.tally import Tally
from traceio.ingest.watching import WatchedFile
from traceio.parse import csvbatches, framebatches, jsonbatches, jsonlines, textfile
from traceio.parse.batch import Parse
from traceio.trace import Condition, Quality, Trace
from traceio.values import coerce

MAY_BE_UNKNOWN = ("model", "latency_s", "input_tokens", "output_tokens", "token_count", "block_ids")
_SELDOM = ("session", "after", "think_s", "ttft_s", "cached_tokens", "user")  # a copy omits these if it can


@dataclasses.dataclass
class Input:
    """A file or table, from its opening until its last part has been taken in."""

    name: str
    layout: Layout | None = None  # None for one that holds no whole row
    origin: Origin = dataclasses.field(default_factory=Origin)
    tally: Tally = dataclasses.field(default_factory=Tally)
    notes: Sequence[str] = ()


class Build:
    """Takes in files, or one table. Go through `windows`, and only then ask for `facts`."""

    def __init__(
        self,
        sources: Sequence[Any],
        name: str,
        options: Options,
        spill_folder: Callable[[], Path] | None,
        run: Runner,
    ) -> None:
        self._name, self._options = name, options
        self.sorter, self._tally = Sorter(spill_folder, options.shared_ids), Tally()
        self._origins = Origins(options.shared_ids)
        self._files: list[WatchedFile] = []
        self._samples: dict[str, None] = {}
        self._derived: list[str] = []
        self._content = xxhash.xxh3_128()
        self._layouts: list[tuple[str, Layout]] = []
        self._survey, self._chains = Survey(), Chains()
        self._kept = dict.fromkeys(options.keep_columns)
        self._known: Counter[str] = Counter()
        self._failed, self._own_ids, self._uncounted = False, 0, 0
        self._opened: deque[Input] = deque()
        try:
            with self.sorter.filling(), closing(run(self._parts(sources))) as results:
                for typed in results:
                    if typed is None:
                        self._finish(self._opened.popleft())
                    else:
                        self._take(self._opened[0], typed)
        except TraceError:
            self._refuse_rewritten()  # which is then the true cause
            raise
        self._refuse_rewritten()
        self._origins.settle(self._tally.read)
        for file in self._files:
            if file.cut_off:
                self._tally.read += 1
                self._tally.skipped["cut off"] += 1
                self._tally.bad_rows.append(f"{file.name}: the archive is cut off, and the rest is lost")
        if not self.sorter.rows:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._tally.skip_reasons().items())
            first = f" The first: {self._tally.bad_rows[0]}." if self._tally.bad_rows else ""
            rows = f"usable rows ({reasons})" if reasons else "rows"
            raise TraceError(f"{name} holds no {rows}.{first}")
        self.sorter.find_copies(self._layouts[0][1].timed)

    def _refuse_rewritten(self) -> None:
        for file in self._files:
            file.refuse_rewritten()

    def _parts(self, sources: Sequence[Any]) -> Generator[Callable[[], Typed | None], None, None]:
        """Each source's parts, and then a task that gives None. This may run ahead, in another thread."""
        files = isinstance(sources[0], Path)
        total = self._bytes = sum(path.stat().st_size for path in sources) if files else 0
        with progress(f"Reading {self._name}", total, "bytes" if files else "rows") as advance:
            for source in sources:
                self._opened.append(into := Input(str(source) if len(sources) > 1 else self._name))
                with self._open(source, into, advance) as opened:
                    if opened is not None:
                        into.layout, parses, place = opened
                        if not into.layout.empty:
                            self._admit(into.name, into.layout)
                        if into.layout.format.id_scope == "trace":
                            into.origin.scope = 0
                        for at, parse in enumerate(parses):
                            yield Partition(
                                parse, into.layout, into.name, place, self._options.skip_bad, at == 0
                            )
                yield _nothing

    def _take(self, into: Input, typed: Typed) -> None:
        first_row = self._tally.read + into.tally.read
        into.tally.add(typed.tally)
        sources = self._tally.sources | into.tally.sources
        if len({s.block_size for s in sources} - {None}) > 1 or len({s.timed for s in sources}) > 1:
            shown = " and ".join(sorted(f"({source})" for source in sources))
            raise TraceError(f"{into.name}: rows of {shown} are not parts of one trace. Read them apart.")
        if error := into.tally.wrong_size or into.tally.error:
            raise TraceError(error)
        if typed.frame.width:
            frame = typed.frame.with_columns(typed.frame["source_row"] + first_row)
            nested = bool(into.layout and into.layout.format.unfold)
            self.sorter.add(self._origins.note(into.origin, first_row, frame), lean=nested)

    def _finish(self, done: Input) -> None:
        self._survey.tell(done.notes)
        if (layout := done.layout) is None:
            return
        for role, error in layout.awaited.items():
            if role not in done.tally.roles:
                raise TraceError(error)
        # A table has the column whether or not its source knew of waits.
        done.origin.has_waits = "after" in done.tally.roles and not layout.read_before
        self._chains.add(layout, self._tally.read, done.tally.parents)
        done.tally.end_file()
        self._survey.add(layout, done.tally)
        self._tally.add(done.tally)

    @contextmanager
    def _open(
        self, source: Any, into: Input, advance: Callable[[float], None]
    ) -> Iterator[tuple[Layout, Iterator[Parse], str] | None]:
        """None for a file that holds no whole row, and may be passed over."""
        options, name, origin = self._options, into.name, into.origin

        def watch(data: bytes) -> None:
            watched.saw(data)
            advance(len(data))

        def watch_frames(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
            for frame in frames:
                hashes = frame.select(pl.exclude(pl.Object)).hash_rows() if frame.width else pl.Series([0])
                objects = [coerce.text(column.to_list()) for column in frame if column.dtype == pl.Object]
                self._content.update(hashes.to_numpy().tobytes() + repr((frame.columns, objects)).encode())
                advance(len(frame))
                yield frame

        if not isinstance(source, Path):
            yield *framebatches.read(watch_frames(framebatches.slices(source)), name, options), "row"
            return
        try:
            self._files.append(watched := WatchedFile(source, name, self._content))
            file = source.open("rb")
        except OSError as error:
            raise TraceError(f"Cannot open {name}: {error.strerror}.") from error
        with file:
            if is_parquet(source):
                for data in iter(lambda: file.read(textfile.CHUNK_BYTES), b""):
                    watch(data)
                watched.may_grow = False
                frames = framebatches.parquet_slices(source)
                if not (facts := stored.read_facts(source)):
                    origin.scope = shard_scope(source)
                else:
                    self._take_over(facts, into)
                    # The other options are for the files beside it.
                    options = Options(skip_bad=options.skip_bad, keep_columns=tuple(facts.get("kept", ())))
                    if (first := next(frames, None)) is None:  # a selection that left nothing
                        yield None
                        return
                    frames = (stored.self_described(rows, facts) for rows in itertools.chain([first], frames))
                layout, parses = framebatches.read(frames, name, options, source)
                if origin.scope is not None:  # a shard's folder bears the name of its source
                    model = layout.model or layout.format.model_of(source.absolute().parent.name)
                    layout = dataclasses.replace(layout, model=model)
                yield layout, parses, "row"
                return
            text = watched.whole_lines(textfile.chunks(file, name, watch), options.skip_bad)
            if (head := next(text, None)) is None:
                yield None
                return
            text = itertools.chain([head], text)
            if jsonlines.is_json(head):
                yield *jsonbatches.read(text, name, options, source, self._bytes), "line"
            else:
                yield *csvbatches.read(text, name, options, source), "line"

    def _take_over(self, facts: dict[str, Any], into: Input) -> None:
        """What a converted file knows beyond its rows."""
        quality, origin = facts["quality"], into.origin
        origin.real_ids = quality.get("own_ids", 0) >= quality["used"]
        self._kept |= dict.fromkeys(facts.get("kept", ()))
        self._derived += facts.get("derived", ())
        into.notes = quality.get("notes", ())
        origin.rows_before_selection = quality["read"]
        origin.selected_from = cache.digest(facts["name"], quality) if facts["selection"] else None
        # Cache sizes are those of a sample, however it is joined.
        self._samples |= {p: None for p in facts["selection"] if Condition.of_phrase(p) is Condition.SAMPLE}

    def _admit(self, name: str, layout: Layout) -> None:
        """Refuse files that are not parts of one trace, such as the SwissAI trace and its buckets file."""
        self._layouts.append((name, dataclasses.replace(layout, samples={})))
        first_name, first = self._layouts[0]
        named = not (layout.read_before or first.read_before)
        if _kind(layout, named) != _kind(first, named):
            raise TraceError(
                f"{first_name} ({_kind(first)}) and {name} ({_kind(layout)}) are not parts of one trace. "
                "Name one of them, or a pattern that matches one kind."
            )

    def windows(self) -> Iterator[pl.DataFrame]:
        with progress(f"Sorting {self._name}", self.sorter.rows) as advance:
            for window in self.sorter.windows():
                self._known.update({name: window[name].count() for name in MAY_BE_UNKNOWN if name in window})
                if "input_tokens" in window:
                    counts = pl.selectors.by_name("input_tokens", "output_tokens", require_all=False)
                    self._uncounted += window.select(pl.all_horizontal("ok", counts.is_null()).sum()).item()
                self._failed |= not window["ok"].all()
                schema = {
                    n: kind for n, kind in stored.CACHE_SCHEMA.items() if n in window or n not in _SELDOM
                }
                schema |= {kept_role(name): pl.String() for name in self._kept}
                schema["block_ids"] = window.schema.get("block_ids", schema["block_ids"])
                window = self._chains.apply(window.match_to_schema(schema, missing_columns="insert"))
                self._own_ids += window["id"].count()
                yield self._origins.apply(window).rename({kept_role(name): name for name in self._kept})
                advance(len(window))

    def _doubts(self) -> Iterator[str]:
        yield from doubts.notes(self._tally.doubted)
        if count := self._tally.cached_past_input:
            yield (
                f"{plural(count, 'request')} had more cached tokens than input tokens, so the input may "
                "leave out the cache. Add the columns up, as in --column input_tokens=NEW+CACHED."
            )
        summed = "input_tokens" in self._layouts[0][1].sums
        if self._uncounted and (summed or self._options.columns.get("input_tokens")):
            yield (
                f"the requests include {plural(self._uncounted, 'row')} with no failure and no token count. "
                "If those are other records, remove them from the file."
            )

    def facts(self) -> dict[str, Any]:
        tally, sorter, layout = self._tally, self.sorter, self._layouts[0][1]
        self._survey.tell(self._doubts())
        quality = Quality(
            read=tally.read,
            used=sorter.rows - sorter.copies,
            duplicates=sorter.copies,
            skip_reasons=tally.skip_reasons(),
            bad_rows=tally.bad_rows,
            out_of_order=sorter.out_of_order,
            duplicates_that_differ=sorter.copies_that_differ(),
            ids_at_other_times=sorter.ids_at_other_times,
            time_spellings=_nest(tally.spellings),
            unknown={name: sorter.rows - known for name, known in self._known.items()},
            coerced=_nest(tally.coerced),
            own_ids=self._own_ids,
            stray_times=sorter.stray_times,
            no_requests=tally.no_requests_by_count(),
            **self._survey.facts(),
        )
        fresh = [layout for _, layout in self._layouts if not layout.read_before]
        formats = {layout.format.name for layout in fresh} | {source.name for source in tally.sources}
        has_status = any(source.records_failures for source in tally.sources) or any(
            layout.present & {"ok", "error"} or layout.format.fails_without_output for layout in fresh
        )
        unsaid = ("by steps that the rows do not name",) if any(s.derived for s in tally.sources) else ()
        trace = Trace(
            pl.LazyFrame(),
            quality,
            name=self._name,
            format=formats.pop() if len(formats) == 1 else own.TABLE.name,
            block_size=layout.block_size if tally.has_block_ids else None,
            relative_clock=sorter.relative_clock,
            timed=layout.timed,
            synthetic=tally.synthetic,
            records_failures=has_status or self._failed,
            selection=tuple(self._samples),
            kept=tuple(self._kept),
            derived=tuple(self._derived) or unsaid,
            fingerprint=cache.digest(self._content.hexdigest(), self._options.key()),
        )
        return stored.describe(trace)


def _nothing() -> None:
    pass


def _kind(layout: Layout, named: bool = True) -> str:
    blocks = f" with blocks of {layout.block_size}" if "block_ids" in layout.present else ""
    return f"{layout.format.name if named else ''}{blocks}{'' if layout.timed else ', no times'}"


def _nest(counts: Counter[tuple[str, str]]) -> dict[str, dict[str, int]]:
    nested: dict[str, dict[str, int]] = {}
    for (column, kind), count in sorted(counts.items()):
        nested.setdefault(column, {})[kind] = count
    return nested
