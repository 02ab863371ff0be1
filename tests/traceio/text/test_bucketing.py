import json
import random

import polars as pl
import pytest
import tokenizers

import analysis
import replay
import traceio
import tracesim
from _datasys_trace_cli import _Verbs
from tests.replay.text_support import CORPUS, ask, small_tokenizer, write_rows
from traceio import TraceError
from traceio.cli.commandline import run_command
from traceio.text import bucketing
from tracesim.profile import Covered, FitError, Fitted, Profile, ServerLimits, StepTime

IMAGE = [{"type": "text", "text": "fox"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
CUT = "the ... (litellm_truncated skipped 900 chars. Truncation is a DB storage safeguard.) ... dog"
PROFILE = Profile(
    model="made-up",
    limits=ServerLimits(16, kv_blocks=1000, max_model_len=2048, max_num_seqs=8, max_num_batched_tokens=2048),
    step_time=StepTime({1: 5.0, 2048: 100.0}, **dict.fromkeys(StepTime.__struct_fields__[1:], 0.0)),
    covered=Covered(8, 2048, 16_000, 2048),
    fit=Fitted(1, 1, FitError(0, 0, 0)),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def encode(folder):
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: plain.encode(text).ids


@pytest.fixture
def bucketed(tmp_path, folder):
    def bucketed(rows, **options):
        log = write_rows(tmp_path / "log.jsonl", rows)
        return traceio.bucketize(log, tmp_path / "out.parquet", **{"tokenizer": folder} | options)

    return bucketed


def column(trace, name):
    return trace.requests.collect()[name].to_list()


def numbered(prompts, size):
    """The plain way: a number for each distinct run of tokens, in order of first use."""
    numbers = {}
    blocks = ([tuple(ids[at : at + size]) for at in range(0, len(ids), size)] for ids in prompts)
    return [[numbers.setdefault(block, len(numbers)) for block in prompt] for prompt in blocks]


def conversations(count):
    chance, words = random.Random(0), CORPUS.split()
    starts = [" ".join(chance.choices(words, k=40)) for _ in range(3)]
    texts = (
        " ".join([chance.choice(starts), *chance.choices(words, k=chance.randrange(30))])
        for _ in range(count)
    )
    return [
        ask(text, timestamp=f"2025-08-01T00:00:{n % 7:02}Z", completion_tokens=2)
        for n, text in enumerate(texts)
    ]


def test_ids_stand_for_a_blocks_own_tokens_and_a_partial_block_has_its_own(bucketed):
    prompts = [[1, 2, 3, 4, 5], [3, 4, 1, 2, 5, 0], [5], [2, 1]]
    trace = bucketed([{"prompt": ids} for ids in prompts], tokenizer=None, cache_block_size=2)
    assert column(trace, "block_ids") == [[0, 1, 2], [1, 0, 3], [2], [4]]
    assert column(trace, "token_count") == column(trace, "input_tokens") == [5, 6, 1, 2]
    assert trace.block_size == 2


def test_messages_prompts_and_token_ids_give_the_same_ids_for_the_same_tokens(bucketed, encode):
    tools = [{"type": "function", "function": {"name": "fox"}}]
    chat = "<|im_start|>user\nthe lazy dog<|im_end|>\n<|im_start|>assistant\n<think>"
    listed = '[{"type": "function", "function": {"name": "fox", "description": null, "parameters": null}}]'
    rows = [ask("the lazy dog"), {"prompt": chat}, {"prompt_token_ids": encode(chat)}]
    trace = bucketed([*rows, ask("the lazy dog", tools=tools)], cache_block_size=4)
    with_tools = encode(f"<|im_start|>system\n{listed}<|im_end|>\n{chat}")
    assert column(trace, "block_ids") == numbered([encode(chat)] * 3 + [with_tools], 4)
    assert column(bucketed(rows[:1], thinking=False), "token_count") == [len(encode(chat + "\n</think> "))]


def test_pieces_and_windows_change_nothing(bucketed, encode, monkeypatch):
    monkeypatch.setattr(bucketing, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(bucketing, "_WINDOW_ROWS", (2, 11))
    rows = [
        {"prompt": row["messages"][0]["content"], "timestamp": row["timestamp"]} for row in conversations(60)
    ]
    in_order = sorted(rows, key=lambda row: row["timestamp"])
    assert column(bucketed(rows), "block_ids") == numbered([encode(row["prompt"]) for row in in_order], 16)


def test_a_tokenizers_own_truncation_and_padding_are_ignored(bucketed, encode, tmp_path):
    file = str(small_tokenizer(tmp_path / "cutting") / "tokenizer.json")
    cutting = tokenizers.Tokenizer.from_file(file)
    cutting.enable_truncation(5)
    cutting.enable_padding()
    cutting.save(file)
    trace = bucketed([{"prompt": CORPUS}, {"prompt": "a"}], tokenizer=file)
    assert column(trace, "token_count") == [len(encode(CORPUS)), 1]


def test_a_cache_salt_keeps_prefixes_apart(bucketed):
    rows = [{"prompt": [1, 2], "cache_salt": salt} for salt in (None, "a", "b", "a")]
    assert column(bucketed(rows, cache_block_size=1), "block_ids") == [[0, 1], [2, 1], [3, 1], [2, 1]]


def test_what_the_log_does_not_show_is_counted_and_not_guessed(bucketed, capsys):
    rows = [
        ask(IMAGE, prompt_tokens=900, prompt_token_ids=[1, 2]),
        ask(CUT),
        ask("redacted-by-litellm"),
        {"messages": "<truncated due to size exceeding limit>"},
        ask("fox", prompt_tokens=5000),
        {"prompt": ["a", "b"]},
        {"prompt": [-1]},
        ask("fox", tools=[{"name": "fox"}]),
        ask(CUT, prompt_token_ids=[1, 2], prompt_tokens=2),
        {"prompt": [1, 2], "prompt_tokens": 5},
    ]
    trace = bucketed(rows)
    assert column(trace, "block_ids") == [None] * 8 + [[0], [0]]
    assert column(trace, "input_tokens") == [900, None, None, None, 5000, None, None, None, 2, 5]
    assert trace.quality.coerced["block_ids"] == {
        "an image or another part that is not text": 1,
        "cut or redacted text": 3,
        "under half the logged length": 1,
        "not a valid request": 2,
        "refused by the chat template": 1,
    }
    told = capsys.readouterr().err
    assert "8 requests got no block ids" in told and "in 1 of 2 requests. The others differ by -3" in told


def test_a_recorded_answer_gives_the_output_length_that_the_log_lacks(bucketed, encode, capsys):
    rows = [ask("fox", completion=CORPUS), ask("fox", completion=CORPUS, completion_tokens=3)]
    trace = bucketed([*rows, ask("fox", completion=CUT)])
    assert column(trace, "output_tokens") == [len(encode(CORPUS)), 3, None]
    assert column(trace, "block_ids") == [column(trace, "block_ids")[0]] * 3
    assert "no output length for 1 request" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"max_output": 5}])
def test_rows_with_no_output_length_run_as_they_do_with_their_text(
    bucketed, folder, tmp_path, loopback, options
):
    rows = [ask(CORPUS, max_tokens=7), ask(CORPUS, max_tokens=9, prompt_tokens=30), ask("fox")]
    sources = bucketed(rows), traceio.read(tmp_path / "log.jsonl")
    options, url = options | {"tokenizer": folder}, loopback().url
    for name, run, target in (
        ("sim", tracesim.simulate, {"profile": PROFILE}),
        ("real", replay.run, {"url": url}),
    ):
        ids, text = (
            run(trace, out=tmp_path / f"{name}{n}", **target, **options) for n, trace in enumerate(sources)
        )
        same = ["status", "sent_input", "requested_output"]
        assert ids.requests[same].equals(text.requests[same])
        assert ids.requests["status"].to_list()[:2] == ["ok", "ok"]
        assert ids.summary["plan"]["forced"] == text.summary["plan"]["forced"] == 0


def test_extra_body_counts_as_a_part_of_the_request(bucketed):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    plain, direct, extra = column(
        bucketed([ask("a"), ask("a", **off), ask("a", extra_body=off)]), "token_count"
    )
    assert plain < direct == extra


def test_a_system_text_beside_the_messages_comes_first(bucketed):
    inside = {"messages": [{"role": "system", "content": "be brief"}, *ask("a")["messages"]]}
    beside = [ask("a", system=system) for system in ("be brief", [{"type": "text", "text": "be brief"}])]
    plain, labelled, *ruled = column(
        bucketed([ask("a"), ask("a", system="billing"), inside, *beside]), "block_ids"
    )
    assert plain == labelled != ruled[0] == ruled[1] == ruled[2]


def test_no_text_is_written_and_every_other_column_stays(tmp_path, folder):
    facts = {
        "id": "a",
        "timestamp": "2025-08-01T00:00:00.123456789Z",
        "model": "m",
        "session": "s",
        "user": "u",
    }
    facts |= {
        "prompt_tokens": 30,
        "completion_tokens": 3,
        "model_parameters": {"top_p": 0.5, "stop": "SECRET"},
    }
    rows = [ask("SECRET", **facts), ask("x", **facts | {"id": "b", "prompt_tokens": "SECRET"})]
    log = traceio.read(write_rows(tmp_path / "log.jsonl", rows), skip_bad=True)
    assert "SECRET" in str(log.quality.bad_rows)
    trace = traceio.bucketize(log, out := tmp_path / "out.parquet", tokenizer=folder)
    assert "SECRET" not in str([pl.read_parquet(out).rows(), pl.read_parquet_metadata(out)])
    rest = pl.exclude("body", "block_ids", "token_count", "id_scope", "source_format")
    assert trace.requests.select(rest).collect().equals(log.requests.select(rest).collect())
    assert (column(trace, "session"), column(trace, "top_p"), trace.quality.skipped) == (["s"], [0.5], 1)


def test_ids_match_across_the_files_of_one_call_and_not_across_calls(tmp_path):
    logs = [write_rows(tmp_path / f"{n}.jsonl", [{"prompt": [7] * 16, "id": n}]) for n in "ab"]
    together = traceio.bucketize(logs, tmp_path / "both.parquet")
    apart = [traceio.bucketize(log, log.with_suffix(".parquet")).files[0] for log in logs]
    hits = [analysis.reuse(trace)["prefix_hits"][0] for trace in (together, traceio.read(apart))]
    assert hits == [1, 0]


def test_reuse_on_a_log_with_text_names_the_command(tmp_path):
    with pytest.raises(TraceError, match="datasys-trace bucketize"):
        analysis.reuse(traceio.read(write_rows(tmp_path / "log.jsonl", [ask("fox")])))


def test_a_row_with_ids_and_no_prompt_keeps_them_in_a_scope_of_their_own(tmp_path):
    rows = [{"arrival": 1, "input_tokens": 4, "block_ids": [0]}, {"arrival": 2, "prompt": [1, 2, 3, 4]}]
    log = traceio.read(write_rows(tmp_path / "log.jsonl", rows), format="table", block_size=4, time_unit="s")
    with pytest.raises(TraceError, match="Give --cache-block-size 4"):
        traceio.bucketize(log, tmp_path / "out.parquet")
    trace = traceio.bucketize(log, tmp_path / "out.parquet", cache_block_size=4)
    assert column(trace, "block_ids") == [[0], [0]] and len(set(column(trace, "id_scope"))) == 2


def test_a_simulation_of_the_ids_equals_that_of_the_text(bucketed, folder, tmp_path):
    trace, columns = bucketed(conversations(30)), ["sent_input", "predicted_cached", "ttft_ms"]
    of_ids = tracesim.simulate(trace, profile=PROFILE, out=tmp_path / "ids")
    of_text = tracesim.simulate(
        tmp_path / "log.jsonl", profile=PROFILE, out=tmp_path / "text", tokenizer=str(folder)
    )
    assert of_ids.requests[columns].equals(of_text.requests[columns])
    assert of_ids.requests["predicted_cached"].sum() > 0


def test_a_replay_sends_the_lengths_of_the_text(bucketed, folder, tmp_path, loopback):
    trace = bucketed(conversations(8))
    run = replay.run(trace, url=loopback().url, out=tmp_path / "run", tokenizer=str(folder), concurrency=1)
    assert run.requests["real_input"].to_list() == column(trace, "token_count")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([ask("a")], {"tokenizer": None}, "Give --tokenizer"),
        ([ask("a")], {"tokenizer": "/no/such/folder"}, "can be loaded.*no such file or folder"),
        ([ask("a")], {"cache_block_size": 0}, "from 1 to 65,536 tokens, not 0"),
        ([ask(IMAGE)], {}, "not text: 1. The first has the id 0"),
        ([{"timestamp": "2025-08-01T00:00:00Z", "prompt_tokens": 5}], {}, "no prompt: 1"),
    ],
)
def test_a_refusal_leaves_the_old_output(bucketed, tmp_path, rows, options, message):
    (out := tmp_path / "out.parquet").write_text("old")
    with pytest.raises(TraceError, match=message):
        bucketed(rows, **options)
    assert out.read_text() == "old"


def test_the_command(tmp_path, folder, encode, capsys):
    log = write_rows(tmp_path / "log.jsonl", [{"prompt": CORPUS}, ask(IMAGE)])
    words = ["bucketize", log, "--tokenizer", folder, "--cache-block-size", 8, "--json", "-o"]
    for out, status in ((log, 2), (tmp_path / "out.parquet", 0)):
        with pytest.raises(SystemExit) as end:
            run_command(_Verbs(), list(map(str, [*words, out])))
        assert end.value.code == status
    assert json.loads(capsys.readouterr().out) == {
        "out": str(out),
        "block_size": 8,
        "requests": 2,
        "with_block_ids": 1,
        "tokens": len(encode(CORPUS)),
        "without_block_ids": {"an image or another part that is not text": 1},
    }
