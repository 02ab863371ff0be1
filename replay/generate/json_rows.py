"""JSON rows, one a line or in one array.

The JSON loader of `datasets` stops at the first broken line and turns date-like text into timestamps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from replay.generate.text_rows import Rows, TextRows, chunks, suffix
from traceio.common.errors import TraceError
from traceio.parse import textfile

SUFFIXES = (".jsonl", ".ndjson", ".json")


def is_json(path: Path) -> bool:
    return suffix(path) in SUFFIXES


def json_rows(paths: Sequence[Path], limit: int | None) -> TextRows:
    return TextRows(paths, _read, limit, remedy=" Give a file with one JSON object a line.")


def _read(path: Path) -> Rows:
    # Stricter than the trace reader's parser: NaN or half a surrogate pair could be neither sent nor stored.
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    for place, number, item in _items(path):
        try:
            yield decode(item)
        except (ValueError, RecursionError) as error:
            problem = (
                textfile.TOO_LONG_MESSAGE if item == textfile.TOO_LONG else f"not a JSON object ({error})"
            )
            yield f"{path.name}, {place} {number}: {problem}."


def _items(path: Path) -> Iterator[tuple[str, int, bytes | msgspec.Raw]]:
    text = chunks(path)
    head = next(text, b"")
    text = chain([head], text)
    if suffix(path) == ".json" and head.lstrip().startswith(b"["):
        try:
            items = msgspec.json.decode(b"".join(text), type=list[msgspec.Raw])
        except msgspec.DecodeError as error:
            raise TraceError(f"{path}: cannot be read ({error}).") from None
        return (("item", number, item) for number, item in enumerate(items, start=1))
    lines = textfile.numbered(textfile.line_blocks(text))
    return (("line", number, line) for number, line in lines if not line.isspace())
