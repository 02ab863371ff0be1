"""The changes that `reshape` makes, in their order, each with a phrase that says what it did."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real

import numpy as np
import polars as pl

from traceio.common import cache
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.reshaping import lengths, users
from traceio.reshaping.rows import LENGTH, NUM_IDS, Requests, gathered, sessions, with_arrivals

# What the traced server did with the old workload says nothing about the new one.
_MEASURED = ("latency_s", "ttft_s", "cached_tokens")
_FACTORS = ("users", "speed", "prompts", "outputs", "prefixes")


@dataclass(frozen=True)
class Changes:
    """The arguments of `Trace.reshape`."""

    users: float
    speed: float
    prompts: float
    outputs: float
    prefixes: float
    min_input: int | None
    max_input: int | None
    min_output: int | None
    max_output: int | None
    common: int | None
    shift_s: float | None
    seed: int

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
            if name in _FACTORS:
                fine, wanted = 1e-6 <= number <= 1e6, "a factor from 0.000001 to 1000000, such as 0.5 or 2"
            elif name == "shift_s":
                fine, wanted = value is None or 0 <= number < math.inf, "seconds, 0 or more"
            else:
                least = 2 if name == "common" else 0
                fine = (value is None and name != "seed") or (isinstance(value, Integral) and number >= least)
                wanted = f"a whole number, {least} or more"
            if not fine:
                raise TraceError(f"{name} is {value!r:.40}. Give {wanted}.")
        if self.shift_s is not None and self.users <= 1:
            raise TraceError("A shift moves the new users. Give --users above 1, or leave it out.")
        if self.common is not None and self.users == self.prefixes == 1:
            raise TraceError("--common goes with --users or --prefixes.")

    def apply(self, source: Requests) -> Requests | None:
        """None if nothing is to change."""
        key = cache.digest(source.fingerprint, repr(self))
        rows, block_size, steps = self._changed(source.rows, source.block_size, source.timed, key)
        if not steps:
            return None
        before = (
            source.derived if source.derived and not source.selection else (f"from {source.described()}",)
        )
        return replace(
            source, rows=rows.lazy(), block_size=block_size, fingerprint=key, derived=(*before, *steps)
        )

    def _changed(
        self, requests: pl.LazyFrame, block_size: int | None, timed: bool, salt: str
    ) -> tuple[pl.DataFrame, int | None, list[str]]:
        """The new rows, their block size, and the phrases."""
        if self.speed != 1 and not timed:
            raise TraceError("The trace has no times, so it has no speed to change.")
        if self.prefixes != 1 and not block_size:
            raise TraceError("The trace has no block ids, so it has no prefixes to scale.")
        (rows,), old_size = gathered([requests], salt), block_size
        if self.users > 1 or self.prompts != 1 or self.prefixes != 1:
            rows = _without_text(rows)
        if (self.prompts, self.prefixes) != (1, 1):
            rows, block_size = lengths.prompts(rows, self.prompts, self.prefixes, block_size, self.common)
        if self.outputs != 1:
            rows = rows.with_columns(lengths.times(n, self.outputs) for n in ("output_tokens", "max_tokens"))
        steps = list(self._scaled("prompts", "prefixes", "outputs"))
        if block_size != old_size:
            steps.append(f"in blocks of {block_size:,} tokens")
        if limits := dict(self._limits()):
            session, before = sessions(rows), len(rows)
            outside = rows.select(pl.any_horizontal(limits.values()).fill_null(False)).to_series().to_numpy()
            rows = rows.filter(~np.isin(session, session[outside]))
            if rows.is_empty():
                raise TraceError(f"No whole session has {' and '.join(limits)} tokens. Widen the limits.")
            steps.append(f"{' and '.join(limits)} tokens ({len(rows):,} of {before:,} requests)")
        if self.users != 1:
            before = len(rows)
            rows = users.scaled(
                rows, self.users, block_size,
                timed=timed, common=self.common, shift_s=self.shift_s, seed=self.seed, tag=salt[:4],
            )  # fmt: skip
            if not math.isclose(reached := len(rows) / before, self.users, rel_tol=0.1):
                note(f"Whole sessions give {reached:.3g} times the requests, not {self.users:g}.")
            shift = "" if self.shift_s is None else f", shifted by up to {self.shift_s:g} s"
            steps.append(
                f"users x{self.users:.12g} ({before:,} to {len(rows):,} requests{shift}, seed {self.seed})"
            )
        if self.common:
            steps.append(f"prefixes common from {self.common:,} sessions")
        if self.speed != 1:
            rows = _at_speed(rows, self.speed)
        if any(self._scaled(*_FACTORS)):
            rows = rows.with_columns(pl.lit(None, rows.schema[name]).alias(name) for name in _MEASURED)
        return rows, block_size, [*steps, *self._scaled("speed")]

    def _scaled(self, *names: str) -> Iterator[str]:
        return (f"{name} x{factor:.12g}" for name in names if (factor := getattr(self, name)) != 1)

    def _limits(self) -> Iterator[tuple[str, pl.Expr]]:
        """Each limit in words, and the requests that break it."""
        for side, length in (("input", LENGTH), ("output", pl.col("output_tokens"))):
            if (least := getattr(self, f"min_{side}")) is not None:
                yield f"{side}s of at least {least:,}", length < min(least, 2**63 - 1)
            if (most := getattr(self, f"max_{side}")) is not None:
                yield f"{side}s of at most {most:,}", length > min(most, 2**63 - 1)


def _without_text(rows: pl.DataFrame) -> pl.DataFrame:
    """A replay sends a row's own text, whatever its length and ids say."""
    text_only = pl.col("body").is_not_null() & NUM_IDS.is_null()
    if rows.select((text_only & (NUM_IDS.count().over("id_scope") == 0)).any()).item():
        raise TraceError(
            "The trace holds prompts as text, which cannot be scaled, and whose copies would all hit the "
            "cache. Turn them into block ids first: datasys-trace bucketize LOG --tokenizer MODEL -o OUT"
        )
    if count := rows.select(text_only.sum()).item():
        note(f"{plural(count, 'request')} with text and no block ids lost the text, and so all reuse.")
    return rows.with_columns(body=pl.lit(None, pl.String))


def _at_speed(rows: pl.DataFrame, speed: float) -> pl.DataFrame:
    times = rows["arrival"].to_physical().to_numpy()
    offsets = (times - times[0]) / speed
    if times[0] + offsets.max() >= 2**63:
        raise TraceError(f"At a speed of {speed:g} the trace would last for centuries. Give a higher one.")
    rows = with_arrivals(rows, times[0] + offsets.round().astype(np.int64))
    return rows.with_columns(pl.col("think_s") / speed)
