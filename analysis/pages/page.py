"""One self-contained HTML page from sections of sentences, tables and figures. All text is escaped."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from analysis.core.table import Table
from traceio.common import words
from traceio.common.atomic import replacing
from traceio.common.display import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 250
_OPEN_ROWS = 12
_PHONE_CHARACTERS = 50
_WRAPPED_CHARACTERS = 12  # what a column of text can be wrapped to
_OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]{1,30}(?![a-z-])")
_NUMBER = re.compile(r"-|[-+]?\d[\d,.]*(e[-+]\d+)?(%| \w+)?")


@dataclass(frozen=True)
class Figure:
    """The whole figure that holds `axes`. Neighbouring figures stand side by side."""

    axes: Axes
    name: str  # the file's stem when figures are saved
    caption: str = ""


@dataclass(frozen=True)
class Titled:
    """A plain polars frame with a title and a line under it. A `Table` brings its own."""

    frame: pl.DataFrame
    title: str
    note: str = ""
    folded: bool = True  # the rest of a long table opens on a click
    figures: bool = False  # every column but the first is set to the right, as numbers are


@dataclass(frozen=True)
class Cards:
    """A page's answer: a few labelled texts, of which the first stands out."""

    texts: Mapping[str, str]


@dataclass(frozen=True)
class Code:
    """A command, which one click selects."""

    text: str


# A string is a paragraph, and a list of strings is a bulleted list.
Element = str | list[str] | pl.DataFrame | Titled | Figure | Code | Cards


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Element]


def write_page(path: str | Path, title: str, sections: Iterable[Section], *, subtitle: str = "") -> Path:
    sections = list(sections)
    links = "".join(f'<a href="#s{i}">{_text(s.title)}</a>' for i, s in enumerate(sections))
    body = "\n".join(
        f'<section id="s{i}"><h2>{_text(s.title)}</h2>\n{"".join(map(_block, s.blocks))}</section>'
        for i, s in enumerate(sections)
    )
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n"
        f"<title>{_text(title)}</title><style>{_CSS}</style></head>\n"
        f'<body><h1>{_text(title)}</h1><p class="note">{_text(subtitle)}</p><nav>{links}</nav>\n'
        f"{body}</body></html>\n"
    )
    with replacing(Path(path)) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return Path(path)


def _text(text: str) -> str:
    return escape(printable(text))


def _prose(text: str) -> str:
    """A browser would break an option's name at each of its dashes."""
    return _OPTION.sub(r"<code>\g<0></code>", _text(text))


def _block(block: Element) -> str:
    if isinstance(block, str):
        return f"<p>{_prose(block)}</p>\n"
    if isinstance(block, list):
        return f"<ul>{''.join(f'<li>{_prose(item)}</li>' for item in block)}</ul>\n"
    if isinstance(block, Code):
        return f"<pre>{_text(block.text)}</pre>\n"
    if isinstance(block, Cards):
        cards = (f"<div><dt>{_text(k)}</dt><dd>{_prose(v)}</dd></div>" for k, v in block.texts.items())
        return f"<dl>{''.join(cards)}</dl>\n"
    if isinstance(block, Figure):
        return _figure(block)
    if isinstance(block, Titled):
        return _table(block.frame, block.title, block.note, block.folded, block.figures)
    if isinstance(block, Table):
        return _table(block, block.title, block.account)
    return _table(block, "", "")


def _figure(figure: Figure) -> str:
    from analysis.plots import style

    svg = io.BytesIO()
    style.write(figure.axes, svg, "svg")
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    label = _text(figure.axes.get_title(loc="left") or figure.name)
    caption = f'<figcaption class="note">{_text(figure.caption)}</figcaption>'
    return f'<figure><img alt="{label}" src="{source}">{caption}</figure>'


def _table(frame: pl.DataFrame, title: str, note: str, folded: bool = True, figures: bool = False) -> str:
    heading = f"<h3>{_text(title)}</h3>" if title else ""
    if frame.height > MAX_ROWS:
        note = f"The first {MAX_ROWS} of {frame.height:,} lines. {note}"
    footer = f'<p class="note">{_text(note)}</p>\n'
    if frame.is_empty():
        return heading + footer
    folded = folded and frame.height > _OPEN_ROWS + 3
    body = _grid(frame.head(_OPEN_ROWS if folded else MAX_ROWS), figures)
    if folded:
        rest = frame.head(MAX_ROWS)[_OPEN_ROWS:]
        body += f"<details><summary>{rest.height:,} more</summary>{_grid(rest, figures)}</details>"
    return heading + body + footer


def _grid(frame: pl.DataFrame, figures: bool) -> str:
    right = [(figures and at > 0) or _holds_numbers(column) for at, column in enumerate(frame)]
    kinds = ["" if number else ' class="t"' for number in right]
    texts = [list(map(words.cell, row)) for row in frame.rows()]
    wide = _width(frame.columns, texts, right) > _PHONE_CHARACTERS
    # On a phone a wide table's rows become cards, in which each value has its heading beside it.
    labelled = [f'{kind} data-h="{_text(name)}"' for kind, name in zip(kinds, frame.columns, strict=True)]

    def cells(tag: str, marks: list[str], texts: Iterable[str]) -> str:
        return "".join(f"<{tag}{mark}>{text}</{tag}>" for mark, text in zip(marks, texts, strict=True))

    names = (re.sub(r"([_./])(?=[A-Za-z])", r"\1<wbr>", _text(name)) for name in frame.columns)
    rows = "\n".join(
        f"<tr>{cells('td', labelled if wide else kinds, map(escape, row))}</tr>" for row in texts
    )
    return (
        f'<div class="scroll{" wide" * wide}"><table><thead><tr>{cells("th", kinds, names)}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>"
    )


def _width(names: list[str], rows: list[list[str]], numbers: list[bool]) -> float:
    """In characters, with headings, text and the last column's unit wrapped."""
    total = 0.0
    for at, name in enumerate(names):
        cells = [row[at] for row in rows]
        if numbers[at] and at == len(names) - 1:
            cells = " ".join(cells).split()
        longest = max(map(len, cells), default=0)
        heading = max(map(len, re.split(r"[ _./-]", name)))
        total += max(heading, longest if numbers[at] else min(longest, _WRAPPED_CHARACTERS)) + 1.5
    return total


def _holds_numbers(column: pl.Series) -> bool:
    """Those with a unit or a percent sign line up as the bare ones do."""
    if column.dtype == pl.String:
        return all(map(_NUMBER.fullmatch, column.drop_nulls()))
    return column.dtype.is_numeric()


_CSS = """
body{font:15px/1.5 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:1180px;margin:2rem auto;
padding:0 1rem;overflow-wrap:anywhere}
h1{font-size:1.7rem;margin:0}h2{margin:2.2rem 0 .8rem;border-bottom:2px solid #0072b2}
h3{font-size:1rem;margin:1.4rem 0 .3rem}li{margin:.25rem 0}
nav a{margin-right:1.2rem;color:#0072b2;white-space:nowrap;display:inline-block}
.note{color:#57606a;font-size:.82rem;margin:.3rem 0}
figure{display:inline-block;vertical-align:top;box-sizing:border-box;width:50%;margin:.8rem 0;
padding-right:1rem}
img{width:100%}@media(max-width:800px){figure{width:100%}}
code{white-space:nowrap;font-size:.9em}
pre{white-space:pre-wrap;background:#f3f5f7;padding:.6rem;font-size:.82rem;user-select:all}
.scroll{overflow-x:auto}summary{cursor:pointer;color:#0072b2;font-size:.85rem}
table{border-collapse:collapse;font-size:.85rem;font-variant-numeric:tabular-nums;overflow-wrap:normal}
th,td{padding:.2rem .6rem;text-align:right;border-bottom:1px solid #e1e4e8;white-space:nowrap}
th{border-bottom-color:#57606a;white-space:normal;vertical-align:bottom}
.t{text-align:left}td.t:last-child{white-space:normal}
dl{display:grid;grid-template-columns:repeat(3,1fr);gap:.6rem}dd{margin:0;font-weight:600}
dl div{background:#f3f5f7;padding:.6rem .8rem}dt{color:#57606a;font-size:.82rem}
dl div:first-child{grid-column:1/-1;font-size:1.25rem;border-left:4px solid #0072b2}
dl div:first-child dd::first-letter{text-transform:uppercase}
@media(max-width:600px){dl{grid-template-columns:1fr;gap:.3rem}dl div{padding:.3rem .8rem}
dl div:first-child{font-size:1.05rem}nav a{white-space:normal}
h1{font-size:1.3rem}ul{padding-left:1.2rem}figure{padding:0}
table{font-size:.78rem}th,td{padding:.2rem .3rem}td:last-child{white-space:normal}
td.t{white-space:normal;overflow-wrap:anywhere;min-width:7em}
.wide table,.wide tbody{display:block}.wide thead{display:none}
.wide tr{display:flex;flex-wrap:wrap;border-top:1px solid #c5cbd2;padding:.25rem 0}
.wide td{box-sizing:border-box;min-width:16.6%;border:0;text-align:left}
.wide td::before{content:attr(data-h);display:block;color:#57606a;font-size:.68rem;font-weight:400}
.wide td.t:first-child{width:100%;font-weight:600}}
"""
