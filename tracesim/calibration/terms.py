"""Where the fit starts, and how far each term may stray. A point holds one number a term, in spreads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analysis.cache.blocks import Array
from tracesim.calibration.observed import Recording, value_at_rank
from tracesim.profile import StepTime

_KNOTS = np.array([1, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192])
_BUMP = 0.01, 0.06  # how far the curve strays from the roofline: where memory bounds it, and arithmetic
_ROOM = 0.05  # how far a guess at shared prefixes misjudges the blocks that a run held
# Each term as a multiple of one of the two scales, or of none, and the spread of its logarithm.
# Context costs a token's KV bytes over the weights' bytes of a step: 4e-6 for Qwen3-32B, 1e-5 for 8B.
# A pair costs attention's arithmetic over the layers': 3e-5 to 4e-5 of a token at those shapes.
_TERMS = {
    "step_ms": ("step", 1.0, 0.15),
    "token_ms": ("token", 1.0, 0.25),
    "context_token_us": ("step", 5e-3, 0.6),
    "token_pair_ns": ("token", 35.0, 0.5),
    "shared_context": (None, 0.55, 0.5),  # as odds
    "prompt_step_ms": ("step", 0.07, 0.5),
    "sequence_us": ("token", 100.0, 1.0),
    "host_ms": (None, 1.0, 0.7),
    "host_sequence_us": (None, 10.0, 0.7),
    "graph_launch_ms": (None, 6.0, 0.5),
    "eager_launch_ms": (None, 22.0, 0.4),
    "accept_ms": (None, 0.5, 0.4),
    "front_ms": (None, 0.6, 0.4),
    "front_token_us": (None, 0.8, 0.6),
    "reply_token_us": (None, 0.8, 0.4),
    "delay_ms": (None, 6.0, 0.7),
}


@dataclass(frozen=True, eq=False)
class Prior:
    """The two scales: a step that only reads the weights, and a prompt token in a large step."""

    step_ms: float
    token_ms: float
    crowded: int  # runs, each with a number of its own at the end of a point

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> Prior:
        """The quickest requests waited least for others, so they show the scales best.

        A crowd counts for little, or the few requests that ran alone would be lost in it.
        """

        def quickest(values: Array, which: int) -> float:
            return value_at_rank(values, np.concatenate([one.shares[which] for one in recordings]), 0.02)

        step_ms = quickest(np.concatenate([recording.times[1] for recording in recordings]), 1) * 1e3
        ttft_ms = np.concatenate([recording.times[0] for recording in recordings]) * 1e3
        computed = np.concatenate([recording.computed for recording in recordings])
        per_token_ms = np.maximum(ttft_ms - step_ms, ttft_ms / 2) / computed
        return cls(step_ms, quickest(per_token_ms, 0), sum(one.crowded for one in recordings))

    @property
    def size(self) -> int:
        return len(_TERMS) + len(_KNOTS) - 1 + self.crowded

    def rooms(self, point: Array, recordings: Sequence[Recording]) -> list[float]:
        """By how much each run's cache is scaled. It makes up for the guess, and is no part of a profile."""
        scales = iter(np.exp(_ROOM * point[self.size - self.crowded :]))
        return [next(scales) if recording.crowded else 1.0 for recording in recordings]

    def terms(self, point: Array) -> StepTime:
        scales = {"step": self.step_ms, "token": self.token_ms, None: 1.0}
        values = {
            name: float(scales[scale] * usual * np.exp(spread * place))
            for (name, (scale, usual, spread)), place in zip(_TERMS.items(), point, strict=False)
        }
        values["shared_context"] /= 1 + values["shared_context"]
        # A rounded roofline: the longer of reading the weights and of the arithmetic.
        roofline = np.cbrt(values.pop("step_ms") ** 3 + (values.pop("token_ms") * _KNOTS) ** 3)
        curve = np.maximum.accumulate(
            roofline * np.exp(self._bumps @ point[len(_TERMS) : self.size - self.crowded])
        )
        return StepTime(dict(zip(_KNOTS.tolist(), curve.tolist(), strict=True)), **values)

    def unsettled(self, spread: Array, share: float) -> list[str]:
        """The terms that kept more than this share of their starting spread."""
        return [name for name, kept in zip(_TERMS, np.sqrt(np.diag(spread)), strict=False) if kept > share]

    @cached_property
    def _bumps(self) -> Array:
        """Neighbouring knots stray together, and the first never."""
        places = np.log2(_KNOTS[1:])
        alike = np.exp(-np.abs(places[:, None] - places) / 1.5)
        sizes = np.interp(self.token_ms * _KNOTS[1:] / self.step_ms, (0, 1), _BUMP)
        return np.vstack([np.zeros(len(places)), sizes[:, None] * np.linalg.cholesky(alike)])
