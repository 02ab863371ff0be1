"""The sessions that the chosen rows belong to, with the rows and links that the choice left out."""

from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.planning.settings import Settings
from traceio import links
from traceio.common.errors import TraceError
from traceio.formats.known import FORMATS
from traceio.trace import Trace

Places = NDArray[np.int64]

_REMEDY = "Mend the trace, or ignore its links with --turns clock."
_NAMED = 8  # requests of a circle


def turns_wait(trace: Trace, settings: Settings) -> bool:
    if settings.turns is not None or settings.session_rate is not None:
        return settings.turns != "clock"
    format = FORMATS.get(trace.format)
    return (format is None or format.turns_wait) and links.any_row(trace.requests, links.LINKED)


def common_clock(trace: Trace) -> bool:
    format = FORMATS.get(trace.format)
    return trace.timed and (format is None or format.common_clock)


def without_waits(trace: Trace, settings: Settings) -> Settings:
    """For the in-process engine."""
    if settings.turns == "wait" or settings.session_rate is not None:
        raise TraceError("--turns wait and --session-rate need a server: --engine offline runs in batches.")
    return replace(settings, turns="clock") if turns_wait(trace, settings) else settings


@dataclass(frozen=True, eq=False)
class SessionRows:
    """A place is an index into `rows`, which are in the trace's order."""

    rows: pl.DataFrame  # source_row, number (of the session), think_s and links (how many ids it names)
    waits: Places | None  # two arrays: who waits, and for whom. None where the links are ignored
    chosen: Places

    @classmethod
    def linked(cls, trace: Trace) -> Self:
        """All of the source, with nothing chosen yet."""
        source = trace._unselected
        return cls._of(source, links.wait_places(source))

    @classmethod
    def labelled(cls, trace: Trace, chosen: pl.Series) -> Self | None:
        """By their labels alone. None where the chosen rows have neither labels nor links."""
        label, is_chosen = pl.col("session"), pl.col("source_row").is_in(chosen.implode())
        if not links.any_row(trace.requests, links.IN_SESSION):
            return None
        labels = trace.requests.filter(is_chosen).select(label.drop_nulls().unique()).collect().to_series()
        sessions = cls._of(trace._unselected.filter(is_chosen | label.is_in(labels.implode())), None)
        return sessions.around(trace, chosen)

    @classmethod
    def _of(cls, requests: pl.LazyFrame, waits: Places | None) -> Self:
        named = pl.col("after").list.n_unique().fill_null(0)
        rows = requests.select("source_row", "think_s", links=named).collect(engine="streaming")
        numbers = pl.Series(links.session_numbers(requests, waits), dtype=pl.Int32)
        return cls(rows.with_columns(number=numbers), waits, np.zeros(0, np.int64))

    def places(self, source_rows: pl.Series) -> Places:
        """Of rows that are in the trace's order."""
        return np.flatnonzero(self.rows["source_row"].is_in(source_rows.implode()).to_numpy())

    def around(self, trace: Trace, chosen: pl.Series) -> Self:
        """Only the sessions of these rows. Links that cannot be followed are refused."""
        numbers, places = self.rows["number"].to_numpy(), self.places(chosen)
        kept = np.isin(numbers, numbers[places])
        moved = np.cumsum(kept) - 1
        waits = None if self.waits is None else moved[self.waits[:, kept[self.waits[0]]]]
        sessions = replace(self, rows=self.rows.filter(kept), waits=waits, chosen=moved[places])
        if waits is not None:
            _refuse_unknown(trace, sessions, waits)
            _refuse_circles(trace, sessions.rows, waits)
        return sessions

    def columns(self) -> pl.DataFrame:
        """For each chosen row, its session from 0 and its turn from 1. Unsent rows count as turns too."""
        number = pl.col("number")
        return self.rows.select(
            session_number=number.rank("dense").cast(pl.Int32) - 1,
            turn=number.cum_count().over(number).cast(pl.Int32),
        )[self.chosen]


def _ids(trace: Trace, source_rows: pl.Series) -> dict[int, str]:
    rows = trace._unselected.filter(pl.col("source_row").is_in(source_rows.implode()))
    return dict(rows.select("source_row", "id").collect().rows())


def _refuse_unknown(trace: Trace, sessions: SessionRows, waits: Places) -> None:
    rows, source = sessions.rows, trace._unselected
    found = np.bincount(waits[0], minlength=len(rows))
    lacking = sessions.chosen[(found < rows["links"].to_numpy())[sessions.chosen]]
    if not len(lacking):
        return
    quality = trace.quality
    lost_rows = (
        quality.skipped > sum(quality.no_requests.values())
        or source.select(pl.len()).collect().item() < quality.used
    )
    if lost_rows:  # by --skip-bad, or by a selection that was stored
        return
    row = rows["source_row"][int(lacking[0])]
    id, after = source.filter(pl.col("source_row") == row).select("id", "after").collect().row(0)
    known = set(_ids(trace, rows["source_row"].gather(waits[1, waits[0] == lacking[0]])).values())
    missing = next(name for name in after if name not in known)
    whom = "itself, which is a circle" if missing == id else f"{missing!r:.80}, an unknown id"
    others = f" {len(lacking):,} requests have such a link." if len(lacking) > 1 else ""
    raise TraceError(f"{trace.name}, row {row + 1}: request {id!r:.80} waits for {whom}.{others} {_REMEDY}")


def _refuse_circles(trace: Trace, rows: pl.DataFrame, waits: Places) -> None:
    """A circle needs a link to a later row, so few sessions have to be searched."""
    numbers = rows["number"].to_numpy()[waits[0]]
    graph: TopologicalSorter[int] = TopologicalSorter()
    for waiter, awaited in waits[:, np.isin(numbers, numbers[waits[0] < waits[1]])].T.tolist():
        graph.add(waiter, awaited)
    try:
        graph.prepare()
    except CycleError as error:
        circle = rows["source_row"].gather(error.args[1][::-1])
        ids = _ids(trace, circle)
        names = " waits for ".join(f"{ids[row]!r:.80}" for row in circle[:_NAMED])
        raise TraceError(
            f"{trace.name}, row {circle[0] + 1}: {len(circle) - 1:,} requests wait for each other in a "
            f"circle: {names}{' ...' if len(circle) > _NAMED else '.'} {_REMEDY}"
        ) from None
