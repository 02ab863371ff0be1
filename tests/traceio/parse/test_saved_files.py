"""Files as people save them give the clean file's result, and damaged ones a short message."""

import bz2
import gzip
import json
import lzma
import os
import threading

import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import lines, mooncake, refusal, swiss, table, write
from traceio.parse import batch, textfile

ROWS = [swiss(n, model="mod\u00e8le", token_count=20, bucket_ids=[7, n]) for n in range(300)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = "Timestamp,Model,Request tokens,Response tokens\n" + "".join(
    f"{n}.25,mod\u00e8le,{1001 + n},{n}\n".replace("\u00e8", "\u00e8" if n == 250 else "e")
    for n in range(300)
)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make a few hundred rows span several blocks and batches, as real files do."""
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(batch, "BATCH_BYTES", 40_000)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


ANY_TEXT = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last line end": str.rstrip,
    "code fence": lambda text: f"```text\n{text}```\n",
    "gzip": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "zstd": lambda text: zstd(text[:999].encode()) + zstd(text[999:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
}
JSON_FORMS = {
    "array": lambda _: json.dumps(ROWS),
    "indented array": lambda _: json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented objects": lambda _: "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "compact": lambda _: lines(json.dumps(row, separators=(",", ":")) for row in ROWS),
    "key order": lambda _: lines(dict(reversed(row.items())) for row in ROWS),
    "letter case": lambda text: text.replace('"model', '"MODEL').replace('"top_p', '"Top_P'),
    "letter case in the last row": lambda _: lines([*ROWS[:-1], {k.upper(): v for k, v in ROWS[-1].items()}]),
    "numbers as text": lambda text: lines(
        json.loads(t, parse_int=str, parse_float=str) for t in text.splitlines()
    ),
    "whole numbers with a point": lambda text: lines(
        json.loads(t, parse_int=float) for t in text.splitlines()
    ),
    "parameters as text": lambda _: lines(
        r | {"model_parameters": json.dumps(r["model_parameters"])} for r in ROWS
    ),
    "offsets": lambda text: text.replace("T14:", "T19:").replace(".590Z", ".590000000+05:00"),
    "joined files with marks": lambda text: text.replace('\n{"', '\n\ufeff{"', 1),
}
CSV_FORMS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Export of 3 May, 2025\nsep=,\n\n" + text,
    "quoted": lambda text: lines('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    "padded": lambda text: text.replace(",", " , "),
    "trailing delimiter": lambda text: text.replace("\n", ",\n") + ",,,,\n",
    "windows-1252": lambda text: text.encode("cp1252"),
    "thousands": lambda text: text.replace(",1299,", ',"1,299",'),
    "repeated header": lambda text: text.replace("\n280.", "\n" + text.split("\n")[0] + "\n280."),
}


@pytest.mark.parametrize(
    ("text", "change"),
    [
        pytest.param(text, change, id=f"{kind} {name}")
        for kind, text, forms in (("json", JSONL, JSON_FORMS), ("csv", CSV, CSV_FORMS))
        for name, change in (ANY_TEXT | forms).items()
    ],
)
def test_same_result(tmp_path, text, change):
    expected = table(write(tmp_path / "clean", text))
    assert len(expected) == 300
    assert_frame_equal(table(write(tmp_path / "saved [1] *", change(text))), expected, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("\ufeff \n\n", "line 1: the file is empty"),
        ("[]", "holds no rows"),
        (CSV.split("\n")[0], "holds no rows"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "line 1: this is a Git LFS pointer"),
        ("\n<!DOCTYPE html><title>404</title>", "line 2: this is a web page"),
        ("Entry not found", "line 1: this is not JSONL"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b"\x89\x00\x01\x02", "binary data"),
        (JSONL[:-20], "line 300: the last line is cut off"),
        (JSONL[:20], "line 1: the last line is cut off"),
        (json.dumps(ROWS[:2], indent=1)[:-30], "cut off"),
        (json.dumps(ROWS[:2])[:-1], "cut off"),
        (json.dumps(ROWS[:2], indent=1).replace(":", "", 1), "line 3: the JSON is broken"),
        (CSV[:-10], "line 301: the last line is cut off"),
        (CSV.replace("\n9.25,", '\n9.25,"'), "line 11: a quote opens here and never closes"),
        (CSV.replace("\n9.25,", "\n9,25,"), "line 11: the row has 5 fields and the header 4"),
        (CSV.replace("Model", "request tokens"), "two columns are named"),
        (gzip.compress(JSONL.encode(), mtime=0)[:-30], "cut off or damaged"),
        (zstd(JSONL.encode())[:-30], "cut off or damaged"),
        (JSONL.encode("cp1252"), "save the file as UTF-8"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_refusals(tmp_path, content, message):
    assert message in refusal(write(tmp_path / "file", content))


BAD_ROWS = {
    "not JSON": '{"id": oops}',
    "not a JSON object": "17",
    "nested too deeply": json.dumps(swiss(0)).replace("0.7", "[" * 201 + "]" * 201),
    "bad created_at": swiss(0, created_at="2025-02-30T00:00:00Z"),
    "bad finished_at": swiss(0, finished_at=1755784800),
    "bad reported_token_input": swiss(0, reported_token_input=12.5),
    "bad reported_token_output": swiss(0, reported_token_output=True),
    "bad status": swiss(0, status="PENDING"),
    "bad bucket_ids": swiss(0, token_count=20, bucket_ids=[1, 2.5]),
    "block ids do not fit the length": swiss(0, token_count=48, bucket_ids=[1, 2]),
}


@pytest.mark.parametrize("reason", BAD_ROWS)
@pytest.mark.parametrize("at", [0, 300])
def test_a_bad_row_is_handled_alike_first_and_last(tmp_path, capsys, reason, at):
    path = write(tmp_path / "t.jsonl", [*ROWS[:at], BAD_ROWS[reason], *ROWS[at:]])
    assert f"t.jsonl, line {at + 1}: " in refusal(path)
    for _ in ("first read", "from the cache"):
        trace = traceio.read(path, skip_bad=True)
        assert (trace.quality.read, trace.num_requests, trace.quality.skip_reasons) == (301, 300, {reason: 1})
        assert f"t.jsonl, line {at + 1}: " in capsys.readouterr().err


def test_the_earliest_fault_is_named(tmp_path):
    rows = [*ROWS[:5], "", swiss(0, status="?"), *ROWS[5:9], "{"]
    assert "line 7: status '?'" in refusal(write(tmp_path / "t.jsonl", rows))


def test_limits(tmp_path, monkeypatch):
    long = mooncake(1, input_length=512 * 15_000, hash_ids=list(range(15_000)))
    path = write(tmp_path / "m.jsonl", [mooncake(0), long, mooncake(2)])
    assert table(path, cache=False)["block_ids"].list.len().to_list() == [3, 15_000, 3]
    monkeypatch.setattr(textfile, "MAX_LINE_BYTES", 20_000)
    assert "line 2: the line is longer than the limit" in refusal(path, cache=False)
    assert table(path, skip_bad=True)["source_row"].to_list() == [0, 2]
    for text in ("[" * 10_000, '{"a":' * 3000 + "\n", '[{"a":' + "[" * 10_000, '[{"a":' + "[" * 300):
        assert "deeper than the limit of 200 levels" in refusal(write(path, text))


def test_brackets_in_text_are_no_nesting(tmp_path):
    assert len(table(write(tmp_path / "c.jsonl", [{"prompt": '"[{' * 500}]))) == 1


@pytest.mark.parametrize(
    ("row", "option", "column", "value"),
    [
        ("01/02/2025 00:00,5", {"date_order": "mdy"}, "arrival", "2025-01-02 00:00:00+00:00"),
        ("01/02/2025 00:00,5", {"date_order": "dmy"}, "arrival", "2025-02-01 00:00:00+00:00"),
        ("2025-01-02,3.000", {"decimal": ","}, "input_tokens", "3000"),
        ("2025-01-02,3.000", {"decimal": "."}, "input_tokens", "3"),
    ],
)
def test_an_ambiguous_value_names_the_option(tmp_path, row, option, column, value):
    path = write(tmp_path / "log.csv", f"arrival,input_tokens\n{row}\n")
    assert "--" + next(iter(option)).replace("_", "-") in refusal(path)
    assert str(table(path, **option)[column][0]) == value


def test_several_files_are_one_trace(tmp_path):
    folder = tmp_path / "parts [a]"
    folder.mkdir()
    write(folder / "part10.jsonl", ROWS[200:])
    write(folder / "part2.jsonl.gz", gzip.compress(lines(ROWS[:201]).encode()))
    write(folder / "notes.json", "{}")
    for source in (folder, f"{folder}/part*", [folder / "part2.jsonl.gz", folder / "part10.jsonl"]):
        trace = traceio.read(source)
        frame = trace.requests.collect()
        assert (frame["id"].to_list(), trace.quality.duplicates) == ([row["id"] for row in ROWS], 1)
        assert frame.select("source_file", "source_row").row(-1) == (1, 300)


def test_files_of_different_kinds_are_refused(samples, tmp_path):
    assert "are not parts of one trace" in refusal(samples)
    assert "No file, folder or config" in refusal(tmp_path / "absent")
    assert "holds no .jsonl" in refusal(tmp_path)


def test_config_name(samples, monkeypatch):
    monkeypatch.setenv("DATASYS_TRACE_DIR", str(samples))
    assert traceio.read("qwen3-32b-buckets").block_size == 16


def test_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write, args=(pipe, JSONL), daemon=True)
    writer.start()
    assert len(table(pipe)) == 300
