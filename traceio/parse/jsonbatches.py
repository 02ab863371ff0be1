"""JSON lines into batches, fast.

Two parsers take lines with exactly the keys and kinds of value seen so far, and convert nothing: the compiled
scanner for a large source, and msgspec. What they reject goes the plain way, line by line.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from traceio.common.errors import TraceError
from traceio.formats.choice import choose_format, choose_layout
from traceio.formats.known import Options
from traceio.formats.record import BadRow, Layout
from traceio.parse import jsonlines, unfolding
from traceio.parse.batch import HEAD_ROWS, Batch, Parse, cut, first_examples, from_rows, gather, join
from traceio.parse.jsonkeys import Field, Keys, is_numeric
from traceio.parse.textfile import Block, is_blank, numbered
from traceio.values import arrays, coerce, vectors

# Loading the compiled scanner pays from these sizes on. Ids and nested values are slow without it.
_SCAN_BYTES, _SCAN_SLOW_BYTES = 96 << 20, 32 << 20
_PROBES, _PROBED_LINES = 4, 20
_IN_PYTHON = threading.Lock()  # threads that all need the interpreter only slow each other down
_NULL = msgspec.Raw(b"null")


def read(
    text: Iterator[bytes], name: str, options: Options, path: Path | None = None, source_bytes: int = 0
) -> tuple[Layout, Iterator[Parse]]:
    start = next(text)
    blocks = jsonlines.blocks(itertools.chain([start], text), name, _holds_pages(start, name, options))
    taken: list[Block] = []
    head: list[dict[str, Any] | BadRow] = []
    for block in blocks:
        taken.append(block)
        head += map(_parse, itertools.islice(itertools.filterfalse(is_blank, block.lines()), HEAD_ROWS))
        if any(isinstance(row, dict) for row in head) or (head and not options.skip_bad) or len(taken) > 8:
            break
    rows = [row for row in head if isinstance(row, dict)]
    if not head:
        raise TraceError(f"{name}, line 1: the file holds no rows.")
    if not rows:
        line = next(number for number, line in numbered(taken) if not is_blank(line))
        raise TraceError(f"{name}, line {line}: {head[0]}.")
    blocks = itertools.chain(taken, blocks)
    if (format := choose_format(rows, options)) and format.unfold:
        records = ((number, _parse(line)) for number, line in numbered(blocks) if not is_blank(line))
        return unfolding.read(records, format, name, options, path)
    layout = choose_layout(name, rows, options, keys_vary=True)
    return layout, parts(blocks, layout, rows, options.skip_bad, source_bytes)


def _holds_pages(start: bytes, name: str, options: Options) -> bool:
    """Whether the rows are inside `data`. A log's own rows may start with such a key too."""
    if not jsonlines.is_paged(start):
        return False
    lines = next(jsonlines.blocks(iter([start]), name, paged=True), Block([], b"")).lines()[:HEAD_ROWS]
    rows = [row for row in map(_parse, lines) if isinstance(row, dict)]
    return bool(rows) and choose_format(rows, options) is not None


def parts(
    blocks: Iterable[Block], layout: Layout, head: Sequence[dict[str, Any]], skip_bad: bool, source_bytes: int
) -> Iterator[Parse]:
    """`source_bytes` is the stored size of this file and of those that are read with it."""
    keys, size = Keys(layout).with_rows(head), 0
    slow = any(field.role == "block_ids" or field.is_object for field in keys.fields)
    for held in cut(blocks, Block.size):
        size += sum(map(Block.size, held))
        large = max(size, source_bytes) >= (_SCAN_SLOW_BYTES if slow else _SCAN_BYTES)
        yield partial(_parse_part, held, keys, skip_bad, large and bool(keys.fields))


def _parse_part(blocks: list[Block], keys: Keys, skip_bad: bool, scan: bool) -> Batch:
    batch = _scanned(blocks, keys, skip_bad) if scan else None
    if batch is None:
        with _IN_PYTHON:
            batch = gather(_batches(blocks, keys), skip_bad)
    batch.examples = first_examples(keys.examples, batch.examples)
    return batch


def _scanned(blocks: list[Block], keys: Keys, skip_bad: bool) -> Batch | None:
    from traceio.parse.scanning import Scan

    scan = Scan(blocks, keys)
    if not scan.is_utf8():
        return None
    for _ in range(_PROBES):  # lines may be odd for a key that the first rows lacked
        if len(scan.odd) <= _PROBED_LINES:
            break
        rows = (_parse(line) for _, line in numbered(scan.odd_blocks(_PROBED_LINES)))
        if (more := keys.with_rows([row for row in rows if isinstance(row, dict)])) is keys:
            break
        keys, scan = more, Scan(blocks, more)
    batch = scan.batch()
    if len(scan.odd):
        batch = _interleaved(batch, gather(_batches(scan.odd_blocks(), keys), skip_bad))
    if all(isinstance(block.numbers, range) for block in blocks):
        batch.lines += blocks[0].numbers[0]
    else:
        batch.lines = pl.Series([number for block in blocks for number in block.numbers]).gather(batch.lines)
    batch.examples, batch.compiled = first_examples(keys.examples, batch.examples), True
    return batch


def _interleaved(scanned: Batch, odd: Batch) -> Batch:
    """The rows of both in the order of their lines."""
    lists, texts = scanned.columns.get("block_ids"), odd.columns.get("block_ids")
    if lists is not None and texts is not None and lists.dtype == pl.List:
        if not (typed := vectors.block_ids(texts)).problems:
            odd.columns["block_ids"] = typed.values
        else:  # the error is to show the text
            scanned.columns["block_ids"] = "[" + lists.cast(pl.List(pl.String)).list.join(", ") + "]"
    batch = join([scanned, odd])
    order = batch.lines.arg_sort()
    batch.columns = {role: column.gather(order) for role, column in batch.columns.items()}
    batch.lines = batch.lines.gather(order)
    places = batch.lines.search_sorted(odd.lines).to_list()
    batch.faults = {places[row]: fault for row, fault in odd.faults.items()}
    return batch


def _batches(blocks: Iterable[Block], keys: Keys) -> Iterator[Batch]:
    decoder = _Decoder(keys)
    for block in blocks:
        numbers, lines = block.numbers, block.lines()
        batch = decoder.decode(numbers, lines)
        if batch is None and any(map(is_blank, lines)):
            kept = [at for at, line in enumerate(lines) if not is_blank(line)]
            if not kept:
                continue
            numbers, lines = [numbers[at] for at in kept], [lines[at] for at in kept]
            batch = decoder.decode(numbers, lines)
        if batch is None:
            rows = list(map(_parse, lines))
            batch = from_rows(rows, numbers, block.size(), keys.layout)
            if (more := keys.with_rows([row for row in rows if isinstance(row, dict)])) is not keys:
                keys, decoder = more, _Decoder(more)
        yield batch


def _parse(line: bytes) -> dict[str, Any] | BadRow:
    try:
        return jsonlines.parse(line)
    except BadRow as fault:
        return BadRow(fault.reason, str(fault))  # without the traceback, which holds the line


class _Decoder:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._fields = {at: field for at, field in enumerate(keys.fields) if field.parent is None}
        fields = [(f"f{at}", *_declared(field)) for at, field in self._fields.items()]
        names = {f"f{at}": field.key for at, field in self._fields.items()}
        record = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
        self._decode = msgspec.json.Decoder(record).decode

    def decode(self, numbers: Sequence[int], lines: list[bytes]) -> Batch | None:
        if not (fields := self._fields):
            return None
        try:
            # Slicing one list of all cells is over twice as fast as asking each row for each field.
            cells: list[Any] = []
            for row in map(msgspec.structs.astuple, map(self._decode, lines)):
                cells += row
            values = {at: cells[place :: len(fields)] for place, at in enumerate(fields)}
            texts = {at: _json_texts(values[at], field.role) for at, field in fields.items() if field.raw}
            columns = self._keys.columns(
                lambda at, role: (
                    texts[at] if at in texts else _scalars(values.get(at, [None] * len(lines)), role)
                )
            )
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        return Batch(columns, pl.Series(numbers), sum(map(len, lines)))


def _declared(field: Field) -> tuple[Any, Any]:
    """The field's type and default."""
    if field.only_null or field.is_object:
        return None, None
    if field.raw:
        return msgspec.Raw, _NULL
    return int | float | str | None if field.numeric else bool | int | float | str | None, None


def _json_texts(values: list[msgspec.Raw], role: str | None) -> pl.Series:
    """The values as a column of JSON text, made with no Python string for each."""
    joined = b"".join(values)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    offsets = np.concatenate([[0], sizes.cumsum()])
    if role == "block_ids":
        if b'"' in joined or b"{" in joined:
            raise ValueError("not lists of numbers")
    elif role and (np.frombuffer(joined, np.uint8)[offsets[:-1]] == ord('"')).any():
        raise ValueError("text in place of an object")
    elif any(jsonlines.too_deep(b"[" + values[at]) for at in np.flatnonzero(sizes > jsonlines.MAX_DEPTH)):
        raise ValueError("nested too deeply")
    if not joined.isascii():
        joined.decode()  # msgspec does not check the UTF-8 of what it leaves raw
    texts = arrays.texts(joined, offsets)
    return texts.set(texts == "null", None) if role and (sizes == len(_NULL)).any() else texts


def _scalars(values: list[Any], role: str) -> pl.Series:
    first = next((value for value in values if value is not None), "")
    try:
        if isinstance(first, str):
            return pl.Series(role, values, pl.String)
        if is_numeric(role) and type(first) is int:
            return pl.Series(role, values, pl.Int64)
    except (TypeError, OverflowError):
        pass
    return pl.Series(role, list(map(coerce.text, values)), pl.String)
