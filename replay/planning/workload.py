"""The chosen rows, read once: their lengths stay in memory, and everything else waits on disk."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import polars as pl

from replay.planning.choose import TRACED_INPUT, UNUSABLE, Choice
from traceio import scopes
from traceio.common.errors import TraceError
from traceio.trace import Trace
from traceio.values import blockcounts

BATCH_ROWS = 256  # read back inside the send loop, so one batch must take well under a millisecond
_WINDOW_ROWS = 64 * BATCH_ROWS

# What vLLM accepts. Every 64-bit seed is.
ACCEPTED = {
    "temperature": pl.col("temperature").is_between(0, 2),
    "top_p": pl.col("top_p").is_between(0, 1, closed="right"),
    "frequency_penalty": pl.col("frequency_penalty").is_between(-2, 2),
    "presence_penalty": pl.col("presence_penalty").is_between(-2, 2),
}
SAMPLING = (*ACCEPTED, "seed")
_ON_DISK: tuple[str | pl.Expr, ...] = (
    *("id", "source_row", "model", "latency_s", "input_tokens", "block_ids", "body", "seed", "session"),
    *(pl.when(accepted).then(name).alias(name) for name, accepted in ACCEPTED.items()),
)
_IN_MEMORY = (
    pl.col("arrival").dt.epoch("ns"),
    TRACED_INPUT.alias("traced_input"),
    TRACED_INPUT.alias("logged_input"),  # stays where the tokenizer's count replaces the one above
    (TRACED_INPUT - pl.col("input_tokens")).alias("trace_offset"),
    pl.col("output_tokens"),
    pl.col("max_tokens"),
    pl.col("model").cast(pl.Categorical),
    UNUSABLE.alias("skip"),
    pl.col("body").is_not_null().alias("own_prompt"),
    (pl.col("block_ids").list.len() > 0).fill_null(False).alias("has_ids"),
    *((~accepted).fill_null(False).alias(f"drop_{name}") for name, accepted in ACCEPTED.items()),
)


class Workload:
    """`lengths` has a row for each chosen row, and `batches` gives their other columns.

    `inspect(body)` gives a logged request's token count and whether it is constrained. With `keep=False`
    nothing goes to disk, which is enough for a plan.
    """

    def __init__(
        self, trace: Trace, choice: Choice, inspect: Callable[[str], tuple[int | None, bool]], keep: bool
    ) -> None:
        self.trace, self.rule, self._keys = trace, choice.rule, choice.keys
        self.sessions = choice.sessions  # only a plan needs them
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it has no name, so even kill -9 leaves nothing
        self._starts, self._ends = [0], [0]  # of the stored batches, in rows and in bytes
        parts, self._namespace = [], scopes.namespace(trace.requests)
        try:
            for rows in _rows_at(trace, choice.keys, pl.all()):
                _check_block_ids(rows, trace)
                parts.append(_lengths(rows, inspect))
                if keep:
                    self._store(rows.select(*_ON_DISK, self._namespace))
        except BaseException:
            self._file.close()
            raise
        self.lengths = pl.concat(parts, rechunk=False)

    def batches(self, first_row: int = 0) -> Iterator[tuple[int, pl.DataFrame]]:
        """(number of its first row, batch), from the batch that holds `first_row`."""
        for index in range(int(np.searchsorted(self._starts, first_row, "right")), len(self._ends)):
            self._file.seek(self._ends[index - 1])
            data = self._file.read(self._ends[index] - self._ends[index - 1])
            yield self._starts[index - 1], pl.read_ipc_stream(data)

    def read_again(self, *without: str) -> Iterator[pl.DataFrame]:
        """The same columns in large batches, from the trace, for work that has no clock to keep."""
        columns = (name for name in _ON_DISK if str(name) not in without)
        return _rows_at(self.trace, self._keys, *columns, self._namespace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _store(self, rows: pl.DataFrame) -> None:
        for batch in rows.iter_slices(BATCH_ROWS):
            # The oldest layout copies just this slice's strings, where views would keep whole buffers.
            data = batch.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
            try:
                self._file.write(data)
            except OSError as error:
                raise no_room(error) from None
            self._ends.append(self._ends[-1] + len(data))
            self._starts.append(self._starts[-1] + len(batch))


def no_room(error: OSError) -> TraceError:
    return TraceError(
        f"The chosen rows do not fit in {tempfile.gettempdir()} ({error.strerror}). "
        "Set TMPDIR to a larger folder."
    )


def _rows_at(trace: Trace, all_keys: pl.DataFrame, *columns: str | pl.Expr) -> Iterator[pl.DataFrame]:
    """A window at a time: the ranges let a scan pass over the rest of the file, and it cannot read ahead."""
    for keys in all_keys.iter_slices(_WINDOW_ROWS):
        within = [_within(key) for key in keys]
        chosen = pl.col("source_row").is_in(keys["source_row"].implode())
        rows = trace.requests.filter(*within, chosen).select(columns).collect()
        if len(rows) != len(keys):
            raise TraceError(
                f"{trace.name}: each row needs an arrival and its own source_row. Use traceio.read."
            )
        yield rows


def _within(values: pl.Series) -> pl.Expr:
    # Python's datetime would lose the nanoseconds.
    whole = values.to_physical()
    least, most = (pl.lit(bound, pl.Int64).cast(values.dtype) for bound in (whole.min(), whole.max()))
    return pl.col(values.name).is_between(least, most)


def _lengths(rows: pl.DataFrame, inspect: Callable[[str], tuple[int | None, bool]]) -> pl.DataFrame:
    lengths = rows.select(*_IN_MEMORY, constrained=pl.lit(False))
    if not lengths["own_prompt"].any():
        return lengths
    seen = [
        (traced, False) if body is None or skip else inspect(body)
        for body, traced, skip in zip(rows["body"], lengths["traced_input"], lengths["skip"], strict=True)
    ]
    counts, constrained = zip(*seen, strict=True)
    return lengths.with_columns(
        traced_input=pl.Series(counts, dtype=pl.Int64), constrained=pl.Series(constrained)
    )


def _check_block_ids(rows: pl.DataFrame, trace: Trace) -> None:
    """Every full block needs an id, and a partial last one may have one."""
    size, ids = trace.block_size or 1, pl.col("block_ids").list.len().cast(pl.Int64)
    fits = blockcounts.fits(TRACED_INPUT, ids, size)
    wrong = rows.filter(UNUSABLE.is_null(), pl.col("body").is_null(), ids > 0, ~fits)
    if wrong.is_empty():
        return
    row, length, count = wrong.select("source_row", TRACED_INPUT, ids).row(0)
    fitting = blockcounts.fitting_size(pl.Series([length]), pl.Series([count]))
    remedy = f"--block-size {fitting} would fit" if fitting else "No block size fits"
    raise TraceError(
        f"{trace.name}, row {row + 1}: {length:,} tokens need {blockcounts.needed(length, size):,} block ids "
        f"at block size {size}, and it has {count:,}. {remedy}."
    )
