"""Synthetic prompts as bucket ids: conversations, repeated prompts and shared system prompts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from traceio.synth.traffic import pick

BUCKET_TOKENS = 16
_PREFIX_REUSE = 0.735  # the rows exported twice raise this to the published 76%
_SYSTEM_BUCKETS = np.array([0, 6, 14, 3, 22, 9, 31, 2, 12, 18, 5, 26])
_FULL_IDS = 40_000_000
_PADDED_IDS = 5_000_000


@dataclass(frozen=True)
class _Sessions:
    """One entry a request. A session's prompts all start the same stream of buckets."""

    session: np.ndarray  # the position of the session's first request
    token_count: np.ndarray
    reuse: float


def draw_prompts(rng: np.random.Generator, count: int, salt: int) -> tuple[np.ndarray, pa.Array]:
    """Token counts and bucket ids for requests in time order. One `salt` is one set of system prompts."""
    lengths = rng.lognormal(np.log(945), 0.52, count)
    long = pick(rng, count, 0.014)
    lengths[long] = rng.lognormal(np.log(6500), 0.45, len(long))
    lengths[rng.random(count) < 2e-5] = 100_000
    short = pick(rng, count, 0.00085)
    lengths[short] = rng.integers(5, BUCKET_TOKENS, len(short))
    lengths = np.maximum(lengths, 1).astype(np.int64)

    # Requests of one user follow each other: quickly for a busy user, far apart for a rare one.
    user = (max(2, count / 25) ** rng.random(count)).astype(np.int64)
    order = np.argsort(user, kind="stable")
    new_user = np.diff(user[order], prepend=-1) != 0
    new_user[short] = True  # or the session's first prompt could overwrite the only one
    luck, repeats = rng.random(count), rng.random(count) < 0.45
    system = (len(_SYSTEM_BUCKETS) ** rng.random(count) ** 1.5).astype(np.int64) - 1

    # Shorter sessions reuse less. Searching for their length holds the ratio at any size.
    low, high = 0.0, 1.0
    tried = []
    for _ in range(9):
        middle = (low + high) / 2
        tried.append(_group(new_user | (luck < middle), lengths, repeats, system))
        low, high = (middle, high) if tried[-1].reuse > _PREFIX_REUSE else (low, middle)
    best = min(tried, key=lambda sessions: abs(sessions.reuse - _PREFIX_REUSE))

    session, token_count = np.empty(count, np.int64), np.empty(count, np.int64)
    session[order], token_count[order] = best.session, best.token_count
    streams = rng.integers(2**63, size=count, dtype=np.uint64)
    return token_count, _bucket_ids(token_count, streams[session], system[session], salt)


def _group(starts: np.ndarray, lengths: np.ndarray, repeats: np.ndarray, system: np.ndarray) -> _Sessions:
    first = np.flatnonzero(starts)
    session = first[np.cumsum(starts) - 1]
    growing = np.sort(session << 20 | lengths) & (2**20 - 1)
    token_count = np.where(repeats[session], lengths[session], growing)

    longest = np.maximum.reduceat(token_count // BUCKET_TOKENS, first)
    shared = np.minimum(longest, _SYSTEM_BUCKETS[system[first]])
    padded = (token_count % BUCKET_TOKENS > 0) & (starts | (np.diff(token_count, prepend=0) != 0))
    new = (longest - shared).sum() + padded.sum() + _SYSTEM_BUCKETS[np.unique(system[first])].sum()
    return _Sessions(session, token_count, 1 - new / (-(-token_count // BUCKET_TOKENS)).sum())


def _bucket_ids(token_count: np.ndarray, stream: np.ndarray, system: np.ndarray, salt: int) -> pa.Array:
    buckets = -(-token_count // BUCKET_TOKENS)
    offsets = np.concatenate([[0], np.cumsum(buckets)])
    position = np.arange(offsets[-1]) - np.repeat(offsets[:-1], buckets)
    in_system = np.minimum(buckets, _SYSTEM_BUCKETS[system])
    sources = np.stack([_mix(system.astype(np.uint64) + np.uint64(salt)), stream], axis=1).ravel()
    runs = np.stack([in_system, buckets - in_system], axis=1).ravel()
    noise = _mix(np.repeat(sources, runs) + position.view(np.uint64))

    # Ids name content, not position: stock phrases recur under other parents.
    phrase = (noise & np.uint64(7) == 0) & (position > 0)
    noise[phrase] = _mix(noise[phrase] >> np.uint64(52))
    ids = ((noise >> np.uint64(32)) * np.uint64(_FULL_IDS) >> np.uint64(32)).view(np.int64)

    # A padded bucket never equals a full one, nor one with other padding.
    rest = token_count % BUCKET_TOKENS
    last = _mix(stream ^ _mix(token_count.astype(np.uint64))) % np.uint64(_PADDED_IDS // BUCKET_TOKENS)
    ids[offsets[1:][rest > 0] - 1] = (_FULL_IDS + last.view(np.int64) * BUCKET_TOKENS + rest)[rest > 0]
    return pa.LargeListArray.from_arrays(offsets, ids)


def _mix(values: np.ndarray) -> np.ndarray:
    """Spread nearby 64-bit numbers over the whole range."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(29)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(32)
    return values
