"""Which requests of a run shared a prefix, guessed from their cached tokens, as the trace is not at hand.

The simulator is told each request's hit, so a wrong guess changes only how much of the cache is held twice.
"""

from collections import Counter, defaultdict
from random import Random

import numpy as np

from analysis.cache.blocks import Array

_COMMON = 0.7  # of the hits of a common length, where a prompt has that length too
_LOOK_BACK = 400  # requests
_NEIGHBOURS = 5  # lengths of hit on either side, which show how often chance repeats one


def guess_prefixes(blocks: Array, hits: Array) -> tuple[Array, Array]:
    """A number for each whole block of each prompt, equal where shared, and where each prompt starts.

    A hit continues one of the earlier prompts of just that length. But a length that is far commoner than its
    neighbours is mostly one common prefix, such as a system prompt. Choices are seeded draws, as taking
    the latest would join requests that ran together more often than they were.
    """
    starts, random = np.cumsum(blocks) - blocks, Random(0)
    numbers = np.arange(blocks.sum(), dtype=np.int32)
    counts = Counter(hits.tolist())
    with_hit: dict[int, list[int]] = defaultdict(list)
    with_length: dict[int, list[int]] = defaultdict(list)
    for request, (length, hit) in enumerate(zip(blocks.tolist(), hits.tolist(), strict=True)):
        if hit:
            usual = np.median([counts[near] for near in range(hit - _NEIGHBOURS, hit + _NEIGHBOURS + 1)])
            common = (
                counts[hit] > usual + 3 * np.sqrt(usual + 1) and hit < length and random.random() < _COMMON
            )
            sources = (with_hit[hit][-1:] if common else []) or with_length[hit] or with_hit[hit]
            source = random.choice(sources) if sources else _first_to_compute(blocks, hits, request)
            if source is not None:
                numbers[starts[request] :][:hit] = numbers[starts[source] :][:hit]
        with_hit[hit].append(request)
        with_length[length].append(request)
    return numbers, starts


def _first_to_compute(blocks: Array, hits: Array, request: int) -> int | None:
    """Of the recent requests that computed the hit's last block, the one whose prompt ends soonest."""
    recent = np.arange(max(request - _LOOK_BACK, 0), request)[::-1]
    able = recent[(blocks[recent] >= hits[request]) & (hits[recent] < hits[request])]
    return int(able[blocks[able].argmin()]) if len(able) else None
