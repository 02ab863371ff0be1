"""`sweep` from end to end: make each missing run, and write the curves and their page."""

from __future__ import annotations

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl
from filelock import FileLock, Timeout

from replay.results.facts import trace_facts
from replay.store import folder
from replay.store.folder import Run, summary_of
from replay.store.journal import check_settings
from traceio.common.atomic import replacing
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.reading import read
from tracesim.profile import Profile, flag_of
from tracesim.slo import Slo, Written, parse_slo
from tracesim.sweeping.cautions import cautions
from tracesim.sweeping.curves import FORMAT_VERSION, Results, curve_of
from tracesim.sweeping.loads import FLAGS, Loads, checked_repeats, name_of
from tracesim.sweeping.runs import OnProfile, OnServer, finished_run, set_aside
from tracesim.sweeping.telling import points_of

SUMMARY = "sweep.json"
_LOCK = ".lock"


@dataclass(frozen=True, eq=False)
class Sweep:
    """`summary` is sweep.json, and `points` has a row for each metric at each load of each curve."""

    path: Path
    summary: dict[str, Any] = field(repr=False)
    points: pl.DataFrame = field(repr=False)


def sweep(
    trace: Any,
    *,
    speeds: Sequence[float] | str | None = None,
    concurrencies: Sequence[int] | str | None = None,
    session_rates: Sequence[float] | str | None = None,
    url: str | Sequence[str] | None = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    repeats: int = 1,
    slo: Written | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    shared_ids: bool = False,
    ray: str | None = None,
    **options: Any,
) -> Sweep:
    """Run a `Trace`, or anything that `traceio.read` takes, at several loads.

    Give one list of loads, and a `url`, a `profile` or both. `options` are the command's others, named as in
    `replay.run` or, with no `url`, in `simulate`. `slo` is such as "ttft_p99=2s,tpot_p99=50ms".
    `ray` is the address of a Ray cluster, which simulates the loads side by side, or with a `url` sends them.

    A server that is gone raises TraceError after the folder is written.
    """
    loads = Loads.of(speed=speeds, concurrency=concurrencies, session_rate=session_rates)
    trace = read(trace, shared_ids=shared_ids, ray=ray)
    sweeper = Sweeper(trace, loads, url, profile, repeats, slo, options | {"ray": ray})
    path, results = sweeper.run(out, resume)
    if not results.finished:
        raise TraceError(f"{results.stopped} Finish {path} with resume=True.")
    return Sweep(path, msgspec.to_builtins(results), points_of(results))


class Job(NamedTuple):
    repeat: int  # from 1
    load: float


class Sweeper:
    """Everything that can be checked without a server is checked when it is made."""

    def __init__(
        self,
        trace: Any,
        loads: Loads,
        url: str | Sequence[str] | None,
        profile: Profile | str | os.PathLike[str] | None,
        repeats: int,
        slo: Written | None,
        options: dict[str, Any],
    ) -> None:
        self._trace, self._loads, self._repeats = trace, loads, checked_repeats(repeats)
        self._slo: Slo | None = None if slo is None else parse_slo(slo)
        given = {name: value for name, value in options.items() if value is not None}
        if loads.setting in given:
            raise TraceError(f"Give {FLAGS[loads.setting]} or {flag_of(loads.setting)}, not both.")
        self._maker: OnServer | OnProfile
        if url:
            self._maker = OnServer(trace, url, profile, given)
        elif profile is not None:
            self._maker = OnProfile(trace, profile, given)
            if self._repeats > 1:
                note("A simulation gives the same result every time, so each load runs once.")
            self._repeats = 1
        else:
            raise TraceError("Give --url for a running server, --profile for a simulated one, or both.")
        self._maker.check({loads.setting: loads.values[0]})
        self._made: dict[Job, list[Run]] = {}

    def run(self, out: str | os.PathLike[str] | None, resume: bool) -> tuple[Path, Results]:
        """A sweep that its server cut short comes back unfinished. After Ctrl-C the folder is written too."""
        path = folder.claim(out, resume)[0] if out is None else Path(out).expanduser()
        refuse_source(self._trace.files, path / SUMMARY, path / folder.REPORT)
        if not (path / SUMMARY).is_file():
            folder.claim_new(path)
        with _alone_in(path):
            self._claim(path, resume)
            # A round takes each load once, so a server that drifts widens the intervals of all alike.
            jobs = [Job(n + 1, load) for n in range(self._repeats) for load in self._loads.values]
            for job in jobs:
                if run := finished_run(self._place(path, job)):
                    self._made[job] = self._maker.again(self._setting(job), run, job.repeat == 1)
            try:
                stopped = self._make(path, [job for job in jobs if job not in self._made], len(jobs))
            except KeyboardInterrupt:
                note(f"Writing the results so far to {path}. {how_to_finish(path)}")
                self._store(path, "The sweep was interrupted.")
                raise
            return path, self._store(path, stopped)

    def _claim(self, path: Path, resume: bool) -> None:
        """The settings are stored before any run. Until a run has begun, they bind nobody."""
        file = path / SUMMARY
        if not any(any((path / kind).glob("*/*")) for kind in (OnServer.kind, OnProfile.kind)):
            _save(file, self._results())
        elif not file.is_file():
            raise TraceError(f"{path} holds runs, but no {SUMMARY}. Choose another --out.")
        elif not resume:
            raise TraceError(
                f"{path} already holds a sweep, which is never overwritten. "
                "Choose another --out, or add --resume to finish or extend it."
            )
        else:
            check_settings({"settings": _load(file).settings}, self._results().settings, file)

    def _make(self, path: Path, jobs: list[Job], total: int) -> str | None:
        """Gives the reason for stopping early, if there is one."""
        orders = [
            (self._setting(job), self._place(path, job), job.repeat == 1, _hide if at else note)
            for at, job in enumerate(jobs)
        ]
        with closing(self._maker.each(orders)) as coming:
            for job in jobs:
                repeat = f", repeat {job.repeat}" if self._repeats > 1 else ""
                load = name_of(self._loads.setting, job.load)
                note(f"Run {len(self._made) + 1} of {total}: {load}{repeat}")
                set_aside(self._place(path, job), path)
                try:
                    runs = next(coming)
                except TraceError as error:
                    if not self._made:
                        raise
                    return str(error)
                if not (summary := summary_of(runs[0])).finished:
                    return summary.stopped
                self._made[job] = runs
        return None

    def _setting(self, job: Job) -> dict[str, float]:
        return {self._loads.setting: job.load}

    def _place(self, path: Path, job: Job) -> Path:
        repeat = f"-run-{job.repeat}" if isinstance(self._maker, OnServer) else ""
        return path / self._maker.kind / (self._loads.folder(job.load) + repeat)

    def _results(self) -> Results:
        fixed = {"trace": self._trace.fingerprint, "requests": self._trace.num_requests}
        return Results(
            trace=trace_facts(self._trace),
            swept=self._loads.setting,
            loads=self._loads.values,
            repeats=self._repeats,
            slo=str(self._slo) if self._slo else None,
            settings=fixed | {"swept": self._loads.setting, "kind": self._maker.kind} | self._maker.fixed(),
        )

    def _store(self, path: Path, stopped: str | None) -> Results:
        from tracesim.sweeping.page import write_report  # it brings matplotlib

        results = msgspec.structs.replace(self._results(), finished=stopped is None, stopped=stopped)
        kinds: dict[bool, dict[float, list[Run]]] = defaultdict(lambda: defaultdict(list))
        for job, made in sorted(self._made.items()):
            for run in made:
                kinds[summary_of(run).simulated][job.load].append(run)
        results.curves = [curve_of(kinds[kind], self._slo, path) for kind in sorted(kinds)]
        names = (name for curve in results.curves for point in curve.points for name in point.runs)
        if runs := {name: folder.load(path / name) for name in names}:
            results.notes = list(cautions(results, runs, self._slo))
        _save(path / SUMMARY, results)
        if runs:
            write_report(path / folder.REPORT, results, list(map(summary_of, runs.values())), self._slo)
        return results


def _hide(plan: str) -> None:
    pass


def how_to_finish(path: Path) -> str:
    return f"To finish the sweep, repeat the command with --out {shlex.quote(str(path))} --resume"


@contextmanager
def _alone_in(path: Path) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise TraceError(f"{path}: another process is still writing here.") from None
    with held:
        yield


def _save(file: Path, results: Results) -> None:
    with replacing(file) as temporary:
        temporary.write_text(json.dumps(msgspec.to_builtins(results), indent=2) + "\n", encoding="utf-8")


class _Version(msgspec.Struct):
    format_version: int


def _load(file: Path) -> Results:
    try:
        version = msgspec.json.decode(stored := file.read_bytes(), type=_Version).format_version
        if version <= FORMAT_VERSION:
            return msgspec.json.decode(stored, type=Results)
    except msgspec.DecodeError as error:
        raise TraceError(f"{file}: damaged ({error}). Choose another --out.") from None
    raise TraceError(
        f"{file}: format {version} is newer than this version reads ({FORMAT_VERSION}). "
        "Upgrade datasys-trace."
    )
