"""What a writer checks first, so that no file of the user's is lost."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from traceio.common.errors import TraceError


def refuse_source(out: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is one of the files being read, under whatever name."""
    if out.exists() and any(source.exists() and source.samefile(out) for source in sources):
        raise TraceError(f"{out} is a source of the trace, and would be lost. Give another name.")


def refuse_filled(folder: Path, ours: Collection[str] = ()) -> None:
    """Refuse anything but a new or empty folder. Entries named in `ours` do not count."""
    if folder.exists() and (not folder.is_dir() or any(path.name not in ours for path in folder.iterdir())):
        raise TraceError(f"{folder} exists and is not an empty folder. Choose another, or remove it.")
