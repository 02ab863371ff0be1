"""JSON rows, one a line or in one array.

The JSON loader of `datasets` stops at the first broken line and turns date-like text into timestamps.
"""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from replay.generate.text_rows import Rows, TextRows, opener
from traceio.common.errors import TraceError

SUFFIXES = (".jsonl", ".ndjson", ".json")


def is_json(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def json_rows(paths: Sequence[Path], limit: int | None) -> TextRows:
    return TextRows(paths, _read, limit, remedy=" Give a file with one JSON object a line.")


def _read(path: Path) -> Rows:
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    try:
        with opener(path)(path, "rb") as file:
            start = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
            file.seek(start)
            is_array = ".json" in map(str.lower, path.suffixes) and file.read(4096).lstrip().startswith(b"[")
            file.seek(start)
            items = msgspec.json.decode(file.read(), type=list[msgspec.Raw]) if is_array else file
            for number, item in enumerate(items, start=1):
                if isinstance(item, bytes) and item.isspace():
                    continue
                try:
                    yield decode(item)
                except (ValueError, RecursionError) as error:
                    place = "item" if is_array else "line"
                    yield f"{path.name}, {place} {number}: not a JSON object ({error})."
    except (OSError, EOFError, msgspec.DecodeError) as error:
        raise TraceError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).") from None
