"""The client's side: sessions start, turns become due, the router chooses, and connections are accepted.

Without turns each request is a session of its own, so a closed loop is a concurrency of sessions.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from traceio.common.jit import step
from tracesim.engine.events import ACCEPT, END, FIRST_TOKEN, SEND, START, Agenda, pop, push
from tracesim.engine.routing import Balancer, hear_end, hear_first_token, route
from tracesim.engine.state import NONE, record, wide
from tracesim.engine.traffic import Traffic

_LONGEST_ACCEPT_S = 1.0
# The nodes are those of `Turns`, and then one for each session, which its first requests follow.
# `waits` counts what a node still waits for or, for a session, the requests that have yet to end.
_NODE = record("earliest_s think_s", "session waits first_follower")
# `began_s` is when the latest connection's turn comes. Those not yet accepted go from `first` to `last`.
_PROGRESS = record("began_s", "started accepted first last")


class Caller(NamedTuple):
    listens: bool  # whether any send depends on a reply
    on_clock: int  # how many sessions start at their `start_s`. Each later one starts as another ends
    each_s: float  # one connection's time over the number of replicas, as a burst is taken to spread evenly
    agenda: Agenda
    start_s: Array  # of each session
    nodes: Array  # empty without turns
    followers: Array
    progress: Array

    @classmethod
    def of(cls, traffic: Traffic, concurrency: int, each_s: float, by_load: bool) -> Caller:
        start_s, nodes, followers = _graph(traffic)
        on_clock = min(concurrency or len(start_s), len(start_s))
        agenda = Agenda.of(2 * len(traffic.prompts) + len(nodes) + 2, start_s[0] if on_clock else np.inf)
        progress = np.array([(-np.inf, on_clock, 0, NONE, NONE)], _PROGRESS)
        listens = by_load or on_clock < len(start_s) or len(nodes) > 0
        return cls(listens, on_clock, each_s, agenda, start_s, nodes, followers, progress)


def _graph(traffic: Traffic) -> tuple[Array, Array, Array]:
    turns = traffic.turns
    if turns is None:
        return np.array(traffic.sent_s, float), np.zeros(0, _NODE), np.zeros(0, np.int64)
    count, inner, sessions = len(turns.session), len(turns.waits), len(turns.start_s)
    start_s = np.full(sessions, np.inf)
    np.minimum.at(start_s, turns.session, traffic.sent_s)
    first = np.flatnonzero(turns.waits[:count] == 0)
    first = first[np.argsort(turns.session[first], kind="stable")]
    nodes = np.zeros(inner + sessions + 1, _NODE)
    nodes["earliest_s"][:count], nodes["think_s"][:count] = turns.earliest_s, turns.think_s
    nodes["session"][:count] = turns.session
    nodes["waits"][:-1] = np.concatenate([np.maximum(turns.waits, 1), np.bincount(turns.session)])
    bounds = len(turns.followers) + np.searchsorted(turns.session[first], np.arange(sessions + 1))
    nodes["first_follower"] = np.concatenate([turns.first_follower[:-1], bounds])
    return start_s, nodes, np.concatenate([turns.followers, first], dtype=np.int64)


@step
def take_event(sender: Caller, routing: Balancer, requests: Array) -> int:
    """Gives the request that a replica has accepted with it, or NONE."""
    now, kind, index = pop(sender.agenda)
    if kind == ACCEPT:
        return _accept(sender, requests, now)
    if kind == FIRST_TOKEN:
        hear_first_token(routing, index, wide(requests[index]["replica"]))
    elif kind == SEND:
        requests[index]["sent_s"], requests[index]["replica"] = now, route(routing, index)
        _connect(sender, requests, index, now)
    else:
        if kind == START:
            index = _start(sender, index, now)
        elif index < len(requests):
            hear_end(routing, index, wide(requests[index]["replica"]))
            _end(sender, index, now)
        if len(sender.nodes):
            _tell_followers(sender, index, len(requests), now)
    return NONE


@step
def _start(sender: Caller, session: int, now: float) -> int:
    """Gives the session's node."""
    sender.start_s[session] = now
    if session + 1 < sender.on_clock:
        push(sender.agenda, sender.start_s[session + 1], wide(START), session + 1)
    if not len(sender.nodes):
        push(sender.agenda, now, wide(SEND), session)
    return _node_of(sender, session)


@step
def _end(sender: Caller, index: int, now: float) -> None:
    if len(sender.nodes):
        session = sender.nodes[_node_of(sender, sender.nodes[index]["session"])]
        session["waits"] -= 1
        if session["waits"]:
            return
    progress = sender.progress[0]
    if progress["started"] < len(sender.start_s):
        push(sender.agenda, now, wide(START), progress["started"])
        progress["started"] += 1


@step
def _node_of(sender: Caller, session: int) -> int:
    return len(sender.nodes) - 1 - len(sender.start_s) + session


@step
def _tell_followers(sender: Caller, index: int, count: int, now: float) -> None:
    for place in range(sender.nodes[index]["first_follower"], sender.nodes[index + 1]["first_follower"]):
        follower = sender.followers[place]
        node = sender.nodes[follower]
        node["waits"] -= 1
        if node["waits"]:
            continue
        if follower < count:
            due_s = max(sender.start_s[node["session"]] + node["earliest_s"], now + node["think_s"])
            push(sender.agenda, due_s, wide(SEND), follower)
        else:
            push(sender.agenda, now, wide(END), follower)  # a junction ends at once


@step
def _connect(sender: Caller, requests: Array, index: int, now: float) -> None:
    progress = sender.progress[0]
    progress["began_s"] = max(progress["began_s"] + sender.each_s, now)
    if progress["first"] == NONE:
        progress["first"] = index
        push(sender.agenda, now, wide(ACCEPT), index)
    else:
        requests[progress["last"]]["next"] = index
    progress["last"] = index


@step
def _accept(sender: Caller, requests: Array, now: float) -> int:
    """A front end accepts every connection of a burst before it reads one, so each waits for the others."""
    progress = sender.progress[0]
    index = progress["first"]
    read_s = min(progress["began_s"], requests[index]["sent_s"] + _LONGEST_ACCEPT_S)
    known_s = read_s + sender.each_s  # until then another may join the burst
    if known_s <= now:
        requests[index]["ready_s"] = read_s
        progress["accepted"] += 1
        progress["first"] = NONE if index == progress["last"] else requests[index]["next"]
    if progress["first"] != NONE:
        push(sender.agenda, max(known_s, now), wide(ACCEPT), index)
    return index if known_s <= now else NONE
