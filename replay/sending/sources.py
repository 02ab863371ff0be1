"""What is due next. Jobs come from lazy iterators, so each is built just before it is needed."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

Job = TypeVar("Job")

BUILT_AHEAD = 32  # jobs kept ready, so that a burst does not wait for its own prompts


class JobSource(ABC, Generic[Job]):
    def __init__(self) -> None:
        # What `take` will give, in order: each with its seconds from the start, or None to leave at once.
        self.ready: deque[tuple[Any, Any]] = deque()
        self.start = 0.0  # the `perf_counter()` reading at which the loop began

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
