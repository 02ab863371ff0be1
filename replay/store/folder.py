"""The run folder: which one may be written, and reading one back."""

import itertools
import json
import os
import shlex
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from replay.store.journal import check_version, read_header
from replay.store.summary import Summary
from replay.wire.published import BatchLimits
from traceio.common.atomic import replacing
from traceio.common.errors import TraceError

JOURNAL = "journal.jsonl"
REQUESTS = "requests.parquet"
SUMMARY = "summary.json"
REPORT = "report.html"
LOG = "vllm.log"
SIMULATED = "simulated"  # the run folder that --profile writes inside a replay's
RESULTS = (SUMMARY, REQUESTS, REPORT)
FILES = (*RESULTS, JOURNAL, LOG)


@dataclass(frozen=True, eq=False)
class Run:
    """A replay or simulation: `summary` is summary.json, and `requests` has a row for each chosen one."""

    path: Path
    summary: dict[str, Any] = field(repr=False)

    @cached_property
    def requests(self) -> pl.DataFrame:
        try:
            return pl.read_parquet(self.path / REQUESTS, glob=False)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise TraceError(f"{self.path / REQUESTS}: cannot be read ({error}).") from None


def load(path: str | os.PathLike[str]) -> Run:
    """Open the folder that a replay or a simulation wrote."""
    folder = Path(path).expanduser()
    file = folder / SUMMARY
    if not file.is_file() and (folder / JOURNAL).is_file():
        raise TraceError(f"{folder}: the run has not finished. Add --resume to the command that began it.")
    if not file.is_file():
        raise TraceError(f"{folder}: not a run folder, as it has no {SUMMARY}.")
    try:
        summary = json.loads(file.read_bytes())
    except ValueError as error:
        raise TraceError(f"{file}: damaged ({error}). Delete it, and --resume writes it again.") from None
    check_version(summary, file)
    if isinstance(server := summary.get("server"), dict):  # earlier releases stored no batch limits
        server |= {name: server.get(name) for name in BatchLimits._fields}
    return Run(folder, summary)


def summary_of(run: Run) -> Summary:
    try:
        return msgspec.convert(run.summary, Summary)
    except msgspec.ValidationError as error:
        raise TraceError(f"{run.path} is not a whole run folder ({SUMMARY}: {error}).") from None


def scan(run: Run) -> pl.LazyFrame:
    return pl.scan_parquet(run.path / REQUESTS, glob=False)


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted names. A constraint is one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and key != "constraint"
        flat |= dotted(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def settings_of(run: Run) -> dict[str, Any]:
    """What was replayed, how and on what. Unknown keys are included."""
    fleet = run.summary.get("simulation") or {}
    fleet = {"simulation": {key: fleet[key] for key in ("profile", "replicas", "router") if key in fleet}}
    return dotted({key: run.summary[key] for key in ("trace", "settings", "server")} | fleet)


def as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def save_summary(folder: Path, summary: Summary) -> Run:
    text = json.dumps(msgspec.to_builtins(summary), indent=2, allow_nan=False)
    with replacing(folder / SUMMARY) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")
    return load(folder)


def claim(out: str | os.PathLike[str] | None, resume: bool) -> tuple[Path, dict[str, Any] | None]:
    """The folder to write, and the header of the journal to resume, if there is one. Creates nothing."""
    if out is None:
        if resume:
            raise TraceError("--resume needs --out, the folder of the run to finish.")
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
        return next(folder for name in names if not (folder := Path("runs", name)).exists()), None
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise TraceError(f"--out {folder} is a file; give a folder.")
    header = read_header(folder / JOURNAL)
    if header is not None and not resume:
        raise taken(folder)
    if header is None and (name := next((name for name in RESULTS if (folder / name).exists()), None)):
        raise TraceError(f"{folder} already holds {name}, which is never overwritten. Choose another --out.")
    return folder, header


def claim_new(out: str | os.PathLike[str] | None) -> Path:
    """For a run that cannot be resumed."""
    if out is not None and (Path(out).expanduser() / JOURNAL).exists():
        raise TraceError(f"{out} already holds a run, which is never overwritten. Choose another --out.")
    return claim(out, resume=False)[0]


def how_to_finish(folder: Path) -> str:
    return f"To finish the run, repeat the command with --out {shlex.quote(str(folder))} --resume"


def taken(folder: Path) -> TraceError:
    return TraceError(
        f"{folder} already holds a run, which is never overwritten. "
        "Choose another --out, or add --resume to finish it."
    )
