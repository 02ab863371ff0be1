"""`read`: from any source to a `Trace`, through the cache."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import polars as pl

from traceio import copies, stored
from traceio.common import cache
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.remote import runner
from traceio.common.words import derivation
from traceio.common.workers import Runner
from traceio.formats.known import Options
from traceio.ingest import sources
from traceio.ingest.watching import changed_while_read
from traceio.trace import SCHEMA, Trace

# Raise this when a change to the reader changes what some source gives, so that older copies go unused.
_READER_VERSION = 11
_NOTED_ROWS = 10


def read(
    source: Any,
    *,
    format: str | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    block_size: int | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    turn_lengths: str | None = None,
    shared_ids: bool = False,
    keep_columns: str | Sequence[str] = (),
    keep_duplicates: bool = False,
    skip_bad: bool = False,
    cache: bool = True,
    jobs: int | None = None,
    ray: str | None = None,
) -> Trace:
    """Read a trace. Input that cannot be read for certain raises `TraceError`.

    Args:
        source: A path, glob, folder or config name, a list of those, a `datasets.Dataset`, or a polars or
            pandas frame.
        format: The format's name, where the content should not decide.
        columns: For your own log, role -> column, such as `{"arrival": "ts"}`.
        time_unit: "s", "ms", "us" or "ns", for times given as numbers.
        block_size: Tokens per block id.
        decimal: "." or ",", where a file leaves open what 1,234 means.
        date_order: "dmy" or "mdy", where a file leaves open what 01/02/2025 means.
        turn_lengths: In Mooncake sessions, whether a length is the "whole" prompt or only its "new" part.
        shared_ids: The files are pieces of one log, so that ids match across them.
        keep_columns: Further columns for the trace to have, as text, such as `["team"]`.
        keep_duplicates: Keep rows that repeat an earlier row's id and arrival.
        skip_bad: Leave out bad rows and list them, where the default is to stop at the first.
        cache: Keep a Parquet copy of files, and use it while they are unchanged.
        jobs: How many parts to parse at once. By default, one for each core that this process may use.
        ray: The address of a Ray cluster, or "auto". It parses the parts, and makes all later passes over a
            Parquet source that is read in place.
    """
    run = runner(jobs, ray)
    options = Options(
        format,
        dict(columns or {}),
        time_unit,
        block_size,
        decimal,
        date_order,
        skip_bad,
        shared_ids,
        turn_lengths,
    )
    options = dataclasses.replace(options, keep_columns=_to_keep(keep_columns))
    if isinstance(source, Trace):
        if dataclasses.replace(_less_kept(options, source.kept), shared_ids=False).key():
            raise TraceError("A Trace is already read. Give the options where it is read from its source.")
        trace = source if ray is None else _scanned_by(run, source)
    else:
        libraries = {kind.__module__.split(".")[0] for kind in type(source).__mro__}
        if libraries & {"polars", "pandas", "pyarrow", "datasets"}:
            config = getattr(source, "config_name", None) if "datasets" in libraries else None
            name = type(source).__name__ if config in (None, "default") else config
            trace = _build([source], name, options, None, run)
        else:
            paths = sources.files(source if isinstance(source, list | tuple) else [source], tell=True)
            trace = _read_files(paths, options, cache, run)
            if not trace.files:
                trace = dataclasses.replace(trace, files=tuple(path.absolute() for path in paths))
        _tell(trace)
    if shared_ids:
        if trace.derived and trace.requests.select(pl.n_unique("id_scope")).collect().item() > 1:
            note(f"The scopes of {trace.name} may give different blocks one id: --shared-ids inflates reuse.")
        trace = stored.with_shared_ids(trace)
    if not keep_duplicates:
        return trace
    if (whole := trace.with_duplicates()) is None:
        raise TraceError(
            f"{trace.name} was converted without its duplicates. Read the original to keep them."
        )
    return whole


def _scanned_by(run: Runner, trace: Trace) -> Trace:
    from traceio.inplace.scanned import ScannedTrace, scanned

    if not isinstance(trace, ScannedTrace) or trace._scan.run == run:
        return trace
    return scanned(trace._blank, dataclasses.replace(trace._scan, run=run), trace._sorting, trace._window)


def _to_keep(names: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in names:
        if name in SCHEMA or name in stored.CACHE_SCHEMA:
            raise TraceError(f"Cannot keep a column as {name!r}: every trace has one of that name already.")
        if name.strip() in ("", "*") or name.startswith(("^", "+")):  # polars would take them for patterns
            raise TraceError(f"Cannot keep a column named {name!r}. Rename it in the file.")
    return names


def _less_kept(options: Options, kept: Sequence[str]) -> Options:
    return dataclasses.replace(options, keep_columns=tuple(set(options.keep_columns) - set(kept)))


def _read_files(paths: list[Path], options: Options, use_cache: bool, run: Runner) -> Trace:
    try:
        name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        if not all(path.is_file() for path in paths):
            return _build(
                [path if path.is_file() else _spool(path) for path in paths], name, options, None, run
            )
        if len(paths) == 1 and sources.is_parquet(paths[0]) and (facts := stored.read_facts(paths[0])):
            return _converted(paths[0], facts, options, use_cache)
        stamps = [cache.stamp(path) for path in (*paths, *sources.companions(paths))]
        all_parquet = all(map(sources.is_parquet, paths))
    except OSError as error:
        raise TraceError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from error
    source = cache.digest([(str(path.resolve()), path.name) for path in paths], options.key())
    state = cache.digest(stamps, _READER_VERSION, stored.FORMAT_VERSION)
    copy = cache.cache_dir() / "traces" / f"{source}-{state}.parquet" if use_cache else None
    if all_parquet:
        from traceio.inplace import opening

        record = copy and copy.with_suffix(".scan")
        if record:
            cache.remove_unheld(
                path for path in record.parent.glob(f"{source}-*") if path.stem != record.stem
            )
        whole = functools.partial(_copied, [path.absolute() for path in paths], name, options, copy, run)
        scratch = functools.partial(_scratch, copy and copy.parent)
        if trace := opening.read(paths, name, options, run, record, whole, scratch, _temporary_file):
            return trace
    return _copied(paths, name, options, copy, run)


def _copied(paths: list[Path], name: str, options: Options, copy: Path | None, run: Runner) -> Trace:
    if copy is None:
        return _build(paths, name, options, None, run)
    with suppress(copies.NoCopy):
        return copies.opened(copy)  # a missing or damaged copy is made again
    source = copy.name.partition("-")[0]
    cache.remove_unheld(path for path in copy.parent.glob(f"{source}-*.parquet") if path != copy)
    return _build(paths, name, options, copy, run)


def _converted(path: Path, facts: dict[str, Any], options: Options, use_cache: bool) -> Trace:
    options = _less_kept(options, facts.get("kept", ()))
    same_size = options.block_size in (None, facts["block_size"])
    if not same_size or dataclasses.replace(options, skip_bad=False, block_size=None, shared_ids=False).key():
        raise TraceError(f"{path.name} is already converted. Give the read options with the original file.")
    steady = path if stored.is_small(path) else _steady_copy(path, use_cache)
    try:
        trace = stored.restore(stored.scan(steady), stored.read_facts(steady) or {})
        return dataclasses.replace(trace, name=path.name)
    except (KeyError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise TraceError(f"{path.name} is damaged. Convert the original again.") from error


def _steady_copy(path: Path, use_cache: bool) -> Path:
    """A large file is scanned anew for each query, and the user may write over it in between."""
    try:
        folder = cache.cache_dir() / "traces" if use_cache else _temporary_folder()
        source, stamp = cache.digest(str(path.resolve())), cache.stamp(path)
        copy = folder / f"{source}-{stamp}.parquet"
        cache.hold(copy)
        if not copy.exists() or copy.stat().st_mtime != copies.UNTOUCHED_S:
            cache.remove_unheld(folder.glob(f"{source}-*.parquet"))
            with cache.scratch(folder) as scratch:
                os.utime(shutil.copyfile(path, scratch / "copy"), (copies.UNTOUCHED_S, copies.UNTOUCHED_S))
                if cache.stamp(path) != stamp:
                    raise changed_while_read(path.name)
                (scratch / "copy").replace(copy)
            cache.hold(copy)
    except OSError as error:
        note(f"Cannot keep a copy of {path.name} ({error.strerror}). Leave it unchanged while it is in use.")
        return path
    return copy


@functools.cache
def _temporary_folder() -> Path:
    """A folder that lasts as long as this process."""
    stack, owner = ExitStack(), os.getpid()
    folder = stack.enter_context(cache.scratch(Path(tempfile.gettempdir())))
    atexit.register(lambda: stack.close() if os.getpid() == owner else None)
    return folder


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    """In the cache if it can be written, as the temporary folder may be in memory."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(cache.scratch(parent or _temporary_folder()))
        except OSError:
            folder = stack.enter_context(cache.scratch(_temporary_folder()))
        yield folder


def _temporary_file() -> Path:
    return _temporary_folder() / os.urandom(8).hex()


def _spool(pipe: Path) -> Path:
    with pipe.open("rb") as source, (path := _temporary_file()).open("wb") as file:
        shutil.copyfileobj(source, file)
    return path


def _build(inputs: Sequence[Any], name: str, options: Options, copy: Path | None, run: Runner) -> Trace:
    """Read into the cache; failing that, into memory with the temporary folder's help; else without it."""
    from traceio.ingest.building import Build

    def attempt(folder: Callable[[], Path] | None, copy: Path | None) -> Trace:
        build = Build(inputs, name, options, folder, run)
        if folder is None or not (copy or build.sorter.spilled):
            return stored.restore(pl.concat(build.windows()).lazy(), build.facts())
        copies.write(written := folder() / "copy", build.windows(), build.facts)
        return copies.move(written, copy or _temporary_file())

    if copy is not None:
        try:
            with cache.scratch(copy.parent) as folder:
                return attempt(lambda: folder, copy)
        except OSError as error:
            note(
                f"Cannot keep a copy in {copy.parent} ({error.strerror or error}), so {name} is read anew "
                "each time. DATASYS_TRACE_CACHE moves the cache."
            )
    with suppress(OSError), ExitStack() as stack:
        return attempt(functools.cache(lambda: stack.enter_context(cache.scratch(_temporary_folder()))), None)
    return attempt(None, None)


def _tell(trace: Trace) -> None:
    """Say what nobody should miss, however the trace is used."""
    quality = trace.quality
    if trace.synthetic:
        note(f"{trace.name} is synthetic: its figures say nothing about real traffic.")
    if trace.derived:
        note(f"{trace.name}: {derivation(trace.derived)}")
    for text in quality.notes:
        note(f"{trace.name}: {text}")
    if quality.skipped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in quality.skip_reasons.items())
        lines = [f"Skipped {quality.skipped:,} of {quality.read:,} rows of {trace.name} ({reasons})."]
        lines += quality.bad_rows[:_NOTED_ROWS]
        if len(quality.bad_rows) > _NOTED_ROWS:
            lines.append("`datasys-trace check` lists more.")
        note("\n  ".join(lines))
    if strays := quality.stray_times:
        kind, cure = (
            ("dated, on a relative clock", "--until")
            if trace.relative_clock
            else ("before 1980, among dates", "--since")
        )
        note(
            f"{strays:,} of the times of {trace.name} are {kind}, which distorts its span and rates. "
            f"{cure} leaves them out."
        )
    if differ := quality.duplicates_that_differ:
        note(
            f"{differ:,} of the duplicate rows of {trace.name} differ in some field from the row they repeat."
        )
