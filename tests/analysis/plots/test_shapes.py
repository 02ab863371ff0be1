"""The figures of the tables on latency, tokens and arrivals."""

import csv
import io

import polars as pl
import pytest

import analysis
from analysis import plots
from analysis.plots import style
from tests.analysis.odd_traces import FULL, KEY, MARKED, TRACES
from tests.analysis.traffic import NS, START, trace_of


def test_figures_stay_legible_with_many_models():
    rows = [
        {**FULL, "model": f"m{m}", "latency_s": 1.0 + i} for m in range(200) for i in range(1 + (m == 150))
    ]
    ax = plots.latency(trace_of(rows), "model", ax=style.blank())
    assert len(ax.lines) == 6 and ax.lines[0].get_label() == "m150"
    assert "6 of 200, those with the most requests" in ax.get_title(loc="left")
    ax = plots.tokens(trace_of(rows), "model", table="totals", ax=style.blank())
    assert len(ax.get_yticks()) == 20


def test_figures_of_synthetic_data_say_so():
    for synthetic in (True, False):
        ax = plots.latency(trace_of([FULL], synthetic=synthetic), ax=style.blank())
        assert [text.get_text() for text in ax.texts] == (["synthetic data"] if synthetic else [])
        assert all(text.zorder < ax.lines[0].zorder for text in ax.texts)


def test_a_label_promises_error_bars_only_where_they_are_drawn():
    bars, line = (
        plots.latency(TRACES["ordinary"], by, table="fit", ax=style.blank()) for by in (None, "day")
    )
    assert "s.e." in bars.get_xlabel() and "s.e." not in line.get_ylabel()


def test_a_line_breaks_at_days_without_requests():
    rows = [{**FULL, "at": START + day * 86400 * NS} for day in (0, 1, 9)]
    line = plots.latency(trace_of(rows), "day", table="over_time", ax=style.blank()).lines[0]
    assert pl.Series(line.get_ydata()).is_nan().to_list() == [False, False, True, False]


def test_trace_text_stays_text_in_csv_and_figures(tmp_path):
    table = analysis.latency(MARKED, "model")
    cells = [line[0] for line in csv.reader(io.StringIO(table.write_csv()))]
    assert "'=1+1" in cells and KEY not in "".join(cells) and len(set(cells)) == 9
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")):
        path = plots.save(plots.draw(table, style.blank()), tmp_path / f"figure.{suffix}")
        assert path.read_bytes().startswith(start)
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
    legend = plots.latency(MARKED.select(model="_hidden"), "model", ax=style.blank()).get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["_hidden"]


@pytest.mark.parametrize(("step_s", "unit", "last"), [(1, "s", 10), (60, "min", 10), (7200, "h", 20)])
def test_a_relative_clock_is_drawn_in_the_unit_that_its_label_names(step_s, unit, last):
    trace = trace_of([{"at": n * step_s * NS} for n in range(11)], relative_clock=True)
    ax = plots.arrivals(trace, ax=style.blank())
    assert ax.get_xlabel().endswith(f"({unit})") and ax.lines[0].get_xdata()[-1] == last
