"""Wherever a source is cut, and however many parts run at once, it reads as it does in one piece."""

import dataclasses
import gzip
import json
import pickle
import random

import polars as pl
import pytest

import traceio
from tests.traceio.reader_rows import lines, mooncake, refusal, swiss, write
from traceio import reading
from traceio.parse import batch, jsonbatches, textfile
from traceio.swissai.rows import read_batches, read_rows

BROKEN = ["", "  ", "{", "[1]", '{"id": 1,}']
ODD = [None, None, "", "-", "soon", -1, 1.5, "7", True, [1], {"a": 1}, "\\N", "é\n"]
LATE = {
    "status": [200, "error", None],
    "end": ["2025-08-21T15:00:00Z", None],
    "after": [["a"], [], None],
    "temperature": [0.5, None],
    "usage": [{"prompt_tokens": 4}, {"prompt_tokens_details": {"cached_tokens": 2}, "x": 1}, None],
    "session": ["s", 3],
    "http_status": [None, 200, 503],
    "zebra": [None, "-", 1],
    "aside": [None, {"a": [1]}],
    "MODEL": ["m"],
}


def own(n):
    return {"id": f"r{n % 70}", "arrival": swiss(n % 70)["created_at"], "input_tokens": n, "spare": None}


def buckets(n):
    return swiss(n % 70, token_count=20 + n % 30, bucket_ids=list(range((20 + n % 30) // 16)))


def json_text(draw, make):
    """Sound first rows, which settle the layout, and then some of every kind."""
    rows, late, bad = [], draw.sample(list(LATE), 3), draw.choice([0, 0.02, 0.2])
    for n in range(110):
        rows.append(row := make(n))
        if n < 50:
            continue
        if draw.random() < 0.1:
            key = draw.choice(late)
            row[key] = draw.choice(LATE[key])
        if draw.random() < 0.05:
            del row[draw.choice(list(row))]
        if draw.random() < bad:
            row[draw.choice(list(row))] = draw.choice(ODD)
        if draw.random() < bad / 3:
            rows.append(draw.choice(BROKEN))
    return lines(rows)[: draw.choice([None, None, -1, -9])]


def bailian_text(draw):
    """Parents come earlier, later, in circles or never."""
    parents = [-1, *(draw.choice([-1, n - 1, draw.randrange(130)]) for n in range(1, 110))]
    return json_text(draw, lambda n: chat(n, parents[n]))


def chat(n, parent):
    return mooncake(n, chat_id=n, parent_chat_id=parent, timestamp=n + 0.5, input_length=40)


def csv_text(draw):
    header = "arrival_s,input_tokens,status,model,http_status"
    rows = [header, *(f"{n % 250}.5,{n},ok,organisation/model-{n % 3}," for n in range(400))]
    odd = ["", header, "1,x,ok,m,", "1,2", ",1,ok,m,", "1,2,,m,503", '1,2,ok,"two\nlines",', "# note", '1,"2']
    for _ in range(draw.randrange(6)):
        rows.insert(draw.randrange(300, 400), draw.choice(odd))
    return lines(rows)


TEXTS = {
    "swissai": lambda draw: json_text(draw, buckets),
    "mooncake": lambda draw: json_text(draw, mooncake),
    "bailian": bailian_text,
    "own": lambda draw: json_text(draw, own),
    "chat": lambda draw: json_text(draw, lambda n: {"prompt": f"hello {n} " * 9, "max_tokens": 3}),
    "csv": csv_text,
}


class Anywhere:
    """In place of a part's size: any block may end a part."""

    def __init__(self, draw):
        self.draw = random.Random(draw.random())

    def __le__(self, size):
        return self.draw.random() < 0.25


def cut_anywhere(monkeypatch, draw, chunk_bytes):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(batch, "BATCH_BYTES", Anywhere(draw))
    for name in ("_SCAN_BYTES", "_SCAN_SLOW_BYTES"):  # from some place on, the compiled scanner parses
        monkeypatch.setattr(jsonbatches, name, draw.choice([0, 0, 12_000, 10**9]))


def outcome(source, **options):
    try:
        trace = traceio.read(source, cache=False, keep_duplicates=True, **options)
    except traceio.TraceError as error:
        return str(error)
    quality = json.dumps(dataclasses.asdict(trace.quality))  # the order of its keys shows in messages
    return trace.requests.collect().rows(), quality, trace.fingerprint, trace.records_failures


def sources(folder, draw, kind):
    paths = []
    for n in range(draw.choice([1, 1, 2])):
        data = TEXTS[kind](draw).encode()
        packed = draw.random() < 0.15
        paths.append(
            write(folder / f"{n}.log", gzip.compress(data)[: draw.choice([None, -12])] if packed else data)
        )
    return paths


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("seed", range(8))
def test_any_split_gives_the_rows_counts_and_errors_of_one_pass(tmp_path, monkeypatch, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    paths = sources(tmp_path, draw, kind)
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 4096)
    whole = [outcome(paths, skip_bad=skip_bad, jobs=1) for skip_bad in (False, True)]
    packed = any(path.read_bytes()[0] == 0x1F for path in paths)  # whose first chunk has no least size
    cut_anywhere(monkeypatch, draw, 4096 if packed else draw.randrange(100, 600))
    assert [outcome(paths, skip_bad=skip_bad, jobs=draw.randint(1, 4)) for skip_bad in (False, True)] == whole


@pytest.mark.parametrize("seed", range(8))
def test_any_split_gives_the_builder_its_plain_rows(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    paths = sources(tmp_path, draw, "swissai")
    cut_anywhere(monkeypatch, draw, draw.randrange(100, 600))

    def taken(rows):
        try:
            return list(rows)
        except traceio.TraceError as error:
            return str(error)

    fast = (row for table in read_batches(paths, "buckets", jobs=3) for row in table.to_pylist())
    assert taken(fast) == taken(row for path in paths for row in read_rows(path, "buckets"))


@pytest.mark.parametrize("kind", ["swissai", "mooncake", "bailian", "csv", "frame"])
def test_parts_share_no_state(tmp_path, monkeypatch, kind):
    """As on a cluster: each part and result is a copy, and the last part runs first."""
    counts = []

    def elsewhere(tasks):
        copies = [pickle.dumps(task) for task in tasks]
        counts.append(len(copies))
        results = [pickle.dumps(pickle.loads(task)()) for task in reversed(copies)]
        yield from map(pickle.loads, reversed(results))

    if kind == "frame":
        source = pl.DataFrame(list(map(buckets, range(100))))
        monkeypatch.setattr("traceio.parse.framebatches._SLICE_ROWS", 30)
    else:
        source = write(tmp_path / "t.log", TEXTS[kind](random.Random(1)))
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 1000)
    whole = outcome(source, skip_bad=True, jobs=1)
    monkeypatch.setattr(batch, "BATCH_BYTES", 1000)
    monkeypatch.setattr(reading, "runner", lambda jobs, ray: elsewhere)
    assert outcome(source, skip_bad=True) == whole
    assert counts[0] > 3 and not isinstance(whole, str)


def test_parents_are_followed_through_all_parts_and_bad_rows_of_their_own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 300)
    monkeypatch.setattr(batch, "BATCH_BYTES", 1)
    rows = [chat(0, 30), *(chat(n, n - 1 if n > 1 else -1) for n in range(1, 31))]
    rows[9]["output_length"] = "many"
    paths = [write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", [chat(40, 30), chat(41, 40)])]
    found = traceio.read(paths, skip_bad=True, jobs=4).requests.collect()
    assert found["session"].to_list() == ["1"] * 30 + ["30"] * 2
    assert found["after"].gather([0, 1, 2, -2, -1]).to_list() == [["30"], [], ["1"], [], ["40"]]
    mapped = traceio.read(paths[1], columns={"session": "output_length"}).requests.collect()
    assert mapped.select("session", "after").rows() == [("47", []), ("48", ["40"])]


def test_an_earlier_file_s_bad_row_comes_before_a_later_file_s_fault(tmp_path):
    paths = [write(tmp_path / "a.jsonl", [mooncake(0), "{"]), write(tmp_path / "b.jsonl", "<html>")]
    assert "a.jsonl, line 2" in refusal(paths, jobs=4)


@pytest.mark.parametrize("jobs", [0, -1, 1.5, "2"])
def test_jobs_must_be_a_count(tmp_path, jobs):
    assert "Give a whole number" in refusal(write(tmp_path / "t.jsonl", [mooncake(0)]), jobs=jobs)
