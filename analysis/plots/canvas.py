"""What several figures on one axes must agree on, and how much room the axes have."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.lines import Line2D

GUIDE = "guide"  # the `gid` of a line that is no series, such as a ceiling
CHARACTER_EM = 0.56  # a little over the mean width of one


@dataclass
class Canvas:
    """It holds no artist, which would keep the axes alive."""

    label: str = ""  # of the figure being drawn
    first: int = 0  # the index of its first colour
    one_colour: bool = False  # its series differ in their dashes alone
    slots: list[int] = field(default_factory=list)  # its series' colours from `first`, if not in turn
    texts: dict[str, list[str]] = field(default_factory=dict)  # title, x, y -> each figure's
    written: dict[str, str] = field(default_factory=dict)  # the same, as they were last set
    rows: list[str] = field(default_factory=list)  # the labels of bars and dots
    kinds: list[str] = field(default_factory=list)  # what the colours of bars and dots stand for
    marks: list[str] = field(default_factory=list)
    units: dict[str, Any] = field(default_factory=dict)  # the first figure's, for a time or a size

    def colour(self, series: int) -> int:
        return self.first + (self.slots[series] if self.slots else series)


_CANVASES: WeakKeyDictionary[Axes, Canvas] = WeakKeyDictionary()


def of(ax: Axes) -> Canvas:
    return _CANVASES.setdefault(ax, Canvas())


def forget_if_cleared(ax: Axes) -> None:
    if not (ax.has_data() or ax.texts):
        _CANVASES.pop(ax, None)


def begin(ax: Axes, label: str) -> Canvas:
    """What follows is one more figure."""
    canvas = of(ax)
    colours = {mpl.colors.to_hex(line.get_color()) for line in series(ax)}
    bars = sum(isinstance(drawn, BarContainer) for drawn in ax.containers)
    canvas.label, canvas.first, canvas.one_colour = label, len(colours) + bars, False
    canvas.slots = []
    return canvas


def series(ax: Axes) -> list[Line2D]:
    return [line for line in ax.lines if line.get_gid() != GUIDE and line.get_transform() == ax.transData]


def room(ax: Axes) -> tuple[float, float]:
    """The width and height of the axes with their labels, in units of the font size."""
    cell, figure = ax.get_subplotspec(), ax.figure
    width, height = (side / figure.dpi * 72 / mpl.rcParams["font.size"] for side in figure.bbox.size)
    if cell is None:
        return width * ax.get_position().width + 5, height * ax.get_position().height + 5
    rows, columns = cell.get_gridspec().get_geometry()
    return width * len(cell.colspan) / columns, height * len(cell.rowspan) / rows


def is_narrow(ax: Axes) -> bool:
    """As in a paper's column."""
    return room(ax)[0] < 38


def wrapped(text: str, ems: float) -> str:
    width = max(int(ems / CHARACTER_EM), 12)
    return "\n".join(textwrap.fill(line, width, break_long_words=False) for line in text.split("\n"))
