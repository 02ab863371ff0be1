"""The sorted copy that is kept of a source: a folder of Parquet pieces, so that several cores write it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from traceio import stored
from traceio.common import cache
from traceio.common.workers import beside_polars
from traceio.trace import Trace

# Every file of a copy gets this time, so that a later write shows without reading the whole copy.
UNTOUCHED_S = 1_700_000_000
_FACTS = "facts.json"


class NoCopy(OSError):
    def __init__(self) -> None:
        super().__init__("the copy is missing, or has changed since it was written")


def write(folder: Path, frames: Iterable[pl.DataFrame], facts: Callable[[], dict[str, Any]]) -> None:
    """Make the folder. `facts` is asked last, when all rows have been seen."""
    folder.mkdir()
    tasks = (partial(_write_piece, frame, _piece(folder, at)) for at, frame in enumerate(frames))
    paths = list(beside_polars()(tasks))
    (folder / _FACTS).write_text(json.dumps({"pieces": len(paths), **facts()}))
    for path in (*paths, folder / _FACTS):
        os.utime(path, (UNTOUCHED_S, UNTOUCHED_S))


def _piece(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.parquet"


def _write_piece(frame: pl.DataFrame, path: Path) -> Path:
    with path.open("wb") as file:
        try:
            frame.write_parquet(file, compression="uncompressed", row_group_size=stored.GROUP_ROWS)
        except pl.exceptions.ComputeError as error:  # as polars reports a full disk
            raise OSError(str(error).rpartition("IO error: ")[2]) from error
    return path


def opened(folder: Path) -> Trace:
    """A small copy is read at once. A large one is kept from removal while this process lives."""
    try:
        facts = json.loads((folder / _FACTS).read_bytes())
        paths = [_piece(folder, number) for number in range(facts["pieces"])]
        if not stored.is_small(*paths):
            cache.hold(folder)
        if any(path.stat().st_mtime != UNTOUCHED_S for path in (*paths, folder / _FACTS)):
            raise NoCopy
        return stored.restore(stored.scan(*paths), facts)
    except (OSError, ValueError, KeyError, TypeError, pl.exceptions.PolarsError) as error:
        raise NoCopy from error


def move(written: Path, folder: Path) -> Trace:
    """Put a new copy in place, unless another process has done so. A damaged one ends beside `written`."""
    try:
        written.replace(folder)
    except OSError:
        with suppress(NoCopy):
            return opened(folder)
        folder.replace(written.with_suffix(".damaged"))
        written.replace(folder)
    return opened(folder)
