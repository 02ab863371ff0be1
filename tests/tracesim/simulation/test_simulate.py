"""`simulate` on profiles whose times can be worked out by hand."""

import json
from itertools import count

import pytest

import replay
import tracesim
from _datasys_trace_cli import _Verbs
from replay import writing
from tests.replay.replaying import NO_TOKENIZER, blocks, mooncake, trace_of
from tests.tracesim.profiles import flat
from traceio import TraceError
from traceio.cli.commandline import run_command

write_page = writing.write_report
approx = pytest.approx


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "write_report", lambda run: None)
    names = count()

    def simulate(trace, profile=None, **options):
        return tracesim.simulate(trace, profile=profile or flat(), out=tmp_path / str(next(names)), **options)

    return simulate


def column(run, name):
    return run.requests[name].to_list()


def notes(run):
    return " ".join(run.summary["notes"])


def steady(rate, size=200):
    return trace_of(*({"at": n / rate, "output_tokens": 10} for n in range(size)))


def test_a_simulated_run_is_an_ordinary_run_that_says_what_it_is(simulate, monkeypatch):
    monkeypatch.setattr(writing, "write_report", write_page)
    trace = trace_of(blocks(40, [1, 2, 3]), blocks(40, [1, 2, 4], at=86_400))
    run = replay.load(simulate(trace).path)
    assert column(run, "sent_s") == [0, 86_400]
    assert column(run, "ttft_ms") == approx([10, 10]) and column(run, "latency_ms") == approx([40, 40])
    assert column(run, "predicted_cached") == [0, 32]
    assert run.requests.select("^real_.*$").null_count().row(0) == (2, 2, 2)
    assert run.summary["simulated"] is True and run.summary["simulation"]["overloaded"] is False
    assert "simulated" in (run.path / "report.html").read_text().split("</title>")[0].lower()


@pytest.mark.parametrize(
    ("terms", "ttft_ms", "tpot_ms"),
    [
        ({"delay_ms": 3}, 13, 10),
        ({"front_ms": 2, "front_token_us": 10}, 13, 10),
        ({"prompt_step_ms": 2}, 12, 10),
        ({"sequence_us": 500}, 10.5, 10.5),
        ({"token_pair_ns": 1000}, 15, 10),  # 100 tokens, each with 50 before it on average
        ({"context_token_us": 10}, 11, 11.01),
        ({"host_ms": 2}, 12, 12),
        ({"eager_launch_ms": 25}, 25, 10),
    ],
)
def test_each_term_costs_what_the_manual_says(simulate, terms, ttft_ms, tpot_ms):
    run = simulate(trace_of({"input_tokens": 100, "output_tokens": 2}), flat(terms=terms))
    assert run.requests.select("ttft_ms", "tpot_ms").row(0) == approx((ttft_ms, tpot_ms))


def test_asynchronous_scheduling_hides_the_hosts_time(simulate):
    run = simulate(trace_of({"output_tokens": 50}), flat(terms={"host_ms": 2}), async_scheduling=True)
    assert column(run, "tpot_ms") == approx([10])


def test_a_step_is_padded_to_the_next_graph(simulate):
    trace, curve = trace_of({"input_tokens": 9}), {1: 1.0, 2048: 2048.0}
    assert column(simulate(trace, flat(curve)), "ttft_ms") == approx([16])
    assert column(simulate(trace, flat(curve, cuda_graphs=False)), "ttft_ms") == approx([9])


@pytest.mark.parametrize(
    ("options", "ttft_ms"),
    [
        ({}, [10, 10, 10]),
        ({"max_num_seqs": 1}, [10, 50, 90]),
        ({"max_num_seqs": 1, "replicas": 2}, [10, 10, 50]),
        ({"max_num_seqs": 1, "max_output": 2}, [10, 30, 50]),
        ({"max_num_seqs": 1, "concurrency": 1}, [10, 10, 10]),
        ({"max_num_batched_tokens": 30}, [10, 20, 30]),
        ({"kv_blocks": 5}, [10, 10, 50]),
        ({"limit": 2}, [10, 10]),
    ],
)
def test_limits_and_load_change_who_waits(simulate, options, ttft_ms):
    assert column(simulate(trace_of({}, {}, {}), **options), "ttft_ms") == approx(ttft_ms)


def test_a_full_cache_preempts_the_latest_request(simulate):
    run = simulate(trace_of(*[{"input_tokens": 16, "output_tokens": 40}] * 2), kv_blocks=6)
    assert column(run, "preemptions") == [0, 1] and run.summary["simulation"]["preemptions"] == 1
    assert column(run, "latency_ms") == approx([400, 630])  # 17 tokens together, and 23 after the other


def test_overload_is_told_from_a_load_that_is_served_and_from_one_burst(simulate):
    over, under = (simulate(steady(rate), max_num_seqs=1) for rate in (12, 9))
    assert over.summary["simulation"]["overloaded"] and "only grow with the trace's length" in notes(over)
    assert not under.summary["simulation"]["overloaded"] and "behind" not in notes(under)
    rows = [{"at": max(n - 20, 0), "output_tokens": 10} for n in range(200)]
    burst = simulate(trace_of(*rows), max_num_seqs=1)
    assert not burst.summary["simulation"]["overloaded"] and "falls behind at times" in notes(burst)


def test_steps_beyond_the_covered_range_are_named(simulate):
    assert "extrapolated" not in notes(simulate(trace_of(*[{}] * 8)))
    assert "sequences 30 against 8" in notes(simulate(trace_of(*[{}] * 30), max_num_seqs=64))


def test_a_sample_a_mix_of_models_and_a_router_with_nothing_to_go_by_are_named(simulate):
    trace = trace_of(*({"at": n, "model": "ab"[n % 2]} for n in range(20)))
    said = notes(simulate(trace.select(sample=0.9), replicas=2, router="session"))
    assert "a sample of the trace" in said and "of 2 models" in said and "no sessions" in said


def test_a_request_larger_than_the_cache_is_a_counted_skip(simulate):
    run = simulate(trace_of({}, {"input_tokens": 500}, {}), kv_blocks=10)
    assert column(run, "status") == ["ok", "skipped", "ok"] and column(run, "ttft_ms") == approx(
        [10, None, 10]
    )
    assert "holds only 144 tokens" in notes(run)
    with pytest.raises(TraceError, match="context"):
        simulate(trace_of({"input_tokens": 500}), kv_blocks=10)


def test_a_cpu_tier_gives_back_what_the_card_lost_and_is_marked_unchecked(simulate):
    trace = trace_of(*(blocks(168, range(first, first + 11), at=at) for at, first in enumerate((0, 20, 0))))
    assert column(simulate(trace, kv_blocks=12), "predicted_cached") == [0, 0, 0]
    run = simulate(trace, kv_blocks=12, offload_size="1GiB", offload_bandwidth=1, kv_model=100_000)
    assert column(run, "predicted_cached") == [0, 0, 160] and "unchecked" in notes(run)
    assert column(run, "ttft_ms") == approx([10, 10, 26])  # 16 MB at 1 GB/s, and a step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seqs": 0}, "--max-num-seqs must be"),
        ({"max_num_batched_tokens": 0}, "--max-num-batched-tokens must be"),
        ({"kv_blocks": 1}, "--kv-blocks must be"),
        ({"max_model_len": 1.5}, "--max-model-len must be"),
        ({"replicas": 0}, "--replicas must be"),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 32}, "vLLM refuses more sequences"),
        ({"speculative_config": "{}"}, "does not model speculative_config"),
        ({"offload_bandwidth": 5}, "Give its --offload-size"),
        ({"offload_size": "64", "kv_model": 1000}, "a unit"),
        ({"offload_size": "1GiB"}, "Give --kv-model"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(simulate, options, message):
    with pytest.raises(TraceError, match=message):
        simulate(trace_of({}), **options)


def test_compare_gives_each_requests_error_and_doubts_another_load(simulate, loopback, tmp_path):
    trace = trace_of(*({"at": n / 50, "input_tokens": 20 + n} for n in range(5)))
    real = replay.run(trace, url=loopback(ttft_s=0.02).url, tokenizer=NO_TOKENIZER, out=tmp_path / "real")
    same = replay.compare_runs(real, simulate(trace, replicas=5))
    [pairs] = same.paired.values()
    assert pairs["ttft_error"].to_list() == approx([10 / ms - 1 for ms in column(real, "ttft_ms")])
    [errors] = filter(None, same.to_json()["errors"])
    assert errors["ttft_ms"]["mean_error"] == approx(10 / real.requests["ttft_ms"].mean() - 1)
    other = " ".join(replay.compare_runs(real, simulate(trace, speed=2, max_output=2)).notes)
    assert "another output length in 5 requests" in other and "another send time" in other


def test_a_replay_with_a_profile_reports_the_errors_itself(loopback, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "write_report", lambda run: None)  # all but the last writing of the page
    monkeypatch.setattr("tracesim.simulation.beside.write_report", write_page)
    trace = trace_of(*(blocks(40, [1, 2, 10 + n]) for n in range(4)))
    options = {"tokenizer": NO_TOKENIZER, "concurrency": 1, "profile": flat()}
    run = replay.run(trace, url=loopback(cached="prefix", ttft_s=0.02).url, out=tmp_path / "run", **options)
    errors = run.summary["profile_errors"]
    assert errors["ttft_ms"]["mean_error"] == approx(10 / run.requests["ttft_ms"].mean() - 1)
    assert errors["exact_cached_share"] == 1 and not run.summary.get("simulated")
    assert replay.load(run.path / "simulated").summary["simulated"]
    assert "simulated" in (run.path / "report.html").read_text()

    hybrid = loopback(cache_labels={"sliding_window": 4096})
    with pytest.raises(TraceError, match=r"sliding-window.*does not model"):
        replay.run(trace, url=hybrid.url, out=tmp_path / "hybrid", **options)
    assert not hybrid.bodies()


def test_the_command_prints_the_summary_or_one_clear_line(simulate, tmp_path, capsys):
    words = ["simulate", str(mooncake(tmp_path / "trace.jsonl", 3)), "--profile", "h100-qwen3-8b"]

    def status(*more):
        with pytest.raises(SystemExit) as end:
            run_command(_Verbs(), [*words, *more])
        return end.value.code

    assert status("--out", str(tmp_path / "run"), "--replicas", "2", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["simulation"]["replicas"] == 2 and summary["requests"]["ok"] == 3
    assert status("--out", str(tmp_path / "run")) == 2
    assert status("--speculative-config", "{}") == 2
    assert "--speculative-config" in capsys.readouterr().err
