"""Batch generation against the loopback server."""

import datetime
import gzip
import json
import os
import shlex
import signal
import subprocess
import time
from pkgutil import resolve_name

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.backends.engine import Engine
from replay.generate import answers, asking, generate, output
from replay.generate.card import card, command_line
from replay.generate.command import main
from replay.generate.settings import GenerationSettings
from replay.generate.text_source import TextSource
from tests.replay.text_support import (
    NO_NETWORK,
    ROOT,
    ask,
    load,
    module_command,
    run_module,
    small_tokenizer,
    write_rows,
)
from traceio.common.errors import TraceError


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch, tmp_path):
    monkeypatch.setattr(asking, "FIRST_WAIT_S", 0.02)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def server(loopback):
    return loopback(natural_tokens=2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def numbered(tmp_path):
    """Row n has n + 1 words, so the server's count tells which row an answer belongs to."""
    return lambda rows: write_rows(tmp_path / "rows.jsonl", [ask("w " * (n + 1), n=n) for n in range(rows)])


def outputs(out, field):
    return [row[field] for row in load(out)["outputs"]]


def test_defaults_reach_the_server(server, numbered, out):
    generate(numbered(1), out, url=server.url)
    assert server.bodies() == [
        {
            "model": "loopback",
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0.7,
            "top_p": 0.8,
            "top_k": 20,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "max_tokens": 16384,
            "messages": [{"role": "user", "content": "w "}],
            "chat_template_kwargs": {"enable_thinking": False},
        }
    ]


def test_answers_that_end_out_of_order_stay_with_their_rows(loopback, numbered, out, monkeypatch):
    monkeypatch.setattr(output, "SHARD_BYTES", 1)
    server = loopback(natural_tokens=2, hold_until=256, script={0: {"ttft_s": 0.3}, 7: {"ttft_s": 0.2}})
    summary = generate(numbered(1100), out, url=server.url).summary
    rows = load(out)
    assert rows.column_names == ["messages", "n", "outputs"]
    assert list(rows["n"]) == list(range(1100))
    assert outputs(out, "prompt_tokens") == list(range(1, 1101))
    assert len(list(out.glob("data/*.parquet"))) == 3
    assert server.stats()["peak_open"] == 256
    assert summary["tokens"] == {"prompt": 1100 * 1101 // 2, "completion": 2200, "unreported_rows": 0}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_apart(loopback, numbered, out, field):
    server = loopback(natural_tokens=5, reasoning_tokens=3, reasoning_field=field)
    generate(numbered(1), out, url=server.url, thinking=True, output_column="reply")
    reply = load(out)[0]["reply"]
    assert (reply["reasoning_content"], reply["text"], reply["completion_tokens"]) == (" a a a", " a a", 5)
    assert server.bodies()[0]["chat_template_kwargs"] == {"enable_thinking": True}


def test_missing_usage_is_unknown(loopback, numbered, out):
    summary = generate(numbered(2), out, url=loopback(natural_tokens=2, usage=False).url).summary
    assert outputs(out, "completion_tokens") == [None, None]
    assert summary["tokens"]["unreported_rows"] == 2


def test_equal_prompts_get_their_own_seeds(server, tmp_path, out):
    generate(write_rows(tmp_path / "rows.jsonl", [ask("same")] * 3), out, url=server.url, seed=10)
    assert sorted(body["seed"] for body in server.bodies()) == [10, 11, 12]
    assert "is sampled with `seed`" in (out / "README.md").read_text()


def test_the_card_of_an_unseeded_run_claims_no_seed(server, numbered, out):
    generate(numbered(1), out, url=server.url)
    assert "is sampled with `seed`" not in (out / "README.md").read_text()


@pytest.mark.parametrize("name", ["ROWS.JSONL.GZ", "ROWS.JSON", "ROWS.JSON.GZ", "ROWS.CSV.GZ"])
def test_a_name_in_capitals_is_read_alike(server, tmp_path, out, name):
    texts = {"JSONL": '{"q": "a b"}\n', "JSON": '[\n{"q": "a b"}\n]', "CSV": "q\na b\n"}
    text = texts[name.split(".")[1]].encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("GZ") else text)
    rows = generate(tmp_path / name, out, url=server.url, prompt_column="q").summary["rows"]
    assert (rows["total"], rows["ok"]) == (1, 1)


def _csv(path, prompts):
    path.write_text("prompt,n\n" + "".join(f"{prompt},{n}\n" for n, prompt in enumerate(prompts)))


def _table(prompts):
    return pa.table({"prompt": prompts, "n": range(len(prompts))})


def _folder(path, prompts):
    path.mkdir()
    write_rows(path / "test.jsonl", [{"prompt": "the other split", "n": 9}])
    write_rows(path / "train.jsonl", _table(prompts).to_pylist())


WRITERS = {
    "rows.jsonl": lambda path, prompts: write_rows(path, _table(prompts).to_pylist()),
    "rows.json": lambda path, prompts: path.write_text(json.dumps(_table(prompts).to_pylist(), indent=1)),
    "rows.jsonl.gz": lambda path, prompts: path.write_bytes(
        gzip.compress(
            b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, _table(prompts).to_pylist())).encode()
        )
    ),
    "rows.csv": _csv,
    "rows.parquet": lambda path, prompts: pq.write_table(_table(prompts), path),
    "saved": lambda path, prompts: datasets.Dataset(_table(prompts)).save_to_disk(path),
    "folder": _folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_source(server, tmp_path, out, name):
    WRITERS[name](tmp_path / name, ["NA", "two words", "left out"])
    generate(tmp_path / name, out, url=server.url, prompt_column="prompt", max_samples=2, concurrency=1)
    assert [body["messages"] for body in server.bodies()] == [ask(p)["messages"] for p in ("NA", "two words")]
    numbers = ["0", "1"] if name == "rows.csv" else [0, 1]
    assert load(out).remove_columns("outputs").to_dict() == {"prompt": ["NA", "two words"], "n": numbers}


@pytest.mark.parametrize(("name", "separator"), [("rows[1].csv", ","), ("rows.tsv", "\t")])
def test_the_cells_of_a_table_stay_as_written(server, tmp_path, out, name, separator):
    text = "\ufeffprompt,zip,id\n1984,00501,9007199254740993\n1.50,02134,\n"
    (tmp_path / name).write_text(text.replace(",", separator), encoding="utf-8")
    generate(tmp_path / name, out, url=server.url, prompt_column="prompt")
    assert outputs(out, "status") == ["ok", "ok"]
    assert load(out).remove_columns("outputs").to_dict() == {
        "prompt": ["1984", "1.50"],
        "zip": ["00501", "02134"],
        "id": ["9007199254740993", None],
    }


BARE = ['"To be" is from?', '"Unfinished quote', "plain", 'Is a 5" disk big?']


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "prompt,topic\nWhy,sky,\nHow,ice,\n", ["Why", "How"]),
        ("folder/a.csv", "prompt,topic\nWhy,sky,\nHow,ice,\n", ["Why", "How"]),
        ("a.csv", "id,prompt\n1,Hello, you\n2,Why\n", [None, "Why"]),
        ("a.csv", ',prompt\r\n0,"two\r\nlines, ""quoted"""\r\n\r\n1,b', ['two\r\nlines, "quoted"', "b"]),
        ("a.csv", "Questions\nid;prompt\n1;Why, though\n", ["Why, though"]),
        ("a.tsv", "\n".join(["prompt", *BARE]), BARE),
        ("a.tsv", 'prompt\n"a\t""b"""\n', ['a\t"b"']),
    ],
)
def test_no_cell_moves_to_another_row_or_column(server, tmp_path, out, name, text, prompts):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(text.encode())
    generate(tmp_path / name.split("/")[0], out, url=server.url, prompt_column="prompt", concurrency=1)
    assert list(load(out)["prompt"]) == prompts
    assert [body["messages"][0]["content"] for body in server.bodies()] == list(filter(None, prompts))
    assert ["line 2: the row has 3 cells" in (error or "") for error in outputs(out, "error")] == [
        prompt is None for prompt in prompts
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'prompt\nfine\n"open\nnext\n', "line 3: the row is not CSV"),
        (b"prompt,prompt\na,b\n", "line 1: two columns are named 'prompt'"),
    ],
)
def test_a_table_that_cannot_be_read_for_certain_is_refused(server, tmp_path, out, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(TraceError, match=message):
        generate(tmp_path / "a.csv", out, url=server.url, prompt_column="prompt")
    assert server.bodies() == []


@pytest.mark.parametrize(
    "text",
    [
        'ID,Prompt\n1,"Why, though"\n',
        'id, prompt\n1, "Why, though"\n',
        'id,prompt \n1,"Why, though"\n',
        "Questions\nID;PROMPT\n1;Why, though\n",
        'Prompt,prompt\n1,"Why, though"\n',
    ],
)
def test_the_input_column_is_found_in_any_case_and_among_spaces(server, tmp_path, out, text):
    (tmp_path / "a.csv").write_text(text)
    generate(tmp_path / "a.csv", out, url=server.url, prompt_column="prompt")
    assert [body["messages"] for body in server.bodies()] == [ask("Why, though")["messages"]]


def test_numpy_numbers_are_settings_too(server, numbered, out):
    generate(numbered(1), out, url=server.url, temperature=np.float64(0.5), seed=np.int64(3))
    assert [(body["temperature"], body["seed"]) for body in server.bodies()] == [(0.5, 3)]


def test_a_split_is_chosen_or_the_others_are_listed(server, tmp_path, out):
    _folder(tmp_path / "folder", ["one"])
    with pytest.raises(TraceError, match=r"no split 'dev'.*train, test"):
        generate(tmp_path / "folder", out, url=server.url, prompt_column="prompt", split="dev")
    generate(tmp_path / "folder", out, url=server.url, prompt_column="prompt", split="test")
    assert list(load(out)["n"]) == [9]


def test_a_data_set_keeps_its_features_and_loses_arrows_padding(server, out):
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
    table = pa.table(
        {
            "messages": [[{"role": "user", "content": parts}]] * 2,
            "label": [0, 1],
            "day": [datetime.date(2024, 1, 2), None],
            "structured_outputs": [{"choice": ["a"]}, {"regex": "b"}],
        }
    )
    source = datasets.Dataset(table).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    source = source.select([1, 0])
    generate(source, out, url=server.url, concurrency=1)
    assert [body["messages"][0]["content"] for body in server.bodies()] == [parts, parts]
    assert [body["structured_outputs"] for body in server.bodies()] == [{"regex": "b"}, {"choice": ["a"]}]
    kept = load(out).remove_columns("outputs")
    assert (kept.features, kept.to_list()) == (source.features, source.to_list())


needs_json_type = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no JSON type")


@needs_json_type
def test_json_values_come_back_as_written(server, tmp_path, out):
    rows = [
        ask("a", day="2024-01-02", id=1, meta={"a": 1}, empty={}, nothing=None),
        ask([{"type": "text", "text": "b"}], day="2024-01-03", id="1", meta={"b": 2}, empty={}, nothing=None),
    ]
    generate(write_rows(tmp_path / "rows.jsonl", rows), out, url=server.url)
    assert [{key: row[key] for key in rows[0]} for row in load(out)] == rows


_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**65), 2**65)
    | st.floats(-1e9, 1e9)
    | st.text("a1", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@needs_json_type
@given(st.lists(_VALUES, min_size=1, max_size=3))
@settings(max_examples=300, deadline=None, derandomize=True)
def test_any_json_column_survives_parquet(tmp_path_factory, values):
    path = write_rows(tmp_path_factory.getbasetemp() / "values.jsonl", [{"v": value} for value in values])
    rows, sink = TextSource("values", [path], None, "v"), pa.BufferOutputStream()
    pq.write_table(next(rows.batches(["v"]))[0], sink)
    stored = pq.read_table(pa.BufferReader(sink.getvalue()))["v"].to_pylist()
    if isinstance(rows.features["v"], datasets.Json):
        stored = [None if text is None else json.loads(text) for text in stored]
    assert stored == values


def test_bad_rows_fail_alone(loopback, tmp_path, out):
    server = loopback(natural_tokens=2, when={"refuse me": {"status": 400, "message": "not this one"}})
    rows = [
        ask("fine"),
        '{"messages": [{"role": "us',
        {"messages": None},
        {"messages": "plain text"},
        {"messages": [{"content": "no role"}]},
        ask("refuse me"),
        ask("bad pattern", structured_outputs={"regex": "("}),
        ask("fine too"),
    ]
    summary = generate(write_rows(tmp_path / "rows.jsonl", rows), out, url=server.url).summary
    assert outputs(out, "status") == ["ok", *["failed"] * 6, "ok"]
    reasons = ["line 2", "nothing in", "--prompt-column", "with a role", "not this one", "does not compile"]
    for reason, error in zip(reasons, outputs(out, "error")[1:], strict=False):
        assert reason in error
    assert (summary["rows"]["failed"], server.stats()["requests"]) == (6, 3)


def test_rows_own_constraints_win_over_the_runs(loopback, tmp_path, out):
    server = loopback(natural_tokens=1, text="12-ab")
    rows = [ask("a"), ask("b", structured_outputs={"regex": r"(?P<n>\d+)-\w+"})]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    summary = generate(source, out, url=server.url, constraint={"choice": ["yes"]}).summary
    assert (outputs(out, "valid"), outputs(out, "captures")) == ([False, True], [None, '{"n":"12"}'])
    assert summary["rows"]["invalid"] == 1


def test_long_prompts_are_never_sent_and_others_get_what_is_left(loopback, tmp_path, out):
    folder = small_tokenizer(tmp_path / "tokenizer", template="{{ messages[0].content }}")
    server = loopback(max_model_len=50, tokenizer=str(folder / "tokenizer.json"))
    source = write_rows(tmp_path / "rows.jsonl", [ask(" fox" * words) for words in (10, 49, 50, 500)])
    summary = generate(
        source, out, url=server.url, engine=Engine(tokenizer=str(folder)), concurrency=1
    ).summary
    assert [body["max_tokens"] for body in server.bodies()] == [40, 1]
    assert outputs(out, "status") == ["ok", "ok", "skipped", "skipped"]
    assert (summary["rows"]["skipped"], summary["rows"]["incomplete"]) == (2, 2)
    assert "| Skipped, as too long | 2 |" in (out / "README.md").read_text()


def test_without_a_tokenizer_the_servers_refusal_decides(loopback, tmp_path, out):
    too_much = {"status": 400, "message": "This model's maximum context length is 50 tokens."}
    server = loopback(max_model_len=50, natural_tokens=2, script={0: too_much})
    source = write_rows(tmp_path / "rows.jsonl", [ask("fits with less output"), ask("w " * 60)])
    generate(source, out, url=server.url, engine=Engine(tokenizer=str(tmp_path / "none")), concurrency=1)
    assert outputs(out, "status") == ["ok", "skipped"]
    assert "max_tokens" not in server.bodies()[1]


def test_passing_faults_are_retried_ever_more_slowly(loopback, numbered, out):
    faults = [{"status": 429}, {"status": 503}, {"fault": "cut", "after": 1}, {"fault": "error", "after": 1}]
    server = loopback(natural_tokens=2, script=dict(enumerate([*faults, {"fault": "hang"}])))
    generate(numbered(1), out, url=server.url, timeout_s=1)
    assert outputs(out, "text") == [" a a"]
    times = server.arrivals()
    assert len(times) == 6
    assert all(times[n + 1] - times[n] >= 0.018 * 2**n for n in range(5))


def test_resume_repeats_only_the_failed_rows(loopback, numbered, out):
    server = loopback(natural_tokens=2, script={1: {"status": 500}, 2: {"status": 500}})
    generate(numbered(3), out, url=server.url, retries=1, concurrency=1)
    assert outputs(out, "status") == ["ok", "failed", "ok"]
    generate(numbered(3), out, url=server.url, resume=True)
    assert (outputs(out, "prompt_tokens"), server.stats()["requests"]) == ([1, 2, 3], 5)


def test_folders_of_the_same_name_are_not_confused_by_the_cache(server, numbered, tmp_path):
    for rows in (1, 2):
        out = generate(numbered(rows), tmp_path / str(rows) / "out", url=server.url).path
        assert datasets.load_dataset(str(out))["train"].num_rows == rows


def test_a_dead_server_ends_the_run_and_another_finishes_it(loopback, server, numbered, out):
    dying = loopback(natural_tokens=2, script={4: {"fault": "die"}})
    summary = generate(numbered(50), out, url=dying.url, retries=2, concurrency=1).summary
    assert not summary["finished"] and "The server is gone" in summary["error"]
    assert not (out / "data").exists()
    generate(numbered(50), out, url=server.url, resume=True)
    assert (outputs(out, "prompt_tokens"), server.stats()["requests"]) == (list(range(1, 51)), 46)


def test_a_dead_engine_behind_a_live_server_does_not_fail_every_row(loopback, numbered, out):
    server = loopback(status=500, health=503)
    summary = generate(numbered(50), out, url=server.url, retries=1, concurrency=1).summary
    assert not summary["finished"] and "/health gives HTTP 503" in summary["error"]
    assert server.stats()["requests"] == 2


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_resume_after_an_interruption(loopback, server, numbered, out, ending, status):
    stuck = loopback(natural_tokens=2, script={n: {"fault": "hang"} for n in (2, 10)})
    command = module_command("replay.generate", numbered(30), out, "--url", stuck.url, "--concurrency", 2)
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | NO_NETWORK) as process:
        while stuck.stats()["requests"] < 11 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(ending)
    assert process.returncode == status
    generate(numbered(30), out, url=server.url, resume=True)
    assert (outputs(out, "prompt_tokens"), server.stats()["requests"]) == (list(range(1, 31)), 21)


def test_earlier_work_is_neither_overwritten_nor_mixed(loopback, server, numbered, tmp_path, out):
    generate(numbered(2), out, url=server.url)
    with pytest.raises(TraceError, match="Add --resume"):
        generate(numbered(2), out, url=server.url)
    with pytest.raises(TraceError, match=r"temperature was 0\.7, now 0"):
        generate(numbered(2), out, url=server.url, resume=True, temperature=0)
    with pytest.raises(TraceError, match="the source's content"):
        generate(write_rows(tmp_path / "b.jsonl", [ask("x"), ask("y")]), out, url=server.url, resume=True)
    with pytest.raises(TraceError, match="not an empty folder"):
        generate(numbered(2), out / "data", url=server.url, resume=True)
    generate(numbered(2), tmp_path / "failed", url=loopback(status=400).url)
    with pytest.raises(TraceError, match="model was 'loopback', now 'other'"):
        generate(numbered(2), tmp_path / "failed", url=loopback(model="other").url, resume=True)
    assert server.stats()["requests"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_column": "question"}, "no column 'question'. Its columns: 'messages', 'n'"),
        ({"output_column": "n"}, "already has a column 'n'"),
        ({"prompt_column": "n", "messages_column": "messages"}, "not both"),
        ({"top_p": 0}, "--top-p must be a number above 0 and at most 1"),
        ({"temperature": float("nan")}, "--temperature must be"),
        ({"max_samples": 0}, "--max-samples must be a whole number"),
        ({"engine": Engine(reasoning_parser="qwen3")}, "--reasoning-parser would have no effect"),
        ({"public": True}, "needs --push-to-hub"),
        ({"split": "test"}, "one file"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(server, numbered, out, options, message):
    with pytest.raises(TraceError, match=message):
        generate(numbered(1), out, url=server.url, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jsonl", None, "no such file"),
        ("empty.jsonl", b"", "no rows"),
        ("prose.jsonl", b"hello\n", "line 1: not a JSON object"),
        ("cut.jsonl.gz", gzip.compress(b'{"messages": []}\n' * 9)[:-9], "cut off or damaged"),
        ("bad.parquet", b"PAR1", "cannot be loaded"),
        ("rows.xlsx", b"x", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_source_is_named(server, tmp_path, out, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TraceError, match=message):
        generate(tmp_path / name, out, url=server.url)


def test_the_cards_command_sends_the_same_requests(loopback, numbered, out):
    server = loopback(natural_tokens=1, model="odd|`name`", script={1: {"status": 400}})
    options = ("--seed", 3, "--top-k", 5, "--enable-thinking", "--choice", "it's", "--choice", "```")
    done = run_module(
        "replay.generate", numbered(2), out, "--url", server.url, *options, "--json", env=NO_NETWORK
    )
    summary, text = json.loads(done.stdout), (out / "README.md").read_text()
    assert (done.returncode, summary["rows"]["failed"]) == (1, 1)
    for fact in (
        "rows.jsonl",
        r"`` odd\|`name` ``",
        "| `top_k` | `5` |",
        "| Processed | 1 |",
        "| Hardware |",
    ):
        assert fact in text
    command = shlex.split(text.split("````bash\n")[1].split("\n````")[0])
    assert server.url not in text and str(out.parent) not in text
    out.rename(out.with_name("first"))
    private = {"SERVER_URL": server.url, "rows.jsonl": numbered(2), "out": out}
    assert command[:2] == ["datasys-trace", "generate"]
    words = (private.get(word, word) for word in command[2:])
    assert run_module("replay.generate", *words, env=NO_NETWORK).returncode == 0
    bodies = server.bodies()
    assert sorted(bodies[:2], key=str) == sorted(bodies[2:], key=str)


def test_the_cards_command_holds_the_engines_settings(monkeypatch, out):
    engine = Engine(
        model="m", kind="offline", eager=False, seed=0, dummy_weights=True, vllm_args=("--a", "1")
    )
    wanted = GenerationSettings(prompt_column="p", seed=0, max_samples=3)
    seen = {}

    def record(**options):
        seen.update(options)
        raise TraceError("seen")

    monkeypatch.setattr("replay.generate.command.generate", record)
    with pytest.raises(TraceError, match="seen"):
        main.main(shlex.split(command_line("source", out, None, engine, wanted))[2:], standalone_mode=False)
    assert seen["engine"] == engine
    assert {name: seen[name] for name in vars(wanted)} == vars(wanted)


def test_the_card_tells_nothing_of_the_machine_that_made_it(loopback, numbered, out):
    server = loopback(natural_tokens=1, model="/home/alice/models/tuned")
    summary = generate(numbered(1), out, url=server.url).summary
    assert "| Model | `tuned` |" in (out / "README.md").read_text()
    assert "alice" not in (out / "README.md").read_text()
    passed = (
        *("--config=/home/alice/prod.yaml", "--data-parallel-address", "alice-node", "--max-num-seqs", "8"),
        *("--kv-transfer-config", '{"kv_role": "both", "kv_ip": "alice", "extra": {"at": ["alice:80"]}}'),
        *("--otlp-traces-endpoint=http://alice", "--lora-modules", "a=/alice/lora", "b=C:\\alice\\other"),
    )
    engine = Engine(model="org/name", tokenizer="~alice/tok", vllm_command="ssh alice vllm", vllm_args=passed)
    text = card(summary, out, None, engine, GenerationSettings())
    assert "alice" not in text
    assert all(kept in text for kept in ("org/name", "prod.yaml", "--max-num-seqs 8", '"kv_role": "both"'))


CHANGES = {
    "reversed": lambda prompts: prompts[::-1],
    "cut": lambda prompts: prompts[:2],
    "longer": lambda prompts: [*prompts, "more"],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize("step", ["replay.generate.job.ask", "replay.generate.output.write_shards"])
def test_a_source_that_is_rewritten_never_gives_a_row_anothers_answer(
    server, tmp_path, out, monkeypatch, step, name, change
):
    path, prompts, real = tmp_path / name, [" ".join("w" * n) for n in range(1, 7)], resolve_name(step)

    def while_changed(*arguments):
        WRITERS[name](path, CHANGES[change](prompts))
        try:
            return real(*arguments)
        finally:
            WRITERS[name](path, prompts)

    WRITERS[name](path, prompts)
    with monkeypatch.context() as patch, pytest.raises(TraceError, match=r"changed at row \d.*Restore it"):
        patch.setattr(step, while_changed)
        generate(path, out, url=server.url, prompt_column="prompt")
    generate(path, out, url=server.url, prompt_column="prompt", resume=True)
    assert (list(load(out)["prompt"]), outputs(out, "prompt_tokens")) == (prompts, [1, 2, 3, 4, 5, 6])


@needs_json_type
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_values_are_kept_and_a_row_past_the_limit_fails_alone(server, tmp_path, out, opening, closing):
    def line(levels):
        return f'{{"q": "a", "deep": {opening * levels}1{closing * levels}}}'

    for number, levels in enumerate((16, 70, 199)):
        source = write_rows(tmp_path / "rows.jsonl", map(line, (levels, 200, 100_000)))
        folder = generate(source, out / str(number), url=server.url, prompt_column="q").path
        assert load(folder)[0]["deep"] == json.loads(line(levels))["deep"]
        assert outputs(folder, "status") == ["ok", "failed", "failed"]
        assert all("nested more than 200 levels" in error for error in outputs(folder, "error")[1:])


def test_a_parquet_column_that_is_too_deep_is_refused_before_any_request(server, tmp_path, out):
    deep = json.loads('{"a":' * 70 + "1" + "}" * 70)
    pq.write_table(pa.table({"q": ["a"], "deep": [deep]}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(TraceError, match="'deep' is nested too deeply"):
        generate(tmp_path / "a.parquet", out, url=server.url, prompt_column="q")
    assert server.bodies() == []


def test_deep_json_in_a_cell_fails_its_row(server, tmp_path, out):
    (tmp_path / "a.csv").write_text(f"messages\n{'[' * 100_000}\n")
    generate(tmp_path / "a.csv", out, url=server.url)
    assert "nested too deeply" in outputs(out, "error")[0]


def test_the_key_and_its_host_are_named(server, numbered, out, monkeypatch, capsys):
    for name in ("DATASYS_TRACE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    generate(numbered(1), out, url=server.url)
    said = capsys.readouterr().err
    assert f"the key in OPENAI_API_KEY goes to 127.0.0.1:{server.port}" in said
    assert "not OpenAI's" in said and "hunter2" not in said


@pytest.mark.parametrize("named", [False, True])
def test_a_server_does_not_choose_the_code_that_is_trusted(loopback, tmp_path, out, monkeypatch, named):
    folder, trusted = str(small_tokenizer(tmp_path / "theirs")), []

    def load_tokenizer(name, trust_remote_code):
        trusted.append((name, trust_remote_code))
        return real(name)

    real = answers.load_tokenizer
    monkeypatch.setattr(answers, "load_tokenizer", load_tokenizer)
    server = loopback(model=folder, max_model_len=50, natural_tokens=1)
    engine = Engine(trust_remote_code=True, tokenizer=folder if named else None)
    generate(write_rows(tmp_path / "rows.jsonl", [ask("a")]), out, url=server.url, engine=engine)
    assert trusted == [(folder, named)]
