"""The block pool, driven by requests that overlapped as a client saw them. It holds only the running ones."""

from __future__ import annotations

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.buckets import mix
from analysis.cache.engine_cache import Observed, Tokens, check_pool
from analysis.cache.pool import CLAIM, Pool, Record, grow, release, take_hits
from traceio.common.jit import kernel, step

# A claim, and its next event: at `when_s` it has `generated` tokens, and so needs a block or ends.
_RUNNING = np.dtype(
    [(name, CLAIM[name]) for name in CLAIM.names or ()]
    + [(name, "f8") for name in ("when_s", "first_s", "end_s")]
    + [(name, "i8") for name in ("turn", "generated", "prompt", "output")],
    align=True,
)
_TALLY = np.dtype([(name, "i8") for name in ("running", "turns", "tokens")])
_USUAL_BLOCKS = 2**20


class PoolTimeline:
    """Gives what `Timeline` does. Prefixes are told apart by a hash of 62 bits."""

    def __init__(self, block_size: int, num_blocks: int) -> None:
        check_pool(block_size, num_blocks)
        self._pool = Pool.of(
            block_size, np.zeros(0, np.int64), [min(num_blocks - 1, 2**62)], 0, 0, _USUAL_BLOCKS
        )
        self._heap, self._tally = np.zeros(2, _RUNNING), np.zeros(1, _TALLY)
        self._running = self._claimed = 0

    @property
    def overdrawn_blocks(self) -> int:
        return int(self._pool.caches["overdrawn"][0])

    def admit(self, admitted_s: float, observed: Observed, prompt: Tokens) -> int:
        """The cached tokens of the next request in the order sent."""
        tokens, output = np.array(prompt, np.int64), max(observed.output_tokens, 1)
        size = self._pool.block_size
        self._pool = self._pool.with_space(self._claimed + (len(tokens) + output) // size + 1)
        if self._running + 2 > len(self._heap):
            self._heap = np.concatenate([self._heap, self._heap], dtype=_RUNNING)
        pool = self._pool._replace(numbers=np.empty(len(tokens) // size, np.int64))
        times = float(admitted_s), float(observed.first_token_s), float(observed.end_s)
        cached, self._running, self._claimed = _admit(pool, self._heap, self._tally, tokens, output, *times)
        return cached


@kernel
def _admit(
    pool: Pool, heap: Array, tallies: Array, prompt: Array, output: int,
    now: float, first_s: float, end_s: float,
) -> tuple[int, int, int]:  # fmt: skip
    """Gives the cached tokens, how many requests run, and at most how many blocks those will hold.

    `heap` has the running requests from place 1 on, the next to act first. Place 0 has the one that acts.
    """
    size, tally, request = pool.block_size, tallies[0], heap[0]
    while tally["running"] and heap[1]["when_s"] <= now:
        _pop(heap, tally)
        grow(pool, 0, request, request["prompt"] + min(request["generated"], request["output"]) - 1)
        if request["generated"] < request["output"]:
            _push(heap, tally, size)
        else:
            release(pool, 0, request)
            tally["tokens"] -= request["prompt"] + request["output"]

    prefix = np.uint64(0)
    for block in range(len(pool.numbers)):
        for at in range(block * size, (block + 1) * size):
            prefix = mix(prefix + np.uint64(prompt[at]) + np.uint64(0x632BE59BD9B4E019))
        pool.numbers[block] = prefix >> np.uint64(2)
    request["id_tokens"], request["listed"] = size, len(pool.numbers)
    request["held"] = request["full"] = request["last"] = 0
    request["prompt"], request["output"], request["generated"] = len(prompt), output, 1
    request["first_s"], request["end_s"] = first_s, end_s
    hits = take_hits(pool, 0, request, (len(prompt) - 1) // size)
    grow(pool, 0, request, len(prompt))  # which names every listed block, so the numbers are needed no more
    _push(heap, tally, size)
    tally["tokens"] += len(prompt) + output
    return hits * size, tally["running"], tally["tokens"] // size + tally["running"]


@step
def _push(heap: Array, tally: Record, size: int) -> None:
    """Output grows evenly from the first token to the end."""
    request = heap[0]
    request["generated"] += (1 - request["prompt"] - request["generated"]) % size + 1  # opens the next block
    request["when_s"], request["turn"] = request["end_s"], tally["turns"]
    if request["generated"] < request["output"]:
        since_s = (
            (request["end_s"] - request["first_s"]) * (request["generated"] - 1) / (request["output"] - 1)
        )
        request["when_s"] = request["first_s"] + since_s
    tally["turns"] += 1
    tally["running"] += 1
    place = tally["running"]
    while place > 1 and _sooner(request, heap[place // 2]):
        heap[place] = heap[place // 2]
        place //= 2
    heap[place] = request


@step
def _pop(heap: Array, tally: Record) -> None:
    heap[0], last = heap[1], heap[tally["running"]]
    tally["running"] -= 1
    child = 2
    while child <= tally["running"]:
        child += child < tally["running"] and _sooner(heap[child + 1], heap[child])
        if _sooner(last, heap[child]):
            break
        heap[child // 2] = heap[child]
        child *= 2
    heap[child // 2] = last


@step
def _sooner(one: Record, other: Record) -> bool:
    return (
        one["turn"] < other["turn"] if one["when_s"] == other["when_s"] else one["when_s"] < other["when_s"]
    )
