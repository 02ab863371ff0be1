"""Sampling parameters, from their raw JSON text to typed columns.

A trace repeats a few settings, so the work is done once for each distinct text.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import polars as pl

from traceio.values import coerce, vectors

Rule = tuple[Callable[[Any], Any], type[pl.DataType]]

RULES: dict[str, Rule] = {
    name: (coerce.integer, pl.Int64) if name in coerce.WHOLE_PARAMETERS else (coerce.number, pl.Float64)
    for name in coerce.PARAMETERS
}

_NULL = msgspec.Raw(b"null")
_Parameters = msgspec.defstruct(
    "Parameters",
    [(name, msgspec.Raw, _NULL) for name in coerce.PARAMETERS],
    forbid_unknown_fields=True,
    gc=False,
)
_decode = msgspec.json.Decoder(_Parameters).decode


def typed(raw: pl.Series, rules: Mapping[str, Rule] = RULES) -> tuple[pl.DataFrame, Counter[tuple[str, str]]]:
    """The typed columns, and how many values of each parameter were coerced or nulled, by kind.

    The column `model_parameters` is `raw` again, with equal texts sharing their memory.
    """
    texts, places = vectors.distinct(raw)
    uses = np.bincount(places.drop_nulls().to_numpy(), minlength=len(texts)).tolist()
    tally: Counter[tuple[str, str]] = Counter()
    rows = []
    for at, text in enumerate(texts.to_list()):
        try:
            rows.append(_decode(text))
        except (msgspec.DecodeError, ValueError, RecursionError):
            found = coerce.parameters(text)
            if found is None and not coerce.is_missing(text):
                tally["model_parameters", "not an object: nulled"] += uses[at]
            found = found or {}
            if found.keys() - rules.keys():
                tally["model_parameters", "other keys: kept raw"] += uses[at]
            fields = (json.dumps(found.get(name), default=str).encode() for name in coerce.PARAMETERS)
            rows.append(_Parameters(*fields))
    columns = [texts.alias("model_parameters")]
    for name in coerce.PARAMETERS:
        plain, dtype = rules[name]
        spelled = list(map(bytes, map(attrgetter(name), rows)))
        values = {text: _value(text) for text in set(spelled)}
        results = {text: plain(value) for text, value in values.items()}
        kinds = {text: kind for text, value in values.items() if (kind := _kind(value, results[text]))}
        columns.append(pl.Series(name, [results[text] for text in spelled], dtype))
        for text, count in zip(spelled, uses, strict=True) if kinds else ():
            if text in kinds:
                tally[name, kinds[text]] += count
    return pl.DataFrame(columns)[places] if rows else pl.DataFrame(columns).clear(len(raw)), tally


def _value(text: bytes) -> Any:
    try:
        return int(text) if text.isdigit() else json.loads(text)
    except ValueError:  # Python refuses numbers of thousands of digits
        return float("inf")


def _kind(value: Any, result: Any) -> str | None:
    """What was done to a value, unless it was taken as it stood."""
    if isinstance(value, str):
        if result is not None:
            return "number as text: coerced"
        return f'text "{value}": nulled' if value in ("null", "inf", "None", "") else "other text: nulled"
    if value is None or result is not None:
        return None
    names = {bool: "bool", list: "list", dict: "object"}
    return f"{names.get(type(value), 'number out of range or not whole')}: nulled"
