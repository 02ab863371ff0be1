"""`calibrate` on the recorded H100 runs, on runs of a made-up card, and on a real vLLM."""

import json
import shutil
from pathlib import Path

import msgspec
import polars as pl
import pytest

import replay
import tracesim
from benchmarks.accuracy import RECORDINGS, limits_of, trace_of
from replay.results.errors import errors_of, paired
from tests.replay import replaying
from traceio import TraceError
from tracesim.calibration.fit import solve
from tracesim.calibration.runs import gather
from tracesim.profile import load_profile

pytestmark = pytest.mark.usefixtures("no_pages")


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)


@pytest.fixture(scope="module")
def from_probe():
    return tracesim.calibrate(RECORDINGS / "h100-32b/probe")


def errors(profile, name, out):
    real = replay.load(RECORDINGS / name)
    return errors_of(
        paired(real, tracesim.simulate(trace_of(real), profile=profile, out=out, **limits_of(real)))
    )


def copy(name, folder, change=lambda summary: None):
    path = Path(shutil.copytree(RECORDINGS / name, folder / name))
    summary = json.loads((path / "summary.json").read_text())
    change(summary)
    (path / "summary.json").write_text(json.dumps(summary))
    return path


def on_cards(count):
    return lambda summary: summary["server"].update(flags=["--tensor-parallel-size", str(count)])


def forget_limits(summary):
    for name in ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"):
        summary["server"].pop(name, None)


@pytest.mark.parametrize("name", ["h100-32b/chat-3.2", "h100-32b/chat-6", "h100-32b-tight/chat-2"])
def test_a_minutes_probe_predicts_runs_that_it_never_saw(from_probe, name, tmp_path):
    found = errors(from_probe, name, tmp_path / "run")
    assert abs(found.ttft_ms.mean_error) < 0.08 and abs(found.tpot_ms.mean_error) < 0.04
    assert found.latency_ms.request_p50 < 0.04 and found.exact_cached_share > 0.95


def test_a_run_near_saturation_does_not_pin_the_fit(tmp_path):
    profile = tracesim.calibrate(RECORDINGS / "h100-32b/probe", RECORDINGS / "h100-32b-tight/chat-2")
    found = errors(profile, "h100-32b/chat-3.2", tmp_path / "run")
    assert abs(found.ttft_ms.mean_error) < 0.06 and abs(found.tpot_ms.mean_error) < 0.03
    assert "limits differ" in " ".join(profile.warnings)


def test_another_seed_finds_the_same_card(from_probe):
    evidence = gather([replay.load(RECORDINGS / "h100-32b/probe")], {})
    terms = solve(evidence.recordings, evidence.unknown, lambda done: None, seed=1).terms
    assert terms.curve_ms == pytest.approx(from_probe.step_time.curve_ms, rel=0.05)


def test_the_terms_of_a_made_up_card_are_found_again(from_probe, tmp_path):
    known = from_probe.step_time
    curve = {tokens: 0.6 * ms + 0.05 * tokens for tokens, ms in known.curve_ms.items()}
    card = msgspec.structs.replace(known, curve_ms=curve, context_token_us=0.2, token_pair_ns=6.0)
    path = copy("h100-32b/probe", tmp_path)
    real = replay.load(path)
    profile = msgspec.structs.replace(from_probe, step_time=card)
    made = tracesim.simulate(
        trace_of(replay.load(RECORDINGS / "h100-32b/probe")), profile=profile, out=tmp_path / "made"
    )
    times = made.requests.select("sent_s", "ttft_ms", "tpot_ms", "latency_ms", real_cached="predicted_cached")
    real.requests.with_columns(times).write_parquet(path / "requests.parquet")

    found = tracesim.calibrate(path).step_time
    for tokens in (1, 512, 2048, 8192):
        assert found.curve_ms[tokens] == pytest.approx(curve[tokens], rel=0.06)
    assert (found.context_token_us, found.token_pair_ns) == pytest.approx((0.2, 6.0), rel=0.15)


def test_limits_that_were_not_recorded_come_from_the_timings(tmp_path):
    profile = tracesim.calibrate(copy("h100-32b-tight/chat-2", tmp_path, forget_limits))
    assert (profile.limits.max_num_seqs, profile.limits.max_num_batched_tokens) == (24, 1024)
    assert "--max-num-seqs 24, which can mislead" in " ".join(profile.warnings)


def test_a_chance_peak_is_not_taken_for_a_limit(tmp_path):
    profile = tracesim.calibrate(copy("h100-32b/chat-3.2", tmp_path, forget_limits))
    assert profile.limits.max_num_seqs == 1024 and "max_num_seqs is not known" in " ".join(profile.warnings)


def test_a_slow_card_is_called_so_and_every_simulation_repeats_it(from_probe, tmp_path):
    assert from_probe.warnings == []
    slow = tracesim.calibrate(RECORDINGS / "slow-card/probe", out=tmp_path / "slow.json")
    assert slow.step_time.curve_ms[1] == pytest.approx(
        30, rel=0.03
    )  # as the six requests that ran alone show
    run = tracesim.simulate(replaying.trace_of({}), profile=tmp_path / "slow.json", out=tmp_path / "run")
    assert "implausibly slow" in " ".join(run.summary["notes"])


def test_times_that_no_card_gives_are_a_poor_fit(tmp_path):
    path = copy("h100-32b/probe", tmp_path)
    rows = replay.load(path).requests.with_columns(pl.col("ttft_ms").reverse())
    latency = pl.col("ttft_ms") + pl.col("tpot_ms").fill_null(0) * (pl.col("real_output") - 1)
    rows.with_columns(latency_ms=latency).write_parquet(path / "requests.parquet")
    assert "The fit is poor" in " ".join(tracesim.calibrate(path).warnings)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda summary: summary.update(finished=False), {}, "unfinished"),
        (lambda summary: summary["requests"].update(failed=99), {}, "99 requests failed"),
        (lambda summary: summary["server"].update(features=["speculative decoding"]), {}, "does not model"),
        (lambda summary: summary["server"].pop("num_blocks"), {}, "Give --kv-blocks"),
        (forget_limits, {"max_num_seqs": 4}, "--max-num-seqs is too low"),
        (forget_limits, {"max_num_batched_tokens": 0}, "must be a whole number"),
        (lambda summary: None, {"max_num_seqs": 128}, "has max_num_seqs 256, not 128"),
        (on_cards(2), {"gpus_per_replica": 1}, "had 2 GPUs, not 1"),
        (lambda summary: None, {"probe_seconds": 5}, "--probe-seconds has no effect"),
    ],
)
def test_a_run_that_would_mislead_the_fit_is_refused(tmp_path, change, options, message):
    with pytest.raises(TraceError, match=message):
        tracesim.calibrate(copy("h100-32b/chat-3.2", tmp_path, change), **options)


def test_a_profile_is_of_one_real_server_and_never_replaces_a_runs_file(tmp_path):
    with pytest.raises(TraceError, match="Calibrate them apart"):
        tracesim.calibrate(RECORDINGS / "h100-32b/probe", RECORDINGS / "h100-8b/probe")
    with pytest.raises(TraceError, match="had 1 and 2 GPUs"):
        tracesim.calibrate(*(copy("h100-32b/probe", tmp_path / str(n), on_cards(n)) for n in (1, 2)))
    run = tracesim.simulate(replaying.trace_of({}), profile="h100-qwen3-8b", out=tmp_path / "run")
    with pytest.raises(TraceError, match="it is simulated"):
        tracesim.calibrate(run)
    path = copy("h100-8b/probe", tmp_path)
    with pytest.raises(TraceError, match=r"summary\.json"):
        tracesim.calibrate(path, out=path / "summary.json")
    assert replay.load(path).summary["finished"]


def test_a_server_that_fails_the_probe_gives_no_profile(loopback, tmp_path):
    engine = replay.Engine(tokenizer=replaying.NO_TOKENIZER)
    for server, message in (({"metrics": False}, "Probe vLLM itself"), ({"status": 500}, "scripted fault")):
        with pytest.raises(TraceError, match=message):
            tracesim.calibrate(url=loopback(**server).url, engine=engine, out=tmp_path / "card.json")
    assert not (tmp_path / "card.json").exists()


@pytest.mark.vllm
def test_a_probe_of_a_real_vllm_gives_a_profile_that_predicts_it(vllm_url, tmp_path):
    tracesim.calibrate(url=vllm_url, probe_seconds=15, hardware="a CPU", out=tmp_path / "cpu.json")
    profile = load_profile(tmp_path / "cpu.json")
    assert (profile.hardware, profile.limits.max_model_len, profile.fit.runs) == ("a CPU", 2048, 6)
    rows = (replaying.blocks(96, [0, 1, *range(n * 9, n * 9 + 4)], output_tokens=8) for n in range(1, 7))
    run = replay.run(
        replaying.trace_of(*rows), url=vllm_url, concurrency=2, profile=profile, out=tmp_path / "run"
    )
    found = run.summary["profile_errors"]
    assert found["exact_cached_share"] == 1
    assert 1 / 4 < 1 + found["latency_ms"]["mean_error"] < 4  # a shared CPU's speed drifts
