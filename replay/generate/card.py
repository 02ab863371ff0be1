"""The data set card, and the command that reproduces a generation.

The card may be uploaded, so it holds no address, key or folder of the machine that made it.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from replay.backends.engine import Engine, without_secrets
from replay.backends.engine_options import given_options
from replay.generate.settings import SAMPLING, GenerationSettings, flag
from traceio.text.tokenizer import HUB_NAME

_HIDDEN = "***"
_PRIVATE_NAME = re.compile(
    r"(?:^|[-_.])(?:addr|address|host|hostname|ip|endpoint|key|token|secret|password|dpa)s?$", re.I
)
_ADDRESS = re.compile(r"://|@|\d+\.\d+\.\d+\.\d+|:\d+$")


def command_line(
    source: str, out: Path, url: str | None, engine: Engine, settings: GenerationSettings
) -> str:
    """Every setting that shapes the result is spelled out, so that new defaults cannot change it."""
    words = ["datasys-trace", "generate", source, str(out), *(["--url", url] if url else [])]
    columns = ("messages_column", "prompt_column", "output_column")
    for name in ("config", "split", "max_samples", *columns, *SAMPLING, "max_tokens", "seed"):
        if (value := getattr(settings, name)) is not None:
            words += [flag(name), str(value)]
    words.append("--enable-thinking" if settings.thinking else "--no-enable-thinking")
    words += _constraint_words(settings)
    return shlex.join(words + [without_secrets(word) for _, given in given_options(engine) for word in given])


def _constraint_words(settings: GenerationSettings) -> list[str]:
    if settings.constraint is None:
        return []
    kind = settings.constraint.kind
    value = settings.constraint.spec[kind]
    if kind == "choice":
        return [word for choice in value for word in ("--choice", choice)]
    if kind in ("json", "json_object"):
        return ["--json-schema", json.dumps(value if kind == "json" else {"type": "object"})]
    return [f"--{kind}", value]


def _public(value: Any, name: str = "") -> Any:
    """A path becomes its last part, and an address or a key is hidden, also inside JSON.

    `name` is the option or key that has this value, where it was passed on to vLLM.
    """
    if _PRIVATE_NAME.search(name):
        return _HIDDEN
    if isinstance(value, dict):
        return {key: _public(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_public(each, name) for each in value]
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        try:
            return json.dumps(_public(json.loads(value), name))
        except (ValueError, RecursionError):
            return _HIDDEN
    if "/" not in value and "\\" not in value:
        return _HIDDEN if name and _ADDRESS.search(value) else value
    if HUB_NAME.fullmatch(value) and not Path(value).exists():
        return value
    return _HIDDEN if "://" in value else PureWindowsPath(value).name  # which splits at either slash


def _public_engine(engine: Engine) -> Engine:
    words, name = [], ""
    for word in engine.vllm_args:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            words.append(name + equals + (_public(value, name) if equals else ""))
        else:
            words.append(_public(word, name))
    model, tokenizer = _public(engine.model), _public(engine.tokenizer)
    return replace(engine, model=model, tokenizer=tokenizer, vllm_command=None, vllm_args=tuple(words))


def card(
    summary: Mapping[str, Any], out: Path, url: str | None, used: Engine, settings: GenerationSettings
) -> str:
    source, used = _public(summary["source"]), _public_engine(used)
    command = command_line(source, Path(out.name), url and "SERVER_URL", used, settings)
    rows, tokens, engine = summary["rows"], summary["tokens"], summary["engine"]
    version = f", version {_code(engine['version'])}" if engine["version"] else ""
    context = f"{engine['max_model_len']:,} tokens" if engine["max_model_len"] else "not published"
    unreported = f" ({tokens['unreported_rows']:,} rows reported none)" if tokens["unreported_rows"] else ""
    run = {
        "Source": f"{_code(source)}, split {_code(settings.split)}",
        "Input column": _code(settings.input_column),
        "Model": _code(str(used.model)),
        "Engine": engine["kind"] + version,
        "Context length": context,
        "Hardware": engine["hardware"] or "unknown: the server was started elsewhere",
        "Started": summary["started_at"],
    }
    counts = {
        "Rows": f"{rows['total']:,}",
        "Processed": f"{rows['ok']:,}",
        "Skipped, as too long": f"{rows['skipped']:,}",
        "Failed": f"{rows['failed']:,}",
        "Processed, but cut at the token limit": f"{rows['incomplete']:,}",
        "Processed, but not valid under their constraint": f"{rows['invalid']:,}",
        "Prompt tokens": f"{tokens['prompt']:,}{unreported}",
        "Generated tokens": f"{tokens['completion']:,}{unreported}",
    }
    sampling = {f"`{name}`": _code(json.dumps(value)) for name, value in settings.deciding().items()}
    seeding = "" if settings.seed is None else " Row *n* is sampled with `seed` + *n*."
    fence = "`" * max(3, _longest_ticks(command) + 1)
    dummy = "\n**The model had random weights, so the text means nothing.**\n"
    return f"""\
---
tags:
- generated
- synthetic
- datasys-trace
configs:
- config_name: default
  data_files:
  - split: train
    path: {summary["data_files"]}
---

# Generated responses

Every row and column of the source, with a model's answer in {_code(settings.output_column)}.
{dummy if engine["dummy_weights"] else ""}
{_table("Run", run)}
{_table("Count", counts)}
## Sampling

{_table("Setting", sampling)}
`max_tokens` shrinks to what the context leaves.{seeding}

## The output column

| Field | Meaning |
|---|---|
| `status` | `ok`, `failed`, or `skipped` for a prompt that does not fit the context |
| `text`, `reasoning_content` | The answer, and the reasoning where a parser split it off |
| `finish_reason` | The engine's: `stop`, or `length` at the token limit |
| `prompt_tokens`, `completion_tokens` | The engine's counts, reasoning included |
| `error` | Why the row failed or was skipped |
| `complete` | The model stopped by itself |
| `valid`, `captures` | Under a constraint: whether the text meets it, and what it captures, as JSON text |

## Reproduce

Local paths are cut to their last part, and addresses and keys are left out.

{fence}bash
{command}
{fence}
"""


def _table(title: str, values: Mapping[str, str]) -> str:
    rows = "".join(f"| {key} | {value} |\n" for key, value in values.items())
    return f"| {title} | Value |\n|---|---|\n{rows}"


def _code(text: str) -> str:
    """Names come from users and servers, so they must not act as markup."""
    ticks = _longest_ticks(text)
    fence, pad = "`" * (ticks + 1), " " if ticks else ""
    return fence + pad + " ".join(text.splitlines()).replace("|", "\\|") + pad + fence


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)
