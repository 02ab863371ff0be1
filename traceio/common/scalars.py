"""NumPy's numbers as Python's, since a sweep in a notebook passes them and JSON cannot hold them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from traceio.common.durations import duration_given, unwrapped


def make_plain(settings: Any, durations: Collection[str] = ()) -> None:
    """Convert the fields of a frozen dataclass in place. Those among `durations` become seconds."""
    for name, value in ((field.name, getattr(settings, field.name)) for field in fields(settings)):
        object.__setattr__(
            settings, name, _plain(duration_given(value, name) if name in durations else value)
        )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return unwrapped(value)
