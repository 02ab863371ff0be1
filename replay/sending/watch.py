"""Keep an eye on a run while it goes: progress, a server that falls behind, a client that does."""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import NamedTuple

from replay.store.records import End, ReplicaEnd, Result
from traceio.common.display import note
from traceio.common.words import duration

STALL_S = 0.1  # a pause of the client that is worth a warning

_TICK_S = 0.02
_REDRAW_S = 0.5
_LOG_EVERY_S = 10.0
_QUEUE_S = 1.0  # a wait this far above the shortest one is a queue
_RECENT = 5  # so many requests in a row must have queued
_BURST_S = 0.05  # no speed spreads out requests that arrive together
_HEADROOM = 0.8


class Wait(NamedTuple):
    """How long a request waited for its first token."""

    seconds: float
    sent_s: float
    row: int  # how many its server was sent before it
    queue_age_s: float | None = None  # of the queue that it joined


class Backlog:
    """Finds the speed that a server sustains, from waits for the first token that keep growing."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._recent: deque[Wait] = deque(maxlen=_RECENT)
        self._shortest_s = math.inf
        self._calm = Wait(0, 0, 0)  # the latest request that met no queue
        self._longest_s = 0.0  # the estimate comes from the worst of the queue
        self.sustainable_speed: float | None = None

    def add(self, wait: Wait) -> None:
        self._shortest_s = min(self._shortest_s, wait.seconds)
        if wait.seconds <= self._shortest_s + _QUEUE_S / 10 and wait.sent_s >= self._calm.sent_s:
            self._calm = wait
        if wait.queue_age_s is not None and wait.queue_age_s < _BURST_S:
            return  # it waited only for its own burst
        self._recent.append(wait)
        least, calm = min(self._recent), self._calm
        grown_s, offered_s = least.seconds - calm.seconds, least.sent_s - calm.sent_s
        if len(self._recent) < _RECENT or grown_s <= _QUEUE_S or offered_s < _BURST_S:
            return
        # Long prompts are slow by themselves. It is a queue only if others arrived during the wait.
        queued = grown_s * (least.row - calm.row) / offered_s
        if queued >= _RECENT and least.seconds >= self._longest_s:
            # What arrived in `offered_s` took `grown_s` longer than that to serve.
            speed = self._speed * _HEADROOM * offered_s / (offered_s + grown_s)
            self.sustainable_speed, self._longest_s = float(f"{speed:.2g}"), least.seconds


class Pulse:
    """How the event loop of a process that sends has fared."""

    longest_stall_s = cpu_share = 0.0

    async def keep(self, each_tick: Callable[[], None] = lambda: None) -> None:
        """Runs beside the sending until it is cancelled."""
        began, began_cpu = perf_counter(), thread_time()
        try:
            while True:
                asleep = perf_counter()
                await asyncio.sleep(_TICK_S)
                self.longest_stall_s = max(self.longest_stall_s, perf_counter() - asleep - _TICK_S)
                each_tick()
        finally:
            if (elapsed := perf_counter() - began) > 1:
                self.cpu_share = (thread_time() - began_cpu) / elapsed


class Watch:
    """`speed` is None where there is no clock to fall behind. Unless `timed`, an engine has our thread.

    Warnings go to `tell`. With none, they and the progress go to standard error.
    """

    def __init__(
        self,
        total: int,
        speed: float | None,
        timed: bool,
        replicas: int = 1,
        option: str = "--speed",
        tell: Callable[[str], None] | None = None,
    ) -> None:
        self._option = option  # the one that `speed` is the value of
        self.started = self.done = self.failed = 0
        self._total, self._timed = total, timed
        self._backlogs = [Backlog(speed) for _ in range(replicas)] if speed else []
        self._began = perf_counter()
        self.pulse, self._tell = Pulse(), tell
        self._live = not tell and sys.stderr.isatty()
        self._next_line = self._began + (_REDRAW_S if self._live else _LOG_EVERY_S)
        self._said: set[str] = set()

    def add(self, result: Result, number: int, queue_age_s: float | None) -> None:
        self.done += 1
        if result.error is not None:
            self.failed += 1
            self.say_once(f"fault {result.fault}", f"A request failed: {result.error}")
        if result.due_s is not None and result.sent_s - result.due_s > STALL_S and result.error is None:
            lag_ms = (result.sent_s - result.due_s) * 1000
            self.say_once("lag", f"The client is behind its plan: a request left {lag_ms:,.0f} ms late.")
        first_s = result.end_s if result.fault == "timeout" and result.first_s is None else result.first_s
        if self._backlogs and first_s is not None:
            backlog = self._backlogs[result.replica]
            backlog.add(Wait(first_s - result.sent_s, result.sent_s, number, queue_age_s))
            if "behind" not in self._said and backlog.sustainable_speed:
                self.say_once(
                    "behind",
                    f"The server is falling behind: requests are queueing for their first token, with "
                    f"{self.started - self.done:,} in flight. If that lasts, the report suggests a "
                    f"{self._option}, also after Ctrl-C.",
                )

    def show(self) -> None:
        """A plain line, as drawing a progress bar would hold up the streams for milliseconds."""
        if self._tell or (now := perf_counter()) < self._next_line:
            return
        self._next_line = now + (_REDRAW_S if self._live else _LOG_EVERY_S)
        line = (
            f"{self.done:,} of {self._total:,} done, {self.started - self.done:,} in flight, "
            f"{self.failed:,} failed, {duration(round(now - self._began))}"
        )
        print(f"\r{line}\x1b[K" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)

    def end(self, stopped: str | None, gone: bool, replicas: list[ReplicaEnd]) -> End:
        self._clear()
        known = [name for name in replicas[0].counters if all(name in one.counters for one in replicas)]
        end = End(stopped, gone, {name: sum(one.counters[name] for one in replicas) for name in known})
        if self._timed:
            end.longest_stall_s, end.cpu_share, end.replicas = (
                self.pulse.longest_stall_s,
                self.pulse.cpu_share,
                replicas,
            )
            end.sustainable_speed = min(
                filter(None, (one.sustainable_speed for one in self._backlogs)), default=None
            )
        return end

    def say_once(self, key: str, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._clear()
            (self._tell or note)(text)

    def _clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
