"""The send loop: start each job of a source when it is due, from synchronous code."""

import asyncio
import gc
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import Any, TypeVar

from replay.sending.sources import Job, JobSource

Value = TypeVar("Value")

TURN_S = 0.001  # the longest that dispatch keeps the streams in flight from being read
_CONNECT_S = 0.003


def run_sync(coroutine: Coroutine[Any, Any, Value]) -> Value:
    """Run to the end, also where an event loop is already running, as in Jupyter.

    Ctrl-C cancels the coroutine, lets it clean up, and then raises KeyboardInterrupt.
    """
    runner = asyncio.Runner(loop_factory=_new_loop)
    if not _inside_a_loop():
        with runner:
            return runner.run(coroutine)

    async def until(interrupt: asyncio.Future[None]) -> Value:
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


async def dispatch(
    source: JobSource[Job], handle: Callable[[Job, float | None], Awaitable[float | None]]
) -> None:
    """Run `handle(job, due)` for each job. None starts early.

    `due` is the `perf_counter()` reading at which it should have started, or None where it had no time.
    A handler may return the reading at which its job ended.
    A handler that raises ends the whole loop with its exception, and the jobs in flight are cancelled.
    """

    async def work(job: Job | None, due: float | None) -> None:
        while job is not None:
            job, due = source.ended(job, await handle(job, due)), None

    ready = source.ready
    try:
        async with short_collections(), asyncio.TaskGroup() as tasks:
            turn = perf_counter()
            source.start = source.start or turn
            while ready or source.build() or await source.more():
                now, start, due_s = perf_counter(), source.start, ready[0][0]
                if due_s is None:
                    tasks.create_task(work(source.take(), None))
                    pause_s = 0.0
                elif now - turn > TURN_S:
                    pause_s = 0.0
                elif now >= start + due_s:
                    tasks.create_task(work(source.take(), start + due_s))
                    if not ready or (slack_s := start + (ready[0][0] or 0) - now) <= 0:
                        continue
                    # Send before building more. A new connection takes several turns of the loop.
                    pause_s = _CONNECT_S if slack_s > 4 * _CONNECT_S else 0
                elif source.build():
                    continue
                else:
                    # Timers count whole milliseconds, and rounding down would spin.
                    pause_s = math.ceil((start + due_s - now) * 1000) / 1000
                await source.pause(pause_s)
                turn = perf_counter()
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


@asynccontextmanager
async def short_collections() -> AsyncIterator[None]:
    """A full collection over every imported module stalls the loop for tens of milliseconds."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(5000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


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
