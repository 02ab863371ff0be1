"""Writing a file so that it is either whole or absent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from traceio.common.errors import TraceError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once the block ends well."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise TraceError(f"cannot write {path}: it is a folder or a device; give a file name")
    temporary = path.parent / f".{path.name[:100]}.{os.urandom(4).hex()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
