"""Send a plan's requests and journal each result. Everything else happens after the run."""

import asyncio
import math
import time
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.backends.backend import Backend, Gone
from replay.planning.bodies import Prompts, Request
from replay.planning.plan import Plan, Row
from replay.planning.settings import Settings
from replay.sending.loop import dispatch, run_sync
from replay.sending.sources import Clock, ClosedLoop, JobSource
from replay.sending.watch import Watch
from replay.store.journal import Journal
from replay.store.records import Result
from replay.wire.reply import Api, Reply
from traceio.common.display import note
from traceio.common.errors import TraceError

INTERRUPTED = "The run was interrupted."
_CHECKS = 3  # of a server that may be gone, so that a restarting proxy or a full backlog is not its end
_CHECK_EVERY_S = 0.7
_SUSPECT = 8  # failures in a row
_COUNTERS_SETTLE_S = 0.3
_SPARE_CONNECTIONS = 256
_WARM_UP_TOKENS = 128, 16


class Built(NamedTuple):
    row: int
    api: Api = "completions"
    body: Any = None  # as the backend prepared it
    keep_text: bool = False
    error: str | None = None  # why it cannot be sent


@dataclass(eq=False)
class Sender:
    """One part of a run: the `wanted` rows, each with the `common` fields in its body."""

    plan: Plan
    wanted: NDArray[np.bool_]
    prompts: Prompts
    settings: Settings
    common: dict[str, Any]
    journal: Journal
    backend: Backend

    def __post_init__(self) -> None:
        self._timed = not self.backend.in_process
        self._watch = Watch(int(self.wanted.sum()), self.plan.facts.speed, self._timed)
        self._origin: float | None = None
        self._successes = self._failures_in_a_row = 0
        self._check: asyncio.Future[None] | None = None
        self._checked_at = -math.inf
        self._gone: str | None = None

    def run(self) -> None:
        stopped: str | None = INTERRUPTED
        counters = {}
        try:
            if self.settings.warmup:
                run_sync(self._warm_up())
            before = self.backend.counters()
            run_sync(self._send_all())
            stopped, counters = None, self._counters_since(before)
        except Gone as error:
            what = "engine" if self.backend.in_process else "server"
            stopped = f"The {what} is gone: {str(error).rstrip('.')}."
        finally:
            self.journal.append(self._watch.end(stopped, self._gone is not None, counters))

    async def _send_all(self) -> None:
        concurrency, rows = self.plan.facts.concurrency, self.plan.rows(self.wanted)
        opening = np.flatnonzero(self.wanted)[: concurrency or _SPARE_CONNECTIONS]
        planned_s = self.plan.columns["planned_s"].gather(opening)
        first_s = planned_s[0]  # the clock starts at the first row that is left
        burst = int(planned_s.eq_missing(first_s).sum())
        async with self.backend.connected(self.settings.timeout, spare=burst):
            source: JobSource[Built]
            if concurrency:
                source = ClosedLoop(map(self._build, rows), concurrency)
            else:
                source = Clock((row.planned_s - first_s, self._build(row)) for row in rows)
            watching = asyncio.ensure_future(self._watch.keep())
            self._sending = asyncio.ensure_future(dispatch(source, self._send))
            try:
                await self._sending
                if self._failures_in_a_row:
                    await self._checked()
            except asyncio.CancelledError:
                if not self._gone:
                    raise
            finally:
                watching.cancel()
            if self._gone:
                raise Gone(self._gone)

    def _build(self, row: Row) -> Built:
        try:
            api, body, constraint = self.prompts.request(row)
        except TraceError as error:
            return Built(row.number, error=str(error))
        return Built(row.number, api, self.backend.prepare(body | self.common), constraint is not None)

    async def _send(self, job: Built, due: float | None) -> None:
        if self._origin is None:
            self._origin = due or perf_counter()
        self._watch.started += 1
        if job.error is None:
            reply = await self.backend.send(job.api, job.body, job.keep_text)
        else:
            reply = Reply(error=job.error, fault="refused", sent_at=(now := perf_counter()), ended_at=now)
        result = Result.of(job.row, reply, self._origin, due, self._timed)
        self.journal.append(result)
        self._watch.add(result, reply.queue_age_s)
        if reply.error is None:
            self._successes += 1
            self._failures_in_a_row = 0
        elif result.blames_server:
            self._failures_in_a_row += 1
            # Waiting for the check keeps a closed loop from spending its rows on a dead server. On one that
            # fails only some requests, it would lower the load that we measure.
            if (
                reply.fault == "unreachable"
                or self._failures_in_a_row >= _SUSPECT
                or self.backend.exit_message()
            ):
                await self._checked()
            elif perf_counter() - self._checked_at > _CHECK_EVERY_S:
                self._start_check()

    def _start_check(self) -> asyncio.Future[None]:
        async def check() -> None:
            self._gone = await self._why_gone()
            if self._gone:
                self._sending.cancel()  # what is in flight stays pending

        if self._check is None or self._check.done():
            self._check, self._checked_at = asyncio.ensure_future(check()), perf_counter()
        return self._check

    async def _checked(self) -> None:
        await asyncio.shield(self._start_check())

    async def _why_gone(self) -> str | None:
        successes, reason = self._successes, None
        for attempt in range(_CHECKS):
            await asyncio.sleep(_CHECK_EVERY_S if attempt else 0)
            if message := self.backend.exit_message():
                return message
            reason = await asyncio.to_thread(self.backend.why_unhealthy)
            if reason is None or (attempt and self._successes > successes):
                return None
            self._watch.down_s.append(perf_counter() - (self._origin or 0))
            successes = self._successes
        return self.backend.exit_message() or reason

    async def _warm_up(self) -> None:
        facts, errors = self.plan.facts, []
        length, output = _WARM_UP_TOKENS
        if facts.context:
            length = max(1, min(length, facts.context // 4))
        requests = (self.prompts.warm_up(n, length, min(output, length)) for n in range(self.settings.warmup))

        async def send(request: Request, due: float | None) -> None:
            if error := (await self.backend.send(request.api, request.body | self.common, False)).error:
                errors.append(error)

        async with self.backend.connected(self.settings.timeout):
            await dispatch(ClosedLoop(requests, facts.concurrency or 1), send)
        if errors:
            note(f"{len(errors):,} of {self.settings.warmup:,} warm-up requests failed: {errors[0]}")

    def _counters_since(self, before: dict[str, int]) -> dict[str, int]:
        if not before:
            return {}
        after = self.backend.counters()
        if after.get("requests", 0) - before.get("requests", 0) < self._successes:
            time.sleep(_COUNTERS_SETTLE_S)  # vLLM counts a request just after its last chunk has left
            after = self.backend.counters()
        # SGLang lists a total only once it has counted something.
        return {name: after[name] - before.get(name, 0) for name in after}
