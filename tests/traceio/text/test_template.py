import pytest

from tests.replay.text_support import ask, small_tokenizer
from traceio.text.template import has_media, render
from traceio.text.tokenizer import load_tokenizer

PLAIN = (
    "{% for m in messages %}[{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}]{% endfor %}"
)
BY_PARTS = (
    "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}]{% endfor %}"
)
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": ""}, {"type": "input_text", "text": "b"}]


@pytest.fixture
def rendered(tmp_path):
    def rendered(template, *messages):
        return render(load_tokenizer(small_tokenizer(tmp_path, template)), {"messages": messages})[0]

    return rendered


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_text_parts_are_joined_unless_the_template_goes_through_them(rendered):
    messages = said("user", PARTS), said("tool", PARTS), said("user", "c")
    assert rendered(PLAIN, *messages) == "[user:a\nb][tool:a\nb][user:c]"
    assert rendered(BY_PARTS, *messages) == "[(a)()(b)][a\n\nb][(c)]"


def test_a_system_text_loses_its_billing_line(rendered):
    line = "x-anthropic-billing-header: cch=1"
    messages = said("system", [line, f"{line}\nrules"]), said("user", line)
    assert rendered(PLAIN, *messages) == f"[system:rules][user:{line}]"


def test_arguments_that_are_no_object_become_an_empty_one(rendered):
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"a":1}', '{"a', "[]", None)]
    assert rendered(PLAIN, said("assistant", None, tool_calls=calls)) == '[assistant:{"a": 1}{}{}{}]'


def test_developer_and_system_messages_become_one(rendered):
    messages = said("system", "a"), said("user", "b"), said("developer", PARTS)
    assert rendered(PLAIN, *messages) == "[system:a\n\na\nb][user:b]"


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file", "tool_use"])
def test_any_part_that_is_not_text_is_media(kind):
    assert has_media(ask([*PARTS, {"type": kind}])) and not has_media(ask(PARTS))
