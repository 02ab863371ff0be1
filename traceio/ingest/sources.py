"""From what the user names to the files that are meant."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.formats.known import COMPANIONS
from traceio.swissai.download import fetch
from traceio.swissai.locate import CONFIGS, find_local
from traceio.synth.sample import SAMPLE, sample_file

_PACKED = r"(?:\.(?:gz|zst|zstd|bz2|xz))?"
_ROTATED = r"(?:[-._][0-9][-0-9_.:T]*)?"  # a number or a date
_TRACE_FILE = re.compile(rf"[^._].*\.(?:jsonl|ndjson|json|csv|tsv|parquet){_PACKED}{_ROTATED}{_PACKED}", re.I)
_HUB_SHARD = re.compile(r"(train|test|validation)-[0-9]{5}(?:-of-[0-9]{5})?\.parquet")
_NOTED_NAMES = 10


def files(sources: Sequence[str | os.PathLike[str]], *, tell: bool = False) -> list[Path]:
    """The files in the order given, those of a glob or folder by name, and each only once.

    With `tell`, a note lists what a folder holds or a pattern matches besides.
    """
    if not sources:
        raise TraceError("No trace was named.")
    found: dict[Path, Path] = {}
    beside: list[Path] = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise TraceError(
                f"Cannot read a {type(source).__name__}. Give paths, a config name, a frame or a Dataset."
            )
        try:
            for path in _expand(os.fspath(source), beside):
                found.setdefault(path.resolve(), path)
        except OSError as error:
            raise TraceError(f"Cannot read {error.filename or source}: {error.strerror}.") from error
    if tell and beside:
        _tell_passed_over(beside, {*found, *(folder for path in found for folder in path.parents)})
    return list(found.values())


def _tell_passed_over(paths: list[Path], taken: set[Path]) -> None:
    paths = [path for path in paths if path.name not in ("README.md", *COMPANIONS)]
    passed = sorted({path for path in paths if path.resolve() not in taken}, key=_natural)
    # What may hold requests comes first, so that a long list does not hide it.
    passed.sort(key=lambda path: not (path.is_dir() or _TRACE_FILE.fullmatch(path.name)))
    if names := [f"{path}{os.sep if path.is_dir() else ''}" for path in passed[:_NOTED_NAMES]]:
        more = f" and {len(passed) - len(names):,} more" if len(passed) > len(names) else ""
        note(f"Passed over {', '.join(names)}{more}. To read a file or folder too, name it.")


def _expand(source: str, beside: list[Path]) -> list[Path]:
    """The files that are meant. All that was looked at is added to `beside`."""
    if source == "-":
        return [Path("/dev/stdin")]
    if not source:
        raise TraceError("The trace's name is empty.")
    path = Path(source).expanduser()
    if source in (*CONFIGS, SAMPLE) and not path.is_file() and not (path.is_dir() and _in_folder(path)):
        return [sample_file() if source == SAMPLE else find_local(source) or fetch(source)]
    if path.is_dir():
        if inside := _in_folder(path):
            beside += [
                entry
                for folder in {path, *(file.parent for file in inside)}
                for entry in folder.glob("[!.]*")
            ]
            return inside
        raise TraceError(f"The folder {source} holds no .jsonl, .json, .csv, .tsv or .parquet file.")
    if path.exists():
        return [path]
    if "://" in source:
        raise TraceError(f"{source} is a URL. Download the file, and give its path.")
    # Brackets are more often part of a folder's name than a pattern.
    for pattern in (str(path).replace("[", "[[]"), str(path)):
        matches = list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        if inside := _filled([match for match in matches if match.is_file()]):
            beside += matches
            return inside
    raise TraceError(
        f"No file, folder or config is named {source}. The configs are: {', '.join(CONFIGS)}. "
        f"`{SAMPLE}` is a small synthetic trace."
    )


def _in_folder(folder: Path) -> list[Path]:
    """The trace files in a folder, else in the folders directly below it."""
    for pattern in ("*", "[!._]*/*"):
        paths = [path for path in folder.glob(pattern) if _TRACE_FILE.fullmatch(path.name) and path.is_file()]
        paths = _filled([path for path in paths if path.name not in COMPANIONS])
        # Beside other kinds of file, a .json file is a note about them.
        if paths := [path for path in paths if path.suffix.lower() != ".json"] or paths:
            return paths
    return []


def _filled(paths: list[Path]) -> list[Path]:
    """By name, and without the empty files, which a log is just after its rotation."""
    return sorted([path for path in paths if path.stat().st_size] or paths, key=_natural)


def companions(paths: Sequence[Path]) -> list[Path]:
    """The files beside these on which a read of them may depend."""
    beside = (folder / name for folder in {path.parent for path in paths} for name in COMPANIONS)
    return sorted(path for path in beside if path.is_file())


def shard_scope(path: Path) -> int | None:
    """The id scope of a Parquet file that is one shard of a data set's split."""
    import polars as pl

    from traceio import scopes

    with path.open("rb") as file:
        if source := pl.read_parquet_metadata(file).get("datasys_trace_ids"):
            return scopes.named(source)
    shard = _HUB_SHARD.fullmatch(path.name)
    return scopes.named(str(path.parent.resolve()), shard[1]) if shard else None


def _natural(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
