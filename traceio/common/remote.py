"""Tasks on a Ray cluster. Ray places them, and runs again those of a node that dies.

A task that nobody waits for any more runs to its end, or to that of this process. It is never cancelled: in
Ray 2.61 that can abort the caller ("Tried to complete task that was not pending").
"""

from __future__ import annotations

import io
import math
import pickle
import threading
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl
import xxhash

from traceio.common import cluster
from traceio.common.errors import TraceError
from traceio.common.workers import Opens, Runner, Threads

Result = TypeVar("Result")

_TASKS_A_CPU = 2
_BYTES_AHEAD = 1 << 30  # of tasks that wait in this node's object store
_SHARED_BYTES = 256 << 10  # from which an array or a frame is stored by itself
_SAMPLED_BYTES = 64 << 10

done: Counter[str] = Counter()  # tasks that this process has had done, by the node's id
_counting = threading.Lock()
_at_hand: dict[str, Any] = {}  # in a worker: the shared inputs of its latest task


def runner(jobs: int | None, ray: str | None) -> Runner:
    """A cluster is checked at once, even if there turns out to be nothing for it to do."""
    here = Threads(jobs)
    if ray is None:
        return here
    cluster.nodes(cluster.connect(ray))
    return OnRay(ray, jobs)


def at_home(run: Runner) -> Runner:
    """For tasks that need this machine's own files."""
    return Threads(run.jobs) if isinstance(run, OnRay) else run


@dataclass(frozen=True)
class OnRay:
    """The `Runner` of a cluster. `shared` are objects that many tasks hold, besides large arrays."""

    address: str
    jobs: int | None = None  # the most tasks under way
    shared: tuple[Any, ...] = ()

    def __call__(self, tasks: Generator[Callable[[], Result], None, None]) -> Generator[Result, None, None]:
        with closing(tasks):
            link = Link(self.address, self.shared)
            most, failure = min(self.jobs or math.inf, _TASKS_A_CPU * link.cpus), None
            sent: deque[Sent] = deque()
            with closing(Threads(2)(partial(link.pack, task) for task in tasks)) as parcels:
                while True:
                    while not failure and len(sent) < most and sum(one.size for one in sent) < _BYTES_AHEAD:
                        try:
                            sent.append(link.send(next(parcels)))
                        except StopIteration:
                            break
                        except Exception as error:  # it comes after the results so far
                            failure = error
                    if not sent:
                        break
                    yield link.receive(sent[0])
                    sent.popleft()
        if failure:
            raise failure


class Parcel(NamedTuple):
    task: np.ndarray  # pickled
    inputs: dict[str, Any]  # references to the shared ones
    files: dict[Path, str]
    size: int


class Sent(NamedTuple):
    answer: Any  # a reference
    size: int


class Link:
    """The way of one piece of work to a cluster, for any number of threads.

    A large array or frame goes to the object store once, however many tasks hold it. It must not change.
    """

    def __init__(self, address: str, shared: tuple[Any, ...] = ()) -> None:
        self._ray = cluster.connect(address)
        self.cpus = sum(int(node["Resources"]["CPU"]) for node in cluster.nodes(self._ray))
        self._remote = cluster.task(self._ray, _perform)
        self._shared, self._lock = shared, threading.RLock()
        self._stored: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._files: dict[Path, str] = {}

    def perform(self, task: Callable[[], Result], check: Callable[[], None]) -> Result:
        """`check` is called while it waits, and may raise to end the wait."""
        return self.receive(self.send(self.pack(task)), check)

    def pack(self, task: Callable[[], Any]) -> Parcel:
        inputs, files, sizes = dict[str, Any](), dict[Path, str](), list[int]()

        def reduce(value: Any) -> Any:
            if isinstance(value, Opens):
                files[value.path] = self._files.get(value.path) or _look(value.path)
            elif any(value is each for each in self._shared) or _size(value) >= _SHARED_BYTES:
                stored = self._store(value, sizes)
                inputs[stored.hex()] = stored
                return _shared_input, (stored.hex(),)
            return NotImplemented

        packed = _pickled(task, reduce)
        self._files.update(files)
        return Parcel(packed, inputs, files, len(packed) + sum(sizes))

    def _store(self, value: Any, sizes: list[int]) -> Any:
        key, stored = id(value), self._stored
        with self._lock:
            if key not in stored:
                sizes.append(len(packed := _pickled(value)))
                stored[key] = weakref.ref(value, lambda _: stored.pop(key, None)), self._ray.put(packed)
            return stored[key][1]

    def send(self, parcel: Parcel) -> Sent:
        task, inputs, files, size = parcel
        return Sent(self._remote.remote(task, files, list(inputs), *inputs.values()), size)

    def receive(self, sent: Sent, check: Callable[[], None] = lambda: None) -> Any:
        errors = self._ray.exceptions
        try:
            node, packed = cluster.fetch(self._ray, sent.answer, check)
        except errors.RayTaskError as error:
            raise TraceError(str(error.cause)) from error
        except errors.RayError as error:
            reason = str(error).strip().partition("\n")[0]
            raise TraceError(f"Ray gave up on a task ({type(error).__name__}: {reason})") from error
        with _counting:
            done[node] += 1
        result, failure = pickle.loads(packed)
        if failure:
            raise failure
        return result


def _size(value: Any) -> float:
    if isinstance(value, pl.DataFrame | pl.Series):
        return value.estimated_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _pickled(value: Any, reduce: Callable[[Any], Any] = lambda _: NotImplemented) -> np.ndarray:
    """Ray's own way would make arrays read-only, for which numba compiles every kernel anew."""
    from ray.cloudpickle import CloudPickler

    class _Pickler(CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            if (found := reduce(value)) is not NotImplemented:
                return found
            # polars does not pickle Python objects, which a pandas frame may bring.
            if isinstance(value, pl.DataFrame) and pl.Object in value.dtypes:
                return pl.DataFrame, (value.get_columns(),)
            if isinstance(value, pl.Series) and value.dtype == pl.Object:
                return pl.Series, (value.name, value.to_list(), pl.Object)
            return super().reducer_override(value)

    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return np.frombuffer(file.getbuffer(), np.uint8)  # which the object store hands over with no copy


def _look(path: Path) -> str:
    """What a file looks like from any mount of it."""
    try:
        with path.open("rb") as file:
            facts, ends = path.stat(), xxhash.xxh3_128(file.read(_SAMPLED_BYTES))
            file.seek(max(facts.st_size - _SAMPLED_BYTES, 0))
            ends.update(file.read())
    except OSError as error:
        raise TraceError(
            f"The Ray node at {_host()} cannot read {path}: {error.strerror}. Put the source on storage that "
            "every node has at the same path."
        ) from None
    return f"{facts.st_size} {int(facts.st_mtime)} {ends.hexdigest()}"


def _refuse_others(files: dict[Path, str]) -> None:
    for path, look in files.items():
        if _look(path) != look:
            raise TraceError(
                f"The Ray node at {_host()} has another {path}: its size, time or content differs. "
                "Put the source on storage that every node has at the same path."
            )


def _unpacked(packed: np.ndarray) -> Any:
    try:
        return pickle.loads(packed.data)
    except ImportError as error:
        raise TraceError(
            f"The Ray node at {_host()} lacks code that this work needs ({error}). A format or a tokenizer "
            "with code of its own must be installed on every node. Or leave --ray out."
        ) from None


def _host() -> str:
    import ray

    return ray.util.get_node_ip_address()


def _shared_input(key: str) -> Any:
    return _at_hand[key]


def _perform(task: np.ndarray, files: dict[Path, str], keys: list[str], *inputs: np.ndarray) -> Any:
    import ray

    try:
        _refuse_others(files)
        for key in _at_hand.keys() - keys:
            del _at_hand[key]
        for key, packed in zip(keys, inputs, strict=True):
            if key not in _at_hand:
                _at_hand[key] = _unpacked(packed)
        result = _unpacked(task)()
        _refuse_others(files)  # a node's own copy can change unseen by the caller
        packed = _pickled((result, None))
    except Exception as error:
        if not isinstance(error, TraceError):
            error.add_note(f"On the Ray node at {_host()}:\n{traceback.format_exc()}")
        packed = _pickled((None, error))
    return ray.get_runtime_context().get_node_id(), packed
