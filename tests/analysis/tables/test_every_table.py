"""What holds for every table and figure, on traces with odd shapes and odd text."""

import csv
import io
import json
import re
import warnings
from html.parser import HTMLParser

import pandas as pd
import polars as pl
import pytest

import analysis
from analysis import plots
from analysis.cli import commands as cli
from analysis.plots import style
from analysis.tables import arrivals as arrival_tables
from analysis.tables import latency as latency_tables
from analysis.tables import tokens as token_tables
from tests.analysis.traffic import NS, START, random_rows, trace_of
from traceio.common.errors import TraceError

TABLES = [(kind, name) for kind, names in cli.TABLE_NAMES.items() for name in names.split()]
FULL = {"at": START, "model": "m", "latency_s": 2.0, "input_tokens": 9, "output_tokens": 4, "max_tokens": 4}
KEY = "sk-" + "a1B2c3D4" * 4
MARKUP = [
    "<script>alert(1)</script>",
    "$\\frac{$",
    "=1+1",
    "_hidden",
    "[/bold]\x1b[31m",
    "模型",
    "x" * 500,
    KEY,
]
TRACES = {
    "ordinary": trace_of(random_rows(3, 200)),
    "empty": trace_of([]),
    "one row": trace_of([FULL]),
    "all failed": trace_of([{"at": START + i * NS, "ok": False, "latency_s": 0.0} for i in range(20)]),
    "zeros": trace_of([{**FULL, "latency_s": 0.0, "input_tokens": 0, "output_tokens": 0}] * 5),
    "only times": trace_of([{"at": i * i * NS} for i in range(30)], relative_clock=True),
    "no times": trace_of([{**FULL, "at": 0}] * 3, relative_clock=True, timed=False),
}
MARKED = trace_of(
    [{**row, "model": MARKUP[i % 8]} for i, row in enumerate(random_rows(4, 120))], name="<b>x</b>"
)


def test_the_command_offers_every_table():
    modules = {"latency": latency_tables, "tokens": token_tables, "arrivals": arrival_tables}
    assert [(kind, name) for kind, module in modules.items() for name in module.TABLES] == TABLES


@pytest.mark.parametrize("by", [None, "model,status", "model,day"])
@pytest.mark.parametrize("shape", TRACES)
def test_every_row_is_accounted_for_and_every_table_is_drawn(shape, by):
    trace = TRACES[shape]
    for kind, name in TABLES:
        table = getattr(analysis, kind)(trace, by, table=name)
        assert table.used + sum(table.left_out.values()) == trace.quality.used, name
        assert table.used or (table.is_empty() and table.note), name
        assert table.columns == getattr(analysis, kind)(TRACES["ordinary"], by, table=name).columns
        assert len(json.loads(json.dumps(table.to_json(), allow_nan=False))["data"]) == table.height
        ax = style.blank()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert plots.draw(table, ax) is ax
        assert ax.get_xlabel() or ax.texts, name


def test_a_table_is_a_polars_frame_that_shows_its_account():
    table = analysis.latency(trace_of([FULL, {**FULL, "ok": False}, {"at": START}]), by="model")
    assert isinstance(table, pl.DataFrame) and isinstance(table.to_pandas(), pd.DataFrame)
    account = "Rows used: 1. Left out: 2 (failed: 1; no end time: 1)."
    assert account in repr(table) and account in table._repr_html_()
    assert "Rows used" not in repr(table.filter(pl.col("count") > 5))


def test_a_format_without_a_status_has_no_error_rate():
    table = analysis.arrivals(trace_of([FULL], records_failures=False), table="errors")
    assert table.is_empty() and table.left_out == {"no status": 1}


def test_load_warns_of_rows_that_the_selection_hides():
    trace = TRACES["ordinary"]
    for analyse, name in ((analysis.latency, "concurrency"), (analysis.arrivals, "in_flight")):
        assert "Only selected" in analyse(trace.select(status="ok"), table=name).note
        assert "Only selected" not in analyse(trace.select(model="big"), table=name).note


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
        assert [text.get_text() for text in ax.texts] == ["synthetic data"] * synthetic
        assert all(text.zorder < ax.lines[0].zorder for text in ax.texts)


def test_a_label_promises_error_bars_only_where_they_are_drawn():
    bars, line = (
        plots.latency(TRACES["ordinary"], by, table="fit", ax=style.blank()) for by in (None, "day")
    )
    assert "s.e." in bars.get_xlabel() and "s.e." not in line.get_ylabel()


def test_a_line_does_not_bridge_days_without_requests():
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


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_trace_text(tmp_path):
    page = Page(analysis.report(MARKED, tmp_path / "report.html", groups={"<i>": "=*"}))
    assert not page.tags & {"script", "b", "i"}
    assert "<script>alert(1)</script>" in page.text and KEY not in page.text and "\x1b" not in page.text
    assert len(page.links) > 20 and all(re.match("#|data:image/", link) for link in page.links)


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ("empty", "No row is selected"),
        ("one row", "has 1 request"),
        ("all failed", "20 failed (100.0%)"),
        ("only times", "no end time"),
        ("no times", "no arrival time"),
    ],
)
def test_report_on_odd_traces(tmp_path, shape, said):
    assert said in Page(analysis.report(TRACES[shape], tmp_path / "report.html")).text


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda t: analysis.latency(t, "modle"), "Choose from model"),
        (lambda t: analysis.latency(t, "day,hour"), "one period"),
        (lambda t: analysis.tokens(t, table="cdf"), "input_cdf"),
        (lambda t: analysis.latency(t, table="within", within_s=float("nan")), "limits"),
        (lambda t: analysis.arrivals(t, table="busiest", window_s=0), "window"),
        (lambda t: analysis.arrivals(t, table="idle", top=0), "top"),
        (lambda t: analysis.latency(t, 5), "Choose from model"),
        (lambda t: analysis.latency(t, groups=["m"]), "map names to models"),
        (lambda t: analysis.latency(t, groups={"a": [3]}), "map names to models"),
        (lambda t: analysis.latency(t, groups={"rest": "m"}), "another name"),
        (lambda t: analysis.latency(t, table="within", within_s="soon"), "limits"),
        (lambda t: analysis.latency(t, within_s=[1]), "goes with table='within'"),
        (lambda t: analysis.arrivals(t, table="burstiness", window_s=10), "goes with table='busiest'"),
        (lambda t: analysis.arrivals(t, table="peaks", top=3), "'busiest' or 'idle'"),
        (lambda t: analysis.summary("trace.jsonl"), "traceio.read"),
        (lambda t: plots.draw(analysis.latency(t).head(1)), "select them from the trace"),
        (lambda t: plots.save(style.blank(), "figure.gif"), ".pdf"),
    ],
)
def test_bad_arguments_name_the_remedy(call, said):
    with pytest.raises(TraceError, match=said):
        call(TRACES["one row"])
