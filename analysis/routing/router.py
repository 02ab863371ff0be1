"""The five routers, told of one request at a time. The simulator's compiled ones are tested against these.

A router knows what a proxy would: what it sent where, and when each first token and end came back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analysis.routing import rules
from analysis.routing.prefixes import ID_BYTES, Branch, SentPrefixes


class Routable(NamedTuple):
    """A request as a router sees it. Its `ids` match only those of the same `scope`."""

    tokens: int
    ids: Sequence[int] | NDArray[np.int64] | None = None
    scope: str = ""
    session: str | None = None
    id_tokens: int | None = None  # where they differ from the router's, which then only size its memory


@dataclass(eq=False, slots=True)
class Routed:
    """A request in flight. Counts are tokens."""

    replica: int
    prefill: int = 0  # what the replica is thought to compute before the first token
    unlisted: int = 0  # the prompt's end, which has no ids
    branch: Branch | None = None
    id_tokens: int = 0


class Router:
    """Each id stands for `id_tokens`. `cache_tokens` is the size of one replica's cache, where known."""

    def __init__(self, name: str, replicas: int, id_tokens: int, cache_tokens: int | None = None) -> None:
        rules.check_replicas(replicas)
        self._rule, self._id_tokens = rules.rule_of(name), id_tokens
        self.reads_prompts = self._rule in rules.BY_PROMPT
        self._replicas, self._live = replicas, list(range(replicas))
        self._turn = 0  # where the search among equals begins
        self._in_flight, self._prefill, self._active = ([0] * replicas for _ in range(3))
        capacity = rules.remembered_ids(self._rule, id_tokens, cache_tokens)
        self._prefixes = [SentPrefixes(capacity) for _ in range(replicas * self.reads_prompts)]

    def send(self, request: Routable, replica: int | None = None) -> Routed:
        """Choose its replica, unless one is given, and count it as in flight there."""
        prompt = self._prompt(request)
        if replica is None:
            best = self._best(request, prompt)
            replica = best[0]
            if self._rule != rules.CACHE_AWARE and not self._has_key(request):
                replica = next((each for each in best if each >= self._turn), replica)
                self._turn = replica + 1
        self._in_flight[replica] += 1
        if not self.reads_prompts:
            return Routed(replica)
        prefill, added = self._added(request, prompt, replica)
        self._prefill[replica] += prefill
        self._active[replica] += added
        size = self._size(request)
        unlisted = max(request.tokens - len(prompt) // ID_BYTES * size, 0)
        return Routed(replica, prefill, unlisted, self._prefixes[replica].hold(prompt), size)

    def first_token(self, routed: Routed) -> None:
        self._prefill[routed.replica] -= routed.prefill
        routed.prefill = 0

    def end(self, routed: Routed) -> None:
        """Once for each request, whether it succeeded or not."""
        self.first_token(routed)
        self._in_flight[routed.replica] -= 1
        if routed.branch:
            freed = self._prefixes[routed.replica].release(routed.branch)
            self._active[routed.replica] -= freed * routed.id_tokens + routed.unlisted

    def best(self, request: Routable) -> list[int]:
        """The replicas that the rule cannot tell apart for this request. Nothing changes."""
        return list(self._best(request, self._prompt(request)))

    def drop(self, replica: int) -> None:
        """It gets no more requests, unless it is the last. Only its own sessions move."""
        self._live = [each for each in self._live if each != replica] or self._live

    def _best(self, request: Routable, prompt: bytes) -> list[int]:
        live = self._live
        if self._has_key(request):
            spare, home = divmod(rules.session_key(request.session or ""), self._replicas)
            return [home if home in live else live[spare % len(live)]]
        if self._rule in (rules.ROUND_ROBIN, rules.SESSION):
            return live
        if self._rule == rules.KV_AWARE:
            costs = [self._prefill[n] + self._active[n] + sum(self._added(request, prompt, n)) for n in live]
        else:
            costs = [self._in_flight[n] for n in live]
        least, most = min(costs), max(costs)
        unbalanced = most - least > rules.UNBALANCED_GAP and most > rules.UNBALANCED_RATIO * least
        if self._rule == rules.CACHE_AWARE and not unbalanced:
            lacking = [self._added(request, prompt, n)[0] for n in live]
            if request.tokens - min(lacking) > rules.LEAST_MATCH * request.tokens:
                fewest = min(lacking)
                costs = [
                    load if lack == fewest else most + 1 for load, lack in zip(costs, lacking, strict=True)
                ]
                least = min(costs)
        return [replica for replica, cost in zip(live, costs, strict=True) if cost == least]

    def _size(self, request: Routable) -> int:
        return request.id_tokens or self._id_tokens

    def _has_key(self, request: Routable) -> bool:
        return self._rule == rules.SESSION and request.session is not None

    def _added(self, request: Routable, prompt: bytes, replica: int) -> tuple[int, int]:
        """The tokens that it would add to a replica's prefill, and to the blocks in flight there."""
        known, held = self._prefixes[replica].match(prompt)
        size = self._size(request)
        whole = max(len(prompt) // ID_BYTES * size, request.tokens)
        return max(request.tokens - known * size, 0), whole - held * size

    def _prompt(self, request: Routable) -> bytes:
        """Its ids, with the scope folded into the first."""
        if not self.reads_prompts or request.ids is None:
            return b""
        ids = np.array(request.ids[: -(-request.tokens // self._size(request))], np.int64)
        ids[:1] ^= rules.session_key(request.scope)
        return ids.tobytes()
