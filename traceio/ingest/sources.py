"""From what the user names to the files that are meant."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from traceio.common.errors import TraceError
from traceio.swissai.download import fetch
from traceio.swissai.locate import CONFIGS, find_local

_TRACE_FILE = re.compile(r"[^._].*\.(?:jsonl|ndjson|json|csv|tsv|parquet)(?:\.(?:gz|zst|zstd|bz2|xz))?", re.I)


def files(sources: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The files in the order given, those of a glob or folder by name, and each only once."""
    if not sources:
        raise TraceError("No trace was named.")
    found: dict[Path, Path] = {}
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise TraceError(
                f"Cannot read a {type(source).__name__}. Give paths, a config name, a frame or a Dataset."
            )
        try:
            for path in _expand(os.fspath(source)):
                found.setdefault(path.resolve(), path)
        except OSError as error:
            raise TraceError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
    return list(found.values())


def _expand(source: str) -> list[Path]:
    if source == "-":
        return [Path("/dev/stdin")]
    if not source:
        raise TraceError("The trace's name is empty.")
    path = Path(source).expanduser()
    if source in CONFIGS and not path.is_file() and not (path.is_dir() and _in_folder(path)):
        return [find_local(source) or fetch(source)]
    if path.is_dir():
        if inside := _in_folder(path):
            return inside
        raise TraceError(f"The folder {source} holds no .jsonl, .json, .csv, .tsv or .parquet file.")
    if path.exists():
        return [path]
    if "://" in source:
        raise TraceError(f"{source} is a URL. Download the file, and give its path.")
    # Brackets are more often part of a folder's name than a pattern.
    for pattern in (str(path).replace("[", "[[]"), str(path)):
        if matches := [Path(m) for m in glob.glob(pattern, recursive=True) if Path(m).is_file()]:  # noqa: PTH207
            return sorted(matches, key=_natural)
    raise TraceError(f"No file, folder or config is named {source}. The configs are: {', '.join(CONFIGS)}.")


def _in_folder(folder: Path) -> list[Path]:
    """The trace files in a folder, else in the folders directly below it."""
    for pattern in ("*", "[!._]*/*"):
        paths = [path for path in folder.glob(pattern) if _TRACE_FILE.fullmatch(path.name) and path.is_file()]
        # Beside other kinds of file, a .json file is a note about them.
        if paths := [path for path in paths if path.suffix.lower() != ".json"] or paths:
            return sorted(paths, key=_natural)
    return []


def _natural(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
