"""Made-up rows with every oddity known of the published files. One refused row would lose a whole file."""

import gzip
import json
from datetime import datetime

import datasets
import pytest

import traceio
from tests.traceio.reader_rows import lines, write
from traceio.parse import batch, textfile
from traceio.swissai.locate import CONFIGS
from traceio.values import coerce, vectors

ABSENT = object()
# A parameter's name and raw value, then what `read` and `load_dataset` make of it.
PARAMETERS = [
    *((name, ABSENT, None, None) for name in coerce.PARAMETERS),
    ("temperature", 1, 1.0, 1.0),
    ("temperature", "0.7", 0.7, 0.7),
    ("temperature", "null", None, None),
    ("top_p", 1e-05, 1e-05, 1e-05),
    ("top_p", "null", None, None),
    ("max_tokens", 256, 256, "256"),
    ("max_tokens", "256", 256, "256"),
    ("max_tokens", "inf", None, "inf"),
    ("max_tokens", "null", None, "null"),
    ("max_tokens", None, None, None),
    ("max_tokens", 10**20, None, str(10**20)),
    ("frequency_penalty", "0.5", 0.5, 0.5),
    ("frequency_penalty", [0.5], None, None),
    ("frequency_penalty", None, None, None),
    ("presence_penalty", False, None, None),
    ("presence_penalty", "-1", -1.0, -1.0),
    ("seed", 2**63 - 1, 2**63 - 1, 2**63 - 1),
    ("seed", 2**64, None, None),
]
MARKS = [("T", "Z"), (" ", ""), ("T", "+00:00"), (" ", "Z"), (" ", "+00:00")]
MODELS = ["Qwen/Qwen3-32B", "\\N", "[ANY_MODEL]", "qwen/qwen3-32b", 'a "b"\n\u00e9', "null", "7"]
# The status and the counts as written, then the counts as read.
COUNTS = [
    ("DEFAULT", 20, 5, 20, 5),
    ("DEFAULT", 20, 0, 20, 0),
    ("DEFAULT", -1, -1, None, None),
    ("ERROR", -1, -1, None, None),
    ("ERROR", 0, 0, None, None),
    ("DEFAULT", None, ABSENT, None, None),
    ("DEFAULT", 130_941, 1, 130_941, 1),
    ("DEFAULT", 12, 1, 12, 1),
]
ROWS = 400


@pytest.fixture(params=["at once", "in many batches"], autouse=True)
def batching(request, monkeypatch):
    if request.param != "at once":
        monkeypatch.setattr(textfile, "CHUNK_BYTES", 5000)
        monkeypatch.setattr(batch, "BATCH_BYTES", 20_000)
        monkeypatch.setattr(vectors, "_KERNEL_BYTES", 0)


def pick(choices, n):
    return choices[n % len(choices)]


def spelled(second, mark):
    return f"2025-08-01{mark[0]}12:{second // 60:02}:{second % 60:02}.910{mark[1]}"


def instant(second):
    return datetime.fromisoformat(spelled(second, MARKS[0]))


def present(values):
    return {key: value for key, value in values.items() if value is not ABSENT}


def loaded(config, path, tmp_path):
    options = {"data_files": str(path), "split": "train", "cache_dir": str(tmp_path / "prepared")}
    rows = datasets.load_dataset("datasys_trace", config, **options).to_list()
    assert rows == list(datasets.load_dataset("datasys_trace", config, streaming=True, **options))
    return rows


def request(n, buckets):
    """A row as the file has it, as `read` gives it, and as `load_dataset` does."""
    second, lasts = n * 7 % ROWS, pick([3, 0, None], n)
    status, sent, made, inputs, outputs = pick(COUNTS, n)
    name, raw, typed, kept = pick(PARAMETERS, n)
    counts = {"reported_token_input": sent, "reported_token_output": made}
    rest = {
        "id": f"{n:016x}:{n:032x}:suffix",
        "status": status,
        "created_at": spelled(second, pick(MARKS, n)),
        "finished_at": "\\N" if lasts is None else spelled(second + lasts, pick(MARKS, n // 5)),
        "model": pick(MODELS, n),
        "model_parameters": present({name: raw, "n": 2 if n % 11 == 0 else ABSENT}),
    }
    ids = {}
    if buckets:
        tokens = 8184 * 16 if n == 1 else pick([17, 3, 32, 0], n)
        ids = {"token_count": tokens, "bucket_ids": [110_824_161 - at for at in range(-(-tokens // 16))]}
    older = n > 300
    written = present(rest | counts | ids if older else counts | rest | ids)
    if n == ROWS - 1:
        written["extra"] = {"tags": ["a"]}
    unset = dict.fromkeys(coerce.PARAMETERS)
    read = unset | {
        "id": rest["id"],
        "source_row": n,
        "arrival": instant(second),
        "latency_s": lasts,
        "model": None if rest["model"] == "\\N" else rest["model"],
        "ok": status == "DEFAULT",
        "input_tokens": inputs,
        "output_tokens": outputs,
        "block_ids": ids.get("bucket_ids"),
        name: typed,
    }
    load = rest | {key: written.get(key) for key in counts} | ids | {"model_parameters": unset | {name: kept}}
    return written, read, load


@pytest.mark.parametrize("config", ["trace", "qwen3-32b-buckets"])
def test_swissai_requests(tmp_path, config):
    written, read, load = map(list, zip(*(request(n, config != "trace") for n in range(ROWS)), strict=True))
    zoneless = {"created_at": spelled(0, MARKS[1]), "finished_at": spelled(3, MARKS[1])}
    path = write(tmp_path / CONFIGS[config].file, [*written, written[0] | zoneless])

    trace = traceio.read(path)
    assert trace.requests.select(*read[0]).collect().to_dicts() == sorted(read, key=lambda r: r["arrival"])
    quality = trace.quality
    assert (quality.read, quality.duplicates, quality.duplicates_that_differ) == (ROWS + 1, 1, 0)
    assert loaded(config, path, tmp_path) == [*load, load[0] | zoneless]


@pytest.mark.parametrize("config", [name for name, config in CONFIGS.items() if config.kind == "reuse"])
def test_swissai_reuse(tmp_path, config):
    # Sorted on the text of the time, so that the clock steps back where the spelling changes.
    times = sorted((spelled(n // 4, pick(MARKS[:2], n)), n // 4) for n in range(ROWS))
    rows = [
        {
            "id": str(n),
            "created_at": text,
            "bucket_ids": list(range(size := 0 if n < 250 else 14_651 if n == 300 else n % 4)),
            "total_buckets": size,
            "reused_buckets": size // 3,
            "reuse_percentage": round(100 * (size // 3) / size, 2) if size else 0,
        }
        for n, (text, _) in enumerate(times)
    ]
    path = write(tmp_path / CONFIGS[config].file, rows)

    trace = traceio.read(path)
    frame = trace.requests.collect()
    assert (trace.format, trace.block_size, frame["model"].null_count()) == ("swissai-reuse", 16, 0)
    assert frame.select("arrival", "block_ids", "reused_buckets").rows() == [
        (instant(times[n][1]), rows[n]["bucket_ids"], rows[n]["reused_buckets"])
        for n in sorted(range(ROWS), key=lambda n: times[n][1])
    ]
    assert loaded(config, path, tmp_path) == rows


def timeline(path):
    frame = traceio.read(path).requests.collect()
    ns = frame["arrival"].to_physical()
    return list(zip(ns - ns[0], *frame.select("input_tokens", "output_tokens", "ok"), strict=True))


@pytest.mark.parametrize("year", [2023, 2024, 2025])
def test_azure(tmp_path, year):
    def row(n):
        clock, ms = f"00:{n // 240:02}:{n // 4 % 60:02}", n % 4 * 250
        return {
            2023: f"2023-11-16 {clock}.{ms:03}0000,{n},7",
            2024: f"2024-05-10 {clock}{f'.{ms:03}000' if ms else ''}+00:00,{n},7",
            2025: f"2024-10-15T{clock}.{ms:03}Z,16,{n},7",
        }[year]

    header = f"TIMESTAMP,{'NumImages,' * (year == 2025)}ContextTokens,GeneratedTokens"
    data = ("\r\n" if year == 2023 else "\n").join([header, *map(row, range(2000))]).encode()
    path = write(tmp_path / "azure", gzip.compress(data) if year == 2025 else data)
    assert timeline(path) == [(n * 250_000_000, n, 7, True) for n in range(2000)]


@pytest.mark.parametrize("sessions", [False, True])
def test_burstgpt(tmp_path, sessions):
    def row(n):
        start = f"{19_440_110 + n}.0,{'a-b' * (n % 2)},{n % 9}" if sessions else n + 5
        return f"{start},GPT-4,{n % 5},{n % 3},{n % 5 + n % 3},API log"

    header = f"Timestamp,{'Session ID,Elapsed time,' * sessions}Model,Request tokens,Response tokens,"
    path = write(tmp_path / "burst.csv", [header + "Total tokens,Log Type", *map(row, range(2000))])
    assert timeline(path) == [
        (n * 10**9, n % 5 if n % 3 else n % 5 or None, n % 3 or None, n % 3 > 0) for n in range(2000)
    ]


def test_bailian(tmp_path):
    rows = (
        {"chat_id": n, "parent_chat_id": n - 1, "timestamp": n * 17_501 / 1000, "input_length": n + 1}
        | {"output_length": n % 3, "type": "text", "turn": 1, "hash_ids": [2333] * (n // 16 + 1)}
        for n in range(ROWS)
    )
    path = write(tmp_path / "bailian.jsonl", lines(map(json.dumps, rows)))
    assert timeline(path) == [(n * 17_501_000_000, n + 1, n % 3, True) for n in range(ROWS)]
