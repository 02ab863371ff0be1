"""Langfuse's observations, from its storage export or, in camel case, its API."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from traceio.formats import calls
from traceio.formats.record import Cells, Derived, Format, NoRequest, Skip
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

_TYPES = "generation|span|event|agent|tool|chain|retriever|evaluator|embedding|guardrail"
_COUNTS = {"usage", "usage_details", "usagedetails", "prompttokens", "completiontokens"}
_CACHED = ("input_cached_tokens", "input_cache_read", "cache_read_input_tokens")


@functools.lru_cache(maxsize=4096)
def _counts(details: str) -> tuple[Any, Any, Any]:
    """Input, output and cached tokens. The keys are the integration's own, and should not overlap."""
    usage = {coerce.fold(key): n for key, n in calls.as_object(details).items()}
    known = {key: count for key, n in usage.items() if (count := coerce.integer(n)) is not None}
    odd = any(not coerce.is_missing(n) for key, n in usage.items() if key not in known)
    if odd or not isinstance(coerce.structure(details), dict | list):
        return details, None, None  # which is then refused as a count
    for side in {"input", "output"}.intersection(usage).difference(known):
        known = {key: n for key, n in known.items() if side not in key}  # the other parts are not the whole
    inputs = [n for key, n in known.items() if "input" in key or key == "prompt_tokens"]
    outputs = [
        n for key, n in known.items() if "output" in key or key in ("completion_tokens", "reasoning_tokens")
    ]
    cached = next((known[key] for key in _CACHED if key in known), None)
    for names in (("input", "output", "total"), ("prompt_tokens", "completion_tokens", "total_tokens")):
        read, written, total = map(known.get, names)
        if read is not None and total == read + (written or 0) and (cached or 0) <= read:
            return read, written, cached  # the other keys are parts of these
    return sum(inputs) if inputs else None, sum(outputs) if outputs else None, cached


def _usage(place: int) -> Derived:
    def compute(cells: Cells) -> pl.Series:
        import polars as pl

        details = cells.text("usage_details").fill_null(cells.text("usagedetails"))
        return pl.Series([text and coerce.text(_counts(text)[place]) for text in details], dtype=pl.String)

    return Derived("usage_details usagedetails", compute)


def _generation(row: dict[str, Any]) -> Mapping[str, Any] | NoRequest:
    if (kind := str(row.get("type")).strip().lower()) != "generation":
        return NoRequest(calls.EMBEDDING if kind == "embedding" else calls.OTHER)
    usage = calls.as_object(row.get("usage"))
    details = calls.as_object(row.get("usage_details") or row.get("usagedetails")) or usage
    model = row.get("provided_model_name") or row.get("providedmodelname") or row.get("model")
    if "embed" in str(model).lower() and not coerce.integer(details.get("output")):
        return NoRequest(calls.EMBEDDING)
    given = coerce.structure(row.get("input"))
    added = {"body": calls.whole_request(given if isinstance(given, dict) else {"messages": given})}
    in_tokens = str(usage.get("unit") or "tokens").lower() == "tokens"
    nothing = calls.uncounted(details.get("input"), details.get("output")) and not any(
        map(coerce.integer, details.values())
    )
    return added if in_tokens and not nothing else added | dict.fromkeys(row.keys() & _COUNTS)


LANGFUSE = Format(
    "langfuse",
    marks=(f"start_time trace_id type={_TYPES}", f"starttime traceid type={_TYPES}"),
    columns={
        "arrival": "start_time starttime",
        "end": "end_time endtime",
        "first_token": "completion_start_time completionstarttime",
        "ok": "level",
        "model": "provided_model_name providedmodelname model",
        "input_tokens": "usage.input prompttokens",
        "output_tokens": "usage.output completiontokens",
        "session": "session_id sessionid",
        "user": "user_id userid",
        "parameters": "model_parameters modelparameters",
        "body": "body",
        "messages": "",
        "prompt": "",
    },
    needs=("arrival",),
    derived={"input_tokens": _usage(0), "output_tokens": _usage(1), "cached_tokens": _usage(2)},
    skips=(Skip(calls.EMBEDDING, "name", when={"openai-embedding"}),),
    unfold=calls.amended(_generation, texts="input output"),
)
