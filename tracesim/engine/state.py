"""What the compiled simulator reads and changes. Times are seconds from the start of the run."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import Pool

NONE = -1
WAITING, PASSED, LOADING, RUNNING, DONE = range(5)  # one that waits for another's load is PASSED
# A gap between tokens is counted to the microsecond up to a second, and then to the millisecond.
FINE_GAPS = 1_000_000
GAP_BINS = 2 * FINE_GAPS
# A step is compiled anew for each constant and each width of integer it is given, unless they are `wide`.
wide: Any = np.int64


def record(floats: str, counts: str, width: str = "i8") -> np.dtype:
    fields = [(name, "f8") for name in floats.split()] + [(name, width) for name in counts.split()]
    return np.dtype(fields, align=True)


# `ready_s` is when the scheduler can first see it, or when its blocks will have loaded. `known` counts its
# prompt and the tokens that have come back, up to `end`, and `pending` those that steps in flight will give.
# `told_hits` are the blocks that it hit in a real run, which its first admission then repeats, or NONE.
REQUEST = record(
    "sent_s ready_s queue_s first_s last_s max_gap_s",
    "prompt end known computed pending in_flight told_hits cached loaded preemptions replica status next",
    "i4",
)
# `clock` is when the scheduler next acts; the other times are when each resource is free again. `steady`
# counts the latest steps in a row that only decoded one token for each of the same requests. Before `due_s`
# no request of its own can give a first token or end, so until then its clock may lag behind the others'.
REPLICA = record(
    "clock due_s card_free_s front_free_s link_free_s busy_s",
    "running waiting last_waiting loading last_loading planned settled must_settle steady held",
)
# A step in flight, and what its time depends on: the tokens of `context` that it reads, the part of those
# read by requests that only decode, and the `pairs` of tokens that attention relates in the other requests.
BATCH = record("end_s pairs", "size tokens context decode_context prompts longest")
ENTRY = record("", "request tokens samples")
# The largest that steps reached, and the card's time in steps that went past the profile's range.
EXTENTS = ("seqs", "tokens", "context", "length")
REACH = record("outside_s", f"{' '.join(EXTENTS)} logged")


class Rules(NamedTuple):
    max_seqs: int
    max_tokens: int
    usable_blocks: int
    depth: int  # steps in flight: 2 with asynchronous scheduling, else 1
    prefix_caching: bool
    offload_blocks: int
    load_block_s: float
    concurrency: int  # 0 where requests leave at their `sent_s`


class Costs(NamedTuple):
    """A profile's terms in seconds. The two arrays go by the tokens in a step."""

    curve: Array
    launch: Array
    host: float
    host_seq: float
    prompt_step: float
    seq: float
    context: float
    shared: float
    pair: float
    delay: float
    accept: float
    front: float
    front_token: float
    reply_token: float


class Fleet(NamedTuple):
    """Replica r has cache r of the pool. Its CPU tier, if any, comes after all the replicas' own."""

    rules: Rules
    costs: Costs
    pool: Pool
    requests: Array
    claims: Array  # one for each request
    replicas: Array
    running: Array  # [replica, place]: requests in the order of admission
    batches: Array  # [replica, step % 2]
    entries: Array  # [replica, step % 2, place]
    gaps: Array  # how often each gap between tokens occurred
    reach: Array  # this run's, then the profile's
    log: Array  # (replica, step, request, tokens) for all that is scheduled, unless it is empty
