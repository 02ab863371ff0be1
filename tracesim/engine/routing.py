"""The routers of `analysis.routing.router`, compiled. A cache of the pool stands for its `SentPrefixes`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import (
    CLAIM,
    Pool,
    allocate,
    fill,
    free_blocks,
    held_hits,
    look_up,
    release,
    take_hits,
)
from analysis.routing.rules import (
    BY_PROMPT,
    CACHE_AWARE,
    KV_AWARE,
    LEAST_LOADED,
    LEAST_MATCH,
    SESSION,
    UNBALANCED_GAP,
    UNBALANCED_RATIO,
    remembered_ids,
)
from traceio.common.jit import step
from tracesim.engine.state import NONE, record, wide
from tracesim.engine.traffic import Traffic

_MOST_SPACE = 2**27  # blocks
_LOAD = record("", "in_flight prefill active")
_PROMPT = record("", "tokens id_tokens prefill", "i4")


class Balancer(NamedTuple):
    """A block of the pool is one id. The arrays that go by request are empty unless the rule reads them."""

    rule: int
    longest: int  # the most ids in a prompt
    pool: Pool
    claims: Array
    prompts: Array
    session_keys: Array
    loads: Array  # of each replica
    turn: Array  # where the search among equals begins

    @classmethod
    def of(cls, rule: int, traffic: Traffic, numbers: Array, replicas: int, cache_tokens: int) -> Balancer:
        read = slice(None if rule in BY_PROMPT else 0)
        tokens, id_tokens = traffic.prompts[read].astype(np.int64), traffic.id_tokens[read].astype(np.int64)
        prompts, claims = np.zeros(len(tokens), _PROMPT), np.zeros(len(tokens), CLAIM)
        prompts["tokens"], prompts["id_tokens"] = tokens, id_tokens
        claims["start"], claims["id_tokens"] = traffic.starts[read], 1
        claims["listed"] = listed = np.minimum(traffic.counts[read], -(-tokens // id_tokens))
        total = int(listed.sum())
        capacity = remembered_ids(rule, int(listed @ id_tokens) // total, cache_tokens) if total else 0
        space = min(
            total, 2 * capacity * replicas, _MOST_SPACE
        )  # unused, it costs nothing; growing copies it
        pool = Pool.of(1, numbers, [capacity] * replicas, space, 0, total // replicas)
        keys = np.full(len(traffic.prompts) * (rule == SESSION), NONE)
        keys[:] = traffic.session_keys if rule == SESSION else NONE
        loads, turn = np.zeros(replicas, _LOAD), np.zeros(1, np.int64)
        return cls(rule, int(listed.max(initial=0)), pool, claims, prompts, keys, loads, turn)

    def with_space(self) -> Balancer:
        """What is in flight has no bound, so the pool grows whenever it `lacks_space`."""
        return self._replace(pool=self.pool.with_space(self.longest))


@step
def lacks_space(routing: Balancer) -> bool:
    pool, stock = routing.pool, routing.pool.stock[0]
    return min(len(pool.blocks) - stock["new_block"], len(pool.holds) - stock["new_hold"]) < routing.longest


@step
def route(routing: Balancer, index: int) -> int:
    """Choose a request's replica, and count it as in flight there."""
    if routing.rule == CACHE_AWARE:
        number = _by_match(routing, index)
    elif routing.rule == SESSION and routing.session_keys[index] != NONE:
        number = routing.session_keys[index] % len(routing.loads)
    else:
        number = routing.turn[0]
        if routing.rule == LEAST_LOADED or routing.rule == KV_AWARE:
            number = _cheapest(routing, index, number)
        routing.turn[0] = (number + 1) % len(routing.loads)
    load, pool = routing.loads[number], routing.pool
    load["in_flight"] += 1
    if len(routing.claims):
        claim, prompt, free = routing.claims[index], routing.prompts[index], free_blocks(pool, number)
        known = take_hits(pool, number, claim, wide(claim["listed"]))
        allocate(pool, number, claim, wide(claim["listed"]))
        fill(pool, number, claim, wide(claim["listed"]))
        prompt["prefill"] = max(prompt["tokens"] - known * prompt["id_tokens"], 0)
        load["prefill"] += prompt["prefill"]
        load["active"] += (free - free_blocks(pool, number)) * prompt["id_tokens"] + _unlisted(routing, index)
    return number


@step
def hear_first_token(routing: Balancer, index: int, number: int) -> None:
    routing.loads[number]["prefill"] -= routing.prompts[index]["prefill"]


@step
def hear_end(routing: Balancer, index: int, number: int) -> None:
    load, pool = routing.loads[number], routing.pool
    load["in_flight"] -= 1
    if len(routing.claims):
        free = free_blocks(pool, number)
        release(pool, number, routing.claims[index])
        freed = (free_blocks(pool, number) - free) * routing.prompts[index]["id_tokens"]
        load["active"] -= freed + _unlisted(routing, index)


@step
def _by_match(routing: Balancer, index: int) -> int:
    loads, prompt = routing.loads, routing.prompts[index]
    idlest = most = matched = longest = wide(0)
    for number in range(len(loads)):
        most = max(most, loads[number]["in_flight"])
        if loads[number]["in_flight"] < loads[idlest]["in_flight"]:
            idlest = number
        wins_tie = longest > 0 and loads[number]["in_flight"] < loads[matched]["in_flight"]
        known = _known_past(routing, index, number, longest - wins_tie)
        if known:
            matched, longest = number, known
    least = loads[idlest]["in_flight"]
    if most - least > UNBALANCED_GAP and most > UNBALANCED_RATIO * least:
        return idlest
    return matched if longest * prompt["id_tokens"] > LEAST_MATCH * prompt["tokens"] else idlest


@step
def _cheapest(routing: Balancer, index: int, first: int) -> int:
    count, best, least = len(routing.loads), first, wide(2**62)
    for place in range(first, first + count):
        number = place if place < count else place - count
        if routing.rule == KV_AWARE:
            cost = _kv_cost(routing, index, number, least)
        else:
            cost = routing.loads[number]["in_flight"]
        if cost < least:
            best, least = number, cost
    return best


@step
def _kv_cost(routing: Balancer, index: int, number: int, least: int) -> int:
    """Exact where it is below `least`. An id saves at most twice its tokens, so one probe rules most out."""
    load, claim, prompt = routing.loads[number], routing.claims[index], routing.prompts[index]
    tokens, size = prompt["tokens"], prompt["id_tokens"]
    cost = load["prefill"] + load["active"] + tokens + max(claim["listed"] * size, tokens)
    known = _known_past(routing, index, number, max(cost - least, 0) // (2 * size))
    if known:
        cost -= min(known * size, tokens) + held_hits(routing.pool, number, claim, known) * size
    return cost


@step
def _known_past(routing: Balancer, index: int, number: int, few: int) -> int:
    """How many leading ids a replica is thought to have if they are over `few`, else 0. Tails leave first."""
    claim = routing.claims[index]
    low, high, middle = few, wide(claim["listed"]), few
    while low < high:
        if look_up(routing.pool, number, claim, middle, middle + 1) > middle:
            low = middle + 1
        else:
            high = middle
        middle = (low + high) >> 1
    return low if low > few else 0


@step
def _unlisted(routing: Balancer, index: int) -> int:
    prompt = routing.prompts[index]
    return max(prompt["tokens"] - routing.claims[index]["listed"] * prompt["id_tokens"], 0)
