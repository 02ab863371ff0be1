"""Find the terms with which the simulator best repeats some runs.

A simulation jumps as an arrival meets a step at another phase, so it has no useful derivative. Each round
therefore simulates a cloud of nearby guesses, takes the slopes from a regression over the cloud, and makes a
Gauss-Newton move. The terms start from the runs' own plainest facts and from physics, which also hold
those that the data can't settle. Nothing depends on luck: the cloud is seeded.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from analysis.cache.blocks import Array
from tracesim.calibration.observed import Recording
from tracesim.calibration.terms import Prior
from tracesim.profile import StepTime

ROUNDS = 8
_FIRST_REACH, _REACH, _MOST_REACH = 0.25, 3.0, 0.7
_MOVES = (1.0, 0.6, 0.3, 0.1)
_BOUND = 4.0  # spreads from the start
_LEAST_NOISE = 0.015  # of one request's time: the formula is no better than that
_INDEPENDENT = 40  # a run's requests share its steps, so they count as no more than this many
_MEAN_NOISE = 0.03
_UNSETTLED = 0.6


@dataclass(frozen=True, eq=False)
class Solution:
    terms: StepTime
    recordings: Sequence[Recording]  # with the limits that were found
    unsettled: list[str]


def solve(recordings: Sequence[Recording], advance: Callable[[float], None], seed: int = 0) -> Solution:
    prior, random = Prior.of(recordings), np.random.default_rng(seed)
    point, spread = np.zeros(prior.size), np.eye(prior.size)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:

        def misses(points: Array) -> Array:
            return np.array(list(threads.map(lambda one: _misses(recordings, prior.terms(one)), points)))

        reach = _FIRST_REACH * np.eye(prior.size)
        for _ in range(ROUNDS):
            # Each direction is tried both ways, which cancels the curvature.
            directions = np.linalg.qr(random.normal(size=(prior.size, prior.size)))[0] * np.sqrt(prior.size)
            offsets = directions @ reach
            here, up, down = misses(point[None])[0], misses(point + offsets), misses(point - offsets)
            slopes = np.linalg.solve(offsets, (up - down) / 2)
            noise, share = _noise(recordings, here)
            weights = share / noise**2 / (1 + (here / noise / 2) ** 2)
            seen, axes = np.linalg.eigh((slopes * weights) @ slopes.T)
            kept = 1 / (1 + np.maximum(seen, 0))
            spread = axes * kept @ axes.T
            reach = (axes * np.minimum(_REACH * np.sqrt(kept), _MOST_REACH)).T
            move = -spread @ (slopes @ (weights * here) + point)
            tried = np.clip(point + np.outer((*_MOVES, 0), move), -_BOUND, _BOUND)
            losses = _loss(misses(tried), noise, share) + (tried**2).sum(axis=1)
            point = tried[losses.argmin()]
            advance(1)
    return Solution(prior.terms(point), recordings, prior.unsettled(spread, _UNSETTLED))


def _misses(recordings: Sequence[Recording], terms: StepTime) -> Array:
    """For TTFT and TPOT in each run: the log of simulated over real, for the mean and for each request."""
    parts: list[Array] = []
    for recording in recordings:
        for simulated, real in recording.against(terms)[:2]:
            if len(real):
                parts += [np.log([simulated.mean() / real.mean()]), np.log(simulated / real)]
    return np.concatenate(parts)


def _noise(recordings: Sequence[Recording], misses: Array) -> tuple[Array, Array]:
    """How large each miss is expected to be, and the share of an observation that it counts for."""
    noise, share, at = np.empty(len(misses)), np.ones(len(misses)), 0
    for count in (len(real) for recording in recordings for real in recording.times[:2] if len(real)):
        each = slice(at + 1, at + 1 + count)
        noise[each] = typical = np.hypot(1.5 * np.median(np.abs(misses[each])), _LEAST_NOISE)
        noise[at] = np.hypot(typical / np.sqrt(min(count, _INDEPENDENT)), _MEAN_NOISE)
        share[each], at = min(_INDEPENDENT / count, 1), each.stop
    return noise, share


def _loss(misses: Array, noise: Array, share: Array) -> Array:
    """Cauchy's, so that a few requests that met another step than in the real run count for little."""
    return 4 * np.log1p((misses / noise / 2) ** 2) @ share
