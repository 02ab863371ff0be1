"""Set a fleet up for some traffic, and run it to the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, get_type_hints

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import CLAIM, Pool, first_names
from traceio.common.errors import TraceError
from tracesim.engine import state
from tracesim.engine.clock import advance
from tracesim.engine.state import Costs, Fleet, Rules
from tracesim.engine.timing import accept_waits

_TURNS = 200_000
Values = TypeVar("Values", Rules, Costs)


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
    rules, costs = _typed(rules), _typed(costs)
    _check(traffic, rules, costs, block_size, replicas)
    count = len(traffic.prompts)
    requests = np.zeros(count, state.REQUEST)
    requests["sent_s"], requests["told_hits"] = traffic.sent_s, traffic.told_hits
    on_clock = slice(rules.concurrency or count)
    requests["accept_s"] = costs.accept
    requests["accept_s"][on_clock] += accept_waits(traffic.sent_s[on_clock], costs.accept / replicas)
    requests["prompt"] = requests["known"] = traffic.prompts
    requests["end"] = requests["prompt"] + traffic.outputs
    needs = -(-requests["end"].astype(np.int64) // block_size)
    claims = np.zeros(count, CLAIM)
    claims["start"], claims["id_tokens"] = traffic.starts, traffic.id_tokens
    claims["first_name"] = first_names(traffic.numbers, traffic.id_tokens, block_size)
    claims["private"] = np.cumsum(needs) - needs + 1
    claims["listed"] = np.minimum(requests["prompt"], traffic.counts * claims["id_tokens"]) // block_size

    total, largest, seqs = int(needs.sum()), int(needs.max(initial=0)), min(rules.max_seqs, count)
    rules = rules._replace(  # a cache larger than the total never fills
        usable_blocks=min(rules.usable_blocks, total), offload_blocks=min(rules.offload_blocks, total)
    )
    sizes = [rules.usable_blocks] * replicas + [rules.offload_blocks] * replicas
    holds = min(total, largest * (count if rules.offload_blocks else replicas * seqs))
    numbers = np.require(traffic.numbers, np.promote_types(traffic.numbers.dtype, np.int32), "C").view()
    numbers.flags.writeable = False  # or the kernel would be compiled for both kinds of array
    pool = Pool.of(block_size, numbers, sizes, min(sum(sizes), 2 * total), holds, total // replicas)

    engines = np.zeros(replicas, state.REPLICA)
    engines["clock"] = engines["due_s"] = np.inf
    engines["waiting"] = engines["loading"] = state.NONE
    fleet = Fleet(
        rules,
        costs,
        pool,
        requests,
        claims,
        engines,
        running=np.zeros((replicas, seqs), np.int64),
        batches=np.zeros((replicas, 2), state.BATCH),
        entries=np.zeros((replicas, 2, seqs), state.ENTRY),
        gaps=np.zeros(state.GAP_BINS, np.int64),
        reach=np.array([(0, 0, 0, 0, 0, 0), (0, *covered, 0)], state.REACH),
        log=np.zeros((log_rows, 4), np.int64),
    )
    sent, unfinished, ranks = 0, True, np.arange(-replicas, replicas)
    while unfinished:
        sent, unfinished = advance(fleet, ranks, sent, _TURNS)
        if watch:
            watch(fleet)
    if (requests["status"] != state.DONE).any():
        raise AssertionError("the simulated scheduler left a request waiting for ever")
    # The front end decodes the prompt before it gives out the first token, and then catches up.
    requests["first_s"] += costs.reply_token * requests["prompt"]
    requests["last_s"] = np.maximum(requests["last_s"], requests["first_s"])
    return fleet


def _typed(values: Values) -> Values:
    """Each field in the type that it is declared with, as any other would compile the kernel again."""
    kinds = get_type_hints(type(values)).values()
    return type(values)._make(
        kind(value) if kind in (int, float, bool) else np.array(value, float)
        for kind, value in zip(kinds, values, strict=True)
    )


def _check(traffic: Traffic, rules: Rules, costs: Costs, block_size: int, replicas: int) -> None:
    """Callers word these for the user. The kernel tests no index, so nothing else may reach it."""
    computed = traffic.prompts.astype(np.int64) + traffic.outputs - 1
    most = min(rules.usable_blocks * int(block_size), 2**31 - 2)
    for holds, rule in (
        (min(rules.max_seqs, rules.max_tokens, block_size, replicas) >= 1, "every limit is at least 1"),
        (rules.depth in (1, 2), "one or two steps are in flight"),
        (min(rules.offload_blocks, rules.load_block_s, rules.concurrency) >= 0, "no setting is negative"),
        ((np.minimum(traffic.prompts, traffic.outputs) >= 1).all(), "a request has a prompt and an output"),
        ((computed <= most).all(), "every request fits the cache"),
        (not rules.offload_blocks or np.all(traffic.told_hits == state.NONE), "told hits have no CPU tier"),
        (len(costs.curve) > rules.max_tokens, "every size of step has a time"),
        (np.isfinite(np.hstack([*costs, rules.load_block_s, traffic.sent_s])).all(), "every time is finite"),
    ):
        if not holds:
            raise TraceError(f"This cannot be simulated unless {rule}.")
