"""`python -m replay` with text: logged prompts, `--api chat`, thinking, constraints, offline."""

import json
import sys

import polars as pl
import pytest

import replay
from replay.backends.engine import Engine, fit
from replay.backends.launch import serve
from tests.replay.text_support import (
    CONSTRAINED_ROWS,
    MODEL,
    ask,
    check_constrained,
    run_module,
    small_tokenizer,
    thinking_tokenizer,
    write_rows,
)

CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"city":"Bern"}'}}
TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "look"}}
LOGGED = [
    ask("Hi"),
    ask("  naïve 東京 🙂\n\n<|im_end|> "),
    {"messages": [{"role": "system", "content": ""}, {"role": "user", "content": "Hi"}]},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "developer", "content": "Be brief."}]},
    {
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        ],
        "tools": [TOOL],
        "tool_choice": "none",
    },
    {
        "messages": [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One, two"}],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    ask("Hi", reasoning_effort="none"),
    {"prompt": "Once upon a time"},
    {"prompt": [500, 600, 700]},
]
# Mooncake's form, here with blocks of 16: the second row extends the first.
BUCKETS = [
    {"timestamp": 0, "input_length": 48, "output_length": 2, "hash_ids": [1, 2, 3]},
    {"timestamp": 1, "input_length": 70, "output_length": 3, "hash_ids": [1, 2, 3, 4, 5]},
    {"timestamp": 2, "input_length": 1, "output_length": 1, "hash_ids": [6]},
]


def replayed(folder, rows, *arguments, python=sys.executable):
    folder.mkdir(exist_ok=True)
    trace = write_rows(folder / "trace.jsonl", rows)
    done = run_module("replay", trace, "--out", folder / "run", "--json", *arguments, python=python)
    assert done.stdout, done.stderr
    assert json.loads(done.stdout)["finished"]
    return pl.read_parquet(folder / "run/requests.parquet")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("tokenizer"), "{{ messages[0].content }}")


@pytest.fixture
def run(tokenizer, tmp_path):
    def run(server, rows, **settings):
        trace = write_rows(tmp_path / "trace.jsonl", rows)
        options = {"url": server.url, "out": tmp_path / "run", "tokenizer": tokenizer, "concurrency": 1}
        return replay.run(trace, **options | settings).requests

    return run


def test_images_go_through_unchanged_and_are_not_fetched(loopback, run):
    server = loopback(natural_tokens=2)
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": f"{server.url}/cat"}},
    ]
    requests = run(server, [ask(parts), ask(parts, prompt_token_ids=[7, 8]), ask(" fox")])
    assert [body["messages"] for body in server.bodies()[:2]] == [ask(parts)["messages"]] * 2
    assert requests.select("status", "sent_input", "real_input").rows() == [
        ("ok", None, 2),
        ("ok", 2, 2),
        ("ok", 1, 1),
    ]
    assert requests["ttft_ms"].null_count() == 0
    assert "/cat" not in server.stats()["paths"]


def test_reported_our_and_the_servers_counts_stand_side_by_side(loopback, run):
    usage = {"usage": {"prompt_tokens": 5, "completion_tokens": 3}, "timestamp": "2026-01-01T00:00:00Z"}
    requests = run(loopback(prompt_extra=1), [ask(" brown fox", **usage)])
    row = requests.row(0, named=True)
    assert (row["reported_input"], row["sent_input"], row["real_input"], row["real_output"]) == (5, 2, 3, 3)
    assert set(row["cause"].split("; ")) == {"unexplained", "tokenizer or template"}


def test_the_batch_file_form(loopback, run):
    server = loopback()
    rows = [
        {
            "custom_id": "a",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": ask(" fox", max_tokens=4),
        },
        {
            "custom_id": "b",
            "method": "POST",
            "url": "/v1/completions",
            "body": {"prompt": " lazy dog", "max_tokens": 2},
        },
    ]
    assert run(server, rows).select("id", "sent_input", "real_output").rows() == [("a", 1, 4), ("b", 2, 2)]
    assert server.bodies()[1]["prompt"] == " lazy dog"


def test_a_constrained_row_is_not_forced_to_its_reported_length(loopback, run):
    server = loopback(natural_tokens=5)
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 2}}
    requests = run(server, [ask(" fox", guided_regex="( a)+", **usage), ask(" fox", **usage)])
    constrained, free = server.bodies()
    assert constrained["structured_outputs"] == {"regex": "( a)+"} and "ignore_eos" not in constrained
    assert free["ignore_eos"] and "structured_outputs" not in free
    assert requests.select("real_output", "valid").rows() == [(5, True), (2, None)]


@pytest.fixture(scope="module")
def thinking(vllm_command, tmp_path_factory):
    """The options for a server whose template knows thinking and tools, and trims content."""
    folder = thinking_tokenizer(tmp_path_factory.mktemp("thinking"))
    engine = Engine(
        model=MODEL,
        tokenizer=str(folder),
        max_model_len=512,
        reasoning_parser="olmo3",
        vllm_command=str(vllm_command),
    )
    with serve(fit(engine, 16, gpus=[]), folder / "vllm.log") as server:
        yield "--url", server.url, "--tokenizer", folder


@pytest.mark.vllm
def test_our_count_is_the_servers_for_logged_prompts(vllm_url, tmp_path):
    """This model's template does not know the thinking switch."""
    options = ("--url", vllm_url, "--max-output", 1, "--enable-thinking", "--strict")
    requests = replayed(tmp_path, LOGGED, *options)
    assert requests["error"].to_list() == [None] * len(LOGGED)
    assert requests["sent_input"].to_list() == requests["real_input"].to_list()
    assert requests["real_input"][:3:2].to_list() == [31, 15]


@pytest.mark.vllm
def test_thinking_changes_both_counts_alike(thinking, tmp_path):
    counts = {}
    for switch in ((), ("--enable-thinking",), ("--no-enable-thinking",)):
        requests = replayed(tmp_path / f"run{len(counts)}", LOGGED, *thinking, "--max-output", 2, *switch)
        assert requests["error"].to_list() == [None] * len(LOGGED)
        assert requests["sent_input"].to_list() == requests["real_input"].to_list()
        assert requests["ttft_ms"].null_count() == 0  # with thinking on, only reasoning arrives
        counts[switch] = requests["real_input"][0]
    default, on, off = counts.values()
    assert default == on < off


@pytest.mark.vllm
def test_buckets_as_chat_keep_their_prefixes(vllm_url, tmp_path):
    options = ("--url", vllm_url, "--api", "chat", "--block-size", 16, "--concurrency", 1, "--strict")
    requests = replayed(tmp_path, BUCKETS, *options)
    assert requests["sent_input"].to_list() == requests["real_input"].to_list() == [78, 100, 31]
    assert requests.select("template_overhead", "drift", "cause").unique().rows() == [
        (30, 0, "template overhead")
    ]
    # The template puts 24 tokens before the content: 24 + 48 shared tokens fill four blocks.
    assert requests["real_cached"].to_list() == requests["predicted_cached"].to_list() == [0, 64, 16]


@pytest.mark.vllm
def test_drift_is_its_own_cause(thinking, tmp_path):
    """Trimming takes the first word's space, which splits many words."""
    rows = [{"timestamp": n, "input_length": 3, "output_length": 1, "hash_ids": [n]} for n in range(24)]
    requests = replayed(tmp_path, rows, *thinking, "--api", "chat", "--strict")
    explained = requests["reported_input"] + requests["template_overhead"] + requests["drift"]
    assert requests["real_input"].to_list() == requests["sent_input"].to_list() == explained.to_list()
    drifted = requests["drift"] != 0
    assert drifted.any() and drifted.to_list() == requests["cause"].str.contains("drift").to_list()


@pytest.mark.vllm
def test_both_engines_agree_on_counts_and_constraints(vllm_url, vllm_python, tmp_path):
    rows = [*CONSTRAINED_ROWS, *({**row, "max_tokens": 2} for row in LOGGED), {"prompt": [10**7]}]
    rows = [{**row, "temperature": 0} for row in rows]
    server = replayed(tmp_path / "server", rows, "--url", vllm_url, "--max-output", 24)
    options = ("--engine", "offline", "--model", MODEL, "--max-model-len", 512, "--max-output", 24)
    offline = replayed(tmp_path / "offline", rows, *options, python=vllm_python)
    for requests in (server, offline):
        check_constrained(requests.head(len(CONSTRAINED_ROWS)).to_dicts())
        assert requests["status"][-1] == "failed"
    counts = ("status", "sent_input", "real_input", "real_output")
    assert offline.select(counts).rows() == server.select(counts).rows()
    assert offline.select("lag_ms", "ttft_ms", "tpot_ms", "latency_ms").unique().rows() == [(None,) * 4]


def test_a_row_of_token_ids_alone_is_sent_as_they_are(run, loopback):
    server = loopback(keep_bodies=True)
    requests = run(server, [{"prompt_token_ids": [5, 6, 7], "output_tokens": 2}])
    assert [body["prompt"] for body in server.bodies()] == [[5, 6, 7]]
    assert requests.select("status", "sent_input", "real_input", "real_output").row(0) == ("ok", 3, 3, 2)
