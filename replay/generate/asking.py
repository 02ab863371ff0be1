"""Keep the questions in flight, try again after passing faults, and stop when nothing answers any more."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter

from replay.backends.backend import Backend, Gone
from replay.generate.answers import Answer, Question
from replay.generate.settings import GenerationSettings
from replay.sending.loop import dispatch, run_sync
from replay.sending.sources import ClosedLoop
from replay.wire.client import STREAMING
from replay.wire.reply import Reply
from traceio.common.display import note
from traceio.common.words import duration
from traceio.text.request import user_message

FIRST_WAIT_S = 0.5
SILENCE_S = 300.0  # a server that reads one long prompt at a time can be deaf for minutes
_LONGEST_WAIT_S = 30.0
_LONGEST_PAUSE_S = 3600.0  # that a server may ask for
_NOTED_PAUSE_S = 10.0
_SUSPECT_ROWS = 3  # so many rows that time out with no answer between them are not their own fault


def ask(
    backend: Backend,
    questions: Iterable[Question],
    settings: GenerationSettings,
    record: Callable[[Answer], None],
) -> None:
    """Raises `Gone` when nothing answers any more. The rows in flight then stay unanswered, for --resume."""
    run_sync(_Asker(backend, settings, record).run(questions))


@dataclass(eq=False)
class _Asker:
    backend: Backend
    settings: GenerationSettings
    record: Callable[[Answer], None]

    def __post_init__(self) -> None:
        self._heard_at = self._paused_until = perf_counter()
        self._timed_out: set[int] = set()  # since the last reply of any other kind
        self._testing = asyncio.Lock()

    async def run(self, questions: Iterable[Question]) -> None:
        async with self.backend.connected(self.settings.timeout_s):
            work = [dispatch(ClosedLoop(questions, self.settings.concurrency), self._answer)]
            if not self.backend.in_process:
                work.append(self._watch())
            tasks = [asyncio.ensure_future(each) for each in work]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, question: Question, due: float | None) -> None:
        retries, most_retries = 0, 0 if self.backend.in_process else self.settings.retries
        while True:
            while (pause_s := self._paused_until - perf_counter()) > 0:
                await asyncio.sleep(pause_s + random.uniform(0, FIRST_WAIT_S))
            reply = await self.backend.send("chat", question.body, keep_text=True)
            await self._heed(reply, question.row)
            if question.shorten(reply):
                continue
            if reply.fault in (None, "refused"):
                break
            if retries == most_retries:
                await self._stop_if_gone(reply)
                break
            # The jitter keeps hundreds of rows that failed together from returning together.
            await asyncio.sleep(min(FIRST_WAIT_S * 2**retries, _LONGEST_WAIT_S) * random.uniform(1, 1.5))
            retries += 1
        self.record(question.answer(reply))

    async def _heed(self, reply: Reply, row: int) -> None:
        """Take from a reply what concerns every row."""
        if reply.fault not in (None, "refused") and (death := self.backend.exit_message()):
            raise Gone(death)
        if reply.fault == "server" and reply.retry_after_s:
            self._pause(reply.retry_after_s, reply)
        if reply.fault != "timeout":
            self._heard_at = perf_counter()
            self._timed_out.clear()
        elif (
            reply.last_token_at is None or perf_counter() - reply.last_token_at > self.settings.timeout_s / 2
        ):
            self._timed_out.add(row)
            await self._stop_if_frozen()

    def _pause(self, seconds: float, reply: Reply) -> None:
        if seconds > _LONGEST_PAUSE_S:
            raise Gone(f"The server asks for a wait of {duration(seconds)}: {reply.error}")
        now = perf_counter()
        if seconds >= _NOTED_PAUSE_S and now >= self._paused_until:
            note(f"Waiting {duration(seconds)}, as the server asks: {reply.error}")
        self._paused_until = max(self._paused_until, now + seconds)

    async def _stop_if_gone(self, reply: Reply) -> None:
        if reply.fault == "unreachable":
            raise Gone(f"The server is gone: {reply.error}")
        # A proxy or an API server outlives its engine, and would fail every row that is left.
        doubtful = reply.fault == "timeout" or (reply.http_status or 0) >= 500
        if doubtful and (why := await asyncio.to_thread(self.backend.why_unhealthy)):
            raise Gone(f"The server is gone: {why}")

    async def _stop_if_frozen(self) -> None:
        """An engine can hang behind a healthy /health. A request for one token tells that from slow rows."""
        async with self._testing:
            if len(self._timed_out) < _SUSPECT_ROWS:
                return
            began = perf_counter()
            body = {"model": self.backend.info.model, "messages": user_message("Hi"), "max_tokens": 1}
            try:
                async with asyncio.timeout(SILENCE_S):
                    answered = (await self.backend.send("chat", body | STREAMING, False)).fault != "timeout"
            except TimeoutError:
                answered = False
            if not answered and self._last_heard() < began:
                raise Gone(
                    f"The server is frozen: {len(self._timed_out):,} rows in a row timed out, and so did a "
                    "request for one token. If it is only slow, raise --timeout or lower --concurrency."
                )
            self._timed_out.clear()

    async def _watch(self) -> None:
        """The timeout allows for the longest answer, which is too long to wait on a stopped process."""
        noted = None
        while True:
            await asyncio.sleep(SILENCE_S / 10)
            heard_at = self._last_heard()
            if (silent_s := perf_counter() - max(heard_at, self._paused_until)) < SILENCE_S:
                continue
            why = await asyncio.to_thread(self.backend.why_unhealthy)
            if self._last_heard() > heard_at:
                continue
            if why:
                raise Gone(f"The server is frozen: no token for {duration(round(silent_s))}, and {why}")
            if noted != heard_at:
                noted = heard_at
                note(f"No token has come for {duration(round(silent_s))}. Ctrl-C keeps the answers so far.")

    def _last_heard(self) -> float:
        self._heard_at = max(self._heard_at, self.backend.last_token_at())
        return self._heard_at
