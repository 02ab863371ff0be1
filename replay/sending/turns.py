"""The job source for dependent turns. It holds only the turns of the sessions that are going."""

import asyncio
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Protocol, TypeVar

import numpy as np

from replay.planning.turns import Turns
from replay.sending.sources import BUILT_AHEAD, SharedPlaces, Waking

_SHORT_THINK_S = 0.05  # too short to build a prompt in, so it is built while the turn before runs
_SEND_FIRST_S = 0.003


class _Numbered(Protocol):
    @property
    def row(self) -> int: ...


Job = TypeVar("Job", bound=_Numbered)


class Dependent(Waking[Job]):
    """`ready` lists the nodes of `turns` whose time is known. `make` builds a node's job."""

    def __init__(self, turns: Turns, make: Callable[[int], Job], shared: SharedPlaces | None = None) -> None:
        super().__init__()
        self._turns, self._make, self._shared = turns, make, shared
        self._waits = turns.waits.copy()
        self._unsent = len(turns.session)
        self._sizes = np.bincount(turns.session)
        roots = np.flatnonzero(turns.waits[: self._unsent] == 0)
        self._roots = roots[np.argsort(turns.session[roots], kind="stable")]
        self._first_root = np.searchsorted(turns.session[self._roots], np.arange(len(self._sizes) + 1))
        self._opened = 0
        self._started_s: dict[int, float] = {}  # by session
        self._last_end_s: dict[int, float] = {}  # of what a join has seen so far
        self._built: dict[int, Job] = {}
        self._soon: OrderedDict[int, None] = OrderedDict()  # unsent nodes that may become due with no notice
        self._in_flight: dict[int, int] = {}  # row -> node
        for _ in range(shared.opening if shared else min(turns.concurrency or 0, len(self._sizes))):
            self._open(0.0)
        self._open_by_clock()
        while self.build():
            pass

    def build(self) -> bool:
        for _, node in islice(self.ready, BUILT_AHEAD):
            if node not in self._built:
                self._built[node] = self._make(node)
                return True
        return bool(self.ready) and self._build_soon()

    def take(self) -> Job:
        _, node = self.ready.popleft()
        self._soon.pop(node, None)
        self._unsent -= 1
        self._open_by_clock()
        requests, think_s = len(self._turns.session), self._turns.think_s
        for follower in self._followers(node):
            if follower < requests and think_s.item(follower) < _SHORT_THINK_S:
                self._soon[follower] = None
        job = self._built.pop(node) if node in self._built else self._make(node)
        self._in_flight[job.row] = node
        return job

    def ended(self, job: Job, at: float | None = None) -> None:
        turns, node = self._turns, self._in_flight.pop(job.row)
        end_s, first = (at or perf_counter()) - self.start, self.ready[0] if self.ready else None
        session = turns.session.item(node)
        ends = [(node, end_s)]
        while ends:
            node, last_s = ends.pop()
            for follower in self._followers(node):
                joined_s = max(last_s, self._last_end_s.pop(follower, last_s))
                self._waits[follower] -= 1
                if self._waits.item(follower):
                    self._last_end_s[follower] = joined_s
                elif follower >= len(turns.session):
                    ends.append((follower, joined_s))
                else:
                    earliest_s = self._started_s[session] + turns.earliest_s.item(follower)
                    insort(self.ready, (max(earliest_s, joined_s + turns.think_s.item(follower)), follower))
        self._sizes[session] -= 1
        if not self._sizes.item(session):
            del self._started_s[session]
            if self._shared:
                self._shared.free(end_s)
            elif turns.concurrency and self._opened < len(self._sizes):
                self._open(end_s)
        if self.ready and self.ready[0] is not first:
            self._wake()

    def admit(self, at_s: float) -> None:
        self._open(at_s)
        self._wake()

    async def more(self) -> bool:
        while self._unsent and not self.ready:
            await self.pause(_SEND_FIRST_S if self._soon else None)
            while not self.ready and self._build_soon():
                await asyncio.sleep(0)
        return bool(self.ready)

    def _followers(self, node: int) -> list[int]:
        first = self._turns.first_follower
        return self._turns.followers[first.item(node) : first.item(node + 1)].tolist()

    def _roots_of(self, session: int) -> list[int]:
        return self._roots[self._first_root.item(session) : self._first_root.item(session + 1)].tolist()

    def _open(self, start_s: float) -> None:
        self._started_s[self._opened] = start_s
        for node in self._roots_of(self._opened):
            insort(self.ready, (start_s + self._turns.earliest_s.item(node), node))
        self._opened += 1
        places = self._shared.opening if self._shared else self._turns.concurrency
        if places is not None and places <= self._opened < len(self._sizes):
            self._soon[self._roots_of(self._opened)[0]] = None

    def _open_by_clock(self) -> None:
        """As many sessions as it takes to know the next few requests."""
        while not self._turns.concurrency and self._opened < len(self._sizes):
            start_s = self._turns.start_s.item(self._opened)
            if len(self.ready) >= BUILT_AHEAD and start_s >= self.ready[BUILT_AHEAD - 1][0]:
                return
            self._open(start_s)

    def _build_soon(self) -> bool:
        while self._soon:
            node, _ = self._soon.popitem(last=False)
            if node not in self._built:
                self._built[node] = self._make(node)
                return True
        return False
