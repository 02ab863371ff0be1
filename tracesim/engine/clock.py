"""Time: requests pass a front end, the host plans and launches steps, and the card runs them in turn."""

from __future__ import annotations

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import free_blocks
from analysis.routing.rules import KV_AWARE
from traceio.common.jit import announce, kernel, step
from tracesim.engine.events import END, FIRST_TOKEN, Agenda, next_event_s, push
from tracesim.engine.routing import Balancer, lacks_space
from tracesim.engine.scheduler import count_gap, hold_blocks, name_blocks, plan, settle
from tracesim.engine.sending import Caller, take_event
from tracesim.engine.state import NONE, PASSED, Fleet, wide
from tracesim.engine.timing import card_s, launch


@kernel
def advance(fleet: Fleet, sender: Caller, routing: Balancer, ranks: Array, alone: Array, turns: int) -> bool:
    """Run for so many turns, so that Ctrl-C is heard. Gives whether work is left.

    An event waits until no replica is due by its time, so it follows every first token and end before it.
    Once no send depends on a reply, each replica listed in `alone` runs to its end by itself.
    """
    finished = 0
    for place in range(len(fleet.replicas) - 1, 0, -1):
        ranks[place] = _winner(fleet.replicas, ranks, place)
    for _ in range(turns):
        together = sender.progress[0]["accepted"] < len(fleet.requests)
        if not together:
            while finished < len(alone) and fleet.replicas[alone[finished]]["clock"] == np.inf:
                finished += 1
            if finished == len(alone):
                return False
        number = ranks[1] if together else alone[finished]
        replica, horizon = fleet.replicas[number], np.inf
        if together and next_event_s(sender.agenda) < (replica["due_s"] if sender.listens else np.inf):
            if lacks_space(routing):
                return True
            index = take_event(sender, routing, fleet.requests)
            if index == NONE:
                continue
            number = _arrive(fleet, index)
        elif replica["clock"] == np.inf:
            return False
        else:
            if replica["must_settle"] and settle(fleet, number) and together:
                _report(fleet, number, sender.agenda, routing.rule == KV_AWARE)
            if together:
                horizon = min(_second_s(fleet.replicas, ranks), next_event_s(sender.agenda))
            _turn(fleet, number, horizon)
        if together and sender.listens:
            _rank(fleet.replicas, ranks, number)
    return True


announce(advance, "Compiling the simulator, which takes up to half a minute. Later runs reuse it.")


@step
def _second_s(replicas: Array, ranks: Array) -> float:
    """When a replica is due other than the next one, which is `ranks[1]`.

    `ranks` is a tournament: its second half lists the replicas, and place p has the earlier of 2p and 2p + 1.
    """
    place, second_s = len(replicas) + ranks[1], np.inf
    while place > 1:
        second_s = min(second_s, replicas[ranks[place ^ 1]]["due_s"])
        place >>= 1
    return second_s


@step
def _rank(replicas: Array, ranks: Array, number: int) -> None:
    """A replica's `due_s` has changed."""
    place = len(replicas) + number
    while place > 1:
        place >>= 1
        ranks[place] = _winner(replicas, ranks, place)


@step
def _winner(replicas: Array, ranks: Array, place: int) -> int:
    one, other = ranks[2 * place], ranks[2 * place + 1]
    return one if replicas[one]["due_s"] <= replicas[other]["due_s"] else other


@step
def _report(fleet: Fleet, number: int, agenda: Agenda, first_tokens: bool) -> None:
    """Tell the client what the step that was just settled gave, at the time when it would hear of it."""
    slot = (fleet.replicas[number]["settled"] - 1) % 2
    for place in range(fleet.batches[number, slot]["size"]):
        entry = fleet.entries[number, slot, place]
        request = fleet.requests[entry["request"]]
        if entry["samples"]:
            heard_s = max(request["last_s"], request["first_s"] + fleet.costs.reply_token * request["prompt"])
            if first_tokens and request["known"] == request["prompt"] + 1:
                push(agenda, heard_s, wide(FIRST_TOKEN), entry["request"])
            if request["known"] == request["end"]:
                push(agenda, heard_s, wide(END), entry["request"])


@step
def _arrive(fleet: Fleet, index: int) -> int:
    """A replica's front end takes one request at a time. Gives the replica."""
    request, costs, number = fleet.requests[index], fleet.costs, fleet.requests[index]["replica"]
    replica = fleet.replicas[number]
    work_s = costs.front + costs.front_token * request["prompt"]
    replica["front_free_s"] = max(replica["front_free_s"], request["ready_s"] + costs.accept) + work_s
    request["ready_s"], request["next"] = replica["front_free_s"] + costs.delay, NONE
    if replica["waiting"] == NONE:
        replica["waiting"] = index
    else:
        fleet.requests[replica["last_waiting"]]["next"] = index
    replica["last_waiting"] = index
    if replica["planned"] == replica["settled"] and not replica["must_settle"]:
        replica["clock"] = min(replica["clock"], request["ready_s"])
    replica["due_s"] = max(min(replica["due_s"], request["ready_s"]), replica["clock"])
    return number


@step
def _turn(fleet: Fleet, number: int, horizon: float) -> None:
    """Plan a step. Then wait for the oldest in flight, unless there is room to plan another."""
    replica = fleet.replicas[number]
    planned_s, running = replica["clock"], replica["running"]
    batch, due_s = plan(fleet, number), planned_s
    if batch["size"]:
        launch(fleet, number, batch)
    in_flight = replica["planned"] - replica["settled"]
    replica["must_settle"] = in_flight == fleet.rules.depth or (in_flight > 0 and batch["size"] == 0)
    if replica["must_settle"]:
        replica["clock"] = max(replica["clock"], fleet.batches[number, replica["settled"] % 2]["end_s"])
        if replica["steady"] >= 2 and not len(fleet.log):
            ready_s = _next_ready(fleet, number, planned_s)
            left = _coast(fleet, number, min(horizon, ready_s), planned_s)
            last = fleet.batches[number, replica["settled"] % 2]
            least_s = 0.999 * card_s(fleet, number, last)  # contexts grow, so no later step is shorter
            due_s = min(ready_s, last["end_s"] + (left - 1) * least_s)
    elif not in_flight and not running:
        replica["clock"] = _next_ready(fleet, number, planned_s)
    replica["due_s"] = max(due_s, replica["clock"])


@step
def _next_ready(fleet: Fleet, number: int, after_s: float) -> float:
    """When the head of either queue can first be seen. One that was seen and left waits for room."""
    soonest, waiting = np.inf, fleet.replicas[number]["waiting"]
    while waiting != NONE and fleet.requests[waiting]["status"] == PASSED:
        waiting = fleet.requests[waiting]["next"]
    for index in (waiting, fleet.replicas[number]["loading"]):
        if index != NONE and fleet.requests[index]["ready_s"] > after_s:
            soonest = min(soonest, fleet.requests[index]["ready_s"])
    return soonest


@step
def _coast(fleet: Fleet, number: int, horizon: float, planned_s: float) -> int:
    """Settle and plan many steps at once, while they only decode. The result is that of taking each in turn.

    Free blocks only shrink meanwhile, so a request that was refused stays refused. Gives how many more such
    steps lie past the horizon.
    """
    replica, size = fleet.replicas[number], fleet.pool.block_size
    count, waiting = replica["running"], replica["waiting"]
    if replica["loading"] != NONE and waiting != NONE and fleet.requests[waiting]["ready_s"] <= planned_s:
        return 0  # what it would have to load can change
    most = slack = 2**31
    for place in range(count):
        index = fleet.running[number, place]
        request = fleet.requests[index]
        if request["known"] == request["prompt"] or request["last_s"] != planned_s:
            return 0
        most = min(most, request["end"] - request["known"] - request["pending"])
        slack = min(slack, fleet.claims[index]["held"] * size - request["computed"])
    most = min(most, slack + free_blocks(fleet.pool, number) // count * size)

    steps, last_s, max_gap_s = 0, planned_s, 0.0
    while steps < most and replica["clock"] < horizon:
        max_gap_s = max(max_gap_s, replica["clock"] - last_s)
        count_gap(fleet, replica["clock"] - last_s, count)
        last_s = replica["clock"]
        replica["settled"] += 1
        slot = replica["planned"] % 2
        batch, last = fleet.batches[number, slot], fleet.batches[number, 1 - slot]
        batch["context"] = batch["decode_context"] = last["context"] + count
        batch["longest"] = last["longest"] + 1
        launch(fleet, number, batch)
        replica["clock"] = max(replica["clock"], fleet.batches[number, replica["settled"] % 2]["end_s"])
        steps += 1

    for place in range(count if steps else 0):
        index = fleet.running[number, place]
        request = fleet.requests[index]
        request["known"] += steps
        request["computed"] += steps
        request["last_s"], request["max_gap_s"] = last_s, max(request["max_gap_s"], max_gap_s)
        hold_blocks(fleet, number, index, request["computed"])
        name_blocks(fleet, number, index, min(request["computed"], request["known"]))
    return most - steps
