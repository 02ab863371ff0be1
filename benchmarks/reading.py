"""Reading synthetic files of the SwissAI shape, beside the usual ways.

python -m benchmarks.reading speed      load_dataset and summary against a row-by-row builder and pandas
python -m benchmarks.reading cores      the first summary of a larger file at each --jobs, against pandas
python -m benchmarks.reading real-size  peak memory, growth and the report at the real files' sizes
python -m benchmarks.reading engines    the JSON parsers on their own
"""

from __future__ import annotations

import json
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median

import click
import polars as pl

from benchmarks.harness import ROOT, Measured, Results, measure, peer, scratch, synthetic

REAL_ROWS = {"trace": 16_329_237, "qwen3-32b-buckets": 3_994_435}
LARGER_ROWS = {"trace": 8_000_000, "qwen3-32b-buckets": 4_000_000}
LOAD_TARGETS = {"trace": 25, "qwen3-32b-buckets": 15}
SMALLER = 4  # growth is judged against a file this many times smaller
NOISE = 1.15  # one timing of the same work differs from the next by about this much

configs_option = click.option(
    "--config", "configs", multiple=True, type=click.Choice(list(REAL_ROWS)), default=list(REAL_ROWS)
)


def warmed(config: str, rows: int) -> Path:
    """The input, read once so that the first contestant does not pay for the disk."""
    path = synthetic(config, rows)
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def read(way: str, path: Path, rows: int, python: object = sys.executable) -> tuple[float, Measured]:
    """The seconds inside the process, and the whole process."""
    with scratch() as cache:
        extra = [cache] if way in ("ours", "row-by-row") else []
        run = measure([python, ROOT / "benchmarks/reading_peers.py", way, path, *extra])
    answer = json.loads(run.stdout)
    if answer["rows"] != rows:
        sys.exit(f"{way} read {answer['rows']:,} rows of {rows:,}")
    return answer["seconds"], run


def analysis(cache: str, *arguments: object) -> Measured:
    return measure([sys.executable, "-m", "analysis", *arguments], env={"DATASYS_TRACE_CACHE": cache})


def summary(path: Path, rows: int, cache: str, *options: object) -> Measured:
    run = analysis(cache, "summary", path, "--json", *options)
    if (counted := json.loads(run.stdout)["rows"]["read"]) != rows:
        sys.exit(f"summary read {counted:,} rows of {rows:,}")
    return run


def begin(title: str) -> Results:
    results = Results(f"{title}, on synthetic files")
    results.show("versions", ", ".join(f"{n} {version(n)}" for n in ("datasets", "pandas", "polars")))
    with scratch() as cache:  # compiles the bytecode and the kernels, which happens once
        analysis(cache, "summary", synthetic("qwen3-32b-buckets", 40_000))
    return results


def heading(config: str, rows: int, path: Path) -> None:
    print(f"{config}: {rows:,} rows, {path.stat().st_size / 1e9:.2f} GB", flush=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rows", default=2_000_000, show_default=True)
@configs_option
def speed(rows: int, configs: tuple[str, ...]) -> None:
    results = begin("Loading and summarising")
    for config in configs:
        path = warmed(config, rows)
        heading(config, rows, path)
        seconds = {}
        for way, label in (
            ("ours", "load_dataset"),
            ("row-by-row", "a row-by-row builder"),
            ("pandas", "pandas in chunks"),
        ):
            seconds[way], run = read(way, path, rows)
            results.show(label, f"{seconds[way]:.2f} s (whole process {run})")
        pairs = []
        for _ in range(3):  # these runs are short, so one stall of the machine would decide a ratio
            with scratch() as cache:
                pairs.append((summary(path, rows, cache), summary(path, rows, cache)))
            results.show("first and second summary, whole processes", "; ".join(map(str, pairs[-1])))
        first_s, second_s = (median(run.wall_s for run in runs) for runs in zip(*pairs, strict=True))
        results.at_least(
            f"{config}: row-by-row / load_dataset",
            seconds["row-by-row"] / seconds["ours"],
            LOAD_TARGETS[config],
        )
        results.at_least(f"{config}: pandas / median first summary", seconds["pandas"] / first_s, 6)
        results.at_least(f"{config}: pandas / median second summary", seconds["pandas"] / second_s, 15)
    results.finish()


@main.command()
@click.option("--rows", type=int, help="By default 8 million of the trace, and 4 million of buckets.")
@configs_option
def cores(rows: int | None, configs: tuple[str, ...]) -> None:
    results, most = begin("Every core"), pl.thread_pool_size()
    for config in configs:
        count = rows or LARGER_ROWS[config]
        path = warmed(config, count)
        heading(config, count, path)
        answers = set()
        for jobs in sorted({most, *(1 << power for power in range(most.bit_length()))}):
            with scratch() as cache:
                first = summary(path, count, cache, "--jobs", jobs)
            answers.add(first.stdout)
            results.show(f"first summary, --jobs {jobs}", first)
        results.check(f"{config}: every --jobs gives one summary", len(answers) == 1)
        results.show("load_dataset", f"{read('ours', path, count)[0]:.2f} s")
        pandas_s, _ = read("pandas", path, count)
        results.show("pandas in chunks", f"{pandas_s:.2f} s")
        results.at_least(
            f"{config}: pandas / first summary", pandas_s / first.wall_s, 20 if most >= 16 else 6
        )
    results.finish()


@main.command("real-size")
@click.option("--scale", default=1.0, show_default=True, help="The share of the real row counts.")
@configs_option
def real_size(scale: float, configs: tuple[str, ...]) -> None:
    results = begin("The real files' sizes")
    for config in configs:
        whole = round(REAL_ROWS[config] * scale)
        per_row: dict[str, list[float]] = {"load_dataset": [], "first summary": []}
        for rows in (whole // SMALLER, whole):
            path = warmed(config, rows)
            heading(config, rows, path)
            load_s, load = read("ours", path, rows)
            with scratch() as cache:
                first = summary(path, rows, cache)
            runs = {"load_dataset": load, "first summary": first}
            for (label, run), seconds in zip(runs.items(), (load_s, first.wall_s), strict=True):
                results.show(f"{label}, whole process", run)
                per_row[label].append(seconds / rows)
        for label, (small, large) in per_row.items():
            results.at_most(f"{config}: {label}, peak memory", runs[label].peak_gb, 4, " GB")
            results.at_most(f"{config}: {label}, time a row, large / small", large / small, NOISE)
        if config == "trace":
            _report(results, path, whole)
    results.finish()


def _report(results: Results, path: Path, rows: int) -> None:
    with scratch() as cache:
        page = Path(cache) / "report.html"
        run = analysis(cache, "report", path, "-o", page)
        size_mb = page.stat().st_size / 1e6
    pandas_s, _ = read("pandas", path, rows)
    results.show("report from an empty cache, whole process", run)
    results.show("pandas in chunks", f"{pandas_s:.2f} s")
    results.at_most("report, peak memory", run.peak_gb, 6, " GB")
    results.at_least("pandas / report", pandas_s / run.wall_s, 1)
    results.at_most("report, page size", size_mb, 5, " MB")


@main.command()
@click.option("--rows", default=500_000, show_default=True)
@configs_option
def engines(rows: int, configs: tuple[str, ...]) -> None:
    results = begin("JSON parsers")
    duckdb = peer("duckdb", "duckdb", "pyarrow") / "python"
    for config in configs:
        path = warmed(config, rows)
        heading(config, rows, path)
        for way, label in (
            ("json", "json.loads, nothing kept"),
            ("msgspec", "msgspec structs to Arrow, parameters unparsed"),
            ("pyarrow", "pyarrow, declared schema, parameters left out"),
            ("polars", "polars, declared schema, parameters as text"),
            ("duckdb", "DuckDB, declared schema, parameters unparsed"),
            ("traceio", "traceio, every value checked and coerced"),
        ):
            seconds, run = read(way, path, rows, duckdb if way == "duckdb" else sys.executable)
            results.show(label, f"{seconds:.2f} s (whole process {run})")


if __name__ == "__main__":
    main()
