"""Token ids for prompts of which only the length and the block ids are known.

A block's tokens depend only on its id, its namespace and the pool of tokens. Token j is digit j of the id,
in base `len(pool)`, shifted by a hash of the lower digits. Two ids therefore differ at the first digit
where they differ, so even a short last block tells apart as many ids as its length can.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from traceio.values.blockcounts import needed

_UNSHARED_BLOCK = 64
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's
_HALF = np.uint64(32)


class IdPrompts:
    """Builds prompts from `pool`, the distinct token ids that are safe to send."""

    def __init__(self, pool: NDArray[np.int64]) -> None:
        self._pool = pool
        self._base = np.uint64(len(pool))
        powers = (len(pool) ** digit for digit in range(64))
        self._powers = np.array([power for power in powers if power < 2**64], np.uint64)

    def traced(
        self, namespace: str, block_ids: Sequence[int], block_size: int, length: int, row: int
    ) -> NDArray[np.int64]:
        """`length` tokens of these blocks. A tail that has no id belongs to `row` alone."""
        ids = np.array(block_ids[: needed(length, block_size)], np.int64)
        tokens = self._blocks("block " + namespace, ids, min(block_size, length))[:length]
        if len(tokens) < length:
            return np.concatenate([tokens, self.unshared(namespace, row, length - len(tokens))])
        return tokens

    def unshared(self, namespace: str, row: int, length: int) -> NDArray[np.int64]:
        """`length` tokens that share no block with another row's."""
        ids = (np.arange(needed(length, _UNSHARED_BLOCK), dtype=np.int64) << 40) + row
        return self._blocks("row " + namespace, ids, _UNSHARED_BLOCK)[:length]

    def as_json(self, tokens: NDArray[np.int64]) -> bytes:
        """What an encoder makes of their list, in a third of the time."""
        return b"[%b]" % self._spelled.take(tokens).tobytes().translate(None, b"\0")[:-1]

    @cached_property
    def _spelled(self) -> NDArray[np.void]:
        """Each id's digits and a comma, after enough zero bytes to give all one width."""
        ids = np.arange(self._pool.max() + 1)
        width = max(8, len(str(ids[-1])) + 1)
        letters = np.zeros((len(ids), width), np.uint8)
        letters[:, -1] = ord(",")
        for place in range(len(str(ids[-1]))):
            first = 10**place if place else 0
            letters[first:, -2 - place] = ids[first:] // 10**place % 10 + ord("0")
        return letters.view(f"V{width}").ravel()

    def _blocks(self, namespace: str, block_ids: NDArray[np.int64], size: int) -> NDArray[np.int64]:
        ids = block_ids.view(np.uint64)[:, None]
        powers = self._powers[:size]
        digits, lower = np.divmod(ids, powers)
        state = ids.repeat(size, axis=1)
        state[:, : len(powers)] = lower
        state += _lanes(namespace, size)
        for mixer in _MIXERS:
            state ^= state >> _HALF
            state *= mixer
        state >>= _HALF
        state[:, : len(powers)] += digits % self._base
        state %= self._base
        return self._pool[state.view(np.int64).ravel()]


@lru_cache(maxsize=1024)
def _lanes(namespace: str, size: int) -> NDArray[np.uint64]:
    """One key for each position in a block. A shorter block's keys begin a longer one's."""
    return np.frombuffer(hashlib.shake_128(namespace.encode(errors="replace")).digest(8 * size), "<u8")
