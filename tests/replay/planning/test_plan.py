import math
import random

import pytest

from replay.backends.engine import without_secrets
from replay.planning.settings import Settings
from tests.replay.replaying import blocks, plan_of, trace_of
from traceio.common.errors import TraceError


def test_a_long_trace_is_cut_to_the_five_minutes_of_its_busiest_model():
    times = [n * 60.0 for n in range(1000)] + [70_000 + n * 0.3 for n in range(1000)]
    rows = [{"at": at, "model": "busy"} for at in times + [80_000 + n * 0.01 for n in range(1000)]]
    rows += [{"at": 70_000.1 + n, "model": "other", "input_tokens": 99} for n in range(200)]
    trace = trace_of(*sorted(rows, key=lambda row: row["at"]))
    facts, text = plan_of(trace)
    assert (facts["requests"], facts["input_tokens"]) == (1000, 20_000)
    assert facts["duration_s"] == pytest.approx(299.7)
    assert "busiest model (busy)" in text and "--all" in text
    assert plan_of(trace, all=True)[0]["requests"] == 3200
    assert plan_of(trace.select(model="busy"))[0]["requests"] == 3000


def test_a_busiest_model_with_few_rows_is_taken_whole():
    facts, _ = plan_of(trace_of(*({"at": n * 60, "model": "aab"[n % 3]} for n in range(1200))))
    assert facts["rule"].startswith("cut from 1,200 usable to all 800 of the busiest model (a);")


def test_exactly_a_thousand_usable_rows_are_not_cut():
    facts, _ = plan_of(trace_of(*[{}] * 1000, {"ok": False}))
    assert (facts["rows"], facts["requests"]) == (1001, 1000)


def test_unusable_rows_are_skipped_with_their_reason_and_do_not_count_towards_a_limit(play, loopback):
    trace = trace_of({"ok": False}, {}, {"input_tokens": None}, {"output_tokens": 0}, {}, {})
    run = play(trace, loopback())
    assert run.requests["cause"].to_list() == [
        *("failed in the trace", None, "no input length", "no output length", None, None)
    ]
    assert run.requests["status"].to_list() == ["skipped", "ok", "skipped", "skipped", "ok", "ok"]
    limited = play(trace, loopback(), limit=2)
    assert limited.requests["id"].to_list() == ["r1", "r4"]
    assert "passing over 3" in limited.summary["plan"]["rule"]


def test_a_trace_with_nothing_to_send_says_why():
    with pytest.raises(TraceError, match="failed in the trace: 1, no output length: 2"):
        plan_of(trace_of({"ok": False}, {"output_tokens": None}, {"output_tokens": None}))
    with pytest.raises(TraceError, match=r"past the context length of 10 .* --over-context clip"):
        plan_of(trace_of({}), context=10)
    with pytest.raises(TraceError, match="past the context length"):
        plan_of(trace_of({"input_tokens": 2**62, "output_tokens": 2**62}))


def test_gaps_are_capped_between_sent_rows_and_then_sped_up():
    trace = trace_of({"at": 5, "ok": False}, {"at": 8}, {"at": 16, "ok": False}, {"at": 24}, {"at": 26})
    assert plan_of(trace)[0]["duration_s"] == 12
    assert plan_of(trace, speed=4)[0]["duration_s"] == 3
    assert plan_of(trace, max_gap=math.inf)[0]["duration_s"] == 18
    assert plan_of(trace, concurrency=2)[0]["duration_s"] is None


def test_the_plan_warns_where_there_are_no_block_ids():
    assert "no hits" in plan_of(trace_of({}, {}))[1]
    assert "no hits" not in plan_of(trace_of(blocks(20, [1, 2])))[1]


def plain_size(length, output, context, cap, rule):
    output = min(output, cap)
    if length + output <= context:
        return length, output
    if rule == "skip":
        return None
    if length >= context:
        length = context - min(output, context // 2)
    return length, min(output, context - length)


@pytest.mark.parametrize("rule", ["skip", "clip"])
def test_sizes_and_order_equal_a_plain_loop_across_batches(play, loopback, rule):
    chance = random.Random(1)
    rows = [
        {"input_tokens": chance.randint(1, 80), "output_tokens": chance.randint(1, 50)} for _ in range(700)
    ]
    server = loopback(max_model_len=64)
    run = play(trace_of(*rows), server, concurrency=1, max_output=40, over_context=rule)
    sizes = [plain_size(row["input_tokens"], row["output_tokens"], 64, 40, rule) for row in rows]
    assert [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies()] == [s for s in sizes if s]
    assert run.requests.select("real_input", "real_output").rows() == [s or (None, None) for s in sizes]
    for comparisons in run.summary["counts"].values():
        for totals in comparisons.values():
            assert sum(cause["difference"] for cause in totals["causes"]) == totals["difference"]


def test_sampling_values_are_sent_unless_vllm_would_refuse_them(play, loopback):
    good = {"temperature": 0.0, "top_p": 1.0, "frequency_penalty": -2.0, "presence_penalty": 0.5, "seed": 0}
    bad = {"temperature": 2.5, "top_p": 0.0, "frequency_penalty": math.nan, "presence_penalty": -3.0}
    server = loopback()
    run = play(trace_of(good | {"max_tokens": 999}, bad), server, concurrency=1)
    first, second = server.bodies()
    assert {key: first[key] for key in good} == good
    assert (first["max_tokens"], first["ignore_eos"], "n" in first) == (4, True, False)
    assert not second.keys() & good.keys()
    assert run.summary["plan"]["dropped_parameters"] == dict.fromkeys(bad, 1)


def test_a_free_output_is_limited_by_the_trace_or_the_context(play, loopback):
    server = loopback(max_model_len=100, natural_tokens=7)
    trace = trace_of({"max_tokens": 30}, {"max_tokens": 5000}, {"output_tokens": 500})
    run = play(trace, server, concurrency=1, free_output=True, strict=True)
    assert [(b["max_tokens"], b.get("ignore_eos")) for b in server.bodies()] == [
        (30, None),
        *[(80, None)] * 2,
    ]
    assert run.requests.select("real_output", "cause").unique().rows() == [(7, "stopped early; free output")]


def test_ids_of_other_models_or_files_share_no_prefix(play, loopback):
    row = blocks(33, [1, 2, 3], model="a", source_file=0)
    trace = trace_of(row, row | {"model": "b"}, row | {"source_file": 1}, row)
    run = play(trace, loopback(cached="prefix"), concurrency=1)
    assert (
        run.requests["real_cached"].to_list() == run.requests["predicted_cached"].to_list() == [0, 0, 0, 32]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"limit": 0},
        {"limit": 2.5},
        {"limit": 3, "all": True},
        {"concurrency": 0},
        {"session_rate": 2, "concurrency": 2},
        {"session_rate": 0},
        {"turns": "later"},
        {"max_gap": 0},
        {"max_gap": math.nan},
        {"max_output": -1},
        {"timeout": 0},
        {"goodput": {"ttfb_ms": 5}},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(TraceError, match="--" + next(iter(settings)).replace("_", "-")):
        Settings(**settings)


def test_speed_and_concurrency_exclude_each_other_where_nothing_waits():
    with pytest.raises(TraceError, match="not both"):
        plan_of(trace_of({}, {}), speed=2, concurrency=2)


def test_a_trace_with_no_times_runs_closed_loop():
    trace = trace_of({}, {}, timed=False)
    assert plan_of(trace)[0]["concurrency"] == 16
    with pytest.raises(TraceError, match="has no times"):
        plan_of(trace, speed=2)


def test_secrets_in_a_stored_command_are_hidden():
    text = 'env HF_TOKEN=hush vllm --max-num-batched-tokens=8 http://me:hush@host {"api_key": "hush"}'
    assert without_secrets(text) == text.replace("me:hush", "hush").replace("hush", "***")
