"""Workers whose clocks are wrong."""

import random

import numpy as np
import pytest

from replay.workers import launch
from replay.workers.clocks import WINDOW, Offset
from tests.replay.replaying import trace_of

# Each worker's clocks are ahead by their own amount, and may run fast.
SKEW = """
import os, time
steady, system, ahead = time.perf_counter, time.time, 100 + os.getpid() % 50
began = steady()
gain = lambda: ahead + (steady() - began) * {rate}
time.perf_counter, time.time = (lambda: steady() + gain()), (lambda: system() + gain())
"""


@pytest.mark.parametrize("seed", range(20))
def test_the_true_offset_is_within_the_uncertainty_however_uneven_the_delays(seed):
    chance, offset = random.Random(seed), Offset()
    true, rate = chance.uniform(-1e6, 1e6), chance.choice([0, 5e-5, -5e-5])
    there, back, now, errors = chance.uniform(1e-5, 1e-3), chance.uniform(1e-5, 1e-3), 0.0, []
    for count in range(30 * WINDOW):
        read = now + there * (1 + chance.expovariate(1))
        heard = read + back * (1 + chance.expovariate(1))
        offset.add(now, read + true + rate * read, heard)
        now = heard + 0.25 * (count >= WINDOW)
        errors.append(abs(offset.seconds - true - rate * heard))
    # Between two exchanges that prove it wrong, the clock goes on drifting.
    assert max(errors[WINDOW:]) <= offset.uncertainty + abs(rate) * 0.25 * WINDOW
    assert offset.uncertainty < 3 * (there + back) + abs(rate)


@pytest.mark.parametrize("rate", [0, 0.05])
def test_offset_and_drift_are_corrected_and_reported(play, loopback, monkeypatch, rate):
    monkeypatch.setattr(launch, "PROGRAM", SKEW.format(rate=rate) + launch.PROGRAM)
    monkeypatch.setattr("replay.workers.crew.PING_EVERY_S", 0.02)
    span_s = 3 if rate else 0.3
    server = loopback(script={2: {"ttft_s": span_s * 0.8}})  # the clocks drift while this one is in flight
    run = play(trace_of(*({"at": n * span_s / 30} for n in range(31))), server, workers=2)
    # Left alone, the fast clocks would be 150 ms early by the end.
    transit_s = np.array(server.arrivals()) - np.sort(run.requests["sent_s"].to_numpy())
    assert abs(np.median(transit_s[:7]) - np.median(transit_s[-7:])) < 0.05
    assert run.requests["sent_s"].max() < span_s + 1
    due_s = run.requests["sent_s"] - run.requests["lag_ms"] / 1000
    assert due_s.to_list() == pytest.approx(run.requests["planned_s"].to_list(), abs=0.04)
    for one in run.summary["workers"]:
        assert 100_000 - 50 < one["clock_offset_ms"] < 160_000
        assert one["clock_drift_ms"] == pytest.approx(rate * span_s * 1000, rel=0.5, abs=1)
