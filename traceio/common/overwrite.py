"""What a writer checks first, so that no file of the user's is lost."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from traceio.common.errors import TraceError


def refuse_source(sources: Collection[Path], *outputs: str | os.PathLike[str]) -> None:
    """Refuse an output that is one of the files being read, or a folder above one, under whatever name.

    For a trace, `sources` is `Trace.files`: what its folders and patterns stood for when it was read.
    """
    for out in map(Path, outputs):
        # Resolved first, as a writer makes the missing folder of `new/../log.csv`.
        if not (place := Path(os.path.realpath(out))).exists():
            continue
        for source in filter(Path.exists, sources):
            if source.samefile(place):
                raise TraceError(f"{out} is a source of this command, and would be lost. Give another name.")
            if source.resolve().is_relative_to(place):
                raise TraceError(f"{out} holds {source.name}, which is being read. Give another name.")


def refuse_filled(folder: Path, ours: Collection[str] = ()) -> None:
    """Refuse anything but a new or empty folder. Entries named in `ours` do not count."""
    if folder.exists() and (not folder.is_dir() or any(path.name not in ours for path in folder.iterdir())):
        raise TraceError(f"{folder} exists and is not an empty folder. Choose another, or remove it.")
