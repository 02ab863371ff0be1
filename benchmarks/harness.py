"""What the benchmarks share: measured commands, synthetic inputs, the peers' environments and the verdict."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("DATASYS_BENCH_DIR") or Path(tempfile.gettempdir()) / "datasys-trace-bench")

# Linux starts a child's peak memory at its parent's, so a small process in between does the measuring.
_STOPWATCH = """
import os, sys, time
start = time.perf_counter()
_, status, use = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print([time.perf_counter() - start, use.ru_utime + use.ru_stime, use.ru_maxrss], file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measured:
    wall_s: float
    cpu_s: float
    peak_gb: float  # resident memory of the largest single process, in 10^9 bytes
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s, {self.cpu_s:.2f} CPU s, {self.peak_gb:.2f} GB"


def measure(
    command: Sequence[object], *, env: Mapping[str, object] | None = None, cwd: Path = ROOT
) -> Measured:
    """Run a whole process to its end, with `env` added to ours. A failure ends the benchmark."""
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # users do not compile their packages on every start
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _STOPWATCH, figures.name, *words],
            env=environment,
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            said = done.stderr or done.stdout
            sys.exit(f"{' '.join(words)[:300]} failed ({done.returncode}):\n{said[-3000:]}")
        wall_s, cpu_s, peak = json.load(figures)
    return Measured(
        wall_s, cpu_s, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024), done.stdout, done.stderr
    )


def synthetic(config: str, rows: int, *, seed: int = 0, span_s: float | None = None) -> Path:
    """A synthetic file, made once for each version of the generator."""
    sources = b"".join(path.read_bytes() for path in sorted((ROOT / "traceio/synth").glob("*.py")))
    version = hashlib.sha256(sources + repr((seed, span_s)).encode()).hexdigest()[:8]
    path = WORK / f"{config}-{rows}-{version}" / f"{config}.jsonl"
    if not path.exists():
        from traceio.synth.files import synth

        print(f"writing {rows:,} synthetic rows to {path}", file=sys.stderr)
        synth(path, config, rows, seed=seed, span_s=span_s)
    return path


def scratch() -> tempfile.TemporaryDirectory[str]:
    """An empty folder on the inputs' disk, such as for a cold cache."""
    WORK.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK, prefix="scratch-")


def peer(name: str, *requirements: str) -> Path:
    """The bin folder of an environment that holds a peer, installed on first use."""
    folder = ROOT / f".venv-peers-{name}"
    stamp, wanted = folder / "requirements.txt", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
        if uv is None:
            sys.exit(f"installing {name} needs uv; the README's set-up command provides it")
        print(f"installing {' '.join(requirements)} in {folder}", file=sys.stderr)
        measure([uv, "venv", "--clear", "--python", sys.executable, folder])
        measure([uv, "pip", "install", "--compile-bytecode", "--python", folder, *requirements])
        stamp.write_text(wanted)
    return folder / "bin"


class Results:
    """Prints each figure as it comes, and holds the targets' verdict."""

    def __init__(self, title: str):
        self.missed: list[str] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        print(f"{title}\n{cores} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)

    def show(self, label: str, value: object) -> None:
        print(f"  {label:<62} {f'{value:,.3f}' if isinstance(value, float) else value}", flush=True)

    def at_least(self, label: str, value: float, target: float, unit: str = "x") -> None:
        self.check(label, value >= target, f"{value:,.2f}{unit} (at least {target:,g}{unit})")

    def at_most(self, label: str, value: float, target: float, unit: str = "x") -> None:
        self.check(label, value <= target, f"{value:,.2f}{unit} (at most {target:,g}{unit})")

    def check(self, label: str, met: bool, detail: str = "") -> None:
        self.show(label, f"{detail} {'met' if met else 'MISSED'}".strip())
        if not met:
            self.missed.append(label)

    def finish(self) -> None:
        """Exit with status 1 if a target was missed."""
        if self.missed:
            sys.exit(f"missed: {'; '.join(self.missed)}")
