"""Tables of several named traces."""

from datetime import timedelta

import pytest
from polars.testing import assert_frame_equal

import analysis
from analysis.cli.commands import TABLE_NAMES
from tests.analysis.cache.traces import make_trace
from tests.analysis.odd_traces import FULL, TRACES
from tests.analysis.traffic import NS, START, in_sessions, random_rows, trace_of
from traceio import TraceError


@pytest.mark.parametrize("kind", TABLE_NAMES)
def test_each_traces_lines_are_those_of_its_own_table(kind):
    traces = {"b": TRACES["ordinary"], "a": trace_of(in_sessions(random_rows(5, 200)))}
    analyse = getattr(analysis, kind)
    for table in TABLE_NAMES[kind].split():
        both = analyse(traces, "model,day", table=table)
        assert both.used + sum(both.left_out.values()) == 400
        for name, trace in traces.items():
            own = analyse(trace, "model,day", table=table)
            assert_frame_equal(both.filter(trace=name).drop("trace"), own, check_row_order=False)
        analyse(TRACES, table=table).to_json()  # the odd ones go together too


def test_traces_get_one_length_of_period_and_a_common_start():
    short = trace_of([{"at": START + n * NS} for n in range(40)])
    long = trace_of([{"at": n * 60 * NS} for n in range(100)], relative_clock=True)
    table = analysis.arrivals({"short": short, "long": long}, table="over_time")
    assert table.title.endswith("per minute") and "its own start" in table.note
    assert table.select("period", "requests").rows()[:3] == [
        (timedelta(0), 30),
        (timedelta(minutes=1), 10),
        (timedelta(0), 1),
    ]


def test_a_note_names_the_trace_that_it_is_about():
    table = analysis.latency({"a": trace_of([FULL]), "b": TRACES["only times"]})
    assert table["trace"].to_list() == ["a"] and table.note == "b: Not available for this trace: no end time."
    table = analysis.reuse({size: make_trace([[1], [1]], size) for size in (4, 8)})
    assert table.select("trace", "prefix_hit_tokens").rows() == [("4", 4), ("8", 8)]
    assert table.title == "Reuse" and "8: Reuse in blocks of 8 tokens." in table.note
    with pytest.raises(TraceError, match="b: Expected a Trace"):
        analysis.summary({"a": trace_of([FULL]), "b": "b.jsonl"})
    with pytest.raises(TraceError, match="a name of its own"):
        analysis.tokens({})
