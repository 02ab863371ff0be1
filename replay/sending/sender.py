"""Send a plan's requests and journal each result. Everything else happens after the run."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from analysis.routing.router import Routable
from replay.backends.backend import Backend, Gone, HttpBackend
from replay.planning.bodies import Prompts, Request
from replay.planning.plan import Plan, Row
from replay.planning.rowfile import row_file
from replay.planning.settings import Settings
from replay.sending.loop import dispatch, run_sync
from replay.sending.replica import Replica
from replay.sending.routing import Routing
from replay.sending.sources import Clock, ClosedLoop, JobSource
from replay.sending.turns import Dependent
from replay.sending.watch import Watch
from replay.store.journal import Journal
from replay.store.records import End, ReplicaEnd, Result
from replay.wire.reply import Api, Reply
from traceio.common.display import note
from traceio.common.errors import TraceError

INTERRUPTED = "The run was interrupted."
_SPARE_CONNECTIONS = 256
_WARM_UP_TOKENS = 128, 16


class Built(NamedTuple):
    row: int
    api: Api = "completions"
    body: Any = None  # as the backend prepared it
    keep_text: bool = False
    error: str | None = None  # why it cannot be sent
    header: bytes = b""
    routable: Routable = Routable(0)


class Halted(Exception):
    """The part ends early, for the reason in the message."""


@dataclass(frozen=True, eq=False)
class RequestMaker:
    """Makes a row ready to send, with the `common` fields in its body."""

    prompts: Prompts
    common: dict[str, Any]
    backends: Sequence[Backend]
    session_header: str | None = None

    def build(self, row: Row) -> Built:
        try:
            request = self.prompts.request(row, for_json=not self.backends[0].in_process)
        except TraceError as error:
            return Built(row.number, error=str(error))
        body = self.backends[0].prepare(request.body | self.common | {"model": self.prompts.served(row)})
        header = ""
        if self.session_header and row.session is not None:
            header = f"{self.session_header}: {quote(row.session, safe=':/@=+')}\r\n"
        return Built(row.number, request.api, body, request.constraint is not None, None, header.encode())


def refusal(error: str) -> Reply:
    """For a row that cannot be sent."""
    return Reply(error=error, fault="refused", sent_at=(now := perf_counter()), ended_at=now)


def opening_burst(plan: Plan, wanted: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The rows that leave together at the start, for which connections are opened beforehand."""
    opening = np.flatnonzero(wanted)[: plan.facts.concurrency or _SPARE_CONNECTIONS]
    planned_s = plan.columns["planned_s"].gather(opening.tolist())  # an array would load numpy.ma
    return opening[planned_s.eq_missing(planned_s[0]).to_numpy()]


@dataclass(eq=False)
class Sender:
    """One part of a run: the `wanted` rows."""

    plan: Plan
    wanted: NDArray[np.bool_]
    builder: RequestMaker
    settings: Settings
    journal: Journal
    routing: Routing | None = None  # for several backends
    tell: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        self.backends = self.builder.backends
        self._timed, count = not self.backends[0].in_process, len(self.backends)
        option, pace = self.plan.facts.pace
        self._watch = Watch(int(self.wanted.sum()), pace, self._timed, count, option, self.tell)
        self._replicas = [
            Replica(number, backend, self._lose) for number, backend in enumerate(self.backends)
        ]
        self._router = self.routing.router if self.routing else None
        self._origin: float | None = None

    def run(self) -> None:
        stopped: str | None = INTERRUPTED
        moved: list[dict[str, int]] = [{} for _ in self._replicas]
        try:
            if self.settings.warmup:
                run_sync(self._warm_up())
            before = [backend.counters() for backend in self.backends]
            with ExitStack() as stack:
                self._send_part(stack)
            stopped, moved = None, list(map(Replica.counters_since, self._replicas, before))
        except Gone:
            what = "server" if self._timed else "engine"
            reasons = "; ".join(str(one.gone) for one in self._replicas)
            stopped = f"{'Every replica' if self._router else f'The {what}'} is gone: {reasons}."
        except Halted as reason:
            stopped = str(reason)
        finally:
            ends = [
                ReplicaEnd(one.gone, counters, [at - (self._origin or 0) for at in one.down_at])
                for one, counters in zip(self._replicas, moved, strict=True)
            ]
            self._record(self._watch.end(stopped, self._all_gone(), ends))

    def _record(self, end: End) -> None:
        self.journal.append(end)

    def _send_part(self, stack: ExitStack) -> None:
        run_sync(self._send_all(self._source(stack)))

    def _source(self, stack: ExitStack) -> JobSource[Built]:
        concurrency = self.plan.facts.concurrency
        rows = self.plan.rows(self.wanted)
        if self.plan.turns:
            row_at = stack.enter_context(row_file(rows))
            turns = self.plan.turns.left(self.wanted[self.plan.to_send()])
            return Dependent(turns, lambda node: self._build(row_at(node)))
        if concurrency:
            return ClosedLoop(map(self._build, rows), concurrency)
        first_s = self.plan.columns["planned_s"][
            int(self.wanted.argmax())
        ]  # the clock starts at the first row left
        return Clock((row.planned_s - first_s, self._build(row)) for row in rows)

    async def _send_all(self, source: JobSource[Built]) -> None:
        spare = math.ceil(len(opening_burst(self.plan, self.wanted)) / len(self.backends))
        async with AsyncExitStack() as stack:
            for backend in self.backends:
                await stack.enter_async_context(backend.connected(self.settings.timeout, spare))
            await self._watch_over(asyncio.ensure_future(dispatch(source, self._send)))

    async def _watch_over(self, sending: asyncio.Future[None]) -> None:
        self._sending, watching = sending, asyncio.ensure_future(self._watch.pulse.keep(self._watch.show))
        try:
            await sending
            await asyncio.gather(*(replica.checked() for replica in self._replicas))
        except asyncio.CancelledError:
            if not self._all_gone():
                raise
        finally:
            watching.cancel()
        if self._all_gone():
            raise Gone

    def _build(self, row: Row) -> Built:
        built = self.builder.build(row)
        if not self.routing:
            return built
        routable = Routable(0, session=row.session) if built.error else self.routing.routable(row)
        return built._replace(routable=routable)

    async def _send(self, job: Built, due: float | None) -> float | None:
        if self._origin is None:
            self._origin = due or perf_counter()
        self._watch.started += 1
        router = self._router
        routed = router.send(job.routable) if router else None
        replica = self._replicas[routed.replica if routed else 0]
        on_first = partial(router.first_token, routed) if router and routed and routed.prefill else None
        number = replica.sent = replica.sent + 1
        if job.error is None:
            reply = await replica.backend.send(job.api, job.body, job.keep_text, job.header, on_first)
        else:
            reply = refusal(job.error)
        result = Result.of(job.row, reply, self._origin, due, self._timed, replica.number)
        self.journal.append(result)
        self._watch.add(result, number, reply.queue_age_s)
        if checks := replica.must_check(result):
            await replica.checked()
        if router and routed:  # only now, or a server that fails at once would look idle and draw the load
            router.end(routed)
        return None if checks else reply.ended_at  # the wait for the check is not the next turn's lag

    def _all_gone(self) -> bool:
        return all(replica.gone for replica in self._replicas)

    def _lose(self, replica: Replica) -> None:
        if self._all_gone():
            self._sending.cancel()  # what is in flight stays pending
            return
        assert self._router and isinstance(replica.backend, HttpBackend)
        self._router.drop(replica.number)
        self._hang_up(replica.number, replica.backend)
        text = f"Replica {replica.number} at {replica.backend.url} is gone: {replica.gone}. The others go on."
        self._watch.say_once(text, text)

    def _hang_up(self, number: int, backend: HttpBackend) -> None:
        backend.hang_up()

    async def _warm_up(self) -> None:
        facts, errors = self.plan.facts, []
        length, output = _WARM_UP_TOKENS
        if facts.context:
            length = max(1, min(length, facts.context // 4))
        prompts = self.builder.prompts
        common = self.builder.common | {"model": prompts.model}

        async def send(backend: Backend, request: Request, due: float | None) -> None:
            if error := (await backend.send(request.api, request.body | common, False)).error:
                errors.append(error)

        for backend in self.backends:
            requests = (prompts.warm_up(n, length, min(output, length)) for n in range(self.settings.warmup))
            async with backend.connected(self.settings.timeout):
                await dispatch(ClosedLoop(requests, facts.concurrency or 1), partial(send, backend))
        if errors:
            total = self.settings.warmup * len(self.backends)
            (self.tell or note)(f"{len(errors):,} of {total:,} warm-up requests failed: {errors[0]}")
