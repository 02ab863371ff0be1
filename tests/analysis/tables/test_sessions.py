"""Sessions, first tokens, cached counts and labels, each against plain Python."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import analysis
from analysis.cli import terminal
from analysis.core import labels
from tests.analysis.odd_traces import KEY
from tests.analysis.traffic import NS, in_sessions, random_rows, trace_of

ROWS = in_sessions(random_rows(11, 400))
TRACE = trace_of(ROWS)


def statistics(values):
    return pytest.approx(
        (len(values), np.mean(values), *np.percentile(values, [50, 90, 95, 99]), max(values))
    )


def end(row):
    return None if row["latency_s"] is None else row["at"] + round(row["latency_s"] * NS)


def walk(rows):
    """Each session's turns, and the values of each measure."""
    turns, measures = defaultdict(list), defaultdict(list)
    for row in (row for row in rows if row["session"]):
        earlier = turns[row["session"]]
        before = earlier[-1:] if row["after"] is None else [rows[int(n)] for n in row["after"]]
        ends = [end(other) for other in before]
        if row["think_s"] is not None:
            measures["think_s"].append(row["think_s"])
        elif ends and None not in ends and max(ends) <= row["at"]:
            measures["think_s"].append((row["at"] - max(ends)) / NS)
        if before:
            measures["gap_s"].append((row["at"] - max(other["at"] for other in before)) / NS)
        own = {other["input_tokens"] for other in before if other["session"] == row["session"]} - {None}
        if own and row["input_tokens"] is not None:
            measures["growth_tokens"].append(row["input_tokens"] - max(own))
        earlier.append(row)
    for some in turns.values():
        measures["turns"].append(len(some))
        measures["duration_s"].append((max(end(row) or row["at"] for row in some) - some[0]["at"]) / NS)
        if lengths := {row["input_tokens"] for row in some} - {None}:
            measures["peak_input_tokens"].append(max(lengths))
    return turns, measures


@pytest.mark.parametrize("seed", range(4))
def test_turns_think_time_and_growth(seed):
    rows = in_sessions(random_rows(seed, 300), seed)
    table, (_, measures) = analysis.sessions(trace_of(rows)), walk(rows)
    assert {line[0]: line[1:] for line in table.rows()} == {k: statistics(v) for k, v in measures.items()}
    assert table.left_out == {"no session": sum(row["session"] is None for row in rows)}


def test_each_session_and_each_turn():
    turns, measures = walk(ROWS)
    each = analysis.sessions(TRACE, "user", table="each")
    assert sorted(each.select("session", "user", "turns", "output_tokens").rows()) == sorted(
        (name, some[0]["user"], len(some), sum(row["output_tokens"] or 0 for row in some))
        for name, some in turns.items()
    )
    for first, below, *found in analysis.sessions(TRACE, table="by_turn").rows():
        lengths = [row["input_tokens"] for some in turns.values() for row in some[first - 1 : below - 1]]
        assert tuple(found) == statistics([length for length in lengths if length is not None])
    for name, measure in (("turns_cdf", "turns"), ("think_cdf", "think_s")):
        points = analysis.sessions(TRACE, table=name)
        shares = [np.mean(np.array(measures[measure]) <= value + 1e-9) for value in points[measure]]
        assert points["share"].to_list() == pytest.approx(shares)


def test_a_trace_with_no_times_has_turns_and_growth_but_no_waits():
    rows = [{"at": 0, "session": "a", "input_tokens": n, "latency_s": 0.0} for n in (5, 25)]
    table = analysis.sessions(trace_of(rows, timed=False, relative_clock=True))
    known = {"turns": 2, "peak_input_tokens": 25, "growth_tokens": 20}
    assert dict(table.select("measure", "max").drop_nulls().rows()) == known


def test_a_label_in_several_files_is_pointed_out():
    rows = [{"at": n, "session": "1", "source_file": n} for n in range(2)]
    assert "several files, and that count as one each: 1." in analysis.sessions(trace_of(rows)).note


def test_traced_ttft_and_the_time_between_tokens():
    timed = [row for row in ROWS if row["ok"] and row["ttft_s"] is not None]
    assert analysis.latency(TRACE, table="ttft").row(0) == statistics([row["ttft_s"] for row in timed])
    assert analysis.summary(TRACE).filter(measure="ttft_s")["count"].item() == len(timed)
    for first, below, *found in analysis.latency(TRACE, table="ttft_by_input").rows():
        values = [row["ttft_s"] for row in timed if row["input_tokens"] in range(first, below)]
        assert tuple(found) == statistics(values)
    streamed = [row for row in timed if (row["output_tokens"] or 0) > 1 and row["ttft_s"] < row["latency_s"]]
    between = [(row["latency_s"] - row["ttft_s"]) / (row["output_tokens"] - 1) for row in streamed]
    assert analysis.latency(TRACE, table="tpot").row(0) == statistics(between)


def test_the_traced_hit_rate_by_user():
    table = analysis.tokens(TRACE, "user", table="cached")
    for user, *found in table.rows():
        pairs = [(r["cached_tokens"], r["input_tokens"]) for r in ROWS if r["ok"] and r["user"] == user]
        cached, inputs = np.array([pair for pair in pairs if None not in pair and pair[0] <= pair[1]]).T
        assert found == [
            len(cached),
            (cached > 0).sum(),
            inputs.sum(),
            cached.sum(),
            cached.sum() / inputs.sum(),
        ]
    assert table.height == 3 and table.left_out["more cached than input"]
    assert "Without block ids" in table.note


def test_all_but_the_busiest_sessions_count_as_one_group_that_comes_last(monkeypatch):
    monkeypatch.setattr(labels, "MOST_LABELS", 3)
    counts = Counter(row["session"] for row in ROWS)
    busiest = sorted(counts.keys() - {None}, key=lambda name: (-counts[name], name))[:3]
    named = {name: counts[name] for name in (None, *busiest)}
    table = analysis.tokens(TRACE, "session", table="unknown")
    assert table.select("session", "requests").rows() == [
        *named.items(),
        (labels.OTHERS, 400 - sum(named.values())),
    ]
    assert "all but the 3 busiest" in table.note
    assert analysis.sessions(TRACE, "session", table="each").height == len(counts) - 1


def test_a_terminal_gets_the_first_lines_of_many_sessions(capsys):
    trace = trace_of([{"at": n, "session": f"s{n}"} for n in range(500)])
    terminal.show_table(analysis.sessions(trace, table="each"))
    printed = capsys.readouterr().out
    assert "first 200 of 500 lines" in printed and printed.count("\n") < 210


def test_no_options_select_one_users_window():
    assert analysis.arrivals(TRACE, "user", table="busiest")["options"].is_null().all()


@pytest.mark.parametrize("name", ["team", "turn", "tokens", "count", "day", "meta.team"])
def test_a_kept_column_of_any_name_groups_as_the_user_does(name):
    trace = trace_of(
        [row | {"user": row["user"] and KEY + row["user"], "block_ids": [1]} for row in ROWS], block_size=16
    )
    kept = replace(trace, requests=trace.requests.with_columns(pl.col("user").alias(name)), kept=(name,))
    for analyse in (analysis.latency, analysis.arrivals, analysis.sessions, analysis.reuse):
        ours, theirs = analyse(kept, name), analyse(trace, "user")
        assert ours.columns[0] == (f"kept:{name}" if name in theirs.columns else name)
        assert ours[:, 1:].equals(theirs[:, 1:])
        assert KEY not in ours.write_json()
