"""Send requests to an OpenAI-style server. A request's fault is a `Reply`, never an exception."""

import asyncio
import errno
import os
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import msgspec

from replay.wire.connection import Connection
from replay.wire.endpoint import Address, Headers, request_headers
from replay.wire.reply import Api, Reply
from replay.wire.stream import StreamParser, one_line
from traceio.common.errors import TraceError

STREAMING: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
DEFAULT_TIMEOUT_S = 3600.0

_PATHS: dict[Api, str] = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_CONNECT_TIMEOUT_S = 30.0
_MAX_IDLE_S = 4.0  # vLLM closes an idle connection after 5 s; stay clear of that moment
_RESERVED_FILES = 1 << 16
_SPARE_FILES = 32  # left for the journal and the results when sockets have taken the rest


def raise_open_file_limit() -> int:
    """Lift the soft limit on open files as far as the system allows, and return it."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return sys.maxsize
    # macOS reports no hard limit, yet refuses anything above a ceiling of its own.
    for wanted in (1 << 20, 1 << 16, 10240) if hard == resource.RLIM_INFINITY else (hard,):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft


def reserve_descriptors(limit: int) -> None:
    """Linux doubles a process's table of open files on demand, which stops one with threads for some 15 ms.

    That would happen just when requests pile up, and delay the time stamps of all that are in flight.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), Path(os.devnull).open("rb") as file:
            os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, min(limit, _RESERVED_FILES) - 1))


class Client:
    """Opens as many connections as there are requests in flight, and reuses them.

    `timeout_s` bounds a request from its sending to its last byte.
    Redirects and proxy variables are not followed. Nothing is retried, except a request that crossed
    the server's closing of an idle connection. The process's open files are divided among `sharers` clients.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        headers: Headers | None = None,
        sharers: int = 1,
    ):
        if not 0 < timeout_s < 1e9:
            raise TraceError(f"--timeout must be a number of seconds above 0, not {timeout_s}")
        self._address = address = Address.parse(url, headers)
        self._api_key, self._timeout_s, self._sharers = api_key, timeout_s, sharers
        headers = request_headers(address, api_key) | {"Content-Type": "application/json"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._heads = {
            api: f"POST {address.prefix}{path} HTTP/1.1\r\n{lines}Content-Length: ".encode()
            for api, path in _PATHS.items()
        }
        self._tls = ssl.create_default_context() if address.tls else None
        self._peer: str | None = None  # the IP address that answered, so that a name is looked up once
        self._idle: dict[Connection, None] = {}  # newest last
        self._connections: set[Connection] = set()
        self._connecting = 0
        self._waiting: dict[StreamParser, None] = {}  # those that may still lack a first token, newest last
        self._queued_since = 0.0

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._file_limit = raise_open_file_limit()
        reserve_descriptors(self._file_limit)
        open_files = len(list(Path("/dev/fd").glob("*")))
        self._max_connections = max(1, (self._file_limit - open_files - _SPARE_FILES) // self._sharers)
        return self

    async def __aexit__(self, *_: object) -> None:
        for connection in list(self._connections):
            connection.drop()
        await asyncio.sleep(0)  # sockets close on the loop's next turn

    async def connect(self, count: int = 1) -> None:
        """Open spare connections, so that the first requests do not wait for theirs. No request is sent."""
        opened = await asyncio.gather(*(self._open(Reply()) for _ in range(count - len(self._idle))))
        for connection in opened:
            if connection is not None and not connection.transport.is_closing():
                connection.idle_since = perf_counter()
                self._idle[connection] = None

    async def send(
        self,
        api: Api,
        body: dict[str, Any] | bytes,
        keep_text: bool = False,
        header: bytes = b"",
        on_first: Callable[[], object] | None = None,
    ) -> Reply:
        """Send one request, whose body already holds the `STREAMING` fields, and wait for all of its reply.

        `sent_at` is when the request was written, so the wait for a connection is lag and not TTFT.
        `header` is a whole line for this request alone, and `on_first` hears of its first token.
        """
        reply = Reply()
        try:
            encoded = body if isinstance(body, bytes) else msgspec.json.encode(body)
        except (TypeError, ValueError, OverflowError) as error:
            reply.sent_at = reply.ended_at = perf_counter()
            reply.fault, reply.error = "refused", one_line(f"the request cannot be written as JSON: {error}")
            return reply
        request = b"%b%d\r\n%b\r\n%b" % (self._heads[api], len(encoded), header, encoded)
        stream = StreamParser(reply, keep_text, on_first)
        self._join_queue(stream)
        try:
            connection = self._take_idle()
            if connection is None or not await self._exchange(connection, request, stream):
                connection = await self._open(reply)
                if connection is not None:
                    await self._exchange(connection, request, stream)
        finally:
            self._waiting.pop(stream, None)
        if reply.error is not None:
            reply.error = self._address.quoted(reply.error, self._api_key)
        return reply

    def hang_up(self) -> None:
        """End the requests in flight as cut."""
        for connection in list(self._connections):
            connection.transport.abort()

    def last_token_at(self) -> float:
        """When a request that is now in flight last got a token, or 0."""
        return max((connection.last_token_at for connection in self._connections), default=0.0)

    def _join_queue(self, stream: StreamParser) -> None:
        waiting = self._waiting
        while waiting and next(reversed(waiting)).begun:
            waiting.popitem()
        now = perf_counter()
        if not waiting:
            self._queued_since = now
        waiting[stream] = None
        stream.reply.queue_age_s = now - self._queued_since

    def _take_idle(self) -> Connection | None:
        if self._idle:
            connection, _ = self._idle.popitem()
            if perf_counter() - connection.idle_since < _MAX_IDLE_S and not connection.transport.is_closing():
                return connection
            connection.drop()
        return None

    async def _exchange(self, connection: Connection, request: bytes, stream: StreamParser) -> bool:
        if connection.transport.is_closing():
            stream.reply.sent_at = perf_counter()
            stream.finish(stream.reply.sent_at, "the server closed the connection")
            return True
        waiter: asyncio.Future[bool] = self._loop.create_future()
        connection.start(request, stream, waiter)
        timer = self._loop.call_later(self._timeout_s, connection.time_out, self._timeout_s)
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():  # otherwise the connection may already carry another request
                connection.drop()
            raise
        finally:
            timer.cancel()

    async def _open(self, reply: Reply) -> Connection | None:
        """A new connection, or None with the reason written in `reply`."""
        address, started = self._address, perf_counter()
        self._connecting += 1
        try:
            if len(self._connections) + self._connecting > self._max_connections:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            async with asyncio.timeout(min(self._timeout_s, _CONNECT_TIMEOUT_S)):
                transport, connection = await self._loop.create_connection(
                    lambda: Connection(self._idle, self._connections),
                    self._peer or address.host,
                    address.port,
                    ssl=self._tls,
                    server_hostname=address.host if self._tls else None,
                )
        except OSError as error:
            self._explain(error, reply)
            reply.sent_at, reply.ended_at = started, perf_counter()
            return None
        finally:
            self._connecting -= 1
        if self._peer is None and (peer := transport.get_extra_info("peername")):
            self._peer = peer[0]
        return connection

    def _explain(self, error: OSError, reply: Reply) -> None:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            reply.fault = "client"
            reply.error = (
                f"the client ran out of open files (limit {self._file_limit}), so this request was not sent; "
                "raise the hard limit (ulimit -Hn), or lower --speed or --concurrency"
            )
        elif error.errno in (errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM) and self._connections:
            reply.fault = "client"
            reply.error = (
                f"the client ran out of ports or memory at {len(self._connections)} connections; "
                "widen net.ipv4.ip_local_port_range, or lower --speed or --concurrency"
            )
        else:
            self._peer = None
            plain = error.errno and not isinstance(error, ssl.SSLError | socket.gaierror)
            reason = os.strerror(error.errno or 0) if plain else str(error) or "no answer in time"
            reply.fault, reply.error = "unreachable", f"cannot connect to {self._address.url}: {reason}"
