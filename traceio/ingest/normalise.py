"""A batch of raw columns into typed rows, with every row and every odd value accounted for."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from traceio import scopes
from traceio.common.display import key_label, looks_like_key
from traceio.common.errors import TraceError
from traceio.formats import doubts
from traceio.formats.record import COUNTS, DURATIONS, SPANS, TIMES, BadRow, Layout, helper, kept_role
from traceio.formats.table import SourceFormat
from traceio.ingest.blockchecks import check_blocks
from traceio.ingest.tally import MAX_LISTED, NO_KEY, NO_STATUS, TIMELESS, Tally
from traceio.parse.batch import Batch, first_known
from traceio.swissai.locate import SYNTHETIC_SUFFIX
from traceio.values import coerce, parameters, vectors

_NULL_WORD_BYTES = 8  # with spaces around it
_FLOAT_BYTES = 60  # more than any program writes for a number with an exponent


@dataclass
class Normaliser:
    """Takes one part's batch, and fills in its tally."""

    _name: str
    _layout: Layout
    _skip_bad: bool
    _tally: Tally
    _place: str
    _starts_file: bool
    _refusals: dict[int, str] = field(default_factory=dict)  # rows that cast doubt on all others

    def __call__(self, batch: Batch) -> pl.DataFrame:
        layout, tally = self._layout, self._tally
        rows = pl.int_range(len(batch), eager=True)
        self._batch = batch
        if batch.passed or layout.format.skips:
            rows = rows.filter(self._keep_requests())
        batch, raw = self._batch, self._batch.columns
        if not len(batch):
            return pl.DataFrame()
        self._combine()
        if layout.format.chained:
            own, parent = (layout.format.derived[role].compute(self) for role in ("session", "after"))
            tally.parents.append(pl.DataFrame({"id": own, "parent": parent}))
        columns = {"source_row": rows, **self._times(), **self._identity(), **self._origin()}
        for role in COUNTS:
            if role in raw:
                columns[role] = self._checked(role, vectors.counts(raw[role], layout.decimal))
        if "block_ids" in raw:
            columns["block_ids"] = self._checked("block_ids", vectors.block_ids(raw["block_ids"]))
        frame = pl.DataFrame(columns)
        frame = frame.with_columns(self._outcome(frame) & self._without_error())
        frame = frame.with_columns(
            pl.when((pl.col(role) > 0) | ((pl.col(role) == 0) & pl.col("ok"))).then(role)
            for role in COUNTS
            if role in raw
        )
        compare_columns(layout, raw, frame, tally)
        check_blocks(self._name, layout, frame, batch.faults, tally, self._where)
        if layout.format.rows_are_prompts:
            missing = raw["body"].is_null().arg_true() if "body" in raw else range(len(batch))
            for row in missing:
                batch.faults.setdefault(row, BadRow("no prompt", "the row has no `messages` or `prompt`"))
        frame = frame.with_columns(self._parameters())
        return self._used(frame.drop("total_buckets", "block_size", strict=False))

    def text(self, name: str) -> pl.Series:
        return nulled(self._helper(name).cast(pl.String), coerce.NULL_WORDS)

    def number(self, name: str) -> pl.Series:
        return self._checked(helper(name), vectors.durations(self._helper(name), self._layout.decimal))

    def count(self, name: str) -> pl.Series:
        return self._checked(helper(name), vectors.counts(self._helper(name), self._layout.decimal))

    def _helper(self, name: str) -> pl.Series:
        absent = pl.Series([], dtype=pl.String).clear(len(self._batch))
        return self._batch.columns.get(helper(name), absent)

    def _keep_requests(self) -> pl.Series:
        """Count and take out the records that are no requests, whose values may be of any kind."""
        batch = self._batch
        reasons = pl.Series([], dtype=pl.String).clear(len(batch))
        if batch.passed:
            reasons = reasons.scatter(list(batch.passed), list(batch.passed.values()))
        for skip in self._layout.format.skips:
            value = self.text(skip.column).str.strip_chars().str.to_lowercase()
            met = ~value.is_in(list(skip.unless)) if skip.unless else value.is_in(list(skip.when))
            reasons = reasons.set(met.fill_null(False) & reasons.is_null(), skip.reason)
        self._tally.no_requests.update(dict(reasons.drop_nulls().value_counts(sort=True).iter_rows()))
        keep = reasons.is_null()
        places = keep.cum_sum()
        self._batch = Batch(
            {role: column.filter(keep) for role, column in batch.columns.items()},
            batch.lines.filter(keep),
            batch.size,
            {places[row] - 1: fault for row, fault in batch.faults.items()},
        )
        return keep

    def _combine(self) -> None:
        """Put sums and derived values before those of each role's plain names."""
        layout, raw = self._layout, self._batch.columns
        for role in {**layout.derived, **layout.sums}:
            found = [layout.derived[role].compute(self)] if role in layout.derived else []
            read = self.count if role in COUNTS else self.number
            found += [_total(terms, read) for terms in layout.sums.get(role, ())]
            found = [column.cast(pl.String) if column.dtype == pl.Boolean else column for column in found]
            if role in layout.present or any(column.count() for column in found):
                raw[role] = first_known([*found, raw[role]] if role in raw else found)
                self._tally.roles.add(role)

    def _where(self, row: int) -> str:
        return f"{self._name}, {self._place} {self._batch.lines[row]}"

    def _checked(self, role: str, result: vectors.Coerced) -> pl.Series:
        name = self._layout.spelled(role)
        for listed, (row, problem) in enumerate(result.problems.items()):
            value = str(self._batch.columns[role][row]) if listed < MAX_LISTED else ""
            shown = repr(value if len(value) <= 50 else value[:47] + "...")
            self._batch.faults.setdefault(row, BadRow(f"bad {name}", f"{name} {shown} {problem}"))
        return result.values

    def _time(self, role: str) -> pl.Series:
        layout, source = self._layout, self._batch.columns[role]
        unit = layout.time_unit if role == "arrival" else layout.end_unit
        if unit and source.dtype != pl.Datetime:
            result = vectors.elapsed_ns(source, unit, layout.decimal)
            spellings = Counter({f"number of {unit}": result.values.count()})
        else:
            result, spellings = vectors.instants_ns(source, layout.date_order, self._batch.compiled)
        spellings["missing"] = result.values.null_count()
        self._tally.spellings.update({(role, kind): count for kind, count in spellings.items() if count})
        return self._checked(role, result)

    def _times(self) -> dict[str, pl.Series]:
        layout, raw, size = self._layout, self._batch.columns, len(self._batch)
        arrival = self._time("arrival") if "arrival" in raw else pl.Series([], dtype=pl.Int64).clear(size)
        if not layout.timed:
            if arrival.count():
                self._refusals[arrival.is_not_null().arg_true()[0]] = (
                    "the row has a time, but the first rows have none. Give every row a time, or none."
                )
            arrival = arrival.fill_null(0)
        if layout.unit_assumed:
            self._check_unit(arrival)
        for role in TIMES:
            if role not in raw and (layout.timed or role == "arrival"):
                self._tally.spellings[role, NO_KEY] += size
        columns = {"arrival": arrival.cast(pl.Datetime("ns", "UTC"))}
        for name, roles in SPANS.items():
            given = [role for role in roles if role in raw and (layout.timed or role in DURATIONS)]
            if given:
                span = pl.select(pl.coalesce(self._seconds(role, arrival) for role in given)).to_series()
                if negative := int((span < 0).sum()):
                    self._tally.coerced[name, "negative: nulled"] += negative
                    span = span.set(span < 0, None)
                columns[name] = span
        return columns

    def _seconds(self, role: str, arrival: pl.Series) -> pl.Series:
        if role not in DURATIONS:
            return vectors.divide(self._time(role) - arrival, 1e9)
        values = self._checked(role, vectors.durations(self._batch.columns[role], self._layout.decimal))
        return vectors.divide(values, DURATIONS[role])

    def _check_unit(self, arrival: pl.Series) -> None:
        """Refuse times that suggest another unit. No row can be trusted then, so none is just skipped."""
        format, unit, name = self._layout.format, self._layout.time_unit, self._layout.spelled("arrival")
        if format.doubt_time_unit is None:
            return
        for doubt, rows in format.doubt_time_unit(arrival, self._starts_file).items():
            if rows.any():
                row = rows.arg_true()[0]
                self._refusals.setdefault(
                    row,
                    f"{name} {self._batch.columns['arrival'][row]} {doubt}, but "
                    f"{format.name} counts in {unit}. "
                    f"Give --time-unit {'ms' if unit == 's' else 's'}, or --time-unit {unit} to confirm.",
                )
                return

    def _identity(self) -> dict[str, pl.Series]:
        raw = self._batch.columns
        columns: dict[str, pl.Series] = {}
        for role, unknown in (("id", coerce.NULL_WORDS), ("model", self._layout.format.unknown_models)):
            if role in raw:
                columns[role] = nulled(raw[role].cast(pl.String), unknown)
        for role in ("session", "user"):
            if role in raw:
                columns[role] = nulled(raw[role].cast(pl.String), coerce.NULL_WORDS)
        for role in filter(raw.__contains__, map(kept_role, self._layout.kept)):
            columns[role] = raw[role].cast(pl.String)
        if "user" in columns:
            columns["user"] = _masked(columns["user"])
        if "after" in raw:
            texts, dtype = raw["after"].cast(pl.String), pl.List(pl.String)
            none = pl.Series([], dtype=dtype).clear(len(texts))
            columns["after"] = self._checked(
                "after", vectors.complete(texts, none, coerce.request_ids, dtype)
            )
        if "id" in columns and (rounded := _rounded(columns["id"])).any():
            self._tally.coerced["id", "rounded by a float: nulled"] += int(rounded.sum())
            columns["id"] = columns["id"].set(rounded, None)
        if "id" in columns and not self._tally.synthetic:
            self._tally.synthetic = columns["id"].str.ends_with(SYNTHETIC_SUFFIX).any()
        if self._layout.model:
            columns["model"] = pl.repeat(self._layout.model, len(self._batch), eager=True)
        if "body" in raw:
            columns["body"] = raw["body"]
        return columns

    def _origin(self) -> dict[str, pl.Series]:
        raw = self._batch.columns
        columns: dict[str, pl.Series] = {}
        for role in ("earlier_row", "earlier_file"):
            if role in raw:
                numbers = vectors.integers(raw[role])
                columns[role] = numbers.set(
                    ~numbers.is_between(0, coerce.MAX_COUNT // 2).fill_null(True), None
                )
        if "id_scope" in raw:
            columns["id_scope"] = vectors.complete(
                raw["id_scope"], vectors.integers(raw["id_scope"]), scopes.named, pl.Int64
            ).values
        if "source_format" in raw:
            self._tally.sources.update(filter(None, map(SourceFormat.parse, raw["source_format"].unique())))
        return columns

    def _outcome(self, frame: pl.DataFrame) -> pl.Expr:
        layout, raw, faults = self._layout, self._batch.columns, self._batch.faults
        unstated = pl.lit(True)
        if layout.format.fails_without_output and "output_tokens" in frame and "ok" not in layout.present:
            unstated = pl.col("output_tokens").ne_missing(0)
        ok = pl.Series([], dtype=pl.Boolean).clear(len(frame))
        if "ok" in raw:
            ok = self._checked("ok", vectors.outcomes(raw["ok"]))
        if missing := ok.null_count() - (ok.gather(list(faults)).null_count() if faults else 0):
            self._tally.coerced["ok", NO_STATUS] += missing
        return pl.lit(ok).fill_null(unstated).alias("ok")

    def _without_error(self) -> pl.Expr:
        if "error" not in self._batch.columns:
            return pl.lit(True)
        text = self._batch.columns["error"].cast(pl.String)
        none = pl.Series([], dtype=pl.Boolean).clear(len(text))
        return pl.lit(~vectors.complete(text, none, coerce.is_error, pl.Boolean).values.fill_null(False))

    def _parameters(self) -> pl.DataFrame:
        raw = self._batch.columns
        texts = raw["parameters"].cast(pl.String) if "parameters" in raw else None
        flat = [
            self._checked(name, _json_value(name, raw[name], self._layout.decimal)).alias(name)
            for name in coerce.PARAMETERS
            if name in raw
        ]
        if flat:
            pairs = [pl.lit(f'"{column.name}": ') + column for column in flat]
            own = pl.select("{" + pl.concat_str(pairs, separator=", ", ignore_nulls=True) + "}").to_series()
            if self._layout.present.isdisjoint(coerce.PARAMETERS):
                own = own.replace("{}", None)
            texts = own if texts is None else texts.replace("null", None).fill_null(own)
        if texts is None:
            return pl.DataFrame()
        columns, kinds = parameters.typed(texts)
        self._tally.coerced.update(kinds)
        return columns

    def _used(self, frame: pl.DataFrame) -> pl.DataFrame:
        tally, faults = self._tally, self._batch.faults
        if self._refusals:
            row = min(self._refusals)
            if self._skip_bad or row <= min(faults, default=row):
                raise TraceError(f"{self._where(row)}: {self._refusals[row]}")
        for row in sorted(faults):
            if not self._skip_bad:
                raise TraceError(
                    f"{self._where(row)}: {faults[row]}.\nWith --skip-bad, such rows are left out."
                )
            tally.skipped[faults[row].reason] += 1
            if len(tally.bad_rows) < MAX_LISTED:
                tally.bad_rows.append(f"{self._where(row)}: {faults[row]}")
        if faults:
            frame = frame.filter(~pl.int_range(pl.len()).is_in(list(faults)))
        if timeless := frame["arrival"].null_count():
            tally.skipped[TIMELESS] += timeless
            frame = frame.drop_nulls("arrival")
        return frame


def compare_columns(layout: Layout, raw: Mapping[str, pl.Series], frame: pl.DataFrame, tally: Tally) -> None:
    """Count the rows whose values, each sound by itself, cast doubt on one another."""
    if "cached_tokens" in frame and "input_tokens" in frame:
        tally.cached_past_input += int((frame["cached_tokens"] > frame["input_tokens"]).sum())
    tally.doubted.update(doubts.count(layout, raw, frame))


def nulled(text: pl.Series, words: Collection[str]) -> pl.Series:
    short = (text.str.len_bytes() <= _NULL_WORD_BYTES).arg_true()
    if short.is_empty():
        return text
    none = text.gather(short).str.strip_chars().str.to_lowercase().is_in(list(words))
    return text.clone().scatter(short.filter(none), None) if none.any() else text


def _total(terms: Sequence[str], read: Callable[[str], pl.Series]) -> pl.Series:
    """Unknown where the first term is, or any is negative. A later term with no value adds nothing."""
    first, *rest = map(read, terms)
    known = pl.all_horizontal(first >= 0, *(term.fill_null(0) >= 0 for term in rest))
    return pl.select(pl.when(known).then(pl.sum_horizontal(first, *rest))).to_series()


def _masked(users: pl.Series) -> pl.Series:
    """No key gets into the table."""
    keys = list(filter(looks_like_key, users.drop_nulls().unique()))
    return users.replace(keys, list(map(key_label, keys))) if keys else users


def _rounded(ids: pl.Series) -> pl.Series:
    """Long numbers that a float or a spreadsheet has cut short, so that different ones may now be equal."""
    if not ((ids.str.len_bytes() <= _FLOAT_BYTES) | ids.str.ends_with(".0")).any():
        return pl.repeat(False, len(ids), eager=True)
    return ids.str.contains(r"^[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]{2}$|^[0-9]{16,}\.0$").fill_null(False)


def _json_value(name: str, column: pl.Series, decimal: str | None) -> vectors.Coerced:
    """A parameter that has its own column, as JSON text. Every cell of a CSV file is text, numbers too."""

    def spell(text: str) -> str | None:
        if coerce.is_missing(text) or text.lower() == "nan":
            return None
        return json.dumps(coerce.parameter(name, text, decimal if column.dtype == pl.String else "."))

    whole = column.cast(pl.String).cast(pl.Int64, strict=False).cast(pl.String)
    return vectors.complete(column, whole, spell, pl.String)
