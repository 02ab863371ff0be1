import numpy as np
import pytest
import tokenizers

from replay.prompts.text import ChatWriter, TextRow
from tests.replay.text_support import ask, small_tokenizer
from traceio.common.errors import TraceError
from traceio.text.tokenizer import load_tokenizer

PARTS = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(small_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def encode(tokenizer):
    plain = tokenizers.Tokenizer.from_file(f"{tokenizer.name}/tokenizer.json")
    return lambda text: plain.encode(text).ids


def test_made_up_text_tokenises_back_to_its_ids(tokenizer, encode):
    writer, random = ChatWriter(tokenizer), np.random.default_rng(0)
    before, after = encode("<|im_start|>user\n"), encode("<|im_end|>\n<|im_start|>assistant\n<think>")
    for length in (1, 2, 17, 300):
        ids = random.choice(writer.word_ids, length).tolist()
        assert writer.count(writer.write(ids), length) == (before + ids + after, len(before + after), 0)


def test_a_template_that_trims_shows_as_signed_drift(tmp_path, encode):
    writer = ChatWriter(
        load_tokenizer(small_tokenizer(tmp_path, "<|im_start|>{{ messages[0].content | trim }}"))
    )
    count = writer.count(writer.write(encode(" wizards box")), 2)
    assert (count.template_overhead, count.drift) == (1, len(encode("wizards")) - 1)
    assert count.drift > 0


def test_thinking_changes_the_count_only_where_the_template_knows_it(tokenizer, tmp_path):
    overheads = {thinking: ChatWriter(tokenizer, thinking).overhead for thinking in (None, True, False)}
    assert overheads[None] == overheads[True] < overheads[False]
    unaware = load_tokenizer(small_tokenizer(tmp_path, "<|im_start|>{{ messages[0].content }}"))
    assert ChatWriter(unaware, True).overhead == ChatWriter(unaware, False).overhead == 1


def test_chat_needs_a_template(tmp_path):
    with pytest.raises(TraceError, match="needs a chat template"):
        ChatWriter(load_tokenizer(small_tokenizer(tmp_path, None)))


def test_a_logged_request_keeps_its_prompt_and_loses_the_rest():
    logged = ask(
        "Hi",
        model="m",
        n=3,
        stream=False,
        max_tokens=9,
        chat_template_kwargs={"enable_thinking": True, "x": 1},
    )
    assert TextRow.parse(logged).fields == ask("Hi", chat_template_kwargs={"enable_thinking": True, "x": 1})
    assert TextRow.parse(logged, False).fields["chat_template_kwargs"] == {"enable_thinking": False, "x": 1}


def test_prompts_are_completions_unless_chat_is_asked_for(tokenizer, encode):
    assert TextRow.parse('{"prompt": "the fox"}').count(tokenizer).ids == encode("the fox")
    assert TextRow.parse({"prompt": ["the fox"]}).fields == {"prompt": "the fox"}
    assert TextRow.parse({"prompt": [5, 6]}, api="chat").count(tokenizer).ids == [5, 6]
    assert TextRow.parse({"prompt": "the fox"}, api="chat") == TextRow("chat", ask("the fox"))


def test_images_are_unknown_unless_the_row_has_ids(tokenizer):
    row = TextRow.parse(ask(PARTS))
    assert (row.fields, row.count(tokenizer).tokens) == (ask(PARTS), None)
    row = TextRow.parse(ask(PARTS, prompt_token_ids=[1, 2, 3]))
    assert (row.fields, row.count(tokenizer).tokens) == (ask(PARTS), 3)


def test_what_cannot_be_counted_is_unknown(tmp_path):
    strict = load_tokenizer(small_tokenizer(tmp_path / "strict", "{{ raise_exception('no') }}"))
    assert TextRow.parse(ask("Hi")).count(strict).tokens is None
    assert TextRow.parse(ask("Hi")).count(load_tokenizer(tmp_path / "absent")).tokens is None


@pytest.mark.parametrize(
    "row",
    [
        "[",
        "[]",
        {},
        {"prompt": ""},
        {"prompt": ["a", "b"]},
        {"messages": []},
        {"messages": ["Hi"]},
        ask("Hi", chat_template_kwargs=1),
    ],
)
def test_a_bad_row_is_refused(row):
    with pytest.raises(TraceError):
        TextRow.parse(row)
