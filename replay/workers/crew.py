"""The run's own process while workers send. It keeps all that must exist only once.

That is the clock, the journal, the router, the places of a concurrency, and the verdict on each replica.
"""

import asyncio
import math
import pickle
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from analysis.routing.router import Routed
from replay.backends.backend import HttpBackend
from replay.planning.plan import Row
from replay.planning.rowfile import row_file
from replay.planning.turns import Turns
from replay.sending.loop import run_sync, short_collections
from replay.sending.sender import INTERRUPTED, Halted, Sender, opening_burst
from replay.store.records import End, Result
from replay.store.summary import WorkerFacts
from replay.workers import messages as say
from replay.workers.channel import Channel
from replay.workers.clocks import WINDOW, Offset
from replay.workers.worker import UNROUTED
from traceio.common.display import note, progress
from traceio.common.words import plural

PING_EVERY_S = 0.25
SILENT_S = 120  # a worker that says nothing for so long is given up
_LEAD_S = 0.05  # for every worker to hear of the start
_STOPPING_S = 2.0
_MISSED_S = 1.0  # of silence, after which the server has lacked a worker's load
_FRAME_ROWS = 64

_decode_result = msgspec.json.Decoder(Result).decode


class _Hand:
    """Our side of one worker."""

    def __init__(self, number: int, channel: Channel, rows: int, sent_by_all: NDArray[np.int64]) -> None:
        self.number, self.channel, self.rows = number, channel, rows
        self.sent_by_all, self.sent = sent_by_all, np.zeros_like(sent_by_all)  # to each replica
        self.offset, self.in_flight = Offset(), 0
        self.heard_at = self.silent_s = 0.0
        self.ready: say.Ready | None = None
        self.last: say.Last | None = None
        self.line: say.Line
        self.answer: asyncio.Future[Any]

    async def ask(self, question: say.Message) -> Any:
        self.answer = asyncio.get_running_loop().create_future()
        self.line.send(question, at_once=True)
        # Counted in steps, so that time in which the whole run was suspended is held against nobody.
        for _ in range(SILENT_S):
            if (await asyncio.wait([self.answer], timeout=1))[0]:
                return self.answer.result()
        raise Halted(f"Worker {self.number} is gone: it has not answered for {SILENT_S} s.")

    def ping(self) -> say.Ping:
        return say.Ping((self.sent_by_all - self.sent).tolist())

    async def compare_clocks(self) -> None:
        ping, asked = self.ping(), perf_counter()
        if gained := self.offset.add(asked, *await self.ask(ping)):
            self.line.send(say.Shift(gained))

    def gone(self) -> Halted:
        why = self.last.error if self.last and self.last.error else self.channel.fate()
        return Halted(f"Worker {self.number} is gone: {why.rstrip('.')}.")

    def facts(self, epoch: float) -> WorkerFacts:
        assert self.ready
        offset, last = self.offset, self.last
        return WorkerFacts(
            worker=self.number,
            host=self.ready.host,
            requests=self.rows,
            clock_offset_ms=(offset.first + (self.ready.epoch - epoch)) * 1000,
            clock_drift_ms=(offset.seconds - offset.first) * 1000,
            clock_uncertainty_ms=offset.uncertainty * 1000,
            cpu_share=last.cpu_share or None if last else None,
            longest_stall_ms=last.longest_stall_s * 1000 if last else None,
            silent_ms=self.silent_s * 1000 if self.silent_s > _MISSED_S else None,
        )


class _Queue:
    """A replica's wait for first tokens, as far as the results show it. A worker sees only its own share."""

    since_s = until_s = -math.inf

    def age_s(self, result: Result, seen_s: float | None) -> float | None:
        """Of the queue that it joined. `seen_s` is its worker's view."""
        if seen_s is None or result.sent_s < self.since_s:
            return seen_s
        if result.sent_s >= self.until_s:
            self.since_s = result.sent_s
        self.until_s = max(self.until_s, result.first_s or result.end_s)
        return max(seen_s, result.sent_s - self.since_s)


@dataclass(eq=False)
class Crew(Sender):
    channels: Sequence[Channel] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._hands: list[_Hand] = []
        self._routed: dict[int, Routed] = {}  # by row
        self._chores: set[asyncio.Future[None]] = set()
        self._epoch = time.time() - perf_counter()
        self._queues = [_Queue() for _ in self.backends]

    def run(self) -> None:
        self._record(End(INTERRUPTED))  # so that kill -9 leaves word that nothing was sent
        super().run()

    def _send_part(self, stack: ExitStack) -> None:
        turns = self.plan.turns.left(self.wanted[self.plan.to_send()]) if self.plan.turns else None
        rows = self._handed_out(self._assign(turns))
        if self.routing:
            self._places = np.cumsum(self.wanted, dtype=np.int32)
            self._row_at = stack.enter_context(row_file(rows))
        for _ in rows:
            pass
        run_sync(self._lead())

    def _assign(self, turns: Turns | None) -> NDArray[np.int16]:
        """Sessions are dealt out in turn, in the order of their starts. Gives each wanted row's worker."""
        sessions = turns.session if turns else self._sessions()
        total, concurrency = int(sessions.max()) + 1, self.plan.facts.concurrency
        count = min(len(self.channels), total)
        if count < len(self.channels):
            (self.tell or note)(
                f"Only {count} of the {len(self.channels)} workers can send, as a session stays with one and "
                f"the rows make {plural(total, 'session')}."
            )
        owners, of_session = ((of % count).astype(np.int16) for of in (sessions, np.arange(total)))
        # Places of a concurrency go to sessions where turns wait, and else to requests.
        takers = of_session if turns else owners
        self._takers = map(int, takers[concurrency or len(takers) :])
        burst = owners[np.searchsorted(np.flatnonzero(self.wanted), opening_burst(self.plan, self.wanted))]
        first_s = self.plan.columns["planned_s"][int(self.wanted.argmax())] or 0.0
        sent = np.zeros(len(self.backends), np.int64)
        for number, rows in enumerate(np.bincount(owners).tolist()):
            self._hands.append(hand := _Hand(number, self.channels[number], rows, sent))
            assignment = say.Assignment(
                worker=number,
                builder=self.builder,
                timeout_s=self.settings.timeout,
                rows=rows,
                first_s=first_s,
                turns=turns.of_sessions(of_session == number) if turns else None,
                places=int((takers[:concurrency] == number).sum()) if concurrency else None,
                spare=math.ceil(max(1, (burst == number).sum()) / len(self.backends)),
                remote=hand.channel.remote,
            )
            hand.channel.socket.settimeout(SILENT_S)
            self._write(hand, pickle.dumps(assignment))
        return owners

    def _sessions(self) -> NDArray[np.integer[Any]]:
        if "session_number" not in self.plan.columns.columns:
            return np.arange(self.wanted.sum())
        numbers = self.plan.columns["session_number"].to_numpy()[self.wanted]
        _, first, places = np.unique(numbers, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[places]

    def _handed_out(self, owners: NDArray[np.int16]) -> Iterator[Row]:
        """Each worker gets all its rows before the start, so that it never waits for one."""
        frames: list[list[tuple[int, Row]]] = [[] for _ in self._hands]
        with progress("Handing out", len(owners)) as advance:
            for owner, row in zip(owners, self.plan.rows(self.wanted), strict=True):
                replica = self.routing.foreseen(row) if self.routing else 0
                (frame := frames[owner]).append((UNROUTED if replica is None else replica, row))
                if len(frame) == _FRAME_ROWS:
                    self._write(self._hands[owner], msgspec.msgpack.encode(frame))
                    advance(len(frame))
                    frame.clear()
                yield row
        for hand, frame in zip(self._hands, frames, strict=True):
            if frame:
                self._write(hand, msgspec.msgpack.encode(frame))

    def _write(self, hand: _Hand, data: bytes) -> None:
        try:
            say.write_frame(hand.channel.socket, data)
        except OSError:
            raise hand.gone() from None

    async def _lead(self) -> None:
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for hand in self._hands:
            hand.line = say.Line(say.Report, partial(self._hear, hand))
            await hand.line.open(hand.channel.socket.dup())
            hand.line.closed.add_done_callback(partial(self._closed, hand))
        self._begin(self._start())
        try:
            async with short_collections():  # workers wait for our routes and places
                await self._watch_over(self._outcome)
        finally:
            self._outcome.cancel()
            for chore in self._chores:
                chore.cancel()
            await self._stop()

    async def _start(self) -> None:
        for hand in self._hands:
            await hand.ask(hand.ping())  # answered once it has loaded; a busy machine would blur the next
        for hand in self._hands:
            for _ in range(WINDOW):
                await hand.compare_clocks()
        answers = await asyncio.gather(*(hand.ask(say.Connect()) for hand in self._hands))
        for hand, ready in zip(self._hands, answers, strict=True):
            hand.ready = ready
        self._record(End(INTERRUPTED))  # so that the clocks are known after kill -9
        start = perf_counter() + _LEAD_S + 4 * max(hand.offset.uncertainty for hand in self._hands)
        dues_s = (ready.first_due_s for ready in answers if ready.first_due_s is not None)
        self._origin = origin = start + min(dues_s, default=0.0)
        for hand in self._hands:
            hand.line.send(say.Go(start + hand.offset.seconds, origin + hand.offset.seconds), at_once=True)
            self._begin(self._follow_clock(hand))

    async def _follow_clock(self, hand: _Hand) -> None:
        while not hand.last:
            await asyncio.sleep(PING_EVERY_S)
            await hand.compare_clocks()

    async def _stop(self) -> None:
        """Results that are on their way still reach the journal."""
        stopped_at = perf_counter()
        for hand in self._hands:
            hand.line.send(say.Stop(), at_once=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOPPING_S):
                while any(not (hand.last or hand.line.closed.done()) for hand in self._hands):
                    await asyncio.sleep(0.005)
        for hand in self._hands:
            hand.line.close()
            hand.silent_s = 0.0 if hand.last else stopped_at - hand.heard_at
        await asyncio.sleep(0)  # sockets close on the loop's next turn

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(chore: asyncio.Future[None]) -> None:
            self._chores.discard(chore)
            if not chore.cancelled() and (error := chore.exception()):
                self._fail(error)

        self._chores.add(chore := asyncio.ensure_future(work))
        chore.add_done_callback(ended)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _closed(self, hand: _Hand, _: object) -> None:
        if not self._outcome.done() and not hand.last:
            self._fail(hand.gone())

    def _hear(self, hand: _Hand, reports: list[say.Report]) -> None:
        now = hand.heard_at = perf_counter()
        try:
            if results := [one.result for one in reports if type(one) is say.Done]:
                self.journal.append_lines(b"\n".join([*results, b""]))
            for report in reports:
                self._heed(hand, report, now)
        except Exception as error:  # the loop would only log it
            self._fail(error)

    def _heed(self, hand: _Hand, report: say.Report, now: float) -> None:
        match report:
            case say.Done():
                self._count(hand, report.in_flight, done=1)
                self._done(hand, report)
            case say.Free(at_s):
                if (taker := next(self._takers, None)) is not None:
                    self._hands[taker].line.send(say.Admit(at_s))
            case say.Route(row):
                assert self.routing
                routable = self.routing.routable(self._row_at(self._places.item(row) - 1))
                self._routed[row] = routed = self.routing.router.send(routable)
                hand.line.send(say.Routes(row, routed.replica, routed.prefill > 0))
            case say.FirstToken(row):
                assert self._router
                self._router.first_token(self._routed[row])
            case say.Pong(at, in_flight, sent):
                self._count(hand, in_flight)
                hand.sent_by_all += sent - hand.sent
                hand.sent[:] = sent
                hand.answer.set_result((at, now))
            case say.Ready():
                hand.answer.set_result(report)
            case say.Last():
                hand.last = report
                if report.error:
                    raise hand.gone()
                if all(one.last for one in self._hands) and not self._outcome.done():
                    self._outcome.set_result(None)

    def _count(self, hand: _Hand, in_flight: int, done: int = 0) -> None:
        self._watch.started += in_flight + done - hand.in_flight
        hand.in_flight = in_flight

    def _done(self, hand: _Hand, report: say.Done) -> None:
        result = _decode_result(report.result)
        self._watch.add(result, report.number, self._queues[result.replica].age_s(result, report.queue_age_s))
        replica = self._replicas[result.replica]

        def release(waited: bool) -> None:
            if self._router and (routed := self._routed.pop(result.row, None)):
                self._router.end(routed)
            if result.blames_server:
                hand.line.send(say.Checked(result.row, waited))

        async def check() -> None:
            await replica.checked()
            if not self._all_gone():
                release(True)

        if replica.must_check(result):
            self._begin(check())
        else:
            release(False)

    def _hang_up(self, number: int, backend: HttpBackend) -> None:
        for hand in self._hands:
            hand.line.send(say.Drop(number))

    def _record(self, end: End) -> None:
        """The client's health is the workers'. Where we hold them up, that shows as their lag."""
        lasts = [hand.last or say.Last() for hand in self._hands]
        end.longest_stall_s = max((last.longest_stall_s for last in lasts), default=0.0)
        end.cpu_share = max((last.cpu_share for last in lasts), default=0.0)
        end.workers = [hand.facts(self._epoch) for hand in self._hands if hand.ready]
        end.sent_nothing = not end.workers
        super()._record(end)
