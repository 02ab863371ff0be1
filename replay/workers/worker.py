"""One worker: it builds and sends its own rows, and reports each result at once. It stores none."""

import asyncio
import pickle
import socket
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from replay.backends.backend import HttpBackend
from replay.planning.plan import Row
from replay.planning.rowfile import row_file
from replay.sending.loop import dispatch, run_sync
from replay.sending.sender import Built, refusal
from replay.sending.sources import Clock, JobSource, SharedLoop, SharedPlaces, Waking
from replay.sending.turns import Dependent
from replay.sending.watch import Pulse
from replay.store.records import Result
from replay.workers import messages as say
from traceio.common.errors import TraceError

UNROUTED = -1


class _Job(NamedTuple):
    row: int
    built: Built
    replica: int


def serve(channel: socket.socket) -> None:
    """Returns once the work is done or stopped, or the other end is gone."""
    with channel, suppress(ConnectionError, TimeoutError):
        assignment: say.Assignment = pickle.loads(say.read_frame(channel))
        replicas = array("h")

        def rows() -> Iterator[Row]:
            while len(replicas) < assignment.rows:
                for replica, row in msgspec.msgpack.decode(say.read_frame(channel)):
                    replicas.append(replica)
                    yield row

        try:
            with row_file(rows()) as row_at:
                for backend in assignment.builder.backends if assignment.remote else ():
                    if reason := backend.why_unhealthy():
                        raise TraceError(f"on {socket.gethostname()}, {reason}")
                run_sync(Worker(assignment, row_at, replicas).run(channel.dup()))
        except TraceError as error:
            channel.sendall(say.encode(say.Last(error=str(error))) + b"\n")
            while channel.recv(1 << 16):  # closing on unread data would lose the message
                pass


class Worker:
    def __init__(self, mine: say.Assignment, row_at: Callable[[int], Row], replicas: "array[int]") -> None:
        self._mine, self._row_at, self._replicas = mine, row_at, replicas
        self._backends = mine.builder.backends
        self._sent, self._others = [0] * len(self._backends), [0] * len(self._backends)
        self._in_flight, self._origin, self._all_there = 0, 0.0, True
        self._answers: dict[int, asyncio.Future[Any]] = {}  # by row
        self._pulse = Pulse()
        self._source = self._make_source()

    async def run(self, channel: socket.socket) -> None:
        self._connect, self._go = asyncio.Event(), asyncio.Event()
        self._line = line = say.Line(say.Order, self._hear)
        self._working = asyncio.ensure_future(self._work())
        line.closed.add_done_callback(lambda _: self._working.cancel())
        await line.open(channel)
        with suppress(asyncio.CancelledError):
            await self._working
        line.send(say.Last(self._pulse.longest_stall_s, self._pulse.cpu_share))
        await line.closed

    def _make_source(self) -> JobSource[_Job]:
        mine, shared = self._mine, None
        if mine.places is not None:
            shared = SharedPlaces(mine.places, lambda at_s: self._line.send(say.Free(at_s)))
        if mine.turns:
            return Dependent(mine.turns, lambda place: self._job(place)[1], shared)
        jobs = map(self._job, range(mine.rows))
        return SharedLoop((job for _, job in jobs), mine.rows, shared) if shared else Clock(jobs)

    def _job(self, place: int) -> tuple[float, _Job]:
        row = self._row_at(place)
        job = _Job(row.number, self._mine.builder.build(row), self._replicas[place])
        return (row.planned_s or 0) - self._mine.first_s, job

    async def _work(self) -> None:
        source = self._source
        await self._connect.wait()
        async with AsyncExitStack() as stack:
            for backend in self._backends:
                await stack.enter_async_context(backend.connected(self._mine.timeout_s, self._mine.spare))
            first_due_s = source.ready[0][0] if source.ready else None
            self._line.send(say.Ready(socket.gethostname(), time.time() - perf_counter(), first_due_s))
            await self._go.wait()
            while (early_s := source.start - perf_counter()) > 0:
                await asyncio.sleep(early_s)
            stack.callback(asyncio.ensure_future(self._pulse.keep()).cancel)
            await dispatch(source, self._send)

    def _hear(self, orders: list[say.Order]) -> None:
        for order in orders:
            match order:
                case say.Admit(at_s):
                    assert isinstance(self._source, Waking)
                    self._source.admit(at_s)
                case say.Routes() | say.Checked():
                    if not (answer := self._answers.pop(order.row)).done():
                        answer.set_result(order)
                case say.Ping(others):
                    self._line.send(say.Pong(perf_counter(), self._in_flight, self._sent), at_once=True)
                    self._others = others
                case say.Shift(seconds):
                    self._source.start += seconds
                    self._origin += seconds
                case say.Connect():
                    self._connect.set()
                case say.Go(start, origin):
                    self._source.start, self._origin = start, origin
                    self._go.set()
                case say.Drop(replica):
                    self._all_there = False
                    if isinstance(backend := self._backends[replica], HttpBackend):
                        backend.hang_up()
                case say.Stop():
                    self._working.cancel()

    def _answer(self, row: int) -> asyncio.Future[Any]:
        self._answers[row] = answer = asyncio.get_running_loop().create_future()
        return answer

    async def _send(self, job: _Job, due: float | None) -> float | None:
        (row, built, replica), line, on_first = job, self._line, None
        origin = self._origin  # a correction that comes later would move the sending
        if replica == UNROUTED or not self._all_there:
            line.send(say.Route(row))
            routes: say.Routes = await self._answer(row)
            replica = routes.replica
            on_first = partial(line.send, say.FirstToken(row)) if routes.tell_first else None
        self._in_flight += 1
        self._sent[replica] += 1
        number = self._sent[replica] + self._others[replica]
        if built.error is None:
            backend = self._backends[replica]
            reply = await backend.send(built.api, built.body, built.keep_text, built.header, on_first)
        else:
            reply = refusal(built.error)
        self._in_flight -= 1
        result = Result.of(row, reply, origin, due, True, replica)
        result.worker = self._mine.worker
        stored = msgspec.Raw(say.encode(result))
        line.send(say.Done(stored, number, reply.queue_age_s, self._in_flight))
        if result.blames_server and (await self._answer(row)).waited:
            return None  # the wait for the check is not the next turn's lag
        return reply.ended_at
