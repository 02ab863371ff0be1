"""The smallest size that passes, where a larger one usually does better, but not always."""

from __future__ import annotations

from collections.abc import Callable

from tracesim.planning.answer import TrialOutcome

_CLEAR_MISSES = 2
_NEAR = 1.05  # a miss by less may be chance, so the sizes below it are tried too
_MOST_MISSES = 6


def edge(passes: Callable[[int], bool], start: int, most: int, stride: int = 1) -> int | None:
    """A number from 1 to `most` that passes while the one below fails. Strides double away from `start`."""
    fails, works = 0, most + 1
    at = min(max(start, 1), most)
    while works - fails > 1:
        if passes(at):
            works = at
        else:
            fails = at
        if works > most:
            at = min(fails + stride, most)
        elif fails:
            at = (fails + works) // 2
        else:
            at = max(works - stride, (works + 1) // 2)
        stride *= 2
    return works if works <= most else None


def smallest(
    outcome: Callable[[int], TrialOutcome],
    start: int,
    most: int,
    stride: int,
    every_up_to: int,
    patient: bool,
) -> int | None:
    """Find an edge, then look below it, and go on from any size there that passes.

    The look ends after two misses, of which a `patient` search counts only clear ones. Below an edge of at
    most `every_up_to`, it takes in every size. `outcome` should remember its results.
    """

    def passes(size: int) -> bool:
        return outcome(size).meets

    def below(top: int) -> int | None:
        clear = 0
        for misses, size in enumerate(range(top - 1, 0, -1)):
            if top > every_up_to and (clear == _CLEAR_MISSES or misses == _MOST_MISSES):
                break
            if (found := outcome(size)).meets:
                return size
            clear += found.overloaded or found.strain > _NEAR or not patient
        return None

    best = edge(passes, start, most, stride)
    while lower := below(best or most + 1):
        best = edge(passes, lower, lower)
    return best
