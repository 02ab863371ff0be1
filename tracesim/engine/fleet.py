"""Set a fleet up for some traffic, and run it to the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import CLAIM, Pool, first_names
from tracesim.engine import state
from tracesim.engine.clock import advance
from tracesim.engine.state import Costs, Fleet, Rules

_TURNS = 200_000


@dataclass(frozen=True, eq=False)
class Traffic:
    """Requests in the order sent. Request i's prompt is `counts[i]` of the `numbers` from `starts[i]` on.

    Each number stands for `id_tokens[i]` tokens and for the whole prefix up to them. The rest of a prompt,
    and every output, is shared with no other request.
    """

    sent_s: Array
    prompts: Array
    outputs: Array
    numbers: Array
    starts: Array
    counts: Array
    id_tokens: Array
    told_hits: Array | int = state.NONE  # in blocks, where a real run is repeated


def run_fleet(
    traffic: Traffic,
    rules: Rules,
    costs: Costs,
    block_size: int,
    replicas: int = 1,
    covered: tuple[int, int, int, int] = (0, 0, 0, 0),
    log_rows: int = 0,
    watch: Callable[[Fleet], None] | None = None,
) -> Fleet:
    """Every request must fit a cache. `covered` is the profile's seqs, tokens, context and length."""
    count = len(traffic.prompts)
    requests = np.zeros(count, state.REQUEST)
    requests["sent_s"], requests["told_hits"] = traffic.sent_s, traffic.told_hits
    requests["prompt"] = requests["known"] = traffic.prompts
    requests["end"] = traffic.prompts + traffic.outputs
    needs = -(-requests["end"].astype(np.int64) // block_size)
    claims = np.zeros(count, CLAIM)
    claims["start"], claims["id_tokens"] = traffic.starts, traffic.id_tokens
    claims["first_name"] = first_names(traffic.numbers, traffic.id_tokens, block_size)
    claims["private"] = np.cumsum(needs) - needs + 1
    claims["listed"] = np.minimum(traffic.prompts, traffic.counts * traffic.id_tokens) // block_size

    total, seqs = int(needs.sum()), min(rules.max_seqs, count)  # a cache larger than the total never fills
    rules = rules._replace(
        usable_blocks=min(rules.usable_blocks, total), offload_blocks=min(rules.offload_blocks, total)
    )
    sizes = [rules.usable_blocks] * replicas + [rules.offload_blocks] * replicas
    holders = count if rules.offload_blocks else replicas * seqs
    holds = min(total, holders * int(needs.max())) + int(needs.max())
    pool = Pool.of(block_size, traffic.numbers, sizes, min(sum(sizes), 2 * total), holds)

    engines = np.zeros(replicas, state.REPLICA)
    engines["clock"], engines["waiting"], engines["loading"] = np.inf, state.NONE, state.NONE
    fleet = Fleet(
        rules,
        costs,
        pool,
        requests,
        claims,
        engines,
        running=np.zeros((replicas, seqs), np.int32),
        batches=np.zeros((replicas, 2), state.BATCH),
        entries=np.zeros((replicas, 2, seqs), state.ENTRY),
        gaps=np.zeros(state.GAP_BINS, np.int64),
        reach=np.array([(0, 0, 0, 0, 0, 0), (0, *covered, 0)], state.REACH),
        log=np.zeros((log_rows, 4), np.int64),
    )
    sent, unfinished = 0, True
    while unfinished:
        sent, unfinished = advance(fleet, sent, _TURNS)
        if watch:
            watch(fleet)
    if (requests["status"] != state.DONE).any():
        raise AssertionError("the simulated scheduler left a request waiting for ever")
    return fleet
