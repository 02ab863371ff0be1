"""Choose, group and count the rows behind a table. Every analysis starts here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from numbers import Integral
from typing import Any

import polars as pl

from analysis.core import labels
from analysis.core.measures import ARRIVAL, NS, aggregate, count, partition, percentiles
from analysis.core.stream import Deferred, Keys, Stream, TooManyLines
from analysis.core.table import Table
from traceio.common.errors import TraceError
from traceio.common.words import derivation
from traceio.trace import Trace

By = str | Sequence[str] | None
Groups = Mapping[str, str | Sequence[str]]
Needs = Mapping[str, pl.Expr]  # the reason for leaving a row out -> the condition for keeping it
Tables = Mapping[str, Callable[["Rows"], Table]]

# Name -> seconds. On a real clock, weeks start on Monday and months are calendar months.
PERIODS = {
    "second": 1,
    "10 seconds": 10,
    "minute": 60,
    "10 minutes": 600,
    "hour": 3600,
    "6 hours": 21600,
    "day": 86400,
    "week": 604800,
    "month": 2592000,
}
BY_NAMES = ("model", "status", "period", *(name for name in PERIODS if " " not in name))
_MOST_PERIODS = 200

SUCCEEDED: Needs = {"failed": pl.col("ok")}
ENDED: Needs = {"no end time": pl.col("latency_s").is_not_null()}
INPUT: Needs = {"no input count": pl.col("input_tokens").is_not_null()}
OUTPUT: Needs = {"no output count": pl.col("output_tokens").is_not_null()}
COUNTED: Needs = {"no token counts": pl.coalesce("input_tokens", "output_tokens").is_not_null()}
SESSION: Needs = {"no session": pl.col("session").is_not_null()}
CACHED: Needs = {
    "no cached count": pl.col("cached_tokens").is_not_null(),
    **INPUT,
    "more cached than input": pl.col("cached_tokens") <= pl.col("input_tokens"),
}


def if_trace(holds: bool) -> pl.Expr:
    """A fact about the whole trace as a condition on each row, so that the rows can be counted."""
    return pl.col("arrival").is_not_null() & holds


@dataclass(frozen=True, eq=False)
class Rows:
    """A trace with its grouping. The key columns are `model`, `status`, `group`, `period` and labels."""

    trace: Trace
    stream: Stream
    series: tuple[str, ...] = ()  # the keys other than the period
    period: str = ""
    note: str = ""

    @classmethod
    def of(cls, trace: Trace, by: By = None, groups: Groups | None = None) -> Rows:
        if not isinstance(trace, Trace):
            raise TraceError(f"Expected a Trace, got {type(trace).__name__}. Use traceio.read(source) first.")
        names, known = keys_of(by), dict.fromkeys((*BY_NAMES, *labels.names(trace)))
        for name in names:
            if name not in known and name not in PERIODS:
                raise TraceError(
                    f"Cannot group by {name!r}. Choose from {', '.join(known)}. "
                    "For another column of the source, read it with --keep-column NAME."
                )
        labelled = [name for name in names if name in labels.names(trace)]
        periods = [name for name in names if name not in ("model", "status", *labelled)]
        series = tuple(labels.key_of(n) if n in labelled else n for n in names if n not in periods)
        if len(periods) > 1:
            raise TraceError(f"Cannot group by both {periods[0]} and {periods[1]}. Choose one period.")
        status = pl.when("ok").then(pl.lit("ok")).otherwise(pl.lit("failed"))
        stream, notes = Stream(trace), []
        for name in labelled:
            stream, note = labels.bounded(stream, name)
            notes.append(note)
        stream = stream.with_column("status", status) if "status" in series else stream
        rows = cls(trace, stream, series, note=" ".join(filter(None, notes)))
        if groups:
            rows = rows._in_groups(groups)
        return rows._in_periods(periods[0]) if periods else rows

    @property
    def keys(self) -> list[str]:
        return [*self.series, "period"] if self.period else list(self.series)

    @property
    def succeeded(self) -> Needs:
        """Statistics use successful requests, unless the point is to compare them with the failed."""
        return {} if "status" in self.series else SUCCEEDED

    @property
    def timed(self) -> Needs:
        return {"no arrival time": if_trace(self.trace.timed)}

    def over_time(self) -> Rows:
        return self if self.period else self._in_periods("period")

    def period_of(self, arrival: pl.Expr) -> pl.Expr:
        """The start of the period that holds an instant given in ns: a date, or the time into the trace."""
        if self.period in ("week", "month") and not self.trace.relative_clock:
            return arrival.cast(pl.Datetime("ns", "UTC")).dt.truncate(
                "1w" if self.period == "week" else "1mo"
            )
        step = PERIODS[self.period] * NS
        return self.instant(arrival // step * step)

    def period_end(self) -> pl.Expr:
        if self.period == "month" and not self.trace.relative_clock:
            return pl.col("period").dt.offset_by("1mo").cast(pl.Int64)
        return pl.col("period").cast(pl.Int64) + PERIODS[self.period] * NS

    def instant(self, ns: pl.Expr) -> pl.Expr:
        return ns.cast(pl.Duration("ns") if self.trace.relative_clock else pl.Datetime("ns", "UTC"))

    def keep(self, *needs: Needs) -> Kept:
        """The rows that meet every need. A row that misses several is counted under the first."""
        merged = {**(self.timed if self.period else {}), **{k: v for need in needs for k, v in need.items()}}
        passing, tallies = pl.lit(True), []
        for reason, condition in merged.items():
            tallies.append((passing & ~condition.fill_null(False)).sum().alias(reason))
            passing = passing & condition.fill_null(False)
        passed = (passing & if_trace(True)).sum().alias("_used")
        counts = Deferred(self.stream, self.series, [count("_all"), passed, *tallies])
        return Kept(self, replace(self.stream.filter(passing), rider=counts), counts)

    def _in_periods(self, period: str) -> Rows:
        if period == "period":
            first, last = self.stream.span()
            span = ((last or 0) - (first or 0)) / NS
            period = next((name for name, size in PERIODS.items() if span / size <= _MOST_PERIODS), "month")
        rows = replace(self, period=period)
        return replace(rows, stream=self.stream.with_column("period", rows.period_of(ARRIVAL)))

    def _in_groups(self, groups: Groups) -> Rows:
        members = _checked(groups)
        model = pl.col("model").cast(pl.String)
        models = self.stream.add_up(["model"], count()).select(model.drop_nulls()).collect().to_series()
        member: dict[str, str] = {}
        absent = []
        for name, patterns in members.items():
            for pattern in patterns:
                found = [m for m in models if m == pattern or fnmatchcase(m.lower(), pattern.lower())]
                member = dict.fromkeys(found, name) | member
                if not found and not {"*", "?"} & set(pattern):  # a mistyped name would join the rest unseen
                    absent.append(self.trace._shown_model(pattern))
        group = pl.col("model").replace_strict(member, default="rest", return_dtype=pl.String)
        unmatched = [name for name in groups if name not in member.values()]
        notes = {"No model falls in the group": unmatched, "No selected model is named": absent}
        return replace(
            self,
            stream=self.stream.with_column("group", group if member else pl.lit("rest")),
            series=("group", *self.series),
            note=" ".join(
                [self.note, *(f"{what} {', '.join(some)}." for what, some in notes.items() if some)]
            ).strip(),
        )


def marks(trace: Trace) -> tuple[str, ...]:
    found = {"synthetic data": trace.synthetic, "derived trace": trace.derived}
    return tuple(mark for mark, holds in found.items() if holds)


def held(trace: Trace, *columns: str) -> list[str]:
    """Those of the columns that have a value."""
    return Stream(trace).held(*columns)


def keys_of(by: By) -> list[str]:
    names = by.split(",") if isinstance(by, str) else listed(by or ())
    return list(dict.fromkeys(str(name).strip() for name in names))


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def whole_number(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise TraceError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _checked(groups: Groups) -> dict[str, list[str]]:
    wrong = TraceError('groups must map names to models, such as {"reasoning": ["*Thinking*", "*-R1*"]}.')
    if not isinstance(groups, Mapping):
        raise wrong
    if "rest" in groups:
        raise TraceError('The group "rest" holds the models that no group names. Choose another name.')
    members = {name: listed(models) for name, models in groups.items()}
    if not all(isinstance(text, str) for name, models in members.items() for text in (name, *models)):
        raise wrong
    return members


@dataclass(frozen=True, eq=False)
class Kept:
    """The rows that one table uses, and the count of the others."""

    rows: Rows
    stream: Stream
    counts: Deferred  # by series: `_all`, `_used`, and the rows left out for each reason
    left_earlier: Mapping[str, int] = field(default_factory=dict)  # which `rows` no longer has

    @cached_property
    def used(self) -> int:
        return int(self.counts.result()["_used"].sum())

    @cached_property
    def left_out(self) -> dict[str, int]:
        reasons = self.counts.result().drop(*self.rows.series, "_all", "_used")
        return {**self.left_earlier, **{reason.name: int(reason.sum()) for reason in reasons}}

    @cached_property
    def order(self) -> pl.DataFrame:
        """The series, those with the most used rows first."""
        series = self.rows.series
        last = (pl.col(key).eq_missing(labels.OTHERS) for key in series if labels.is_label(key))
        busiest = -pl.col("_used").cast(pl.Int64), -pl.col("_all")
        return self.counts.result().sort(*last, *busiest, *series).select(series)

    @property
    def frame(self) -> pl.LazyFrame:
        """All rows in order. The methods up to `aggregate` do without, and so have no limit on the rows."""
        return self.stream.whole()

    def add_up(self, *sums: pl.Expr, also: Keys = ()) -> pl.LazyFrame:
        return self.stream.add_up([*self.rows.keys, *also], *sums)

    def statistics(self, values: Sequence[pl.Expr], suffix: str = "", also: Keys = ()) -> list[pl.DataFrame]:
        """For each value, none of which is negative: `count`, `unknown`, `sum`, the mean and percentiles."""
        keys, results = [*self.rows.keys, *also], []
        if self.stream.scan:
            from analysis.core import ranks

            with suppress(TooManyLines):
                return ranks.statistics(self.stream, keys, values, suffix)
        column = pl.col("_value")
        known, *rest = percentiles(column, suffix)
        unknown = column.null_count().cast(pl.Int64).alias("unknown")
        summed = pl.when(column.count() > 0).then(column.sum()).alias("sum")
        for value in values:  # one column in memory at a time
            # In one piece, so that the last digits of a sum do not depend on how the rows were cut.
            data = self.frame.select(*keys, _value=value.cast(pl.Float64)).collect().rechunk()
            lines = aggregate(data.lazy(), data.columns[:-1], known, unknown, summed, *rest)
            results.append(lines.collect(engine="in-memory"))
        return results

    def percentiles(self, seconds: pl.Expr, also: Keys = ()) -> pl.DataFrame:
        return self.statistics([seconds], "_s", also)[0].drop("unknown", "sum")

    def cdf(self, column: str) -> pl.LazyFrame:
        from analysis.core import distribution, ranks

        if self.stream.scan:
            with suppress(TooManyLines):
                return ranks.cdf(self.stream, column, self.rows.keys)
        return distribution.cdf(self.frame, column, self.rows.keys)

    def aggregate(self, *values: pl.Expr, also: Keys = ()) -> pl.LazyFrame:
        return aggregate(self.frame, [*self.rows.keys, *also], *values)

    def parts(
        self, keys: Sequence[str], *columns: str | pl.Expr
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """For every group, its keys as a one-line frame and its rows in arrival order."""
        if self.used:
            data = self.frame.select(*keys, *columns).collect()
            for part in partition(data, keys).values():
                yield part.head(1).select(keys), part

    def each(self, keys: Sequence[str], *columns: str | pl.Expr) -> Iterator[tuple[pl.DataFrame, list[Any]]]:
        """As `parts`, with the columns as NumPy arrays."""
        for key, part in self.parts(keys, *columns):
            yield key, [column.to_numpy() for column in part.drop(keys)]

    def table(self, result: pl.LazyFrame | pl.DataFrame, name: str, title: str, note: str = "") -> Table:
        """`result` with the busiest series first, key-like names masked, and the account attached."""
        rows, frame = self.rows, result.lazy().collect()
        if rows.period and "period" in frame.columns:
            frame, title = frame.sort("period", maintain_order=True), f"{title}, per {rows.period}"
            note += f" Values are per {rows.period}."  # JSON has no title, and the length may be our choice
        if rows.series:
            ranks = self.order.with_row_index("_rank")
            frame = frame.join(ranks, on=rows.series, how="left", nulls_equal=True, maintain_order="left")
            frame = frame.sort("_rank", maintain_order=True).drop("_rank")
        if not self.used:
            frame, note = frame.clear(), self._why_none()
        keys = [key for key in rows.keys if key in frame.columns]
        frame, renamed = labels.shown(frame.select(*keys, pl.exclude(keys)), rows.trace)
        remarks = [
            *filter(None, (note.strip(), rows.note, self._selection(), derivation(rows.trace.derived)))
        ]
        table = Table.of(frame, name, title, used=self.used, left_out=self.left_out, note=" ".join(remarks))
        table._remarks = remarks
        table._series = tuple(renamed.get(key, key) for key in rows.series)
        table._period, table._marks = rows.period, marks(rows.trace)
        return table

    def _selection(self) -> str:
        """Without this, the rate of a sample reads as that of the whole trace."""
        trace, selected = self.rows.trace, self.used + sum(self.left_out.values())
        if not trace.selection:
            return ""
        return f"Selected: {selected:,} of {trace.quality.used:,} requests ({', '.join(trace.selection)})."

    def _why_none(self) -> str:
        lacks = [reason for reason, number in self.left_out.items() if number and reason not in SUCCEEDED]
        if lacks:
            return f"Not available for this trace: {', '.join(lacks)}."
        if any(self.left_out.values()):
            return "Not available: every request failed. Group by status to include failed requests."
        return "No row is selected."

    def stack(
        self,
        parts: Sequence[tuple[pl.DataFrame, pl.DataFrame]],
        keys: Sequence[str],
        schema: Mapping[str, Any],
    ) -> pl.DataFrame:
        """The results made from `each`, as one frame. `schema` holds even where there are none."""
        values = pl.concat(
            [pl.DataFrame(schema=schema), *(part for _, part in parts)], how="vertical_relaxed"
        )
        if not keys:
            return values
        if not parts:
            return self.frame.select(keys).head(0).collect().hstack(values)
        owners = [index for index, (_, part) in enumerate(parts) for _ in range(part.height)]
        return pl.concat([key for key, _ in parts])[pl.Series(owners, dtype=pl.Int64)].hstack(values)


def refuse_stray(argument: str, given: bool, table: str, *tables: str) -> None:
    if given and table not in tables:
        raise TraceError(f"{argument} goes with table={' or '.join(map(repr, tables))}, not {table!r}.")


def choose(tables: Tables, name: str) -> Callable[[Rows], Table]:
    if name not in tables:
        raise TraceError(f"There is no table {name!r}. Choose from {', '.join(tables)}.")
    return tables[name]
