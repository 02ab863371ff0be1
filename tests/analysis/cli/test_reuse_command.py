"""`python -m analysis reuse`."""

import json
from functools import partial

import polars as pl
import pytest

import analysis
import traceio
from analysis.cli.reuse_command import TABLE_NAMES
from tests.analysis.cache.traces import reuse_file


@pytest.fixture
def run(run):
    return partial(run, "reuse")


def test_json_on_a_trace_small_enough_to_count(run, tiny):
    sizes = ["--capacity-blocks", "0,2,4", "--capacity-tokens", 2600, "--capacity-gib", 1]
    status, out, _ = run(tiny, "--json", *sizes, "--kv-model", "Qwen3-32B")
    facts = json.loads(out)
    assert status == 0
    assert [facts[key] for key in ("block_size", "blocks", "bucket_hits", "prefix_hits")] == [512, 11, 6, 5]
    assert facts["prefix_hit_tokens"] == 5 * 512 - 12
    assert [(p["capacity_blocks"], p["hits"]) for p in facts["curve"]] == [
        (0, 0),
        (2, 2),
        (4, 4),
        (5, 4),
        (8, 5),
    ]
    assert [p["capacity_blocks"] for p in facts["needed"]] == [3, 6, 6]


def test_the_overview_is_readable(run, tiny):
    status, out, _ = run(tiny, "--by", "model")
    assert status == 0
    assert all(
        words in out for words in ("bucket reuse", "prefix reuse", "LRU hits by capacity", "4 requests")
    )


@pytest.mark.parametrize("table", sorted(set(TABLE_NAMES.split()) - {"published", "traced", "sessions"}))
def test_every_table_prints_and_gives_json(run, sample, table):
    options = {"tiers": ["--tiers", "1GiB,5000"], "engine": ["--engine", 3000], "fleet": ["--replicas", 2]}
    options = options.get(table, [])
    status, out, _ = run(sample, "--table", table, *options, "--json")
    facts = json.loads(out)
    assert (status, facts["table"], facts["synthetic"]) == (0, f"reuse.{table}", True)
    assert list(facts["data"][0])[-1] in run(sample, "--table", table, *options)[1]


def test_tables_and_figures_are_saved(run, sample, tmp_path):
    assert run(sample, "--by", "request", "-o", tmp_path / "a.parquet", "-o", tmp_path / "a.svg")[:2] == (
        0,
        "",
    )
    assert pl.read_parquet(tmp_path / "a.parquet").equals(analysis.reuse(traceio.read(sample), "request"))
    assert (tmp_path / "a.svg").stat().st_size > 1000


def test_a_difference_from_the_publishers_figure_is_reported(run, tmp_path):
    path = reuse_file(tmp_path / "a-bucket-reuse.jsonl", wrong=[7])
    assert "61 of 62 requests equal" in run(path)[1]
    assert json.loads(run(path, "--json")[1])["published"]["differing"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--capacity-blocks 10,000", "not 10,000"),
        ("--capacity-blocks 1,048,576", "not 10,000"),
        ("--capacity-blocks -5", "not a cache size"),
        ("--capacity-gib 40", "--kv-model"),
        ("--kv-model nothing", "built-in shape"),
        ("--tiers 5", "GPU,CPU"),
        ("--table engine", "--engine 2000"),
        ("--router session", "--replicas 8"),
        ("--replicas 0", "1 or more, not 0"),
        ("--replicas 10001", "from 1 to 10,000"),
        ("--replicas 2 --router sticky", "no router 'sticky'"),
        ("--replicas 2 --router kv-aware", "simulate --profile"),
        ("--replicas 2 --engine 9", "goes with"),
        ("--replicas 2 --by model", "goes with"),
        ("--ttl 5 --engine 9", "goes with"),
        ("--ttl 5 --capacity-blocks 9", "goes with"),
        ("--table curve --by model", "goes with"),
        ("--cache-block-size 64", "multiple"),
        ("--table needed -o never.png", "no figure"),
    ],
)
def test_bad_usage(run, tiny, options, message):
    status, out, err = run(tiny, *options.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_trace_with_no_block_ids(run, samples):
    status, out, err = run(samples / "trace.jsonl")
    assert (status, out) == (2, "")
    assert "no block ids" in err


def test_the_overview_says_when_its_sizes_are_those_of_a_sample(run, sample):
    assert "Sizes are for this sample" in run(sample, "--sample", 0.3)[1]
    assert "Sizes are for this sample" in json.loads(run(sample, "--sample", 0.3, "--json")[1])["note"]


def test_a_size_may_repeat_the_options_unit(run, sample):
    curve = json.loads(run(sample, "--capacity-gib", "1,1GiB,512MiB", "--json")[1])["curve"]
    assert [point["capacity_blocks"] for point in curve] == [256, 256, 128]


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ("--ttl 7,900", lambda study: study.ttl([7, 900])),
        ("--top 2", lambda study: study.prefixes(2)),
        ("--tiers 5,50", lambda study: study.tiers(5, 50)),
        ("--replicas 3 --router session --capacity-blocks 50", lambda study: study.fleet(3, "session", 50)),
        ("--table policies --capacity-blocks 50", lambda study: study.policies(50)),
        ("--table working_set --by month", lambda study: study.working_set("month")),
        ("--engine 90 --engine-block-size 8 --by day", lambda study: study.engine(90, "day", block_size=8)),
    ],
)
def test_options_give_the_table_that_python_gives(run, sample, options, call):
    expected = call(analysis.Reuse(traceio.read(sample))).to_json()
    assert json.loads(run(sample, *options.split(), "--json")[1])["data"] == expected["data"]
