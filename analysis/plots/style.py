"""What all figures share. Nothing here changes matplotlib's global settings."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import IO, Any, Literal

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from traceio.common import words
from traceio.common.atomic import replacing
from traceio.common.errors import TraceError

SIZE = (6.4, 3.8)
FORMATS = ("png", "svg", "pdf")
# Okabe and Ito's colours, less the yellow that fades on white. Dashes tell lines apart in greyscale too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)))
MARKERS = "osD^vPX"
COLOUR_MAP = "viridis"
_ROUND_SECONDS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 21600, 86400, 604800, 8640000)


def blank(size: tuple[float, float] = SIZE) -> Axes:
    """Axes on a figure that pyplot does not track: for pages and files, with no display and no leak."""
    return Figure(figsize=size, layout="constrained").add_subplot()


def axes(ax: Axes | None = None, *, title: str = "", x: str = "", y: str = "") -> Axes:
    """`ax`, or new pyplot axes (which a notebook shows), titled and labelled in the common style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=SIZE, layout="constrained")[1]
    set_title(ax, title)
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, color="#e6e6e6", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=9)
    return ax


def set_title(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left", fontsize=11)


def line(index: int) -> dict[str, Any]:
    """Keyword arguments of `ax.plot` for the series with this index."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": DASHES[index % len(DASHES)],
        "linewidth": 1.5,
    }


def label(text: object, width: int = 38) -> str:
    """Trace text made safe for a figure: no mathtext, no control characters, not hidden from the legend."""
    shown = words.shorten("(unknown)" if text is None else words.cell(text), width).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def legend(ax: Axes) -> None:
    """A legend under the axes, where it covers no data."""
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        columns = 4 if max(map(len, labels)) < 16 else 2
        below = ax.transAxes + mpl.transforms.ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
        ax.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=below,
            ncols=columns,
            fontsize=8,
            frameon=False,
        )


def fix_margins(ax: Axes) -> None:
    """For lone axes with numbers as ticks and up to two lines of legend. They draw twice as fast."""
    figure = ax.figure.figure
    (width, height), below = figure.get_size_inches(), 1 if ax.get_legend() else 0.55
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.95 / width, below / height, 1 - 0.3 / width, 1 - 0.45 / height)


def log_axis(ax: Axes, which: Literal["x", "y"], *, zero: bool = False) -> None:
    """A log scale with plain numbers (10, 1k, 1M). With `zero`, the stretch from 0 to 1 is linear."""
    scale = ax.set_xscale if which == "x" else ax.set_yscale
    if zero:
        scale("symlog", linthresh=1, linscale=0.4)
    else:
        scale("log")
    axis = ax.xaxis if which == "x" else ax.yaxis
    for set_formatter in (axis.set_major_formatter, axis.set_minor_formatter):
        set_formatter(lambda value, _: short(value))
    axis.set_minor_locator(ticker.NullLocator() if zero else _BetweenDecades())
    axis.set_tick_params(which="minor", labelsize=9)


class _BetweenDecades(ticker.LogLocator):
    """Minor ticks only where too few decades are in view to read the axis by. They are slow to draw."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        low, high = sorted((vmin, vmax))
        if high > low * 100:
            return []
        self.set_params(subs=(2, 5) if high > low * 4 else tuple(range(2, 10)))
        return super().tick_values(vmin, vmax)


def short(value: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def percent_axis(ax: Axes, which: Literal["x", "y"] = "y") -> None:
    """Shares from 0 to 1, shown as percentages."""
    (ax.xaxis if which == "x" else ax.yaxis).set_major_formatter(lambda share, _: f"{100 * share:g}%")


def duration_axis(ax: Axes) -> None:
    """Round lengths of time as the ticks of a logarithmic x axis in seconds."""
    first, last = ax.get_xlim()
    ticks = [seconds for seconds in _ROUND_SECONDS if first <= seconds <= last]
    ax.set_xticks(ticks, [words.duration(seconds) for seconds in ticks])
    ax.set_xticks([], minor=True)


def time_unit(span_s: float) -> tuple[str, int]:
    """The name and the seconds of the longest unit that a time axis holds about three times."""
    units = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))
    return next((unit, size) for unit, size in units if span_s >= 3 * (size - 1))


def mark_synthetic(ax: Axes, words: str = "synthetic data") -> None:
    """A figure travels without its page, so it says itself that its data is made up."""
    text = ax.text(0.99, 0.02, words, ha="right", color="grey", fontsize=7, transform=ax.transAxes)
    text.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1})
    text.set_zorder(1.75)  # over maps, bars and the grid, but never over a line or a marker


def empty(ax: Axes, reason: str) -> Axes:
    """Say on the axes why there is nothing to draw."""
    ax.text(0.5, 0.5, label(reason, 200), ha="center", va="center", wrap=True, transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax


def write(ax: Axes, target: Path | IO[bytes], kind: str) -> None:
    # Publishers refuse Type 3 fonts. With a fixed salt and no date, the same figure gives the same bytes.
    settings: Any = {"pdf.fonttype": 42, "svg.hashsalt": "datasys-trace"}
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # model names come in any script
        ax.figure.figure.savefig(target, format=kind, dpi=200, metadata=metadata)


def save(ax: Axes, path: str | Path) -> Path:
    """Write the figure that holds `ax` as PNG, SVG or PDF, by the path's suffix."""
    path = Path(path)
    kind = path.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise TraceError(f"Cannot save a figure as {path.name!r}. End the name in .png, .svg or .pdf.")
    with replacing(path) as temporary:
        write(ax, temporary, kind)
    return path
