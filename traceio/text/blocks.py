"""Token ids cut into blocks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_PADDING = -1  # no token has this id


def block_hashes(tokens: Sequence[int] | np.ndarray, size: int) -> NDArray[np.int64]:
    """A 64-bit hash of each block's own tokens, with the last block padded. It keeps nothing secret."""
    padded = np.full(len(tokens) + -len(tokens) % size, _PADDING, np.int64)
    padded[: len(tokens)] = tokens
    return padded.reshape(-1, size) @ _mixers(size)


@functools.cache
def _mixers(size: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(2**62, size=size) * 2 + 1
