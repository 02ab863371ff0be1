"""One backend during a run: whether it is still there, and how far its own totals moved."""

import asyncio
import math
import time
from collections.abc import Callable
from time import perf_counter

from replay.backends.backend import Backend
from replay.store.records import Result

_CHECKS = 3  # of a server that may be gone, so that a restarting proxy or a full backlog is not its end
_CHECK_EVERY_S = 0.7
_SUSPECT = 8  # failures in a row
_COUNTERS_SETTLE_S = 0.3


class Replica:
    """`on_gone` is called once, with `gone` set to how we know."""

    def __init__(self, number: int, backend: Backend, on_gone: Callable[["Replica"], None]) -> None:
        self.number, self.backend, self._on_gone = number, backend, on_gone
        self.gone: str | None = None
        self.sent = 0
        self.down_at: list[float] = []  # when it was found unable to serve
        self._successes = self._failures_in_a_row = 0
        self._check: asyncio.Future[None] | None = None
        self._checked_at = -math.inf

    def must_check(self, result: Result) -> bool:
        """Hear of a result, and say whether its sender should wait for `checked`.

        Waiting keeps a closed loop from spending its rows on a dead server. On one that fails only some
        requests, it would lower the load that we measure.
        """
        if result.error is None:
            self._successes += 1
            self._failures_in_a_row = 0
        elif result.blames_server and not self.gone:
            self._failures_in_a_row += 1
            if (
                result.fault == "unreachable"
                or self._failures_in_a_row >= _SUSPECT
                or self.backend.exit_message()
            ):
                return True
            if perf_counter() - self._checked_at > _CHECK_EVERY_S:
                self._start_check()
        return False

    async def checked(self) -> None:
        if self._failures_in_a_row and not self.gone:
            await asyncio.shield(self._start_check())

    def counters_since(self, before: dict[str, int]) -> dict[str, int]:
        if not before or self.gone:
            return {}
        after = self.backend.counters()
        if after.get("requests", 0) - before.get("requests", 0) < self._successes:
            time.sleep(_COUNTERS_SETTLE_S)  # vLLM counts a request just after its last chunk has left
            after = self.backend.counters()
        # SGLang lists a total only once it has counted something.
        return {name: after[name] - before.get(name, 0) for name in after}

    def _start_check(self) -> asyncio.Future[None]:
        async def check() -> None:
            if reason := await self._why_gone():
                self.gone = reason.rstrip(".")
                self._on_gone(self)

        if self._check is None or self._check.done():
            self._check, self._checked_at = asyncio.ensure_future(check()), perf_counter()
        return self._check

    async def _why_gone(self) -> str | None:
        successes, reason = self._successes, None
        for attempt in range(_CHECKS):
            await asyncio.sleep(_CHECK_EVERY_S if attempt else 0)
            if message := self.backend.exit_message():
                return message
            reason = await asyncio.to_thread(self.backend.why_unhealthy)
            if reason is None or (attempt and self._successes > successes):
                return None
            self.down_at.append(perf_counter())
            successes = self._successes
        return self.backend.exit_message() or reason
