"""`python -m analysis reuse`, its figures, its part of the report, and its compiled kernels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import analysis
import traceio
from analysis.cli.commands import main
from analysis.cli.reuse_command import TABLE_NAMES
from analysis.pages.page import Figure
from analysis.pages.reuse_section import reuse_section
from analysis.plots import style
from tests.analysis.cache.test_reuse import make_trace, reuse_file, write_rows
from traceio.cli.commandline import run_command

ROOT = Path(__file__).parents[3]
FIGURES = [(None, table) for table in ("curve", "policies", "ttl", "popularity", "working_set")]
FIGURES += [(by, "totals") for by in ("request", "model", "hour", "model,day")]


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as end:
            run_command(main, ["reuse", *map(str, words)])
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def sample(samples):
    return samples / "qwen3-32b-buckets.jsonl"


@pytest.fixture
def tiny(tmp_path):
    lists = [[1, 2, 3], [1, 2, 4], [9, 2], [1, 2, 3]]
    rows = [
        {"timestamp": 1000 * n, "input_length": 512 * len(ids) - 12, "output_length": 1, "hash_ids": ids}
        for n, ids in enumerate(lists)
    ]
    return write_rows(tmp_path / "tiny.jsonl", rows)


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


@pytest.mark.parametrize("table", sorted(set(TABLE_NAMES.split()) - {"published"}))
def test_every_table_prints_and_gives_json(run, sample, table):
    options = {"tiers": ["--tiers", "1GiB,5000"], "engine": ["--engine", 3000]}.get(table, [])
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
    assert reuse_section(traceio.read(samples / "trace.jsonl")) is None
    assert reuse_section(make_trace([[]])) is None


@pytest.mark.parametrize(("by", "table"), FIGURES)
def test_figures_draw_with_and_without_reuse(by, table, tiny, tmp_path):
    ax = analysis.plots.reuse(traceio.read(tiny), by, table=table, ax=style.blank())
    assert ax.lines or ax.patches
    style.save(ax, tmp_path / "a.svg")
    lone = make_trace([[1]], model=["$x^$"])
    style.save(analysis.plots.reuse(lone, by, table=table, ax=style.blank()), tmp_path / "b.svg")


def test_a_trace_with_no_times_gets_its_figures_and_its_section(tmp_path):
    rows = [{"input_length": 1000, "output_length": 1, "hash_ids": [1, 2]}] * 3
    trace = traceio.read(write_rows(tmp_path / "untimed.jsonl", rows))
    for by, table in ((None, "ttl"), (None, "working_set"), ("hour", "totals")):
        ax = analysis.plots.reuse(trace, by, table=table, ax=style.blank())
        assert "no arrival time" in ax.texts[0].get_text()
    assert sum(isinstance(block, Figure) for block in reuse_section(trace).blocks) == 3


def test_the_overview_and_the_figure_say_whose_cache_it_is(run, sample):
    assert "Sizes are for this sample" in run(sample, "--sample", 0.3)[1]
    assert "Sizes are for this sample" in json.loads(run(sample, "--sample", 0.3, "--json")[1])["note"]
    ax = analysis.plots.reuse(make_trace([[1]] * 3, model=list("aba")), ax=style.blank())
    assert "2 models in one cache" in ax.get_title("left")


def test_a_size_may_repeat_the_options_unit(run, sample):
    curve = json.loads(run(sample, "--capacity-gib", "1,1GiB,512MiB", "--json")[1])["curve"]
    assert [point["capacity_blocks"] for point in curve] == [256, 256, 128]


def test_the_drawn_curve_is_the_exact_one(sample):
    study = analysis.Reuse(traceio.read(sample))
    gib, rates = analysis.plots.reuse(study, ax=style.blank()).lines[0].get_data()
    assert list(rates) == study.curve(f"{size:.20f}GiB" for size in gib)["hit_rate"].to_list()


def test_the_section_of_the_report(sample):
    trace = traceio.read(sample)
    sentences, *blocks = reuse_section(trace).blocks
    assert f"{analysis.reuse(trace)['prefix_token_rate'][0]:.1%}" in sentences[0]
    assert "exported twice" in sentences[-1]
    assert sum(isinstance(block, Figure) for block in blocks) == 6


def test_kernels_are_cached_where_neither_the_install_nor_home_can_be_written(tmp_path):
    # A plain file in a folder's place stops root too, which permissions would not.
    shutil.copytree(ROOT / "analysis", tmp_path / "analysis", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "analysis/cache/__pycache__").touch()
    (tmp_path / "home").touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    env |= {"HOME": str(tmp_path / "home"), "NUMBA_DEBUG_CACHE": "1"}

    def compile_with(cache):
        code = "import numpy; from analysis.cache.buckets import _mix; _mix(numpy.uint64(1))"
        environment = env | {"DATASYS_TRACE_CACHE": str(tmp_path / cache)}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout

    assert b"data saved" in compile_with("cache")
    assert b"data loaded" in compile_with("cache")
    assert compile_with("home/cache") == b""
