"""The rows whose id may be another row's too. They are few, so the sorter can then judge them as usual."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.common.errors import TraceError
from traceio.common.remote import at_home
from traceio.common.workers import Runner
from traceio.formats.record import kept_role
from traceio.inplace.scan import ScanPart, each
from traceio.links import UNIQUE_ID_BYTES
from traceio.stored import CACHE_SCHEMA

MOST_REPEATS = 1_000_000
BUCKET_ROWS = 20_000_000

Hashes = NDArray[np.uint64]
Scratch = Callable[[], AbstractContextManager[Path]]


class TooManyRepeats(TraceError):
    pass


class Ids(NamedTuple):
    """Of one slice."""

    longest: int  # in bytes
    bounds: tuple[int, int] | None = None  # where they are numbers
    rising: bool = False

    @classmethod
    def of(cls, ids: pl.Series) -> Ids:
        if ids.dtype == pl.String:
            return cls(int(ids.str.len_bytes().to_numpy().max()))
        numbers = ids.to_numpy()
        bounds = int(numbers.min()), int(numbers.max())
        return cls(max(len(str(end)) for end in bounds), bounds, bool((numbers[1:] > numbers[:-1]).all()))


def suspects(
    name: str,
    shares: Sequence[ScanPart],
    ids: Sequence[tuple[int, Ids]],
    relative: bool,
    run: Runner,
    scratch: Scratch,
) -> Iterator[pl.DataFrame]:
    """In file order. `ids` has each slice's file too, and `relative` says that no arrival is a date."""
    by_file = relative and all(some.longest < UNIQUE_ID_BYTES for _, some in ids)
    ranges = sorted((file * by_file, *some.bounds) for file, some in ids if some.bounds and some.rising)
    if len(ranges) == len(ids) and all(a[::2] < b[:2] for a, b in itertools.pairwise(ranges)):
        return
    key = partial(_key, as_text=not all(some.bounds for _, some in ids), by_file=by_file)
    parts, title = [share.part for share in shares], f"Comparing the ids of {name}"
    buckets = 1 + sum(part.size for part in parts) // BUCKET_ROWS
    with scratch() as folder:
        for split in each(run, title, parts, (partial(_split, s, key, buckets) for s in shares)):
            for number, hashes in enumerate(split):
                with (folder / str(number)).open("ab") as file:
                    file.write(hashes.data)
        repeated: list[Hashes] = []
        for some in at_home(run)(partial(_repeated, folder / str(number)) for number in range(buckets)):
            repeated.append(some)
            if sum(map(len, repeated)) > MOST_REPEATS:
                raise TooManyRepeats(
                    f"{name} is too large to sort here, and over {MOST_REPEATS:,} of its rows repeat an id. "
                    "Give --column id= to count every row as a request, or name fewer files."
                )
    if len(wanted := pl.Series(np.concatenate(repeated))):
        for frames in each(run, title, parts, (partial(_rows, s, key, wanted) for s in shares)):
            yield from frames


def _key(share: ScanPart, as_text: bool, by_file: bool) -> pl.Expr:
    ids = pl.col("id").cast(pl.String) if as_text else pl.col("id")
    return ids.hash().xor(pl.lit(share.extent.source_file * by_file).hash(seed=1))


def _named(share: ScanPart, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    slices = share.part.slices(columns, share.extent.has_bad_rows)
    return (frame.drop_nulls("id") for frame, _ in slices if "id" in frame)


def _split(share: ScanPart, key: Callable[[ScanPart], pl.Expr], buckets: int) -> list[Hashes]:
    found = [frame.select(key(share)).to_series() for frame in _named(share, ["id"])]
    hashes = np.sort(pl.concat([pl.Series([], dtype=pl.UInt64), *found]).to_numpy())
    edges = np.array([2**64 * n // buckets for n in range(1, buckets)], np.uint64)
    return np.split(hashes, np.searchsorted(hashes, edges))


def _repeated(path: Path) -> Hashes:
    hashes = np.fromfile(path, np.uint64)
    hashes.sort()
    return hashes[1:][hashes[1:] == hashes[:-1]]


def _rows(share: ScanPart, key: Callable[[ScanPart], pl.Expr], wanted: pl.Series) -> list[pl.DataFrame]:
    is_wanted = key(share).is_in(wanted.implode())
    if not any(frame.select(is_wanted.any()).item() for frame in _named(share, ["id"])):
        return []
    file = pl.lit(share.extent.source_file, pl.Int32)
    return [
        frame.filter(is_wanted).with_columns(
            pl.col("id").cast(pl.String), source_file=file, id_scope=pl.lit(None, pl.Int64)
        )
        for frame in _named(share, [*CACHE_SCHEMA, *map(kept_role, share.part.file.layout.kept)])
    ]
