"""Reading `--slo`, and judging by it."""

import numpy as np
import polars as pl
import pytest

from traceio import TraceError
from tracesim.slo import Times, parse_slo


def table(*rows):
    names = ["status", "cause", "ttft_ms", "tpot_ms", "latency_ms", "real_output", "requested_output"]
    return pl.DataFrame(rows, names, orient="row", infer_schema_length=None)


GOOD = ("ok", None, 100.0, 10.0, 190.0, 10, 10)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("ttft_p99=2s,tpot_p99=50ms", "ttft_p99=2s,tpot_p99=50ms"),
        (" TTFT_P99.9 = 1500 ms, latency_max=2min,", "ttft_p99.9=1.5s,latency_max=120s"),
        ("share=0.999,ttft=.5s,tpot=50ms,tpot_mean=20ms", "tpot_mean=20ms,ttft=500ms,tpot=50ms,share=99.9%"),
        ({"ttft_p50_ms": 250, "latency_p90": "9s"}, "ttft_p50=250ms,latency_p90=9s"),
    ],
)
def test_targets_are_read_and_written_back(written, read):
    assert str(parse_slo(written)) == read
    assert parse_slo(read) == parse_slo(written)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("", "needs a target"),
        (None, "needs a target"),
        ("ttft_p99=2", "with its unit"),
        ("ttft_p99=0s", "above 0"),
        ("ttft_p99=-1s", "above 0"),
        ("ttft_p99=nans", "above 0"),
        ("ttft_p999=1s", "p99.9"),
        ("ttft_p0.99=1s", "from 1 to 100"),
        ("speed_p99=1s", "no target 'speed_p99'"),
        ("ttft=1s", "add share=99%"),
        ("share=99%", "no limit"),
        ("ttft=1s,share=99", "at most 100%"),
        ("ttft_p99=1s,ttft_p99.0=2s", "twice"),
    ],
)
def test_a_bad_target_is_explained(written, said):
    with pytest.raises(TraceError, match=said):
        parse_slo(written)


@pytest.mark.parametrize("seed", range(20))
def test_percentiles_are_numpys_and_shares_are_counted(seed):
    random = np.random.default_rng(seed)
    times = Times(*random.exponential(100, (3, random.integers(1, 300))))
    verdict = parse_slo("ttft_p99=400ms,tpot_mean=99ms,ttft=300ms,latency=250ms,share=87%").judge(times)
    within = (times.ttft <= 300) & (times.latency <= 250)
    values = [np.quantile(times.ttft, 0.99), times.tpot.mean(), within.mean()]
    assert [check.value for check in verdict.checks] == pytest.approx(values)
    met = [values[0] <= 400, values[1] <= 99, 100 * within.sum() >= 87 * len(within)]
    assert [check.met for check in verdict.checks] == met
    assert verdict.meets == all(met) == (verdict.strain <= 1)


@pytest.mark.parametrize("slo", ["ttft_p95=1s", "tpot_p95=1s", "latency_mean=1s", "tpot=1s,share=95%"])
@pytest.mark.parametrize(
    "row",
    [
        ("failed", None, 1.0, 1.0, 1.0, 1, 1),
        ("pending", None, None, None, None, None, 5),
        ("skipped", "context limit", None, None, None, None, None),
        ("ok", None, None, None, None, 5, 5),
    ],
)
def test_a_request_without_a_result_is_never_met(slo, row):
    assert parse_slo(slo).judge(table(*[GOOD] * 9)).meets
    assert not parse_slo(slo).judge(table(*[GOOD] * 9, row)).meets
    assert parse_slo("ttft_p50=1s").judge(table(*[GOOD] * 9, row)).meets


def test_single_tokens_need_no_tpot_and_the_traces_own_failures_are_left_out():
    rows = table(("ok", None, 5.0, None, 5.0, None, 1), ("skipped", "failed in the trace", *[None] * 5))
    verdict = parse_slo("tpot_p99=1ms,ttft_max=5ms,tpot=1ms,share=100%").judge(rows)
    assert verdict.meets
    assert [check.value for check in verdict.checks] == [None, 5, 1]
    assert not parse_slo("ttft_p50=1s").judge(rows[1:]).meets
