"""`calibrate` from end to end: gather runs or probe a server, fit, and write the profile."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from replay.backends.engine import Engine
from replay.backends.engine_options import given_options
from replay.store.folder import FILES, Run, load
from traceio.common.display import progress
from traceio.common.durations import Seconds, duration_given
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_filled, refuse_source
from tracesim.calibration.fit import ROUNDS, solve
from tracesim.calibration.probing import send_probe
from tracesim.calibration.runs import gather, gpus_of
from tracesim.calibration.verdict import profile_of
from tracesim.profile import MOST, Profile, check_gpus, check_limit

PROBE_SECONDS = 90
_LONGEST_PROBE_S = 3600


def calibrate(
    *runs: Run | str | os.PathLike[str],
    url: str | None = None,
    out: str | os.PathLike[str] | None = None,
    engine: Engine | None = None,
    hardware: str | None = None,
    gpus_per_replica: int | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_blocks: int | None = None,
    async_scheduling: bool | None = None,
    probe_seconds: Seconds | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Profile:
    """Fit a profile to run folders, to a probe of the server at `url`, or to both. `out` is its file.

    With neither, vLLM is started as `engine` says, and probed. The limits are then those it starts with;
    otherwise they say what the server had. `keep` is a new folder for the probe's runs.
    """
    engine = engine or Engine()
    stated = {
        "max_num_seqs": engine.max_num_seqs if max_num_seqs is None else max_num_seqs,
        "max_num_batched_tokens": (
            engine.max_num_batched_tokens if max_num_batched_tokens is None else max_num_batched_tokens
        ),
        "kv_blocks": kv_blocks,
        "async_scheduling": async_scheduling,
    }
    given = {name: value for name, value in stated.items() if value is not None}
    for name in given.keys() & MOST.keys():
        check_limit(name, given[name])
    check_gpus(gpus_per_replica)
    probe_s = duration_given(probe_seconds, "probe_seconds")
    if probe_s is not None and not 1 <= probe_s <= _LONGEST_PROBE_S:
        raise TraceError(f"--probe-seconds must be from 1 to {_LONGEST_PROBE_S:,}, not {probe_seconds!r}.")
    engine = replace(engine, max_num_seqs=None, max_num_batched_tokens=None)
    folders = list({run.path.resolve(): run for run in map(_opened, runs)}.values())
    if out is not None:
        _check_output(Path(out).expanduser(), folders)

    with ExitStack() as stack:
        if folders and url is None:
            unused = [words[0] for _, words in given_options(engine)]
            unused += [
                flag for flag, value in (("--keep", keep), ("--probe-seconds", probe_seconds)) if value
            ]
            if unused:
                raise TraceError(f"With run folders alone no server is probed, so {unused[0]} has no effect.")
        else:
            if gpus_per_replica and not url:
                raise TraceError("--gpus-per-replica is for --url. A server that we start says its own.")
            folder = Path(keep or stack.enter_context(TemporaryDirectory())).expanduser()
            refuse_filled(folder)
            engine = engine if url else _started_with(engine, given)
            folders += send_probe(engine, url, given, hardware, probe_s or PROBE_SECONDS, folder)
        evidence = gather(folders, given)
    gpus = gpus_of(evidence.servers, gpus_per_replica)
    with progress("Fitting", ROUNDS, "rounds") as advance:
        profile = profile_of(evidence, solve(evidence.recordings, evidence.unknown, advance), hardware, gpus)
    if out is not None:
        profile.save(out)
    return profile


def _opened(run: Run | str | os.PathLike[str]) -> Run:
    return run if isinstance(run, Run) else load(run)


def _check_output(out: Path, runs: list[Run]) -> None:
    """Before the probe, which a bad name would waste."""
    refuse_source([run.path / name for run in runs for name in FILES], out)
    if out.suffix != ".json" or out.is_dir():
        raise TraceError(f"{out}: a profile is a file whose name ends in .json.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _started_with(engine: Engine, limits: dict[str, int]) -> Engine:
    words = ["--num-gpu-blocks-override", str(limits["kv_blocks"])] if "kv_blocks" in limits else []
    if "async_scheduling" in limits:
        words.append("--async-scheduling" if limits["async_scheduling"] else "--no-async-scheduling")
    return replace(
        engine,
        max_num_seqs=limits.get("max_num_seqs"),
        max_num_batched_tokens=limits.get("max_num_batched_tokens"),
        vllm_args=(*engine.vllm_args, *words),
    )
