"""The block pool equals `EngineCache`. Its steps run uncompiled here, so a bad index is an error."""

import random

import numpy as np
import pytest

from analysis.cache import pool as steps
from analysis.cache.engine_cache import EngineCache
from analysis.cache.pool import CLAIM, Pool
from traceio.common.errors import TraceError


def requests_of(rng, id_tokens, size):
    """Each request's prompt, their claims, and the numbers that those refer to."""
    lists, prompts, prefixes, numbers, claims = [()], [], {}, [], np.zeros(40, CLAIM)
    for claim in claims:
        ids = rng.choice(lists)[: rng.randrange(9)] + tuple(rng.choices(range(99), k=rng.randrange(3)))
        length = max(len(ids) * id_tokens + rng.choice([0, 0, -1, 3]), 1)
        lists.append(ids)
        prompts.append([*np.repeat(ids, id_tokens), *[-len(lists)] * 3][:length])
        claim["start"], claim["id_tokens"] = len(numbers), id_tokens
        claim["listed"] = min(length, len(ids) * id_tokens) // size
        numbers += [prefixes.setdefault(ids[: end + 1], len(prefixes)) for end in range(len(ids))]
    return prompts, claims, np.array(numbers)


@pytest.mark.parametrize(("id_tokens", "size"), [(1, 1), (4, 4), (4, 2), (2, 4), (3, 4), (8, 3)])
@pytest.mark.parametrize("usual", [0, 1000], ids=["crowded table", "roomy table"])
def test_caches_of_one_pool_each_equal_an_engine_cache(id_tokens, size, usual):
    hits = overdrawn = 0
    for seed in range(6):
        rng = random.Random(seed)
        prompts, claims, numbers = requests_of(rng, id_tokens, size)
        sizes = [rng.randint(2, 8), rng.randint(10, 40)]
        pool, running = Pool.of(size, numbers, sizes, 0, 0, usual), []
        oracles = [EngineCache(size, usable + 1) for usable in sizes]
        for prompt, claim in zip(prompts, claims, strict=True):
            pool, cache, most = pool.with_space(200), rng.randrange(2), (len(prompt) - 1) // size
            theirs = oracles[cache].start(prompt, 9)
            free, found = steps.free_blocks(pool, cache), steps.look_up(pool, cache, claim, 0, most)
            held = steps.held_hits(pool, cache, claim, most)
            assert steps.take_hits(pool, cache, claim, most) == found == theirs.cached_tokens // size
            assert steps.free_blocks(pool, cache) == free - (found - held)
            steps.allocate(pool, cache, claim, -(-len(prompt) // size))
            steps.fill(pool, cache, claim, len(prompt) // size)
            running.append((cache, claim, theirs, len(prompt)))
            hits += found

            while running and rng.random() < 0.6:
                cache, claim, theirs, length = running.pop(rng.randrange(len(running)))
                generated = rng.randint(1, 9)
                oracles[cache].finish(theirs, generated)
                steps.grow(pool, cache, claim, length + generated - 1)
                steps.release(pool, cache, claim)
            for cache, oracle in enumerate(oracles):
                assert steps.free_blocks(pool, cache) == oracle._blank + len(oracle._queue)
                assert pool.caches["overdrawn"][cache] == oracle.overdrawn_blocks
        overdrawn += pool.caches["overdrawn"].sum()
    assert hits > 20 and overdrawn


def test_a_pool_past_the_range_of_its_links_is_refused():
    with pytest.raises(TraceError, match="over 2\\^31 blocks"):
        Pool.of(16, np.zeros(0, np.int32), [2**31], 2**31, 1)
