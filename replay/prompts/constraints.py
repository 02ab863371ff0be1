"""Constrained output: what to ask vLLM for, and our own check of what came back.

JSON is asked for in `response_format`, which every server knows. The other kinds have only vLLM's
`structured_outputs`: it accepts `guided_*` fields and per-request logits processors and then ignores them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from traceio.common.errors import TraceError

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_TUNING = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
ROW_KEYS = ("structured_outputs", "response_format", *_GUIDED)
_MATCH_TIMEOUT_S = 1.0  # a pattern that backtracks without end must not stall the other rows
# An escape or a character class, which is kept, or else the opening of a named group.
_GROUP_NAME = re.compile(r"(\\.|\[\^?\]?(?:\\.|[^\]\\])*\])|\(\?P?<\w+>")


class Verdict(NamedTuple):
    complete: bool | None = None  # the model stopped by itself, not at a token limit
    valid: bool | None = None  # None where we cannot check, as for a grammar
    captures: str | None = None  # JSON text: the parsed value, the regex's named groups, or the choice


class Constraint:
    """One checked `structured_outputs` value, such as `{"regex": "[0-9]+"}`."""

    def __init__(self, spec: Mapping[str, Any]):
        self.spec = {key: value for key, value in spec.items() if value is not None}
        if self.spec.get("json_object") is False:
            del self.spec["json_object"]
        kinds = [key for key in self.spec if key not in _TUNING]
        if len(kinds) != 1 or kinds[0] not in KINDS:
            raise _bad(f"it needs exactly one of json, regex, choice and grammar, and has {kinds!r:.80}")
        self.kind = kinds[0]
        value, sent = self.spec[self.kind], self.spec
        if self.kind == "json":
            self.spec["json"] = _decoded(value, "the JSON schema")
            self._validator = _validator(self.spec["json"])
        elif self.kind == "choice":
            if not (isinstance(value, list | tuple) and value and all(isinstance(c, str) for c in value)):
                raise _bad(f"choice must be a list of one or more strings, not {value!r:.80}")
            self.spec["choice"] = list(value)
        elif self.kind != "json_object" and not (isinstance(value, str) and value):
            raise _bad(f"{self.kind} must be text, not {value!r:.80}")
        elif self.kind == "regex":
            self._pattern = _pattern(value)
            # Only we need the groups' names. xgrammar cannot read `(?P<name>`, and vLLM 0.26 fails the row.
            sent = self.spec | {"regex": _GROUP_NAME.sub(lambda match: match[1] or "(", value)}
        self._sent = {"structured_outputs": sent}
        if list(sent) == ["json"]:
            described = {"name": "output", "schema": sent["json"]}
            self._sent = {"response_format": {"type": "json_schema", "json_schema": described}}
        elif list(sent) == ["json_object"]:
            self._sent = {"response_format": {"type": "json_object"}}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constraint, (self.spec,)

    @staticmethod
    def of(row: Mapping[str, Any]) -> Constraint | None:
        """A row's own constraint, in any spelling. Raises TraceError for a bad one."""
        keys = [key for key in ROW_KEYS if row.get(key) not in (None, "") and _spec(key, row[key])]
        if len(keys) > 1:
            raise _bad("the row has more than one")
        return _shared(keys[0], msgspec.json.encode(row[keys[0]])) if keys else None

    def apply(self, body: dict[str, Any]) -> None:
        """Constrain a request. Past the constraint's end, a forced length would go on with free text."""
        for key in (*ROW_KEYS, "ignore_eos", "min_tokens"):
            body.pop(key, None)
        body |= self._sent

    def check(self, text: str | None, finish_reason: str | None) -> Verdict:
        complete = None if finish_reason is None else finish_reason == "stop"
        text = text or ""
        if self.kind == "choice":
            valid = text in self.spec["choice"]
            return Verdict(complete, valid, _json(text) if valid else None)
        if self.kind == "regex":
            try:
                match = self._pattern.fullmatch(text, timeout=_MATCH_TIMEOUT_S)
            except TimeoutError:
                return Verdict(complete)
            return Verdict(complete, match is not None, _json(match.groupdict()) if match else None)
        if self.kind in ("json", "json_object"):
            try:
                value = msgspec.json.decode(text)
            except (msgspec.DecodeError, RecursionError):
                return Verdict(complete, False)
            return Verdict(complete, self._conforms(value), _json(value))
        return Verdict(complete)

    def _conforms(self, value: Any) -> bool | None:
        if self.kind == "json_object":
            return isinstance(value, dict)
        try:
            return bool(self._validator.is_valid(value))
        except Exception:  # a `$ref` to another document, or a pattern that Python cannot read
            return None


def constraint_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add the whole run's constraint options, and pass `constraint: Constraint | None`."""

    @click.option("--json-schema", metavar="FILE_OR_JSON", help="Outputs follow this JSON schema.")
    @click.option("--regex", metavar="PATTERN", help="Outputs match this pattern; named groups are captured.")
    @click.option("--choice", metavar="TEXT", multiple=True, help="An allowed output. Repeat for each.")
    @click.option("--grammar", metavar="FILE_OR_EBNF", help="Outputs follow this grammar.")
    @functools.wraps(callback)
    def with_constraint(
        *args: Any,
        json_schema: str | None,
        regex: str | None,
        choice: tuple[str, ...],
        grammar: str | None,
        **options: Any,
    ) -> Any:
        spec = {
            "json": _file_or_text(json_schema, "--json-schema", mark="{"),
            "regex": regex,
            "choice": choice or None,
            "grammar": _file_or_text(grammar, "--grammar", mark=":"),
        }
        given = sum(value is not None for value in spec.values())
        if given > 1:
            raise TraceError("Give only one of --json-schema, --regex, --choice and --grammar.")
        return callback(*args, constraint=Constraint(spec) if given else None, **options)

    return with_constraint


def _file_or_text(value: str | None, option: str, mark: str) -> str | None:
    """Text without `mark` cannot be a constraint, so it is a mistyped file name."""
    if value is None:
        return None
    try:
        return Path(value).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        if mark in value:
            return value
        raise TraceError(f"{option} {value}: cannot be read ({getattr(error, 'strerror', error)}).") from None


def _spec(key: str, value: Any) -> dict[str, Any] | None:
    if key in _GUIDED:
        kind = _GUIDED[key]
        return {kind: _decoded(value, key) if kind == "choice" else value}
    value = _decoded(value, key)
    if not isinstance(value, dict):
        raise _bad(f"{key} must be an object, not {value!r:.80}")
    if key == "structured_outputs":
        return {name: part for name, part in value.items() if part is not None}
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json": schema}
    raise _bad(f"response_format {value!r:.80} is not text, json_object or json_schema with a schema")


@functools.lru_cache(maxsize=256)
def _shared(key: str, encoded: bytes) -> Constraint:
    """A row that uses a field which servers obey keeps that field, with its `strict` and its name."""
    value = _decoded(encoded.decode(), key)
    constraint = Constraint(_spec(key, value) or {})
    if key == "response_format":
        value = _decoded(value, key)
        if constraint.kind == "json":  # vLLM refuses it without a name
            value["json_schema"] = {
                "name": "output",
                **value["json_schema"],
                "schema": constraint.spec["json"],
            }
        constraint._sent = {key: value}
    elif key == "structured_outputs" and key not in constraint._sent:
        constraint._sent = {key: constraint.spec}
    return constraint


def _decoded(value: Any, what: str) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError as error:
        raise _bad(f"{what} is not JSON ({error})") from None
    except RecursionError:
        raise _bad(f"{what} is nested too deeply") from None


def _validator(schema: Any) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise _bad(f"{schema!r:.80} is not a JSON schema object")
    kind: Any = validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise _bad(f"the JSON schema is not valid at {error.json_path}: {error.message:.120}") from None
    except RecursionError:
        raise _bad("the JSON schema is nested too deeply") from None
    return kind(schema, registry=Registry())  # the default registry would fetch a remote `$ref`


def _pattern(text: str) -> Any:
    import regex  # unlike `re`, it reads `(?<name>...)` and `\p{L}` as vLLM's backends do, and can time out

    try:
        return regex.compile(text)
    except (regex.error, RecursionError) as error:
        raise _bad(f"the regex {text!r:.80} does not compile: {error}") from None


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _bad(reason: str) -> TraceError:
    return TraceError(f"Bad constraint: {reason}.")
