"""Compare reported, sent and real token counts, and give each difference its cause.

Real against sent tests the server and the replay. Sent against reported tests the trace. The causes of a
comparison add up to its difference, request by request.
"""

from collections.abc import Iterator

import polars as pl
from msgspec.structs import replace
from polars import col

from replay.planning.choose import OVER_CONTEXT
from replay.store.summary import Agreement, Cause, Counts, Side

UNEXPLAINED = "unexplained"
TRACE_OFFSET = "trace offset"
NO_USAGE = "no usage"
STOPPED_EARLY = "stopped early"

# The plan's columns on how it sized each request, and what stands in for them in a table made without one.
SIZING = {
    "traced_input": col("reported_input"),
    "length": col("sent_input"),
    "own_prompt": pl.lit(False),
    "forced": pl.lit(True),
    "capped": pl.lit(0),
}
_OK = col("status") == "ok"


class _Check:
    """One column against another. `shares` gives the tokens that each cause accounts for in a row."""

    def __init__(self, ours: str, theirs: str, shares: dict[str, pl.Expr], from_usage: bool = False) -> None:
        self._difference = difference = pl.when(_OK).then(col(ours) - col(theirs))
        self._shares = {
            cause: pl.when(difference.is_not_null() & (share != 0)).then(share)
            for cause, share in shares.items()
        }
        if from_usage:
            self._shares[NO_USAGE] = pl.when(_OK & col(ours).is_null()).then(0)
        self._totals = Agreement()
        self._causes: dict[str, Cause] = {}

    def add(self, rows: pl.DataFrame) -> Iterator[pl.Expr]:
        """Count these rows in. For each cause that they have, give its name in the rows that have it."""
        known, totals = rows.select(self._difference).to_series().drop_nulls(), self._totals
        totals.compared += len(known)
        totals.matched += int((known == 0).sum())
        totals.unknown += rows.select(_OK.sum()).item() - len(known)
        totals.difference += int(known.sum())
        for share in rows.select(**self._shares):
            if len(tokens := share.drop_nulls().to_numpy()):
                cause = self._causes.setdefault(share.name, Cause(share.name))
                cause.requests += len(tokens)
                if share.name != NO_USAGE:
                    cause.difference = (cause.difference or 0) + int(tokens.sum())
                    ends = [
                        int(end)
                        for end in (cause.min, cause.max, tokens.min(), tokens.max())
                        if end is not None
                    ]
                    cause.min, cause.max = min(ends), max(ends)
                yield pl.when(share.is_not_null()).then(pl.lit(share.name))

    def totals(self) -> Agreement:
        return replace(self._totals, causes=sorted(self._causes.values(), key=lambda cause: -cause.requests))


class Audit:
    """Takes the requests a batch at a time. Only successful ones are compared; `served` ones have usage."""

    def __init__(self, offset: int, context: int | None, served: bool = True) -> None:
        self._checks = (*_input_checks(offset, served), *_output_checks(context, served))

    def add(self, rows: pl.DataFrame) -> pl.Expr:
        """Count these rows in, and give each one's causes as text."""
        named = [name for check in self._checks for name in check.add(rows)] or [pl.lit(None, pl.String)]
        causes = pl.concat_list(named).list.drop_nulls().list.unique(maintain_order=True)
        return causes.list.join("; ").replace("", None)

    def totals(self) -> Counts:
        real_input, sent_input, real_output, sent_output = (check.totals() for check in self._checks)
        return Counts(Side(real_input, sent_input), Side(real_output, sent_output))


def _input_checks(offset: int, served: bool) -> tuple[_Check, _Check]:
    traced, made_up = col("traced_input") - col("reported_input"), ~col("own_prompt")
    real = {UNEXPLAINED: col("real_input") - col("sent_input")}
    sent = {
        TRACE_OFFSET: pl.when(made_up & (traced == offset)).then(traced),
        "irregular trace offset": pl.when(made_up & (traced != offset)).then(traced),
        "tokenizer or template": pl.when(~made_up).then(traced),
        OVER_CONTEXT: col("length") - col("traced_input"),
        "template overhead": col("template_overhead"),
        "re-tokenisation drift": col("drift"),
    }
    return _Check("real_input", "sent_input", real, served), _Check("sent_input", "reported_input", sent)


def _output_checks(context: int | None, served: bool) -> tuple[_Check, _Check]:
    extra = col("real_output") - col("requested_output")
    filled = (col("real_input") + col("real_output") >= context) if context else pl.lit(False)
    short_at_limit = ((extra < 0) & filled).fill_null(False)
    stopped = (extra < 0) & ~short_at_limit & col("finish_reason").ne_missing("length")
    real: dict[str, pl.Expr] = {
        OVER_CONTEXT: pl.when(short_at_limit).then(extra),
        STOPPED_EARLY: pl.when(stopped).then(extra),
        UNEXPLAINED: pl.when(~short_at_limit & ~stopped).then(extra),
    }
    asked = col("requested_output") - col("reported_output")
    sent = {
        "capped output": col("capped"),
        OVER_CONTEXT: pl.when("forced").then(asked - col("capped")),
        "free output": pl.when(~col("forced")).then(asked),
    }
    against_sent = _Check("real_output", "requested_output", real, served)
    return against_sent, _Check("requested_output", "reported_output", sent)


def unexplained(counts: Counts) -> dict[str, int]:
    """For each side that has any, the requests whose real count differs for no known reason."""
    return {side: odd for side, _, _, found in counts.each() if (odd := found.requests_with(UNEXPLAINED))}
