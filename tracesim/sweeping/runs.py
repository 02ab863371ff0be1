"""Making one run of a sweep, on a server or a profile, and finding those that are already made."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from replay.backends.delivery import Delivery
from replay.backends.engine import Engine
from replay.planning.plan import Plan, concurrency_for
from replay.planning.settings import Settings
from replay.runner import Replay
from replay.store import folder
from replay.store.folder import Run, summary_of
from replay.writing import write_report
from traceio.common import cache
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.remote import OnRay
from traceio.trace import Trace
from tracesim.engine.state import Fleet
from tracesim.engine.traffic import Traffic
from tracesim.profile import flag_of
from tracesim.simulation.deployment import Deployment
from tracesim.simulation.outcome import Finished
from tracesim.simulation.simulate import OF_REPLAY, Simulator, run_deployment

UNFINISHED = "unfinished"
OF_ENGINE = ("model", "tokenizer", "max_model_len", "trust_remote_code", "dummy_weights")
OF_SERVER = ("api", "timeout", "warmup", "free_output")
OF_DELIVERY = tuple(field.name for field in fields(Delivery) if field.name != "replicas")
OF_FLEET = tuple(field.name for field in fields(Deployment) if field.name != "profile")
_REQUESTS_AHEAD = 10_000_000  # of the runs that are planned here and wait for Ray

Show = Callable[[str], None]
Load = Mapping[str, Any]  # one setting and its value
Order = tuple[Load, Path, bool, Show]  # the arguments of `make`


class OnServer:
    """Every run has a cache salt of its own, so it meets nothing that another one cached."""

    kind = "real"

    def __init__(self, trace: Trace, url: str | Sequence[str], profile: Any, options: dict[str, Any]) -> None:
        known = (*OF_REPLAY, *OF_SERVER, *OF_ENGINE, *OF_DELIVERY, "hardware")
        _refuse_others(options, known, "describes a simulated fleet, and with --url the server decides it")
        if "tokenizer" in options:
            options = options | {"tokenizer": os.fspath(options["tokenizer"])}
        self._trace, self._url, self._profile, self._hardware = trace, url, profile, options.get("hardware")
        self._settings = Settings(**_only(options, *OF_REPLAY, *OF_SERVER))
        self._engine = Engine(**_only(options, *OF_ENGINE))
        self._delivery = Delivery(**_only(options, *OF_DELIVERY))

    def fixed(self) -> dict[str, Any]:
        """What all runs must share. A server's address may change, and the profile too."""
        engine = {name: getattr(self._engine, name) for name in OF_ENGINE}
        servers = {"servers": 1 if isinstance(self._url, str) else len(self._url)}
        return self._settings.stored() | engine | servers | self._delivery.fixed()

    def check(self, load: Load) -> None:
        self._replay(load, True, note)

    def make(self, load: Load, path: Path, first: bool, show: Show) -> list[Run]:
        """The run, and after a load's `first` one also its simulation, if there is a profile."""
        run = self._replay(load, first, show).run(path, resume=path.exists())
        simulated = first and self._profile is not None and summary_of(run).finished
        return [run, folder.load(path / folder.SIMULATED)] if simulated else [run]

    def each(self, orders: Sequence[Order]) -> Generator[list[Run], None, None]:
        return (self.make(*order) for order in orders)

    def again(self, load: Load, run: Run, first: bool) -> list[Run]:
        """The same for a finished run. Nothing is sent."""
        return self.make(load, run.path, first, note) if first and self._profile is not None else [run]

    def _replay(self, load: Load, first: bool, show: Show) -> Replay:
        settings, profile = replace(self._settings, **load), self._profile if first else None
        return Replay(
            self._trace, settings, self._engine, self._url, show, self._hardware, profile, self._delivery
        )


class OnProfile:
    kind = "simulated"

    def __init__(self, trace: Trace, profile: Any, options: dict[str, Any]) -> None:
        _refuse_others(options, (*OF_REPLAY, *OF_FLEET, "tokenizer", "ray"), "needs a server at --url")
        self._ray: str | None = options.get("ray")
        rest = _only(options, *OF_REPLAY, *OF_FLEET)
        self._simulator = Simulator.of(trace, profile, options.get("tokenizer"), rest, note)

    def fixed(self) -> dict[str, Any]:
        deployment = self._simulator.deployment
        fleet = {name: getattr(deployment, name) for name in OF_FLEET}
        profile = cache.digest(msgspec.json.encode(deployment.measured).decode())
        others = {"the profile's checksum": profile, "tokenizer": self._simulator.tokenizer}
        return self._simulator.settings.stored() | fleet | others

    def check(self, load: Load) -> None:
        concurrency_for(self._simulator.trace, replace(self._simulator.settings, **load))

    def each(self, orders: Sequence[Order]) -> Generator[list[Run], None, None]:
        """No folder is touched before its runs are asked for."""
        base = self._simulator
        runs = [
            (replace(base, settings=replace(base.settings, **load), show=show), path)
            for load, path, _, show in orders
        ]
        if self._ray is None:
            return ([simulator.run(path)] for simulator, path in runs)
        return _on_ray(OnRay(self._ray, max(_REQUESTS_AHEAD // base.trace.num_requests, 2)), runs)

    def again(self, load: Load, run: Run, first: bool) -> list[Run]:
        return [run]


def _on_ray(run: OnRay, runs: Sequence[tuple[Simulator, Path]]) -> Generator[list[Run], None, None]:
    """Only the fleets run there, so the nodes need neither the trace nor the folder."""
    prepared: deque[tuple[Plan, list[str], datetime]] = deque()

    def tasks() -> Generator[Callable[[], Fleet], None, None]:
        for simulator, _ in runs:
            began = datetime.now(UTC)
            plan, traffic, notes = simulator.prepare()
            prepared.append((plan, notes, began))
            yield partial(_lean_fleet, traffic, simulator.deployment, plan.facts.concurrency)

    with closing(run(tasks())) as fleets:
        for (simulator, path), fleet in zip(runs, fleets, strict=True):
            plan, notes, began = prepared.popleft()
            finished = Finished.of(plan, simulator.deployment, fleet)
            yield [simulator.store(folder.claim_new(path), finished, notes, began)]


def _lean_fleet(traffic: Traffic, deployment: Deployment, concurrency: int | None) -> Fleet:
    """Without its caches and batches, which no result needs."""
    spent: dict[str, Any] = dict.fromkeys(("pool", "claims", "running", "entries"))
    return run_deployment(traffic, deployment, concurrency, quiet=True)._replace(**spent)


def finished_run(path: Path) -> Run | None:
    """None where the run has to be made. One that lost requests with its server counts as cut short."""
    if not all((path / name).is_file() for name in (folder.SUMMARY, folder.REQUESTS)):
        return None
    run = folder.load(path)
    if not (summary := summary_of(run)).finished or summary.resendable:
        return None
    if not (path / folder.REPORT).is_file():
        write_report(run)
    return run


def set_aside(path: Path, sweep: Path) -> None:
    """The rest of a run would start on an idle server with a warm cache, so the whole is made again."""
    if not path.exists():
        return
    places = (sweep / UNFINISHED / f"{path.name}.{number}" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(exist_ok=True)
    path.rename(place)
    note(f"{path} was cut short, so it starts again. What it held is now in {place}.")


def _only(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _refuse_others(options: Mapping[str, Any], known: Sequence[str], why: str) -> None:
    for name in sorted(options.keys() - {*known}):
        if name in (*OF_SERVER, *OF_ENGINE, *OF_DELIVERY, *OF_FLEET, "hardware"):
            flag = {"headers": "--header", "model_map": "--map-model"}.get(name) or flag_of(name)
            raise TraceError(f"{flag} {why}. Leave it out.")
        raise TraceError(f"A sweep has no option {name}. It takes {', '.join(sorted({*known}))}.")
