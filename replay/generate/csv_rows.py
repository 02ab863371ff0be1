"""CSV and TSV rows, with every cell as the text that was written.

The loader of `datasets` guesses types, shifts all columns when a row has one cell too many, and lets a
stray quote swallow the next rows.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets

from replay.generate.text_rows import Rows, TextRows, opener, suffix
from traceio.common.errors import TraceError
from traceio.parse.textfile import MAX_LINE_BYTES

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def separator(path: Path) -> str | None:
    return SEPARATORS.get(suffix(path))


def csv_rows(paths: Sequence[Path], limit: int | None) -> TextRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    quoting = {path: _has_quoting(path) for path in paths}
    rows = TextRows(paths, lambda path: _read(path, quoting[path]), limit)
    rows.features = datasets.Features(dict.fromkeys(rows.features, datasets.Value("string")))
    return rows


class _StrayQuote(TraceError):
    pass


def _has_quoting(path: Path) -> bool:
    """Some programs quote the cells of a TSV file as in CSV, and others write them bare."""
    if separator(path) == "\t":
        try:
            for _ in _records(path, quoting=True):
                pass
        except _StrayQuote:
            return False
    return True


def _read(path: Path, quoting: bool) -> Rows:
    records = _records(path, quoting)
    line, header = next(records, (1, []))
    names = [name or f"Unnamed: {at}" for at, name in enumerate(header)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise TraceError(f"{path.name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    for line, cells in records:
        if any(cells[len(names) :]):
            yield (
                f"{path.name}, line {line}: the row has {len(cells)} cells and the header {len(names)}. "
                "Put quotes around a cell that holds the separator."
            )
        else:
            yield dict.fromkeys(names) | {n: cell for n, cell in zip(names, cells, strict=False) if cell}


def _records(path: Path, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells."""
    line = 1
    try:
        with opener(path)(path, "rt", encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file,
                delimiter=separator(path) or ",",
                quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
                strict=True,
            )
            for cells in reader:
                if len(cells) > 1 or "".join(cells).strip():
                    yield line, cells
                line = reader.line_num + 1
    except csv.Error as error:
        raise _StrayQuote(
            f"{path.name}, line {line}: the row is not CSV ({error}). Put quotes around a cell that starts "
            "with one, and double those inside it."
        ) from None
    except UnicodeDecodeError:
        raise TraceError(f"{path.name} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, EOFError) as error:
        raise TraceError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).") from None
