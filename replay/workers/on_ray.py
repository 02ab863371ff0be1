"""Workers as Ray tasks. Each calls back over TCP, as a call through Ray would blur the clocks and add lag."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any

from replay.backends.delivery import MOST_WORKERS
from replay.wire.endpoint import Address
from replay.workers.channel import Channel
from replay.workers.worker import serve
from traceio.common import cluster, interrupts, remote
from traceio.common.errors import TraceError

_JOIN_S = 120
_CALL_S = 10
_TOKEN_BYTES = 32
# A machine that loses its power closes nothing.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


def start(stack: ExitStack, address: str, count: int | None, urls: Sequence[str]) -> list[Channel]:
    """By default one for each node. They take the nodes in turn."""
    ray = cluster.connect(address)
    while True:
        nodes = sorted(cluster.nodes(ray), key=lambda node: node["NodeManagerAddress"])
        nodes = [nodes[number % len(nodes)] for number in range(count or min(len(nodes), MOST_WORKERS))]
        refuse_loopback(urls, [node["NodeManagerHostname"] for node in nodes])
        attempt, ids = stack.enter_context(ExitStack()), [node["NodeID"] for node in nodes]
        try:
            return _start_on(attempt, ray, ids)
        except TraceError:
            # Ray lists a dead node for a while, as when a run that lost it is resumed at once.
            if set(ids) <= {node["NodeID"] for node in cluster.nodes(ray)}:
                raise
            attempt.close()


def _start_on(stack: ExitStack, ray: Any, nodes: Sequence[str]) -> list[Channel]:
    host = ray.util.get_node_ip_address()
    # A second try would send the rows twice. With no CPU asked for, no worker waits for another to end.
    task = ray.remote(num_cpus=0, max_retries=0)(cluster.guarded(_call_back))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=MOST_WORKERS) as listener:
        tasks = {}
        for node in nodes:
            token = secrets.token_bytes(_TOKEN_BYTES)
            placed = task.options(**cluster.on_node(node))
            tasks[token] = placed.remote(listener.getsockname()[:2], token)
        callers = _accept(stack, ray, listener, tasks)
    remote.done.update(nodes)
    return [Channel(callers[token], partial(_fate, ray, task), True) for token, task in tasks.items()]


def refuse_loopback(urls: Sequence[str], hosts: Sequence[str]) -> None:
    others = [host for host in hosts if host != socket.gethostname()]
    for address in map(Address.parse, urls) if others else ():
        with suppress(OSError):
            found = ipaddress.ip_address(socket.getaddrinfo(address.host, None)[0][4][0])
            if found.is_loopback or found.is_unspecified:
                raise TraceError(
                    f"On the Ray node {others[0]}, {address.url} is that node itself and not this machine. "
                    "Give --url an address that leads every node to the same server."
                )


def _accept(
    stack: ExitStack, ray: Any, listener: socket.socket, tasks: dict[bytes, Any]
) -> dict[bytes, socket.socket]:
    """Only a caller that knows its own token is told anything."""
    callers: dict[bytes, socket.socket] = {}
    listener.settimeout(0.1)
    deadline = monotonic() + _JOIN_S
    while len(callers) < len(tasks):
        interrupts.check()
        if ended := ray.wait(list(tasks.values()), timeout=0)[0]:
            raise TraceError(f"A worker could not start on Ray: {_fate(ray, ended[0]).rstrip('.')}.")
        if monotonic() > deadline:
            raise TraceError(f"Only {len(callers)} of {len(tasks)} workers started on Ray in {_JOIN_S} s.")
        with suppress(OSError):
            caller = stack.enter_context(listener.accept()[0])
            caller.settimeout(1)
            said = caller.recv(_TOKEN_BYTES)
            if said in tasks and said not in callers:
                callers[said] = _tuned(caller)
            else:
                caller.close()
    return callers


def _call_back(address: tuple[str, int], token: bytes) -> None:
    try:
        channel = socket.create_connection(address, _CALL_S)
    except OSError as error:
        raise TraceError(
            f"{socket.gethostname()} cannot connect to port {address[1]} of {address[0]} "
            f"({error.strerror or error}). The nodes must be able to reach any port of this machine"
        ) from None
    channel.sendall(token)
    serve(_tuned(channel))


def _tuned(channel: socket.socket) -> socket.socket:
    channel.settimeout(None)
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            channel.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return channel


def _fate(ray: Any, task: Any) -> str:
    try:
        ray.get(task, timeout=1)
    except ray.exceptions.RayTaskError as error:
        return str(error.cause)
    except ray.exceptions.RayError:
        return "its process or its Ray node has ended"
    return "its connection was lost"
