"""`python -m replay.compare`: stored runs side by side."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import msgspec
import polars as pl

from analysis.pages.page import Element, Figure, Section, Titled, write_page
from replay.planning.options import goodput_option
from replay.report.side_by_side import side_by_side
from replay.report.terminal import error_note, error_table, wrapped
from replay.results.errors import TIMES, doubts, errors_of, paired
from replay.results.rates import offered, with_goodput
from replay.store.folder import FILES, Run, as_text, dotted, load, scan, settings_of, summary_of
from replay.store.summary import Errors, caveats
from traceio.cli.commandline import print_json, run_command
from traceio.common.display import print_table, printable
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.common.words import capital

FORMAT_VERSION = 1

_LABELS = ("metric", "name")
_RATES = ("requests", "input_tokens", "output_tokens")
_METRICS = (  # paths in summary.json, but for the offered rates
    *("requests.ok", "requests.failed", "requests.skipped", "duration_s"),
    *(f"{kind}.{name}_per_s" for kind in ("offered", "throughput", "steady") for name in _RATES),
    *("goodput.requests_per_s", "goodput.share"),
    *(f"{name}.{point}" for name in TIMES for point in ("mean", "p50", "p90", "p99")),
    *("gap_ms.p50", "gap_ms.p99", "lag_ms.p99", "cache.predicted_hit_rate", "cache.real_hit_rate"),
    *("metrics.preemptions", "simulation.preemptions"),
)
_INCIDENTAL = ("trace.fingerprint", "settings.cache_salt")  # the notes speak for the first
_DIFFERENT_WORK = (
    "The runs did not complete the same requests at the same lengths, so their figures are over "
    "different work. A run that fails or skips its slowest requests looks faster."
)


@dataclass(frozen=True, eq=False)
class Comparison:
    """`metrics` and `settings` have a column for each run, and `settings` holds only those that differ.

    Each later run also has a column of its change from the first, in percent. `paired` has, for each
    simulated run, its requests beside those of the first real run, with their errors.
    """

    runs: dict[str, Run]
    metrics: pl.DataFrame
    settings: pl.DataFrame
    notes: list[str]
    paired: dict[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def _errors(self) -> dict[str, Errors]:
        return {name: errors_of(pairs) for name, pairs in self.paired.items()}

    @property
    def _table(self) -> pl.DataFrame:
        return side_by_side(self.metrics, {name: summary_of(run) for name, run in self.runs.items()})

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        settings = [settings_of(run) for run in self.runs.values()]
        metrics = {
            metric: {"values": row[: len(settings)], "change_percent": [None, *row[len(settings) :]]}
            for metric, *row in self.metrics.iter_rows()
        }
        return {
            "format_version": FORMAT_VERSION,
            "runs": [str(run.path) for run in self.runs.values()],
            "simulated": [summary_of(run).simulated for run in self.runs.values()],
            "metrics": metrics,
            "errors": [msgspec.to_builtins(self._errors.get(name)) for name in self.runs],
            "settings": {name: [one.get(name) for one in settings] for name in self.settings["name"]},
            "notes": self.notes,
        }

    def write_html(self, path: str | os.PathLike[str]) -> Path:
        """One self-contained page, with the runs' distributions drawn over each other."""
        from replay.report.page import against, finish_figures
        from replay.report.plots import cdfs

        refuse_source([run.path / name for run in self.runs.values() for name in FILES], path)
        caveat = caveats(*map(summary_of, self.runs.values()))
        figures: list[Element] = []
        for column, title in TIMES.items():
            series = {name: (scan(run), column) for name, run in self.runs.items()}
            if ax := cdfs(series, capital(title), "Milliseconds"):
                figures.append(Figure(ax, column))
        unlike = [text for text in self.notes if text == _DIFFERENT_WORK]  # it comes before any figure
        notes = [text for text in self.notes if text != _DIFFERENT_WORK]
        parts: dict[str, Sequence[Element]] = {
            "Results": [*unlike, Titled(self._table, "", _changes(self.runs), folded=False, figures=True)],
            "Notes": [notes] if notes else [],
            "Distributions": figures,
            **{
                f"Each request: {name} against {_first_real(self.runs)}": list(against(pairs))
                for name, pairs in self.paired.items()
            },
            "Settings that differ": [self.settings] if len(self.settings) else ["None."],
        }
        sections = [Section(title, blocks) for title, blocks in parts.items() if blocks]
        finish_figures(sections, caveat.strip(" ()"))
        return write_page(Path(path), f"Runs compared{caveat}", sections)


def compare_runs(*runs: Run | str | os.PathLike[str], goodput: dict[str, float] | None = None) -> Comparison:
    """Set two or more runs, or run folders, side by side. The first is the baseline.

    `goodput`, such as `{"ttft_ms": 500}`, judges every run by these limits, in place of its own.
    """
    if len(runs) < 2:
        raise TraceError("Give at least two run folders to compare.")
    named = _named([run if isinstance(run, Run) else load(run) for run in runs])
    try:
        if goodput is not None:
            named = {name: with_goodput(run, goodput) for name, run in named.items()}
        notes, pairs = list(_notes(named)), {}
        real = _first_real(named)
        for name, run in named.items():
            if real and summary_of(run).simulated:
                pairs[name] = paired(named[real], run)
                notes += [f"{name}: {text}" for text in doubts(named[real], run, pairs[name])]
    except (OSError, pl.exceptions.PolarsError) as error:
        folders = ", ".join(str(run.path) for run in named.values())
        raise TraceError(f"One of {folders} is not a whole run folder ({error!r}).") from None
    return Comparison(
        named, _metrics(named), _settings(named), notes, {n: p for n, p in pairs.items() if len(p)}
    )


def _changes(runs: dict[str, Run]) -> str:
    return f"Changes are from {next(iter(runs))}. A dash is a figure that the run lacks."


def _first_real(runs: dict[str, Run]) -> str | None:
    return next((name for name, run in runs.items() if not summary_of(run).simulated), None)


def _named(runs: list[Run]) -> dict[str, Run]:
    """By folder name, or by whole path or position where names would clash."""
    marks = [" (simulated)" if summary_of(run).simulated else "" for run in runs]
    paths = [str(run.path) for run in runs]
    numbered = [f"{number}: {path}" for number, path in enumerate(paths, 1)]
    for names in ([run.path.resolve().name for run in runs], paths, numbered):
        named = {name + mark: run for name, mark, run in zip(names, marks, runs, strict=True)}
        if len({*named, *_LABELS}) == len(runs) + len(_LABELS):
            break
    return named


def _metrics(runs: dict[str, Run]) -> pl.DataFrame:
    values = {}
    for name, run in runs.items():
        figures = run.summary | {"offered": msgspec.to_builtins(offered(summary_of(run).plan))}
        values[name] = list(map(dotted(figures).get, _METRICS))
    table = pl.DataFrame(
        [pl.Series("metric", _METRICS), *(pl.Series(*run, pl.Float64) for run in values.items())]
    )
    first, *others = runs
    old = table[first].replace(0, None)
    changes = ((100 * (table[name] / old - 1)).alias(f"{name} vs {first}, %") for name in others)
    return table.with_columns(changes).filter(pl.any_horizontal(pl.exclude("metric").is_not_null()))


def _settings(runs: dict[str, Run]) -> pl.DataFrame:
    settings = [settings_of(run) for run in runs.values()]
    names = dict.fromkeys(name for one in settings for name in one if name not in _INCIDENTAL)
    rows = [
        (name, *(as_text(one.get(name)) for one in settings))
        for name in names
        if any(_given(one.get(name)) != _given(settings[0].get(name)) for one in settings)
    ]
    return pl.DataFrame(rows, dict.fromkeys(["name", *runs], pl.String), orient="row")


def _given(value: object) -> object:
    """A list that a run was stored without is the same as an empty one."""
    return None if value == [] else value


def _work(run: Run) -> tuple[Any, ...]:
    """Equal for two runs in which the same rows succeeded with the same lengths."""
    done = scan(run).filter(pl.col("status") == "ok")
    rows = pl.struct("id", "sent_input", "requested_output").hash() % 2**32
    return done.select(pl.len(), rows.sum()).collect(engine="streaming").row(0)


def _notes(runs: dict[str, Run]) -> Iterator[str]:
    summaries = {name: summary_of(run) for name, run in runs.items()}
    if len({_work(run) for run in runs.values()}) > 1:
        yield _DIFFERENT_WORK
    limits = [summary.goodput.limits for summary in summaries.values() if summary.goodput]
    if any(other != limits[0] for other in limits):
        yield "The runs have different goodput limits, so their goodputs do not compare. Give --goodput."
    for text in dict.fromkeys(text for summary in summaries.values() for text in summary.notes):
        names = [name for name, summary in summaries.items() if text in summary.notes]
        yield text if len(names) == len(runs) else f"{', '.join(names)}: {text}"


@click.command("compare", no_args_is_help=True)
@click.argument("runs", metavar="RUN RUN...", nargs=-1)
@click.option("--out", "-o", metavar="FILE", help="Also write an HTML page with the distributions.")
@goodput_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(runs: tuple[str, ...], out: str | None, goodput: dict[str, float] | None, as_json: bool) -> None:
    """Set run folders side by side. The first is the baseline.

    A simulated run is also held against the first real one, request by request.
    """
    comparison = compare_runs(*runs, goodput=goodput)
    if out:
        comparison.write_html(out)
    if as_json:
        print_json(comparison.to_json())
        return
    caveat = caveats(*map(summary_of, comparison.runs.values()))
    print_table(comparison._table, f"Results{caveat}", figures=True)
    print(wrapped(printable(_changes(comparison.runs))), end="\n\n")
    for name, errors in comparison._errors.items():
        print_table(error_table(errors), f"Each request: {name} against {_first_real(comparison.runs)}")
        print(error_note(errors), end="\n\n")
    if len(comparison.settings):
        print_table(comparison.settings, "Settings that differ")
    for text in comparison.notes:
        print(wrapped(f"Note: {printable(text)}", subsequent_indent=" " * 6))


if __name__ == "__main__":
    run_command(main, prog_name="python -m replay.compare")
