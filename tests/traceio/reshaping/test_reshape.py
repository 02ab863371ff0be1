"""A derived trace changes what was asked, keeps the rest, and says how it was made."""

import itertools
import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import analysis
import traceio
import tracesim
from tests.analysis.traffic import NS, START, trace_of
from traceio import TraceError, links
from traceio.cli.commandline import run_command
from traceio.cli.commands import main

BLOCK, SYSTEM = 16, 8  # tokens in a block, and blocks in each of three system prompts
HOUR = 3600 * NS


def chat(sessions=300, seed=0, labelled=True, span=HOUR, **fields):
    """Conversations that grow. Those that the window cuts off are cut, as in a recording."""
    rng, fresh, rows = random.Random(seed), itertools.count(100), []
    for session in range(sessions):
        at, first = START + rng.randrange(-span // 20, span), SYSTEM * rng.randrange(3)
        ids, before = list(range(first, first + SYSTEM)), None
        for turn in range(rng.randint(1, 6)):
            ids = ids + [next(fresh) for _ in range(rng.randint(3, 20))]
            row = {"id": f"{session}.{turn}", "at": at, "block_ids": [*ids, next(fresh)], "latency_s": 1.0}
            row |= {
                "input_tokens": len(ids) * BLOCK + rng.randint(1, 15),
                "output_tokens": rng.randint(1, 99),
            }
            if labelled:
                row |= {
                    "session": f"s{session}",
                    "after": [before] if before else [],
                    "think_s": before and 5.0,
                }
            if START <= at < START + span:
                rows.append(row)
                before = row["id"]
            at += rng.randrange(10 * NS, 60 * NS)
    return trace_of(sorted(rows, key=lambda row: row["at"]), **{"block_size": BLOCK, **fields})


def rows_of(trace):
    return trace.requests.with_columns(pl.col("arrival").to_physical()).collect().to_dicts()


def totals(trace):
    return analysis.reuse(trace).row(0, named=True)


def shapes(trace):
    """Each session as its turns' times from its start, lengths, think times and the turns waited for."""
    sessions = defaultdict(list)
    for row in rows_of(trace):
        sessions[row["session"]].append(row)

    def shape(turns):
        place = {row["id"]: n for n, row in enumerate(turns)}
        return tuple(
            (
                row["arrival"] - turns[0]["arrival"],
                row["input_tokens"],
                row["output_tokens"],
                row["think_s"],
                *(place[name] for name in row["after"]),
            )
            for row in turns
        )

    return Counter(map(shape, sessions.values()))


def shared(a, b):
    return len(list(itertools.takewhile(bool, map(int.__eq__, a["block_ids"], b["block_ids"]))))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("users", [2, 5])
def test_new_users_share_the_common_prefixes_and_no_others(users, labelled):
    trace = chat(labelled=labelled)
    before, after = totals(trace), totals(more := trace.reshape(users=users))
    assert after["tokens"] == users * before["tokens"] and not after["repeat_requests"]
    assert after["prefix_hits"] == users * before["prefix_hits"] + (users - 1) * 3 * SYSTEM
    assert after["bucket_hits"] == after["prefix_hits"]
    times, old = ([row["arrival"] for row in rows_of(each)] for each in (more, trace))
    assert times == sorted(times) and (times[0], times[-1]) == (old[0], old[-1])
    assert len(set(times)) > 0.99 * len(times)


def test_a_long_conversation_stays_private_when_its_prompts_were_scaled():
    rows = [
        {"at": n * NS, "block_ids": [*range(9 + n), 99 + n], "input_tokens": (10 + n) * 512}
        for n in range(40)
    ]
    trace = trace_of(rows, block_size=512).reshape(prompts=1.3)
    assert totals(trace.reshape(users=3))["prefix_hits"] == 3 * totals(trace)["prefix_hits"]


def test_doubling_half_of_the_users_is_like_having_them_all():
    real, made = (analysis.Reuse(trace) for trace in (chat(4000, 1), chat(2000, 2).reshape(users=2)))
    sizes = [500, 1500, 3000, 10**6]
    assert made.curve(sizes)["hit_rate"].to_list() == pytest.approx(real.curve(sizes)["hit_rate"], abs=0.025)
    assert made.time_to_reuse()["p90_s"][0] == pytest.approx(real.time_to_reuse()["p90_s"][0], rel=0.05)


def test_sessions_that_wrap_around_make_no_peak():
    starts = np.random.default_rng(0).integers(-HOUR // 10, HOUR, 5000).tolist()
    turns = ((start + turn * 60 * NS, str(start)) for start in starts for turn in range(6))
    trace = trace_of([{"at": at, "session": name} for at, name in sorted(turns) if 0 <= at < HOUR])
    counts = np.histogram(trace.reshape(users=6).requests.collect()["arrival"].to_physical(), 10)[0]
    assert 0.85 < counts.min() / counts.mean() < counts.max() / counts.mean() < 1.1


@pytest.mark.parametrize("users", [0.3, 1.5, 3])
def test_sessions_and_links_stay_whole(users):
    trace = chat()
    old, new = shapes(trace), shapes(result := trace.reshape(users=users))
    assert set(new) <= set(old)
    assert all(int(users) * count <= new[shape] <= np.ceil(users) * count for shape, count in old.items())
    assert abs(result.num_requests - users * trace.num_requests) <= 3
    assert (
        rows_of(result) == rows_of(trace.reshape(users=users)) != rows_of(trace.reshape(users=users, seed=1))
    )


def test_copies_of_copies_and_of_a_mix_stay_apart(tmp_path):
    trace = chat(40)
    traceio.convert(trace.mix(trace).reshape(users=2).reshape(users=2), tmp_path / "a.parquet")
    result = traceio.read(tmp_path / "a.parquet")
    assert shapes(result) == {shape: 8 * count for shape, count in shapes(trace).items()}
    assert result.requests.collect()["id"].is_unique().all() and not totals(result)["repeat_requests"]
    assert len(links.waits(result.requests)) == 8 * len(links.waits(trace.requests))


def test_files_that_count_ids_and_sessions_from_one_stay_apart(tmp_path):
    turns = [{"request_id": "1", "timestamp": 0}, {"request_id": "2", "timestamp": 900, "wait_for": ["1"]}]
    for name, length in (("a", 10), ("b", 20)):
        rows = ({**turn, "session_id": "s", "input_length": length, "output_length": 1} for turn in turns)
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = shapes(traceio.read(tmp_path).reshape(users=2))
    assert sorted(([turn[1] for turn in shape], count) for shape, count in found.items()) == [
        ([10, 10], 2),
        ([20, 20], 2),
    ]


@pytest.mark.parametrize("changes", [{"speed": 2}, {"users": 3}, {"users": 0.5}, {"max_input": 20}])
def test_a_turn_with_no_block_ids_stays_in_its_session(changes):
    turns = [(16, True), (32, False), (16, True)], [(16, True), (16, False), (16, True)]
    rows = [
        {"at": (3 * n + turn) * NS, "session": str(n), "input_tokens": length, "block_ids": [n] * has or None}
        for n in range(20)
        for turn, (length, has) in enumerate(turns[n % 2])
    ]
    result = trace_of(rows, block_size=16).reshape(**changes)
    assert set(np.bincount(links.session_numbers(result.requests))) == {3}


def test_the_parts_of_a_mix_share_no_user():
    trace = trace_of([{"at": 0, "user": "1"}, {"at": 1, "user": "1"}, {"at": 2}])
    assert Counter(row["user"] for row in rows_of(trace.mix(trace))) == {"1:1": 2, "2:1": 2, None: 2}


def test_nothing_advises_joining_the_ids_of_a_mix(capsys):
    both = chat(5).mix(chat(5, seed=1))
    assert "2 scopes" in (said := analysis.reuse(both).note) and "--shared-ids" not in said
    traceio.read(both, shared_ids=True)
    assert "--shared-ids inflates reuse" in capsys.readouterr().err


def test_a_mix_keeps_the_caveats_of_every_part():
    a, b = chat(5), chat(5)
    a.quality.notes.append("Both.")
    b.quality.notes.extend(["Both.", "Lengths are estimates."])
    assert a.mix(b).reshape(speed=2).quality.notes == ["Both.", "Lengths are estimates."]


def test_text_is_not_dropped_unsaid(capsys):
    text = {"at": 0, "body": "{}", "input_tokens": 16}
    with pytest.raises(TraceError, match="bucketize"):
        chat(5).mix(trace_of([text])).reshape(users=2)
    trace_of([text, text | {"block_ids": [1]}], block_size=16).reshape(users=2)
    assert "1 request with text and no block ids" in capsys.readouterr().err
    trace_of([text]).mix(trace_of([text]))
    assert "hit each other across the parts" in capsys.readouterr().err


def test_a_share_that_whole_sessions_cannot_meet_is_told(capsys):
    chat().reshape(users=0.3)
    assert not capsys.readouterr().err
    trace = trace_of([{"at": n, "session": "a"} for n in range(9)])
    assert trace.reshape(users=0.3).num_requests == 9
    assert "1 times the requests, not 0.3" in capsys.readouterr().err


def test_a_mix_tells_of_links_that_a_replay_will_now_follow(capsys):
    trace = chat(30, format="bailian")
    trace.mix(trace)
    assert "--turns" not in capsys.readouterr().err
    trace.mix(chat(30))
    assert "--turns clock" in capsys.readouterr().err


def test_a_link_to_a_row_that_was_left_out_goes_with_its_think_time():
    result = chat(100).select(since="2025-03-29T23:30:00Z").reshape(outputs=2)
    assert all(shape[0][3] is None and len(shape[0]) == 4 for shape in shapes(result))
    assert "since 2025-03-29T23:30:00Z" in result.derived[0] and not result.left_out


def test_one_long_session_and_a_trace_with_no_times():
    lone = trace_of([{"at": n * 100 * NS, "session": "a", "after": []} for n in range(9)])
    assert len({row["arrival"] for row in rows_of(lone.reshape(users=4))}) == 36
    untimed = trace_of([{"at": 0, "input_tokens": n} for n in range(40)], timed=False, relative_clock=True)
    rows = rows_of(untimed.reshape(users=2))
    assert {row["arrival"] for row in rows} == {0} and max(row["input_tokens"] for row in rows[:20]) > 9


def test_speed_divides_gaps_and_think_times_and_forgets_what_was_measured():
    trace = chat(30)
    old, new = rows_of(trace), rows_of(trace.reshape(speed=4))
    for a, b in zip(old, new, strict=True):
        assert b["arrival"] - new[0]["arrival"] == pytest.approx(
            (a["arrival"] - old[0]["arrival"]) / 4, abs=1
        )
        assert (b["think_s"], b["latency_s"], b["block_ids"]) == (a["think_s"] and 1.25, None, a["block_ids"])


@pytest.mark.parametrize("block_size", [16, 512])
@pytest.mark.parametrize(("prompts", "prefixes"), [(2, 1), (0.5, 1), (0.3, 1), (1.7, 1), (1, 3), (2, 0.25)])
def test_any_two_prompts_share_the_scaled_part_of_what_they_shared(prompts, prefixes, block_size):
    source = rows_of(chat(25))
    stretch = block_size // BLOCK
    old = [{**row, "at": row["arrival"], "input_tokens": row["input_tokens"] * stretch} for row in source]
    result = trace_of(old, block_size=block_size).reshape(prompts=prompts, prefixes=prefixes)
    new, size, added = rows_of(result), result.block_size, SYSTEM * block_size * (prefixes - 1)
    for a, b in zip(old, new, strict=True):
        assert b["input_tokens"] == pytest.approx((a["input_tokens"] + added) * prompts, abs=0.5)
        assert len(b["block_ids"]) == -(-b["input_tokens"] // size)
    for (a, b), (c, d) in zip(itertools.combinations(old, 2), itertools.combinations(new, 2), strict=True):
        wanted = shared(a, b) and (shared(a, b) * block_size + added) * prompts
        is_last = shared(c, d) + 1 == min(len(c["block_ids"]), len(d["block_ids"]))
        assert abs(shared(c, d) * size - wanted) <= (size if is_last else size / 2)


def test_unknown_empty_and_unlisted_stay_so():
    lists, lengths = [None, [], [1], [1], [1, 2]], [40, 0, 20, 20, None]
    rows = [
        {"at": 0, "block_ids": i, "input_tokens": n, "output_tokens": n}
        for i, n in zip(lists, lengths, strict=True)
    ]
    new = rows_of(trace_of(rows, block_size=16).reshape(prompts=4, outputs=0.001))
    assert [(row["input_tokens"], row["output_tokens"]) for row in new] == [
        (160, 1),
        (0, 0),
        (80, 1),
        (80, 1),
        (None, None),
    ]
    assert [row["block_ids"] for row in new[:2]] == [None, []]
    assert (len(new[2]["block_ids"]), shared(new[2], new[3]), len(new[4]["block_ids"])) == (5, 4, 8)


def test_limits_drop_whole_sessions_after_scaling():
    trace = chat()
    fits = {s: n for s, n in shapes(trace).items() if all(turn[1] <= 600 and turn[2] >= 5 for turn in s)}
    assert 0 < len(fits) < 200 and shapes(trace.reshape(max_input=600, min_output=5)) == fits
    assert len(shapes(trace.reshape(prompts=2, max_input=1200, min_output=5))) == len(fits)


def test_a_mix_keeps_each_part():
    a = chat(50, name="a")
    rows = [
        {**row, "at": row["arrival"] - START, "input_tokens": row["input_tokens"] * 4}
        for row in rows_of(chat(30, 1))
    ]
    b = trace_of(rows, block_size=64, name="b", relative_clock=True, synthetic=True)
    both = a.mix(b)
    assert (both.block_size, both.synthetic, both.relative_clock) == (16, True, False)
    assert shapes(both) == shapes(a) + shapes(b)
    assert rows_of(both)[0]["arrival"] == rows_of(both)[1]["arrival"] == rows_of(a)[0]["arrival"]
    hits = dict(analysis.reuse(both, "part").select("part", "prefix_hit_tokens").iter_rows())
    assert hits == {"a": totals(a)["prefix_hit_tokens"], "b": totals(b)["prefix_hit_tokens"]}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        *((lambda t, x=x: t.reshape(users=x), "Give a factor") for x in (0, -1, np.nan, np.inf, "2", True)),
        (lambda t: t.reshape(max_input=1.5), "whole number"),
        (lambda t: t.reshape(users=1e6), "limits are"),
        (lambda t: t.reshape(prompts=1e6), "limits are"),
        (lambda t: t.reshape(speed=1e-6).reshape(speed=1e-6), "centuries"),
        (lambda t: t.reshape(max_input=1), "No whole session"),
        (lambda t: t.reshape(shift_s=5), "above 1"),
        (lambda t: t.reshape(prefixes=2, common=999), "nothing to scale"),
        (lambda t: t.select(model="none").reshape(users=2), "no request"),
        (lambda t: t.mix("other.jsonl"), "traceio.read"),
        (lambda t: t.mix(trace_of([{"at": 0}], timed=False)), "one clock"),
        (lambda t: trace_of([{"at": 0}], timed=False).reshape(speed=2), "no times"),
        (lambda t: trace_of([{"at": 0}]).reshape(prefixes=2), "no block ids"),
        (lambda t: trace_of([{"at": 0, "body": "{}"}]).reshape(users=2), "bucketize"),
    ],
)
def test_refusals(call, said):
    with pytest.raises(TraceError, match=said):
        call(chat(30))


def command(*args):
    with pytest.raises(SystemExit) as stop:
        run_command(main, list(map(str, args)))
    return stop.value.code


def test_the_mark_goes_wherever_the_rows_go(tmp_path, capsys):
    source, out = tmp_path / "chat.parquet", tmp_path / "more.parquet"
    traceio.convert(chat(20), source)
    assert command("reshape", source, "-o", out) == 2
    assert command("reshape", source, "--mix", source, "-o", source) == 2
    assert command("reshape", source, "-o", out, "--users", 2, "--speed", 3, "--json") == 0
    trace = traceio.read(out)
    assert json.loads(capsys.readouterr().out)["derived"] == list(trace.derived)
    assert trace.derived[::2] == ("from chat.parquet", "speed x3")
    assert traceio.read([out, source]).derived == trace.select(sample=0.5).derived == trace.derived
    published = traceio.publish(trace, tmp_path / "public", name="x", license="mit")
    assert traceio.read(trace.to_pandas()).derived and traceio.read(published).derived
    assert not traceio.read(source).derived and "derived" in (published / "README.md").read_text()

    tracesim.simulate(trace, profile="h100-qwen3-8b", out=tmp_path / "run")
    tracesim.plan(trace, profile="h100-qwen3-8b", slo="ttft_p99=2s", out=tmp_path / "plan")
    tracesim.sweep(trace, profile="h100-qwen3-8b", speeds=[1, 2], out=tmp_path / "sweep")
    analysis.report(trace, tmp_path / "report.html")
    pages = [
        tmp_path / "report.html",
        *(next((tmp_path / name).glob("*.html")) for name in ("run", "plan", "sweep")),
    ]
    texts = [repr(trace), trace._repr_html_(), str(analysis.tokens(trace)), *map(Path.read_text, pages)]
    assert [n for n, text in enumerate(texts) if "users x2" not in text] == []
