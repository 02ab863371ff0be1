"""The figures on reuse."""

import numpy as np
import pytest

import analysis
import traceio
from analysis import plots
from analysis.pages.page import Figure
from analysis.pages.reuse_section import reuse_section
from analysis.plots import style
from tests.analysis.cache.traces import make_trace, write_rows

FIGURES = [(None, table) for table in ("curve", "policies", "ttl", "popularity", "working_set")]
FIGURES += [(by, "totals") for by in ("request", "model", "hour", "model,day")]


@pytest.mark.parametrize(("by", "table"), FIGURES)
def test_figures_draw_with_and_without_reuse(by, table, tiny, tmp_path):
    ax = plots.reuse(traceio.read(tiny), by, table=table, ax=style.blank())
    assert ax.lines or ax.patches
    style.save(ax, tmp_path / "a.svg")
    lone = make_trace([[1]], model=["$x^$"])
    style.save(plots.reuse(lone, by, table=table, ax=style.blank()), tmp_path / "b.svg")


def test_a_trace_with_no_times_gets_its_figures_and_its_section(tmp_path):
    rows = [{"input_length": 1000, "output_length": 1, "hash_ids": [1, 2]}] * 3
    trace = traceio.read(write_rows(tmp_path / "untimed.jsonl", rows))
    for by, table in ((None, "ttl"), (None, "working_set"), ("hour", "totals")):
        ax = plots.reuse(trace, by, table=table, ax=style.blank())
        assert "no arrival time" in ax.texts[0].get_text()
    assert sum(isinstance(block, Figure) for block in reuse_section(trace).blocks) == 3


def test_the_drawn_curve_is_the_exact_one(sample):
    study = analysis.Reuse(traceio.read(sample))
    gib, rates = plots.reuse(study, ax=style.blank()).lines[0].get_data()
    assert list(rates) == study.curve(f"{size:.20f}GiB" for size in gib)["hit_rate"].to_list()


def test_a_figure_of_sizes_says_whose_cache_it_is(sample):
    def title(trace):
        return plots.reuse(trace, ax=style.blank()).get_title("left")

    assert title(make_trace([[1]] * 3, model=list("aba"))).endswith("capacity, 2 models in one cache")
    assert title(traceio.read(sample).select(sample=0.3)).endswith("capacity, for a sample")


def test_reuse_per_request_is_drawn_as_its_distribution(tiny):
    prefix, bucket = plots.reuse(traceio.read(tiny), "request", ax=style.blank()).lines
    assert bucket.get_xydata().tolist() == [[0, 0], [0, 0.25], [0.5, 0.5], [2 / 3, 0.75], [1, 1]]
    assert prefix.get_xydata().tolist() == [[0, 0], [0, 0.5], [2 / 3, 0.75], [1, 1]]


def test_reuse_on_days_far_apart_is_drawn_as_lone_points():
    trace = make_trace([[1]] * 3, seconds=[0, 5 * 86400, 10 * 86400])
    line = plots.reuse(trace, "day", ax=style.blank()).lines[0]
    np.testing.assert_equal(line.get_ydata(), [0, np.nan, 1, np.nan, 1])
    assert line.get_markevery() == [True, False, True, False, True]
