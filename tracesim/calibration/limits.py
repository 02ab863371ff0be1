"""Find the batch limits that a server did not state, by fitting again with each likely value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from tracesim.calibration.observed import Recording, at_once, most_at_once
from tracesim.calibration.terms import Prior
from tracesim.profile import StepTime

_GAP_NOISE, _GAP_WEIGHT = 0.3, 20
_PLATEAU = 5  # requests that must meet a peak that is no round number, for it to pass for a limit
_CLEARLY = 8.0  # the loss by which one value of a limit must beat another
_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768)


class Guess(NamedTuple):
    """A point, with the limits that its recordings have."""

    loss: float
    point: Array
    recordings: Sequence[Recording]


def with_best_limits(
    held: Guess, unknown: Sequence[set[str]], prior: Prior, best: Callable[[Sequence[Recording]], Guess]
) -> tuple[Guess, set[str]]:
    """Try the other values of each unknown limit in turn. Also gives the limits with no clear winner."""

    def score(guess: Guess) -> float:
        return guess.loss + sum(_gap_loss(run, prior.terms(guess.point)) for run in guess.recordings)

    held_score, undecided = score(held), set()
    for name in sorted(set().union(*unknown)):
        rivals = [best(runs) for runs in _other_values(held.recordings, unknown, name)]
        scores = list(map(score, rivals))
        if scores and min(scores) < held_score - _CLEARLY:
            winner = int(np.argmin(scores))
            held, held_score = rivals[winner], scores.pop(winner)
        if not scores or min(scores) < held_score + _CLEARLY:
            undecided.add(name)
    return held, undecided


def _gap_loss(recording: Recording, terms: StepTime) -> float:
    """The longest pauses between tokens are the longest steps, which show a limit on tokens plainly."""
    real, ours = (
        recording.rows["max_gap_ms"].to_numpy() / 1e3,
        recording.simulate(terms).requests["max_gap_s"],
    )
    if not (known := (real > 0) & (ours > 0)).any():
        return 0.0
    miss = np.log(np.quantile(ours[known], 0.99) / np.quantile(real[known], 0.99))
    return _GAP_WEIGHT * np.log1p((miss / _GAP_NOISE) ** 2)


def _other_values(
    recordings: Sequence[Recording], unknown: Sequence[set[str]], name: str
) -> list[list[Recording]]:
    """The recordings with each other likely value of a limit. Those that do not know it have the same."""
    open_ = [one for one, names in zip(recordings, unknown, strict=True) if name in names]
    peak = max(most_at_once(one.rows) for one in open_)
    reached = sum(int((at_once(one.rows) == peak).sum()) for one in open_)
    values = {
        "async_scheduling": (True, False),
        "max_num_batched_tokens": [budget for budget in _BUDGETS if budget >= peak],
        "max_num_seqs": (peak, max(peak, 1024)) if reached >= _PLATEAU or peak % 8 == 0 else (),
    }[name]
    return [
        [one.with_limit(name, value) if one in open_ else one for one in recordings]
        for value in values
        if value != getattr(open_[0].limits, name)
    ]
