"""What holds for every table and figure, on traces with odd shapes and odd text."""

import json

import pytest

import analysis
from analysis import plots
from analysis.cli.commands import TABLE_NAMES
from analysis.plots import style
from analysis.tables import arrivals, latency, sessions, tokens
from tests.analysis.odd_traces import FULL, TRACES
from tests.analysis.traffic import trace_of
from traceio.common.errors import TraceError

TABLES = [(kind, name) for kind, names in TABLE_NAMES.items() for name in names.split()]


def test_the_command_offers_every_table():
    modules = {"latency": latency, "tokens": tokens, "arrivals": arrivals, "sessions": sessions}
    assert [(kind, name) for kind, module in modules.items() for name in module.TABLES] == TABLES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by", [None, "model,status", "model,day", "session,user"])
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
        assert plots.draw(table, ax) is ax
        assert ax.get_xlabel() or ax.texts, name


def test_a_format_without_a_status_has_no_error_rate():
    table = analysis.arrivals(trace_of([FULL], records_failures=False), table="errors")
    assert table.is_empty() and table.left_out == {"no status": 1}


def test_load_warns_of_rows_that_the_selection_hides():
    trace = TRACES["ordinary"]
    for analyse, name in ((analysis.latency, "concurrency"), (analysis.arrivals, "in_flight")):
        assert "Only selected" in analyse(trace.select(status="ok"), table=name).note
        assert "Only selected" not in analyse(trace.select(model="big"), table=name).note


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
        (lambda t: analysis.latency(t, table="within", within_s="soon"), "not a duration"),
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
