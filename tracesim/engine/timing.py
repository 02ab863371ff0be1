"""How long a step takes, on the host and on the card."""

from __future__ import annotations

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import Record, free_blocks
from traceio.common.jit import step
from tracesim.engine.state import Fleet

_LONGEST_ACCEPT_S = 1.0


def accept_waits(sent_s: Array, each_s: float) -> Array:
    """A front end accepts every connection of a burst before it reads one, so each waits for the others.

    A burst is taken to be spread evenly, so `each_s` is one connection's time over the number of replicas.
    """
    before_s = each_s * np.arange(len(sent_s))
    began_s = np.maximum.accumulate(sent_s - before_s) + before_s
    last = np.append(sent_s[1:] >= began_s[:-1] + each_s, True)[: len(sent_s)]
    burst_s = np.minimum.accumulate(np.where(last, began_s, np.inf)[::-1])[::-1]
    return np.clip(burst_s - sent_s, 0, _LONGEST_ACCEPT_S)


@step
def launch(fleet: Fleet, number: int, batch: Record) -> None:
    """The host's time for a step overlaps the card's time for the one before, and most of its own."""
    replica, costs = fleet.replicas[number], fleet.costs
    prepare_s = costs.host + costs.host_seq * batch["size"]
    start_s = max(replica["card_free_s"], replica["clock"] + prepare_s)
    card_s = _card_s(fleet, number, batch)
    replica["clock"] += prepare_s + (costs.launch[batch["tokens"]] if batch["prompts"] else 0.0)
    batch["end_s"] = replica["card_free_s"] = max(start_s + card_s, replica["clock"])
    replica["busy_s"] += card_s
    replica["planned"] += 1

    reach, covered = fleet.reach[0], fleet.reach[1]
    reach["seqs"], reach["tokens"] = max(reach["seqs"], batch["size"]), max(reach["tokens"], batch["tokens"])
    reach["context"] = max(reach["context"], batch["context"])
    reach["length"] = max(reach["length"], batch["longest"])
    if (
        batch["size"] > covered["seqs"]
        or batch["tokens"] > covered["tokens"]
        or batch["context"] > covered["context"]
        or batch["longest"] > covered["length"]
    ):
        reach["outside_s"] += card_s


@step
def _card_s(fleet: Fleet, number: int, batch: Record) -> float:
    costs, pool = fleet.costs, fleet.pool
    distinct = fleet.rules.usable_blocks - free_blocks(pool, number)
    read_again = min((fleet.replicas[number]["held"] - distinct) * pool.block_size, batch["decode_context"])
    context = batch["context"] - (1 - costs.shared) * read_again
    fixed = costs.curve[batch["tokens"]] + costs.seq * batch["size"]
    return fixed + costs.context * context + costs.pair * batch["pairs"]
