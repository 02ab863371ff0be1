import json

import click
import pytest

from replay.prompts.constraints import Constraint, constraint_options
from traceio.common.errors import TraceError

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("row", "spec"),
    [
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json": SCHEMA}),
        ({"structured_outputs": '{"choice": ["a"]}'}, {"choice": ["a"]}),
        ({"guided_choice": ["a"]}, {"choice": ["a"]}),
        ({"guided_regex": "a+", "response_format": {"type": "text"}}, {"regex": "a+"}),
    ],
)
def test_what_only_vllm_knows_is_sent_as_structured_outputs_and_never_forced(row, spec):
    body = {**row, "max_tokens": 9, "min_tokens": 9, "ignore_eos": True}
    Constraint.of(row).apply(body)
    assert body == {"max_tokens": 9, "structured_outputs": spec}


NAMED = {"type": "json_schema", "json_schema": {"name": "count", "strict": True, "schema": SCHEMA}}
UNNAMED = {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("row", "sent"),
    [
        ({"response_format": NAMED}, NAMED),
        ({"response_format": json.dumps(NAMED)}, NAMED),
        ({"response_format": {"type": "json_object"}}, {"type": "json_object"}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, UNNAMED),
        ({"guided_json": json.dumps(SCHEMA)}, UNNAMED),
        ({}, UNNAMED),
    ],
)
def test_json_is_asked_for_in_the_field_that_every_server_knows(row, sent):
    body = {**row, "ignore_eos": True}
    (Constraint.of(row) or Constraint({"json": SCHEMA})).apply(body)
    assert body == {"response_format": sent}


@pytest.mark.parametrize(
    "row", [{}, {"structured_outputs": {"json": None}}, {"guided_regex": ""}, {"choice": "A"}]
)
def test_free_rows(row):
    assert Constraint.of(row) is None


@pytest.mark.parametrize(
    "spec",
    [
        {"regex": "("},
        {"regex": 1},
        {"choice": []},
        {"choice": "ab"},
        {"json": "{"},
        {"json": {"type": "word"}},
        {"json": {"$schema": []}},
        {"json": SCHEMA, "regex": "a"},
        {"schema": SCHEMA},
        "text",
        pytest.param({"json": '{"items":' * 200 + "{}" + "}" * 200}, id="deep schema"),
        pytest.param({"json": "[" * 100_000}, id="deep text"),
        pytest.param({"regex": "(" * 2000 + ")" * 2000}, id="deep regex"),
    ],
)
def test_bad_constraints(spec):
    with pytest.raises(TraceError, match="Bad constraint"):
        Constraint.of({"structured_outputs": spec})


@pytest.mark.parametrize(
    ("spec", "text", "finish", "verdict"),
    [
        ({"json": SCHEMA}, ' {"n": 1}\n', "stop", (True, True, '{"n":1}')),
        ({"json": SCHEMA}, '{"n": "1"}', "stop", (True, False, '{"n":"1"}')),
        ({"json": SCHEMA}, '{"n": ', "length", (False, False, None)),
        ({"json": {}}, "NaN", "stop", (True, False, None)),
        ({"json_object": True}, "[1]", "stop", (True, False, "[1]")),
        ({"regex": r"(?P<a>\d)(?<b>x)?"}, "1", "stop", (True, True, '{"a":"1","b":null}')),
        ({"regex": r"\d+"}, "12", "length", (False, True, "{}")),
        ({"regex": r"\d+"}, "12\n", "stop", (True, False, None)),
        ({"choice": ["yes", "no"]}, "no", None, (None, True, '"no"')),
        ({"choice": ["yes", "no"]}, None, "length", (False, False, None)),
        ({"grammar": 'root ::= "a"'}, "a", "stop", (True, None, None)),
    ],
)
def test_verdicts(spec, text, finish, verdict):
    assert Constraint(spec).check(text, finish) == verdict


@pytest.mark.parametrize(
    ("pattern", "sent"),
    [
        ("(?P<century>19|20)(?<year>[0-9]{2})", "(19|20)([0-9]{2})"),
        (r"\\(?P<a>x)\[(?P<b>y)]", r"\\(x)\[(y)]"),
        *((same, same) for same in (r"\(?P<a>x", "[(?P<a>]", r"[]\](?<a>]", "(?<=a)b(?<!c)(?:d)>")),
    ],
)
def test_group_names_are_not_sent(pattern, sent):
    constraint, body = Constraint({"regex": pattern}), {}
    constraint.apply(body)
    assert (body["structured_outputs"], constraint.spec) == ({"regex": sent}, {"regex": pattern})


def test_a_remote_reference_is_not_fetched(loopback):
    server = loopback()
    verdict = Constraint({"json": {"$ref": f"{server.url}/version"}}).check("1", "stop")
    assert (verdict.valid, server.stats()["paths"]) == (None, {})


def test_options_take_a_file_or_the_text(tmp_path):
    command = click.command()(constraint_options(lambda constraint: constraint and constraint.spec))

    def given(*words):
        return command.main(list(words), standalone_mode=False)

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    long = SCHEMA | {"description": "x" * 5000}
    assert given() is None
    assert given("--json-schema", str(tmp_path / "schema.json")) == {"json": SCHEMA}
    assert given("--json-schema", json.dumps(long)) == {"json": long}
    assert given("--choice", "a", "--choice", "b") == {"choice": ["a", "b"]}
    with pytest.raises(TraceError, match="cannot be read"):
        given("--grammar", "absent.ebnf")
    with pytest.raises(TraceError, match="only one"):
        given("--regex", "a", "--choice", "b")
