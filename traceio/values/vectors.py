"""The coercions of `traceio.values.coerce` on whole columns.

Each function converts the plainest spellings itself, and hands every other distinct value to `coerce`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from traceio.values import arrays, coerce

_CLOCK = r"^(?:19|20)[0-9]{2}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]{1,9})?"
_IDS = r"^\[-?[0-9]+(?:, ?-?[0-9]+)*\]$"
_KERNEL_BYTES = 8 << 20  # less text than this is not worth loading numba for


class Coerced(NamedTuple):
    values: pl.Series
    problems: dict[int, str]  # row -> what is wrong with its value, which is then null


def complete(source: pl.Series, fast: pl.Series, plain: Callable[[Any], Any], dtype: Any) -> Coerced:
    """Fill in, with `plain`, the rows that `fast` left null."""
    if fast.null_count() == source.null_count():
        return Coerced(fast, {})
    left = (fast.is_null() & source.is_not_null()).arg_true()
    texts, places = distinct(source.gather(left).cast(pl.String))
    values, problems = [], {}
    for place, value in enumerate(texts.to_list()):
        try:
            values.append(plain(value))
        except ValueError as error:
            values.append(None)
            problems[place] = str(error)
    if any(value is not None for value in values):
        by_row = places.clear(len(source)).scatter(left, places)
        fast = fast.zip_with(fast.is_not_null(), pl.Series(values, dtype=dtype).gather(by_row))
    rows = zip(left.to_list(), places.to_list(), strict=True) if problems else ()
    return Coerced(fast, {row: problems[place] for row, place in rows if place in problems})


def distinct(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The distinct texts, and where each of `texts` stands among them."""
    encoded = texts.to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
    return pl.Series(encoded.dictionary), pl.Series(encoded.indices)


def _where(values: pl.Series, keep: pl.Series) -> pl.Series:
    return values if keep.all() else pl.select(pl.when(keep).then(values)).to_series()


def _whole(source: pl.Series, limit: int) -> pl.Series:
    """The values that are plainly whole numbers within the limit."""
    whole = source.cast(pl.Int64, strict=False)
    if source.dtype == pl.Float64:
        whole = _where(whole, (whole == source) & (source.abs() < 2**53))
    return _where(whole, whole.is_between(-limit, limit))


def counts(source: pl.Series, decimal: str | None = None) -> Coerced:
    fast = _whole(source, coerce.MAX_COUNT)
    return complete(source, fast, lambda value: coerce.count(value, _mark(source, decimal)), pl.Int64)


def integers(source: pl.Series) -> pl.Series:
    return complete(source, _whole(source, 2**63 - 1), coerce.integer, pl.Int64).values


def numbers(source: pl.Series) -> pl.Series:
    return complete(source, _decimals(source, None), coerce.number, pl.Float64).values


def divide(values: pl.Series, divisor: float) -> pl.Series:
    # Polars multiplies by the reciprocal of a constant, which can be one bit off.
    return pl.Series(values.cast(pl.Float64).to_numpy() / divisor, nan_to_null=True)


def _mark(source: pl.Series, decimal: str | None) -> str | None:
    return decimal if source.dtype == pl.String else "."


def _decimals(source: pl.Series, decimal: str | None) -> pl.Series:
    if source.dtype == pl.String:
        source = _where(source, source.str.contains(_plain_number(decimal, 30)))
    values = source.cast(pl.Float64)
    return _where(values, values.is_finite())


def _plain_number(decimal: str | None, digits: int) -> str:
    fraction = "" if decimal in (",", "?") else rf"(?:\.[0-9]{{1,{digits}}})?"
    return rf"^-?[0-9]{{1,19}}{fraction}$"


def durations(source: pl.Series, decimal: str | None = None) -> Coerced:
    mark = _mark(source, decimal)
    return complete(source, _decimals(source, mark), lambda value: coerce.duration(value, mark), pl.Float64)


def elapsed_ns(source: pl.Series, unit: str, decimal: str | None = None) -> Coerced:
    scale, mark = coerce.NS_PER_UNIT[unit], _mark(source, decimal)
    limit = coerce.MAX_NS // scale - 1
    if source.dtype == pl.Int64:
        fast = _whole(source, limit) * scale
    else:
        # Digit by digit, as a float would lose the microseconds of a Unix time.
        text = source.cast(pl.String)
        text = _where(text, text.str.contains(_plain_number(mark, 18)) & ~text.str.starts_with("-"))
        whole, fraction = text.str.split_exact(".", 1).struct.unnest()
        billionths = fraction.fill_null("").str.slice(0, 9).str.pad_end(9, "0").cast(pl.Int64)
        fast = _whole(whole, limit) * scale + billionths // (10**9 // scale)
    return complete(source, fast, lambda value: coerce.elapsed_ns(value, unit, mark), pl.Int64)


def instants_ns(
    source: pl.Series, date_order: str | None = None, compiled: bool = False
) -> tuple[Coerced, Counter[str]]:
    """The times, and how many have each spelling of the zone."""
    if isinstance(source.dtype, pl.Datetime):
        unit, kind = source.dtype.time_unit, "UTC mark" if source.dtype.time_zone else "no zone"
        result = elapsed_ns(source.to_physical(), unit)
        return result, Counter({kind: result.values.count()})
    source = source.cast(pl.String)
    if compiled:
        from traceio.values.isotimes import plain_instants

        fast, num_marked = plain_instants(source)
    else:
        fast, num_marked = _utc_times(source)
    spellings = Counter({"UTC mark": num_marked, "no zone": fast.count() - num_marked})
    left = fast.is_null() & source.is_not_null()
    if left.sum() > len(source) // 20:
        offset = source.str.contains(_CLOCK + r"[+-](?:0[1-9]|1[0-4]):[0-5][0-9]$")
        zoned = _arrow_times(_where(source, offset), "UTC")
        spellings["offset"] = zoned.count()
        fast = fast.fill_null(zoned)
    result = complete(source, fast, lambda value: coerce.instant_ns(value, date_order), pl.Int64)
    spellings.update(map(coerce.time_spelling, source.filter(fast.is_null() & result.values.is_not_null())))
    return result, spellings


def _utc_times(source: pl.Series) -> tuple[pl.Series, int]:
    text = pl.first().str.strip_suffix("Z").str.strip_suffix("+00:00")
    bare, marked = source.to_frame().select(
        bare=pl.when(pl.first().str.contains(_CLOCK + r"(?:Z|\+00:00)?$")).then(text),
        marked=pl.first().str.ends_with("Z") | pl.first().str.ends_with("+00:00"),
    )
    times = _arrow_times(bare, None)
    return times, int((marked & times.is_not_null()).sum())


def _arrow_times(text: pl.Series, zone: str | None) -> pl.Series:
    # Arrow parses ISO times ten times as fast as polars. It fails as a whole on, say, 30 February.
    try:
        return pl.Series(text.to_arrow().cast(pa.timestamp("ns", zone)).view(pa.int64()))
    except pa.ArrowInvalid:
        return pl.Series([], dtype=pl.Int64).clear(len(text))


def outcomes(source: pl.Series) -> Coerced:
    text = source.cast(pl.String)
    fast = _where(text == "DEFAULT", (text == "DEFAULT") | (text == "ERROR"))
    return complete(text, fast, coerce.succeeded, pl.Boolean)


def block_ids(source: pl.Series) -> Coerced:
    dtype = pl.List(pl.Int64)
    if source.dtype == dtype:
        if not arrays.items(lists := source).has_nulls():
            return Coerced(lists, {})
    else:
        source = source.cast(pl.String)
        if source.estimated_size() >= _KERNEL_BYTES:
            from traceio.values.idlists import plain_id_lists

            if (plain := plain_id_lists(source)) is not None:
                return Coerced(plain, {})
        inner = _where(source, source.str.contains(_IDS)).str.strip_chars("[]")
        spaced = inner.str.contains(", ", literal=True).any()
        items = inner.str.split(", " if spaced else ",")
        lists = items.cast(dtype, strict=False)
        if lists.list.drop_nulls().list.len().sum() < items.list.len().sum():  # unsigned hashes wrap round
            wrapped = pl.element().cast(pl.UInt64, strict=False).reinterpret(signed=True)
            lists = items.list.eval(pl.element().cast(pl.Int64, strict=False).fill_null(wrapped))
    holes = lists.list.len() != lists.list.drop_nulls().list.len()
    lists = _where(lists, ~holes)
    if source.dtype == dtype:
        problem = "holds an id that is not a whole number of 64 bits"
        return Coerced(lists, dict.fromkeys(holes.arg_true().to_list(), problem))
    return complete(source, lists, coerce.block_ids, dtype)
