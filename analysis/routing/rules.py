"""The routers' names and constants, which the replayer, the simulator and `reuse` share."""

from __future__ import annotations

import hashlib

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio.common.errors import TraceError

ROUTERS = ("round-robin", "least-loaded", "session", "cache-aware", "kv-aware")
ROUND_ROBIN, LEAST_LOADED, SESSION, CACHE_AWARE, KV_AWARE = range(len(ROUTERS))
BY_LOAD = (LEAST_LOADED, CACHE_AWARE, KV_AWARE)  # these must hear of replies
BY_PROMPT = (CACHE_AWARE, KV_AWARE)
MOST_REPLICAS = 10_000

# vllm-router's defaults. The fleet is out of balance when its loads differ by more than both measures.
UNBALANCED_GAP = 64
UNBALANCED_RATIO = 1.5
LEAST_MATCH = 0.3  # of the prompt
REMEMBERED_TOKENS = 2**25  # for each replica


def rule_of(router: str) -> int:
    if router not in ROUTERS:
        raise TraceError(f"There is no router {router!r}. Choose from {', '.join(ROUTERS)}.")
    return ROUTERS.index(router)


def check_replicas(replicas: int) -> None:
    if type(replicas) is not int or not 1 <= replicas <= MOST_REPLICAS:
        raise TraceError(f"--replicas must be a whole number from 1 to {MOST_REPLICAS:,}, not {replicas!r}.")


def session_key(session: str) -> int:
    """63 bits that are the same in every process. The session's replica is the key modulo the replicas."""
    return int.from_bytes(hashlib.blake2b(session.encode(errors="replace"), digest_size=8).digest()) >> 1


def session_keys(sessions: pl.Series) -> NDArray[np.int64]:
    """-1 for a row with no session."""
    keys = {label: session_key(label) for label in sessions.drop_nulls().unique()}
    return sessions.replace_strict(keys, default=-1, return_dtype=pl.Int64).to_numpy()


def remembered_ids(rule: int, id_tokens: int, cache_tokens: int | None) -> int:
    """How many block ids a router keeps for each replica."""
    return (cache_tokens if rule == KV_AWARE and cache_tokens else REMEMBERED_TOKENS) // id_tokens
