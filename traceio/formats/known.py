"""The list of formats, and the options by which a user overrides what they say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from traceio.common.errors import TraceError
from traceio.formats import (
    coding_agents,
    freeinference,
    gateways,
    langfuse,
    lengths,
    mooncake,
    otel,
    own,
    replies,
    research,
    serving,
    sharegpt,
    swissai,
    tracelab,
    weka,
)
from traceio.formats.record import PROMPTS, Format
from traceio.values import coerce

# The first that matches is taken: Bailian has all of Mooncake's keys.
FORMATS = {
    format.name: format
    for format in (
        serving.DYNAMO,
        serving.BASETEN,
        serving.AIPERF,
        serving.VLLM_BENCH,
        research.CHUTES,
        research.RAGPULSE,
        coding_agents.CLAUDE_CODE,
        coding_agents.CODEX,
        weka.WEKA,
        freeinference.FREEINFERENCE,
        tracelab.TRACELAB,
        tracelab.TRACELAB_CSV,
        gateways.LITELLM,
        gateways.HELICONE,
        gateways.ENVOY,
        langfuse.LANGFUSE,
        otel.OTEL,
        replies.OPENAI_BATCH,
        swissai.REUSE,
        swissai.SWISSAI,
        mooncake.BAILIAN,
        mooncake.MOONCAKE,
        lengths.AZURE,
        lengths.BURSTGPT,
        lengths.VIDUR,
        replies.ANTHROPIC,
        replies.OPENAI,
        sharegpt.SHAREGPT,
        replace(own.CHAT, refine=sharegpt.note_answers),
        own.TABLE,
    )
}
COMPANIONS = frozenset(name for format in FORMATS.values() for name in format.companions)
ROLES = tuple(role for role in own.COLUMNS if role not in ("block_size", "reused_buckets"))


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
    shared_ids: bool = False
    turn_lengths: str | None = None
    keep_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        choices = {
            "format": FORMATS,
            "time_unit": tuple(coerce.NS_PER_UNIT),
            "decimal": (".", ","),
            "date_order": ("dmy", "mdy"),
            "turn_lengths": ("whole", "new"),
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


def recognise(
    names: Iterable[str], options: Options, rows: Sequence[Mapping[str, Any]] | None = None
) -> Format | None:
    """The format that has these folded column names and, if they are given, these flattened rows."""
    blanked = (own.COLUMNS[role].split() for role in PROMPTS if options.columns.get(role) == "")
    found = set(names).difference(*blanked)

    def met(term: str) -> bool:
        name, _, values = term.partition("=")
        if name.startswith("!"):
            return name[1:] not in found
        if not values or rows is None or name not in found:
            return name in found
        return any(str(row.get(name)).strip().lower() in values.split("|") for row in rows)

    for format in FORMATS.values():
        if not any(all(map(met, mark.split())) for mark in format.marks):
            continue
        if refined := format.refine(format, rows) if format.refine and rows is not None else format:
            return refined
    mapped = {coerce.fold(name) for names in options.columns.values() for name in (names, *names.split("+"))}
    return own.TABLE if (mapped - {""}) & found else None
