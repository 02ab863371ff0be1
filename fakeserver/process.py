"""The process behind `fakeserver.loopback.Loopback`. It holds the connections and paces the answers."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import socket
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any, cast

import httptools
import msgspec
import uvloop

from fakeserver.answers import FakeServer, Step, error, response
from fakeserver.loopback import Setup


class Peer(asyncio.Protocol):
    """One client connection."""

    def __init__(self, server: FakeServer) -> None:
        self.server, self.loop = server, asyncio.get_running_loop()
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: dict[str, str] = {}
        self.timer: asyncio.TimerHandle | None = None
        self.steps: Iterator[Step] | None = None
        self.open = self.used = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.parser = None
        if self.timer:
            self.timer.cancel()
        if self.open:
            self.leave()

    def data_received(self, data: bytes) -> None:
        assert self.parser is not None
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_message_complete(self) -> None:
        now, server, counts = time.monotonic(), self.server, self.server.counts
        path, body, headers = self.url.decode(), b"".join(self.pieces), self.headers
        self.url, self.headers, given = b"", {}, headers.get("authorization", "")
        self.pieces.clear()
        if self.timer:
            self.timer.cancel()
        if not path.startswith("/control/"):
            server.paths[path] += 1
        key = server.settings.api_key
        if key and path.startswith("/v1") and given != f"Bearer {key}":
            self.transport.write(response(401, error(401, f"Incorrect API key: {given}")))
        elif path in ("/v1/completions", "/v1/chat/completions"):
            self.how = server.behaviour(len(server.arrivals), body)
            self.plan = server.answer(path == "/v1/chat/completions", body, self.how)
            server.arrivals.append(now)
            if server.settings.keep_bodies:
                server.bodies.append(body)
                server.headers.append(headers)
            if not self.used:
                counts["connections"] += 1
            counts["open"] += 1
            counts["peak_open"] = max(counts["peak_open"], counts["open"])
            self.open = self.used = True
            server.waiting.append(self)
            server.admit()
        else:
            self.transport.write(server.page(path, body))

    def begin(self) -> None:
        self.server.running += 1
        self.started, self.first_at = time.monotonic(), 0.0
        self.steps = iter(self.plan)
        self.write_due(b"")

    def write_due(self, data: bytes) -> None:
        if self.transport.is_closing() or self.steps is None:
            return
        elapsed = time.monotonic() - self.started
        if data and not self.first_at:
            self.first_at = elapsed
        for at, more in self.steps:
            if at > elapsed:
                self.transport.write(data)
                self.timer = self.loop.call_later(at - elapsed, self.write_due, more)
                return
            data += more
        self.transport.write(data)
        if self.how.tpot_s and len(self.plan) > 2:
            self.server.paces.append((self.first_at, (elapsed - self.first_at) / (len(self.plan) - 2)))
        self.end()

    def end(self) -> None:
        fault = self.how.fault
        if fault == "die":
            os._exit(1)
        if fault == "reset":
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()
        elif fault == "close":
            self.transport.close()
        elif fault != "hang":
            self.server.counts["finished"] += 1
            if (idle_s := self.server.settings.idle_close_s) is not None:
                self.timer = self.loop.call_later(idle_s, self.transport.close)
            self.leave()

    def leave(self) -> None:
        server = self.server
        server.counts["open"] -= 1
        if self.steps is None:
            server.waiting.remove(self)
        else:
            server.running -= 1
        self.open, self.steps = False, None
        server.admit()


async def serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    server = FakeServer(msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    listener = socket.create_server(("127.0.0.1", port), backlog=65535)
    listener.setblocking(False)
    opening: set[asyncio.Task[Any]] = set()

    def accept_all() -> None:
        # libuv accepts one connection a turn, and that queue would show in the clients' TTFT.
        with contextlib.suppress(OSError):
            while True:
                task = loop.create_task(
                    loop.connect_accepted_socket(lambda: Peer(server), listener.accept()[0])
                )
                opening.add(task)
                task.add_done_callback(opening.discard)

    loop.add_reader(listener, accept_all)
    print(listener.getsockname()[1], flush=True)
    gc.disable()  # a collection would show as lag in the client under test
    await loop.run_in_executor(None, sys.stdin.buffer.read)  # ends when the parent does, however it ends
    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        # Growing the table of open files later would stop the server, and show as the client's lag.
        os.close(
            fcntl.fcntl(0, fcntl.F_DUPFD, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 16) - 1)
        )
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve(int(sys.argv[1])))
