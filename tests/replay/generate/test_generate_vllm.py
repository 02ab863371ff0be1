"""Batch generation on the real CPU vLLM: at a URL, as a server that we start, and in this process."""

import json
import sys

import pytest

from tests.replay.text_support import (
    CONSTRAINED_ROWS,
    MODEL,
    ask,
    check_constrained,
    load,
    processes_naming,
    run_module,
    thinking_tokenizer,
    write_rows,
)

REASONED = ask("Think.", structured_outputs={"grammar": 'root ::= "let me see</think>forty"'})
NEARLY_LONG = ask("word " * 100, structured_outputs={"regex": "[0-9]{200}"})
ROWS = [*CONSTRAINED_ROWS, REASONED, ask("word " * 300), NEARLY_LONG, {"messages": [{"role": 1}]}]


def generate(folder, rows, *arguments, python=sys.executable):
    source = write_rows(folder / "rows.jsonl", rows)
    options = ("--temperature", 0, "--json", *arguments)
    done = run_module("replay.generate", source, folder / "out", *options, python=python)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout), list(load(folder / "out")["outputs"])


@pytest.fixture(scope="module")
def on_both_engines(tmp_path_factory, vllm_command, vllm_python):
    tokenizer = thinking_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    (config := tokenizer / "engine.yaml").write_text("max-num-seqs: 8\nmax-model-len: 0.128k")
    settings = (
        *("--model", MODEL, "--tokenizer", tokenizer, "--max-tokens", 24),
        *("--enable-thinking", "--reasoning-parser", "olmo3", "--no-prefix-caching"),
        # The model never reasons by itself, so a grammar has to write its reasoning.
        *("--", "--structured-outputs-config.enable_in_reasoning", "true", "--disable-uvicorn-access-log"),
        f"--config={config}",
    )
    server = generate(tmp_path_factory.mktemp("server"), ROWS, "--vllm-command", vllm_command, *settings)
    folder = tmp_path_factory.mktemp("offline")
    offline = generate(folder, ROWS, "--engine", "offline", *settings, python=vllm_python)
    assert not processes_naming(str(tokenizer))
    return {"server": server, "offline": offline}


@pytest.mark.vllm
def test_constrained_and_free_rows_in_one_batch(vllm_url, tmp_path):
    status, summary, outputs = generate(tmp_path, CONSTRAINED_ROWS, "--url", vllm_url, "--max-tokens", 24)
    check_constrained(outputs)
    assert (status, summary["rows"]["failed"], outputs[-1]["prompt_tokens"]) == (1, 2, 31)


@pytest.mark.vllm
def test_default_sampling_a_whole_runs_constraint_and_a_long_prompt(vllm_url, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [{"q": "Is ice cold?"}, {"q": "word " * 2100}])
    options = ("--url", vllm_url, "--prompt-column", "q", "--choice", "cold", "--choice", "hot", "--seed", 1)
    assert run_module("replay.generate", source, tmp_path / "out", *options).returncode == 0
    fits, long = load(tmp_path / "out")["outputs"]
    assert fits["text"] in ("cold", "hot") and fits["valid"]
    assert (long["status"], long["error"]) == (
        "skipped",
        "The prompt has 2,131 tokens, and the context holds 2,048.",
    )


@pytest.mark.vllm
@pytest.mark.parametrize("engine", ["server", "offline"])
def test_an_engine_of_our_own(on_both_engines, engine):
    status, summary, outputs = on_both_engines[engine]
    reasoned, long, nearly_long, bad = outputs[-4:]
    assert (reasoned["reasoning_content"], reasoned["text"]) == ("let me see", "forty")
    assert (long["status"], bad["status"]) == ("skipped", "failed")
    assert nearly_long["prompt_tokens"] + nearly_long["completion_tokens"] == 128
    assert (status, summary["rows"]["ok"], summary["engine"]["hardware"]) == (1, 8, "CPU")


@pytest.mark.vllm
def test_the_in_process_engine_gives_the_servers_counts(on_both_engines):
    fields = ("status", "prompt_tokens", "completion_tokens", "finish_reason")
    server, offline = ([[row[f] for f in fields] for row in run[2]] for run in on_both_engines.values())
    assert offline == server


@pytest.mark.vllm
def test_constraints_in_process(on_both_engines):
    check_constrained(on_both_engines["offline"][2][: len(CONSTRAINED_ROWS)])


@pytest.mark.vllm
def test_an_engine_that_does_not_start_binds_nothing(vllm_python, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [ask("Hi")])
    options = ("--engine", "offline", "--model", MODEL, "--dtype", "float7")
    done = run_module("replay.generate", source, tmp_path / "out", *options, python=vllm_python)
    assert (done.returncode, done.stdout) == (2, "")
    assert "float7" in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.glob("out/*/*")] == ["vllm.log"]
