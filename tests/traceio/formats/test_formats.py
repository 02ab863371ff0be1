"""Each format gives the right values, and a file that only looks like one is refused."""

import json
from datetime import UTC, datetime, timedelta

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import mooncake, refusal, swiss, table, write
from traceio.trace import SCHEMA


def nanoseconds(frame):
    return frame["arrival"].to_physical().to_list()


def test_swissai_values(tmp_path):
    odd = {
        "temperature": "0.7",
        "max_tokens": "inf",
        "top_p": "null",
        "presence_penalty": True,
        "seed": 2**63,
    }
    rows = [
        swiss(2, status="ERROR", reported_token_input=0, reported_token_output=0, model="\\N"),
        swiss(1, finished_at="\\N", reported_token_input=-1, reported_token_output=0, model_parameters=odd),
        swiss(0, model_parameters={"max_tokens": 256, "seed": 7, "frequency_penalty": [0.5], "n": 2}),
        swiss(3, created_at="\\N"),
    ]
    trace = traceio.read(write(tmp_path / "t.jsonl", rows))
    frame = trace.requests.collect()
    assert frame.schema == SCHEMA
    assert frame["arrival"][0] == datetime(2025, 8, 21, 14, 0, 0, 590000, UTC)
    assert frame.select("source_row", "latency_s", "model", "ok", "input_tokens", "output_tokens").rows() == [
        (2, 0.3, "org/model", True, 20, 5),
        (1, None, "org/model", True, None, 0),
        (0, 0.3, None, False, None, None),
    ]
    assert frame.select("temperature", "max_tokens", "seed").rows() == [
        (None, 256, 7),
        (0.7, None, None),
        (0.7, None, None),
    ]
    quality = trace.quality
    assert (quality.read, quality.used, quality.skip_reasons) == (4, 3, {"no arrival time": 1})
    assert quality.out_of_order == 2
    assert quality.time_spellings == {
        "arrival": {"UTC mark": 3, "missing": 1},
        "end": {"no zone": 3, "missing": 1},
    }
    assert quality.unknown == {"model": 1, "latency_s": 1, "input_tokens": 2, "output_tokens": 1}
    assert quality.coerced == {
        "frequency_penalty": {"list: nulled": 1},
        "max_tokens": {'text "inf": nulled': 1, 'text "null": nulled': 2},
        "model_parameters": {"other keys: kept raw": 1},
        "presence_penalty": {"bool: nulled": 1},
        "seed": {"number out of range or not whole: nulled": 1},
        "temperature": {"number as text: coerced": 1},
        "top_p": {'text "null": nulled': 1},
    }
    assert (trace.format, trace.block_size, trace.relative_clock) == ("swissai", None, False)


def test_duplicates_are_the_same_id_at_the_same_instant(tmp_path):
    rows = [
        swiss(1, token_count=17, bucket_ids=[1, 2]),
        swiss(1, token_count=17, bucket_ids=[1, 2], created_at="2025-08-21 14:00:01.590"),
        swiss(1, token_count=17, bucket_ids=[2, 1]),
        swiss(2, id="request-1"),
        swiss(3, id=None),
        swiss(3, id=None),
    ]
    path = write(tmp_path / "t.jsonl", rows)
    trace = traceio.read(path)
    quality = trace.quality
    assert table(path).select("source_row", "id").rows() == [
        (0, "request-1"),
        (3, "request-1"),
        (4, "4"),
        (5, "5"),
    ]
    assert (quality.duplicates, quality.duplicates_that_differ, quality.ids_at_other_times) == (2, 1, 1)
    kept = traceio.read(path, keep_duplicates=True)
    assert (kept.num_requests, kept.quality.used, kept.quality.duplicates) == (6, 6, 0)
    assert kept.fingerprint != trace.fingerprint


def test_reuse_file_takes_its_model_from_its_name(tmp_path):
    rows = [
        {"id": id, "created_at": "2025-08-21T14:00:00.000Z", "bucket_ids": ids, "total_buckets": len(ids)}
        | {"reused_buckets": reused, "reuse_percentage": 0.0}
        for id, ids, reused in [("b", [5, 6], 0), ("a", [], 0), ("c", [5, 7], 1)]
    ]
    trace = traceio.read(write(tmp_path / "qwen3-32b-bucket-reuse.jsonl", rows))
    assert (trace.format, trace.block_size, trace.records_failures) == ("swissai-reuse", 16, False)
    assert trace.requests.select("model", "block_ids", "reused_buckets").collect().rows() == [
        ("Qwen/Qwen3-32B", [5, 6], 0),
        ("Qwen/Qwen3-32B", [], 0),
        ("Qwen/Qwen3-32B", [5, 7], 1),
    ]
    assert table(write(tmp_path / "renamed.jsonl", rows))["model"].null_count() == 3
    rows[2]["total_buckets"] = 3
    assert "line 3: total_buckets is 3" in refusal(write(tmp_path / "bad.jsonl", rows))


def test_mooncake_counts_milliseconds_and_bailian_seconds(tmp_path):
    first = traceio.read(write(tmp_path / "m.jsonl", [mooncake(0), mooncake(1)]))
    rows = [mooncake(n, chat_id=n, timestamp=n + 0.001, input_length=40) for n in (0, 1)]
    second = traceio.read(write(tmp_path / "b.jsonl", rows))
    assert (first.format, first.block_size, first.relative_clock) == ("mooncake", 512, True)
    assert (second.format, second.block_size) == ("bailian", 16)
    assert nanoseconds(first.requests.collect()) == [0, 10**9]
    assert nanoseconds(second.requests.collect()) == [10**6, 10**9 + 10**6]


@pytest.mark.parametrize("skip_bad", [False, True])
def test_another_block_size_is_refused_with_the_one_that_fits(tmp_path, skip_bad):
    short = [mooncake(n, input_length=9, hash_ids=[n]) for n in range(5)]
    path = write(tmp_path / "m.jsonl", [*short, mooncake(5, input_length=40)])
    message = refusal(path, skip_bad=skip_bad)
    assert "line 6: 3 block ids for 40 tokens, where blocks of 512 need 1. --block-size 16 fits" in message
    assert traceio.read(path, block_size=16).block_size == 16


def test_block_size_key(tmp_path):
    rows = [mooncake(n, input_length=130, block_size=64) for n in range(3)]
    assert traceio.read(write(tmp_path / "m.jsonl", rows)).block_size == 64
    rows[2]["block_size"] = 50
    assert "line 3: block_size is 50" in refusal(write(tmp_path / "m.jsonl", rows))


@pytest.mark.parametrize(("time", "doubt"), [(0.25, "has a fraction"), (1755784800, "Unix time in seconds")])
def test_mooncake_in_seconds_is_refused(tmp_path, time, doubt):
    path = write(tmp_path / "m.jsonl", [mooncake(n, timestamp=time + n) for n in range(2)])
    message = refusal(path, skip_bad=True)
    assert all(part in message for part in ("line 1", str(time), doubt, "--time-unit s"))
    assert table(path, time_unit="s")["arrival"].diff()[1] == timedelta(seconds=1)


def test_azure_keeps_every_digit(tmp_path):
    text = (
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\r\n1970-01-01 00:00:01.0000001,1,10,2\r\n"
        "1970-01-01 00:00:02+00:00,0,11,3\r\n1970-01-01T01:00:03.123456789+01:00,0,12,4"
    )
    frame = table(write(tmp_path / "a.csv", text))
    assert nanoseconds(frame) == [1_000_000_100, 2_000_000_000, 3_123_456_789]
    assert frame.select("id", "input_tokens", "output_tokens").rows() == [
        ("0", 10, 2),
        ("1", 11, 3),
        ("2", 12, 4),
    ]


def test_burstgpt_by_column_name(tmp_path):
    text = (
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5.0,,43,GPT-4,906,446,1352,API log\n9.0,s,2,ChatGPT,0,0,0,API log\n"
    )
    frame = table(write(tmp_path / "b.csv", text))
    assert nanoseconds(frame) == [5 * 10**9, 9 * 10**9]
    assert frame.select("latency_s", "model", "ok", "input_tokens", "output_tokens").rows() == [
        (43.0, "GPT-4", True, 906, 446),
        (2.0, "ChatGPT", False, None, None),
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "polars", "lazy", "pandas", "dataset"])
def test_own_log(tmp_path, kind):
    rows = [
        {"ts": 1755784800.000001, "took": 1500, "code": 200, "usage": {"in": 9, "out": 3}},
        {"ts": 1755784799.5, "took": 9, "code": 503, "usage": {"in": 4, "out": 0}},
    ]
    source = tmp_path / f"log.{kind}"
    if kind == "jsonl":
        write(source, rows)
    elif kind == "csv":
        pd.json_normalize(rows).to_csv(source)
    elif kind == "parquet":
        pl.DataFrame(rows).write_parquet(source)
    elif kind == "dataset":
        source = pytest.importorskip("datasets").Dataset.from_list(rows)
    else:
        source = {"polars": pl.DataFrame, "lazy": pl.LazyFrame, "pandas": pd.json_normalize}[kind](rows)
    columns = {"arrival": "ts", "latency_ms": "took", "ok": "code"}
    columns |= {"input_tokens": "usage.in", "output_tokens": "usage.out"}
    assert "--column arrival=NAME" in refusal(source)
    assert "--time-unit s fits" in refusal(source, columns=columns)
    assert "no column 'when'" in refusal(source, columns=columns | {"arrival": "when"})
    trace = traceio.read(source, columns=columns, time_unit="s")
    frame = trace.requests.collect()
    assert not trace.relative_clock
    assert nanoseconds(frame) == [1755784799_500_000_000, 1755784800_000_001_000]
    assert frame.select("latency_s", "ok", "input_tokens", "output_tokens").rows() == [
        (0.009, False, 4, None),
        (1.5, True, 9, 3),
    ]


def test_too_large_a_time_names_the_unit_that_fits(tmp_path):
    path = write(tmp_path / "log.jsonl", [{"arrival": 1755784800123, "input_tokens": 4}])
    assert "--time-unit ms fits" in refusal(path, time_unit="s")


@pytest.mark.parametrize("file", ["trace.jsonl", "qwen3-32b-buckets.jsonl"])
def test_frames_of_a_file_give_its_table(samples, file):
    trace = traceio.read(samples / file)
    expected = trace.requests.collect()
    raw = pd.DataFrame([json.loads(line) for line in (samples / file).read_text().splitlines()])
    assert_frame_equal(table(raw), expected)
    assert traceio.read(raw).synthetic
    for frame in (expected, trace.to_pandas()):
        again = table(frame, block_size=trace.block_size)
        assert_frame_equal(again.drop("source_row"), expected.drop("source_row"))


def test_time_types_of_a_frame():
    zoned = pd.DataFrame({"arrival": pd.to_datetime(["1970-01-01 02:00"]).tz_localize("Europe/Zurich")})
    assert nanoseconds(table(zoned.set_index("arrival").assign(input_tokens=1))) == [3600 * 10**9]
    spans = table(pl.DataFrame({"arrival": [timedelta(seconds=2)], "latency_s": [timedelta(seconds=0.3)]}))
    assert (nanoseconds(spans), spans["latency_s"][0]) == ([2 * 10**9], 0.3)


def test_chat_rows(tmp_path):
    messages = [{"role": "user", "content": [{"type": "text", "text": "h\u00e9 \u2028"}]}]
    rows = [{"messages": messages, "max_tokens": 4, "regex": "a+"}, {"prompt": "hi"}, {"prompt": [1, 2, 3]}]
    path = write(tmp_path / "chat.jsonl", rows)
    for source in (path, pd.DataFrame(rows, dtype=object)):
        trace = traceio.read(source)
        frame = trace.requests.collect()
        assert (trace.format, trace.timed, nanoseconds(frame)) == ("chat", False, [0, 0, 0])
        assert frame["max_tokens"].to_list() == [4, None, None]
        assert [json.loads(body).get("prompt") for body in frame["body"]] == [None, "hi", [1, 2, 3]]
        assert json.loads(frame["body"][0])["messages"] == messages
    assert [json.loads(body) for body in table(path)["body"]] == rows
    assert "line 4: the row has no `messages` or `prompt`" in refusal(write(path, [*rows, {"text": "x"}]))


def test_chat_rows_with_times_and_counts(tmp_path):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    rows = [{"timestamp_ms": 1500 - n, "prompt": str(n), "usage": usage} for n in range(2)]
    frame = table(write(tmp_path / "chat.jsonl", rows))
    assert nanoseconds(frame) == [1_499_000_000, 1_500_000_000]
    assert frame.select("input_tokens", "output_tokens").rows() == [(9, 2)] * 2


def test_openai_batch_file(tmp_path):
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_completion_tokens": 5}
    row = {"custom_id": "one", "method": "POST", "url": "/v1/chat/completions", "body": body}
    frame = table(write(tmp_path / "batch.jsonl", [row]))
    assert frame.select("id", "model", "max_tokens").rows() == [("one", "m", 5)]
    assert json.loads(frame["body"][0]) == body


def test_prompts_in_a_csv_column(tmp_path):
    path = write(tmp_path / "q.csv", 'question,max_tokens\n"one,\n\ntwo",3\n')
    (body,) = table(path, columns={"prompt": "question"})["body"]
    assert json.loads(body) == {"prompt": "one,\n\ntwo", "max_tokens": 3}


@pytest.mark.parametrize(
    ("file", "rows", "inputs", "outputs"),
    [
        ("mooncake/conversation_trace.jsonl", 12_031, 144_793_823, 4_122_048),
        ("azure/AzureLLMInferenceTrace_conv.csv", 19_366, 22_361_870, 4_088_665),
    ],
)
def test_real_totals(real_traces, file, rows, inputs, outputs):
    frame = table(real_traces / file)
    assert (len(frame), frame["input_tokens"].sum(), frame["output_tokens"].sum()) == (rows, inputs, outputs)


@pytest.mark.parametrize("format", ["azure", "bailian", "burstgpt", "mooncake"])
def test_real_files_are_recognised(real_traces, format):
    files = [path for path in (real_traces / format).iterdir() if path.suffix in (".csv", ".jsonl")]
    assert files
    for trace in map(traceio.read, files):
        assert (trace.format, trace.quality.skipped) == (format, 0)


def test_bailian_in_milliseconds_is_refused(tmp_path):
    path = write(tmp_path / "b.jsonl", [mooncake(n, chat_id=n, input_length=40) for n in range(12)])
    assert "Give --time-unit ms" in refusal(path)
    assert nanoseconds(table(path, time_unit="ms"))[1] == 10**9


def test_a_mapped_time_has_no_assumed_unit(tmp_path):
    path = write(tmp_path / "m.jsonl", [mooncake(0, sent=5)])
    assert "in no stated unit" in refusal(path, columns={"arrival": "sent"})


def test_a_column_can_be_left_unread(tmp_path):
    path = write(tmp_path / "c.jsonl", [{"prompt": "a", "status": "draft"}])
    assert "status 'draft'" in refusal(path)
    assert table(path, columns={"ok": ""})["ok"].to_list() == [True]


def test_prompts_with_no_times_are_never_duplicates(tmp_path):
    assert len(table(write(tmp_path / "c.jsonl", [{"id": "same", "prompt": "a"}] * 2))) == 2


def test_objects_of_a_pandas_frame_stay_objects():
    row = {"prompt": "a", "structured_outputs": {"choice": ["x"]}, "usage": {"prompt_tokens": 3}}
    frame = table(pd.DataFrame([row]))
    assert (json.loads(frame["body"][0]), frame["input_tokens"][0]) == (row, 3)


def test_a_loaded_data_set_gives_the_table_of_its_file(samples, tmp_path):
    import datasets

    import datasys_trace  # noqa: F401

    loaded = datasets.load_dataset("datasys_trace", "qwen3-32b-buckets", data_dir=samples, cache_dir=tmp_path)
    assert_frame_equal(table(loaded), table(samples / "qwen3-32b-buckets.jsonl"))


def test_ids_for_no_tokens_are_one_bad_row_and_no_sign_of_another_block_size(tmp_path):
    empty = mooncake(0, input_length=0, hash_ids=[1])
    path = write(tmp_path / "short.jsonl", [empty, mooncake(1, input_length=9, hash_ids=[2])])
    assert "--block-size" not in refusal(path)
    assert traceio.read(path, skip_bad=True).quality.skip_reasons == {"block ids do not fit the length": 1}
    path = write(tmp_path / "other.jsonl", [empty, *(mooncake(n, input_length=40) for n in range(1, 4))])
    assert refusal(path).endswith(
        "line 2: 3 block ids for 40 tokens, where blocks of 512 need 1. --block-size 16 fits."
    )


def test_swissai_buckets_need_not_cover_the_reported_input(tmp_path):
    path = write(tmp_path / "t.jsonl", [swiss(0, reported_token_input=35, bucket_ids=[1, 2])])
    assert table(path)["block_ids"].to_list() == [[1, 2]]


def test_a_block_size_that_fits_one_odd_row_is_named_once(tmp_path):
    rows = [mooncake(n, input_length=1200 if n < 4 else 40) for n in range(6)]
    first, second = traceio.read(write(tmp_path / "m.jsonl", rows), skip_bad=True).quality.bad_rows
    assert first.endswith("need 1 (--block-size 16 fits this row, but not the others)")
    assert second.endswith("need 1")
