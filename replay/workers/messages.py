"""What a run's own process and a worker tell each other, over one socket.

First come frames, each led by its length: the pickled `Assignment`, and then its rows. After those, every
message is a line of JSON. Times named `_s` count from the run's start; others are on the worker's clock.
"""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from replay.planning.turns import Turns
from replay.sending.sender import RequestMaker

_LENGTH_BYTES = 8


@dataclass(frozen=True, eq=False)
class Assignment:
    worker: int
    builder: RequestMaker
    timeout_s: float
    rows: int
    first_s: float  # the planned time at which the clock starts
    turns: Turns | None
    places: int | None  # its part of a concurrency, at the start
    spare: int  # connections to open to each server
    remote: bool


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Ping(Message):
    """Answered by `Pong`."""

    others: list[int]  # how many requests the other workers have sent to each replica


class Connect(Message):
    """Answered by `Ready`."""


class Go(Message):
    start: float
    origin: float  # of the results' times: when the first request of any worker is due


class Shift(Message):
    """The worker's clock has gained so much."""

    seconds: float


class Admit(Message):
    at_s: float


class Routes(Message):
    """Answers `Route`."""

    row: int
    replica: int
    tell_first: bool


class Checked(Message):
    """Answers a `Done` that blames the server."""

    row: int
    waited: bool


class Drop(Message):
    replica: int


class Stop(Message):
    pass


class Pong(Message):
    at: float
    in_flight: int
    sent: list[int]  # to each replica


class Ready(Message):
    host: str
    epoch: float  # the system's time, less `perf_counter()`
    first_due_s: float | None


class Route(Message):
    row: int


class FirstToken(Message):
    row: int


class Done(Message):
    result: msgspec.Raw  # as the journal holds it
    number: int  # about how many requests its server had been sent
    queue_age_s: float | None
    in_flight: int


class Free(Message):
    at_s: float


class Last(Message):
    longest_stall_s: float = 0.0
    cpu_share: float = 0.0
    error: str | None = None


Order = Ping | Connect | Go | Shift | Admit | Routes | Checked | Drop | Stop
Report = Pong | Ready | Route | FirstToken | Done | Free | Last

encode = msgspec.json.Encoder().encode


def write_frame(channel: socket.socket, data: bytes) -> None:
    channel.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def read_frame(channel: socket.socket) -> bytearray:
    """Takes nothing past its end, as the messages follow."""

    def read(size: int) -> bytearray:
        view = memoryview(data := bytearray(size))
        while view:
            if not (count := channel.recv_into(view)):
                raise ConnectionError("the other end has closed")
            view = view[count:]
        return data

    return read(int.from_bytes(read(_LENGTH_BYTES)))


class Line(asyncio.Protocol):
    """`hear` gets the messages of each read. `closed` is done once the other end is gone, however it went."""

    def __init__(self, kind: Any, hear: Callable[[list[Any]], None]) -> None:
        self._decode, self._hear = msgspec.json.Decoder(kind).decode_lines, hear
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._pieces: list[bytes] = []
        self._unsent: list[bytes] = []

    async def open(self, channel: socket.socket) -> None:
        await self._loop.connect_accepted_socket(lambda: self, channel)

    def send(self, message: Message, at_once: bool = False) -> None:
        """The messages of one turn of the loop leave in one write."""
        self._unsent.append(encode(message))
        if at_once:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        self._transport.abort()

    def _flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.write(b"\n".join([*self._unsent, b""]))
        self._unsent.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        whole, end, rest = data.rpartition(b"\n")
        if end:
            whole, self._pieces = b"".join([*self._pieces, whole]), []
            self._hear(self._decode(whole))
        if rest:
            self._pieces.append(rest)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
