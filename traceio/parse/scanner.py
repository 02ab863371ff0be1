"""The compiled pass over JSON lines, which holds no lock and makes no Python object.

It takes a line only if that is strict JSON with the expected keys and kinds of value. All others are *odd*,
and left to the plain parser. Indices are not tested: the text ends in `wide.PADDING` line ends, at the first
of which every step stops.
"""

# ruff: noqa: SIM109
# Numba compiles `in` to a loop.
from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from traceio.common.jit import kernel, step
from traceio.parse.wide import PADDING, copy, digits, plain_letters, word

# Kinds of value, a bit each. The text of a TEXT or an INTEGER is what `coerce.text` gives.
NULL, TEXT, INTEGER, DECIMAL, OTHER_SCALAR, STRING, NESTED, IDS, OBJECT = (1 << bit for bit in range(9))

_QUOTE, _ESCAPE, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _SPACE, _TAB, _CR, _LF = b'"\\,:-+.0 \t\r\n'
_LIST, _END_LIST, _OBJECT, _END_OBJECT, _E, _U = b"[]{}eu"
_NULL, _TRUE, _FALSE = (int.from_bytes(name, "little") for name in (b"null", b"true", b"false"))
_ESCAPES = tuple(b'"\\/bfnrt')
_INLINE_BYTES = 12  # a text of no more lies in its view
_MAX_DEPTH = 60
_ODD = -1


class Expected(NamedTuple):
    """By field. The last one is the row itself."""

    keys: np.ndarray  # each with its closing quote, end to end
    bounds: np.ndarray  # of those
    parents: np.ndarray  # the OBJECT that holds it
    kinds: np.ndarray  # those that it may have
    slots: np.ndarray  # its place in `Found`, or -1 if it is only checked


class Found(NamedTuple):
    """By slot, then by the lines that were taken."""

    kinds: np.ndarray  # 0 where the key is absent
    views: np.ndarray  # Arrow's two words for the text, which is inside the quotes of a STRING
    values: np.ndarray  # of an INTEGER


class Packed(NamedTuple):
    """The texts that are too long for their views, in two buffers."""

    texts: tuple[np.ndarray, np.ndarray]
    sizes: np.ndarray  # by buffer: how much is filled
    buffers: np.ndarray  # by slot: which one takes its texts


@step
def _byte(data: np.ndarray, at: int) -> Any:
    return np.int64(data[np.uint64(at)])  # an unsigned index needs no test for a sign


@step
def _past_space(data: np.ndarray, at: int) -> int:
    at += _byte(data, at) == _SPACE
    while True:
        byte = _byte(data, at)
        if byte > _SPACE or not (byte == _SPACE or byte == _TAB or byte == _CR):
            return at
        at += 1


@step
def _string(data: np.ndarray, at: int) -> tuple[int, int]:
    """From after the opening quote: the place after the closing one, and the kind."""
    kind = STRING
    while True:
        count = plain_letters(data, at)
        at += count
        if count == PADDING:
            continue
        if _byte(data, at) != _ESCAPE:
            return (at + 1 if _byte(data, at) == _QUOTE else _ODD), kind
        kind, letter = OTHER_SCALAR, _byte(data, at + 1)
        at += 2
        if letter == _U:
            for ahead in range(4):
                byte = _byte(data, at + ahead)
                if not (0 <= byte - _ZERO < 10 or 0 < (byte | 32) - 96 <= 6):
                    return _ODD, kind
        elif letter not in _ESCAPES:
            return _ODD, kind


@step
def _eight(data: np.ndarray, at: int, count: int) -> int:
    """The value of one to eight digits, by joining neighbours three times."""
    value = (word(data, at) << (64 - 8 * count)) & 0x0F0F0F0F0F0F0F0F
    value = (value * 10 + (value >> 8)) & 0x00FF00FF00FF00FF
    value = (value * 100 + (value >> 16)) & 0x0000FFFF0000FFFF
    return (value * 10000 + (value >> 32)) & 0xFFFFFFFF


@step
def _whole(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """Where a whole number ends, its value, and whether that fits 64 bits: 2 signed, 1 unsigned, 0 not."""
    negative = _byte(data, at) == _MINUS
    if negative:
        at += 1
    count = digits(data, at)
    if count == 0 or count == PADDING or (_byte(data, at) == _ZERO and count > 1):
        return _ODD, 0, 0
    done = ((count - 1) & 7) + 1
    value: Any = _eight(data, at, done)
    while done < count:
        value = np.int64(np.uint64(value) * np.uint64(10**8) + np.uint64(_eight(data, at + done, 8)))
        done += 8
    fits = 2
    if count > 18:
        if count > 20 or (count == 20 and (_byte(data, at) != _ZERO + 1 or value >= 0)):
            fits = 0
        elif value < 0:
            fits = 0 if negative else 1
    return at + count, -value if negative else value, fits


@step
def _scalar(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """Where the value ends, its kind and, of an INTEGER, its value."""
    start, first = at, _byte(data, at)
    if first == _QUOTE:
        at, kind = _string(data, at + 1)
        return at, kind, 0
    if first > _ZERO + 9:
        letters = word(data, at)
        if letters & 0xFFFFFFFF == _NULL:
            return at + 4, NULL, 0
        if letters & 0xFFFFFFFF == _TRUE:
            return at + 4, TEXT, 0
        return (at + 5 if letters & 0xFFFFFFFFFF == _FALSE else _ODD), TEXT, 0
    at, value, fits = _whole(data, at)
    if at == _ODD:
        return _ODD, 0, 0
    kind = OTHER_SCALAR if value == 0 and first == _MINUS else INTEGER if fits == 2 else TEXT
    if _byte(data, at) == _POINT:
        # Python spells a very large or small number with an exponent.
        usual = at - start < 16 and (value != 0 or word(data, at + 1) & 0xFFFFFFFF != 0x30303030)
        kind, count = DECIMAL if usual else OTHER_SCALAR, digits(data, at + 1)
        if count == 0:
            return _ODD, 0, 0
        at += 1 + count
    if _byte(data, at) | 32 == _E:
        at += 2 if _byte(data, at + 1) == _PLUS or _byte(data, at + 1) == _MINUS else 1
        count = digits(data, at)
        return (at + count if count else _ODD), OTHER_SCALAR, 0
    return at, kind, value


@step
def _nested(data: np.ndarray, at: int) -> int:
    """Where a list or an object ends."""
    depth, objects, wants_key = 0, 0, False  # `objects` has a bit for each level
    while True:
        byte = _byte(data, at)
        if not wants_key and (byte == _LIST or byte == _OBJECT):
            depth, objects, wants_key = depth + 1, objects * 2 + (byte == _OBJECT), byte == _OBJECT
            at = _past_space(data, at + 1)
            if depth > _MAX_DEPTH:
                return _ODD
            if _byte(data, at) != byte + 2:  # which closes it
                continue
        else:
            at = _scalar(data, at)[0]
            if at == _ODD:
                return _ODD
            at = _past_space(data, at)
            if wants_key:
                if byte != _QUOTE or _byte(data, at) != _COLON:
                    return _ODD
                at, wants_key = _past_space(data, at + 1), False
                continue
        while _byte(data, at) != _COMMA:
            if _byte(data, at) != (_END_OBJECT if objects & 1 else _END_LIST):
                return _ODD
            depth, objects = depth - 1, objects >> 1
            if depth == 0:
                return at + 1
            at = _past_space(data, at + 1)
        at, wants_key = _past_space(data, at + 1), objects & 1 == 1


@step
def _id_list(data: np.ndarray, at: int, ids: np.ndarray, total: int) -> tuple[int, int]:
    """Where the list ends, and how many ids there then are."""
    at = _past_space(data, at + 1)
    if _byte(data, at) == _END_LIST:
        return at + 1, total
    while True:
        at, value, fits = _whole(data, at)
        if not fits:
            return _ODD, total
        ids[np.uint64(total)] = value
        total += 1
        if word(data, at) & 0xFFFF == _COMMA | _SPACE << 8:
            at += 2
        elif _byte(data, at) == _COMMA:
            at += 1
        else:
            return (at + 1 if _byte(data, at) == _END_LIST else _ODD), total


@step
def _field(data: np.ndarray, at: int, expected: Expected, parent: int, field: int) -> int:
    """The field whose key stands here. Keys mostly come in one order, so the search starts after `field`."""
    count = len(expected.parents) - 1
    for _ in range(count):
        field = field + 1 if field + 1 < count else 0
        if expected.parents[np.uint64(field)] == parent:
            start, end = expected.bounds[np.uint64(field)], expected.bounds[np.uint64(field + 1)]
            ahead = at - start
            while end - start > 8 and word(data, start + ahead) == word(expected.keys, start):
                start += 8
            differ = word(data, start + ahead) ^ word(expected.keys, start)
            if end - start <= 8 and differ << (64 - 8 * (end - start)) == 0:
                return field
    return _ODD


@step
def _line(
    data: np.ndarray, at: int, expected: Expected, cells: Found, row: int, ids: np.ndarray, total: int
) -> tuple[int, int]:
    """Where the line's object ends, and how many ids there then are."""
    root = field = parent = len(expected.parents) - 1
    while True:
        start, byte, kinds, value = at, _byte(data, at), expected.kinds[np.uint64(field)], 0
        if byte == _OBJECT and kinds & OBJECT:
            at, kind, parent = at + 1, OBJECT, field
        elif byte == _LIST and kinds & IDS:
            at, total = _id_list(data, at, ids, total)
            kind = IDS
        elif byte == _LIST or byte == _OBJECT:
            at, kind = _nested(data, at), NESTED
        else:
            at, kind, value = _scalar(data, at)
        if at == _ODD or not kinds & kind:
            return _ODD, total
        slot = expected.slots[np.uint64(field)]
        if slot >= 0:
            place = np.uint64(slot), np.uint64(row)
            if cells.kinds[place]:  # the key stands twice
                return _ODD, total
            cells.kinds[place], cells.values[place] = kind, value
            cells.views[slot, row, 0] = start + (kind == STRING)  # its span, until the line is packed
            cells.views[slot, row, 1] = at - (kind == STRING)
        at = _past_space(data, at)
        if kind != OBJECT or _byte(data, at) == _END_OBJECT:
            while _byte(data, at) == _END_OBJECT:
                at = _past_space(data, at + 1)
                if parent == root:
                    return at, total
                parent = expected.parents[np.uint64(parent)]
            if _byte(data, at) != _COMMA:
                return _ODD, total
            at = _past_space(data, at + 1)
        field = _field(data, at + 1, expected, parent, field) if _byte(data, at) == _QUOTE else _ODD
        if field == _ODD:
            return _ODD, total
        at = _past_space(
            data, at + 1 + expected.bounds[np.uint64(field + 1)] - expected.bounds[np.uint64(field)]
        )
        if _byte(data, at) != _COLON:
            return _ODD, total
        at = _past_space(data, at + 1)


@step
def _first(letters: int, count: int) -> int:
    return letters if count == 8 else letters & ((1 << 8 * count) - 1)


@step
def _pack(data: np.ndarray, cells: Found, row: int, packed: Packed) -> None:
    """Turn a row's spans into views, while its line is still in the processor's cache."""
    for slot in range(len(cells.kinds)):
        at, kind = cells.views[slot, row, 0], cells.kinds[slot, row]
        size = cells.views[slot, row, 1] - at
        if kind <= NULL or kind == IDS:
            at = size = 0
        cells.views[slot, row, 0] = size | _first(word(data, at), min(size, 4)) << 32
        if size <= _INLINE_BYTES:
            cells.views[slot, row, 1] = _first(word(data, at + 4), max(size - 4, 0))
            continue
        buffer = packed.buffers[slot]
        texts, to = packed.texts[1] if buffer else packed.texts[0], packed.sizes[buffer]
        for done in range(0, size, PADDING):
            copy(data, at + done, texts, to + done)
        cells.views[slot, row, 1], packed.sizes[buffer] = to << 32, to + size


@kernel
def scan(
    data: np.ndarray,
    expected: Expected,
    cells: Found,
    packed: Packed,
    ids: np.ndarray,
    id_ends: np.ndarray,
    ends: np.ndarray,
) -> int:
    """How many lines were taken. `ends` gets the end of every line, negated for an odd one."""
    at = row = 0
    for line in range(len(ends)):
        end, total = _line(data, _past_space(data, at), expected, cells, row, ids, id_ends[row])
        if end != _ODD and _byte(data, end) == _LF:
            _pack(data, cells, row, packed)
            row += 1
            at, ends[line], id_ends[row] = end + 1, end + 1, total
            continue
        for slot in range(len(cells.kinds)):
            cells.kinds[slot, row] = 0
        while _byte(data, at) != _LF:
            at += 1
        at += 1
        ends[line] = -at
    return row
