"""The rows that `publish` lets out: listed columns only, and a count in place of every id and name."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import polars as pl
import pyarrow as pa

from traceio import links, scopes
from traceio.common.display import looks_like_key, progress
from traceio.swissai.locate import SYNTHETIC_SUFFIX
from traceio.trace import SCHEMA, Trace
from traceio.values.chain import Chain, flat, nested

# All that can leave, each with its meaning for the card.
COLUMNS = {
    "id": "It holds the request's place in arrival order, from 0",
    "arrival": "When it arrived",
    "latency_s": "From its arrival to its end",
    "ttft_s": "From its arrival to its first token",
    "model": "The model asked for",
    "ok": "Whether it succeeded",
    "input_tokens": "The whole prompt, cached tokens included",
    "output_tokens": "The tokens generated",
    "cached_tokens": "The prompt tokens that the server found in its cache",
    "token_count": "The prompt's length as it was cut into blocks",
    "block_ids": "A number for each block of the prompt, by first use. Equal numbers mean equal blocks",
    "id_scope": "Block ids match only among rows of one model and one scope",
    "session": "The conversation or agent run, in order of first appearance",
    "user": "The caller, in order of first appearance",
    "after": "The ids of the requests whose end it waited for",
    "think_s": "From the last of those ends to its arrival",
    "max_tokens": "The limit on its output",
    "temperature": "As requested",
    "top_p": "As requested",
    "frequency_penalty": "As requested",
    "presence_penalty": "As requested",
    "source_format": "The kind of log and the block size, for `traceio.read`",
}


def model_names(trace: Trace, least: int, patterns: Sequence[str]) -> dict[str, str]:
    """Each model's public name. Masked ones stay apart, as their block ids must."""
    served = trace.requests.drop_nulls("model").group_by("model", maintain_order=True).agg(pl.sum("ok"))
    counts = dict(served.collect().iter_rows())
    labels = (label for n in itertools.count(1) if (label := f"masked-{n}") not in counts)

    def is_masked(name: str) -> bool:
        chosen = any(name == pattern or fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
        return chosen or counts[name] < least or looks_like_key(name)

    return {name: next(labels) if is_masked(name) else name for name in counts}


def tables(
    trace: Trace,
    columns: Sequence[str],
    models: Mapping[str, str],
    tag: str,
    shift: bool,
    step_s: float | None,
) -> Iterator[pa.Table]:
    """The rows in arrival order, which rounded times then no longer show but the order of rows still does."""
    numbers = _numbers(trace, columns, tag)
    arrival, think = pl.col("arrival").to_physical(), pl.col("think_s")
    if shift:
        arrival -= trace.requests.select(arrival.min()).collect().item()
    if step_s:
        step = round(step_s * 1e9)
        # Exact think times would give back the arrivals within a session.
        arrival, think = arrival // step * step, (((think * 1e9).round() // step) * step / 1e9).round(9)
    changed = {
        "arrival": arrival.cast(SCHEMA["arrival"]),
        "think_s": think,
        "model": pl.col("model").cast(pl.String).replace(dict(models)),
        "source_format": pl.col("source_format").cast(pl.String),
    }
    read = dict.fromkeys([*(name for name in columns if name not in numbers), *scopes.COLUMNS])
    chain, numbering, start = Chain(), scopes.Numbering(), 0
    with progress("Publishing", trace.num_requests) as advance:
        for batch in trace.batches(list(read)):
            if "block_ids" in columns:
                batch = batch.with_columns(
                    block_ids=_relabelled(batch["block_ids"], numbering.of(batch), chain)
                )
            batch = batch.with_columns(numbers[start : start + len(batch)])
            yield batch.select(changed.get(name, pl.col(name)).alias(name) for name in columns).to_arrow()
            start += len(batch)
            advance(len(batch))


def _numbers(trace: Trace, columns: Sequence[str], tag: str) -> pl.DataFrame:
    """The columns of ids, other than those of blocks."""
    place = pl.int_range(pl.len())
    suffix = SYNTHETIC_SUFFIX if trace.synthetic else ""  # by which any reader knows the rows for made up
    # A short id would not reach from one shard into another.
    ids = _lengthened(place, tag) if "after" in columns else place.cast(pl.String)
    rows = trace.requests.select("source_row", id=ids + suffix).collect()
    # A short label holds within one id scope, and with no block ids each shard is a scope.
    long_labels = "id_scope" not in columns or _a_session_spans_scopes(trace)
    for name in {"session", "user", "id_scope"}.intersection(columns):
        label = scopes.SCOPE if name == "id_scope" else pl.col(name)
        if name == "session" and long_labels:
            label = pl.when(label.is_not_null()).then(links.session_numbers(trace.requests)).alias(name)
        first = pl.when(pl.col(name).is_not_null()).then(pl.col("place").min().over(name))
        number = first.rank("dense") - 1
        number = _lengthened(number, tag) if name == "session" and long_labels else number.cast(SCHEMA[name])
        rows = rows.hstack(trace.requests.select(label, place=place).collect().select(number.alias(name)))
    if "after" in columns:
        targets = rows.select(after_row="source_row", after="id")
        waits = targets.join(links.waits(trace.requests), "after_row", maintain_order="left")
        rows = rows.join(
            waits.group_by("source_row").agg("after"), "source_row", "left", maintain_order="left"
        )
        stated = pl.lit(trace.requests.select(pl.col("after").is_not_null()).collect().to_series())
        rows = rows.with_columns(after=pl.when(stated).then(pl.col("after").fill_null([])))
    return rows.drop("source_row")


def _lengthened(number: pl.Expr, tag: str) -> pl.Expr:
    """As a text that is too long to pass for a counter."""
    return tag + number.cast(pl.String).str.zfill(links.UNIQUE_ID_BYTES - len(tag))


def _a_session_spans_scopes(trace: Trace) -> bool:
    lasting = trace.requests.filter(pl.col("session").str.len_bytes() >= links.UNIQUE_ID_BYTES)
    return links.any_row(lasting.group_by("session").agg(scopes.SCOPE.n_unique()), pl.col("id_scope") > 1)


def _relabelled(lists: pl.Series, numbers: np.ndarray, chain: Chain) -> pl.Series:
    """Not by prefix, as the Mooncake export's are: that would lose the reuse of a block at another place."""
    filled = lists.fill_null([])
    lengths = filled.list.len().to_numpy().astype(np.int64)
    ids = nested(chain.relabel(flat(filled), np.repeat(numbers, lengths)), lengths)
    return pl.select(pl.when(lists.is_not_null()).then(ids)).to_series()
