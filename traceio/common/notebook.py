"""What a notebook shows of an object."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape

_LEFT = 'style="text-align:left"'


def as_written(markup: str) -> str:
    """Without these classes, Jupyter typesets whatever stands between dollar signs, as in a model's name."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def facts_table(title: str, facts: Mapping[str, str]) -> str:
    """A row for each fact that has any text."""
    rows = "".join(
        f"<tr><th {_LEFT}>{label}</th><td {_LEFT}>{escape(text)}</td></tr>"
        for label, text in facts.items()
        if text
    )
    return as_written(f"<table><caption {_LEFT}><b>{escape(title)}</b></caption>{rows}</table>")
