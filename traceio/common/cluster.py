"""The connection to a Ray cluster that the user has started, and the check that its nodes run this code."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import itertools
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from traceio.common import interrupts, workers
from traceio.common.errors import TraceError

_ANSWER_S = 3
_WAITS_A_LOOK = 50
_NO_CPU = "The Ray cluster has no live node with a CPU. Add one with `ray start --address ...`."
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_PACKAGES = ("traceio", "analysis", "replay", "tracesim")
# Their hashes, types and tokens must be the same in every part.
_LIBRARIES = ("polars", "pyarrow", "numpy", "numba", "msgspec", "tokenizers", "transformers", "jinja2")
_ONE_THREAD = {"POLARS_MAX_THREADS": "1", "RAYON_NUM_THREADS": "1"}  # Ray starts a process for each core

_lock = threading.RLock()
_ours: set[tuple[str, str]] = set()  # the connections that were made here
_checked: set[str] = set()  # ids of nodes


def connect(address: str) -> Any:
    """The `ray` module, connected to the cluster at HOST:PORT or "auto". It never starts one.

    A connection that the caller has made is used as it is. One made here lasts as long as the process.
    """
    _host_and_port(address)
    ray = _import()
    with _lock:
        if ray.is_initialized():
            present = ray.get_runtime_context().gcs_address
            if address in ("auto", present) or _same_place(_resolved(address), present):
                return ray
            if _connection(ray) not in _ours:
                raise TraceError(
                    f"This process is connected to the Ray cluster at {present}, not {address}. "
                    'Give ray="auto" to use that one, or call ray.shutdown() first.'
                )
        found = _resolved(address)
        _knock(found)
        ray.shutdown()
        _join(ray, found)
        _ours.add(_connection(ray))
    return ray


def nodes(ray: Any) -> list[dict[str, Any]]:
    """The nodes `with_cpus`. Each is known to run this very code."""
    usable = with_cpus(ray)
    new = [node["NodeID"] for node in usable if node["NodeID"] not in _checked]
    probe = task(ray, int)
    for node, answer in [(node, probe.options(**on_node(node), num_cpus=0).remote()) for node in new]:
        try:
            fetch(ray, answer)
        except ray.exceptions.RayTaskError as error:
            raise TraceError(str(error.cause)) from None
        except ray.exceptions.RayError:  # it has died since the list was made
            usable = [other for other in usable if other["NodeID"] != node]
        else:
            _checked.add(node)
    if not usable:
        raise TraceError(_NO_CPU)
    return usable


def on_node(node_id: str) -> dict[str, Any]:
    """The options that put a task or an actor on one node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def with_cpus(ray: Any) -> list[dict[str, Any]]:
    """The entries of `ray.nodes()` that can take a task. Without one, Ray would wait for ever."""
    if usable := [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]:
        return usable
    raise TraceError(_NO_CPU)


def fetch(ray: Any, reference: Any, check: Callable[[], None] = lambda: None) -> Any:
    """`ray.get` that heeds Ctrl-C, and ends if `check` raises or no node is left."""
    for waits in itertools.count(1):
        with suppress(ray.exceptions.GetTimeoutError):
            return ray.get(reference, timeout=0.1)
        interrupts.check()
        workers.check()
        check()
        if waits % _WAITS_A_LOOK == 0:
            with_cpus(ray)


def task(ray: Any, function: Callable[..., Any]) -> Any:
    """`function` as a task for one CPU. On a node that lacks this code, or has other code, it raises."""
    return ray.remote(num_cpus=1, runtime_env={"env_vars": _ONE_THREAD})(guarded(function))


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, after the check of the versions."""
    wanted, packed = installed(), pickle.dumps(function)

    # Ray sends an inner function whole, so it starts on any node. It must use nothing that is defined here.
    def datasys_trace(*arguments: Any) -> Any:
        import ray

        node = f"The Ray node at {ray.util.get_node_ip_address()}"
        remedy = f"Install the same versions on every node. That one runs {sys.executable}."
        try:
            from traceio.common.cluster import installed
        except ImportError as error:
            raise RuntimeError(f"{node} cannot import datasys-trace ({error}). {remedy}") from None
        found = installed()
        for name, version in wanted.items():
            if found.get(name) != version:
                raise RuntimeError(f"{node} has {name} {found.get(name)}, not {version}. {remedy}")
        return pickle.loads(packed)(*arguments)

    return datasys_trace


@functools.cache
def installed() -> dict[str, str]:
    """The versions that all nodes must share. Ours has a digest, as two commits can carry one number."""
    import polars as pl

    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            if not any(part.startswith(".") for part in path.relative_to(root).parts):
                digest.update(path.read_bytes())
    versions = {name: importlib.metadata.version(name) for name in ("datasys-trace", *_LIBRARIES)}
    # Parts find each other's repeated ids by it, and polars does not promise the same one on every processor.
    versions["the polars hash"] = f"{pl.Series(['an id']).hash()[0] ^ pl.Series([1]).hash()[0]:x}"
    return versions | {"datasys-trace": f"{versions['datasys-trace']} (code {digest.hexdigest()[:8]})"}


def _import() -> Any:
    # Under `uv run`, Ray would upload the working folder, traces and all.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray.exceptions
    except ImportError as error:
        raise TraceError(
            f"--ray needs Ray ({error}). On every node, run in the project's folder: pip install '.[ray]'"
        ) from None
    return ray


def _host_and_port(address: str) -> tuple[str, int]:
    if address == "auto":
        return "", 0
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise TraceError(
            f"The Ray address is {address!r}. Give HOST:PORT as `ray start --head` prints it, or auto, "
            "and run this on one of the cluster's nodes."
        )
    return host.strip("[]"), int(port)


def _resolved(address: str) -> str:
    """The address that `ray.init` would go to."""
    from ray._private.services import canonicalize_bootstrap_address

    try:
        found = canonicalize_bootstrap_address(address)
    except (ConnectionError, ValueError):
        found = None
    if found is None:  # also for RAY_ADDRESS=local, where Ray would start a cluster
        raise TraceError(
            f"No Ray cluster was found for the address {address}. Give its HOST:PORT, or start one with "
            "`ray start --head`."
        )
    return found


def _same_place(*addresses: str) -> bool:
    try:
        one, other = ({entry[4] for entry in socket.getaddrinfo(*_host_and_port(each))} for each in addresses)
    except (OSError, UnicodeError):
        return False
    return bool(one & other)


def _knock(address: str) -> None:
    """Ray itself goes on trying for minutes, where nothing or something else listens."""
    from ray._private.services import find_node_ids

    try:
        with socket.create_connection(_host_and_port(address), _ANSWER_S) as line:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                line.sendall(_HTTP2_GREETING)
                if line.recv(9)[3:4] != b"\4":  # gRPC begins with its settings
                    raise OSError("something else answers there")
    except (OSError, UnicodeError) as error:
        raise TraceError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Give the address that `ray start --head` printed, whose port is 6379 by default."
        ) from None
    if not find_node_ids():
        raise TraceError(
            f"This machine is no node of the Ray cluster at {address}. Run this on one, or first join with "
            f"`ray start --address {address} --num-cpus 0`."
        )


def _join(ray: Any, address: str) -> None:
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address,
            # Else the workers import from our working folder first, which may hold an analysis.py.
            job_config=ray.job_config.JobConfig(_client_job=True),
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        reason = " ".join(str(error.__cause__ or error).split())
        raise TraceError(f"Cannot join the Ray cluster at {address}: {reason}") from None
    finally:
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)


def _connection(ray: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
