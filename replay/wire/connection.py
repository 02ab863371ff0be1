"""One HTTP/1.1 connection, which stamps each read as it arrives and hands it to the stream parser.

The protocol is driven by callbacks, so no task wakes between a token's arrival and its time stamp.
`httptools` (llhttp) does the HTTP parsing.
"""

import asyncio
import sys
from time import perf_counter
from typing import cast

import httptools

from replay.wire.stream import StreamParser, error_message, fault_of
from traceio.common.refusals import retry_after_s

# What waits for its end: headers, one event, or a body that is not an event stream.
_MAX_HELD_BYTES = 16 << 20
_MAX_HELD_TOGETHER = 256 << 20  # by all connections; one that holds little is never given up for it
_LITTLE_BYTES = 128 << 10
_AFTER_DONE_S = 1.0  # for the HTTP response to end, once the stream has


class Connection(asyncio.Protocol):
    def __init__(self, idle: dict["Connection", None], everyone: set["Connection"]) -> None:
        self.idle_since = 0.0
        self.held = 0
        self._lingering: asyncio.TimerHandle | None = None
        self._idle, self._everyone = idle, everyone
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # runs for every token, so it stays out of the interpreter
        self._http: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[bool] | None = None
        self._complete = self._reusable = self._framed = self._answered = False
        self._streaming: bool | None = None

    def start(self, request: bytes, stream: StreamParser, waiter: asyncio.Future[bool]) -> None:
        """Send a request. `waiter` gets True once its reply is filled in, or False if it is to be resent."""
        self._stream, self._waiter = stream, waiter
        self._complete = self._framed = self._answered = False
        self._streaming = None
        stream.reply.sent_at = perf_counter()
        self.transport.write(request)

    @property
    def last_token_at(self) -> float:
        return 0.0 if self._waiter is None else self._stream.last_token_at

    def time_out(self, seconds: float) -> None:
        if self._waiter is not None:
            reply = self._stream.reply
            if reply.error is None and not self._stream.done:
                reply.fault = "timeout"
                reply.error = f"timed out after {seconds:g} s; --timeout sets the limit"
            self._finish(perf_counter(), "timed out")

    def drop(self) -> None:
        """Close at once, which also makes the server abandon the request."""
        self._idle.pop(self, None)
        self._everyone.discard(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._everyone.add(self)

    def data_received(self, data: bytes) -> None:
        now = perf_counter()
        if self._waiter is None or self._http is None:
            self.drop()  # an idle connection has nothing to say but goodbye, such as a 408
            return
        self._answered = True
        broken = None
        try:
            self._http.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            broken = None if self._complete else f"the answer is not valid HTTP ({error})"
        pieces, stream = self._pieces, self._stream
        self.held += len(data)
        if pieces:
            # The first byte is surer than Content-Type, which proxies and small servers get wrong.
            if self._streaming is None:
                if first := pieces[0].lstrip()[:1] or b"".join(pieces).lstrip()[:1]:
                    self._streaming = stream.reply.http_status == 200 and first not in b"{<"
                else:
                    pieces.clear()
            if self._streaming:
                stream.feed(b"".join(pieces), now)
                if stream.on_first and stream.begun:
                    tell, stream.on_first = stream.on_first, None
                    tell()
                pieces.clear()
                self.held = stream.held
        if stream.endless or (self.held > _LITTLE_BYTES and self._holds_too_much()):
            broken = "the answer is too large: a line, a header or the body does not end"
            stream.refuse(broken)
            del pieces[1:]
        if self._complete or broken:
            self._finish(now, broken)
        elif stream.done and self._lingering is None:
            loop = self._waiter.get_loop()
            self._lingering = loop.call_later(_AFTER_DONE_S, self._finish, now, "the response stayed open")

    def _holds_too_much(self) -> bool:
        return self.held > _MAX_HELD_BYTES or sum(one.held for one in self._everyone) > _MAX_HELD_TOGETHER

    def eof_received(self) -> None:
        self._lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost(error)
        self._everyone.discard(self)
        self._http = None  # it points back at us, and the collector may be off during a run

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == b"retry-after":
            self._stream.reply.retry_after_s = retry_after_s(value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        assert self._http is not None
        self._stream.reply.http_status = self._http.get_status_code()
        self._reusable = self._http.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = (self._stream.reply.http_status or 0) >= 200  # a 1xx comes before the real answer

    def _lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        self._reusable = False
        if self._waiter is None:
            return
        now, reply = perf_counter(), self._stream.reply
        if not self._answered and self.idle_since and self._closed_while_idle(error):
            self._release(False)
        elif error is None and reply.http_status is not None and not self._framed:
            self._finish(now, None)  # a body with no stated length ends with its connection
        else:
            self._finish(now, "the connection was reset" if error else "the server closed the connection")

    def _closed_while_idle(self, error: Exception | None) -> bool:
        """Whether the server's close crossed our request, which it therefore never took.

        A plain reset proves nothing of the kind, and resending would hide the server's fault.
        """
        if error is not None:
            return isinstance(error, BrokenPipeError)
        # An orderly close acknowledges all that the server received. Only Linux says if anything is left.
        if sys.platform != "linux":
            return True
        import fcntl
        import termios

        try:
            descriptor = self.transport.get_extra_info("socket").fileno()
            return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
        except (OSError, ValueError, AttributeError):
            return True

    def _finish(self, now: float, broken: str | None) -> None:
        stream, reply = self._stream, self._stream.reply
        status, body = reply.http_status, b"".join(self._pieces)
        if status is not None and status > 200:
            words = error_message(body, status)
            reply.fault, reply.ended_at = fault_of(status), now
            reply.error = f"HTTP {status}: {words}" if words else f"HTTP {status}"
        elif self._streaming is False and broken is None:
            stream.finish_unstreamed(body, now)
        else:
            stream.finish(now, broken)
        self._pieces.clear()
        if broken is None and self._reusable and not self.transport.get_write_buffer_size():
            self.idle_since = now
            self._idle[self] = None
        else:
            self.drop()
        self._release(True)

    def _release(self, answered: bool) -> None:
        if self._lingering is not None:
            self._lingering.cancel()
        self.held, self._lingering = 0, None
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(answered)
