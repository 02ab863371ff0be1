"""What a sweep varies, and over which values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from analysis.core.rows import listed
from traceio.common.errors import TraceError

MOST = 100  # loads, and repeats
FLAGS = {"speed": "--speeds", "concurrency": "--concurrencies", "session_rate": "--session-rates"}


@dataclass(frozen=True)
class Loads:
    """`setting` is the option of a single run that takes each of the `values`, which ascend."""

    setting: str
    values: list[float]

    @classmethod
    def of(cls, **lists: Any) -> Loads:
        """The arguments are named by their settings. A list may be text, as `1,2,4`."""
        given = {setting: values for setting, values in lists.items() if values is not None}
        if len(given) != 1:
            raise TraceError("Give one of --speeds, --concurrencies and --session-rates, as --speeds 1,2,4.")
        [(setting, values)] = given.items()
        values = values.split(",") if isinstance(values, str) else listed(values)
        if not 1 <= len(values) <= MOST:
            raise TraceError(f"{FLAGS[setting]} takes from 1 to {MOST} values, not {len(values):,}.")
        return cls(setting, sorted({_load(setting, value) for value in values}))

    def folder(self, load: float) -> str:
        return f"{self.setting.replace('_', '-')}-{load:.12g}"


def name_of(setting: str, load: float) -> str:
    return f"{setting.replace('_', ' ')} {load:.12g}"


def checked_repeats(repeats: object) -> int:
    if isinstance(repeats, bool) or not isinstance(repeats, Integral) or not 1 <= int(repeats) <= MOST:
        raise TraceError(f"--repeats must be a whole number from 1 to {MOST}, not {repeats!r}.")
    return int(repeats)


def _load(setting: str, value: object) -> float:
    whole = setting == "concurrency"
    try:
        # Rounded as in its folder's name, so that no two loads share one.
        number = float(f"{float(value):.12g}") if isinstance(value, str | Real) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 < number < 2**31 or (whole and not number.is_integer()):
        raise TraceError(
            f"{FLAGS[setting]} takes {'whole ' if whole else ''}numbers above 0, as 1,2,4, not {value!r:.60}."
        )
    return int(number) if whole else number
