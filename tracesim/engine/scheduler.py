"""vLLM's scheduler: `plan` chooses a step's tokens, and `settle` takes in its result. No time passes here."""

from __future__ import annotations

from analysis.cache.pool import Record, allocate, fill, free_blocks, held_hits, look_up, release, take_hits
from traceio.common.jit import step
from tracesim.engine.offload import copy_to_cpu, lacking, loadable, on_their_way, owed_blocks
from tracesim.engine.state import DONE, FINE_GAPS, GAP_BINS, LOADING, NONE, PASSED, RUNNING, WAITING, Fleet

_MOST_PASSED = 256  # vLLM has no such limit, and may search its whole queue in every step of a load


@step
def plan(fleet: Fleet, number: int) -> Record:
    """Running requests go first, in the order of admission. Waiting ones follow unless one was preempted."""
    replica = fleet.replicas[number]
    slot = replica["planned"] % 2
    batch, before = fleet.batches[number, slot], replica["running"]
    batch["size"] = batch["tokens"] = batch["context"] = batch["decode_context"] = 0
    batch["prompts"] = batch["longest"] = batch["pairs"] = 0
    _continue_running(fleet, number, batch)
    if replica["running"] == before:
        _admit_waiting(fleet, number, batch)
    same = 0 < batch["size"] == fleet.batches[number, 1 - slot]["size"] == before == replica["running"]
    replica["steady"] = replica["steady"] + 1 if same and not batch["prompts"] else 0
    return batch


@step
def settle(fleet: Fleet, number: int) -> bool:
    """The oldest step in flight has ended. Gives whether it held a first or a last token."""
    replica, offloads = fleet.replicas[number], fleet.rules.offload_blocks > 0
    slot, began, ended = replica["settled"] % 2, False, False
    replica["settled"] += 1
    for place in range(fleet.batches[number, slot]["size"]):
        entry = fleet.entries[number, slot, place]
        index = entry["request"]
        request = fleet.requests[index]
        request["in_flight"] -= entry["tokens"]
        if entry["samples"]:
            began |= request["known"] == request["prompt"]
            _deliver(fleet, request, replica["clock"])
        if request["status"] == RUNNING:  # one that was preempted meanwhile only gets its token
            computed = request["computed"] - request["in_flight"]
            request["pending"] -= entry["samples"]
            name_blocks(fleet, number, index, computed)
            if offloads:
                copy_to_cpu(fleet, number, index, computed - entry["tokens"], computed)
        if request["known"] == request["end"]:
            ended = True
            request["status"] = DONE
            _release(fleet, number, index)
    if ended:
        _drop_ended(fleet, number)
    return began or ended


@step
def hold_blocks(fleet: Fleet, number: int, index: int, tokens: int) -> bool:
    """Let a request hold the blocks of this many tokens, if that many are free."""
    claim, size = fleet.claims[index], fleet.pool.block_size
    if tokens > claim["held"] * size:
        more = -(-tokens // size) - claim["held"]
        if more > free_blocks(fleet.pool, number):
            return False
        allocate(fleet.pool, number, claim, claim["held"] + more)
        fleet.replicas[number]["held"] += more
    return True


@step
def name_blocks(fleet: Fleet, number: int, index: int, tokens: int) -> None:
    claim, size = fleet.claims[index], fleet.pool.block_size
    if fleet.rules.prefix_caching and tokens >= (claim["full"] + 1) * size:
        fill(fleet.pool, number, claim, tokens // size)


@step
def count_gap(fleet: Fleet, gap_s: float, times: int) -> None:
    place = int(gap_s * 1e6 + 0.5)
    if place > FINE_GAPS:
        place = min(FINE_GAPS + (place - FINE_GAPS + 500) // 1000, GAP_BINS - 1)
    fleet.gaps[place] += times


@step
def _continue_running(fleet: Fleet, number: int, batch: Record) -> None:
    replica, place = fleet.replicas[number], 0
    while place < replica["running"] and batch["tokens"] < fleet.rules.max_tokens:
        index = fleet.running[number, place]
        request = fleet.requests[index]
        place += 1
        expected = request["known"] + request["pending"]
        if expected == request["end"]:
            continue  # the steps in flight will end it
        tokens = min(expected - request["computed"], fleet.rules.max_tokens - batch["tokens"])
        while not hold_blocks(fleet, number, index, request["computed"] + tokens):
            victim = fleet.running[number, replica["running"] - 1]
            # Beside a CPU tier, blocks are freed only after their step, so preempting would gain nothing.
            if fleet.rules.offload_blocks and fleet.requests[victim]["in_flight"]:
                return
            _preempt(fleet, number, victim)
            if victim == index:
                return
        _schedule(fleet, number, batch, index, tokens)


@step
def _preempt(fleet: Fleet, number: int, index: int) -> None:
    """Its blocks can still be hit. It keeps its output, and waits at the head of the queue."""
    replica, request = fleet.replicas[number], fleet.requests[index]
    _release(fleet, number, index)
    replica["running"] -= 1
    request["status"] = WAITING
    request["computed"] = request["pending"] = 0
    request["preemptions"] += 1
    request["next"] = replica["waiting"]
    if replica["waiting"] == NONE:
        replica["last_waiting"] = index
    replica["waiting"] = index


@step
def _admit_waiting(fleet: Fleet, number: int, batch: Record) -> None:
    replica, rules = fleet.replicas[number], fleet.rules
    passed, passes = NONE, 0
    while batch["tokens"] < rules.max_tokens and replica["running"] < rules.max_seqs:
        index = replica["loading"]
        if index != NONE and fleet.requests[index]["ready_s"] <= replica["clock"]:
            if not _end_loading(fleet, number, index):
                return
        else:
            index = replica["waiting"] if passed == NONE else fleet.requests[passed]["next"]
            if index == NONE or fleet.requests[index]["ready_s"] > replica["clock"] or passes == _MOST_PASSED:
                return
            request = fleet.requests[index]
            if request["status"] != DONE:  # which it is if it was preempted with its last token in flight
                request["status"] = _take_cached(fleet, number, index)
            if request["status"] == WAITING:
                return  # the first that does not fit stops admission
            if request["status"] == PASSED:
                passed, passes = index, passes + 1
                continue
            _leave_waiting(fleet, number, index, passed)
            if request["status"] == LOADING:
                _start_loading(fleet, number, index)
        request = fleet.requests[index]
        if request["status"] == RUNNING:
            fleet.running[number, replica["running"]] = index
            replica["running"] += 1
            tokens = min(request["known"] - request["computed"], rules.max_tokens - batch["tokens"])
            hold_blocks(fleet, number, index, request["computed"] + tokens)
            _schedule(fleet, number, batch, index, tokens)


@step
def _take_cached(fleet: Fleet, number: int, index: int) -> int:
    """Take its hits if all that it knows would fit, with nothing set aside for output. Gives its status."""
    replica, request, claim = fleet.replicas[number], fleet.requests[index], fleet.claims[index]
    pool, size = fleet.pool, fleet.pool.block_size
    most = (request["known"] - 1) // size  # the last token is always computed
    told = NONE if request["preemptions"] else min(request["told_hits"], most)
    hits = most if told == NONE else told
    room = free_blocks(pool, number) + held_hits(pool, number, claim, hits)
    to_load = 0
    if fleet.rules.offload_blocks and (most < room or replica["loading"] != NONE):
        hits = look_up(pool, number, claim, 0, hits)
        to_load = loadable(fleet, number, index, hits)
        if on_their_way(fleet, number, index, hits, hits + to_load):
            return PASSED
    if most >= room or (to_load and hits + to_load > room - owed_blocks(fleet, number)):
        return WAITING
    hits = take_hits(pool, number, claim, hits)
    replica["held"] += hits
    request["computed"] = max(hits + to_load, told) * size
    if not request["preemptions"]:
        request["cached"], request["loaded"] = request["computed"], to_load * size
        request["queue_s"] = replica["clock"] - request["ready_s"]
    return LOADING if to_load else RUNNING


@step
def _leave_waiting(fleet: Fleet, number: int, index: int, previous: int) -> None:
    replica, following = fleet.replicas[number], fleet.requests[index]["next"]
    if previous == NONE:
        replica["waiting"] = following
    else:
        fleet.requests[previous]["next"] = following
    if following == NONE:
        replica["last_waiting"] = previous


@step
def _start_loading(fleet: Fleet, number: int, index: int) -> None:
    """It holds its blocks while others pass it. Loads share one link, in turn."""
    replica, request = fleet.replicas[number], fleet.requests[index]
    blocks = request["computed"] // fleet.pool.block_size - fleet.claims[index]["held"]
    hold_blocks(fleet, number, index, request["computed"])
    replica["link_free_s"] = max(replica["link_free_s"], replica["clock"]) + blocks * fleet.rules.load_block_s
    request["ready_s"], request["next"] = replica["link_free_s"], NONE
    if replica["loading"] == NONE:
        replica["loading"] = index
    else:
        fleet.requests[replica["last_loading"]]["next"] = index
    replica["last_loading"] = index


@step
def _end_loading(fleet: Fleet, number: int, index: int) -> bool:
    """Its blocks have come, so it goes before those that wait, once the rest of it fits."""
    request = fleet.requests[index]
    name_blocks(fleet, number, index, request["computed"])
    if lacking(fleet, index) > free_blocks(fleet.pool, number):
        return False
    fleet.replicas[number]["loading"] = request["next"]
    request["status"], request["computed"] = RUNNING, min(request["computed"], request["known"] - 1)
    return True


@step
def _schedule(fleet: Fleet, number: int, batch: Record, index: int, tokens: int) -> None:
    replica, request = fleet.replicas[number], fleet.requests[index]
    before = request["computed"]
    after = before + tokens
    name_blocks(fleet, number, index, min(after, request["known"]))  # hits need not wait for the step
    samples = after == request["known"] + request["pending"]
    request["computed"] = after
    request["in_flight"] += tokens
    request["pending"] += samples
    entry = fleet.entries[number, replica["planned"] % 2, batch["size"]]
    entry["request"], entry["tokens"], entry["samples"] = index, tokens, samples
    batch["size"] += 1
    batch["tokens"] += tokens
    batch["context"] += after
    batch["longest"] = max(batch["longest"], after)
    if tokens == 1 and samples:
        batch["decode_context"] += after
    else:
        batch["prompts"] += 1
        batch["pairs"] += tokens * (before + tokens / 2)
    row = fleet.reach[0]["logged"]
    if row < len(fleet.log):
        fleet.log[row, 0], fleet.log[row, 1] = number, replica["planned"]
        fleet.log[row, 2], fleet.log[row, 3] = index, tokens
        fleet.reach[0]["logged"] += 1


@step
def _deliver(fleet: Fleet, request: Record, now: float) -> None:
    if request["known"] == request["prompt"]:
        request["first_s"] = now
    else:
        request["max_gap_s"] = max(request["max_gap_s"], now - request["last_s"])
        count_gap(fleet, now - request["last_s"], 1)
    request["last_s"] = now
    request["known"] += 1


@step
def _release(fleet: Fleet, number: int, index: int) -> None:
    fleet.replicas[number]["held"] -= fleet.claims[index]["held"]
    release(fleet.pool, number, fleet.claims[index])


@step
def _drop_ended(fleet: Fleet, number: int) -> None:
    replica, kept = fleet.replicas[number], 0
    for place in range(replica["running"]):
        index = fleet.running[number, place]
        fleet.running[number, kept] = index
        kept += fleet.requests[index]["status"] != DONE
    replica["running"], replica["steady"] = kept, 0
