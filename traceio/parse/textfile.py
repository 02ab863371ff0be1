"""A file as people save it, turned into blocks of UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from traceio.common.errors import TraceError

MAX_LINE_BYTES = 64 << 20
CHUNK_BYTES = 1 << 20
TOO_LONG = b"\0too long\n"  # stands in for a line past the limit
PAST_THE_LIMIT = f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
TOO_LONG_MESSAGE = f"the line is {PAST_THE_LIMIT}"

_BLANK = re.compile(rb"[\s\x1a]*|```[a-z]*\s*")
# UTF-16 or UTF-32: by its mark or, for ASCII with none, by where the zero bytes fall.
_WIDE = re.compile(rb"\xff\xfe|(?:\0\0)?\xfe\xff|(?:[^\0]\0){4}|(?:\0[^\0]){4}")
_NOT_A_TRACE = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the file with `git lfs pull`",
    rb"(?i)<(!doctype|html|head|body|title|\?xml|error)": (
        "is a web page, probably an error page saved by a failed download. Download the raw file again"
    ),
    rb"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    rb"PAR1": "is Parquet, which is read only as it is. Decompress it, or pass it to traceio.read",
    rb"(?s).{250,257}ustar[\x00 ]": "is a tar archive. Unpack it",
}


class EmptyFile(TraceError):
    pass


class CutOff(TraceError):
    """An archive ends early. All the text before that point has been given."""


class Block(NamedTuple):
    """Whole lines, an entry on each. Only a file's last may lack its line end."""

    numbers: Sequence[int]  # the line in the file where each entry starts, from 1
    start: bytes
    chunk: bytes = b""  # the text goes on in this, which spares a copy,
    end: int = 0  # up to here

    def pieces(self) -> tuple[bytes, memoryview]:
        return self.start, memoryview(self.chunk)[: self.end]

    def text(self) -> bytes:
        return b"".join(self.pieces()) if self.end else self.start

    def lines(self) -> list[bytes]:
        return io.BytesIO(self.text()).readlines()

    def size(self) -> int:
        return len(self.start) + self.end

    def has(self, letter: bytes) -> bool:
        return letter in self.start or self.chunk.find(letter, 0, self.end) >= 0


class _Watched(io.RawIOBase):
    """A file that reports the bytes read from it, starting with those already taken to look at."""

    def __init__(self, file: IO[bytes], head: bytes, watch: Callable[[bytes], object] | None) -> None:
        self._file, self._head, self._watch = file, head, watch

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        size = CHUNK_BYTES if size is None or size < 0 else size
        if self._head:
            data, self._head = self._head[:size], self._head[size:]
        else:
            data = self._file.read(size)
        if self._watch:
            self._watch(data)
        return data


def _decompressed(file: IO[bytes], name: str, watch: Callable[[bytes], object] | None) -> Iterator[bytes]:
    head = file.read(4096)
    stream: Any = _Watched(file, head, watch)
    damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error)
    if head.startswith(b"\x1f\x8b"):
        import gzip

        stream = gzip.GzipFile(fileobj=stream)
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        import pyarrow as pa

        stream = pa.CompressedInputStream(stream, "zstd")
    elif re.match(rb"BZh[1-9]1AY", head):
        import bz2

        stream = bz2.BZ2File(stream)
    elif head.startswith(b"\xfd7zXZ"):
        import lzma

        stream, damage = lzma.LZMAFile(stream), (*damage, lzma.LZMAError)  # noqa: SIM115
    else:
        stream.read(len(head))
        yield head + stream.read(max(CHUNK_BYTES - len(head), 0))
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        return
    # A read that fails gives up what it had decoded. Arrow has no `read1`, so it is asked for little.
    read = (
        partial(stream.read1, CHUNK_BYTES)
        if isinstance(stream, io.BufferedIOBase)
        else partial(stream.read, 1 << 14)
    )
    held = bytearray()
    try:
        while piece := read():
            held += piece
            if len(held) >= CHUNK_BYTES:
                yield bytes(held)
                held.clear()
    except damage as error:
        if not isinstance(error, EOFError) and "Truncated" not in str(error):
            raise TraceError(f"{name} is cut off or damaged ({error}). Copy or download it again.") from error
        if held:
            yield bytes(held)
        raise CutOff(
            f"{name} is cut off or damaged ({error}). Copy or download it again, or read the rows before the "
            "cut with --skip-bad."
        ) from error
    if held:
        yield bytes(held)


def chunks(file: IO[bytes], name: str, watch: Callable[[bytes], object] | None = None) -> Iterator[bytes]:
    """The file's text as UTF-8, never empty. `watch` sees every byte as it is stored."""
    raw = _decompressed(file, name, watch)
    head = next(raw, b"")
    if _WIDE.match(head):
        raw = _transcoded(itertools.chain([head], raw), json.detect_encoding(head), name)
        head = next(raw, b"")
    while head.startswith(codecs.BOM_UTF8):
        head = head[3:]
    while not head.strip() and len(head) < MAX_LINE_BYTES and (more := next(raw, None)):
        head += more
    text = head.lstrip()
    if not text:
        raise EmptyFile(f"{name}, line 1: the file is empty. Check the download or export that wrote it.")
    line = head.count(b"\n", 0, len(head) - len(text)) + 1
    for pattern, problem in _NOT_A_TRACE.items():
        if re.match(pattern, text):
            raise TraceError(f"{name}, line {line}: this {problem}.")
    if b"\0" in text[:512].split(b"\n")[0] and not text.startswith(b"{"):
        raise TraceError(f"{name}, line {line}: this is binary data. A trace is JSONL, CSV or Parquet.")
    old_mac = b"\r" in text and b"\n" not in text and not text.endswith(b"\r\r") and text.count(b"\r") > 1
    for chunk in itertools.chain([head], raw):
        yield chunk.replace(b"\r", b"\n") if old_mac else chunk


def _transcoded(raw: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    # A character cut off by the end of the file becomes U+FFFD, so its row is refused like any cut-off row.
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for chunk in raw:
            yield decoder.decode(chunk).encode()
    except UnicodeError as error:
        raise TraceError(f"{name} starts as {encoding.upper()} but is not. Save it as UTF-8.") from error
    if decoder.getstate()[0]:
        yield "\ufffd".encode()


def line_blocks(text: Iterable[bytes], limit: int | None = None) -> Iterator[Block]:
    """Whole lines, with their endings. A line past the limit is given up at once, as `TOO_LONG`."""
    number, size, dropping, limit = 1, 0, False, limit or MAX_LINE_BYTES
    unfinished: list[bytes] = []
    for chunk in text:
        start = b""
        if (first := chunk.find(b"\n") + 1) and (dropping or size + first > limit):
            start, chunk = b"" if dropping else TOO_LONG, chunk[first:]
        elif first:
            start = b"".join(unfinished)
        if first:
            unfinished, size, dropping = [], 0, False
        end = chunk.rfind(b"\n") + 1
        if count := (start == TOO_LONG) + _line_ends(chunk):
            yield Block(range(number, number + count), start, chunk, end)
            number += count
        if end < len(chunk) and not dropping:
            unfinished.append(chunk[end:])
            size += len(chunk) - end
        if size > limit:
            yield Block(range(number, number + 1), TOO_LONG)
            number, unfinished, size, dropping = number + 1, [], 0, True
    if unfinished:
        yield Block([number], b"".join(unfinished))


def _line_ends(chunk: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))  # `bytes.count` is slower


def numbered(blocks: Iterable[Block]) -> Iterator[tuple[int, bytes]]:
    return itertools.chain.from_iterable(zip(block.numbers, block.lines(), strict=True) for block in blocks)


def is_blank(line: bytes) -> bool:
    """Whether a line holds only white space, the end-of-file mark of DOS, or a Markdown code fence."""
    return _BLANK.fullmatch(line) is not None
