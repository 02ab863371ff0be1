"""What is due next. Jobs come from lazy iterators, so each is built just before it is needed."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

Job = TypeVar("Job")

BUILT_AHEAD = 32  # jobs kept ready, so that a burst does not wait for its own prompts


class JobSource(ABC, Generic[Job]):
    def __init__(self) -> None:
        # What `take` will give, in order: each with its seconds from the start, or None to leave at once.
        self.ready: deque[tuple[Any, Any]] = deque()
        self.start = 0.0  # the `perf_counter()` reading that those count from; by default, the loop's start

    @abstractmethod
    def build(self) -> bool:
        """Add a job to `ready`, if one is left and it is worth building yet."""

    def take(self) -> Job:
        return self.ready.popleft()[1]

    def ended(self, job: Job, at: float | None = None) -> Job | None:
        """Hear of a completion, now or `at` a clock reading. Give any job that leaves in its place."""
        return None

    async def more(self) -> bool:
        """Nothing is ready or can be built. Wait until a job is ready, or say that none will be."""
        return False

    async def pause(self, seconds: float) -> None:
        """Wait so long, or until a job has become due sooner."""
        await asyncio.sleep(seconds)


class Clock(JobSource[Job]):
    """Each `(seconds from the start, job)` leaves at its time, however many are in flight."""

    def __init__(self, jobs: Iterable[tuple[float, Job]]) -> None:
        super().__init__()
        self._jobs = iter(jobs)
        # The opening burst is built before the clock starts.
        while self.build() and self.ready[-1][0] == self.ready[0][0]:
            pass

    def build(self) -> bool:
        if len(self.ready) >= BUILT_AHEAD or (timed := next(self._jobs, None)) is None:
            return False
        self.ready.append(timed)
        return True


class ClosedLoop(JobSource[Job]):
    """The jobs leave in order, `concurrency` at a time."""

    def __init__(self, jobs: Iterable[Job], concurrency: int) -> None:
        super().__init__()
        self._jobs, self._places = iter(jobs), concurrency

    def build(self) -> bool:
        if not self._places or (job := next(self._jobs, None)) is None:
            return False
        self._places -= 1
        self.ready.append((None, job))
        return True

    def ended(self, job: Job, at: float | None = None) -> Job | None:
        return next(self._jobs, None)


class SharedPlaces(NamedTuple):
    """One worker's side of a concurrency that all workers share."""

    opening: int  # the places that it has at the start
    free: Callable[[float], None]  # gives one up, so many seconds from the start


class Waking(JobSource[Job]):
    """A source whose jobs can become due while the loop sleeps."""

    _sleeper: asyncio.Future[None] | None = None

    @abstractmethod
    def admit(self, at_s: float) -> None:
        """Take a shared place that some worker gave up at that time."""

    async def pause(self, seconds: float | None) -> None:
        if seconds == 0:
            await asyncio.sleep(0)
            return
        loop = asyncio.get_running_loop()
        self._sleeper = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, self._wake)
        try:
            await self._sleeper
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)


class SharedLoop(Waking[Job]):
    """One worker's `count` jobs of a closed loop. Each is due when the place that it takes became free."""

    def __init__(self, jobs: Iterable[Job], count: int, shared: SharedPlaces) -> None:
        super().__init__()
        self._jobs, self._left, self._shared = iter(jobs), count - shared.opening, shared
        self._built: deque[Job] = deque()
        self._opening = shared.opening
        self._admitted: deque[float] = deque()

    def build(self) -> bool:
        if self._opening:
            self._opening -= 1
            self.ready.append((None, next(self._jobs)))
        elif self._admitted:
            job = self._built.popleft() if self._built else next(self._jobs)
            self.ready.append((self._admitted.popleft(), job))
        else:
            return False
        return True

    def admit(self, at_s: float) -> None:
        self._left -= 1
        self._admitted.append(at_s)
        self._wake()

    def ended(self, job: Job, at: float | None = None) -> None:
        self._shared.free((at or perf_counter()) - self.start)

    async def more(self) -> bool:
        while not self.build():
            if not self._left:
                return False
            await self.pause(0)  # what is due leaves before more is built
            if self._admitted:
                continue
            if len(self._built) < min(BUILT_AHEAD, self._left):
                self._built.append(next(self._jobs))
            else:
                await self.pause(None)
        return True
