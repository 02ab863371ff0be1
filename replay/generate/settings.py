"""What a generation is asked to do."""

import math
from dataclasses import dataclass, replace
from typing import Any

from replay.prompts.constraints import Constraint
from replay.wire.client import DEFAULT_TIMEOUT_S
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Each number's lowest and highest value, and whether the lowest itself is refused.
_RANGES = {
    "max_samples": (1, math.inf, False),
    "temperature": (0, 2, False),
    "top_p": (0, 1, True),
    "top_k": (-1, math.inf, False),
    "min_p": (0, 1, False),
    "repetition_penalty": (0, math.inf, True),
    "max_tokens": (1, math.inf, False),
    "seed": (0, 2**62, False),
    "concurrency": (1, math.inf, False),
    "retries": (0, 100, False),
    "timeout_s": (0, 1e8, True),
}
_WHOLE = ("max_samples", "top_k", "max_tokens", "seed", "concurrency", "retries")


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    split: str = "train"
    config: str | None = None
    max_samples: int | None = None
    messages_column: str | None = None  # "messages", unless there is a prompt column
    prompt_column: str | None = None
    output_column: str = "outputs"
    temperature: float = 0.7
    top_p: float = 0.8
    top_k: int = 20
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int = 16_384
    seed: int | None = None
    thinking: bool = False
    constraint: Constraint | None = None
    concurrency: int = 256
    retries: int = 5
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        make_plain(self, durations=["timeout_s"])
        if self.messages_column is not None and self.prompt_column is not None:
            raise TraceError("Give --messages-column or --prompt-column, not both.")
        if not self.output_column:
            raise TraceError("--output-column needs a name.")
        for name, (low, high, above) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("max_samples", "seed"):
                continue
            is_number = isinstance(value, int if name in _WHOLE else int | float) and math.isfinite(value)
            if not (is_number and low <= value <= high) or (above and value == low):
                kind = "a whole number" if name in _WHOLE else "a number"
                top = f" and at most {high:g}" if high < math.inf else ""
                bounds = f"{'above' if above else 'of at least'} {low}{top}"
                raise TraceError(f"{flag(name)} must be {kind} {bounds}, not {value!r}.")

    @property
    def input_column(self) -> str:
        return self.prompt_column or self.messages_column or "messages"

    def reading(self, column: str) -> "GenerationSettings":
        """With another input column of the same kind."""
        if self.prompt_column is None:
            return replace(self, messages_column=column)
        return replace(self, prompt_column=column)

    def deciding(self) -> dict[str, Any]:
        """The settings that shape an answer, which therefore cannot change on resuming."""
        names = (*SAMPLING, "max_tokens", "seed", "thinking")
        return {name: getattr(self, name) for name in names} | {
            "constraint": self.constraint and self.constraint.spec
        }


def flag(name: str) -> str:
    return "--" + name.removesuffix("_s").replace("_", "-")
