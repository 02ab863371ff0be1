"""What the user asks of a replay, checked before anything is read or started."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from replay.prompts.constraints import Constraint
from replay.wire.client import DEFAULT_TIMEOUT_S
from replay.wire.reply import Api
from traceio.common.durations import duration_given
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain

GOODPUT_LIMITS = ("ttft_ms", "tpot_ms", "latency_ms")
# These only judge the results, so a resumed run may change them.
JUDGING = ("strict", "goodput")


@dataclass(frozen=True)
class Settings:
    """Each field is the command's option of the same name."""

    all: bool = False
    limit: int | None = None
    speed: float | None = None
    concurrency: int | None = None
    max_gap: float = 10.0
    max_output: int | None = None
    free_output: bool = False
    over_context: Literal["skip", "clip"] = "skip"
    api: Api | None = None
    thinking: bool | None = None
    constraint: Constraint | None = None
    timeout: float = DEFAULT_TIMEOUT_S
    warmup: int = 0
    shared_cache: bool = False
    goodput: dict[str, float] | None = None
    strict: bool = False
    turns: Literal["wait", "clock"] | None = None
    session_rate: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.goodput, Mapping):
            limits = {name: duration_given(ms, name, "ms") for name, ms in self.goodput.items()}
            object.__setattr__(self, "goodput", limits)
        make_plain(self, durations=("max_gap", "timeout"))
        if self.all and self.limit is not None:
            raise TraceError("Give --all or --limit, not both.")
        if self.turns not in (None, "wait", "clock"):
            raise _bad("turns", "wait or clock", self.turns)
        if self.session_rate is not None and (self.concurrency is not None or self.turns == "clock"):
            raise TraceError("--session-rate goes with neither --concurrency nor --turns clock.")
        for name, least in (("limit", 1), ("concurrency", 1), ("max_output", 1), ("warmup", 0)):
            value = getattr(self, name)
            if (value is not None or name == "warmup") and not (
                type(value) is int and least <= value < 2**31
            ):
                raise _bad(name, f"a whole number from {least} to {2**31 - 1:,}", value)
        for name in ("speed", "session_rate"):
            if (value := getattr(self, name)) is not None and not _is_positive(value):
                raise _bad(name, "a finite number above 0", value)
        if not (_is_positive(self.timeout) and self.timeout < 1e9):
            raise _bad("timeout", "a finite number above 0 and below 1e9", self.timeout)
        if self.max_gap != math.inf and not _is_positive(self.max_gap):
            raise _bad("max_gap", "a number of seconds above 0, or inf for no cap", self.max_gap)
        if self.over_context not in ("skip", "clip"):
            raise _bad("over_context", "skip or clip", self.over_context)
        if self.api not in (None, "completions", "chat"):
            raise _bad("api", "completions or chat", self.api)
        if not isinstance(self.goodput, Mapping | None):
            raise _bad("goodput", 'a mapping, such as {"ttft_ms": 500}', self.goodput)
        for name, value in (self.goodput or {}).items():
            if name not in GOODPUT_LIMITS or not _is_positive(value):
                raise _bad(
                    "goodput", f"NAME=MS with a name in {', '.join(GOODPUT_LIMITS)}", f"{name}={value}"
                )

    def stored(self) -> dict[str, Any]:
        """As plain JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {
            "max_gap": None if self.max_gap == math.inf else self.max_gap,
            "constraint": self.constraint.spec if self.constraint else None,
        }


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _bad(name: str, wanted: str, value: object) -> TraceError:
    return TraceError(f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")
