"""Tables as a page shows them: plain names, percentages, nothing empty, and no remark twice."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from analysis.core.table import Table
from analysis.pages.page import Element, Figure, Section, Titled
from analysis.plots import style
from analysis.plots.tables import draw
from traceio.common.words import percent

_SHARE = re.compile(r"(.*_)?(share|rate)|share_of_.*|of_.*|target")
_NAMES = {
    "hits": "blocks hit",
    "hit_rate": "of blocks",
    "hit_tokens": "tokens hit",
    "token_hit_rate": "of tokens",
    "ttft_s": "TTFT (s)",
    "requests_per_s": "requests a second",
    "cv": "CV",
    "r2": "R²",
}
_AT_THE_TOP = ("Selected: ", "Derived, not recorded: ")


def lacking(title: str, why: str) -> Table:
    """Stands for an analysis that the trace cannot give."""
    return Table.of(pl.DataFrame(), "", title, used=0, left_out={why: 1})


@dataclass(frozen=True)
class Drawn(Figure):
    """A figure whose caption comes from its table."""

    table: Table | None = None


def figures_of(*tables: Table) -> list[Element]:
    """A table with no lines stays a table, for `tidy` to account for."""
    return [
        Drawn(draw(t, style.blank()), re.sub(r"\W", "-", "-".join([t.name, *t._series])), table=t)
        if t.height
        else t
        for t in tables
    ]


def tidy(sections: Sequence[Section]) -> list[Section]:
    """What is missing is listed in the last section, by reason."""
    said: set[str] = set()
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    result = []
    for section in sections:
        shared, sentence = _left_out_of_all(section)
        blocks: list[Element] = [sentence] if shared else []
        for block in section.blocks:
            if isinstance(block, Table) and block.is_empty():
                missing[_why_empty(block)][block.title.partition(",")[0]] = None
            elif isinstance(block, Table):
                blocks.append(Titled(plain(block), block.title, _remarks(block, said, shared)))
            elif isinstance(block, Drawn) and block.table is not None:
                blocks.append(replace(block, caption=_remarks(block.table, said, shared)))
            else:
                blocks.append(block)
        if blocks:
            result.append(Section(section.title, blocks))
    lines = [f"{'; '.join(titles)}: {why}." for why, titles in missing.items()]
    if lines:
        result[-1] = Section(result[-1].title, [*result[-1].blocks, "This page leaves out:", lines])
    return result


def _why_empty(table: Table) -> str:
    if table.used:
        return "none recorded, or too few rows"
    return ", ".join(reason for reason in table.left_out if reason != "failed") or (
        "every request failed" if table.left_out else "No row is selected"
    )


def _left_out_of_all(section: Section) -> tuple[dict[str, int], str]:
    """The rows that every table and figure of a section leaves out, and the sentence that says so once."""
    shown = [block.table if isinstance(block, Drawn) else block for block in section.blocks]
    tables = [table for table in shown if isinstance(table, Table) and table.height]
    others = any(isinstance(block, Figure | Titled) for block in shown)
    if others or len(tables) < 2 or len(set(map(_selected, tables))) > 1:
        return {}, ""
    shared = {
        reason: rows
        for reason, rows in tables[0].left_out.items()
        if all(table.left_out.get(reason) == rows for table in tables)
    }
    return shared, f"Of {_selected(tables[0]):,} requests, this section leaves out: {_listed(shared)}."


def _selected(table: Table) -> int:
    return (table.used or 0) + sum(table.left_out.values())


def _listed(left_out: dict[str, int]) -> str:
    return ", ".join(f"{reason} ({rows:,})" for reason, rows in left_out.items())


def _remarks(table: Table, said: set[str], shared: dict[str, int]) -> str:
    """Rows left out are always counted, here or for the section. A remark stands where it first applies."""
    new = [text for text in table._remarks if text not in said and not any(m in text for m in _AT_THE_TOP)]
    said.update(new)
    if own := {reason: rows for reason, rows in table.left_out.items() if reason not in shared}:
        lead = "Also left out" if shared else f"Left out of {_selected(table):,} requests"
        new.insert(0, f"{lead}: {_listed(own)}.")
    return " ".join(new).replace(f"Values are per {table._period}.", "").strip()  # as the title says


def plain(table: Table) -> pl.DataFrame:
    frame = pl.DataFrame(table.get_columns())
    if "measure" in frame.columns:
        frame = frame.filter(pl.col("count") > 0) if frame["count"].sum() else frame
        frame = frame.with_columns(pl.Series("measure", [*map(_name, frame["measure"])], pl.String))
    columns = [column for column in frame if column.count() or column.name in table._series]
    shown = {}
    for column in columns:
        name = column.name if column.name in table._series else _name(column.name)
        if _SHARE.fullmatch(column.name) and column.dtype.is_float():
            column = pl.Series(
                [None if value is None else percent(value) for value in column], dtype=pl.String
            )
        shown[column.name if name in shown else name] = column
    return pl.DataFrame(shown)


def _name(column: str) -> str:
    return _NAMES.get(column) or re.sub("_gib$", " (GiB)", re.sub("_s$", " (s)", column)).replace("_", " ")
