"""Slow, plain versions of the cache kernels, written from the definitions, and random traces for them."""

import random
from collections import Counter, OrderedDict

import numpy as np

from analysis.cache.engine_cache import EngineCache

ID_POOLS = {
    "small": [0, 1, 2, 3, 7],
    # Equal in their low 32 bits, negative, and at both ends of int64.
    "wide": [5, 2**32 + 5, 2**33 + 5, -5, -1, 0, 2**63 - 1, -(2**63)],
    "sparse": [-(2**31), -7, 0, 12_345, 2**31 - 1],
}


def random_requests(seed, count=60, scopes=3):
    """(scope, ids) pairs. Few distinct ids put the same id under many parents and twice in a request."""
    rng = random.Random(seed)
    pool = list(ID_POOLS.values())[seed % len(ID_POOLS)]
    if seed % 2:
        pool = pool + [pool[2] + 10 + k for k in range(40)]
    scopes = rng.randint(1, scopes)
    requests = []
    for _ in range(count):
        ids = list(rng.choice(requests)[1]) if requests and rng.random() < 0.75 else []
        if rng.random() < 0.6:
            ids = ids[: rng.randint(0, len(ids))]
        ids += rng.choices(pool, k=rng.choice([0, 0, 1, 2, 3, 5, 14]))
        requests.append((rng.randrange(scopes), ids))
    return requests


def paths(requests):
    """Each request's cached blocks, named by the scope and every id up to there."""
    return [[(scope, *ids[: n + 1]) for n in range(len(ids))] for scope, ids in requests]


def leading(path, cache):
    return next((n for n, block in enumerate(path) if block not in cache), len(path))


def bucket_flags(requests):
    seen, flags = set(), []
    for scope, ids in requests:
        flags.append([(scope, i) in seen for i in ids])
        seen.update((scope, i) for i in ids)
    return flags


def repeats(requests):
    return [bool(request[1]) and request in requests[:n] for n, request in enumerate(requests)]


def popularity(requests):
    return Counter(Counter((scope, i) for scope, ids in requests for i in set(ids)).values())


def coarsen(requests, factor):
    return [
        (scope, [tuple(ids[n : n + factor]) for n in range(0, len(ids), factor)]) for scope, ids in requests
    ]


def lru(requests, capacity=float("inf"), *, refresh=True):
    cache, hits = OrderedDict(), []
    for path in paths(requests):
        hits.append(leading(path, cache))
        for block in reversed(path):
            cache[block] = None
            if refresh:
                cache.move_to_end(block)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def fifo(requests, capacity):
    return lru(requests, capacity, refresh=False)


def lfu(requests, capacity):
    cache, hits = {}, []
    for now, path in enumerate(paths(requests)):
        hits.append(leading(path, cache))
        for block in path:
            cache[block] = (cache.get(block, [0])[0] + 1, now, -len(block))
        while len(cache) > capacity:
            del cache[min(cache, key=lambda block: (block in path, *cache[block]))]
    return hits


def s3fifo(requests, capacity):
    small, main, ghost, credit, hits = [], [], [], {}, []
    main_size = capacity - max(capacity // 10, 1)

    def evict_small():
        while small:
            if not credit[block := small.pop(0)]:
                del credit[block]
                ghost.append(block)
                return
            credit[block] = 0
            main.append(block)

    def evict_main():
        while credit[block := main.pop(0)]:
            credit[block] -= 1
            main.append(block)
        del credit[block]

    for path in paths(requests):
        hits.append(leading(path, credit))
        missing = [block for block in path if block not in credit]
        credit.update({block: min(credit[block] + 1, 3) for block in path if block in credit})
        for block in reversed(missing if capacity else []):
            if known := block in ghost:
                ghost.remove(block)
            while len(credit) >= capacity:
                (evict_main if len(main) > main_size or not small else evict_small)()
            if len(ghost) > main_size:
                ghost.pop(0)
            (main if known else small).append(block)
            credit[block] = 0
    return hits


def optimal(requests, capacity):
    everything, cache, hits = [set(path) for path in paths(requests)], set(), []
    for now, path in enumerate(paths(requests)):
        hits.append(leading(path, cache))
        later = range(now + 1, len(requests))
        needed = {b: next((n for n in later if b in everything[n]), len(requests)) for b in cache | set(path)}
        cache = set(sorted(needed, key=lambda block: (needed[block], len(block)))[:capacity])
    return hits


def gaps(requests, times):
    """For each request, the time since the last use of each of its prefix hits."""
    used, result = {}, []
    for path, now in zip(paths(requests), times, strict=True):
        result.append([now - used[block] for block in path[: leading(path, used)]])
        used.update(dict.fromkeys(path, now))
    return result


def engine(requests, id_tokens, prompts, outputs, block_size, num_blocks):
    """`EngineCache` on real token lists. None for a request that the pool could not hold."""
    cache, names, cached = EngineCache(block_size, num_blocks), {}, []
    for n, ((scope, ids), prompt, output) in enumerate(zip(requests, prompts, outputs, strict=True)):
        if prompt and -(-(prompt + output - 1) // block_size) >= num_blocks:
            cached.append(None)
            continue
        # Tokens past the last id are the request's own.
        tokens = np.repeat([*(names.setdefault(i, len(names)) for i in ids), -1 - n], id_tokens)[:prompt]
        cached.append(cache.request(tokens, output, salt=str(scope)) if prompt else 0)
    return cached
