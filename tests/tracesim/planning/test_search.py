"""The search, on made-up verdicts."""

import numpy as np
import pytest

from tracesim.planning.answer import TrialOutcome
from tracesim.planning.search import edge, smallest


def verdicts(strain):
    return lambda size: TrialOutcome(strain(size) <= 1, False, strain(size), [], 0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_an_edge_is_found_in_few_tries_from_anywhere(seed):
    for least, start, most, stride in np.random.default_rng(seed).integers(1, [120, 120, 100, 9], (200, 4)):
        tried = []
        found = edge(lambda size: tried.append(size) or size >= least, start, most, stride)  # noqa: B023
        assert found == (least if least <= most else None)
        assert len(set(tried)) == len(tried) <= 14
        assert 1 <= min(tried) <= max(tried) <= most


@pytest.mark.parametrize("start", [1, 8, 40, 64])
def test_sizes_that_pass_below_one_that_fails_are_found(start):
    only_odd = verdicts(lambda size: 0.5 if size >= 11 and size % 2 else 3)
    assert smallest(only_odd, start, 64, 2, 0, patient=False) == 11


def test_near_misses_prolong_the_look_and_a_small_fleet_is_searched_whole():
    noisy = verdicts(lambda size: 0.99 if size >= 30 or size == 25 else 1.02 if size > 20 else 2)
    assert [smallest(noisy, 30, 99, 1, 0, patient) for patient in (False, True)] == [30, 25]
    lone = verdicts(lambda size: 0.5 if size >= 20 or size == 3 else 9)
    assert [smallest(lone, 20, 99, 1, every, patient=True) for every in (0, 32)] == [20, 3]
