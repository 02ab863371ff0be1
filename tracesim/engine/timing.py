"""How long a step takes, on the host and on the card."""

from __future__ import annotations

from analysis.cache.pool import Record, free_blocks
from traceio.common.jit import step
from tracesim.engine.state import Fleet


@step
def launch(fleet: Fleet, number: int, batch: Record) -> None:
    """The host's time for a step overlaps the card's time for the one before, and most of its own."""
    replica, costs = fleet.replicas[number], fleet.costs
    prepare_s = costs.host + costs.host_seq * batch["size"]
    start_s = max(replica["card_free_s"], replica["clock"] + prepare_s)
    work_s = card_s(fleet, number, batch)
    replica["clock"] += prepare_s + (costs.launch[batch["tokens"]] if batch["prompts"] else 0.0)
    batch["end_s"] = replica["card_free_s"] = max(start_s + work_s, replica["clock"])
    replica["busy_s"] += work_s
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
        reach["outside_s"] += work_s


@step
def card_s(fleet: Fleet, number: int, batch: Record) -> float:
    costs, pool = fleet.costs, fleet.pool
    distinct = fleet.rules.usable_blocks - free_blocks(pool, number)
    read_again = min((fleet.replicas[number]["held"] - distinct) * pool.block_size, batch["decode_context"])
    context = batch["context"] - (1 - costs.shared) * read_again
    fixed = costs.curve[batch["tokens"]] + costs.seq * batch["size"]
    fixed += costs.prompt_step if batch["prompts"] else 0.0
    return fixed + costs.context * context + costs.pair * batch["pairs"]
