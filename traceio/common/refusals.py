"""What to do when a server says "not now" or "not you"."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from traceio.common.display import note

Value = TypeVar("Value")

_BUSY = (429, 500, 502, 503, 504)
_PAUSES_S = (1, 2, 4, 8, 16)
_LONGEST_PAUSE_S = 600


def retry_after_s(header: str) -> float | None:
    """The header holds seconds or a date."""
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", header):
        return float(header)
    try:
        return max(0.0, mktime_tz(date) - time.time()) if (date := parsedate_tz(header)) else None
    except (ValueError, OverflowError):
        return None


def patiently(ask_hub: Callable[[], Value]) -> Value:
    """Ask again while the Hub is busy. Its client does so only for some calls, and in some versions."""
    for usual_s in _PAUSES_S:
        try:
            return ask_hub()
        except Exception as error:  # that of whichever HTTP library the client uses
            status, asked_s = _answer(error)
            pause_s = usual_s if asked_s is None else asked_s
            if status not in _BUSY or pause_s > _LONGEST_PAUSE_S:
                raise
        note(f"The Hub answers {status}. Trying again in {pause_s:.0f} s.")
        time.sleep(pause_s)
    return ask_hub()


def hub_remedy(error: BaseException) -> str:
    """A sentence on what would get past the Hub's refusal, or nothing for another error."""
    status, asked_s = _answer(error)
    if status in (401, 403):
        return "If it is gated or private, get access on its Hub page, and set HF_TOKEN to your token."
    if status in _BUSY:
        return f"The Hub is busy: try again {f'in {asked_s:,.0f} s' if asked_s else 'later'}."
    return ""


def _answer(error: BaseException | None) -> tuple[int | None, float | None]:
    """The HTTP status behind an error, which the client may have wrapped, and the pause that it asks for."""
    while error is not None:
        response: Any = getattr(error, "response", None)
        if response is not None:
            return response.status_code, retry_after_s(response.headers.get("Retry-After", "").strip())
        error = error.__cause__
    return None, None
