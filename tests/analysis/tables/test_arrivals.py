"""Every arrival table against dense NumPy histograms and plain loops."""

import shlex
from collections import Counter
from datetime import UTC, datetime, timedelta

import click
import numpy as np
import polars as pl
import pytest
from pytest import approx

import analysis
import traceio
from tests.analysis.traffic import NS, START, column, grouped, lines_of, paired, random_rows, trace_of
from traceio.cli.commandline import trace_options
from traceio.common.errors import TraceError

ROWS = random_rows(2)
TRACE = trace_of(ROWS)
HOUR, DAY = 3600 * NS, 86400 * NS
every_series = pytest.mark.parametrize("by", [(), ("model",), ("status",)])


def pairs(table, by, **options):
    return paired(analysis.arrivals(TRACE, by, table=table, **options), grouped(ROWS, by, ok=False), by)


def tokens_of(rows):
    return np.array([((r["input_tokens"] or 0) + (r["output_tokens"] or 0)) * r["ok"] for r in rows])


def dense(times, step, weights=None):
    return np.bincount(times // step - times[0] // step, weights)


@every_series
def test_rates_count_empty_bins(by):
    for lines, rows in pairs("rates", by):
        times = column(rows, "at")
        assert [line["per"] for line in lines] == ["second", "minute", "hour"]
        for line, step in zip(lines, (NS, 60 * NS, HOUR), strict=True):
            counts, tokens = dense(times, step), dense(times, step, tokens_of(rows))
            assert (line["bins"], line["active_bins"]) == (len(counts), np.count_nonzero(counts))
            assert (line["peak_requests"], line["peak_tokens"]) == (counts.max(), tokens.max() or None)
            assert line["mean_requests"] == approx(len(rows) / np.ptp(times) * step)
            assert line["mean_tokens"] == approx(tokens.sum() / np.ptp(times) * step or None)


def test_a_days_rate_is_over_the_whole_day_and_an_empty_day_is_zero():
    midnight = START // DAY * DAY
    times = [midnight + DAY // 2, midnight + DAY + 5, midnight + DAY + 6, midnight + 3 * DAY + HOUR]
    table = analysis.arrivals(trace_of([{"at": at} for at in times]), "day").filter(per="hour")
    assert table["mean_requests"].to_list() == approx([1 / 12, 2 / 24, 0, 1])
    assert table["bins"].to_list() == [12, 24, 24, 2]
    assert table["mean_tokens"].null_count() == 4


@every_series
def test_series_hold_every_period(by):
    groups = grouped(ROWS, by, ok=False)
    for lines, rows in paired(analysis.arrivals(TRACE, (*by, "hour"), table="over_time"), groups, by):
        times = column(rows, "at")
        assert column(lines, "requests").tolist() == dense(times, HOUR).tolist()
        tokens = [(line["input_tokens"] or 0) + (line["output_tokens"] or 0) for line in lines]
        assert tokens == dense(times, HOUR, tokens_of(rows)).tolist()
    for lines, rows in paired(analysis.arrivals(TRACE, (*by, "hour"), table="errors"), groups, by):
        times = column(rows, "at")
        failed, counts = dense(times, HOUR, ~column(rows, "ok")), dense(times, HOUR)
        rates = [f / n if n else None for f, n in zip(failed, counts, strict=True)]
        assert [line["error_rate"] for line in lines] == approx(rates)


def test_weeks_start_on_monday_and_months_follow_the_calendar():
    trace = trace_of([{"at": START}, {"at": START + 70 * DAY}])
    months = analysis.arrivals(trace, "month", table="over_time")
    assert months["period"].to_list() == [datetime(2025, m, 1, tzinfo=UTC) for m in (3, 4, 5, 6)]
    assert months["requests"].to_list() == [1, 0, 0, 1]
    assert analysis.arrivals(trace, "month").filter(per="hour")["bins"].to_list()[1:3] == [720, 744]
    assert analysis.arrivals(trace, "week", table="errors")["period"].dt.weekday().to_list() == [1] * 11
    with pytest.raises(TraceError, match="longer period"):
        analysis.arrivals(trace, "second", table="over_time")


def test_a_relative_clock_shows_no_dates():
    trace = trace_of([{"at": 0}, {"at": 8 * DAY}], relative_clock=True)
    assert analysis.arrivals(trace, "week", table="over_time")["period"].to_list() == [
        timedelta(0),
        timedelta(7),
    ]
    heatmap = analysis.arrivals(trace, table="heatmap")
    assert heatmap.is_empty() and heatmap.left_out == {"no calendar date": 2}


@every_series
def test_gaps_and_idle_stretches(by):
    lines = lines_of(analysis.arrivals(TRACE, by, table="gaps"), by)
    points = lines_of(analysis.arrivals(TRACE, by, table="gap_cdf"), by)
    for key, rows in grouped(ROWS, by, ok=False).items():
        gaps, (line,) = np.diff(column(rows, "at")) / NS, lines[key]
        assert (line["count"], line["mean_s"], line["cv"]) == approx(
            (len(gaps), gaps.mean(), gaps.std() / gaps.mean())
        )
        assert (line["p99_s"], line["zero_share"]) == approx((np.percentile(gaps, 99), np.mean(gaps == 0)))
        assert line["idle_share"] == approx(gaps[gaps > 60].sum() / gaps.sum())
        shares = [np.mean(gaps <= x + 1e-7) for x in column(points[key], "gap_s")]
        assert column(points[key], "share") == approx(shares)
    for lines, rows in pairs("idle", by, top=3):
        assert column(lines, "idle_s") == approx(np.sort(np.diff(column(rows, "at")))[:-4:-1] / NS)
        assert column(lines, "idle_s") == approx([(x["end"] - x["start"]).total_seconds() for x in lines])


def test_a_gap_of_exactly_a_minute_is_not_idle():
    line = analysis.arrivals(trace_of([{"at": START + i * 60 * NS} for i in range(9)]), table="gaps").row(
        0, named=True
    )
    assert (line["max_s"], line["cv"], line["idle_share"]) == (60, 0, 0)


@every_series
def test_burstiness_counts_empty_windows(by):
    for lines, rows in pairs("burstiness", by):
        offsets = column(rows, "at") - rows[0]["at"]
        assert len(lines) >= 10
        for line in lines:
            counts = np.bincount(offsets // round(line["window_s"] * NS))[:-1]  # the last window is not whole
            mean = counts.mean()
            assert (line["windows"], line["mean_requests"]) == (len(counts), approx(mean))
            wanted = (counts.std() / mean, counts.var() / mean, counts.max() / mean)
            assert (line["cv"], line["dispersion"], line["peak_over_mean"]) == approx(wanted)


def test_peaks_by_both_methods():
    def check(table, groups, unknown):
        for (line,), rows in paired(analysis.arrivals(TRACE, "model", table=table), groups, ("model",)):
            sizes = [
                sum(unknown if r[n] is None else r[n] for n in ("input_tokens", "output_tokens"))
                for r in rows
            ]
            minutes = dense(column(rows, "at"), 60 * NS, sizes)
            active = minutes[minutes >= 1]
            assert (line["active_minutes"], line["tokens"]) == (len(active), active.sum())
            assert (line["peak_tokens"], line["peak_over_mean"]) == approx(
                (active.max(), active.max() / active.mean())
            )

    counted = [r for r in ROWS if (r["input_tokens"], r["output_tokens"]) != (None, None)]
    check("peaks", grouped(counted, ("model",)), 0)
    check("published_peaks", grouped(ROWS, ("model",), "latency_s"), -1)


@every_series
def test_heatmap(by):
    def cell(hour):
        moment = datetime.fromtimestamp(hour * 3600, UTC)
        return ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")[moment.weekday()], moment.hour

    for lines, rows in pairs("heatmap", by):
        hours = (column(rows, "at") // HOUR).tolist()
        requests, seen = Counter(map(cell, hours)), Counter(map(cell, range(hours[0], hours[-1] + 1)))
        seen[cell(hours[0])] -= rows[0]["at"] % HOUR / HOUR
        seen[cell(hours[-1])] -= 1 - rows[-1]["at"] % HOUR / HOUR
        got = {(line["weekday"], line["hour"]): line["mean_requests"] for line in lines}
        assert got == approx({key: requests[key] / n if n >= 0.5 else None for key, n in seen.items()})


@every_series
def test_requests_in_flight_carry_over_periods(by):
    slow = [{**row, "latency_s": row["latency_s"] and row["latency_s"] * 500} for row in ROWS]
    table = analysis.arrivals(trace_of(slow), (*by, "hour"), table="in_flight")
    for lines, rows in paired(table, grouped(slow, by, "latency_s", ok=False), by):
        starts = column(rows, "at")
        ends = starts + np.round(column(rows, "latency_s") * NS).astype(np.int64)
        for line in lines:
            hour = int(line["period"].timestamp()) * NS
            low, high = max(hour, starts[0]), min(hour + HOUR, ends.max())
            overlap = np.maximum(np.minimum(ends, high) - np.maximum(starts, low), 0)
            instants = [low, *starts[(low <= starts) & (starts < hour + HOUR)]]
            assert line["mean"] == approx(overlap.sum() / (high - low))
            assert line["peak"] == max(((starts <= at) & (at < ends)).sum() for at in instants)


@every_series
def test_busiest_windows_are_the_fullest_that_do_not_overlap(by):
    for lines, rows in pairs("busiest", by, window_s=20, top=4):
        times, taken = column(rows, "at"), []
        for line in lines:
            clear = [at for at in times if all(abs(at - other) >= 20 * NS for other in taken)]
            sizes = [((at <= times) & (times < at + 20 * NS)).sum() for at in clear]
            taken.append(clear[np.argmax(sizes)])
            assert (line["requests"], line["start"].timestamp()) == (
                max(sizes),
                approx(taken[-1] / NS, abs=1e-4),
            )
        assert len(lines) == 4


@click.command()
@trace_options
def selecting(trace):
    return trace


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    ("chosen", "by"),
    [
        ([], None),
        ([], "model"),
        ([], "status,minute"),
        (["--only-model", "big", "--only-model", "it's -x"], None),
        (["--only-status", "ok"], "model"),
    ],
)
def test_printed_options_select_exactly_the_window(tmp_path, relative, chosen, by):
    rows = [
        {**row, "model": row["model"] or "it's -x", "at": row["at"] + i} for i, row in enumerate(ROWS[:150])
    ]
    frame = trace_of(rows).requests.select("arrival", "model", "ok").collect()
    read = ["--column", "arrival=arrival,model=model,ok=ok"]
    if relative:
        frame = frame.with_columns(pl.col("arrival").cast(pl.Int64) - START + 7 * NS)
        read += ["--time-unit", "ns"]
    frame.write_parquet(tmp_path / "log.parquet")

    def select(*options):
        return selecting.main([str(tmp_path / "log.parquet"), *read, *options], standalone_mode=False)

    trace = select(*chosen)
    assert trace.relative_clock == relative
    table = analysis.arrivals(trace, by, table="busiest", window_s=45, top=2)
    assert table.height >= 2
    for line, start in list(zip(table.to_dicts(), table["start"].cast(pl.Int64), strict=True))[:8]:
        at = pl.col("arrival").cast(pl.Int64)
        wanted = trace.requests.filter(at >= start, at < start + 45 * NS)
        if "model" in line:
            wanted = wanted.filter(model=line["model"])
        if "status" in line:
            wanted = wanted.filter(at // (60 * NS) == start // (60 * NS), ok=line["status"] == "ok")
        got = select(*shlex.split(line["options"])).requests.collect()["source_row"].to_list()
        assert got == wanted.collect()["source_row"].to_list()
        assert len(got) == line["requests"]


def test_busiest_window_of_a_real_trace(real_traces):
    for path in ("azure/AzureLLMInferenceTrace_conv.csv", "mooncake/conversation_trace.jsonl"):
        source = real_traces / path
        for line in analysis.arrivals(traceio.read(source), table="busiest").to_dicts():
            chosen = selecting.main([str(source), *shlex.split(line["options"])], standalone_mode=False)
            assert chosen.num_requests == line["requests"]


def far_apart(models):
    """Each model has two requests, 3,000 weeks and a quarter of an hour apart."""
    ends = (START, START + 3000 * 168 * HOUR + HOUR // 4)
    return trace_of([{"at": at, "model": f"m{model}"} for at in ends for model in range(models)])


def test_the_heatmap_takes_a_weeks_lines_for_any_span():
    table = analysis.arrivals(far_apart(300), "model", table="heatmap")
    assert table.height == 300 * 168
    hours = {(day, hour): n for day, hour, n in table[:168].select("weekday", "hour", "hours").iter_rows()}
    assert hours.pop(("Sat", 22)) == approx(3000 + 1.5 / 60)
    assert hours.pop(("Sat", 23)) == approx(3000 + 13.5 / 60)
    assert set(hours.values()) == {3000}


def test_the_limit_counts_the_lines_that_a_table_would_have():
    trace = far_apart(300)
    assert analysis.arrivals(trace, "model,month", table="errors").height == 300 * 691
    assert analysis.arrivals(trace, "model,second", table="burstiness").used == 600
    with pytest.raises(TraceError, match=r"model and month makes 34,\d+,\d+ lines"):
        analysis.arrivals(trace, "model,month", table="heatmap")
    with pytest.raises(TraceError, match=f"model and day makes {100 * 21_001 * 3:,} lines"):
        analysis.arrivals(far_apart(100), "model,day", table="rates")
