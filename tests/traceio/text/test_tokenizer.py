import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tokenizers

from tests.replay.text_support import NO_NETWORK, ROOT, small_tokenizer
from traceio.common.errors import TraceError
from traceio.text.tokenizer import FALLBACK_IDS, load_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def in_a_new_process(code, monkeypatch, **env):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    code = f"import sys; from traceio.text.tokenizer import load_tokenizer; {code}"
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout


def test_safe_ids_are_ordinary_tokens_that_decode_cleanly(folder):
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = load_tokenizer(folder).safe_ids.tolist()
    assert len(ids) > 100 and ids == sorted(set(ids))
    assert not set(ids) & {plain.token_to_id("PAD"), plain.token_to_id("added")}
    assert all(plain.decode([i]).strip().isalpha() and plain.decode([i]).isascii() for i in ids)
    assert load_tokenizer(folder / "tokenizer.json").safe_ids.tolist() == ids


def test_a_unigram_vocabulary_loses_its_byte_tokens(tmp_path):
    pieces = ["<unk>", "<0xE2>", "▁", *(f"▁{letter}" for letter in "abcdefghijklmnopqrst")]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [[p, -1] for p in pieces]}}))
    assert load_tokenizer(tmp_path).safe_ids.tolist() == list(range(3, 23))


def test_a_folder_without_tokenizer_json_goes_through_transformers(folder, tmp_path):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    settings = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "PAD"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).safe_ids.tolist() == load_tokenizer(folder).safe_ids.tolist()


def test_a_local_path_comes_before_the_hub(folder, tmp_path, monkeypatch):
    small_tokenizer(tmp_path / "Qwen/Qwen3-32B")
    monkeypatch.chdir(tmp_path)
    assert load_tokenizer("Qwen/Qwen3-32B").safe_ids.tolist() == load_tokenizer(folder).safe_ids.tolist()


def test_the_hubs_cache_is_read_without_transformers(tmp_path, monkeypatch):
    small_tokenizer(tmp_path / "models--some--model/snapshots/abc")
    (tmp_path / "models--some--model/refs").mkdir()
    (tmp_path / "models--some--model/refs/main").write_text("abc")
    code = "print(load_tokenizer('some/model').problem, 'transformers' in sys.modules)"
    assert in_a_new_process(code, monkeypatch, HF_HUB_CACHE=tmp_path, **NO_NETWORK) == "None False\n"


def test_a_hub_that_refuses_is_asked_once(loopback, tmp_path, monkeypatch):
    hub = loopback()
    code = "print(load_tokenizer('some/model').problem)"
    said = in_a_new_process(code, monkeypatch, HF_HUB_CACHE=tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE=0)
    assert "the Hub answers 404" in said
    assert hub.stats()["paths"]["/some/model/resolve/main/tokenizer.json"] == 1


@pytest.mark.parametrize("content", [None, "", "{", '{"model": {"vocab": {"a": 0}}}'])
def test_with_no_tokenizer_ids_still_work_and_text_does_not(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.safe_ids.tolist() == list(FALLBACK_IDS)
    assert "1,000 to 19,999" in tokenizer.problem
    with pytest.raises(TraceError, match="--tokenizer"):
        tokenizer.encode("text")


def test_a_busy_hub_is_asked_again_and_a_gated_model_names_the_token(monkeypatch):
    statuses = [429, 401]

    def refuse(url, timeout):
        error = OSError("refused")
        error.response = SimpleNamespace(status_code=statuses.pop(0), headers={"Retry-After": "0"})
        raise error

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", refuse)
    problem = load_tokenizer("some/gated").problem
    assert "the Hub answers 401" in problem and "HF_TOKEN" in problem
