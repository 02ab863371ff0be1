"""A file that may change while it is read. It may grow, as a live log does, but nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from traceio.common import cache
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.parse import textfile


def changed_while_read(name: str) -> TraceError:
    return TraceError(
        f"{name} was rewritten while it was read, so its rows may be a blend. Read it again once it is whole."
    )


class WatchedFile:
    """Make it before opening the file, and show it every byte that is read. Those go on into `content`."""

    def __init__(self, path: Path, name: str, content: xxhash.xxh3_128) -> None:
        self._path, self.name = path, name
        self._stamp, self._first_size = cache.stamp(path), path.stat().st_size
        self._content, self._before, self._seen, self._size = content, content.copy(), content.digest(), 0
        self.may_grow, self.cut_off = True, False

    def saw(self, data: bytes | memoryview) -> None:
        self._content.update(data)
        self._seen, self._size = self._content.digest(), self._size + len(data)

    def whole_lines(self, text: Iterator[bytes], skip_bad: bool) -> Iterator[bytes]:
        """The text, less a last line that is still being written or, with `skip_bad`, is cut off."""
        held: list[bytes] = []  # from the last chunk that has a line end
        try:
            for chunk in text:
                if b"\n" in chunk or len(held) * textfile.CHUNK_BYTES > textfile.MAX_LINE_BYTES:
                    yield from held
                    held = []
                held.append(chunk)
        except textfile.CutOff:
            if not skip_bad:
                raise
            self.cut_off = True
        if held and not held[-1].endswith(b"\n") and (self.cut_off or self._has_grown()):
            held = [held[0][: held[0].rfind(b"\n") + 1]]
            if not self.cut_off:
                note(
                    f"{self.name} is still being written. Its unfinished last line is left for the next read."
                )
        yield from filter(None, held)

    def _has_grown(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > self._first_size

    def refuse_rewritten(self) -> None:
        with suppress(OSError):
            if cache.stamp(self._path) == self._stamp or (self.may_grow and self._starts_as_read()):
                return
        raise changed_while_read(self.name)

    def _starts_as_read(self) -> bool:
        now, left = self._before.copy(), self._size
        with self._path.open("rb") as file:
            while data := file.read(min(left, textfile.CHUNK_BYTES)):
                now.update(data)
                left -= len(data)
        return now.digest() == self._seen
