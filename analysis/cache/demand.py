"""A trace's requests with block ids, laid out for the kernels, and the account of the other rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from analysis.cache import buckets
from analysis.cache.blocks import Array, Blocks, flatten
from analysis.cache.curve import Curve
from analysis.cache.engine_cache import MOST_BLOCK_TOKENS
from analysis.cache.tree import Tree, build_tree, number_blocks
from analysis.core import labels
from analysis.core.rows import By, Kept, Needs, Rows, keys_of, whole_number
from analysis.core.table import Table
from analysis.tables.tokens import reuse_without_ids
from traceio import scopes
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.trace import Condition, Trace
from traceio.values import blockcounts

_COLUMNS = ("source_row", "arrival", "ok", "output_tokens", "reused_buckets", *scopes.COLUMNS)
_MOST_EXPECTED = 2**29  # ids to make room for on the word of the lengths, which may be absurd


class NoBlockIds(TraceError):
    pass


@dataclass(frozen=True, eq=False)
class Demand:
    """Arrays have one element for each request. The first `warmup` fill the cache and are not scored."""

    trace: Trace
    rows: pl.DataFrame
    blocks: Blocks
    block_size: int
    tokens: Array  # the prompt's length
    covered: Array  # as much of it as the ids stand for
    warmup: int
    without_ids: int
    guessed_lengths: int

    @classmethod
    def of(cls, trace: Trace, warmup: int = 0) -> Demand:
        Rows.of(trace)  # refuses what is not a Trace
        if trace.block_size is None:
            raise _no_ids(trace)
        length = pl.coalesce("token_count", "input_tokens").fill_null(-1).alias("length")
        rows = trace.requests.select(*_COLUMNS, length).collect().with_row_index("position")
        expected = int((rows["length"].clip(0, _MOST_EXPECTED) // trace.block_size + 1).sum())
        ids, counts = flatten(trace.batches(["block_ids"]), min(expected, _MOST_EXPECTED))
        if not len(ids):
            raise _no_ids(trace)
        rows = rows.filter(counts.is_not_null())
        if whole_number(warmup, "The warm-up", 0) >= rows.height:
            raise TraceError(f"A warm-up of {warmup:,} leaves none of the {rows.height:,} requests to score.")

        size, lengths = trace.block_size, counts.drop_nulls().to_numpy().astype(np.int64)
        # SwissAI's reported input includes a header that has no id, so a length may run past the ids.
        given, whole = rows["length"].to_numpy(), lengths * size
        fits = blockcounts.fits(given, lengths, size) & (given >= 0)
        tokens = np.where(fits, given, whole)
        guessed = int(((lengths > 0) & ~fits).sum())
        blocks = Blocks.of(ids, lengths, scopes.Numbering().of(rows))
        rows, without_ids = rows.drop("length"), counts.null_count()
        return cls(trace, rows, blocks, size, tokens, np.minimum(tokens, whole), warmup, without_ids, guessed)

    def at_block_size(self, size: int) -> Demand:
        if size == self.block_size:
            return self
        if (
            not isinstance(size, int | np.integer)
            or not 0 < size <= MOST_BLOCK_TOKENS
            or size % self.block_size
        ):
            raise TraceError(
                f"Blocks of {size!r} tokens cannot be made from the trace's blocks of {self.block_size}. "
                f"Give a multiple, such as {4 * self.block_size}. The engine table takes any block size."
            )
        return replace(self, blocks=buckets.coarsen(self.blocks, size // self.block_size), block_size=size)

    @cached_property
    def tree(self) -> Tree:
        return build_tree(self.blocks)

    @cached_property
    def numbered(self) -> tuple[Array, int]:
        return number_blocks(self.blocks, self.tree)

    @cached_property
    def runs(self) -> Array:
        """The runs of the scored requests."""
        runs = self.tree.runs
        return runs[np.searchsorted(runs["request"], self.warmup) :] if self.warmup else runs

    @cached_property
    def curve(self) -> Curve:
        return self.curve_of(self.runs)

    def curve_of(self, runs: Array) -> Curve:
        return Curve(runs["above"], runs["length"], self.run_padding(runs), self.block_size)

    @cached_property
    def arrivals_ns(self) -> Array:
        return self.rows["arrival"].dt.epoch("ns").to_numpy()

    @cached_property
    def reuse(self) -> pl.DataFrame:
        """Each request's reuse with no eviction."""
        tree, lengths = self.tree, self.blocks.lengths
        bucket, last = buckets.bucket_hits(self.blocks, tree.hits)
        padding = lengths * self.block_size - self.covered
        return pl.DataFrame(
            {
                "blocks": lengths,
                "bucket_hits": bucket,
                "prefix_hits": tree.hits,
                "tokens": self.tokens,
                "bucket_hit_tokens": bucket * self.block_size - np.where(last, padding, 0),
                "prefix_hit_tokens": self.tokens_in(tree.hits),
                "repeat": tree.repeats & (self.covered == self.tokens),
            }
        )

    def run_padding(self, runs: Array) -> Array:
        """For each run, the tokens that its last block lacks: none unless it ends the prompt."""
        reach = (runs["depth"] + runs["length"]).astype(np.int64) * self.block_size
        return np.maximum(reach - self.covered[runs["request"]], 0)

    def tokens_in(self, hits: Array) -> Array:
        """The tokens in each request's first `hits` blocks."""
        return np.minimum(hits * self.block_size, self.covered)

    def total(self, values: Array) -> int:
        return int(values[self.warmup :].sum())

    def rates(self, hits: Array | list[int], hit_tokens: Array | list[int]) -> dict[str, pl.Series]:
        """The columns that every cache's result has."""
        blocks, tokens = pl.Series(hits, dtype=pl.Int64), pl.Series(hit_tokens, dtype=pl.Int64)
        return {
            "hits": blocks,
            "hit_rate": share(blocks, self.total(self.blocks.lengths)),
            "hit_tokens": tokens,
            "token_hit_rate": share(tokens, self.total(self.tokens)),
        }

    @cached_property
    def models(self) -> pl.Series:
        return self.rows["model"].unique()

    @property
    def sampled(self) -> bool:
        return Condition.SAMPLE in self.trace.selected_by

    @cached_property
    def scoped_by_session(self) -> bool:
        """Whether there are several scopes, and each holds one session."""
        if (count := self.rows.select(scopes.SCOPE.n_unique()).item()) < 2:
            return False
        pairs = self.rows.select(scopes.SCOPE).hstack(self.columns("session")).unique()
        return pairs.height == pairs["session"].drop_nulls().n_unique() == count

    @cached_property
    def counting_note(self) -> str:
        """What bears on every figure: how ids were matched and tokens counted."""
        notes = []
        if self.scoped_by_session:
            notes.append(
                "Ids match only within a session, so reuse across sessions, as of a system prompt, is "
                "unknown and left out. The true ceiling may be higher."
            )
        elif (files := self.rows.select(scopes.SCOPE.n_unique()).item()) > 1:
            parts = "files" if files == self.rows["source_file"].n_unique() else "scopes"
            notes.append(f"Ids match only within each of the {files:,} {parts}.")
            if not self.trace.derived:  # whose scopes use the same ids for different blocks
                notes.append("If they are pieces of one log, add --shared-ids.")
        if self.guessed_lengths:
            notes.append(
                f"The length of {plural(self.guessed_lengths, 'request')} is unknown or does not fit the "
                "ids, so those blocks count as full in the token figures."
            )
        return " ".join(notes)

    @property
    def coverage_note(self) -> str:
        """For a share that is shown without its table's account of the rows."""
        if not self.without_ids:
            return ""
        return (
            f"Reuse is that of the {plural(self.rows.height, 'request')} with block ids, and leaves out the "
            f"tokens of the other {self.without_ids:,}."
        )

    @property
    def sizing_note(self) -> str:
        """Why a size may not be the one to buy for a model."""
        notes = []
        if len(self.models) > 1:
            notes.append(
                f"All {len(self.models):,} models share one cache here, with blocks of equal size. "
                "Select one (--only-model) to size its own."
            )
        if self.sampled:
            notes.append("Sizes are for this sample. The whole trace needs more, roughly in proportion.")
        return " ".join(notes)

    def table(
        self,
        columns: pl.LazyFrame | pl.DataFrame | Mapping[str, object],
        name: str,
        title: str,
        *notes: str,
        kept: Kept | None = None,
    ) -> Table:
        """`kept` is the rows behind the table, by default every scored request."""
        frame = pl.DataFrame(columns) if isinstance(columns, Mapping) else columns
        note = " ".join(filter(None, (*notes, self.counting_note)))
        return (kept or self._scored).table(frame, f"reuse.{name}", title, note)

    def grouped(self, values: pl.DataFrame | None = None, by: By = None, *needs: Needs) -> Kept:
        """The scored requests that meet the needs, with `values` beside them, ready to aggregate."""
        frame = self.rows if values is None else self.rows.hstack(values)
        if wanted := [labels.keyed(name) for name in keys_of(by) if name in labels.names(self.trace)]:
            frame = frame.with_columns(self.columns(*wanted))
        kept = Rows.of(replace(self.trace, requests=frame[self.warmup :].lazy()), by).keep(*needs)
        unscored = {"no block ids": self.without_ids, "warm-up": self.warmup}
        return replace(kept, left_earlier=unscored)

    @cached_property
    def _scored(self) -> Kept:
        return self.grouped()

    def columns(self, *names: str | pl.Expr) -> pl.DataFrame:
        """Further columns of the trace, for these requests."""
        return self.trace.requests.select(names).collect()[self.rows["position"]]

    def labels(self, requests: Array | None = None) -> pl.DataFrame:
        """`id`, `source_row`, `arrival` and `model`. Ids are long, so they are read only when asked for."""
        rows = self.rows if requests is None else self.rows[requests]
        ids = self.trace.requests.select("id").collect().to_series().gather(rows["position"])
        return rows.select(ids, "source_row", "arrival", "model")


def share(counts: pl.Series, whole: int) -> pl.Series:
    # polars multiplies by a scalar's reciprocal, which would leave a full share a hair below 1.
    return pl.Series(counts.to_numpy() / whole) if whole else counts.cast(pl.Float64).clear(len(counts))


def _no_ids(trace: Trace) -> NoBlockIds:
    where = f"The selected rows of {trace.name} have" if trace.selection else f"{trace.name} has"
    return NoBlockIds(
        " ".join([f"{where} no block ids, so reuse cannot be measured.", *reuse_without_ids(trace)])
    )
