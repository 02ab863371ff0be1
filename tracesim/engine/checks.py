"""What must hold of a fleet's inputs before the kernel sees them."""

from __future__ import annotations

from typing import TypeVar, get_type_hints

import numpy as np

from traceio.common.errors import TraceError
from tracesim.engine import state
from tracesim.engine.state import Costs, Rules
from tracesim.engine.traffic import Traffic

Values = TypeVar("Values", Rules, Costs)


def typed(values: Values) -> Values:
    """Each field in the type that it is declared with, as any other would compile the kernel again."""
    kinds = get_type_hints(type(values)).values()
    return type(values)._make(
        kind(value) if kind in (int, float, bool) else np.array(value, float)
        for kind, value in zip(kinds, values, strict=True)
    )


def check(traffic: Traffic, rules: Rules, costs: Costs, block_size: int, replicas: int) -> None:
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
