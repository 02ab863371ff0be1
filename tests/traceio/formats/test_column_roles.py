"""A value is found under any of its names, in any row and in any container, and keeps its own unit."""

import random
from datetime import timedelta

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import mooncake, refusal, swiss, table, write
from traceio.parse import textfile

AT = "2025-01-01T00:00:00Z"
PLAIN = {"timestamp": AT, "prompt_tokens": 10}
NAMES = {
    "input_tokens": ("input_tokens", "prompt_tokens", "input_length"),
    "output_tokens": ("output_tokens", "completion_tokens", "reported_token_output"),
    "max_tokens": ("max_completion_tokens", "max_tokens"),
}


@pytest.mark.parametrize("container", ["jsonl", "csv", "quoted", "parquet", "pandas"])
@pytest.mark.parametrize("seed", range(3))
def test_the_first_name_with_a_value_counts(tmp_path, monkeypatch, container, seed):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 2000)
    rng = random.Random(seed)
    keys = [key for names in NAMES.values() for key in names]
    starts = {key: rng.choice([0, 250, 400]) for key in rng.sample(keys, len(keys))}
    rows = [
        {"arrival": AT}
        | {
            k: rng.choice([None, n + at + 1])
            for at, k in enumerate(starts)
            if n >= starts[k] and rng.random() < 0.7
        }
        for n in range(500)
    ]
    frame, source = pl.DataFrame(rows, infer_schema_length=None), tmp_path / "log"
    if container == "jsonl":
        write(source, rows)
    elif container == "parquet":
        frame.write_parquet(source)
    elif container == "pandas":
        source = pd.DataFrame(rows)
    else:
        frame.write_csv(source, quote_style="non_numeric" if container == "quoted" else "never")
    found = table(source)
    for role, names in NAMES.items():
        assert found[role].to_list() == [next(filter(None, map(row.get, names)), None) for row in rows], role


@pytest.mark.parametrize(
    ("late", "column", "value"),
    [
        ({"status": "error"}, "ok", False),
        ({"usage": {"completion_tokens": 7}}, "output_tokens", 7),
        ({"finished_at": "2025-01-01T00:00:02Z"}, "latency_s", 2),
        ({"request_id": "last"}, "id", "last"),
        ({"model_parameters": {"seed": 3}}, "seed", 3),
    ],
)
def test_a_key_that_only_the_last_row_has(tmp_path, late, column, value):
    found = table(write(tmp_path / "log", [PLAIN | {"top_p": 0.5}] * 300 + [PLAIN | late]))
    assert found[column][-1] == value != found[column][0]
    assert found["top_p"].to_list() == [0.5] * 300 + [None]


def test_a_batch_files_late_parameters(tmp_path):
    bodies = [{}] * 300 + [{"max_tokens": 9, "max_completion_tokens": 4, "temperature": 0, "seed": 1}]
    rows = [{"custom_id": str(n), "body": {"prompt": "Hi", **body}} for n, body in enumerate(bodies)]
    assert table(write(tmp_path / "log", rows))[-1].select("max_tokens", "temperature", "seed").row(0) == (
        4,
        0,
        1,
    )


def test_a_mapped_key_may_come_late_but_must_come(tmp_path):
    path = write(tmp_path / "log", [PLAIN] * 300 + [PLAIN | {"code": 503}])
    assert table(path, columns={"ok": "code"})["ok"].to_list() == [True] * 300 + [False]
    assert "has no column 'cod'" in refusal(path, columns={"ok": "cod"})


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("mooncake", mooncake(0)),
        ("azure", {"TIMESTAMP": AT, "ContextTokens": 1200, "GeneratedTokens": 7}),
        ("swissai", {"created_at": AT, "reported_token_input": 1200, "output_tokens": 7}),
    ],
)
def test_a_log_that_looks_like_a_format_keeps_its_own_columns(tmp_path, format, row):
    trace = traceio.read(write(tmp_path / "log", [row | {"status": 500, "latency_s": 1.5}]))
    assert (trace.format, trace.records_failures) == (format, True)
    values = trace.requests.select("ok", "latency_s", "input_tokens", "output_tokens").collect().row(0)
    assert values == (False, 1.5, 1200, 7)


SECONDS = [timedelta(seconds=s) for s in (0, 2, 1.5, 4)]


@pytest.mark.parametrize("name", ["ttft_s", "ttft_ms"])
def test_a_column_of_durations_is_a_first_tokens_time_whatever_its_name_says(name):
    rows = pl.DataFrame({"arrival_s": [0, 1], "input_tokens": 5, "output_tokens": 3, name: SECONDS[2:]})
    assert traceio.read(rows).requests.collect()["ttft_s"].to_list() == [1.5, 4]


@pytest.mark.parametrize(
    ("columns", "unit"),
    [
        ({"arrival_s": [0, 2], "end_ms": [1500, 4000]}, None),
        ({"arrival": [0, 2], "end_ms": [1500, 4000]}, "s"),
        ({"arrival_s": [0, 2000], "end_s": [1500, 4000]}, "ms"),
        ({"arrival_ms": [0, 2000], "end": [1500, 4000]}, None),
        ({"arrival": [0, 2], "end": SECONDS[2:]}, "s"),
        ({"arrival": SECONDS[:2], "end": [1.5, 4.0]}, "s"),
        ({"arrival": SECONDS[:2], "end_ms": [1500, 4000]}, None),
        ({"arrival": SECONDS[:2], "end": SECONDS[2:]}, None),
    ],
)
def test_arrival_and_end_each_have_their_unit(columns, unit):
    roles = dict(zip(("arrival", "end"), columns, strict=True))
    assert table(pl.DataFrame(columns), columns=roles, time_unit=unit)["latency_s"].to_list() == [1.5, 2]


def test_an_end_with_no_unit_is_refused():
    assert "--time-unit" in refusal(pl.DataFrame({"arrival": SECONDS[:2], "end": [1.5, 4.0]}))


@pytest.mark.parametrize("word", ["", "-", "NA", "n/a", "None", "null", "\\N"])
def test_a_word_for_no_value_is_no_id_and_no_model(tmp_path, word):
    path = write(
        tmp_path / "log", "request_id,model,timestamp,input_tokens\n" + f"{word},{word},{AT},5\n" * 3
    )
    assert table(path).select("id", "model").rows() == [("0", None), ("1", None), ("2", None)]


def test_a_swissai_model_is_whatever_was_typed(tmp_path):
    assert table(write(tmp_path / "t", [swiss(0, model="None")]))["model"].to_list() == ["None"]


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary()], ids=str)
def test_binary_ids(tmp_path, kind):
    ids = pa.array([bytes([255 - n]) * 16 for n in (0, 1, 1)], kind)
    pq.write_table(pa.table({"id": ids, "arrival": [AT] * 3, "model": [b"m"] * 3}), tmp_path / "log")
    assert table(tmp_path / "log").select("id", "model").rows() == [("ff" * 16, "m"), ("fe" * 16, "m")]


@pytest.mark.parametrize("config", ["trace", "qwen3-32b-buckets"])
def test_a_streamed_data_set_equals_the_prepared_one(samples, tmp_path, config):
    options = {"data_dir": str(samples), "split": "train", "cache_dir": str(tmp_path)}
    streamed = datasets.load_dataset("datasys_trace", config, streaming=True, **options)
    expected = table(datasets.load_dataset("datasys_trace", config, **options))
    assert_frame_equal(table(streamed), expected)
    assert_frame_equal(table(streamed.map(lambda row: row)), expected)
