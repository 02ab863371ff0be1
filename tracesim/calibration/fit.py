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
from functools import partial

import numpy as np
import polars as pl

from analysis.cache.blocks import Array
from tracesim.calibration.limits import Guess, with_best_limits
from tracesim.calibration.observed import Recording, value_at_rank
from tracesim.calibration.terms import Prior
from tracesim.profile import StepTime

ROUNDS = 8

_FIRST_REACH, _REACH, _MOST_REACH = 0.25, 3.0, 0.7
_MOVES = (1.0, 0.6, 0.3, 0.1, 0.0)
_BOUND = 4.0  # spreads from the start
_LEAST_NOISE = 0.008  # of one request's time: the formula is no better than that
_INDEPENDENT = 40  # a run's requests share its steps, so they count as no more than this many
_MEAN_NOISE = 0.015
# Steps that are added to a request's wait and to its decoding, as a few milliseconds of chance in the front
# end or the client would otherwise be a large share of a short one.
_TTFT_FLOOR, _TPOT_FLOOR = 2, 3
_UNSETTLED = 0.6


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

        def best(runs: Sequence[Recording], near: _Round) -> Guess:
            tried = near.moved(misses(runs, [near.point])[0])
            losses = near.losses(tried, misses(runs, tried))
            return Guess(losses.min(), tried[losses.argmin()], runs)

        for number in range(ROUNDS):
            # Each direction is tried both ways, which cancels the curvature.
            offsets = np.linalg.qr(random.normal(size=reach.shape))[0] * np.sqrt(prior.size) @ reach
            up, down = (misses(recordings, point + sign * offsets) for sign in (1, -1))
            here = misses(recordings, [point])[0]
            bend = np.sqrt((((up + down) / 2 - here) ** 2).mean(axis=0))
            near = _Round(point, np.linalg.solve(offsets, (up - down) / 2), bend, *_noise(recordings, here))
            kept, axes = near.doubt(here)
            reach = (axes * np.minimum(_REACH * np.sqrt(kept), _MOST_REACH)).T
            guess = best(recordings, near)
            if number % 3 == 0 and any(unknown):
                guess, undecided = with_best_limits(guess, unknown, prior, partial(best, near=near))
            _, point, recordings = guess
            advance(1)
    return Solution(
        prior.terms(point), recordings, prior.unsettled(axes * kept @ axes.T, _UNSETTLED), undecided
    )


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
        noise[each] = typical = np.hypot(1.5 * value_at_rank(np.abs(misses[each]), shares, 0.5), _LEAST_NOISE)
        noise[at] = np.hypot(typical / np.sqrt(total), _MEAN_NOISE)
        share[each], at = shares * total / shares.sum(), each.stop
    return noise, share
