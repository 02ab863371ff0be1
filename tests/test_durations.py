"""Every Python argument that is a duration takes a unit or a time span, as its option does."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import analysis
import traceio
import tracesim
from replay.generate.settings import GenerationSettings
from replay.planning.settings import Settings
from traceio import TraceError
from tracesim.planning.question import PlanQuestion
from tracesim.slo import parse_slo

ROWS = {"timestamp": range(0, 4_000_000, 100_000), "input_length": 512, "output_length": 5}


def published(trace, value, folder):
    out = folder / f"public-{len(list(folder.iterdir()))}"
    traceio.publish(trace, out, name="A trace", license="mit", round_times_s=value)
    return traceio.read(out).requests.collect()["arrival"].to_list()


USES = {
    "max_gap": lambda trace, value, _: Settings(max_gap=value).stored(),
    "timeout": lambda trace, value, _: Settings(timeout=value).stored(),
    "timeout_s": lambda trace, value, _: GenerationSettings(timeout_s=value),
    "window_s": lambda trace, value, _: analysis.arrivals(trace, table="busiest", window_s=value).rows(),
    "within_s": lambda trace, value, _: analysis.latency(trace, table="within", within_s=[1, value]).rows(),
    "ttl": lambda trace, value, _: analysis.Reuse(trace).ttl(value).rows(),
    "shift_s": lambda trace, value, _: trace.reshape(users=2, shift_s=value).fingerprint,
    "round_times_s": published,
}


@pytest.fixture(scope="module")
def trace():
    return traceio.read(pl.DataFrame(ROWS).with_columns(hash_ids=[1], latency_s=100.0))


@pytest.mark.parametrize("name", USES)
def test_a_unit_or_a_time_span_gives_what_its_seconds_give(name, trace, tmp_path):
    spellings = ("2m", timedelta(minutes=2), np.timedelta64(2, "m"))
    expected, other, *found = (USES[name](trace, value, tmp_path) for value in (120.0, 2.0, *spellings))
    assert found == [expected] * 3 and other != expected
    with pytest.raises(TraceError, match=f"{name}: '2 weeks' is not a duration"):
        USES[name](trace, "2 weeks", tmp_path)


def test_numpys_values_are_exact():
    frame = pl.DataFrame({"timestamp": [0, 600_000], "input_length": 512, "output_length": 5})
    study = analysis.Reuse(traceio.read(frame.with_columns(hash_ids=[1])))
    assert study.ttl(np.float32(600))["hits"][0] == 1
    window = np.timedelta64(10**9, "ns")
    assert PlanQuestion(profile="any", slo="ttft_p99=2s", window=window, options={}).goal.window_s == 1


def test_limits_in_milliseconds_take_units_too():
    limits = {"ttft_ms": "2s", "tpot_ms": timedelta(milliseconds=50), "latency_ms": "1m"}
    assert Settings(goodput=limits).goodput == {"ttft_ms": 2000, "tpot_ms": 50, "latency_ms": 60_000}
    slo = parse_slo({"ttft_p99": timedelta(seconds=2), "latency_max": "1h"})
    assert slo == parse_slo("ttft_p99_ms=2000,latency_max=60min")


def test_a_probes_length_is_checked_in_seconds():
    with pytest.raises(TraceError, match="--probe-seconds must be from 1"):
        tracesim.calibrate(probe_seconds="500ms")
