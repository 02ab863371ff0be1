"""Input and output lengths, and the request parameters."""

from __future__ import annotations

from functools import partial

import polars as pl

from analysis.core.distribution import log_bins
from analysis.core.measures import aggregate, count, over, ratio, wide_total
from analysis.core.rows import CACHED, COUNTED, INPUT, OUTPUT, By, Groups, Rows, Tables, choose, held
from analysis.core.several import Traces, each
from analysis.core.table import Table
from analysis.tables.overview import describe
from traceio.trace import Trace

_COUNTS_ALONE = (
    "Cached counts show what that one server saved. Without block ids, nobody can tell the ceiling, the hit "
    "rate at another cache size or with another router, or which requests share a prefix."
)
_INPUT, _OUTPUT = pl.col("input_tokens"), pl.col("output_tokens")
_SHARE = pl.col("requests") / pl.col("requests").sum()
_LENGTHS = ("input_tokens", "output_tokens")
_PARAMETERS = ("temperature", "top_p", "max_tokens", "frequency_penalty", "presence_penalty", "seed")


def tokens(
    trace: Traces, by: By = None, *, table: str = "percentiles", groups: Groups | None = None
) -> Table:
    """One table on token counts, over successful requests whose counts are known.

    by, groups: as for `latency`.
    table: "percentiles", "input_cdf", "output_cdf", "joint", "totals", "output_share", "offset",
        "max_tokens", "unknown", "parameters" or "cached".
    """
    make = choose(TABLES, table)
    return each(trace, by, lambda one, keys: make(Rows.of(one, keys, groups)))


def _cdf(rows: Rows, side: str) -> Table:
    kept = rows.keep(rows.succeeded, INPUT if side == "input" else OUTPUT)
    points = kept.cdf(f"{side}_tokens")
    return kept.table(points, f"tokens.{side}_cdf", f"{side.title()} length distribution")


def _joint(rows: Rows) -> Table:
    kept = rows.keep(rows.succeeded, INPUT, OUTPUT)
    cells = kept.add_up(count(), also=[*log_bins(_INPUT, "input", 3), *log_bins(_OUTPUT, "output", 3)])
    result = cells.with_columns(share=over(_SHARE, rows.keys))
    return kept.table(result.sort("input_from", "output_from"), "tokens.joint", "Input against output length")


def _totals(rows: Rows) -> Table:
    kept = rows.keep(rows.succeeded, COUNTED)
    both = pl.col("tokens").cast(pl.Float64)
    each = _INPUT.cast(pl.Int128).fill_null(0) + _OUTPUT.fill_null(0)
    sums = kept.add_up(count(), wide_total(_INPUT), wide_total(_OUTPUT), wide_total(each).alias("tokens"))
    result = sums.with_columns(share=ratio(both, both.sum()))
    return kept.table(result, "tokens.totals", "Token totals")


def _output_share(rows: Rows) -> Table:
    kept = rows.over_time().keep(rows.succeeded, INPUT, OUTPUT)
    result = kept.add_up(count(), wide_total(_INPUT), wide_total(_OUTPUT)).with_columns(
        output_share=ratio(_OUTPUT, _INPUT.cast(pl.Float64) + _OUTPUT)
    )
    return kept.table(result, "tokens.output_share", "Output share of tokens")


def _cached(rows: Rows) -> Table:
    kept, cached = rows.keep(rows.succeeded, CACHED), pl.col("cached_tokens")
    hit = (cached > 0).sum().cast(pl.Int64).alias("requests_hit")
    sums = kept.add_up(count(), hit, wide_total(_INPUT), wide_total(cached))
    result = sums.with_columns(traced_rate=ratio(cached, _INPUT))
    note = "" if rows.trace.block_size else _COUNTS_ALONE
    return kept.table(result, "tokens.cached", "Prompt tokens that the traced server had cached", note)


def reuse_without_ids(trace: Trace) -> list[str]:
    """What a trace with no block ids says about reuse, and how to get more."""
    sentences = []
    for rate in _cached(Rows.of(trace))["traced_rate"].drop_nulls():
        sentences.append(
            f"The traced server had {rate:.1%} of the prompt tokens cached (`tokens --table cached`). "
            f"{_COUNTS_ALONE}"
        )
    if held(trace, "body"):
        sentences.append(
            "Its prompts can become block ids: "
            "`datasys-trace bucketize LOG --tokenizer MODEL -o trace.parquet`."
        )
    return sentences or ["Use a trace that lists them, such as qwen3-32b-buckets, Mooncake or Bailian."]


def _offset(rows: Rows) -> Table:
    kept = rows.keep(rows.succeeded, {"no token_count": pl.col("token_count").is_not_null()}, INPUT)
    result = (
        kept.add_up(count(), also=[(_INPUT - pl.col("token_count")).alias("offset")])
        .with_columns(share=over(_SHARE, rows.keys))
        .sort("requests", "offset", descending=[True, False])
    )
    return kept.table(result, "tokens.offset", "Reported input minus token_count")


def _max_tokens(rows: Rows) -> Table:
    limit = pl.col("max_tokens")
    kept = rows.keep(rows.succeeded, {"no max_tokens": limit > 0}, OUTPUT)
    result = kept.add_up(
        count(),
        (limit <= _OUTPUT).sum().cast(pl.Int64).alias("reached"),
        (limit < _OUTPUT).sum().cast(pl.Int64).alias("exceeded"),
    ).with_columns(share=ratio(pl.col("reached"), pl.col("requests")))
    return kept.table(result, "tokens.max_tokens", "Requests that reached max_tokens")


def _unknown(rows: Rows) -> Table:
    kept = rows.keep()
    unknown = {"input": _INPUT, "output": _OUTPUT, "latency": pl.col("latency_s")}
    result = kept.add_up(
        count(), *(value.null_count().cast(pl.Int64).alias(f"no_{name}") for name, value in unknown.items())
    )
    return kept.table(result, "tokens.unknown", "Unknown values")


def _parameters(rows: Rows) -> Table:
    """Over all requests, since a parameter may be the very reason why one failed."""
    kept, parts = rows.keep(), []
    value, times = pl.col("value"), pl.col("times")
    is_set = times.filter(value.is_not_null())
    for name in _PARAMETERS:
        counts = kept.add_up(count("times"), also=[pl.col(name).alias("value")])
        part = aggregate(
            counts,
            rows.keys,
            is_set.sum().alias("set"),
            ratio(is_set.sum(), times.sum()).alias("share"),
            value.count().cast(pl.Int64).alias("distinct"),
            value.filter(times == is_set.max()).min().cast(pl.String).alias("commonest"),
            ratio(is_set.max(), is_set.sum()).alias("commonest_share"),
        )
        parts.append(part.select(pl.lit(name).alias("parameter"), pl.all()).collect())
    result = pl.concat(parts)
    note = "" if result["set"].sum() else "The trace records no sampling parameter."
    title = "Use of sampling parameters"
    return kept.table(result.clear() if note else result, "tokens.parameters", title, note)


TABLES: Tables = {
    "percentiles": lambda rows: describe(rows, _LENGTHS, "tokens.percentiles", "Tokens per request"),
    "input_cdf": partial(_cdf, side="input"),
    "output_cdf": partial(_cdf, side="output"),
    "joint": _joint,
    "totals": _totals,
    "output_share": _output_share,
    "offset": _offset,
    "max_tokens": _max_tokens,
    "unknown": _unknown,
    "parameters": _parameters,
    "cached": _cached,
}
