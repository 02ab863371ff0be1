"""NumPy's numbers as Python's, since a sweep in a notebook passes them and JSON cannot hold them."""

from __future__ import annotations

from dataclasses import fields
from typing import Any


def make_plain(settings: Any) -> None:
    """Convert the fields of a frozen dataclass in place."""
    for field in fields(settings):
        object.__setattr__(settings, field.name, _plain(getattr(settings, field.name)))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.item() if getattr(value, "ndim", None) == 0 else value
