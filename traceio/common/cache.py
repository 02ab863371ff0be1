"""The cache folder: where it is, how a source's copy is named, and which copies may go.

A process holds a shared lock on every copy that it reads and every scratch folder that it writes. Whatever
is out of date is removed only if nobody holds it, so a trace stays readable after its source has changed.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

SCRATCH = ".datasys-trace-"
_SAMPLED_BYTES = 1 << 20
_held: dict[Path, int] = {}


def cache_dir() -> Path:
    """$DATASYS_TRACE_CACHE, else `datasys-trace` in the user's cache folder. It may not exist yet."""
    if folder := os.environ.get("DATASYS_TRACE_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "datasys-trace"


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def stamp(path: Path) -> str:
    """Text that changes when the file does. The ends are hashed too, as file times can be coarse."""
    with path.open("rb") as file:
        facts = os.fstat(file.fileno())
        ends = xxhash.xxh3_128(file.read(_SAMPLED_BYTES))
        file.seek(max(file.tell(), facts.st_size - _SAMPLED_BYTES))
        ends.update(file.read(_SAMPLED_BYTES))
    return digest(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino, ends.hexdigest())


def _lock(path: Path, exclusive: bool) -> int:
    """Open and lock a file or folder. Where there are no locks, nothing counts as free to remove."""
    if sys.platform == "win32":
        raise OSError("no locks")
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def hold(path: Path) -> None:
    """Keep other readers from removing a copy while this process lives."""
    with suppress(OSError):
        descriptor = _lock(path, exclusive=False)
        if (earlier := _held.get(path)) is not None:
            os.close(earlier)
        _held[path] = descriptor


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """As `hold`, for the length of a block."""
    hold(path)
    try:
        yield
    finally:
        if path in _held:
            os.close(_held.pop(path))


def remove_unheld(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            descriptor = _lock(path, exclusive=True)
            try:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            finally:
                os.close(descriptor)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A folder for work in progress. Those that killed processes left are cleared away."""
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            # A new folder may not be locked yet.
            if folder.stat().st_mtime < time.time() - 60:
                remove_unheld([folder])
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=parent))
    with holding(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
