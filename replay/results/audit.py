"""Compare reported, sent and real token counts, and give each difference its cause.

Real against sent tests the server and the replay. Sent against reported tests the trace. The causes of a
comparison add up to its difference, request by request.
"""

from __future__ import annotations

from typing import Any

import polars as pl

UNEXPLAINED = "unexplained"
NO_USAGE = "no usage"

COMPARISONS = {
    ("input", "real_vs_sent"): ("real_input", "sent_input"),
    ("input", "sent_vs_reported"): ("sent_input", "reported_input"),
    ("output", "real_vs_sent"): ("real_output", "requested_output"),
    ("output", "sent_vs_reported"): ("requested_output", "reported_output"),
}

c = pl.col


def usual_offset(offsets: pl.Series) -> int:
    """The commonest difference between a trace's own two input counts."""
    return min(offsets.drop_nulls().mode().to_list(), key=lambda offset: (abs(offset), offset), default=0)


def _causes(offset: int, context: int | None) -> dict[tuple[str, str], dict[str, pl.Expr]]:
    """For each comparison, the tokens that each cause accounts for in a row."""
    traced = c("traced_input") - c("reported_input")
    made_up = ~c("own_prompt")
    extra = c("real_output") - c("requested_output")
    filled = (c("real_input") + c("real_output") >= context) if context else pl.lit(False)
    short_at_limit = ((extra < 0) & filled).fill_null(False)
    stopped = (extra < 0) & ~short_at_limit & c("finish_reason").ne_missing("length")
    asked = c("requested_output") - c("reported_output")
    return {
        ("input", "real_vs_sent"): {UNEXPLAINED: c("real_input") - c("sent_input")},
        ("input", "sent_vs_reported"): {
            "trace offset": pl.when(made_up & (traced == offset)).then(traced),
            "irregular trace offset": pl.when(made_up & (traced != offset)).then(traced),
            "tokenizer or template": pl.when(~made_up).then(traced),
            "context limit": c("length") - c("traced_input"),
            "template overhead": c("template_overhead"),
            "re-tokenisation drift": c("drift"),
        },
        ("output", "real_vs_sent"): {
            "context limit": pl.when(short_at_limit).then(extra),
            "stopped early": pl.when(stopped).then(extra),
            UNEXPLAINED: pl.when(~short_at_limit & ~stopped).then(extra),
        },
        ("output", "sent_vs_reported"): {
            "capped output": c("capped"),
            "context limit": pl.when("forced").then(asked - c("capped")),
            "free output": pl.when(~c("forced")).then(asked),
        },
    }


class Audit:
    """Takes the results a batch at a time. Only successful requests are compared."""

    def __init__(self, offset: int, context: int | None) -> None:
        self._causes = _causes(offset, context)
        self._totals = {
            key: dict.fromkeys(("compared", "matched", "unknown", "difference"), 0) for key in COMPARISONS
        }
        self._found: dict[tuple[str, str], dict[str, dict[str, Any]]] = {key: {} for key in COMPARISONS}

    def add(self, rows: pl.DataFrame) -> pl.Series:
        """Count these rows in, and give each one's causes as text."""
        ok = c("status") == "ok"
        named = []
        for key, (ours, theirs) in COMPARISONS.items():
            difference = pl.when(ok).then(c(ours) - c(theirs))
            totals = rows.select(
                compared=difference.count(),
                matched=(difference == 0).sum(),
                unknown=(ok & difference.is_null()).sum(),
                difference=difference.sum(),
            )
            for name, value in totals.row(0, named=True).items():
                self._totals[key][name] += value
            shares = rows.select(
                pl.when(difference.is_not_null() & (share != 0)).then(share).alias(cause)
                for cause, share in self._causes[key].items()
            )
            for share in shares:
                if share.count():
                    self._count(key, share.name, share.drop_nulls())
                    named.append(pl.when(share.is_not_null()).then(pl.lit(share.name)))
            if (
                key[1] == "real_vs_sent"
                and (missing := rows.select(ok & c(ours).is_null()).to_series()).any()
            ):
                self._entry(key, NO_USAGE, None)["requests"] += missing.sum()
                named.append(pl.when(missing).then(pl.lit(NO_USAGE)))
        if not named:
            return pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        causes = pl.concat_list(named).list.drop_nulls().list.unique(maintain_order=True).list.join("; ")
        return rows.select(causes.replace("", None)).to_series()

    def totals(self) -> dict[str, dict[str, Any]]:
        counts: dict[str, dict[str, Any]] = {"input": {}, "output": {}}
        for (side, comparison), totals in self._totals.items():
            found = self._found[side, comparison].values()
            counts[side][comparison] = totals | {
                "causes": sorted(found, key=lambda cause: -cause["requests"])
            }
        return counts

    def _entry(self, key: tuple[str, str], cause: str, first: int | None) -> dict[str, Any]:
        entry = {"cause": cause, "requests": 0, "difference": first and 0, "min": first, "max": first}
        return self._found[key].setdefault(cause, entry)

    def _count(self, key: tuple[str, str], cause: str, differences: pl.Series) -> None:
        entry = self._entry(key, cause, differences[0])
        entry["requests"] += len(differences)
        entry["difference"] += differences.sum()
        entry["min"], entry["max"] = (
            min(entry["min"], int(differences.to_numpy().min())),
            max(entry["max"], int(differences.to_numpy().max())),
        )


def requests_with(counts: dict[str, dict[str, Any]], side: str, cause: str) -> int:
    """How many requests' real counts differ from the sent ones for this cause."""
    return sum(
        entry["requests"] for entry in counts[side]["real_vs_sent"]["causes"] if entry["cause"] == cause
    )
