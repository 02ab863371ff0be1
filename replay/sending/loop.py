"""Dispatch: start jobs on a clock or keep a number in flight, from synchronous code.

Jobs come from lazy iterators, so whatever builds them runs just before they are needed. A handler that
raises ends the whole loop with its exception, and the jobs in flight are cancelled.
"""

from __future__ import annotations

import asyncio
import gc
import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

BUILT_AHEAD = 32  # jobs kept ready, so that a burst does not wait for its own prompts
TURN_S = 0.001  # the longest that dispatch keeps the streams in flight from being read
_CONNECT_S = 0.003


def run_sync(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run to the end, also where an event loop is already running, as in Jupyter.

    Ctrl-C cancels the coroutine, lets it clean up, and then raises KeyboardInterrupt.
    """
    runner = asyncio.Runner(loop_factory=_new_loop)
    if not _inside_a_loop():
        with runner:
            return runner.run(coroutine)

    async def until(interrupt: asyncio.Future[None]) -> Result:
        task = asyncio.ensure_future(coroutine)
        interrupt.add_done_callback(lambda _: task.cancel())
        return await task

    with ThreadPoolExecutor(1, thread_name_prefix="replay") as thread:
        loop = thread.submit(runner.get_loop).result()
        interrupt = loop.create_future()
        try:
            return thread.submit(runner.run, until(interrupt)).result()
        finally:
            loop.call_soon_threadsafe(interrupt.cancel)
            thread.submit(runner.close)


async def open_loop(
    jobs: Iterable[tuple[float, Job]], handle: Callable[[Job, float], Coroutine[Any, Any, None]]
) -> None:
    """Start `handle(job, due)` for each `(seconds from the start, job)`, however many are in flight.

    `due` is the `perf_counter()` reading at which the job should have started. None starts early.
    """
    source = iter(jobs)
    ready: deque[tuple[float, Job]] = deque()

    def build() -> bool:
        item = next(source, None)
        if item is not None:
            ready.append(item)
        return item is not None

    # The clock starts once the opening burst is built.
    while len(ready) < BUILT_AHEAD and build() and ready[-1][0] <= ready[0][0]:
        pass
    with _steady_collector(), _first_error():
        async with asyncio.TaskGroup() as tasks:
            start = turn = perf_counter()
            while ready or build():
                now = perf_counter()
                due = start + ready[0][0]
                if now - turn > TURN_S:
                    await asyncio.sleep(0)
                    turn = perf_counter()
                elif now >= due:
                    tasks.create_task(handle(ready.popleft()[1], due))
                    if ready and (slack_s := start + ready[0][0] - now) > 0:
                        # Send before building more. A new connection takes several turns of the loop.
                        await asyncio.sleep(_CONNECT_S if slack_s > 4 * _CONNECT_S else 0)
                        turn = perf_counter()
                elif len(ready) >= BUILT_AHEAD or not build():
                    # Timers count whole milliseconds, and rounding down would spin.
                    await asyncio.sleep(math.ceil((due - now) * 1000) / 1000)
                    turn = perf_counter()


async def closed_loop(
    jobs: Iterable[Job], handle: Callable[[Job], Awaitable[None]], concurrency: int
) -> None:
    """Run `handle(job)` for each job in order, `concurrency` at a time."""
    source = iter(jobs)

    async def work(first: Job) -> None:
        await handle(first)
        for job in source:
            await handle(job)

    with _steady_collector(), _first_error():
        async with asyncio.TaskGroup() as tasks:
            for _, job in zip(range(concurrency), source, strict=False):
                tasks.create_task(work(job))
                await asyncio.sleep(0)


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _inside_a_loop() -> bool:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return True
    return False


@contextmanager
def _steady_collector() -> Iterator[None]:
    """A full collection over every imported module stalls the loop for tens of milliseconds."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(5000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


@contextmanager
def _first_error() -> Iterator[None]:
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__
