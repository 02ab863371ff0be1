"""Which requests of a run shared a prefix, guessed from their cached tokens, as the trace is not at hand.

The simulator is told each request's hit, so a wrong guess changes only how much of the cache is held twice.
"""

from collections import Counter

import numpy as np

from analysis.cache.blocks import Array

_LOOK_BACK = 400  # requests
_NEIGHBOURS = 5  # lengths of hit on either side, which show how often chance repeats one


def guess_prefixes(blocks: Array, hits: Array) -> tuple[Array, Array]:
    """A number for each whole block of each prompt, equal where shared, and where each prompt starts.

    A hit of a length that is far commoner than its neighbours is one common prefix, such as a system prompt.
    Any other continues the latest prompt of just that length, or failing that, repeats the latest such hit.
    """
    starts = np.cumsum(blocks) - blocks
    numbers = np.arange(blocks.sum(), dtype=np.int32)
    counts = Counter(hits.tolist())
    with_hit: dict[int, int] = {}
    with_length: dict[int, int] = {}
    for request, (length, hit) in enumerate(zip(blocks.tolist(), hits.tolist(), strict=True)):
        if hit:
            usual = np.median([counts[near] for near in range(hit - _NEIGHBOURS, hit + _NEIGHBOURS + 1)])
            sources = [with_length.get(hit), with_hit.get(hit)]
            if counts[hit] > usual + 3 * np.sqrt(usual + 1):
                sources.reverse()
            sources.append(_first_to_compute(blocks, hits, request))
            source = next((source for source in sources if source is not None), None)
            if source is not None:
                numbers[starts[request] :][:hit] = numbers[starts[source] :][:hit]
        with_hit[hit] = with_length[length] = request
    return numbers, starts


def _first_to_compute(blocks: Array, hits: Array, request: int) -> int | None:
    """Of the recent requests that computed the hit's last block, the one whose prompt ends soonest."""
    recent = np.arange(max(request - _LOOK_BACK, 0), request)[::-1]
    able = recent[(blocks[recent] >= hits[request]) & (hits[recent] < hits[request])]
    return int(able[blocks[able].argmin()]) if len(able) else None
