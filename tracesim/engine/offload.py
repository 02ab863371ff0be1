"""A replica's CPU tier: an LRU copy of prompts' blocks, made as they are computed. Tails leave first."""

from __future__ import annotations

from analysis.cache.pool import Record, grow, look_up, release, take_hits
from traceio.common.jit import step
from tracesim.engine.state import NONE, Fleet


@step
def loadable(fleet: Fleet, number: int, index: int, hits: int, most: int) -> int:
    """How many blocks the tier has, following the card's `hits`."""
    held, _ = look_up(fleet.pool, len(fleet.replicas) + number, fleet.claims[index], most)
    return max(held - hits, 0)


@step
def copy_to_cpu(fleet: Fleet, number: int, index: int, computed: int) -> None:
    """Make the prompt's computed blocks the tier's most recent. Copying takes no time from the steps."""
    pool, tier, claim = fleet.pool, len(fleet.replicas) + number, _borrow(fleet, index)
    tokens = min(computed, fleet.requests[index]["prompt"])
    blocks = min(tokens // pool.block_size, fleet.rules.offload_blocks)
    take_hits(pool, tier, claim, blocks)
    grow(pool, tier, claim, blocks * pool.block_size)
    release(pool, tier, claim)


@step
def owed_blocks(fleet: Fleet, number: int) -> int:
    """What the prompts under way still need. A load starts only beside these, as it cannot be preempted."""
    replica, owed = fleet.replicas[number], 0
    for place in range(replica["running"]):
        owed += _lacking(fleet, fleet.running[number, place])
    index = replica["loading"]
    while index != NONE:
        owed += _lacking(fleet, index)
        index = fleet.requests[index]["next"]
    return owed


@step
def _lacking(fleet: Fleet, index: int) -> int:
    return max(-(-fleet.requests[index]["known"] // fleet.pool.block_size) - fleet.claims[index]["held"], 0)


@step
def _borrow(fleet: Fleet, index: int) -> Record:
    """A claim with the request's names, that holds nothing."""
    own, claim = fleet.claims[index], fleet.claims[len(fleet.requests)]
    claim["start"], claim["private"] = own["start"], own["private"]
    claim["id_tokens"], claim["listed"] = own["id_tokens"], own["listed"]
    return claim
