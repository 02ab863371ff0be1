"""Small traces on which a plain calculation gives a number that misleads."""

from dataclasses import replace
from datetime import timedelta

import pytest
from pytest import approx

import analysis
from analysis import plots
from analysis.plots import style
from analysis.tables.overview import overview, row_sentences
from tests.analysis.odd_traces import KEY
from tests.analysis.traffic import NS, START, trace_of
from traceio.common import words
from traceio.trace import Quality

MIDNIGHT = START // (86400 * NS) * 86400 * NS
UNKNOWN = {"input_tokens": None, "output_tokens": None}


def steady(first_s, last_s, every_s=1, **fields):
    row = {"model": "m", "latency_s": 2.0, "input_tokens": 9, "output_tokens": 4, **fields}
    return [{**row, "at": MIDNIGHT + s * NS} for s in range(first_s, last_s + 1, every_s)]


def test_unknown_tokens_give_an_unknown_rate():
    trace = trace_of(
        steady(0, 9) + steady(10, 14, model="u", **UNKNOWN) + steady(15, 17, model="f", ok=False)
    )
    table = analysis.arrivals(trace, "model")
    assert table["peak_tokens"].to_list() == [13, None, None]
    assert table["mean_tokens"].to_list() == [approx(130 / 9), None, None]
    assert "lack a count: 5." in table.note
    assert "lack a count: 5." in analysis.arrivals(trace, table="over_time").note


def test_an_empty_period_has_no_tokens_and_an_uncounted_one_an_unknown_number():
    trace = trace_of(steady(0, 9) + steady(120, 129, **UNKNOWN))
    assert analysis.arrivals(trace, "minute").filter(per="second")["peak_tokens"].to_list() == [13, 0, None]


@pytest.mark.parametrize(
    ("first_s", "last_s", "peak"), [(1800, 5460, None), (1800, 7200, 360), (0, 3600, 360)]
)
def test_two_partial_hours_give_no_peak(first_s, last_s, peak):
    line = analysis.arrivals(trace_of(steady(first_s, last_s, 10))).filter(per="hour").row(0, named=True)
    assert (line["mean_requests"], line["peak_requests"]) == (approx(360, rel=0.01), peak)


def test_steady_traffic_gives_an_even_heat_map():
    table = analysis.arrivals(trace_of(steady(1800, 7260, 10)), table="heatmap")
    assert table["hours"].to_list() == approx([0.5, 1, 1 / 60])
    assert table["mean_requests"].to_list() == [360, 360, None]


def test_a_window_longer_than_the_trace_or_period_has_no_rate(tmp_path):
    short, long = trace_of(steady(0, 29)), trace_of(steady(0, 600))
    for trace, by, rate in ((short, None, None), (long, "minute", None), (long, None, 1)):
        assert analysis.arrivals(trace, by, table="busiest")["requests_per_s"][0] == rate
    assert "busiest five minutes" not in analysis.report(short, tmp_path / "report.html").read_text()


def test_results_name_their_selection_and_period():
    trace = trace_of(steady(0, 99)).select(sample=10)
    assert "Selected: 10 of 100 requests (sample 10 with seed 0)." in analysis.arrivals(trace).account
    assert row_sentences(trace, overview(trace, analysis.summary(trace)))[0].startswith("The selection from")
    table = analysis.latency(trace_of(steady(0, 3000, 100)), table="over_time")
    assert table.to_json()["note"] == "Values are per minute."


def test_a_selection_in_a_note_is_masked_and_stays_text(tmp_path):
    table = analysis.latency(trace_of(steady(0, 1)).select(model=[KEY, "$\\frac{$"]))
    assert "Selected: 0 of 2" in table.note and KEY not in table.note
    plots.save(plots.draw(table, style.blank()), tmp_path / "figure.png")


def test_the_authors_method_says_when_duplicates_are_missing():
    trace = trace_of(steady(0, 9))
    assert "duplicates" not in analysis.arrivals(trace, table="published_peaks").note
    trace = replace(trace, quality=Quality(13, 10, duplicates=3))
    assert "3 duplicates" in analysis.arrivals(trace, table="published_peaks").note


def test_models_are_ranked_by_the_rows_that_the_table_uses():
    trace = trace_of(steady(0, 4) + steady(5, 50, model="typo", ok=False) + steady(51, 51, model="typo"))
    assert analysis.latency(trace, "model")["model"].to_list() == ["m", "typo"]
    assert analysis.arrivals(trace, "model")["model"].to_list() == ["typo", "m"]


def test_a_mistyped_member_of_a_group_is_reported():
    table = analysis.latency(trace_of(steady(0, 4)), groups={"ours": ["m", "mm", "*none*"]})
    assert table.note == "No selected model is named mm."


@pytest.mark.parametrize(("seconds", "text"), [(0.25, "0:00:00.25"), (-5, "-0:00:05"), (600, "0:10:00")])
def test_times_on_a_relative_clock_keep_their_sign_and_fraction(seconds, text):
    assert words.cell(timedelta(seconds=seconds)) == text


@pytest.mark.parametrize("by", ["model", ["model", "day"]])
def test_a_model_seen_for_less_than_a_window_has_no_rate(by):
    trace = trace_of(steady(0, 99) + steady(100, 104, model="brief"))
    table = analysis.arrivals(trace, by, table="busiest", window_s=10, top=1)
    assert table.select("model", "requests", "requests_per_s").rows() == [("m", 10, 1), ("brief", 5, None)]


def test_a_window_of_a_sample_says_that_its_options_select_more():
    trace = trace_of(steady(0, 99))
    assert "not the sample" in analysis.arrivals(trace.select(sample=10), table="busiest").note
    assert "not the sample" not in analysis.arrivals(trace.select(status="ok"), table="busiest").note


def test_a_groups_window_names_its_models_unless_one_is_masked():
    trace = trace_of(steady(0, 4) + steady(5, 6, model=KEY))
    named, masked = analysis.arrivals(trace, table="busiest", groups={"ours": "m"})["options"]
    assert named.endswith(" --only-model m") and masked is None
