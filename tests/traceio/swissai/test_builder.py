"""`load_dataset("datasys_trace", ...)`, as users call it."""

import gzip
import inspect
import itertools
import json
import os
import pickle
import shutil
import threading

import datasets
import pyarrow as pa
import pytest
from datasets import List, Value
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import traceio
from traceio.common.errors import TraceError
from traceio.parse import batch, textfile
from traceio.swissai.locate import CONFIGS

BUCKETS = "qwen3-32b-buckets"
PARAMETERS = {
    "temperature": Value("float64"),
    "max_tokens": Value("string"),
    "top_p": Value("float64"),
    "frequency_penalty": Value("float64"),
    "presence_penalty": Value("float64"),
    "seed": Value("int64"),
}
FEATURES = {
    **dict.fromkeys(("id", "status", "created_at", "finished_at", "model"), Value("string")),
    "model_parameters": PARAMETERS,
    **dict.fromkeys(("reported_token_input", "reported_token_output"), Value("int64")),
}


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("config", ["trace", BUCKETS])
def test_the_samples_load_whole_in_file_order_with_the_declared_features(config, load, samples):
    extra = {"token_count": Value("int64"), "bucket_ids": List(Value("int64"))} if config == BUCKETS else {}
    loaded, streamed = load(config, data_dir=samples), load(config, data_dir=samples, streaming=True)
    assert list(loaded.features.items()) == list((FEATURES | extra).items())
    assert streamed.features == loaded.features
    assert list(streamed) == loaded.to_list()
    written = [json.loads(line) for line in (samples / f"{config}.jsonl").read_text().splitlines()]
    for row in written:
        del row["model_parameters"]
    assert loaded.remove_columns("model_parameters").to_list() == written


@pytest.mark.parametrize("streaming", [False, True])
def test_each_odd_value_is_coerced(streaming, load, write):
    cases = [
        *[("max_tokens", *pair) for pair in ((256, "256"), ("inf", "inf"), ("null", "null"), (None, None))],
        *[("temperature", *pair) for pair in (("0.7", 0.7), ("null", None), (1, 1.0), (None, None))],
        *[("seed", *pair) for pair in ((2**63 - 1, 2**63 - 1), (2**63, None), (10**30, None), (-1, -1))],
        ("frequency_penalty", [0.5], None),
        ("presence_penalty", True, None),
    ]
    rows = [{"model_parameters": {key: value, "n": 2}, "extra": 1} for key, value, _ in cases]
    rows += [{}, {"model_parameters": None, "bucket_ids": None}]
    loaded = list(load(BUCKETS, data_files=write("t.jsonl", *rows), streaming=streaming))
    absent = dict.fromkeys(PARAMETERS)
    expected = [absent | {key: value} for key, _, value in cases] + [absent, absent]
    assert [row["model_parameters"] for row in loaded] == expected
    assert all(row["bucket_ids"] == [] and "extra" not in row for row in loaded)


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**65), 2**65),
    st.integers(-1, 5000),
    st.floats(),
    st.sampled_from(["null", "inf", "0.7", "256", " 1 ", "1e3", "", "\\N"]),
    st.text(max_size=4),
)
values = scalars | st.lists(scalars, max_size=2)
rows = st.fixed_dictionaries(
    {"created_at": st.sampled_from(["2025-05-23 15:05:19.910", "\\N", None])},
    optional={
        **dict.fromkeys(("id", "model", "reported_token_input", "token_count", "other"), values),
        "model_parameters": st.none() | st.dictionaries(st.sampled_from([*PARAMETERS, "n"]), values),
        "bucket_ids": st.none() | st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
    },
)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(rows, min_size=1, max_size=8))
def test_the_prepared_rows_are_those_of_generate_examples(load, write, rows):
    path = write("t.jsonl", *rows * 2)
    builder = datasets.load_dataset_builder("datasys_trace", BUCKETS, data_files=path)
    builder.download_and_prepare()
    assert builder.as_dataset("train").to_list() == [
        row for _, row in builder._generate_examples([str(path)])
    ]


def test_a_field_that_changes_type_after_many_megabytes(load, write):
    early = {"model": None, "model_parameters": {"max_tokens": 1, "seed": 1}, "padding": "x" * 4000}
    path = write(
        "t.jsonl", *[early] * 9000, {"model": "m", "model_parameters": {"max_tokens": "1", "seed": "1"}}
    )
    loaded = load(data_files=path)
    assert loaded.features == FEATURES
    assert (loaded[0]["model"], loaded[-1]["model"]) == (None, "m")
    assert loaded[0]["model_parameters"] == loaded[-1]["model_parameters"]


@pytest.mark.parametrize("config", [name for name, config in CONFIGS.items() if config.kind == "reuse"])
def test_the_reuse_files(config, load, write, tmp_path):
    keys = ("id", "created_at", "bucket_ids", "total_buckets", "reused_buckets", "reuse_percentage")
    rows = [
        dict(zip(keys, ("a", "2025-05-23 15:05:19.910", [], 0, 0, 0), strict=True)),
        dict(zip(keys, ("b", "2025-08-21T14:34:25.590Z", [5, 1, 5], 3, 1, 33.33), strict=True)),
    ]
    write(f"data/{CONFIGS[config].file}", *rows)
    assert load(config).to_list() == list(load(config, streaming=True)) == rows
    assert load(config).features["reuse_percentage"] == Value("float64")


def test_the_builder_and_its_facts_need_no_file(load):
    assert datasets.get_dataset_config_names("datasys_trace") == list(CONFIGS)
    assert datasets.get_dataset_default_config_name("datasys_trace") == "trace"
    builder = datasets.load_dataset_builder("datasys_trace")
    assert isinstance(builder, datasets.GeneratorBasedBuilder)
    assert (type(builder).__name__, type(builder.config).__name__) == ("DataSysTrace", "DataSysTraceConfig")
    assert (builder.config.name, str(builder.info.version), builder.info.license) == (
        "trace",
        "1.0.0",
        "other",
    )


def test_splits_shards_and_processes(load, write):
    for name in "abc":
        write(f"parts/{name}.jsonl", {"id": f"{name}1"}, {"id": f"{name}2"})
    assert list(load(data_files="parts/a.jsonl", split=None)) == ["train"]
    assert ids(load(data_files="parts/*.jsonl", num_proc=2)) == ["a1", "a2", "b1", "b2", "c1", "c2"]
    assert ids(load(data_files="parts/*.jsonl", split="train[1:3]")) == ["a2", "b1"]
    assert ids(load(data_files=["c.jsonl", "a.jsonl"], data_dir="parts")) == ["c1", "c2", "a1", "a2"]
    assert ids(load(data_files={"train": "parts/a.jsonl", "test": "parts/b.jsonl"}, split="test")) == [
        "b1",
        "b2",
    ]
    streamed = pickle.loads(pickle.dumps(load(data_files="parts/*.jsonl", streaming=True)))
    assert ids(streamed.shard(3, 1)) == ["b1", "b2"]
    assert datasets.get_dataset_split_names("datasys_trace", data_files="parts/a.jsonl") == ["train"]


def test_a_prepared_builder_is_found_again(load, write):
    write("data/trace.jsonl", {})
    load()
    assert len(datasets.load_dataset_builder("datasys_trace").as_dataset("train")) == 1


def test_the_order_in_which_files_are_looked_for(load, write, monkeypatch):
    for folder in ("data", "variable", "argument"):
        write(f"{folder}/trace.jsonl", {"id": folder})
    assert ids(load()) == ["data"]
    monkeypatch.setenv("DATASYS_TRACE_DIR", "variable")
    assert ids(load()) == ["variable"]
    assert ids(load(data_dir="argument")) == ["argument"]
    assert ids(load(data_files=write("own.jsonl", {"id": "own"}))) == ["own"]


def test_a_named_folder_without_the_file_does_not_fall_back_on_the_sample(load, write, monkeypatch):
    write("data/trace.jsonl", {})
    with pytest.raises(TraceError, match=r"not in .*typo \(data_dir\)"):
        load(data_dir="typo")
    monkeypatch.setenv("DATASYS_TRACE_DIR", "typo")
    with pytest.raises(TraceError, match=r"not in .*typo \(\$DATASYS_TRACE_DIR\)"):
        load()


@pytest.mark.parametrize("streaming", [False, True])
def test_with_no_file_the_error_lists_the_ways_to_supply_one(streaming, load):
    with pytest.raises(TraceError) as error:
        load(streaming=streaming)
    for way in (
        "data_files=",
        "data_dir=",
        "DATASYS_TRACE_DIR",
        "./data",
        "datasys-trace download",
        "datasys-trace synth",
    ):
        assert way in str(error.value)


def test_awkward_paths_and_compression(load, write):
    path = write("my [new] traces/trace.jsonl", {"id": "x"})
    assert ids(load(data_files=path)) == ids(load(data_files="*.jsonl", data_dir=path.parent)) == ["x"]
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    assert ids(load(data_dir=path.parent)) == ids(load(data_dir=path.parent, streaming=True)) == ["x"]


@pytest.mark.parametrize("where", [{}, {"data_dir": "data"}, {"data_files": "data/trace.jsonl"}])
def test_a_changed_file_is_never_served_from_the_cache(where, load, write):
    path = write("data/trace.jsonl", {"id": "old"})
    first, times = load(**where), path.stat()
    written = os.stat(first.cache_files[0]["filename"]).st_mtime_ns  # noqa: PTH116
    assert os.stat(load(**where).cache_files[0]["filename"]).st_mtime_ns == written  # noqa: PTH116
    upper = first.map(lambda row: {"id": row["id"].upper()})

    write("data/trace.jsonl", {"id": "new"})
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert ids(load(**where)) == ["new"]
    assert ids(load(**where).map(lambda row: {"id": row["id"].upper()})) == ["NEW"]
    assert ids(upper) == ["OLD"]

    builder = datasets.load_dataset_builder("datasys_trace", **where)
    write("data/trace.jsonl", {"id": "newer"}, {"id": "longer"})
    builder.download_and_prepare()
    assert ids(builder.as_dataset("train")) == ["newer", "longer"]


def test_the_same_relative_folder_elsewhere_is_another_data_set(load, write, monkeypatch):
    for place in ("one", "two"):
        monkeypatch.chdir(write(f"{place}/data/trace.jsonl", {"id": place}).parent.parent)
        assert ids(load()) == ids(load(data_dir="data")) == [place]


def test_every_load_of_synthetic_rows_says_so(load, write, samples, capsys):
    shutil.copy(samples / "trace.jsonl", "production.jsonl")
    for options in ({}, {}, {"streaming": True}):
        loaded = load(data_files="production.jsonl", **options)
        assert "production.jsonl is synthetic" in capsys.readouterr().err
        assert loaded.info.description.startswith("SYNTHETIC")
    assert "SYNTHETIC" not in load(data_files=write("real.jsonl", {})).info.description
    assert "synthetic" not in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("last", "message"),
    [('{"id": "cut', r"t\.jsonl, line 31"), ('{"bucket_ids": ["x"]}', r"t\.jsonl, line 31: bucket_ids")],
)
def test_a_bad_row_is_named(last, message, streaming, load, write):
    path = write("t.jsonl", *[{}] * 30)
    path.write_text(path.read_text() + last)
    for _ in range(2):  # the first attempt must leave no half of a data set behind
        with pytest.raises(TraceError, match=message):
            list(load(BUCKETS, data_files=path, streaming=streaming))


def test_many_tables_keep_their_order_and_a_late_bad_row_leaves_no_reader_running(load, write, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(batch, "BATCH_BYTES", 5000)
    names = [str(number) for number in range(2000)]
    path = write("t.jsonl", *({"id": name} for name in names))
    assert ids(load(data_files=path)) == names
    path.write_text(path.read_text() + '{"id": "cut')
    before = set(threading.enumerate())
    with pytest.raises(TraceError, match="line 2001"):
        load(data_files=path)
    assert not [each for each in set(threading.enumerate()) - before if "Executor" in each.name]


def test_another_format_is_refused(load, tmp_path):
    (tmp_path / "m.jsonl").write_text('{"timestamp": 0, "input_length": 5, "output_length": 1}\n')
    with pytest.raises(TraceError, match="mooncake"):
        load(data_files="m.jsonl")


@pytest.mark.parametrize("config", ["trace", BUCKETS])
def test_a_stream_has_the_declared_types_in_every_format(config, load, samples):
    loaded, streamed = load(config, data_dir=samples), load(config, data_dir=samples, streaming=True)
    assert pa.concat_tables(streamed.with_format("arrow").iter(700)) == loaded.data.table
    assert next(streamed.with_format("pandas").iter(2000)).equals(loaded.to_pandas())
    assert ids(streamed.with_format("numpy").skip(3).take(2)) == loaded[3:5]["id"]
    assert len(list(streamed.with_format("polars").iter(100))) == len(loaded) // 100
    whole = streamed.to_pandas()
    if not inspect.isgenerator(whole):  # as it is for any stream in datasets 4.0
        assert whole.equals(loaded.to_pandas())
    assert traceio.read(streamed).requests.collect().equals(traceio.read(loaded).requests.collect())


def test_a_stream_resumes_from_its_saved_state(load, samples):
    first, second = (load(data_dir=samples, streaming=True) for _ in range(2))
    taken = ids(itertools.islice(first, 1234))
    second.load_state_dict(first.state_dict())
    assert taken + ids(second) == ids(load(data_dir=samples))


@pytest.mark.parametrize("streaming", [False, True])
def test_only_published_rows_get_the_publishers_credit(streaming, load, write):
    published = write("part.jsonl", {"id": f"{'0' * 16}:{'a' * 32}:{'x' * 25}"})
    own = write("trace.jsonl", {})
    for _ in range(2):  # the second time from the cache
        info = load(data_files=own, streaming=streaming).info
        assert "Swiss" not in info.description and not info.license and not info.homepage
        info = load(data_files=published, streaming=streaming).info
        assert "OpenTela" in info.description and info.license == "other"
