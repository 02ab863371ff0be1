"""Every latency and token table against plain NumPy."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx

import analysis
from tests.analysis.traffic import NS, START, column, grouped, paired, random_rows, trace_of

ROWS = random_rows(1)
TRACE = trace_of(ROWS)
every_grouping = pytest.mark.parametrize("by", [(), ("model",), ("status",), ("day",), ("model", "month")])


def check_percentiles(line, values, suffix="_s", mean="mean"):
    assert line["count"] == len(values)
    assert line[mean + suffix] == approx(np.mean(values))
    got = [line[name + suffix] for name in ("p50", "p90", "p95", "p99", "max")]
    assert got == approx(np.percentile(values, [50, 90, 95, 99, 100]))


@every_grouping
def test_summary(by):
    for lines, rows in paired(analysis.summary(TRACE, by), grouped(ROWS, by), by):
        assert [line["measure"] for line in lines] == ["latency_s", "input_tokens", "output_tokens"]
        for line in lines:
            values = [row[line["measure"]] for row in rows if row[line["measure"]] is not None]
            check_percentiles(line, values, "")
            assert (line["sum"], line["unknown"]) == (approx(sum(values)), len(rows) - len(values))


def test_a_summary_is_the_same_to_the_last_digit_however_the_rows_are_cut():
    rows = TRACE.requests.collect().sample(20_000, with_replacement=True, seed=0)
    rows = rows.with_columns(latency_s=np.random.default_rng(0).lognormal(0, 3, len(rows)))
    cuts = (pl.concat(rows.iter_slices(size), rechunk=False) for size in (20_000, 7001, 999, 130))
    assert len({str(analysis.summary(replace(TRACE, requests=cut.lazy())).rows()) for cut in cuts}) == 1


@every_grouping
def test_latency_percentiles_and_limits(by):
    groups = grouped(ROWS, by, "latency_s")
    for (line,), rows in paired(analysis.latency(TRACE, by), groups, by):
        check_percentiles(line, column(rows, "latency_s"))
    for lines, rows in paired(analysis.latency(TRACE, by, table="within", within_s=[2.5, 0]), groups, by):
        shares = [(limit, approx(np.mean(column(rows, "latency_s") <= limit))) for limit in (0, 2.5)]
        assert [(line["limit_s"], line["share"]) for line in lines] == shares


@every_grouping
@pytest.mark.parametrize(
    ("analyse", "table", "name"),
    [
        ("latency", "cdf", "latency_s"),
        ("tokens", "input_cdf", "input_tokens"),
        ("tokens", "output_cdf", "output_tokens"),
    ],
)
def test_cdf_points_are_exact(by, analyse, table, name):
    for lines, rows in paired(
        getattr(analysis, analyse)(TRACE, by, table=table), grouped(ROWS, by, name), by
    ):
        values = column(rows, name)
        assert column(lines, "share") == approx([np.mean(values <= x) for x in column(lines, name)])
        assert (lines[0][name], lines[-1][name]) == (values.min(), values.max())


def test_cdf_is_small_and_never_far_from_the_truth():
    values = np.sort(np.random.default_rng(0).lognormal(size=20_000))
    table = analysis.latency(trace_of([{"at": START, "latency_s": v} for v in values.tolist()]), table="cdf")
    drawn = table["share"].to_numpy()[np.searchsorted(table["latency_s"], values, "right") - 1]
    assert table.height < 500
    assert np.abs(drawn - np.arange(1, 20_001) / 20_000).max() <= 1 / 400


@every_grouping
@pytest.mark.parametrize("side", ["input", "output"])
def test_latency_by_length(by, side):
    name, table = f"{side}_tokens", analysis.latency(TRACE, by, table=f"by_{side}")
    for lines, rows in paired(table, grouped(ROWS, by, "latency_s", name), by):
        assert column(lines, "count").sum() == len(rows)
        for line in lines:
            inside = [r for r in rows if line[f"{side}_from"] <= r[name] < line[f"{side}_below"]]
            check_percentiles(line, column(inside, "latency_s"))


@every_grouping
def test_seconds_per_token(by):
    groups = grouped([row for row in ROWS if row["output_tokens"]], by, "latency_s")
    for (line,), rows in paired(analysis.latency(TRACE, by, table="per_token"), groups, by):
        seconds, tokens = column(rows, "latency_s"), column(rows, "output_tokens")
        check_percentiles(line, seconds / tokens, mean="mean_of_ratios")
        assert line["overall_s"] == approx(seconds.sum() / tokens.sum())


@every_grouping
def test_fit(by):
    groups = grouped(ROWS, by, "latency_s", "input_tokens", "output_tokens")
    for (line,), rows in paired(analysis.latency(TRACE, by, table="fit"), groups, by):
        if len(rows) < 4:
            assert line["base_s"] is None
            continue
        x = np.column_stack([np.ones(len(rows)), column(rows, "input_tokens"), column(rows, "output_tokens")])
        y = column(rows, "latency_s")
        weights = np.linalg.pinv(x)
        errors = y - x @ weights @ y
        stderr = np.sqrt((weights**2 @ errors**2) * len(y) / (len(y) - 3))
        assert [line["base_s"], line["s_per_input_token"], line["s_per_output_token"]] == approx(weights @ y)
        assert [line["input_stderr_s"], line["output_stderr_s"]] == approx(stderr[1:])
        assert (line["rmse_s"], line["r2"]) == approx((errors.std(), 1 - errors.var() / y.var()))


def test_fit_leaves_empty_what_the_rows_cannot_determine():
    def fit(lengths):
        rows = [
            {"at": START, "latency_s": 1 + o / 2, "input_tokens": i, "output_tokens": o} for i, o in lengths
        ]
        return analysis.latency(trace_of(rows), table="fit").row(0, named=True)

    probe = fit([(85, o) for o in range(10)])
    assert (probe["base_s"], probe["s_per_input_token"], probe["s_per_output_token"]) == (
        1,
        None,
        approx(0.5),
    )
    assert fit([(3 * o + 1, o) for o in range(10)])["s_per_output_token"] is None


@every_grouping
def test_concurrency_counts_the_same_model_and_failures(by):
    ended = [{**r, "end": r["at"] + round(r["latency_s"] * NS)} for r in ROWS if r["latency_s"] is not None]
    for row in ended:
        others = (o for o in ended if o is not row and o["model"] == row["model"])
        row["level"] = 1 + sum(o["at"] <= row["at"] < o["end"] for o in others)
    for lines, rows in paired(analysis.latency(TRACE, by, table="concurrency"), grouped(ended, by), by):
        assert column(lines, "count").sum() == len(rows)
        for line in lines:
            inside = [r for r in rows if line["in_flight_from"] <= r["level"] < line["in_flight_below"]]
            check_percentiles(line, column(inside, "latency_s"))


def test_named_groups():
    table = analysis.latency(TRACE, groups={"reasoning": "*thinking*", "ghosts": ["nobody"]})
    rows = grouped(ROWS, (), "latency_s")[()]
    assert table["group"].to_list() == ["rest", "reasoning"]
    for line, wanted in zip(table.to_dicts(), (False, True), strict=True):
        check_percentiles(line, [r["latency_s"] for r in rows if (r["model"] == "a Thinking one") == wanted])
    assert "ghosts" in table.note


@every_grouping
def test_joint_density(by):
    groups = grouped(ROWS, by, "input_tokens", "output_tokens")
    for lines, rows in paired(analysis.tokens(TRACE, by, table="joint"), groups, by):
        x, y = column(rows, "input_tokens"), column(rows, "output_tokens")
        assert column(lines, "share").sum() == approx(1)
        for c in lines:
            inside = (c["input_from"] <= x) & (x < c["input_below"])
            assert c["requests"] == (inside & (c["output_from"] <= y) & (y < c["output_below"])).sum()


@every_grouping
def test_totals(by):
    def size(rows):
        return sum((row["input_tokens"] or 0) + (row["output_tokens"] or 0) for row in rows)

    groups = grouped([r for r in ROWS if (r["input_tokens"], r["output_tokens"]) != (None, None)], by)
    everything = sum(map(size, groups.values()))
    for (line,), rows in paired(analysis.tokens(TRACE, by, table="totals"), groups, by):
        assert (line["tokens"], line["share"]) == (size(rows), approx(size(rows) / everything))


def test_output_share():
    by = ("model", "day")
    groups = grouped(ROWS, by, "input_tokens", "output_tokens")
    for (line,), rows in paired(analysis.tokens(TRACE, by, table="output_share"), groups, by):
        inputs, outputs = column(rows, "input_tokens").sum(), column(rows, "output_tokens").sum()
        assert line["output_share"] == approx(outputs / (inputs + outputs))


@every_grouping
def test_offset_limits_unknowns_and_parameters(by):
    def pairs(table, *known, ok=True):
        return paired(analysis.tokens(TRACE, by, table=table), grouped(ROWS, by, *known, ok=ok), by)

    for lines, rows in pairs("offset", "token_count", "input_tokens"):
        offsets = Counter(row["input_tokens"] - row["token_count"] for row in rows)
        assert {line["offset"]: line["requests"] for line in lines} == offsets
    for (line,), rows in pairs("max_tokens", "max_tokens", "output_tokens"):
        over = column(rows, "output_tokens") - column(rows, "max_tokens")
        assert (line["reached"], line["exceeded"]) == ((over >= 0).sum(), (over > 0).sum())
        assert line["share"] == approx((over >= 0).mean())
    for (line,), rows in pairs("unknown", ok=False):
        assert line["no_input"] == sum(row["input_tokens"] is None for row in rows)
        assert line["no_latency"] == sum(row["latency_s"] is None for row in rows)
    for lines, rows in pairs("parameters", ok=False):
        found = {line["parameter"]: line for line in lines}
        values = Counter(row["temperature"] for row in rows if row["temperature"] is not None)
        line, most = found["temperature"], max(values.values())
        assert (line["set"], line["distinct"]) == (values.total(), len(values))
        assert (line["share"], line["commonest_share"]) == approx(
            (values.total() / len(rows), most / values.total())
        )
        assert values[float(line["commonest"])] == most
        assert (found["seed"]["set"], found["seed"]["commonest"]) == (0, None)


def test_a_total_past_64_bits_is_a_float_or_unknown():
    """The reader refuses such counts, but a program may make a `Trace` of its own."""
    trace = trace_of([{"at": START, "input_tokens": 2**62, "output_tokens": 1}] * 3)
    assert analysis.summary(trace)["sum"][1] == 3 * 2**62
    assert analysis.tokens(trace, table="totals")["input_tokens"].to_list() == [None]
