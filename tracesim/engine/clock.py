"""Time: requests pass a front end, the host plans and launches steps, and the card runs them in turn."""

from __future__ import annotations

import numpy as np

from analysis.cache.blocks import Array
from analysis.cache.pool import free_blocks
from traceio.common.jit import announce, kernel, step
from tracesim.engine.scheduler import count_gap, hold_blocks, name_blocks, plan, settle
from tracesim.engine.state import NONE, PASSED, Fleet
from tracesim.engine.timing import launch


@kernel
def advance(fleet: Fleet, ranks: Array, sent: int, turns: int) -> tuple[int, bool]:
    """Run for so many turns, so that Ctrl-C is heard. Gives the requests sent, and whether work is left."""
    count = len(fleet.requests)
    while sent < min(fleet.rules.concurrency or count, count):
        _send(fleet, sent, fleet.requests[sent]["sent_s"])
        sent += 1
    finished = 0
    for place in range(len(fleet.replicas) - 1, 0, -1):
        ranks[place] = _winner(fleet, ranks, place)
    for _ in range(turns):
        # Replicas affect each other only while the end of one request sends the next.
        if sent < count:
            number, horizon = _earliest(fleet, ranks)
        else:
            while finished < len(fleet.replicas) - 1 and fleet.replicas[finished]["clock"] == np.inf:
                finished += 1
            number, horizon = finished, np.inf
        replica = fleet.replicas[number]
        if replica["clock"] == np.inf:
            return sent, False
        if replica["must_settle"]:
            for _ in range(min(settle(fleet, number), count - sent)):
                _send(fleet, sent, replica["clock"])
                _rank(fleet, ranks, fleet.requests[sent]["replica"])
                sent += 1
        _turn(fleet, number, horizon)
        if sent < count:
            _rank(fleet, ranks, number)
    return sent, True


announce(advance, "Compiling the simulator, which takes up to half a minute. Later runs reuse it.")


@step
def _earliest(fleet: Fleet, ranks: Array) -> tuple[int, float]:
    """The replica that is due next, and when another one is.

    `ranks` is a tournament: its second half lists the replicas, and place p has the earlier of 2p and 2p + 1.
    """
    place, second_s = len(fleet.replicas) + ranks[1], np.inf
    while place > 1:
        second_s = min(second_s, fleet.replicas[ranks[place ^ 1]]["due_s"])
        place >>= 1
    return ranks[1], second_s


@step
def _rank(fleet: Fleet, ranks: Array, number: int) -> None:
    """A replica's `due_s` has changed."""
    place = len(fleet.replicas) + number
    while place > 1:
        place >>= 1
        ranks[place] = _winner(fleet, ranks, place)


@step
def _winner(fleet: Fleet, ranks: Array, place: int) -> int:
    one, other = ranks[2 * place], ranks[2 * place + 1]
    return one if fleet.replicas[one]["due_s"] <= fleet.replicas[other]["due_s"] else other


@step
def _send(fleet: Fleet, index: int, now: float) -> None:
    """Round-robin. A replica's front end takes one request at a time."""
    request, costs, number = fleet.requests[index], fleet.costs, index % len(fleet.replicas)
    replica = fleet.replicas[number]
    work_s = costs.front + costs.front_token * request["prompt"]
    replica["front_free_s"] = max(replica["front_free_s"], now + request["accept_s"]) + work_s
    request["sent_s"], request["ready_s"] = now, replica["front_free_s"] + costs.delay
    request["replica"], request["next"] = number, NONE
    if replica["waiting"] == NONE:
        replica["waiting"] = index
    else:
        fleet.requests[replica["last_waiting"]]["next"] = index
    replica["last_waiting"] = index
    if replica["planned"] == replica["settled"] and not replica["must_settle"]:
        replica["clock"] = min(replica["clock"], request["ready_s"])
    replica["due_s"] = max(min(replica["due_s"], request["ready_s"]), replica["clock"])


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
            end_s = fleet.batches[number, replica["settled"] % 2]["end_s"]
            due_s = min(ready_s, end_s + (left - 1) * fleet.costs.curve[running])  # no step is shorter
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
