"""Selection, the seeded sample, and how a trace shows itself."""

import random
from collections import Counter
from datetime import datetime

import polars as pl
import pytest

import traceio
from tests.traceio.reader_rows import mooncake, swiss, write
from traceio.common import display

KEY = "sk-" + "a1B2" * 6


def rows_of(trace):
    return trace.requests.collect()["source_row"].to_list()


@pytest.fixture
def trace(tmp_path):
    rows = [swiss(n, model="ab"[n % 2], status="ERROR" if n == 4 else "DEFAULT") for n in range(10)]
    return traceio.read(write(tmp_path / "t.jsonl", rows + rows))


def conversations(system_prompt, count=300, turns=5):
    rows = [
        (conversation, [*system_prompt, *range(100 * conversation + 100, 100 * conversation + 101 + turn)])
        for conversation in range(count)
        for turn in range(turns)
    ]
    random.Random(0).shuffle(rows)
    frame = pl.DataFrame(rows, schema=["model", "block_ids"], orient="row").with_row_index("arrival")
    return traceio.read(frame, time_unit="s", block_size=16)


def test_conditions(trace):
    assert rows_of(trace.select(model="b")) == [1, 3, 5, 7, 9]
    assert rows_of(trace.select(model=["a", "b"], status="failed")) == [4]
    window = trace.select(
        since="2025-08-21T16:00:02.590+02:00", until=datetime(2025, 8, 21, 14, 0, 4, 590000)
    )
    assert (rows_of(window), window.left_out, trace.left_out) == ([2, 3], 8, 0)
    assert rows_of(trace.select(since="2025-08-21T14:00:08.590000001Z")) == [9]
    assert len({trace.fingerprint, window.fingerprint, trace.select(model="a").fingerprint}) == 3


def test_a_relative_clock_takes_seconds(tmp_path):
    trace = traceio.read(write(tmp_path / "m.jsonl", [mooncake(n) for n in range(5)]))
    assert rows_of(trace.select(since=1, until="3")) == [1, 2]
    with pytest.raises(traceio.TraceError, match="Give seconds"):
        trace.select(since="2025-08-21")


@pytest.mark.parametrize(
    "options",
    [
        {"since": 5},
        {"until": "soon"},
        {"since": "2025-08-22", "until": "2025-08-21"},
        {"status": "fine"},
        *({"sample": share} for share in (0, -1, 1.5, float("nan"), float("inf"))),
    ],
)
def test_bad_conditions(trace, options):
    with pytest.raises(traceio.TraceError):
        trace.select(**options)


def test_duplicates_follow_their_first_copy_into_a_selection(trace):
    sample = trace.select(model="a", sample=3)
    assert len(rows_of(sample)) == 3
    assert sorted(rows_of(sample.with_duplicates())) == rows_of(sample) + [n + 10 for n in rows_of(sample)]


@pytest.mark.parametrize("system_prompt", [[], [0], list(range(70))])
@pytest.mark.parametrize("share", [0.02, 0.5])
def test_the_sample_takes_whole_conversations_and_the_asked_share(system_prompt, share):
    sample = conversations(system_prompt).select(sample=share, seed=3)
    assert set(Counter(sample.requests.collect()["model"]).values()) == {5}
    assert sample.num_requests == pytest.approx(1500 * share, abs=3)


def test_identical_prompts_are_sampled_singly(tmp_path):
    trace = traceio.read(write(tmp_path / "m.jsonl", [mooncake(n, hash_ids=[1, 2, 3]) for n in range(200)]))
    assert trace.select(sample=0.1).num_requests == 20


def test_a_seed_always_gives_these_rows(trace):
    assert rows_of(trace.select(sample=0.3, seed=1)) == [1, 4, 5]
    assert rows_of(trace.select(sample=0.3, seed=2)) == [3, 5, 6]
    assert rows_of(conversations([0], count=20, turns=2).select(sample=4, seed=1)) == [6, 17, 31, 34]


def test_the_sample_of_mooncake_has_the_asked_share(real_traces):
    trace = traceio.read(real_traces / "mooncake/conversation_trace.jsonl")
    assert trace.select(sample=0.1).num_requests == pytest.approx(1203, rel=0.05)


def test_the_notebook_view_escapes_and_masks(tmp_path):
    rows = [swiss(0, model="<script>x</script>"), swiss(1, model=KEY), swiss(2, status="ERROR")]
    page = traceio.read(write(tmp_path / "<i>.jsonl", rows)).select(status="ok")._repr_html_()
    assert "&lt;script&gt;" in page
    assert "status ok: 1 left out" in page
    assert not any(text in page for text in ("<script>", "<i>", KEY))


@pytest.mark.parametrize(
    "name", [KEY, "hf_" + "x" * 34, "0f3a9c" * 6, "123e4567-e89b-12d3-a456-426614174000"]
)
def test_keys_are_masked(name):
    assert display.mask_model(name).startswith("(masked key")
    assert display.mask_model(name) != display.mask_model(name + "0")


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen3-Next-80B-A3B-Thinking",
        "[ANY_AVAILBLE_MODEL]",
        "mask-language-model-large",
        "a/LongCamelCaseModelName70B",
    ],
)
def test_names_are_not(name):
    assert display.mask_model(name) == name


def test_a_terminal_gets_no_control_codes(capsys):
    display.print_table(pl.DataFrame({"model": ["\x1b[2J[bold]"], "n": [1234]}))
    assert capsys.readouterr().out.splitlines()[2].split() == ["\\x1b[2J[bold]", "1,234"]


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_progress(capsys, monkeypatch, terminal):
    with display.progress("Quick", 2) as advance:
        advance(1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(display, "_BAR_DELAY_S", 0)
    monkeypatch.setattr(display, "_LOG_INTERVAL_S", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with display.progress("Reading [a]", 2) as advance:
        advance(1)
    assert "1 of 2 rows" in capsys.readouterr().err


def test_batches_give_every_row_once_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("traceio.trace._STRETCH_ROWS", 3)
    trace = traceio.read(write(tmp_path / "m.jsonl", [mooncake(n * 7 % 5) for n in range(23)]))
    assert pl.concat(trace.batches(["source_row"]))["source_row"].to_list() == rows_of(trace)
    assert list(trace.select(status="failed").batches()) == []


def test_an_unclear_time_is_not_answered_with_a_read_option(trace):
    with pytest.raises(
        traceio.TraceError, match=r"^until '01/02/2025' may have the day or the month first\.$"
    ):
        trace.select(until="01/02/2025")
