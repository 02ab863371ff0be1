"""The compiled scanner takes what it should, and gives what the plain parser gives."""

import json
import random
import re

import pytest

from tests.traceio.reader_rows import swiss, table, write
from traceio.formats.choice import choose_layout
from traceio.formats.known import Options
from traceio.parse import jsonbatches
from traceio.parse.batch import from_rows
from traceio.parse.jsonkeys import Keys
from traceio.parse.scanning import Scan
from traceio.parse.textfile import Block, is_blank
from traceio.values import coerce, vectors

ROW = {
    "arrival_s": 1,
    "id": "a",
    "a key of over 8 é": [1],
    "usage": {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}, "other": 1},
    "model_parameters": {"seed": 1},
    "block_ids": [1],
    "model": "m",
}
KEYS = Keys(choose_layout("t", [ROW], Options(), keys_vary=True)).with_rows([ROW])
EDGES = [
    0,
    9,
    10**8 - 1,
    10**8,
    10**16,
    10**18,
    2**63 - 1,
    2**63,
    10**19,
    2**64 - 1,
    2**64,
    2 * 10**19,
    10**31,
]
WORDS = re.findall(
    r"\S+",
    r"""null true false -0 -0.0 0.0 1.50 1e3 1E-7 2.5e+300 1e999 0.0001 0.00009 999999999999999.99 "" "\\N"
    1000000000000000.5 12345678901234567.5 1755784800.123456789 "\u00e9\ud83d\ude00" "\ud800" "é" "\"\/\n"
    "null" [] {} [[],{}]""",
)
LETTERS = b'{}[]",:\\ \t\r\x0c\x00-+.eEu019anl\xc3'


def whole(draw):
    number = draw.choice(EDGES) if draw.random() < 0.2 else draw.randrange(10 ** draw.randint(1, 19))
    return str(-number if draw.random() < 0.1 else number)


def value(draw, depth=2):
    kind = draw.randrange(6 if depth else 4)
    if kind == 4:
        return f"[{', '.join(value(draw, depth - 1) for _ in range(draw.randrange(3)))}]"
    if kind == 5:
        return "{" + ",".join(f'"{n}" : {value(draw, depth - 1)}' for n in range(draw.randrange(3))) + " }"
    decimal = f"{draw.random() * 10 ** draw.randint(-6, 17):.{draw.randint(1, 20)}f}"
    return (draw.choice(WORDS), whole(draw), decimal, json.dumps("x" * draw.randrange(70)))[kind]


def spell(draw, like):
    if draw.random() < 0.03:
        return value(draw)
    if like == [1]:
        return f"[{draw.choice([',', ', ']).join(whole(draw) for _ in range(draw.randrange(3)))}]"
    if like == {"seed": 1}:
        return f'{{"seed": {value(draw)}}}'
    if not isinstance(like, dict):
        return value(draw, 0)
    keys = draw.choices(list(like), k=3) if draw.random() < 0.1 else [k for k in like if draw.random() < 0.9]
    colon, comma = draw.choice([(":", ","), (": ", ", "), ("\t:  ", " ,\r")])
    return "{" + comma.join(f'"{key}"{colon}{spell(draw, like[key])}' for key in keys) + "}"


def line(draw):
    data = bytearray(spell(draw, ROW).encode())
    for _ in range(draw.choice([0, 1, 1, 2])):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.randrange(2)] = draw.choice([b"", bytes([draw.choice(LETTERS)])])
    return bytes(data).decode(errors="ignore").encode() + b"\n"


def plain(numbers, lines):
    kept = [at for at, text in enumerate(lines) if not is_blank(text)]
    rows = [jsonbatches._parse(lines[at]) for at in kept]
    return from_rows(rows, [numbers[at] for at in kept], 0, KEYS.layout)


def meaning(batch):
    found = {"lines": batch.lines.to_list(), "faults": {at: str(why) for at, why in batch.faults.items()}}
    for role, column in batch.columns.items():
        if role == "block_ids":
            ids, problems = vectors.block_ids(column)
            found[role] = ids.to_list(), {at: (why, column[at]) for at, why in problems.items()}
        elif role == "parameters":
            found[role] = [coerce.text(coerce.structure(text)) for text in column]
        elif column.count():
            found[role] = list(map(coerce.text, column))
    return found


@pytest.mark.parametrize("seed", range(10))
def test_lines_that_are_taken_equal_plain_parsing(seed):
    draw = random.Random(seed)
    lines = [line(draw) for _ in range(2000)]
    scan = Scan([Block(range(len(lines)), b"".join(lines))], KEYS)
    taken = scan.batch().lines.to_list()
    assert 300 < len(taken) < 1700
    assert meaning(scan.batch()) == meaning(plain(taken, [lines[at] for at in taken]))


@pytest.mark.parametrize("seed", range(10))
def test_odd_lines_return_to_their_places(seed):
    draw = random.Random(seed)
    lines = [line(draw) for _ in range(draw.choice([5, 200]))]
    lines[-1] = lines[-1][: draw.choice([None, -1, -5])] or b"{"
    numbers = sorted(draw.choices(range(99), k=len(lines)))  # as in an array, whose rows may share a line
    blocks = [Block(numbers[:2], b"".join(lines[:2])), Block(numbers[2:], b"".join(lines[2:]))]
    assert meaning(jsonbatches._scanned(blocks, KEYS, skip_bad=True)) == meaning(plain(numbers, lines))


def test_a_line_may_end_anywhere():
    text = (
        json.dumps(ROW | {"model": "\u00e9", "id": 1.5e-9}, ensure_ascii=True)
        .replace("8 \\u00e9", "8 é")
        .encode()
    )
    for end in range(1, len(text) + 1):
        assert len(Scan([Block([1], text[:end])], KEYS).odd) == (end < len(text))


@pytest.mark.parametrize("cell", [b'"\xff"', b'"\xed\xa0\x80"', b"[" * 300 + b"]" * 300, b"9" * 5000])
def test_what_the_plain_parser_refuses_is_refused_in_an_unread_key(cell):
    text = json.dumps(ROW, ensure_ascii=False).encode().replace(b"[1]", cell, 1)
    assert list(jsonbatches._parse_part([Block([1], text)], KEYS, False, scan=True).faults) == [0]


def test_a_large_file_is_scanned_though_a_key_appears_late(tmp_path, monkeypatch):
    rows = [
        swiss(n) | ({"usage": {"prompt_tokens_details": {"cached_tokens": n}}} if n > 249 else {})
        for n in range(300)
    ]
    monkeypatch.setattr(jsonbatches, "_SCAN_BYTES", 0)
    monkeypatch.setattr(jsonbatches, "_batches", None)
    assert table(write(tmp_path / "t.jsonl", rows))["cached_tokens"].to_list() == [None] * 250 + [
        *range(250, 300)
    ]
