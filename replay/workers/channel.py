"""All that differs between a worker on this machine and one on Ray, once it has started."""

import socket
from collections.abc import Callable
from typing import NamedTuple


class Channel(NamedTuple):
    socket: socket.socket
    fate: Callable[[], str]  # how its worker ended, once the socket has closed
    remote: bool = False
