"""Send a plan's requests and journal each result. Everything else happens after the run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.planning.bodies import Prompts, Request
from replay.planning.plan import Plan, Row
from replay.planning.settings import Settings
from replay.sending.loop import closed_loop, open_loop, run_sync
from replay.sending.watch import Watch
from replay.store.journal import Journal
from replay.store.records import Result
from replay.wire.client import STREAMING, Client
from replay.wire.endpoint import api_key, read_counters, why_unhealthy
from replay.wire.reply import Api, Reply
from traceio.common.display import note
from traceio.common.errors import TraceError

if TYPE_CHECKING:
    from replay.backends.offline import OfflineEngine

INTERRUPTED = "The run was interrupted."
_CHECKS = 3  # of a server that may be gone, so that a restarting proxy or a full backlog is not its end
_CHECK_EVERY_S = 0.7
_COUNTERS_SETTLE_S = 0.3
_SPARE_CONNECTIONS = 256
_WARM_UP_TOKENS = 128, 16


class ServerGone(Exception):
    """Ends the sending early. The message says how we know."""


class Job(NamedTuple):
    row: int
    api: Api = "completions"
    body: bytes = b""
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

    def __post_init__(self) -> None:
        self._watch = Watch(int(self.wanted.sum()), self.plan.facts["speed"])
        self._origin: float | None = None
        self._successes = 0
        self._check: asyncio.Future[str | None] | None = None

    def to_server(self, url: str, exit_message: Callable[[], str | None]) -> None:
        """`exit_message` says why a server that we started has ended."""
        self._url, self._key, self._exit_message = url, api_key(), exit_message
        stopped, gone, counters = INTERRUPTED, False, {}
        try:
            if self.settings.warmup:
                run_sync(self._warm_up())
            before = read_counters(url, self._key)
            run_sync(self._send_all())
            stopped, counters = "", self._counters_since(before)
        except ServerGone as error:
            stopped, gone = f"The server is gone: {str(error).rstrip('.')}.", True
        finally:
            self._end(stopped, server_gone=gone, counters=counters)

    def to_engine(self, engine: OfflineEngine) -> None:
        stopped = INTERRUPTED
        try:
            if warm_ups := [(request.api, request.body | self.common) for request in self._warm_ups()]:
                engine.generate(warm_ups)
            origin = perf_counter()
            jobs = self._engine_jobs(origin)
            for (row, sent_at, keep_text), reply in engine.stream(jobs, self.plan.facts["concurrency"]):
                if not keep_text:
                    reply.text = reply.reasoning = None
                self._record_untimed(row, reply, sent_at, origin)
                self._watch.show()
                if death := engine.exit_message():
                    stopped = f"The engine is gone: {death.rstrip('.')}."
                    return
            stopped = ""
        finally:
            self._end(stopped, server_gone=engine.exit_message() is not None)

    def _end(self, stopped: str, **facts: Any) -> None:
        self.journal.append(msgspec.structs.replace(self._watch.end(), stopped=stopped or None, **facts))

    def _engine_jobs(self, origin: float) -> Iterator[tuple[tuple[int, float, bool], Api, dict[str, Any]]]:
        for row in self.plan.rows(self.wanted):
            self._watch.started += 1
            try:
                api, body, constraint = self.prompts.request(row)
            except TraceError as error:
                self._record_untimed(row.number, Reply(str(error), "refused"), perf_counter(), origin)
            else:
                yield (row.number, perf_counter(), constraint is not None), api, body | self.common

    def _record_untimed(self, row: int, reply: Reply, sent_at: float, origin: float) -> None:
        reply.sent_at, reply.ended_at = sent_at, perf_counter()
        self._record(msgspec.structs.replace(Result.of(row, reply, origin), timed=False))

    async def _send_all(self) -> None:
        concurrency = self.plan.facts["concurrency"]
        async with Client(self._url, self._key, self.settings.timeout) as self._client:
            await self._client.connect(self._opening_burst())
            watching = asyncio.ensure_future(self._watch.keep())
            try:
                if concurrency:
                    await closed_loop(map(self._job, self.plan.rows(self.wanted)), self._send, concurrency)
                else:
                    await open_loop(self._timed_jobs(), self._send)
            finally:
                watching.cancel()

    def _opening_burst(self) -> int:
        """How many requests leave at the very start."""
        rows = np.flatnonzero(self.wanted)[: self.plan.facts["concurrency"] or _SPARE_CONNECTIONS]
        planned_s = self.plan.columns["planned_s"].gather(rows)
        return int(planned_s.eq_missing(planned_s[0]).sum())

    def _timed_jobs(self) -> Iterator[tuple[float, Job]]:
        """The clock starts at the first row that is left."""
        first_s = self.plan.columns["planned_s"][int(self.wanted.argmax())]
        for row in self.plan.rows(self.wanted):
            yield row.planned_s - first_s, self._job(row)

    def _job(self, row: Row) -> Job:
        try:
            api, body, constraint = self.prompts.request(row)
        except TraceError as error:
            return Job(row.number, error=str(error))
        return Job(
            row.number, api, msgspec.json.encode(body | self.common | STREAMING), constraint is not None
        )

    async def _send(self, job: Job, due: float | None = None) -> None:
        if self._origin is None:
            self._origin = due or perf_counter()
        self._watch.started += 1
        if job.error is None:
            reply = await self._client.send(job.api, job.body, job.keep_text)
        else:
            reply = Reply(error=job.error, fault="refused", sent_at=(now := perf_counter()), ended_at=now)
        self._record(result := Result.of(job.row, reply, self._origin, due), reply.queue_age_s)
        if reply.error is None:
            self._successes += 1
        elif result.blames_server:
            # Waiting here keeps a closed loop from spending its rows on a dead server.
            if self._check is None or self._check.done():
                self._check = asyncio.ensure_future(self._why_gone())
            if reason := await asyncio.shield(self._check):
                raise ServerGone(reason)

    def _record(self, result: Result, queue_age_s: float | None = None) -> None:
        self.journal.append(result)
        self._watch.add(result, queue_age_s)

    async def _why_gone(self) -> str | None:
        successes, reason = self._successes, None
        for attempt in range(_CHECKS):
            await asyncio.sleep(_CHECK_EVERY_S if attempt else 0)
            if message := self._exit_message():
                return message
            reason = await asyncio.to_thread(why_unhealthy, self._url, self._key)
            if reason is None or (attempt and self._successes > successes):
                return None
            successes = self._successes
        return self._exit_message() or reason

    def _warm_ups(self) -> Iterator[Request]:
        length, output = _WARM_UP_TOKENS
        length = max(1, min(length, (self.plan.facts["context"] or 4 * length) // 4))
        return (self.prompts.warm_up(n, length, min(output, length)) for n in range(self.settings.warmup))

    async def _warm_up(self) -> None:
        errors = []
        async with Client(self._url, self._key, self.settings.timeout) as client:

            async def send(request: Request) -> None:
                if error := (await client.send(request.api, request.body | self.common | STREAMING)).error:
                    errors.append(error)

            await closed_loop(self._warm_ups(), send, self.plan.facts["concurrency"] or 1)
        if errors:
            note(f"{len(errors):,} of {self.settings.warmup:,} warm-up requests failed: {errors[0]}")

    def _counters_since(self, before: dict[str, int]) -> dict[str, int]:
        if not before:
            return {}
        after = read_counters(self._url, self._key)
        if after.get("requests", 0) - before.get("requests", 0) < self._successes:
            time.sleep(_COUNTERS_SETTLE_S)  # vLLM counts a request just after its last chunk has left
            after = read_counters(self._url, self._key)
        return {name: after[name] - before[name] for name in after if name in before}
