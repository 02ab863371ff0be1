"""Running tasks that share nothing on several cores, with their results in order.

On one machine the workers are threads, as the heavy steps run outside Python's lock. So nothing is forked,
imported again or pickled, and no worker can outlive its caller. `remote` has the `Runner` of a Ray cluster.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from traceio.common import interrupts
from traceio.common.errors import TraceError

Result = TypeVar("Result")

_worker = threading.local()


class Runner(Protocol):
    def __call__(self, tasks: Generator[Callable[[], Result], None, None]) -> Generator[Result, None, None]:
        """Each task's result, in order. An error, also of `tasks` itself, comes in its turn.

        Only a few tasks are taken ahead of the results. Closing the results ends the work and closes `tasks`.
        """


class Opens:
    """Marks a piece of a task that opens a file, which a `Runner` on other machines must find there too."""

    path: Path


@dataclass(frozen=True)
class Threads:
    """The `Runner` of one machine."""

    jobs: int | None = None  # by default, the cores that this process may use

    def __post_init__(self) -> None:
        if self.jobs is not None and (type(self.jobs) is not int or self.jobs < 1):
            raise TraceError(f"jobs is {self.jobs!r}. Give a whole number, 1 or more.")

    def __call__(self, tasks: Generator[Callable[[], Result], None, None]) -> Generator[Result, None, None]:
        import polars as pl

        jobs = self.jobs or pl.thread_pool_size()  # which heeds the affinity and a container's quota
        with closing(tasks):
            if jobs == 1:
                yield from (task() for task in tasks)
            else:
                yield from _in_threads(tasks, jobs)


def beside_polars() -> Threads:
    """For large tasks that polars itself spreads over cores: just enough at once to fill the gaps."""
    import polars as pl

    return Threads(min(max(pl.thread_pool_size() // 2, 1), 6))


def _in_threads(
    tasks: Generator[Callable[[], Result], None, None], jobs: int
) -> Generator[Result, None, None]:
    stop = threading.Event()
    # One more thread takes the tasks, which may mean reading a file.
    feeder, pool = (ThreadPoolExecutor(n, "datasys-trace", _enrol, (stop,)) for n in (1, jobs))

    def feed() -> Future[Result] | None:
        task = next(tasks, None)
        return None if task is None else pool.submit(task)

    try:
        coming = deque(feeder.submit(feed) for _ in range(jobs + 1))
        while (running := result_of(coming.popleft())) is not None:
            coming.append(feeder.submit(feed))
            yield result_of(running)
    finally:
        stop.set()
        for threads in (feeder, pool):
            threads.shutdown(cancel_futures=True)


def result_of(future: Future[Result]) -> Result:
    # Under the signal handler of polars, a wait with no limit sleeps through Ctrl-C.
    while not wait([future], timeout=0.1).done:
        interrupts.check()
    return future.result()


def _enrol(stop: threading.Event) -> None:
    _worker.stop = stop


def check() -> None:
    """For a long task to call now and then: it ends here if nobody waits for it any more."""
    if (stop := getattr(_worker, "stop", None)) and stop.is_set():
        raise CancelledError
