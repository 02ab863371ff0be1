"""The known formats: how each is recognised, and which of its columns plays which role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from traceio.common.display import mask_model
from traceio.common.errors import TraceError
from traceio.values import coerce

COUNTS = ("input_tokens", "output_tokens", "token_count", "reused_buckets", "total_buckets", "block_size")
DURATIONS = {"latency_s": 1, "latency_ms": 1000}  # units in a second
TIMES = ("arrival", "end")
PROMPTS = ("messages", "prompt")
REQUEST_KEYS = (*PROMPTS, "prompt_token_ids")
MOONCAKE_BLOCK_SIZE = 512
_ONE_NAME = ("arrival", *PROMPTS, "body")  # the first rows settle these: a name may carry the time unit


@dataclass(frozen=True)
class Options:
    """The arguments of `read` that change its result."""

    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    time_unit: str | None = None
    block_size: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    skip_bad: bool = False

    def __post_init__(self) -> None:
        choices = {
            "format": FORMATS,
            "time_unit": tuple(coerce.NS_PER_UNIT),
            "decimal": (".", ","),
            "date_order": ("dmy", "mdy"),
        }
        for name, known in choices.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise TraceError(f"Unknown {name} {value!r}. Choose from: {' '.join(known)}")
        size = self.block_size
        if size is not None and (type(size) is not int or not 1 <= size <= coerce.MAX_COUNT):
            raise TraceError(f"The block size is {size!r}. Give a whole number of tokens, 1 or more.")
        for role in self.columns:
            if role not in ROLES:
                raise TraceError(f"Unknown column role {role!r}. The roles are: {', '.join(ROLES)}.")

    def key(self) -> list[tuple[str, Any]]:
        """The options that are set, in a form that adding an option later does not change."""
        values = vars(self) | {"columns": sorted(self.columns.items())}
        return sorted((name, value) for name, value in values.items() if value)


@dataclass(frozen=True)
class _Format:
    marks: tuple[str, ...]  # a file is of this format if it has all the columns of any one entry
    columns: Mapping[str, str]  # role -> folded names, the likeliest first
    time_unit: str | None = None
    block_size: int | None = None


_MOONCAKE = {
    "id": "id",
    "arrival": "timestamp",
    "input_tokens": "input_length",
    "output_tokens": "output_length",
    "block_ids": "hash_ids",
    "block_size": "block_size",
}
_OWN = {
    "id": "id custom_id request_id",
    "arrival": "arrival timestamp created_at arrival_s arrival_ms timestamp_s timestamp_ms",
    "end": "end finished_at",
    "latency_s": "latency_s",
    "latency_ms": "latency_ms",
    "model": "model",
    "ok": "ok status",
    "input_tokens": "input_tokens prompt_tokens input_length reported_token_input usage.prompt_tokens",
    "output_tokens": (
        "output_tokens completion_tokens output_length reported_token_output usage.completion_tokens"
    ),
    "token_count": "token_count",
    "block_ids": "block_ids",
    "block_size": "block_size",
    "reused_buckets": "reused_buckets",
    "parameters": "model_parameters",
    "messages": "messages",
    "prompt": "prompt prompt_token_ids",
    "body": "body",
    **{name: name for name in coerce.PARAMETERS},
    "max_tokens": "max_completion_tokens max_tokens",  # vLLM prefers the first too
}

# In the order of detection: Bailian has all of Mooncake's keys.
_FORMATS = {
    "swissai-reuse": _Format(
        ("created_at bucket_ids reused_buckets",),
        {
            "id": "id",
            "arrival": "created_at",
            "block_ids": "bucket_ids",
            "total_buckets": "total_buckets",
            "reused_buckets": "reused_buckets",
        },
        block_size=16,
    ),
    "swissai": _Format(
        ("created_at reported_token_input", "created_at bucket_ids", "created_at model_parameters"),
        {
            "id": "id",
            "arrival": "created_at",
            "end": "finished_at",
            "model": "model",
            "ok": "status",
            "input_tokens": "reported_token_input",
            "output_tokens": "reported_token_output",
            "token_count": "token_count",
            "block_ids": "bucket_ids",
            "parameters": "model_parameters",
            **{name: f"{name} model_parameters.{name}" for name in coerce.PARAMETERS},
        },
        block_size=16,
    ),
    "bailian": _Format(("chat_id timestamp input_length",), {**_MOONCAKE, "id": "chat_id"}, "s", 16),
    "mooncake": _Format(
        ("timestamp input_length output_length", "input_length hash_ids"),
        {**_MOONCAKE, "model": "model"},
        "ms",
        MOONCAKE_BLOCK_SIZE,
    ),
    "azure": _Format(
        ("timestamp contexttokens", "timestamp context_tokens generated_tokens"),
        {
            "arrival": "timestamp",
            "input_tokens": "contexttokens context_tokens",
            "output_tokens": "generatedtokens generated_tokens",
        },
    ),
    "burstgpt": _Format(
        ("timestamp request_tokens response_tokens",),
        {
            "arrival": "timestamp",
            "latency_s": "elapsed_time",
            "model": "model",
            "input_tokens": "request_tokens",
            "output_tokens": "response_tokens",
        },
        "s",
    ),
    "vidur": _Format(
        ("arrived_at num_prefill_tokens num_decode_tokens",),
        {"arrival": "arrived_at", "input_tokens": "num_prefill_tokens", "output_tokens": "num_decode_tokens"},
        "s",
    ),
    "chat": _Format(
        ("messages", "prompt", "prompt_token_ids", "custom_id body", "body.messages", "body.prompt"), _OWN
    ),
    "table": _Format(
        (
            "arrival",
            *(
                f"{time} {tokens}"
                for time in _OWN["arrival"].split()
                for tokens in ("input_tokens", "prompt_tokens", "usage.prompt_tokens")
            ),
        ),
        _OWN,
    ),
}
FORMATS = tuple(_FORMATS)
ROLES = tuple(role for role in _OWN if role not in ("block_size", "reused_buckets"))

# The reuse files name their model only in the file's name.
_REUSE_MODELS = {
    "qwen3_32b_": "Qwen/Qwen3-32B",
    "llama3_70b_": "meta-llama/Llama-3.3-70B-Instruct",
    "qwen380b_thinking_": "Qwen/Qwen3-Next-80B-A3B-Thinking",
    "qwen380b_instruct_": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "apertus_70b_": "swissai/Apertus-70B-Instruct",
}


@dataclass(frozen=True)
class Layout:
    """How to read one file."""

    format: str
    # Role -> folded names, of which a row's first that is not null counts. A dot reaches into an object.
    columns: Mapping[str, Sequence[str]]
    present: frozenset[str] = frozenset()  # the roles seen in the first rows
    time_unit: str | None = None  # None where times are dates
    end_unit: str | None = None
    unit_assumed: bool = False  # the unit is the format's, and the user has confirmed neither
    block_size: int | None = None
    decimal: str | None = None
    date_order: str | None = None
    model: str | None = None
    timed: bool = True
    spellings: Mapping[str, str] = field(default_factory=dict)  # folded name -> as the file has it
    awaited: Mapping[str, str] = field(default_factory=dict)  # role -> the error, if no later row has it

    def names(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.columns.get(role, ())]

    def spelled(self, role: str) -> str:
        seen = [self.spellings[name] for name in self.names(role) if name in self.spellings]
        return " or ".join(seen) or self.columns[role][0]

    @property
    def has_prompts(self) -> bool:
        return self.format == "chat" or not self.present.isdisjoint((*PROMPTS, "body"))


def flatten(row: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """A row's values by folded name, with those of inner objects under dotted names too."""
    flat = {}
    for key, value in row.items():
        name = coerce.fold(str(key))
        flat[name] = value
        if depth and isinstance(value, dict):
            flat |= {f"{name}.{inner}": item for inner, item in flatten(value, depth - 1).items()}
    return flat


def recognise(names: Sequence[str], options: Options) -> str | None:
    """The format that has these folded column names."""
    for format, known in _FORMATS.items():
        if any(set(mark.split()) <= set(names) for mark in known.marks):
            return format
    mapped = {coerce.fold(name) for name in options.columns.values() if name}
    return "table" if mapped & set(names) else None


def choose_layout(
    name: str, rows: Sequence[Mapping[str, Any]], options: Options, keys_vary: bool = False
) -> Layout:
    """Decide from a file's first rows how to read all of it. With `keys_vary`, later rows may have more."""
    head = [flatten(row) for row in rows]
    names = list(dict.fromkeys(key for row in head for key in row))
    spellings = {coerce.fold(key): key.strip() for row in rows for key in row}
    shown = [mask_model(spellings.get(key, key))[:40] for key in names[:20]]
    listed = ", ".join(shown) + (", ..." if len(names) > 20 else "")
    format = options.format or recognise(names, options)
    if format is None and not options.columns:
        raise TraceError(
            f"{name}: no known format has the columns {listed}. Map your own with --column arrival=NAME "
            "--column input_tokens=NAME --column output_tokens=NAME."
        )
    format = format or "table"
    known = _FORMATS[format]
    synonyms = _choose_names(known, head, options)
    columns = {role: next((n for n in found if n in names), found[0]) for role, found in synonyms.items()}
    present = frozenset(role for role, column in columns.items() if column in names)
    if format == "table" and present & {*PROMPTS} and not options.format:
        format = "chat"
    may_lack_times = format == "chat" or (format == "mooncake" and "input_tokens" in present)
    needed = ["arrival"] * (not may_lack_times)
    if known.columns is not _OWN and not format.startswith("swissai"):
        needed += ["input_tokens", *["output_tokens"] * ("block_ids" not in present)]
    awaited = {}
    for role in [role for role, column in options.columns.items() if column] + needed:
        if role not in present:
            wanted = options.columns.get(role) or columns.get(role, role)
            awaited[role] = f"{name} has no column {wanted!r}, only {listed}. Give --column {role}=NAME."
            if not keys_vary or role in (*needed, *_ONE_NAME):
                raise TraceError(awaited[role])

    def values(*roles: str) -> list[Any]:
        cells = (row.get(columns[role]) for role in roles if role in present for row in head)
        return [cell for cell in cells if not coerce.is_missing(cell)]

    def proven(proof: Callable[[str], str | None], *roles: str) -> str | None:
        found = {proof(value) for value in values(*roles) if isinstance(value, str)} - {None}
        return found.pop() if len(found) == 1 else None

    # A format's unit holds for its own time column, not for one that the user maps.
    usual_unit = None if "arrival" in options.columns and not options.format else known.time_unit
    unit = None
    if numbers := _numeric_times(values("arrival")):
        unit = options.time_unit or named_unit(columns["arrival"]) or usual_unit
        if unit is None:
            raise _no_unit(name, spellings.get(columns["arrival"], columns["arrival"]), numbers[0])
    elif not values("arrival"):
        unit = options.time_unit or usual_unit
    end_suffix = named_unit(columns.get("end", ""))
    own_unit = unit and end_suffix and end_suffix != named_unit(columns.get("arrival", ""))
    sizes = Counter(size for size in map(coerce.integer, values("block_size")) if size and size > 0)
    models = (
        model for start, model in _REUSE_MODELS.items() if coerce.fold(Path(name).name).startswith(start)
    )
    return Layout(
        format,
        synonyms,
        present,
        time_unit=unit,
        end_unit=end_suffix if own_unit else unit,
        unit_assumed=bool(unit and usual_unit and not options.time_unit and not options.format),
        block_size=options.block_size or (sizes.most_common(1)[0][0] if sizes else known.block_size),
        decimal=options.decimal or proven(coerce.decimal_mark, *COUNTS, *TIMES, *DURATIONS),
        date_order=options.date_order or proven(coerce.proven_date_order, *TIMES),
        spellings=spellings,
        awaited=awaited,
        model=next(models, None) if format == "swissai-reuse" else None,
        timed=not may_lack_times or bool(values("arrival")),
    )


def _no_unit(name: str, column: str, number: float) -> TraceError:
    guess = coerce.epoch_unit(number)
    remedy = f"As a Unix time, --time-unit {guess} fits." if guess else "Give --time-unit s, ms, us or ns."
    return TraceError(f"{name}: {column} holds numbers such as {number:.15g}, in no stated unit. {remedy}")


def named_unit(column: str) -> str | None:
    suffix = re.search(r"_(s|ms|us|ns)$", column)
    return suffix[1] if suffix else None


def _choose_names(
    known: _Format, head: Sequence[Mapping[str, Any]], options: Options
) -> dict[str, list[str]]:
    """Each role's names: the format's, then those of a user's log, which may only look like the format."""
    names = {name for row in head for name in row}
    mapped = {role: coerce.fold(column) for role, column in options.columns.items()}
    batch_file = "custom_id" in names and "body" in names
    columns = {}
    for role in {**known.columns, **_OWN}:
        spellings = known.columns.get(role, "")
        if role != "arrival":
            spellings += " " + _OWN.get(role, "")
        choices = list(dict.fromkeys(spellings.split()))
        if batch_file and role in ("model", *coerce.PARAMETERS):
            choices += [f"body.{choice}" for choice in choices]
        if role in _ONE_NAME:
            choices = [next((choice for choice in choices if choice in names), choices[0])]
        columns[role] = [choice for choice in choices if choice not in mapped.values()]
    # A log's own `body` may be anything, so it counts only where it looks like a request.
    bodies = (coerce.structure(row.get("body")) for row in head)
    if not (batch_file or any(isinstance(body, dict) and body.keys() & REQUEST_KEYS for body in bodies)):
        columns.pop("body", None)
    if names.intersection(columns["parameters"]):
        columns = {role: found for role, found in columns.items() if role not in coerce.PARAMETERS}
    if not mapped.keys().isdisjoint(("end", *DURATIONS)):
        columns = {role: found for role, found in columns.items() if role not in ("end", *DURATIONS)}
    columns |= {role: [column] if column else [] for role, column in mapped.items()}
    return {role: found for role, found in columns.items() if found}


def _numeric_times(times: Sequence[Any]) -> list[float]:
    """The times as numbers, if most of them are. One odd value must not decide for the file."""
    numbers = []
    for value in times:
        try:
            numbers.append(float(coerce.quantity(value, ".") or 0))
        except ValueError:
            continue
    return numbers if 2 * len(numbers) >= len(times) else []
