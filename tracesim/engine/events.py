"""What happens outside the replicas, as a heap in time order. At one instant the kinds go as listed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from analysis.cache.blocks import Array
from traceio.common.jit import step
from tracesim.engine.state import record, wide

FIRST_TOKEN, END, ACCEPT, START, SEND = range(5)
_EVENT = record("time_s", "key")
_INDEX_BITS = 40


class Agenda(NamedTuple):
    heap: Array
    size: Array

    @classmethod
    def of(cls, most: int, start_s: float) -> Agenda:
        """With the first session's start in it."""
        heap = np.zeros(most, _EVENT)
        heap[0] = start_s, START << _INDEX_BITS
        return cls(heap, np.ones(1, np.int64))


@step
def next_event_s(agenda: Agenda) -> float:
    return agenda.heap[0]["time_s"] if agenda.size[0] else np.inf


@step
def push(agenda: Agenda, time_s: float, kind: int, index: int) -> None:
    agenda.size[0] += 1
    _rise(agenda.heap, agenda.size[0] - 1, time_s, kind << _INDEX_BITS | index)


@step
def pop(agenda: Agenda) -> tuple[float, int, int]:
    """The next event's time, kind and index."""
    agenda.size[0] -= 1
    heap, size, place = agenda.heap, agenda.size[0], wide(0)
    time_s, key = heap[0]["time_s"], heap[0]["key"]
    while 2 * place + 1 < size:
        child = 2 * place + 1
        other = heap[child + 1]
        if child + 1 < size and _before(heap, other["time_s"], other["key"], child):
            child += 1
        heap[place]["time_s"], heap[place]["key"] = heap[child]["time_s"], heap[child]["key"]
        place = child
    _rise(heap, place, heap[size]["time_s"], heap[size]["key"])
    return time_s, key >> _INDEX_BITS, key & (1 << _INDEX_BITS) - 1


@step
def _rise(heap: Array, place: int, time_s: float, key: int) -> None:
    while place and _before(heap, time_s, key, (place - 1) >> 1):
        parent = (place - 1) >> 1
        heap[place]["time_s"], heap[place]["key"] = heap[parent]["time_s"], heap[parent]["key"]
        place = parent
    heap[place]["time_s"], heap[place]["key"] = time_s, key


@step
def _before(heap: Array, time_s: float, key: int, place: int) -> bool:
    return time_s < heap[place]["time_s"] or (time_s == heap[place]["time_s"] and key < heap[place]["key"])
