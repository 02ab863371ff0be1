"""The one table that every format becomes, and the record of how its rows were counted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from traceio.common import cache
from traceio.common.display import mask_model, printable
from traceio.common.durations import Seconds, duration_given, with_unit
from traceio.common.errors import TraceError
from traceio.common.notebook import facts_table
from traceio.formats.table import SourceFormat
from traceio.values import coerce

if TYPE_CHECKING:
    import pandas as pd

    from traceio.reshaping.rows import Requests

_BATCH_ROWS = 20_000
_STRETCH_ROWS = 400_000
DATED_FROM_NS = 315_532_800 * 10**9  # 1980: no calendar of LLM requests starts earlier

# Unknown values are null. A column that the format lacks is all null.
SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "source_row": pl.Int64(),  # position among the source's rows, from 0, counted on across files
        "source_file": pl.Int32(),  # which of several files, from 0
        "arrival": pl.Datetime("ns", "UTC"),
        "latency_s": pl.Float64(),
        "model": pl.String(),
        "ok": pl.Boolean(),
        "input_tokens": pl.Int64(),
        "output_tokens": pl.Int64(),
        "token_count": pl.Int64(),
        "block_ids": pl.List(pl.Int64()),
        "reused_buckets": pl.Int64(),  # the publisher's own prefix reuse, in the SwissAI reuse files
        "temperature": pl.Float64(),
        "top_p": pl.Float64(),
        "frequency_penalty": pl.Float64(),
        "presence_penalty": pl.Float64(),
        "seed": pl.Int64(),
        "max_tokens": pl.Int64(),
        "body": pl.String(),  # the request as JSON text, where a row holds `messages` or `prompt`
        "id_scope": pl.Int64(),  # where block ids match: see `traceio.scopes`
        "session": pl.String(),  # a label: it orders nothing by itself
        "after": pl.List(pl.String()),  # ids of the requests whose end this waited for: see `traceio.links`
        "think_s": pl.Float64(),  # from the last of those ends to this arrival
        "ttft_s": pl.Float64(),
        "cached_tokens": pl.Int64(),  # as the traced server gave them; `input_tokens` includes them
        "user": pl.String(),  # masked where it looks like a key
        "source_format": pl.Categorical(),  # the trace's `SourceFormat`, by which a frame reads back alike
    }
)
ROW_COLUMNS = SCHEMA.names()[:-1]  # those that differ from row to row


class Condition(StrEnum):
    MODEL = "model"
    STATUS = "status"
    SINCE = "since"
    UNTIL = "until"
    SAMPLE = "sample"
    OTHER = "other"  # whatever the maker of a `Trace` did by hand

    @classmethod
    def of_phrase(cls, phrase: str) -> Condition:
        """For a selection that comes as phrases alone."""
        return next((kind for kind in cls if phrase.startswith(f"{kind} ")), cls.OTHER)


@dataclass(frozen=True)
class Quality:
    """What reading found in the whole source. `read = used + duplicates + skipped`."""

    read: int
    used: int
    duplicates: int = 0
    skip_reasons: dict[str, int] = field(default_factory=dict)
    bad_rows: list[str] = field(default_factory=list)  # the first 100 that `skip_bad` left out, and why
    out_of_order: int = 0  # rows that arrive before the row above them
    duplicates_that_differ: int = 0  # same id and arrival as an earlier row, but some other field differs
    ids_at_other_times: int = 0  # rows with an earlier row's id and their own arrival; these are used
    time_spellings: dict[str, dict[str, int]] = field(default_factory=dict)  # role -> spelling -> rows
    unknown: dict[str, int] = field(default_factory=dict)  # column of the format -> rows with no value
    coerced: dict[str, dict[str, int]] = field(default_factory=dict)  # column -> what was done -> rows
    own_ids: int = 0  # rows whose id is the source's; the others' is their `source_row`
    stray_times: int = 0  # rows before 1980 among dated ones, or dated rows on a relative clock
    no_requests: dict[str, int] = field(default_factory=dict)  # the `skip_reasons` that are no faults
    notes: list[str] = field(default_factory=list)  # what every read tells the user
    # "used": role -> the column behind it; "unread": the other columns. Empty in older converted files.
    columns: dict[str, Any] = field(default_factory=lambda: {"used": {}, "unread": []})

    @property
    def skipped(self) -> int:
        return sum(self.skip_reasons.values())


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Requests in arrival order, ties in file order."""

    requests: pl.LazyFrame
    quality: Quality
    name: str = "trace"
    format: str = "table"
    block_size: int | None = None  # None where the trace has no block ids
    relative_clock: bool = False  # arrivals count from the epoch, so dates and weekdays mean nothing
    timed: bool = True  # false for prompts that come with no times; every arrival is then the epoch
    synthetic: bool = False
    records_failures: bool = True  # false where the source has no status, so that every `ok` is true
    selection: tuple[str, ...] = ()  # a phrase for each condition that `select` applied
    fingerprint: str = ""  # changes with the source's content, the read options and the selection
    _stored: pl.LazyFrame | None = None  # the same rows with their raw parameters, and any duplicates
    selected_by: frozenset[Condition] = frozenset()  # the kinds of condition in `selection`
    files: tuple[Path, ...] = ()  # what was read, which no writer may replace
    _selected_from: tuple[pl.LazyFrame, pl.LazyFrame] | None = None  # what `select` gave, and from what
    kept: tuple[str, ...] = ()  # further columns of `requests`, as text: see `keep_columns`
    derived: tuple[str, ...] = ()  # for what `reshape` or `mix` made: its source, then each change

    def __post_init__(self) -> None:
        present = self.requests.collect_schema()
        known = {
            "source_format": str(
                SourceFormat(
                    self.format, self.block_size, self.timed, self.records_failures, bool(self.derived)
                )
            )
        }
        if missing := {
            name: pl.lit(known.get(name), dtype)
            for name, dtype in {**SCHEMA, **dict.fromkeys(self.kept, pl.String())}.items()
            if name not in present
        }:
            object.__setattr__(self, "requests", self.requests.with_columns(**missing))
        if not (self.selection and self.selected_by):  # a file or a caller may give only the phrases
            object.__setattr__(self, "selected_by", frozenset(map(Condition.of_phrase, self.selection)))

    @cached_property
    def num_requests(self) -> int:
        return self.requests.select(pl.len()).collect().item()

    @property
    def left_out(self) -> int:
        """How many of the source's used rows the selection left out."""
        return self.quality.used - self.num_requests

    @property
    def _unselected(self) -> pl.LazyFrame:
        """The requests before any `select`, unless they have been replaced since."""
        selected, source = self._selected_from or (self.requests, self.requests)
        return source if selected is self.requests else self.requests

    def select(
        self,
        *,
        model: str | Iterable[str] | None = None,
        status: str | None = None,
        since: str | float | date | timedelta | None = None,
        until: str | float | date | timedelta | None = None,
        sample: float | None = None,
        seed: int = 0,
    ) -> Trace:
        """The requests that meet every condition given.

        Args:
            model: An exact name, or several.
            status: "ok" or "failed".
            since: The first instant kept: an ISO time, or on a relative clock seconds, or such as `10m`.
            until: The first instant left out.
            sample: A share up to 1, or a number of requests, drawn last. Sessions stay whole, and
                shared prefixes together.
            seed: Decides the sample.
        """
        trace, arrival = self, pl.col("arrival")
        if model is not None:
            names = sorted({model} if isinstance(model, str) else set(model))
            shown = " or ".join(map(self._shown_model, names))
            trace = trace._narrowed(Condition.MODEL, shown, names, pl.col("model").is_in(names))
        if status is not None:
            if status not in ("ok", "failed"):
                raise TraceError(f"Unknown status {status!r}. Choose ok or failed.")
            trace = trace._narrowed(Condition.STATUS, status, status, pl.col("ok") == (status == "ok"))
        start, end = trace._instant("since", since), trace._instant("until", until)
        if start is not None and end is not None and start >= end:
            raise TraceError(f"The window is empty: since {since} is not before until {until}.")
        if start is not None:
            trace = trace._narrowed(Condition.SINCE, since, ("since", start), arrival >= _time(start))
        if end is not None:
            trace = trace._narrowed(Condition.UNTIL, until, ("until", end), arrival < _time(end))
        return trace if sample is None else trace._sampled(sample, seed)

    def _narrowed(self, kind: Condition, shown: object, key: object, keep: pl.Expr) -> Trace:
        """`key` goes into the fingerprint, by which a stored run knows its trace."""
        requests = self.requests.filter(keep)
        return replace(
            self,
            requests=requests,
            selection=(*self.selection, f"{kind} {shown}"),
            selected_by=self.selected_by | {kind},
            fingerprint=cache.digest(self.fingerprint, key),
            _stored=None if self._stored is None else self._stored.filter(keep),
            _selected_from=(requests, self._unselected),
        )

    def _instant(self, name: str, value: object) -> int | None:
        if value is None:
            return None
        if not self.timed:
            raise TraceError(f"{self.name} has no times, so `{name}` cannot select from it.")
        if isinstance(value, timedelta):
            value = value.total_seconds()
        elif self.relative_clock and (seconds := with_unit(str(value))) is not None:
            value = seconds
        in_seconds, relative = coerce.number(str(value)) is not None, self.relative_clock
        if in_seconds != relative and not (relative and isinstance(value, date)):
            wanted = (
                "seconds, such as 600 or 10m" if relative else "an ISO time, such as 2025-08-01T12:00:00Z"
            )
            raise TraceError(f"{name} {value!r}: {self.name} has {self.describe_span()}. Give {wanted}.")
        try:
            ns = coerce.elapsed_ns(str(value), "s", ".") if in_seconds else coerce.instant_ns(str(value))
        except coerce.BadValue as error:
            raise TraceError(f"{name} {value!r} {error.problem}.") from None  # its remedy is a read option
        if ns is None:
            raise TraceError(f"{name} {value!r} is not a time.")
        return ns

    def _sampled(self, sample: float, seed: int) -> Trace:
        from traceio.sampling import sampled_rows, sessions_of

        def id_lists() -> Iterator[pl.Series]:
            return (batch["block_ids"] for batch in self.batches(["block_ids"]))

        rows = self.requests.select("source_row").collect()["source_row"].to_numpy()
        sessions, lists = sessions_of(self.requests, self.format), id_lists if self.block_size else None
        drawn = pl.Series(sampled_rows(rows, lists, sample, seed, sessions)).implode()
        shown, key = f"{sample:.12g} with seed {seed}", (float(sample), int(seed))
        shown += "" if sessions is None else ", in whole sessions"
        trace = self._narrowed(Condition.SAMPLE, shown, key, pl.col("source_row").is_in(drawn))
        if self._stored is None or "copy_of" not in self._stored.collect_schema():
            return trace
        # A duplicate goes where the row that it repeats goes.
        return replace(trace, _stored=self._stored.filter(pl.coalesce("copy_of", "source_row").is_in(drawn)))

    def reshape(
        self,
        *,
        users: float = 1,
        speed: float = 1,
        prompts: float = 1,
        outputs: float = 1,
        prefixes: float = 1,
        min_input: int | None = None,
        max_input: int | None = None,
        min_output: int | None = None,
        max_output: int | None = None,
        common: int | None = None,
        shift_s: Seconds | None = None,
        seed: int = 0,
    ) -> Trace:
        """A derived workload. Lengths are scaled first, then limited, and then come users and speed.

        Args:
            users: Times the sessions. New ones are shifted in time, and share only the common prefixes.
            speed: Divides all gaps and think times.
            prompts: Times the length of every prompt, its shared part included.
            outputs: Times the length of every output.
            prefixes: Times the length of the common prefixes. The prompts grow by the difference.
            min_input, max_input, min_output, max_output: Drop each session with a request outside them.
            common: How many sessions make a prefix common. The default is 2, or 10 with no session labels.
            shift_s: The most that new users move. The default is 30 minutes, or a quarter of a short trace.
            seed: Decides the shifts, and who is drawn for a fraction of `users`.
        """
        from traceio.reshaping.changes import Changes

        limits = min_input, max_input, min_output, max_output
        shift = duration_given(shift_s, "shift_s")
        changes = Changes(users, speed, prompts, outputs, prefixes, *limits, common, shift, seed)
        changed = changes.apply(self._to_reshape())
        return self._derive(changed, self.quality.notes) if changed else self

    def mix(self, *others: Trace) -> Trace:
        """These traces as one that starts when this one does. They share no prefix and no session.

        The kept column `part` names each request's trace.
        """
        from traceio.reshaping.mixing import mixed

        parts = [self, *others]
        if not others or not all(isinstance(other, Trace) for other in others):
            raise TraceError("mix takes one or more traces, as in a.mix(traceio.read(source)).")
        return self._derive(
            mixed([part._to_reshape() for part in parts]),
            [text for part in parts for text in part.quality.notes],
            synthetic=any(part.synthetic for part in parts),
            records_failures=any(part.records_failures for part in parts),
            files=tuple(file for part in parts for file in part.files),
            kept=tuple(dict.fromkeys([*(name for part in parts for name in part.kept), "part"])),
        )

    def _to_reshape(self) -> Requests:
        from traceio.reshaping.rows import Requests

        if not self.num_requests:
            raise TraceError(f"{self.name} has no request to derive a trace from. Widen the selection.")
        rows = self.requests.select(*ROW_COLUMNS, *self.kept)
        return Requests(
            rows,
            self.name,
            self.format,
            self.block_size,
            self.timed,
            self.fingerprint,
            self.derived,
            self.selection,
        )

    def _derive(self, new: Requests, notes: Sequence[str], **facts: Any) -> Trace:
        """The new rows are a whole source of their own."""
        rows = new.rows.with_columns(
            source_row=pl.int_range(pl.len()), reused_buckets=pl.lit(None, pl.Int64)
        ).collect()
        unknown = {name: rows[name].null_count() for name in self.quality.unknown if name in rows}
        return replace(
            self,
            requests=rows.lazy(),
            quality=Quality(
                len(rows), len(rows), unknown=unknown, own_ids=len(rows), notes=list(dict.fromkeys(notes))
            ),
            selection=(),
            selected_by=frozenset(),
            name=new.name,
            format=new.format,
            block_size=new.block_size,
            fingerprint=new.fingerprint,
            derived=new.derived,
            _stored=None,
            _selected_from=None,
            **facts,
        )

    def with_duplicates(self) -> Trace | None:
        """The same selection with the twice-exported rows kept. None where a converted file lacks them."""
        if not self.quality.duplicates:
            return self
        if self._stored is None or "copy_of" not in self._stored.collect_schema():
            return None
        return replace(
            self,
            requests=self._stored.select(*ROW_COLUMNS, *self.kept),
            quality=replace(self.quality, used=self.quality.used + self.quality.duplicates, duplicates=0),
            fingerprint=cache.digest(self.fingerprint, "duplicates"),
        )

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """The requests in order, a part at a time, for work that should not hold all block ids at once."""
        # Polars fetches as far ahead as a query reaches, so each query covers only a stretch of time.
        arrival = pl.col("arrival")
        starts = self.requests.select(arrival.gather_every(_STRETCH_ROWS).unique().sort()).collect()
        cuts = map(_time, starts["arrival"].to_physical()[1:])
        for start, end in itertools.pairwise([None, *cuts, None]):
            rows = self.requests if start is None else self.requests.filter(arrival >= start)
            rows = rows if end is None else rows.filter(arrival < end)
            yield from filter(len, rows.select(columns or pl.all()).collect_batches(chunk_size=_BATCH_ROWS))

    def to_pandas(self) -> pd.DataFrame:
        """The requests as a pandas frame. Whole numbers stay whole where some are unknown."""
        import pandas as pd
        import pyarrow as pa

        whole = {pa.int64(): pd.Int64Dtype()}
        return self.requests.collect().to_pandas(types_mapper=whole.get)

    def describe_span(self) -> str:
        """When the requests arrive, in words."""
        ns = pl.col("arrival").to_physical()
        first, last = self.requests.select(first=ns.min(), last=ns.max()).collect().row(0)
        if not self.timed or first is None:
            return "no times"
        if self.relative_clock:
            return f"a relative clock from {first / 1e9:.12g} s to {last / 1e9:.12g} s"
        times = pl.Series([first, last]).cast(pl.Datetime("ns")).dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")
        return f"arrivals from {times[0]} to {times[1]}"

    def __repr__(self) -> str:
        marks = [self.format, f"{self.num_requests:,} requests"]
        if self.synthetic:
            marks.append("synthetic")
        if self.derived:
            marks.append(f"derived {'; '.join(self.derived)}")
        marks += self.selection
        return printable(f"<Trace {self.name}: {', '.join(marks)}>")

    def _shown_model(self, name: str | None) -> str:
        from traceio.formats.known import FORMATS

        return mask_model(name, self.format in FORMATS and FORMATS[self.format].models_are_ids)

    def _by_model(self) -> pl.DataFrame:
        """Each model's requests, as `len`, and how many of them `failed`."""
        counts = self.requests.group_by("model").agg(pl.len(), failed=(~pl.col("ok")).sum())
        return counts.cast({"len": pl.Int64, "failed": pl.Int64}).collect()

    def _repr_html_(self) -> str:
        quality = self.quality
        models = self._by_model()
        named = models.drop_nulls("model").sort(["len", "model"], descending=[True, False])
        busiest = [
            f"{self._shown_model(name)[:80]} ({count:,})" for name, count, _ in named.head(5).iter_rows()
        ]
        facts = {
            "Format": self.format + (", synthetic data" if self.synthetic else ""),
            "Derived": "; ".join(self.derived),
            "Requests": f"{self.num_requests:,}, of which {models['failed'].sum():,} failed",
            "Time": self.describe_span(),
            "Models": ", ".join(busiest) + (f" and {len(named) - 5:,} more" if len(named) > 5 else ""),
            "Block size": f"{self.block_size} tokens" if self.block_size else "",
            "Rows": f"{quality.read:,} read = {quality.used:,} used + {quality.duplicates:,} duplicates + "
            f"{quality.skipped:,} skipped",
            "Selection": f"{', '.join(self.selection)}: {self.left_out:,} left out" if self.selection else "",
        }
        return facts_table(self.name, facts)


def clock(arrivals: pl.LazyFrame) -> tuple[bool, int]:
    """Whether most arrivals count from a start, and how many are of the other kind."""
    is_early = pl.col("arrival").to_physical() < DATED_FROM_NS
    early, dated = arrivals.select(early=is_early.sum(), dated=(~is_early).sum()).collect().row(0)
    return early > dated, min(early, dated)


def _time(ns: int) -> pl.Expr:
    return pl.lit(ns, pl.Int64).cast(SCHEMA["arrival"])
