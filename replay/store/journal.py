"""An append-only file of results, so that an interrupted job loses nothing and can be resumed.

The file is JSON lines: a header with the settings, then one record a line.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from traceio.common.errors import TraceError

FORMAT_VERSION = 1
SYNC_EVERY_S = 0.5
# Settings whose values would tell a user nothing.
_DIGESTS = {
    "trace": "the trace or its selection",
    "tokens": "the tokenizer",
    "totals": "the plan",
    "content": "the source's content",
}


def check_version(stored: object, path: Path) -> None:
    """Refuse a stored file that this version cannot read."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise TraceError(f"{path}: not written by datasys-trace (it has no format_version).")
    if version > FORMAT_VERSION:
        raise TraceError(
            f"{path}: format {version} is newer than this version reads ({FORMAT_VERSION}). "
            "Upgrade datasys-trace."
        )


class Journal:
    """Opens `path` for appending, or creates it.

    `settings` must equal those that an existing journal was started with. `notes` are facts of the first
    start that may differ later, such as a random salt: `.notes` gives back the stored ones. `.resumed` says
    whether the file was there. Only one process can have a journal open.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], notes: Mapping[str, Any] | None = None):
        self.path = path
        self._encode = msgspec.json.Encoder().encode
        header = {"format_version": FORMAT_VERSION, "settings": settings, "notes": notes or {}}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab+", buffering=0)
        except OSError as error:
            raise self._unwritable(error, "Choose another folder") from None
        try:
            self._lock()
            stored = read_header(path)
            self.resumed = stored is not None
            if stored is not None:
                check_settings(stored, settings, path)
            # A kill or a full disk can leave half a line.
            self._file.truncate(_end_of_last_line(path))
            if stored is None:
                self.append(header)
        except BaseException:
            self._file.close()
            raise
        self.notes: dict[str, Any] = stored["notes"] if stored else dict(notes or {})
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync, name="journal-sync", daemon=True)
        self._syncer.start()

    def append(self, record: object) -> None:
        """Hand one record (anything msgspec encodes) to the kernel, where it outlives this process."""
        self.append_lines(self._encode(record) + b"\n")

    def append_lines(self, lines: bytes) -> None:
        """The same for records that are already encoded."""
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError as error:
            raise self._unwritable(error, "Make room, then use --resume") from None

    def records(self, kind: Any = Any) -> Iterator[Any]:
        """The records so far, in the order written, decoded as `kind`."""
        return (record for _, record in read_records(self.path, kind))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._syncer.join()
        self._file.close()

    def _unwritable(self, error: OSError, remedy: str) -> TraceError:
        return TraceError(f"{self.path}: cannot be written ({error.strerror}). {remedy}.")

    def _lock(self) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TraceError(f"{self.path.parent}: another process is still writing here.") from None
        except OSError:
            pass  # some network file systems have no locks

    def _sync(self) -> None:
        """Waiting for the disk takes milliseconds, so it happens off the sending thread."""
        with suppress(OSError):  # some file systems cannot; the records are with the kernel all the same
            while not self._closing.wait(SYNC_EVERY_S):
                os.fsync(self._file.fileno())
            os.fsync(self._file.fileno())


def read_header(path: Path) -> dict[str, Any] | None:
    """A journal's `settings` and `notes`, or None where there is no journal yet."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return None
    try:
        header = msgspec.json.decode(line)
    except msgspec.DecodeError:
        header = None
    check_version(header, path)
    return header


def check_settings(header: Mapping[str, Any], settings: Mapping[str, Any], path: Path) -> None:
    """Refuse to continue a journal with other settings than its header's, naming those that differ."""
    old, new = header["settings"], msgspec.json.decode(msgspec.json.encode(settings))
    changes = [
        f"{_DIGESTS[key]} changed"
        if key in _DIGESTS
        else f"{key} was {_shown(old.get(key))}, now {_shown(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise TraceError(
            f"{path.parent}: cannot resume, as {'; '.join(changes)}. "
            "Go back to what it was started with, or choose another output folder."
        )


def _shown(value: object) -> str:
    return "not set" if value is None else f"{value!r:.70}"


def read_records(path: Path, kind: Any = Any) -> Iterator[tuple[int, Any]]:
    """Each record, with its offset in the file."""
    decode = msgspec.json.Decoder(kind).decode
    with path.open("rb") as file:
        offset = len(file.readline())
        for number, line in enumerate(file, start=2):
            if not line.endswith(b"\n"):
                return
            try:
                yield offset, decode(line)
            except msgspec.DecodeError as error:
                raise TraceError(
                    f"{path}, line {number}: damaged ({error}). Delete that line to have it done again."
                ) from None
            offset += len(line)


def read_at(path: Path, offsets: Iterable[int], kind: Any = Any) -> Iterator[Any]:
    """The records at offsets that `read_records` gave, and None for an offset of 0."""
    decode = msgspec.json.Decoder(kind).decode
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield decode(file.readline()) if offset else None


def _end_of_last_line(path: Path) -> int:
    with path.open("rb") as file:
        return sum(len(line) for line in file if line.endswith(b"\n"))
