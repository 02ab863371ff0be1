"""Find the terms with which the simulator best repeats some runs.

A simulation jumps as an arrival meets a step at another phase, so it has no useful derivative. Each round
therefore simulates a cloud of nearby guesses, takes the slopes from a regression over the cloud, and makes a
Gauss-Newton move. The terms start from the runs' own plainest facts and from physics, which also hold
those that the data can't settle. Nothing depends on luck: the cloud is seeded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from tracesim.calibration.observed import Recording, at_once, most_at_once, quantile
from tracesim.calibration.terms import Prior
from tracesim.profile import StepTime

ROUNDS = 8

_FIRST_REACH, _REACH, _MOST_REACH = 0.25, 3.0, 0.7
_MOVES = (1.0, 0.6, 0.3, 0.1, 0.0)
_BOUND = 4.0  # spreads from the start
_LEAST_NOISE = 0.008  # of one request's time: the formula is no better than that
_INDEPENDENT = 40  # a run's requests share its steps, so they count as no more than this many
_MEAN_NOISE = 0.015
_GAP_NOISE, _GAP_WEIGHT = 0.3, 20
_PLATEAU = 5  # requests that must meet a peak that is no round number, for it to pass for a limit
# Steps that are added to a request's wait and to its decoding, as a few milliseconds of chance in the front
# end or the client would otherwise be a large share of a short one.
_TTFT_FLOOR, _TPOT_FLOOR = 2, 3
_UNSETTLED = 0.6
_CLEARLY = 8.0  # the loss by which one value of a limit must beat another
_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768)


@dataclass(frozen=True, eq=False)
class Solution:
    terms: StepTime
    recordings: Sequence[Recording]  # with the limits that were found
    unsettled: list[str]
    undecided: set[str]  # limits of which another value fits as well


@dataclass(frozen=True, eq=False)
class _Round:
    """The misses near a point, as a plane. `bend` is how far each strays from it within the cloud.

    Near saturation, a request that does not wait at the point waits long a little way off. Its slope is then
    steep and its miss small, which would pin the fit there if its bend did not count against it.
    """

    point: Array
    slopes: Array
    bend: Array
    noise: Array
    share: Array

    def weights(self, misses: Array) -> Array:
        return self.share / (self.noise**2 + (misses / 2) ** 2 + self.bend**2)

    def doubt(self, misses: Array) -> tuple[Array, Array]:
        """The share of the starting variance that is left along some axes, and those axes."""
        seen, axes = np.linalg.eigh((self.slopes * self.weights(misses)) @ self.slopes.T)
        return 1 / (1 + np.maximum(seen, 0)), axes

    def moved(self, misses: Array) -> Array:
        kept, axes = self.doubt(misses)
        move = -(axes * kept @ axes.T) @ (self.slopes @ (self.weights(misses) * misses) + self.point)
        return np.clip(self.point + np.outer(_MOVES, move), -_BOUND, _BOUND)

    def losses(self, points: Array, misses: Array) -> Array:
        """Cauchy's, so that a few requests that met another step than in the real run count for little."""
        return 4 * np.log1p((misses / self.noise / 2) ** 2) @ self.share + (points**2).sum(axis=1)


def solve(
    recordings: Sequence[Recording],
    unknown: Sequence[set[str]],
    advance: Callable[[float], None],
    seed: int = 0,
) -> Solution:
    """`unknown` names, for each recording, the limits to look for too."""
    prior, random = Prior.of(recordings), np.random.default_rng(seed)
    point, reach = np.zeros(prior.size), _FIRST_REACH * np.eye(prior.size)
    undecided: set[str] = set()
    with ThreadPoolExecutor(min(pl.thread_pool_size(), 8)) as threads:

        def misses(runs: Sequence[Recording], points: Iterable[Array]) -> Array:
            return np.array(list(threads.map(lambda one: _misses(runs, prior, one), points)))

        def best(runs: Sequence[Recording], near: _Round) -> tuple[float, Array]:
            tried = near.moved(misses(runs, [near.point])[0])
            losses = near.losses(tried, misses(runs, tried))
            return losses.min(), tried[losses.argmin()]

        def with_gaps(
            loss: float, at: Array, runs: Sequence[Recording]
        ) -> tuple[float, float, Array, Sequence[Recording]]:
            return loss + sum(_gap_loss(run, prior.terms(at)) for run in runs), loss, at, runs

        for number in range(ROUNDS):
            # Each direction is tried both ways, which cancels the curvature.
            offsets = np.linalg.qr(random.normal(size=reach.shape))[0] * np.sqrt(prior.size) @ reach
            up, down = (misses(recordings, point + sign * offsets) for sign in (1, -1))
            here = misses(recordings, [point])[0]
            bend = np.sqrt((((up + down) / 2 - here) ** 2).mean(axis=0))
            near = _Round(point, np.linalg.solve(offsets, (up - down) / 2), bend, *_noise(recordings, here))
            kept, axes = near.doubt(here)
            reach = (axes * np.minimum(_REACH * np.sqrt(kept), _MOST_REACH)).T
            loss, point = best(recordings, near)
            undecided = undecided if number % 3 else set()
            for name in () if number % 3 else sorted(set().union(*unknown)):
                held = with_gaps(loss, point, recordings)
                others = _other_values(recordings, unknown, name)
                found = sorted(
                    (with_gaps(*best(runs, near), runs) for runs in others), key=lambda one: one[0]
                )
                if found and found[0][0] < held[0] - _CLEARLY:
                    held = found.pop(0)
                if not found or found[0][0] < held[0] + _CLEARLY:
                    undecided.add(name)
                _, loss, point, recordings = held
            advance(1)
    return Solution(
        prior.terms(point), recordings, prior.unsettled(axes * kept @ axes.T, _UNSETTLED), undecided
    )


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


def _misses(recordings: Sequence[Recording], prior: Prior, point: Array) -> Array:
    """For TTFT and TPOT in each run: the log of simulated over real, for the mean and for each request."""
    parts: list[Array] = []
    terms, step_s = prior.terms(point), prior.step_ms / 1000
    for recording, room in zip(recordings, prior.rooms(point, recordings), strict=True):
        floors = _TTFT_FLOOR * step_s, _TPOT_FLOOR * step_s / recording.later_tokens
        for times, floor, shares in zip(
            recording.against(terms, room), floors, recording.shares, strict=False
        ):
            simulated, real = (one + floor for one in times)
            if len(real):
                parts += [np.log([(simulated @ shares) / (real @ shares)]), np.log(simulated / real)]
    return np.concatenate(parts)


def _noise(recordings: Sequence[Recording], misses: Array) -> tuple[Array, Array]:
    """How large each miss is expected to be, and the share of an observation that it counts for."""
    noise, share, at = np.empty(len(misses)), np.ones(len(misses)), 0
    for shares in (shares for recording in recordings for shares in recording.shares if len(shares)):
        each, total = slice(at + 1, at + 1 + len(shares)), min(shares.sum(), _INDEPENDENT)
        noise[each] = typical = np.hypot(1.5 * quantile(np.abs(misses[each]), shares, 0.5), _LEAST_NOISE)
        noise[at] = np.hypot(typical / np.sqrt(total), _MEAN_NOISE)
        share[each], at = shares * total / shares.sum(), each.stop
    return noise, share
