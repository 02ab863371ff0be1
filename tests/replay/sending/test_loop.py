import asyncio
import os
import signal
from time import perf_counter

import pytest

from replay.sending.loop import BUILT_AHEAD, closed_loop, open_loop, run_sync


def test_open_loop_never_starts_early_or_waits_for_replies():
    started = []
    everyone = asyncio.Event()

    async def handle(job, due):
        started.append((job, due, perf_counter()))
        if len(started) == 100:
            everyone.set()
        await everyone.wait()

    run_sync(open_loop(((n // 2 * 0.001, n) for n in range(100)), handle))
    assert [job for job, _, _ in started] == list(range(100))
    assert all(now >= due for _, due, now in started)
    assert started[-1][1] - started[0][1] == pytest.approx(0.049)


def test_jobs_are_built_shortly_before_they_start():
    built, ahead = [], []

    async def handle(job, due):
        ahead.append(len(built) - job)

    run_sync(open_loop(((n * 0.01, built.append(n) or n) for n in range(60)), handle))
    assert ahead[0] <= BUILT_AHEAD + 1


def test_closed_loop_holds_its_concurrency():
    running, peaks, order = set(), [], []

    async def handle(job):
        running.add(job)
        order.append(job)
        peaks.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(job)

    run_sync(closed_loop(range(20), handle, 4))
    assert (max(peaks), order) == (4, list(range(20)))


def test_a_failing_handler_ends_the_loop_with_its_own_error():
    async def handle(job, due):
        raise KeyError(job)

    with pytest.raises(KeyError):
        run_sync(open_loop([(0, "first"), (500, "never")], handle))


def test_inside_a_running_loop_results_and_interrupts_come_through():
    cleaned = []

    async def interrupted():
        try:
            await asyncio.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(500)
        finally:
            cleaned.append(True)

    async def notebook_cell():
        assert run_sync(asyncio.sleep(0, "value")) == "value"
        with pytest.raises(KeyboardInterrupt):
            run_sync(interrupted())

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(notebook_cell())
    finally:
        loop.close()
        signal.signal(signal.SIGINT, before)
    assert cleaned == [True]
