"""The one definition of each coercion, a value at a time.

`text`, `number` and `integer` never fail: what they cannot read is null. The others read the fields that
results depend on, and raise `BadValue` with a phrase that completes "the value ...".
`traceio.values.vectors` does the same work on whole columns, and tests hold it to this file.
"""

from __future__ import annotations

import ast
import functools
import json
import math
import re
from datetime import date
from decimal import Decimal
from typing import Any

INT64 = range(-(2**63), 2**63)
MAX_COUNT = 2**31 - 1  # so that no sum over a trace can overflow
NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MAX_NS = 4_600_000_000 * 10**9  # 1824 to 2115, so that any difference of two times fits 64 bits
NULL_WORDS = frozenset({"", "\\n", "null", "none", "na", "n/a", "#n/a", "<na>", "nat", "-"})
PARAMETERS = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "max_tokens")
WHOLE_PARAMETERS = PARAMETERS[-2:]

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_SPACERS = re.compile("(?<=[0-9])[ '\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))")
_EITHER_MARK = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]*)?"),
}
_TIME = re.compile(
    r"(?:[A-Z]{3,9},? )??(?P<date>[0-9]{1,4}[-/. ]+(?:[0-9]{1,2}|[A-Z]{3,9})[-/., ]+[0-9]{1,4}"
    r"|[A-Z]{3,9}\.? [0-9]{1,2},? [0-9]{4})"
    r"(?:(?:T|,? +)(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?(?:\s?(?P<half>[AP]M))?"
    r" ?(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>[0-9]{2})(?::?(?P<zone_minute>[0-9]{2}))?)?)?"
)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_OK = {"default", "debug", "warning", "ok", "true", "yes", "1", "success", "succeeded", "completed"}
_FAILED = {"error", "false", "no", "0", "failed", "failure", "timeout", "cancelled", "canceled", "aborted"}


class BadValue(ValueError):
    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}; {remedy}" if remedy else problem)
        self.problem = problem


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in NULL_WORDS)


def text(value: Any) -> str | None:
    """Text as it is, and any other value as its JSON."""
    if value is None:
        return None
    if type(value) is int:
        return str(value)
    spelled = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_jsonable)
    # JSON can spell half a surrogate pair, which no table can hold.
    return spelled if spelled.isascii() else spelled.encode(errors="replace").decode()


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def number(value: Any) -> float | None:
    """A finite number, or its text. A bool, a list or other text is null."""
    exact = _exact(value)
    return float(exact) if exact is not None and math.isfinite(exact) else None


def integer(value: Any) -> int | None:
    """A whole number that fits 64 bits, or its text. Nothing is rounded."""
    if type(value) is int:
        return value if value in INT64 else None
    exact = _exact(value)
    return int(exact) if exact is not None and exact == int(exact) and int(exact) in INT64 else None


def _exact(value: Any) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    spelled = str(value).strip()
    return Decimal(spelled) if len(spelled) <= 400 and _NUMBER.fullmatch(spelled) else None


def decimal_mark(value: str) -> str | None:
    """The decimal mark that a number's spelling proves, if any."""
    value = _SPACERS.sub("", value.strip())
    if _EITHER_MARK.fullmatch(value):
        return None
    for mark, grouped in _GROUPED.items():
        if grouped.fullmatch(value) or (mark in value and _NUMBER.fullmatch(value.replace(mark, "."))):
            return mark
    return None


def quantity(value: Any, decimal: str | None = None) -> Decimal | None:
    """A number as people write it.

    `decimal` is the file's decimal mark, which decides what 1,234 and 1.234 mean. With none, a point marks
    decimals; with "?", not even that is taken for granted.
    """
    if is_missing(value):
        return None
    if isinstance(value, str):
        value = _SPACERS.sub("", value.strip()).replace("\u2212", "-")
        if _EITHER_MARK.fullmatch(value):
            if decimal == "?" or (decimal is None and "," in value):
                raise BadValue("may have decimals or thousands", "give the decimal mark with --decimal")
            mark = decimal or "."
        else:
            mark = decimal_mark(value) or "."
        if _GROUPED[mark].fullmatch(value):
            value = value.replace("," if mark == "." else ".", "")
        value = value.replace(mark, ".")
    if (exact := _exact(value)) is None:
        raise BadValue("is not a number")
    return exact


def count(value: Any, decimal: str | None = None) -> int | None:
    """A token count. A negative one is kept here, and means unknown."""
    spelled = str(value).strip()
    if spelled.lower() == "nan":
        return None
    if decimal in (None, "?"):
        # Of the two readings of 1,234 only one is whole. Both readings of 1,000 and 1.000 are.
        decimal = "." if "," in spelled and not spelled.endswith(",000") else "?"
    if (exact := quantity(value, decimal)) is None:
        return None
    if exact != int(exact):
        raise BadValue("is not a whole number")
    if abs(exact) > MAX_COUNT:
        raise BadValue(f"is past the largest count, {MAX_COUNT:,}")
    return int(exact)


def parameter(name: str, cell: str, decimal: str | None = None) -> int | float | str:
    """A sampling parameter in a table's cell: the number that it spells, else the text."""
    if name not in (*WHOLE_PARAMETERS, "max_completion_tokens"):
        decimal = "," if "," in cell else "."  # none of the others reaches a thousand
    elif decimal in (None, "?") and not cell.endswith("000"):
        decimal = "." if "," in cell or decimal is None else ","  # the one reading that is whole
    try:
        exact = quantity(cell, decimal)
    except BadValue:
        if _EITHER_MARK.fullmatch(cell.strip()):
            raise
        return cell
    return next((value for value in (integer(str(exact)), number(str(exact))) if value is not None), cell)


def duration(value: Any, decimal: str | None = None) -> float | None:
    if str(value).strip().lower() == "nan" or (exact := quantity(value, decimal)) is None:
        return None
    if not math.isfinite(exact):
        raise BadValue("is not a number")
    return float(exact)


def elapsed_ns(value: Any, unit: str, decimal: str | None = None) -> int | None:
    """A time given as a number of `unit`s, in nanoseconds. Digits past those are dropped."""
    if (exact := quantity(value, decimal)) is None:
        return None
    if abs(ns := int(exact * NS_PER_UNIT[unit])) > MAX_NS:
        fits = epoch_unit(float(exact))
        raise BadValue(f"is too large for a time in {unit}", f"--time-unit {fits} fits" if fits else "")
    return ns


def epoch_unit(value: float) -> str | None:
    """The unit in which `value` is a Unix time between 2001 and 2115."""
    return next((u for u, ns in NS_PER_UNIT.items() if 10**18 <= value * ns <= MAX_NS), None)


def named_unit(column: str) -> str | None:
    suffix = re.search(r"_(s|ms|us|ns)$", column)
    return suffix[1] if suffix else None


def instant_ns(value: Any, date_order: str | None = None) -> int | None:
    """A date and time as nanoseconds since the epoch. With no zone it is UTC."""
    if is_missing(value):
        return None
    if not (parts := _TIME.fullmatch(str(value).strip().upper())):
        raise BadValue("is not a time such as 2025-08-21T14:34:25.590Z")
    hour, minute, second, zone_hour, zone_minute = (
        int(parts[name] or 0) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    if hour > (12 if parts["half"] else 23) or zone_hour > 23 or max(minute, second, zone_minute) > 59:
        raise BadValue("is not a time of day")
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "PM" else 0)
    offset = (zone_hour * 60 + zone_minute) * (-1 if parts["sign"] == "-" else 1)
    days = (_date(parts["date"], date_order) - date(1970, 1, 1)).days
    seconds = ((days * 24 + hour) * 60 + minute - offset) * 60 + second
    ns = seconds * 10**9 + int((parts["fraction"] or "")[:9].ljust(9, "0"))
    if abs(ns) > MAX_NS:
        raise BadValue("is outside the years 1825 to 2114")
    return ns


def proven_date_order(value: str) -> str | None:
    """The order "dmy" or "mdy", where a date such as 31/01/2025 can be read only so."""
    parts = re.match(r"\s*([0-9]{1,2})[-/]([0-9]{1,2})[-/][0-9]{4}", value)
    if parts and int(parts[1]) > 12:
        return "dmy"
    return "mdy" if parts and int(parts[2]) > 12 else None


def _date(spelled: str, order: str | None) -> date:
    first, second, third = re.split(r"[-/., ]+", spelled)
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif len(third) != 4:
        raise BadValue("has no four-digit year")
    elif first.isalpha() or second.isalpha():
        year, month, day = (third, first, second) if first.isalpha() else (third, second, first)
    else:
        certain = "." in spelled or int(first) == int(second)
        order = order or ("dmy" if certain else proven_date_order(spelled))
        if order is None:
            raise BadValue("may have the day or the month first", "give --date-order dmy or mdy")
        year, month, day = (third, second, first) if order == "dmy" else (third, first, second)
    try:
        return date(int(year), _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month), int(day))
    except ValueError:
        raise BadValue("is not a date of the calendar") from None


def time_spelling(value: str) -> str:
    """How a valid time gives its zone."""
    parts = _TIME.fullmatch(value.strip().upper())
    if parts and (int(parts["zone_hour"] or 0) or int(parts["zone_minute"] or 0)):
        return "offset"
    return "UTC mark" if parts and (parts["utc"] or parts["sign"]) else "no zone"


def succeeded(value: Any) -> bool | None:
    """A status word, a bool or an HTTP status."""
    if is_missing(value):
        return None
    code = integer(value)
    word = str(value if code is None else code).strip().lower()
    if word in _OK or word in _FAILED:
        return word in _OK
    if code is not None and 200 <= code < 600:
        return code < 400
    raise BadValue("is not a status such as ok, error, true, false or an HTTP code")


def is_error(value: Any) -> bool:
    """Whether the cell of a column of errors holds one."""
    return not is_missing(value) and str(value).strip().lower() not in (
        "0",
        "0.0",
        "false",
        "no",
        "nan",
        "{}",
        "[]",
    )


def block_ids(value: Any) -> list[int] | None:
    """A list of ids, or its text. Unsigned 64-bit hashes wrap round, which keeps them distinct."""
    if isinstance(value, str):
        value = structure(value.strip().strip('"'))
    if isinstance(value, str) and not is_missing(value):
        # As NumPy prints them, or joined in one cell of a table.
        inner = value.strip().removeprefix("[").removesuffix("]").strip()
        value = re.split(r"\s*[,;|]\s*|\s+", inner)
    if is_missing(value):
        return None
    if not isinstance(value, list):
        raise BadValue("is not a list of block ids")
    ids = []
    for item in value:
        exact = item if type(item) is int else _exact(item)
        if exact is None or exact != int(exact) or not -(2**63) <= exact < 2**64:
            raise BadValue("holds an id that is not a whole number of 64 bits")
        if abs(int(exact)) >= 2**53 and not str(item).strip().lstrip("+-").isdigit():
            raise BadValue(
                "holds an id that a float has rounded, so different blocks may look alike",
                "read the original file, or keep the ids as integers or text",
            )
        ids.append(int(exact) - 2**64 if exact >= 2**63 else int(exact))
    return ids


def request_ids(value: Any) -> list[str] | None:
    """One id, or a list of them, or its text."""
    value = structure(value)
    if is_missing(value):
        return None
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise BadValue("is not a request's id or a list of them")
    return [text(item) or "" for item in items if not is_missing(item)]


def structure(value: Any) -> Any:
    """An object or list that a table holds as JSON or Python text. Other values stay as they are."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def parameters(value: Any) -> dict[str, Any] | None:
    """The raw sampling parameters by their usual names, or null where `value` is no object."""
    value = structure(value)
    return {fold(str(key)): item for key, item in value.items()} if isinstance(value, dict) else None


def outer_names(name: str) -> list[str]:
    """The objects that a dotted name may lie in."""
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A key or column name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())
