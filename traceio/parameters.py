"""Sampling parameters, from their raw JSON text to typed columns.

A trace repeats a few settings, so the work is done once for each distinct text.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import polars as pl

from traceio import coerce, vectors

Rule = tuple[Callable[[Any], Any], type[pl.DataType]]

RULES: dict[str, Rule] = {
    name: (coerce.integer, pl.Int64) if name in ("seed", "max_tokens") else (coerce.number, pl.Float64)
    for name in coerce.PARAMETERS
}

_NULL = msgspec.Raw(b"null")
_decode = msgspec.json.Decoder(
    msgspec.defstruct(
        "Parameters", [(name, msgspec.Raw, _NULL) for name in coerce.PARAMETERS], forbid_unknown_fields=True
    )
).decode


def typed(raw: pl.Series, rules: Mapping[str, Rule] = RULES) -> tuple[pl.DataFrame, Counter[tuple[str, str]]]:
    """The typed columns, and how many values of each parameter were coerced or nulled, by kind.

    The column `model_parameters` is `raw` again, with equal texts sharing their memory.
    """
    texts, places = vectors.distinct(raw)
    uses = pl.Series(np.bincount(places.drop_nulls().to_numpy(), minlength=len(texts)))
    tally: Counter[tuple[str, str]] = Counter()
    rows = []
    for at, text in enumerate(texts.to_list()):
        try:
            rows.append(msgspec.structs.astuple(_decode(text)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            found = coerce.parameters(text)
            if found is None and not coerce.is_missing(text):
                tally["model_parameters", "not an object: nulled"] += uses[at]
            found = found or {}
            if found.keys() - rules.keys():
                tally["model_parameters", "other keys: kept raw"] += uses[at]
            rows.append(
                tuple(json.dumps(found.get(name), default=str).encode() for name in coerce.PARAMETERS)
            )
    columns = [texts.alias("model_parameters")]
    for at, name in enumerate(coerce.PARAMETERS):
        values = pl.Series([str(row[at], "utf-8") for row in rows], dtype=pl.String)
        columns.append(_coerce(values, uses, name, rules[name], tally).alias(name))
    return pl.DataFrame(columns)[places] if rows else pl.DataFrame(columns).clear(len(raw)), tally


def _coerce(
    values: pl.Series, uses: pl.Series, name: str, rule: Rule, tally: Counter[tuple[str, str]]
) -> pl.Series:
    plain, dtype = rule
    fast = values.cast(pl.Int64, strict=False) if dtype is pl.Int64 else None
    kinds = {}

    def convert(text: str) -> Any:
        value = json.loads(text) if len(text) < 4000 or not text.lstrip("-").isdigit() else float("inf")
        result = plain(value)
        if kind := _kind(value, result):
            kinds[text] = kind
        return result

    result = vectors.complete(values, fast, convert, dtype).values
    if kinds:
        odd = pl.DataFrame({"text": values, "uses": uses}).filter(pl.col("text").is_in(list(kinds)))
        for text, count in odd.group_by("text").sum().iter_rows():
            tally[name, kinds[text]] += count
    return result


def _kind(value: Any, result: Any) -> str | None:
    if isinstance(value, str):
        if result is not None:
            return "number as text: coerced"
        return f'text "{value}": nulled' if value in ("null", "inf", "None", "") else "other text: nulled"
    if value is None or result is not None:
        return None
    names = {bool: "bool", list: "list", dict: "object"}
    return f"{names.get(type(value), 'number out of range or not whole')}: nulled"
