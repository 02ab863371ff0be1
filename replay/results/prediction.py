"""Predict each request's cached tokens after the run, from the order in which requests came and went."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from analysis.cache.engine_cache import Observed, Timeline, Tokens, admission_times
from replay.results.evidence import features_of, restarted
from replay.results.facts import Prediction
from replay.store.records import History, Result
from replay.wire.published import CONNECTORS, Feature

if TYPE_CHECKING:
    from analysis.cache.overlap import PoolTimeline

Cache = tuple[int, int]  # the part and the replica

_NEVER_ADMITTED = ("refused", "unreachable", "client")
_FEW_TOKENS = 1_000_000  # the plain oracle is through with these before the compiled pool has loaded


class Predictor:
    """Takes every planned request in the order sent. Each replica has its own cache in each part of a run.

    `shares` says whether any two prompts can share a prefix, and `tokens` how many were planned. `order`
    lists the rows as they were sent, where that is not the plan's order.
    """

    def __init__(
        self, history: History, shares: bool, tokens: int, order: NDArray[np.intp] | None = None
    ) -> None:
        self._history, self._shares = history, shares
        self._timelines: dict[Cache, Timeline | PoolTimeline] = {}
        self._always_zero: set[Cache] = set()
        self.prediction = Prediction()
        self._admitted_s = history.first_s
        for number, part in enumerate(history.parts):
            for replica, share in enumerate(part.shares):
                server, features = share.server, features_of(share)
                if server.prefix_caching is False and not CONNECTORS.intersection(features):
                    self._always_zero.add((number, replica))
                elif unmodelled := [one for one in features if one is not Feature.SPECULATIVE]:
                    self._give_up(
                        f"the server has {' and '.join(unmodelled)}, which our model of the cache lacks"
                    )
                elif not server.block_size or not server.num_blocks or server.num_blocks < 2:
                    self._give_up("the server does not publish the size of one cache in /metrics")
                elif not share.cache_known:
                    self._give_up(
                        "the server may still have held prefixes from before the run was resumed"
                        if number
                        else "with --shared-cache the server may hold prefixes from before the run"
                    )
                else:
                    self._timelines[number, replica] = _timeline(
                        server.block_size, server.num_blocks, shares * tokens
                    )
                    own = (history.part == number) & (history.replica == replica)
                    rows = own if order is None else order[own[order]]
                    self._admitted_s[rows] = admission_times(history.first_s[rows])

    def predict(self, row: int, result: Result | None, prompt: Callable[[], Tokens | None]) -> int | None:
        part = int(self._history.part[row]) if result else len(self._history.parts)
        # An earlier part may have sent this request and lost its result, but not its blocks.
        for earlier in (
            [cache for cache in self._timelines if cache[0] < part] if part and self._shares else ()
        ):
            self._give_up("requests that were cut off left unknown blocks in the cache", earlier)
        if result is None:
            return None
        cache, share = (part, result.replica), self._history.parts[part].shares[result.replica]
        went_away = result.lost_connection and cache in self._timelines and self._shares
        if went_away and (result.fault == "unreachable" or restarted(share)):
            self._give_up("the server went away during the run, and may have lost its cache", cache)
        if result.fault in _NEVER_ADMITTED or (result.http_status or 200) != 200:
            return None
        if cache in self._always_zero or (cache in self._timelines and not self._shares):
            return 0
        if cache not in self._timelines:
            return None
        if result.error is not None and result.first_s is None:
            self._give_up(
                "a request that failed before its first token left the cache in an unknown state", cache
            )
            return None
        tokens = prompt()
        if tokens is None or not len(tokens):
            self._give_up("a prompt whose tokens we cannot know left the cache in an unknown state", cache)
            return None
        first_s = result.first_s or (result.end_s if result.timed else result.sent_s)
        output = result.completion_tokens or len(result.gaps_us) + 1
        observed = Observed(result.sent_s, first_s, result.end_s, output)
        cached = self._timelines[cache].admit(float(self._admitted_s[row]), observed, tokens)
        self.prediction.made = True
        self.prediction.pool_was_full |= self._timelines[cache].overdrawn_blocks > 0
        return cached

    def _give_up(self, reason: str, cache: Cache | None = None) -> None:
        if reason not in self.prediction.reasons:
            self.prediction.reasons.append(reason)
        if cache is not None:
            del self._timelines[cache]


def _timeline(block_size: int, num_blocks: int, tokens: int) -> Timeline | PoolTimeline:
    if tokens < _FEW_TOKENS:
        return Timeline(block_size, num_blocks)
    from analysis.cache.overlap import PoolTimeline

    return PoolTimeline(block_size, num_blocks)
