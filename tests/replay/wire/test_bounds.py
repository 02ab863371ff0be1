"""Answers that never end are given up, with memory to spare."""

import asyncio
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from replay.sending.loop import run_sync
from replay.wire import connection, endpoint, stream
from replay.wire.client import Client
from tests.replay.wire.test_client import BODY, STREAM, send

OK = b"HTTP/1.1 200 OK\r\n\r\n"
TOKEN = b'data: {"choices":[{"text":"%b"}]}\n\n'


@contextmanager
def endless(opening, repeated, pause_s=0.0):
    """A server that writes `opening`, and then `repeated` until the client hangs up."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.recv(65536)
                self.request.sendall(opening)
                while True:
                    self.request.sendall(repeated if pause_s else repeated * (65536 // len(repeated) + 1))
                    time.sleep(pause_s)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


ENDLESS = {
    "a line": (OK + b"data: ", b"a"),
    "an event": (OK, b"data: " + b"a" * 100 + b"\n"),
    "tokens": (OK, TOKEN % b"a"),
    "text": (OK, TOKEN % (b"a" * 60_000)),
    "a JSON body": (OK + b'{"a": "', b"a"),
    "blank space": (OK, b" "),
    "an error's body": (b"HTTP/1.1 500 No\r\n\r\n", b"a"),
    "a header": (b"HTTP/1.1 200 OK\r\nX: ", b"a"),
    "headers": (b"HTTP/1.1 200 OK\r\n", b"X: " + b"a" * 100 + b"\r\n"),
    "interim answers": (b"", b"HTTP/1.1 100 Continue\r\nX: " + b"a" * 100 + b"\r\n\r\n"),
}


@pytest.mark.parametrize("what", ENDLESS)
def test_an_answer_that_never_ends_fails_its_request(what, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_HELD_BYTES", 1 << 20)
    monkeypatch.setattr(stream, "MAX_CHUNKS", 5000)
    with endless(*ENDLESS[what]) as url:
        (reply,) = send(url, timeout_s=20)
    assert reply.fault == "server"
    assert reply.error.startswith("HTTP 500" if reply.http_status == 500 else "the answer is too large")


def test_many_unended_lines_share_one_bound(monkeypatch):
    monkeypatch.setattr(connection, "_MAX_HELD_TOGETHER", 1 << 20)

    async def first_to_end(url):
        async with Client(url, timeout_s=20) as client:
            sent = [asyncio.ensure_future(client.send("completions", BODY)) for _ in range(3)]
            return await next(asyncio.as_completed(sent))

    with endless(OK + b"data: " + b"a" * 400_000, b"a", pause_s=0.05) as url:
        assert "too large" in run_sync(first_to_end(url)).error


def test_a_long_stream_of_whole_events_is_not_too_large(monkeypatch):
    monkeypatch.setattr(connection, "_MAX_HELD_BYTES", 1 << 18)
    with endless(OK + TOKEN % (b"a" * 1001) * 3000 + STREAM, b": open\n\n", pause_s=0.05) as url:
        (reply,) = send(url)
    assert (reply.error, len(reply.gaps_s)) == (None, 3002)


def test_a_response_that_stays_open_ends_at_done():
    with endless(OK + STREAM, b": open\n\n", pause_s=0.05) as url:
        (reply,) = send(url, timeout_s=20)
    assert (reply.error, reply.ended_at) == (None, reply.last_token_at)


@pytest.mark.parametrize("opening", [OK, b"HTTP/1.1 200 OK\r\nX: "], ids=["body", "header"])
def test_a_page_that_drips_for_ever_times_out(opening):
    with endless(opening, b" ", pause_s=0.02) as url, pytest.raises(TimeoutError):
        endpoint._get(endpoint.Address.parse(url), "/v1/models", None, timeout_s=0.2)
