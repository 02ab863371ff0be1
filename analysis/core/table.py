"""The result of every analysis: a polars table that knows which rows it was made from."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import polars as pl

from traceio.common.notebook import as_written

FORMAT_VERSION = 1


class Table(pl.DataFrame):
    """A `polars.DataFrame`, with the account of the trace's rows behind it.

    `used` plus the counts in `left_out` is the number of selected requests. Where the trace lacks what
    the analysis needs, the table is empty and `note` says why. Frames derived from it carry no account.
    """

    name: str = ""
    title: str = ""
    used: int | None = None
    left_out: Mapping[str, int] = {}
    note: str = ""
    _series: Sequence[str] = ()  # the columns that tell the lines of a figure apart
    _period: str = ""
    _traces: Sequence[str] = ()  # where several stand side by side, all their names
    _remarks: Sequence[str] = ()  # the parts of the note
    _marks: Sequence[str] = ()  # what its figure must say of the data, as it travels alone

    @classmethod
    def of(
        cls,
        frame: pl.DataFrame,
        name: str,
        title: str,
        *,
        used: int,
        left_out: Mapping[str, int] | None = None,
        note: str = "",
    ) -> Table:
        table = cls(frame.get_columns())
        table.name, table.title, table.used, table.note = name, title, used, note
        table._remarks = [note] if note else []
        table.left_out = {reason: rows for reason, rows in (left_out or {}).items() if rows}
        return table

    @property
    def account(self) -> str:
        """Rows used and left out, then the note, in sentences."""
        if self.used is None:
            return ""
        reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in self.left_out.items())
        text = f"Rows used: {self.used:,}. Left out: {sum(self.left_out.values()):,}"
        return f"{text}{f' ({reasons})' if reasons else ''}. {self.note}".strip()

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "table": self.name,
            "used": self.used,
            "left_out": dict(self.left_out),
            "note": self.note,
            "data": records(self),
        }

    def write_csv(self, *args: Any, **options: Any) -> Any:
        """As in polars, but text that a spreadsheet would run as a formula gets a leading apostrophe."""
        plain = pl.DataFrame(self.get_columns()).with_columns(
            pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1"),
            (pl.selectors.duration().dt.total_nanoseconds() / 1e9).round(9),
        )
        return plain.write_csv(*args, **options)

    def __str__(self) -> str:
        return "\n".join(part for part in (self.title, super().__str__(), self.account) if part)

    def _repr_html_(self, *, _from_series: bool = False) -> str:
        body = super()._repr_html_(_from_series=_from_series)
        if self.used is not None:
            body = f"<b>{html.escape(self.title)}</b>{body}<small>{html.escape(self.account)}</small>"
        return as_written(body)


def records(frame: pl.DataFrame) -> list[dict[str, Any]]:
    """Rows as strict JSON values: instants as ISO text, durations as seconds, NaN as null."""
    return [{key: _json_value(value) for key, value in row.items()} for row in frame.iter_rows(named=True)]


def _json_value(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
