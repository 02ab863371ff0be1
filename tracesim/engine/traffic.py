"""What a fleet is asked to serve. One `Traffic` suits any router and any number of replicas."""

from __future__ import annotations

from dataclasses import dataclass

from analysis.cache.blocks import Array
from replay.planning.turns import Turns
from tracesim.engine.state import NONE


@dataclass(frozen=True, eq=False)
class Traffic:
    """Requests in the plan's order. Request i's prompt is `counts[i]` of the `numbers` from `starts[i]` on.

    Each number stands for `id_tokens[i]` tokens and for the whole prefix up to them. The rest of a prompt,
    and every output, is shared with no other request.

    With `turns`, the earliest `sent_s` of a session is its start, and the others are not read.
    """

    sent_s: Array
    prompts: Array
    outputs: Array
    numbers: Array
    starts: Array
    counts: Array
    id_tokens: Array
    told_hits: Array | int = NONE  # in blocks, where a real run is repeated
    session_keys: Array | int = NONE  # for the `session` router
    turns: Turns | None = None
