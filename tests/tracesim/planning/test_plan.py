"""`plan` on synthetic logs, against `simulate` run for each fleet."""

import json
import math
import pickle
import shlex
import subprocess
import sys
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest

import traceio
import tracesim
from analysis.routing.rules import ROUTERS
from traceio import TraceError
from tracesim.planning import demand, designs
from tracesim.planning.trial import run_trial
from tracesim.profile import load_profile

LARGE, SMALL = "h100-qwen3-32b", "h100-qwen3-8b"
FIXED = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
PLAIN = FIXED | {"router": "round-robin"}


def log(at_s, prompts=1000, outputs=50, **more):
    rows = pl.DataFrame({"arrival_s": np.sort(at_s).astype(float).round(6)})
    columns = {"input_tokens": prompts, "output_tokens": outputs, **more}
    return rows.with_columns(
        pl.Series(name, value) if np.ndim(value) else pl.lit(value).alias(name)
        for name, value in columns.items()
    )


def steady(rate, seconds, seed=0, start=0):
    random, size = np.random.default_rng(seed), int(rate * seconds)
    return log(
        start + random.uniform(0, seconds, size), *random.integers([200, 10], [3000, 120], (size, 2)).T
    )


def chats(size=900, rate=12):
    """Twelve long system prompts, of which one cache holds about six."""
    random = np.random.default_rng(0)
    ids = [
        [*range(topic * 100, topic * 100 + 15), 10_000 + row]
        for row, topic in enumerate(random.integers(12, size=size))
    ]
    times = np.sort(random.uniform(0, size / rate * 1000, size)).astype(int)
    return pl.DataFrame({"timestamp": times, "input_length": 8192, "output_length": 20, "hash_ids": ids})


def agents(sessions=60, turns=6, gap_s=1.0):
    """Each turn adds 512 tokens to its session's prompt, half a second after the reply."""
    rows = [
        {
            "request_id": f"{session}-{turn}",
            "session_id": f"s{session}",
            "timestamp": round(1000 * (session * gap_s + 3 * turn)),
            "wait_for": [f"{session}-{turn - 1}"] if turn else [],
            "delay": 500 if turn else None,
            "input_length": 512 * (8 + turn),
            "output_length": 30,
            "hash_ids": [100 * session + block for block in range(8 + turn)],
        }
        for session in range(sessions)
        for turn in range(turns)
    ]
    return pl.DataFrame(rows).sort("timestamp")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Pages take most of a small plan's time, so only the command's test draws one."""
    monkeypatch.setattr("tracesim.planning.plan.write_plan_page", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return lambda trace, slo, profile=LARGE, **options: tracesim.plan(
        trace, profile=profile, slo=slo, **options
    )


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda *_: None)
    names = (tmp_path / f"run-{number}" for number in count())
    return lambda trace, profile=LARGE, **options: tracesim.simulate(
        trace, profile=profile, out=next(names), **options
    )


def keeps(run, ttft_ms, tpot_ms=math.inf):
    summary = run.summary
    within = summary["ttft_ms"]["p99"] <= ttft_ms and summary["tpot_ms"]["p99"] <= tpot_ms
    return within and not summary["simulation"]["overloaded"]


def fewest(passes):
    return next(size for size in range(1, 40) if passes(size))


@pytest.mark.parametrize(("seed", "ttft_ms", "tpot_ms"), [(0, 2000, 60), (1, 600, 200), (2, 5000, 45)])
def test_the_answer_is_that_of_brute_force(plan, simulate, monkeypatch, seed, ttft_ms, tpot_ms):
    monkeypatch.setattr(designs, "_CHEAP", 0)
    trace = steady(14, 90, seed)
    found = plan(trace, f"ttft_p99={ttft_ms}ms,tpot_p99={tpot_ms}ms", **PLAIN)
    assert found.replicas == fewest(lambda size: keeps(simulate(trace, replicas=size), ttft_ms, tpot_ms)) > 2
    assert {found.replicas + step for step in (-2, -1, 1, 2)} <= {each.replicas for each in found.candidates}


def test_every_candidate_is_what_simulate_gives(plan, simulate):
    trace = chats(400)
    found = plan(trace, "ttft_p90=1.5s,tpot_p99=90ms")
    assert found.replicas == min(each.replicas for each in found.candidates if each.meets)
    assert len({each.max_num_batched_tokens for each in found.candidates}) > 1
    for each in [found, *found.candidates[::5], *found.runners_up]:
        fleet = {name: getattr(each, name) for name in ("replicas", "router", "offload_size", *FIXED)}
        summary = simulate(trace, **fleet).summary
        values = [summary["ttft_ms"]["p90"], summary["tpot_ms"]["p99"]]
        assert [check.value for check in each.checks] == pytest.approx(values)
        assert each.hit_rate == pytest.approx(summary["cache"]["predicted_hit_rate"])


@pytest.mark.parametrize("load", [{}, {"turns": "clock"}, {"session_rate": 2.0, "limit": 300}])
def test_each_router_gets_the_fleet_of_brute_force_on_dependent_turns(plan, simulate, load):
    trace = agents(gap_s=0.5)
    found = plan(trace, "ttft_p99=1.5s", **FIXED, **load)
    sizes = {each.router: each.replicas for each in [found, *found.runners_up] if not each.offload_size}
    assert sizes.keys() == set(ROUTERS)
    assert sizes["cache-aware"] < sizes["round-robin"]
    for router in ("session", "kv-aware"):
        fleet = {"router": router, **FIXED, **load}
        assert sizes[router] == fewest(lambda size: keeps(simulate(trace, replicas=size, **fleet), 1500))  # noqa: B023
    assert ("Turns wait" in " ".join(found.notes)) == ("turns" not in load)
    if load:  # on the trace's own clock, sessions start for about as long as the note's limit
        assert ("Plan on more sessions" in " ".join(found.notes)) == ("session_rate" in load)
    stretch = simulate(
        Path(found.path, "hardest.parquet"), replicas=found.replicas, router=found.router, **load
    )
    assert found.hardest.checks[0].value == pytest.approx(stretch.summary["ttft_ms"]["p99"])


@pytest.mark.parametrize("replicas", [5, 7])
def test_kv_aware_keeps_sessions_together_more_than_round_robin_and_less_than_cache_aware(simulate, replicas):
    """It gives up a session's prefix for an emptier replica, so it need not save a whole one.

    Sessions start at random: on an even clock, round-robin's cycle can match their turns and hit by chance.
    """
    load = {"replicas": replicas, "session_rate": 2.0, **FIXED}
    runs = [simulate(agents(), router=name, **load) for name in ("round-robin", "kv-aware", "cache-aware")]
    blind, weighing, loyal = (run.summary["cache"]["predicted_hit_rate"] for run in runs)
    assert blind + 0.1 < weighing < loyal - 0.1
    blind, weighing, loyal = (run.summary["ttft_ms"]["mean"] for run in runs)
    assert blind > weighing > loyal


def test_growth_counts_the_requests_that_waiting_turns_really_bring(plan, simulate):
    """Every session starts at once, so a faster clock only shortens the think times."""
    trace = agents(4, 20, gap_s=0)
    found = plan(trace, "ttft_p99=5s", **PLAIN)
    usual, fast = (simulate(trace, speed=x).requests["sent_s"].max() for x in (1, found.growth.meets_at))
    assert found.growth.meets_at > 9
    assert found.growth.traffic == pytest.approx(usual / fast, rel=0.1)
    assert "as turns wait" in " ".join(str(found).split())


def test_hours_of_waiting_turns_follow_their_sendings(plan):
    """The trace has all turns in its first hour, and think times carry the second ones into the next."""
    found = plan(agents(20, 2).with_columns(pl.col("delay") * 8000), "ttft_p99=2s", router="session")
    assert [(hour.from_s, hour.requests) for hour in found.by_hour] == [(0, 20), (3600, 20)]
    assert 0 <= found.autoscaling.saving < 1


def test_the_replay_that_it_prints_runs(plan, loopback):
    trace = agents(12, 2, gap_s=0.02).with_columns(pl.col("delay") // 10)
    found = plan(trace, "ttft_p99=3s", router="cache-aware")
    assert found.replicas > 1
    *words, _ = shlex.split(found.commands.replay)
    urls = [f"--url={loopback().url}" for _ in range(found.replicas)]
    done = subprocess.run([sys.executable, "-m", "replay", *words[2:], *urls, "--json"], capture_output=True)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["requests"]["ok"], summary["plan"]["sessions"]["wait"]) == (24, True)
    assert len(summary["replicas"]) == found.replicas


def test_a_scout_saves_whole_simulations_and_finds_the_same_fleet(plan, simulate, monkeypatch):
    bursts = [steady(rate, 50, rate, start=3000 * rate) for rate in (9, 14, 22)]
    trace = pl.concat([steady(0.1, 86_400), *bursts]).sort("arrival_s")
    whole = plan(trace, "ttft_p99=1s,tpot_p99=50ms")
    monkeypatch.setattr(demand, "_LARGE", 0)
    found = plan(trace, "ttft_p99=1s,tpot_p99=50ms")
    assert len(found.candidates) < len(whole.candidates) * 0.6
    assert found.replicas == whole.replicas
    assert found.uncertainty.slower == pytest.approx(whole.uncertainty.slower, abs=1)
    assert "are estimated" in " ".join(found.notes)
    for each in [found, *found.runners_up]:
        fleet = {name: getattr(each, name) for name in ("router", *FIXED)}
        runs = [simulate(trace, replicas=each.replicas - less, **fleet) for less in (0, 1)]
        assert [keeps(run, 1000, 50) for run in runs] == [True, False]
        assert each.checks[0].value == pytest.approx(runs[0].summary["ttft_ms"]["p99"])


def test_a_cpu_tier_is_shown_but_is_not_the_answer(plan):
    found = plan(chats(), "ttft_p90=1.5s", **PLAIN)
    (tier,) = found.runners_up
    assert tier.replicas < found.replicas
    assert (tier.offload_size, found.offload_size) == ("128GiB", None)
    asked = plan(chats(), "ttft_p90=1.5s", offload_size="128GiB", **PLAIN)
    assert asked.replicas == tier.replicas
    assert "--kv-offloading-size 128 " in asked.commands.serve


def test_a_larger_fleet_can_be_worse(plan, simulate):
    """Every other request is heavy, so round-robin over an even number loads only half of the replicas."""
    trace = log(np.arange(900) / 10, np.tile([6000, 20], 450), 5)
    found = plan(trace, "ttft_p99=1s", **PLAIN)
    assert found.replicas == fewest(lambda size: keeps(simulate(trace, replicas=size), 1000)) == 5
    found = plan(trace, "ttft_p99=1s", speed=1.2, **PLAIN)
    assert found.replicas == 5
    assert "missed with 6 replicas" in " ".join(found.notes)


def test_an_overloaded_fleet_does_not_meet_a_target_that_ignores_the_queue(plan):
    found = plan(steady(10, 100), "tpot_p99=1s", **PLAIN)
    first = found.candidates[0]
    assert (first.replicas, first.checks[0].met, first.overloaded, first.meets) == (1, True, True, False)
    assert found.replicas > 1
    assert "--allow-backlog" in " ".join(found.notes)
    assert plan(steady(10, 100), "tpot_p99=1s", allow_backlog=True, **PLAIN).replicas == 1


def test_requests_past_the_context_are_misses_unless_they_are_left_out(plan):
    trace = pl.concat([steady(2, 200), log(np.arange(20) * 10, 50_000)], how="vertical_relaxed")
    found = plan(trace, "ttft_p99=5s", **PLAIN)
    assert (found.replicas, found.gpus, found.candidates, found.skipped) == (
        None,
        None,
        [],
        {"context limit": 20},
    )
    assert "too short for 20 requests (4.8%)" in found.reason
    rest = plan(trace, "ttft_p99=5s", over_context="exclude", **PLAIN)
    assert (found.nearest.slo, found.nearest.excludes_long) == ("ttft_p99=5s", True)
    assert found.nearest.fleet.replicas == rest.replicas == 1
    assert "20 more that are too long" in " ".join(str(rest).split())
    assert plan(trace, "ttft=5s,share=95%", **PLAIN).checks[0].value == 400 / 420


def test_a_shorter_context_does_not_win_by_serving_less(plan):
    profile = load_profile(LARGE)
    short = msgspec.structs.replace(
        profile, limits=msgspec.structs.replace(profile.limits, max_model_len=1500)
    )
    assert plan(steady(8, 60), "ttft_p99=2s", [short, LARGE], **PLAIN).profile == LARGE
    both = plan(steady(8, 60), "ttft_p99=2s", [short, LARGE], over_context="exclude", **PLAIN)
    assert both.runners_up[0].checks == both.checks


@pytest.mark.parametrize("slo", ["ttft_p99=100ms,tpot_p99=50ms", "ttft=100ms,tpot=5ms,share=90%"])
def test_a_target_below_the_floor_is_explained_with_what_can_be_had(plan, slo):
    trace = steady(5, 100)
    found = plan(trace, slo, **PLAIN)
    assert (found.replicas, found.candidates) == (None, [])
    assert "Reading the prompt alone takes over 100 ms" in found.reason
    assert plan(trace, found.nearest.slo, **PLAIN).replicas == found.nearest.fleet.replicas > 0


def test_what_can_be_had_does_not_count_on_hits_that_no_cache_keeps(plan):
    trace, small = chats(200, rate=0.01), {"kv_blocks": 600, **PLAIN}
    found = plan(trace, "ttft_p50=10ms", **small)
    assert plan(trace, found.nearest.slo, **small).replicas == found.nearest.fleet.replicas == 1


def test_the_floor_is_each_request_alone_with_every_hit(plan, simulate):
    trace = chats(60)
    alone = simulate(trace, concurrency=1, kv_blocks=10**6).summary
    found = plan(trace, "ttft_p50=1ms,latency_p90=1ms", **PLAIN)
    wanted = [alone["ttft_ms"]["p50"], alone["latency_ms"]["p90"]]
    assert [check.value for check in found.floor] == pytest.approx(wanted, rel=0.01)


def test_one_replica_has_no_routers_to_compare(plan):
    found = plan(steady(1, 20), "ttft_p99=2s")
    assert (found.replicas, found.router, found.runners_up) == (1, "round-robin", [])


def test_too_few_replicas_allowed(plan):
    found = plan(steady(14, 60), "ttft_p99=1s", max_replicas=2)
    assert (found.replicas, found.cost_per_million_tokens) == (None, None)
    assert max(each.replicas for each in found.candidates) == 2
    assert "Raise --max-replicas" in found.reason


def test_windows_and_hours(plan, simulate):
    """A busy minute in the second hour, and nothing in the third."""
    parts = [log([0]), steady(0.5, 7100), steady(12, 40, start=4000), steady(1, 100, start=11_000)]
    trace = pl.concat(parts, how="vertical_relaxed")
    whole, hourly = (plan(trace, "ttft_p85=1s", window=window, **PLAIN) for window in (None, "1h"))

    def by_hour(size):
        rows = simulate(trace, replicas=size).requests.group_by(pl.col("sent_s") // 3600)
        return rows.agg(pl.col("ttft_ms").quantile(0.85, "linear")).sort("sent_s")["ttft_ms"]

    assert whole.replicas == 1
    assert "not in 1 of its 3 hours" in " ".join(whole.notes)
    assert hourly.replicas == fewest(lambda size: by_hour(size).max() <= 1000) == 3
    assert hourly.checks[0].value == pytest.approx(by_hour(3).max())
    assert [(hour.from_s, hour.replicas) for hour in hourly.by_hour] == [(0, 1), (3600, 3), (10_800, 1)]
    used_s = 3600 + 3 * 3600 + hourly.duration_s - 10_800
    assert hourly.autoscaling.saving == pytest.approx(1 - used_s / (3 * hourly.duration_s))
    assert hourly.hardest.from_s <= 4000 < 4040 <= hourly.hardest.to_s


def test_a_thin_window_is_judged_and_named(plan):
    trace = pl.concat([log([0]), steady(2, 100), log([700], 30_000)], how="vertical_relaxed")
    assert plan(trace, "ttft_p99=2s", **PLAIN).replicas == 1
    assert "starts 10 min in and holds 1 request" in plan(trace, "ttft_p99=2s", window="5m", **PLAIN).reason
    assert "In 1 of 2 windows" in " ".join(plan(trace, "ttft_p99=9s", window=300, **PLAIN).notes)


def test_cost_counts_gpus_and_prices_choose_between_profiles(plan):
    trace = steady(14, 60)
    tokens, hours = (
        trace["input_tokens"].sum() + trace["output_tokens"].sum(),
        np.ptp(trace["arrival_s"].to_numpy()) / 3600,
    )
    unsized = msgspec.structs.replace(load_profile(LARGE), gpus=None)
    found = plan(trace, "ttft_p99=2s", unsized, gpu_price=2.5, gpus_per_replica=4, **PLAIN)
    assert found.gpus == 4 * found.replicas
    assert found.cost_per_million_tokens == pytest.approx(found.gpus * 2.5 * hours / tokens * 1e6)
    assert "--tensor-parallel-size 4 --gpu-memory-utilization 0.95 " in found.commands.serve
    unpriced = plan(trace, "ttft_p99=2s", [LARGE, SMALL], **PLAIN)
    assert (unpriced.profile, unpriced.cost_per_million_tokens) == (SMALL, None)
    assert plan(trace, "ttft_p99=2s", [LARGE, SMALL], gpu_price=[1, 20], **PLAIN).profile == LARGE


@pytest.mark.parametrize(
    ("trace", "slo", "last"),
    [
        (steady(40, 10), "tpot_p99=1s", pl.col("sent_s") + pl.col("latency_ms") / 1000),
        (log(np.zeros(100)), "tpot_p99=1s", pl.col("sent_s") + pl.col("latency_ms") / 1000),
        (agents(3, 6).with_columns(output_length=900), "ttft_p99=5s", pl.col("sent_s")),
    ],
)
def test_a_fleet_is_paid_for_as_long_as_it_takes(plan, simulate, trace, slo, last):
    found = plan(trace, slo, gpu_price=3600, allow_backlog=True, **PLAIN)
    taken_s = simulate(trace).requests.select(last.max()).item()
    assert (found.replicas, taken_s > 3 * found.duration_s) == (1, True)
    assert found.cost_per_million_tokens == pytest.approx(taken_s / found.tokens * 1e6)
    assert "that this fleet takes" in " ".join(found.notes)


def test_the_hardest_stretch_holds_a_peak_wherever_it_falls(plan):
    for start in (290, 610):
        trace = pl.concat([log([0]), steady(1, 630), steady(7, 20, 1, start)], how="vertical_relaxed")
        found = plan(trace, "ttft_p99=9s", **PLAIN)
        assert found.hardest.from_s <= start < start + 19 < found.hardest.to_s
        assert found.hardest.checks[0].value >= found.checks[0].value


def test_slower_steps_may_need_more_than_the_largest_fleet_allowed(plan):
    free = plan(steady(14, 60), "ttft_p99=2s", step_error=0.4, **PLAIN)
    capped = plan(steady(14, 60), "ttft_p99=2s", step_error=0.4, max_replicas=free.replicas, **PLAIN)
    assert capped.uncertainty.slower == free.uncertainty.slower > free.replicas


def test_growth_is_doubted_where_the_faster_trace_is_too_short(plan):
    for seconds, said in ((100, True), (2000, False)):
        found = plan(steady(0.5, seconds), "ttft_p99=2s", **PLAIN)
        assert (found.growth.meets_at > 2, "room for growth" in " ".join(found.notes)) == (True, said)


def test_the_serve_line_has_no_more_sequences_than_tokens(plan):
    found = plan(steady(1, 5), "ttft_p99=9s", max_num_batched_tokens=128)
    assert "--max-num-seqs 128 --max-num-batched-tokens 128" in found.commands.serve


def test_a_plan_says_how_its_load_differs_from_the_log_and_what_a_losing_profile_warns_of(plan):
    slow = msgspec.structs.replace(load_profile(LARGE), warnings=["It was throttled."])
    trace = traceio.read(log(np.arange(100) * 10)).select(since=100)
    found = plan(trace, "ttft_p99=2s", [SMALL, slow], limit=20, max_gap=1, speed=2, **PLAIN)
    notes = " ".join(found.notes)
    assert "since 100; 20 of 90 rows; 19 idle gaps shortened; speed 2." in notes
    assert (found.profile, "Qwen3-32B warns: It was throttled" in notes) == (SMALL, True)
    assert "as chosen" not in " ".join(plan(log([0, 1]), "ttft_p99=2s", **PLAIN).notes)


def test_uncertainty_and_growth_are_those_of_simulate(plan, simulate):
    trace, profile = steady(14, 90), load_profile(LARGE)
    found = plan(trace, "ttft_p99=2s", step_error=0.3, **PLAIN)
    for factor, size in ((0.7, found.uncertainty.faster), (1.3, found.uncertainty.slower)):
        fields = msgspec.to_builtins(profile)
        terms = fields["step_time"]
        terms |= {
            name: value * factor
            for name, value in terms.items()
            if name not in ("curve_ms", "shared_context")
        }
        terms["curve_ms"] = {tokens: ms * factor for tokens, ms in terms["curve_ms"].items()}
        other = msgspec.convert(fields, type(profile))
        assert keeps(simulate(trace, other, replicas=size), 2000)
        assert not keeps(simulate(trace, other, replicas=size - 1), 2000)
    assert found.uncertainty.faster < found.uncertainty.slower
    speeds = (found.growth.meets_at, found.growth.misses_at)
    assert [keeps(simulate(trace, replicas=found.replicas, speed=x), 2000) for x in speeds] == [True, False]


def test_what_could_mislead_is_said(plan):
    profile = msgspec.structs.replace(load_profile(LARGE), gpus=None, warnings=["It was throttled."])
    rows = log(np.arange(200) // 10, 39_000, np.tile([900, 900, 900, 0], 50), model=["a", "b"] * 100)
    notes = " ".join(plan(traceio.read(rows).select(sample=0.5), "ttft_p50=20s", profile, **PLAIN).notes)
    for words in (
        *("no output length", "a sample", "2 models", "no block ids", "same instant", "how many GPUs"),
        *("little time to fill", "extrapolated", "It was throttled", "simulated"),
    ):
        assert words in notes


def test_a_trial_can_be_pickled_and_threads_change_nothing(plan, monkeypatch):
    first = plan(chats(200), "ttft_p90=1.5s").summary
    monkeypatch.setattr(designs, "_REQUESTS_AT_ONCE", 1)
    monkeypatch.setattr(designs, "run_trial", lambda *inputs: run_trial(*pickle.loads(pickle.dumps(inputs))))
    second = plan(chats(200), "ttft_p90=1.5s").summary
    assert first | {"path": 0, "commands": 0} == second | {"path": 0, "commands": 0}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"window": "60"}, "with its unit"),
        ({"gpu_price": math.nan}, "--gpu-price"),
        ({"gpu_price": [1, 2]}, "once for each --profile"),
        ({"gpus_per_replica": 0}, "--gpus-per-replica"),
        ({"gpus_per_replica": 2}, "measured on 1 GPU, and its times do not hold for 2"),
        ({"router": "random"}, ROUTERS[0]),
        ({"replicas": 3}, "max_replicas"),
        ({"concurrency": 3}, "takes no concurrency"),
        ({"step_error": 10}, "--step-error"),
        ({"max_replicas": 0}, "--max-replicas"),
        ({"profile": []}, "needs a --profile"),
        ({"out": ".."}, "not an empty folder"),
        ({"trace": pl.DataFrame({"prompt": ["Hello"]})}, "no times"),
    ],
)
def test_bad_input(plan, options, said):
    with pytest.raises(TraceError, match=said):
        plan(**{"trace": steady(1, 5), "slo": "ttft_p99=1s"} | options)
    assert not Path("runs").exists()


def test_the_command_its_page_and_the_commands_that_it_gives(tmp_path):
    def run(*words):
        done = subprocess.run([sys.executable, "-m", "tracesim", *words], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    rows = steady(3, 700).with_columns(pl.col("arrival_s") + 1.7e9).rename({"arrival_s": "when"})
    rows.write_csv(tmp_path / "<b>.csv")
    reading = [
        "<b>.csv",
        "--column",
        "arrival=when",
        "--time-unit",
        "s",
        "--speed",
        "2",
        "-o",
        "my plan",
        "--json",
    ]
    found = run("plan", *reading, "--profile", LARGE, "--slo", "ttft_p99=2s", "--slo", "tpot_p99=60ms")
    assert found == json.loads((tmp_path / "my plan/plan.json").read_text())
    assert found["simulated"]
    assert found["commands"]["replay"].endswith(f"HOST{{1..{found['replicas']}}}:8000")
    page = (tmp_path / "my plan/report.html").read_text()
    assert ("<b>" in page, page.count("<figure>"), "vllm serve Qwen/Qwen3-32B" in page) == (False, 2, True)
    summary = run(*shlex.split(found["commands"]["simulate"])[1:], "--json")
    assert summary["requests"]["ok"] == found["hardest"]["requests"]
    expected = [check["value"] for check in found["hardest"]["checks"]]
    assert [summary[name]["p99"] for name in ("ttft_ms", "tpot_ms")] == pytest.approx(expected, rel=1e-3)
