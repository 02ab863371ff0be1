"""Set a fleet up for some traffic, and run it to the end."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import CLAIM, Pool, first_names
from analysis.routing.rules import BY_LOAD, ROUND_ROBIN, ROUTERS, rule_of
from tracesim.engine import state
from tracesim.engine.checks import check, typed
from tracesim.engine.clock import advance
from tracesim.engine.routing import Balancer
from tracesim.engine.sending import Caller
from tracesim.engine.state import Costs, Fleet, Rules
from tracesim.engine.traffic import Traffic

_TURNS = 200_000


def run_fleet(
    traffic: Traffic,
    rules: Rules,
    costs: Costs,
    block_size: int,
    replicas: int = 1,
    covered: tuple[int, int, int, int] = (0, 0, 0, 0),
    log_rows: int = 0,
    watch: Callable[[Fleet], None] | None = None,
    router: str = ROUTERS[0],
    threads: int = 1,
) -> Fleet:
    """Every request must fit a cache. `covered` has the profile's `state.EXTENTS`.

    Where no send depends on a reply, `threads` share the replicas.
    """
    rules, costs = typed(rules), typed(costs)
    check(traffic, rules, costs, block_size, replicas)
    count = len(traffic.prompts)
    requests = np.zeros(count, state.REQUEST)
    requests["told_hits"] = traffic.told_hits
    requests["prompt"] = requests["known"] = traffic.prompts
    requests["end"] = requests["prompt"] + traffic.outputs
    needs = -(-requests["end"].astype(np.int64) // block_size)
    claims = np.zeros(count, CLAIM)
    claims["start"], claims["id_tokens"] = traffic.starts, traffic.id_tokens
    claims["first_name"] = first_names(traffic.numbers, traffic.id_tokens, block_size)
    claims["private"] = np.cumsum(needs) - needs + 1
    claims["listed"] = np.minimum(requests["prompt"], traffic.counts * claims["id_tokens"]) // block_size

    total, largest, seqs = int(needs.sum()), int(needs.max(initial=0)), min(rules.max_seqs, count)
    cache_tokens = max(rules.usable_blocks, rules.offload_blocks) * int(block_size)
    rules = rules._replace(  # a cache larger than the total never fills
        usable_blocks=min(rules.usable_blocks, total), offload_blocks=min(rules.offload_blocks, total)
    )
    sizes = [rules.usable_blocks] * replicas + [rules.offload_blocks] * replicas
    holds = min(total, largest * (count if rules.offload_blocks else replicas * seqs))
    numbers = np.require(traffic.numbers, np.promote_types(traffic.numbers.dtype, np.int32), "C").view()
    numbers.flags.writeable = False  # or the kernel would be compiled for both kinds of array
    new_pool = partial(
        Pool.of, block_size, numbers, sizes, min(sum(sizes), 2 * total), holds, total // replicas
    )

    engines = np.zeros(replicas, state.REPLICA)
    engines["clock"] = engines["due_s"] = np.inf
    engines["waiting"] = engines["loading"] = state.NONE
    fleet = Fleet(
        rules,
        costs,
        new_pool(),
        requests,
        claims,
        engines,
        running=np.zeros((replicas, seqs), np.int64),
        batches=np.zeros((replicas, 2), state.BATCH),
        entries=np.zeros((replicas, 2, seqs), state.ENTRY),
        gaps=np.zeros(state.GAP_BINS, np.int64),
        reach=np.zeros(2, state.REACH),
        log=np.zeros((log_rows, 4), np.int64),
    )
    fleet.reach[list(state.EXTENTS)][1] = covered
    rule = rule_of(router) if replicas > 1 else ROUND_ROBIN
    routing = Balancer.of(rule, traffic, numbers, replicas, cache_tokens)
    sender = Caller.of(traffic, rules.concurrency, costs.accept / replicas, rule in BY_LOAD)
    threads = 1 if sender.listens or log_rows else min(threads, replicas)
    alone = np.arange(replicas if threads == 1 else 0)
    unfinished, ranks = True, np.arange(-replicas, replicas)
    while unfinished:
        routing = routing.with_space()
        unfinished = advance(fleet, sender, routing, ranks, alone, _TURNS)
        if watch:
            watch(fleet)
    if threads > 1:
        _finish_apart(fleet, sender, routing, [fleet.pool, *(new_pool() for _ in range(threads - 1))], watch)
    if (requests["status"] != state.DONE).any():
        raise AssertionError("the simulated scheduler left a request waiting for ever")
    # The front end decodes the prompt before it gives out the first token, and then catches up.
    requests["first_s"] += costs.reply_token * requests["prompt"]
    requests["last_s"] = np.maximum(requests["last_s"], requests["first_s"])
    return fleet


def _finish_apart(
    fleet: Fleet, sender: Caller, routing: Balancer, pools: list[Pool], watch: Callable[[Fleet], None] | None
) -> None:
    """Every request waits at its replica. A thread writes only its replicas' rows, and totals of its own."""
    count = len(fleet.replicas)
    parts = [
        fleet._replace(pool=pool, gaps=np.zeros_like(fleet.gaps), reach=fleet.reach.copy()) for pool in pools
    ]

    def run(part: Fleet, own: Array) -> bool:
        return advance(part, sender, routing, np.arange(-count, count), own, _TURNS)

    with ThreadPoolExecutor(len(parts)) as threads:
        while any([*threads.map(run, parts, np.array_split(np.arange(count), len(parts)))]):
            if watch:
                watch(fleet)
    reach = np.concatenate([part.reach[:1] for part in parts])
    fleet.gaps[:] = sum(part.gaps for part in parts)
    fleet.reach[0]["outside_s"] = reach["outside_s"].sum()
    for name in state.EXTENTS:
        fleet.reach[0][name] = reach[name].max()
