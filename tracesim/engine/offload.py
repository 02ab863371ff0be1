"""A replica's CPU tier: an LRU copy of prompts' blocks, made as they are computed. Tails leave first.

The rules are those of vLLM's `OffloadingConnector`, but simpler in three ways. A copy takes no time, a block
can be evicted while it loads, and a running one's blocks are as recent as its prompt's end, not its start.
"""

from __future__ import annotations

from analysis.cache.pool import block_name, look_up, refresh
from traceio.common.jit import step
from tracesim.engine.state import NONE, Fleet


@step
def loadable(fleet: Fleet, number: int, index: int, hits: int) -> int:
    """How many blocks the tier has, following the card's `hits`. They may include the last token's."""
    stop = fleet.requests[index]["known"] // fleet.pool.block_size
    return look_up(fleet.pool, len(fleet.replicas) + number, fleet.claims[index], hits, stop) - hits


@step
def on_their_way(fleet: Fleet, number: int, index: int, first: int, stop: int) -> bool:
    """Whether another request is loading any of these blocks, which will then be hits on the card."""
    pool, other = fleet.pool, fleet.replicas[number]["loading"]
    while other != NONE and fleet.rules.prefix_caching:
        theirs = fleet.claims[other]
        both = max(first, theirs["full"])
        if both < min(stop, theirs["held"]):  # noqa: SIM102
            if block_name(pool, theirs, both) == block_name(pool, fleet.claims[index], both):
                return True
        other = fleet.requests[other]["next"]
    return False


@step
def owed_blocks(fleet: Fleet, number: int) -> int:
    """What the prompts under way still need. A load starts only beside these, as it cannot be preempted."""
    replica, owed = fleet.replicas[number], 0
    for place in range(replica["running"]):
        owed += lacking(fleet, fleet.running[number, place])
    index = replica["loading"]
    while index != NONE:
        owed += lacking(fleet, index)
        index = fleet.requests[index]["next"]
    return owed


@step
def lacking(fleet: Fleet, index: int) -> int:
    return max(-(-fleet.requests[index]["known"] // fleet.pool.block_size) - fleet.claims[index]["held"], 0)


@step
def copy_to_cpu(fleet: Fleet, number: int, index: int, before: int, after: int) -> None:
    """A step has computed a request's tokens from `before` to `after`, and may have ended it."""
    request, size = fleet.requests[index], fleet.pool.block_size
    prompt = request["prompt"]
    if before >= prompt and request["known"] < request["end"]:
        return
    if after < prompt:
        first = before // size
    elif request["loaded"] and not request["preemptions"]:
        first = (request["cached"] - request["loaded"]) // size  # it never asked the tier for the card's hits
    else:
        first = 0
    tier, stop = len(fleet.replicas) + number, min(after, prompt) // size
    refresh(fleet.pool, tier, fleet.claims[index], first, stop, before < prompt)
