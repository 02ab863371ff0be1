import asyncio
import os
import signal
from time import perf_counter

import pytest

from replay.sending.loop import dispatch, run_sync
from replay.sending.sources import Clock, ClosedLoop


def test_the_clock_never_starts_early_or_waits_for_replies():
    started = []
    everyone = asyncio.Event()

    async def handle(job, due):
        started.append((job, due, perf_counter()))
        if len(started) == 100:
            everyone.set()
        await everyone.wait()

    run_sync(dispatch(Clock((n // 2 * 0.001, n) for n in range(100)), handle))
    assert [job for job, _, _ in started] == list(range(100))
    assert all(now >= due for _, due, now in started)
    assert started[-1][1] - started[0][1] == pytest.approx(0.049)


@pytest.mark.parametrize("gap_s", [0, 0.002], ids=["one burst", "spread out"])
def test_jobs_are_built_shortly_before_they_start(gap_s):
    ahead, started = [], []

    class Watched(Clock):
        def build(self):
            made = super().build()
            ahead.append(len(self.ready))
            return made

    async def handle(job, due):
        started.append(job)

    run_sync(dispatch(Watched((0.2 + n * gap_s, n) for n in range(100)), handle))
    assert (max(ahead), started) == (32, list(range(100)))


def test_a_source_hears_of_each_completion_and_may_answer_with_a_job():
    class Turns(Clock):
        def ended(self, job, at=None):
            events.append(f"heard {job}")
            return "reply" if job == "question" else None

    async def handle(job, due):
        await asyncio.sleep(0)
        events.append(f"{job}, {'timed' if due else 'at once'}")

    events = []
    run_sync(dispatch(Turns([(0, "question")]), handle))
    assert events == ["question, timed", "heard question", "reply, at once", "heard reply"]


def test_closed_loop_holds_its_concurrency():
    running, peaks, order = set(), [], []

    async def handle(job, due):
        running.add(job)
        order.append(job)
        peaks.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(job)

    run_sync(dispatch(ClosedLoop(range(20), 4), handle))
    assert (max(peaks), order) == (4, list(range(20)))


def test_a_failing_handler_ends_the_loop_with_its_own_error():
    async def handle(job, due):
        raise KeyError(job)

    with pytest.raises(KeyError):
        run_sync(dispatch(Clock([(0, "first"), (500, "never")]), handle))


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

    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(notebook_cell())
    finally:
        loop.close()
    assert cleaned == [True]
