"""Writing a file so that it is either whole or absent."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from traceio.common import cache, interrupts
from traceio.common.errors import TraceError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once the block ends well."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise TraceError(f"cannot write {path}: it is a folder or a device; give a file name")
    stem = f".{path.name[:50]}"  # a character takes up to 4 of a name's 255 bytes
    temporary = path.parent / f"{stem}.{os.urandom(4).hex()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        cache.remove_unheld(path.parent.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 8}.tmp"))  # of killed runs
        temporary.touch()
        with cache.holding(temporary):
            yield temporary
            interrupts.check()
            temporary.replace(path)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
