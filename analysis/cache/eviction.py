"""The eviction policies by name, and the cache that runs a user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from analysis.cache import policies, queues
from analysis.cache.blocks import Array
from analysis.cache.demand import Demand
from analysis.core.rows import listed
from traceio.common.errors import TraceError
from traceio.common.words import shorten


class Access(NamedTuple):
    """A request as a policy sees it."""

    blocks: list[int]  # the prompt's, in order. A number stands for a block with all that comes before it
    hits: int  # how many of the first were cached
    number: int  # the request's place among those with ids, from 0
    time_s: float  # since the first arrival
    tokens: int
    output_tokens: int | None
    session: str | None
    user: str | None


class Policy(Protocol):
    def use(self, request: Access) -> None:
        """All of the request's blocks are now cached."""

    def evict(self) -> int:
        """A cached block to drop. Called after `use`, until the blocks fit."""


Maker = Callable[[int], Policy]  # from the capacity in blocks
Policies = str | Maker | Iterable[str | Maker] | Mapping[str, str | Maker]
Hits = Callable[[Demand, int], Array]

_BUILT_IN: dict[str, Hits] = {
    "fifo": lambda demand, size: policies.fifo_hits(demand.blocks, *demand.numbered, size),
    "lru": lambda demand, size: policies.lru_hits(demand.tree, size),
    "lfu": lambda demand, size: queues.lfu_hits(demand.blocks, *demand.numbered, size),
    "s3fifo": lambda demand, size: queues.s3fifo_hits(demand.blocks, *demand.numbered, size),
    "optimal": lambda demand, size: policies.optimal_hits(demand.tree, size),
}
USUAL = ("fifo", "lru", "optimal")


def chosen(wanted: Policies) -> dict[str, Hits]:
    """Each policy's name in the table, and how to get every request's hits."""
    pairs: list[tuple[str, str | Maker]] = []
    if isinstance(wanted, Mapping):
        pairs += [(str(name), policy) for name, policy in wanted.items()]
    else:
        for policy in listed(wanted):
            if policy == "all":
                pairs += zip(_BUILT_IN, _BUILT_IN, strict=True)
            else:
                pairs.append((_name(policy), policy))
    found: dict[str, Hits] = {}
    for name, policy in pairs:
        hits = _hits(name, policy)
        if found.setdefault(name, hits) is not hits:
            raise TraceError(f"Two policies are called {name}. Name them in a dict: {{'a': A, 'b': B}}.")
    if not found:
        raise TraceError(f"Name at least one policy: {', '.join(_BUILT_IN)}, or a class.")
    return found


def _name(policy: object) -> str:
    if isinstance(policy, str):
        return policy.lower().replace("-", "")
    return getattr(getattr(policy, "func", policy), "__name__", type(policy).__name__)


def _hits(name: str, policy: str | Maker) -> Hits:
    if callable(policy):
        return functools.partial(_own_hits, name, policy)
    if not isinstance(policy, str):
        raise TraceError(f"Give the class of the policy {name}, not an object: each size needs a new one.")
    if _name(policy) not in _BUILT_IN:
        raise TraceError(f"There is no policy {policy!r}. Choose {', '.join(_BUILT_IN)}, all, or a class.")
    return _BUILT_IN[_name(policy)]


def _own_hits(name: str, make: Maker, demand: Demand, capacity: int) -> Array:
    """The cache is kept here, so a policy can neither overfill it nor count its own hits."""
    policy, cached = make(capacity), set[int]()
    if not all(callable(getattr(policy, method, None)) for method in ("use", "evict")):
        raise TraceError(f"The policy {name} needs the methods use(request) and evict().")
    numbers, hits = demand.numbered[0], np.zeros(len(demand.blocks), np.int64)
    facts = demand.columns("output_tokens", "session", "user").iter_rows()
    times_s = ((demand.arrivals_ns - demand.arrivals_ns[0]) / 1e9).tolist()
    for number, (start, end) in enumerate(zip(demand.blocks.starts, demand.blocks.ends, strict=True)):
        blocks = numbers[start:end].tolist()
        hits[number] = hit = next((at for at, block in enumerate(blocks) if block not in cached), len(blocks))
        cached.update(blocks)
        policy.use(Access(blocks, hit, number, times_s[number], int(demand.tokens[number]), *next(facts)))
        while len(cached) > capacity:
            victim = policy.evict()
            try:
                cached.remove(victim)
            except (KeyError, TypeError):
                raise TraceError(
                    f"After request {number:,}, {name}.evict() gave {shorten(repr(victim), 60)}, which is "
                    "not a cached block. Return one number from some request's `blocks`, and forget it."
                ) from None
    return hits
