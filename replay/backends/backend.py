"""What a replay and a generation ask of whatever answers them, and its form for a server."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

import msgspec

from replay.backends.launch import Server
from replay.wire.client import Client
from replay.wire.endpoint import Headers, ServerInfo, api_key, read_counters, why_unhealthy
from replay.wire.reply import Api, Reply


class Gone(Exception):
    """Nothing answers any more, so the sending ends. The message says how we know."""


class Backend(Protocol):
    info: ServerInfo
    in_process: bool  # its replies then have no token times, and no fault of theirs passes by itself

    def connected(self, timeout_s: float, spare: int = 0) -> AbstractAsyncContextManager[object]:
        """`send` works inside this block. The first `spare` requests will not wait for a connection."""

    def prepare(self, body: dict[str, Any]) -> Any:
        """Do the work on a body that need not wait until it is due. `send` takes it in either form."""

    def send(
        self,
        api: Api,
        body: Any,
        keep_text: bool,
        header: bytes = b"",
        on_first: Callable[[], object] | None = None,
    ) -> Awaitable[Reply]:
        """A request's fault is a `Reply`, never an exception. Only a server heeds the last two arguments."""

    def last_token_at(self) -> float:
        """When a request that is in flight last got a token, or 0."""

    def counters(self) -> dict[str, int]:
        """Its own running totals, where it has any. This blocks."""

    def exit_message(self) -> str | None:
        """Why an engine that we started has ended. This is certain, and quick."""

    def why_unhealthy(self) -> str | None:
        """Why it seems unable to serve, which may pass. This blocks."""


class HttpBackend:
    """A server at a URL. `ours` is its process, where we started it."""

    in_process = False

    def __init__(
        self,
        url: str,
        info: ServerInfo,
        ours: Server | None = None,
        headers: Headers | None = None,
        replicas: int = 1,
    ) -> None:
        self.info, self.url, self._ours, self._key = info, url, ours, api_key()
        self._headers, self._replicas = headers, replicas

    def __getstate__(self) -> dict[str, Any]:
        """For a worker. It holds the key and the headers, so it is never stored."""
        return vars(self) | {"_ours": None, "_client": None, "_headers": dict(self._headers or {})}

    @asynccontextmanager
    async def connected(self, timeout_s: float, spare: int = 0) -> AsyncIterator[None]:
        async with Client(self.url, self._key, timeout_s, self._headers, self._replicas) as self._client:
            await self._client.connect(spare)
            yield

    def prepare(self, body: dict[str, Any]) -> bytes:
        return msgspec.json.encode(body)

    def send(
        self,
        api: Api,
        body: dict[str, Any] | bytes,
        keep_text: bool,
        header: bytes = b"",
        on_first: Callable[[], object] | None = None,
    ) -> Awaitable[Reply]:
        return self._client.send(api, body, keep_text, header, on_first)

    def hang_up(self) -> None:
        self._client.hang_up()

    def last_token_at(self) -> float:
        return self._client.last_token_at()

    def counters(self) -> dict[str, int]:
        return read_counters(self.url, self._key, self._headers)

    def exit_message(self) -> str | None:
        return self._ours.exit_message() if self._ours else None

    def why_unhealthy(self) -> str | None:
        return why_unhealthy(self.url, self._key, self._headers)
