"""A model of vLLM's block pool that predicts the `cached_tokens` of each request.

The rules, for full attention and requests that end at `max_tokens`:

1. One block of the pool is reserved and never holds anything.
2. A full block is identified by the salt and every token up to its end.
3. A lookup takes leading blocks up to the first miss, and always leaves the last prompt token to compute.
4. A request holds its prompt and all of its output but the last token. New blocks come from the front of
   the free queue, which evicts what they held.
5. Blocks are freed tail first, once no request holds them. Full ones go to the back of the queue and a
   partial one to the front.
6. A recomputed block is kept as a second copy, and a lookup takes the oldest copy.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from traceio.common.errors import TraceError

Tokens = Sequence[int] | NDArray[np.integer]
MOST_BLOCK_TOKENS = 2**24
_TOKEN_BYTES = 8


class _Prefix:
    """The tokens up to the end of one block. It lives while a block holds it or a longer prefix needs it."""

    __slots__ = ("children", "copies", "key")

    def __init__(self, key: tuple[_Prefix | str | None, bytes]) -> None:
        self.key = key  # (the prefix before it, or the salt; the block's own tokens)
        self.copies: list[_Block] = []
        self.children = 0


class _Block:
    __slots__ = ("holders", "prefix")

    def __init__(self) -> None:
        self.holders = 1
        self.prefix: _Prefix | None = None  # None while partial, and where its tokens are unknown


@dataclass(eq=False, slots=True)
class Running:
    """A request between `EngineCache.start` and `EngineCache.finish`."""

    cached_tokens: int
    prompt_tokens: int
    output_tokens: int
    _known: bytes
    _last: _Prefix | str | None  # the prefix that its next full block extends
    _blocks: list[_Block]
    _full: int


class EngineCache:
    """vLLM's prefix cache, fed one request at a time.

    `block_size` and `num_blocks` are the server's, as `/metrics` gives them, so the reserved block counts.
    With `num_blocks=None` nothing is evicted, and memory grows with the distinct prefixes seen.
    """

    def __init__(self, block_size: int, num_blocks: int | None = None) -> None:
        check_pool(block_size, num_blocks)
        self.block_size = block_size
        self.num_blocks = num_blocks
        # The real engine would have queued or preempted a request for each of these, so predictions made
        # after the first one are estimates.
        self.overdrawn_blocks = 0
        # Blocks that hold nothing are alike and always at the front of the queue, so a count stands for them.
        self._blank: float = math.inf if num_blocks is None else num_blocks - 1
        self._queue: OrderedDict[_Block, None] = OrderedDict()
        self._prefixes: dict[tuple[_Prefix | str | None, bytes], _Prefix] = {}

    def request(self, prompt: Tokens, output: Tokens | int = 1, *, salt: str | None = None) -> int:
        """Run one request alone and give its cached tokens. `output` is the tokens, or only their count."""
        running = self.start(prompt, output, salt=salt)
        self.finish(running)
        return running.cached_tokens

    def start(self, prompt: Tokens, output: Tokens | int = 1, *, salt: str | None = None) -> Running:
        """Admit a request: look its prompt up, then hold and cache the prompt's blocks."""
        known = np.asarray(prompt, dtype=np.int64).tobytes()
        if isinstance(output, int | np.integer):
            output_tokens = int(output)
        else:
            output_tokens = len(output)
            known += np.asarray(output, dtype=np.int64).tobytes()

        width = self.block_size * _TOKEN_BYTES
        last: _Prefix | str | None = salt
        blocks = []
        for at in range(0, (len(prompt) - 1) // self.block_size * width, width):
            prefix = self._prefixes.get((last, known[at : at + width]))
            if prefix is None or not prefix.copies:
                break
            block = prefix.copies[0]
            if not block.holders:
                del self._queue[block]
            block.holders += 1
            blocks.append(block)
            last = prefix

        hits = len(blocks)
        running = Running(hits * self.block_size, len(prompt), output_tokens, known, last, blocks, hits)
        self.grow(running, 1)
        return running

    def grow(self, running: Running, generated: int) -> None:
        """Hold the blocks that a request needs once it has generated this many tokens."""
        computed = running.prompt_tokens + max(min(generated, running.output_tokens) - 1, 0)
        blocks = running._blocks
        for _ in range(-(-computed // self.block_size) - len(blocks)):
            blocks.append(self._allocate())

        width = self.block_size * _TOKEN_BYTES
        full = computed // self.block_size
        for index in range(running._full, min(full, len(running._known) // width)):
            key = (running._last, running._known[index * width : (index + 1) * width])
            prefix = self._prefixes.get(key)
            if prefix is None:
                prefix = self._prefixes[key] = _Prefix(key)
                if isinstance(running._last, _Prefix):
                    running._last.children += 1
            prefix.copies.append(blocks[index])
            blocks[index].prefix = running._last = prefix
        running._full = max(running._full, full)

    def finish(self, running: Running, generated: int | None = None) -> None:
        """End a request and free its blocks. Give `generated` where it stopped short of its output."""
        self.grow(running, running.output_tokens if generated is None else generated)
        blocks = running._blocks
        if len(blocks) > running._full:
            blocks.pop()
            self._blank += 1
        for block in reversed(blocks):
            block.holders -= 1
            if not block.holders:
                self._queue[block] = None
        while self._blank < 0 and self._queue:
            self._evict()
            self._blank += 1
        # Nothing is left to hold or free, so a second `finish` changes nothing.
        blocks.clear()
        running.prompt_tokens = running.output_tokens = 0

    def _allocate(self) -> _Block:
        if self._blank <= 0:
            if self._queue:
                self._evict()
                return _Block()
            self.overdrawn_blocks += 1
        self._blank -= 1
        return _Block()

    def _evict(self) -> None:
        block, _ = self._queue.popitem(last=False)
        prefix: _Prefix | str | None = block.prefix
        if isinstance(prefix, _Prefix):
            prefix.copies.remove(block)
        while isinstance(prefix, _Prefix) and not prefix.copies and not prefix.children:
            del self._prefixes[prefix.key]
            prefix = prefix.key[0]
            if isinstance(prefix, _Prefix):
                prefix.children -= 1


def check_pool(block_size: int, num_blocks: int | None) -> None:
    if not 1 <= block_size <= MOST_BLOCK_TOKENS:
        raise TraceError(f"The engine's block size is at least 1 and at most 2^24 tokens, not {block_size}.")
    if num_blocks is not None and num_blocks < 2:
        raise TraceError(f"The engine reserves one block, so it needs at least 2, not {num_blocks}.")


class Observed(NamedTuple):
    """When a client saw one request leave, give its first token and end, in seconds on one clock."""

    sent_s: float
    first_token_s: float
    end_s: float
    output_tokens: int


def admission_times(first_token_s: ArrayLike) -> NDArray[np.float64]:
    """For requests in the order sent: the engine admits them in that order, each by its first token."""
    return np.minimum.accumulate(np.asarray(first_token_s, dtype=np.float64)[::-1])[::-1]


class Timeline:
    """Drives a cache with requests that overlapped, holding only the running ones.

    Output grows evenly from the first token to the end. Without overlap this equals `cache.request`.
    """

    def __init__(self, block_size: int, num_blocks: int) -> None:
        self.cache = EngineCache(block_size, num_blocks)
        # One entry for each running request: when it next needs a block or ends, and its output by then.
        self._events: list[tuple[float, int, int, Observed, Running]] = []
        self._ties = itertools.count()

    @property
    def overdrawn_blocks(self) -> int:
        return self.cache.overdrawn_blocks

    def admit(self, admitted_s: float, observed: Observed, prompt: Tokens) -> int:
        """The cached tokens of the next request in the order sent."""
        self._advance(admitted_s)
        running = self.cache.start(prompt, observed.output_tokens)
        self._schedule(observed, running, 1)
        return running.cached_tokens

    def _advance(self, until_s: float) -> None:
        """Let running requests grow and end up to this time."""
        while self._events and self._events[0][0] <= until_s:
            _, _, generated, observed, running = heapq.heappop(self._events)
            if generated < observed.output_tokens:
                self.cache.grow(running, generated)
                self._schedule(observed, running, generated)
            else:
                self.cache.finish(running)

    def _schedule(self, observed: Observed, running: Running, generated: int) -> None:
        _, first_s, end_s, output = observed
        computed = running.prompt_tokens + generated - 1
        generated += -computed % self.cache.block_size + 1  # the token that opens the next block
        when = first_s + (end_s - first_s) * (generated - 1) / (output - 1) if generated < output else end_s
        heapq.heappush(self._events, (when, next(self._ties), generated, observed, running))
