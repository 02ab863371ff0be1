"""What all figures share. It follows the user's matplotlib settings, and changes none."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, cast

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.plots import canvas, legends
from analysis.plots.legends import is_set
from analysis.plots.ticks import Decades, Thinned
from traceio.common import words
from traceio.common.atomic import replacing
from traceio.common.errors import TraceError

SIZE = (6.4, 3.8)
FORMATS = ("png", "svg", "pdf")
# Okabe and Ito's colours, less the yellow that fades on white. Dashes tell lines apart in greyscale too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)))
MARKERS = "osD^vPX"
GREY = "#7a828b"  # shows on white and on black
_LOOK = ("prop_cycle", "grid", "facecolor", "edgecolor", "linewidth", "spines.top", "spines.right")
_MARK, _EMPTY = "mark", "empty"  # the `gid` of those texts
_ROUND_SECONDS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 21600, 86400, 604800, 8640000)


def blank(size: tuple[float, float] | None = None) -> Axes:
    """Axes on a figure that pyplot does not track: for pages and files, with no display and no leak."""
    return Figure(figsize=size or _size(), layout="constrained").add_subplot()


def _size() -> tuple[float, float]:
    return tuple(mpl.rcParams["figure.figsize"]) if is_set("figure.figsize") else SIZE


def axes(ax: Axes | None = None, *, title: str = "", x: str = "", y: str = "") -> Axes:
    """`ax`, or new pyplot axes (which a notebook shows), titled and labelled in the common style."""
    ax = _given(ax)
    set_title(ax, title)
    ax.set(xlabel=x, ylabel=y)
    if not ax.has_data() and not is_set(*(f"axes.{key}" for key in _LOOK)):
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(True, color="#e6e6e6", linewidth=0.6)
        ax.set_axisbelow(True)
    return ax


def _given(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=_size(), layout="constrained")[1]


@contextmanager
def drawing(ax: Axes | None, name: object, title: str | None, marks: Sequence[str]) -> Iterator[Axes]:
    """One figure, on axes that may hold others. It gets new colours, and the user's own labels stay."""
    ax = _given(ax)
    canvas.forget_if_cleared(ax)
    state, before = canvas.begin(ax, "" if name is None else label(name, 60)), _texts(ax)
    for reason in [text for text in ax.texts if text.get_gid() == _EMPTY]:
        reason.remove()
        ax.tick_params(bottom=True, left=True, labelbottom=True, labelleft=True)
    try:
        yield axes(ax)
    except Exception:
        _set_texts(ax, before)
        raise
    width, height = canvas.room(ax)
    beside = max(map(len, state.rows), default=0) * canvas.CHARACTER_EM + 1 if state.rows else 5
    under = 9 if len(ax.get_legend_handles_labels()[1]) > 3 else 5
    # Beside long row labels, a title ends with the axes and may begin over the labels.
    too_long = len(ax.get_title(loc="left")) * canvas.CHARACTER_EM > width - beside - 1
    flush_right = bool(state.rows) and too_long
    ems = {"title": width - (2 if flush_right else beside + 1), "x": width - beside, "y": height - under}
    texts = _texts(ax)
    for slot, text in texts.items():
        if before[slot] != state.written.get(slot, "") or (slot == "title" and ax.get_title()):
            texts[slot] = before[slot]
            continue
        said = state.texts.setdefault(slot, [])
        said += [text] if text and text not in said else []
        texts[slot] = state.written[slot] = canvas.wrapped(" / ".join(said), ems[slot])
    _set_texts(ax, texts if title is None else texts | {"title": title})
    if flush_right and title is None and ax.get_title(loc="left") == state.written.get("title"):
        set_title(ax, texts["title"], x=1, ha="right")
    if marks:
        state.marks += [mark for mark in marks if mark not in state.marks]
        mark_synthetic(ax, ", ".join(state.marks))
    legend(ax)


def _texts(ax: Axes) -> dict[str, str]:
    return {"title": ax.get_title(loc="left"), "x": ax.get_xlabel(), "y": ax.get_ylabel()}


def _set_texts(ax: Axes, texts: dict[str, str]) -> None:
    set_title(ax, texts["title"])
    ax.set(xlabel=texts["x"], ylabel=texts["y"])


def set_title(ax: Axes, title: str, x: float = 0, y: float | None = None, ha: str = "left") -> None:
    usual = "medium" if canvas.is_narrow(ax) else 1.1 * mpl.rcParams["font.size"]
    ax.set_title(
        title,
        loc="left",
        x=x,
        y=y,
        ha=ha,
        fontsize=mpl.rcParams["axes.titlesize"] if is_set("axes.titlesize") else usual,
    )


def line(index: int) -> dict[str, Any]:
    """Keyword arguments of `ax.plot` for the series with this index."""
    look = {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}
    if is_set("axes.prop_cycle"):
        cycle = list(mpl.rcParams["axes.prop_cycle"])
        look |= cycle[index % len(cycle)]
    return look


def series(ax: Axes, index: int, name: str = "") -> dict[str, Any]:
    """As `line`, for one series of the figure being drawn, with its entry in the legend."""
    state = canvas.of(ax)
    look = line(state.colour(index))
    if state.one_colour:
        look = line(state.first) | {"linestyle": DASHES[index % len(DASHES)]}
    return look | {"label": named(ax, name)}


def marked(ax: Axes, index: int, size: float) -> dict[str, Any]:
    """A series' marker. `size` is a share of the style's."""
    state = canvas.of(ax)
    marker = MARKERS[(index if state.one_colour else state.colour(index)) % len(MARKERS)]
    return {"marker": marker, "markersize": size * mpl.rcParams["lines.markersize"]}


def named(ax: Axes, name: str) -> str:
    return ", ".join(filter(None, (canvas.of(ax).label, name)))


def guide(ax: Axes, height: float, name: str) -> None:
    if name not in ax.get_legend_handles_labels()[1]:
        ax.axhline(height, color=GREY, linewidth=1, linestyle=":", label=name, gid=canvas.GUIDE)


def reach(ax: Axes, which: Literal["x", "y"], *values: float) -> None:
    """Keep these in view, 0 with no margin. Limits stay automatic, so later figures are not cut off."""
    ax.update_datalim([(value, value) for value in values], updatex=which == "x", updatey=which == "y")
    if 0 in values and ax.lines:
        getattr(ax.lines[-1].sticky_edges, which).append(0)
    ax.autoscale_view()


def label(text: object, width: int = 38) -> str:
    """Trace text made safe for a figure: no mathtext, no control characters, not hidden from the legend."""
    shown = words.shorten("(unknown)" if text is None else words.cell(text), width).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def legend(ax: Axes) -> None:
    legends.place(ax)


def fix_margins(ax: Axes) -> None:
    """For lone axes with numbers as ticks and up to two lines of legend. They draw twice as fast."""
    figure = ax.figure.figure
    (width, height), below = figure.get_size_inches(), 1 if ax.get_legend() else 0.55
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.95 / width, below / height, 1 - 0.3 / width, 1 - 0.45 / height)
    if ax.get_ylim()[1] < 1e6:  # no power of ten stands above the axis, so nothing need be measured
        set_title(ax, ax.get_title(loc="left"), y=1)


def log_axis(ax: Axes, which: Literal["x", "y"], *, zero: bool = False) -> None:
    """A log scale with plain numbers (10, 1k, 1M). With `zero`, the stretch from 0 to 1 is linear."""
    scale = ax.set_xscale if which == "x" else ax.set_yscale
    if zero:
        scale("symlog", linthresh=1, linscale=0.4)
    else:
        scale("log")
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_formatter(lambda value, _: short(value))
    axis.set_major_locator(Decades(zero))
    axis.set_minor_locator(ticker.NullLocator())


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
    ax.xaxis.set_major_locator(Thinned(_ROUND_SECONDS))
    ax.xaxis.set_major_formatter(lambda seconds, _: words.duration(seconds))
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def time_unit(span_s: float) -> tuple[str, int]:
    """The name and the seconds of the longest unit that a time axis holds about three times."""
    units = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))
    return next((unit, size) for unit, size in units if span_s >= 3 * (size - 1))


def mark_synthetic(ax: Axes, words: str = "synthetic data") -> None:
    """A figure travels without its page, so it says itself that its data is made up."""
    for old in [text for text in ax.texts if text.get_gid() == _MARK]:
        old.remove()
    size = 0.85 * legends.small()
    text = ax.text(
        0.99, 0.02, words, ha="right", va="bottom", color=GREY, fontsize=size, transform=ax.transAxes
    )
    text.set_bbox({"facecolor": ax.get_facecolor(), "edgecolor": "none", "alpha": 0.85, "pad": 1})
    text.set(gid=_MARK, zorder=1.75)  # over maps, bars and the grid, but never over a line or a marker


def absent(ax: Axes, name: str) -> None:
    """A legend's entry for what has nothing to draw, which would else go unnoticed."""
    ax.plot([], [], " ", label=f"{name}: no data", gid=canvas.GUIDE, color=GREY)


def empty(ax: Axes, reason: str) -> Axes:
    """Say on the axes why there is nothing to draw."""
    if not (canvas.series(ax) or ax.patches or ax.collections):
        said = canvas.wrapped(label(reason, 200), canvas.room(ax)[0] - 4)
        ax.text(0.5, 0.5, said, ha="center", va="center", transform=ax.transAxes, gid=_EMPTY)
        ax.tick_params(bottom=False, left=False, labelbottom=False, labelleft=False)
        if not canvas.of(ax).label:
            return ax
    absent(ax, canvas.of(ax).label or ax.get_title(loc="left"))
    return ax


def write(ax: Axes | Figure, target: Path | IO[bytes], kind: str) -> None:
    # Publishers refuse Type 3 fonts. With a fixed salt and no date, the same figure gives the same bytes.
    settings: Any = {"pdf.fonttype": 42, "pdf.use14corefonts": False, "svg.hashsalt": "datasys-trace"}
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # model names come in any script
        _lay_out(figure := ax.figure.figure)
        figure.savefig(target, format=kind, dpi=None if is_set("savefig.dpi") else 200, metadata=metadata)


def _lay_out(figure: Figure) -> None:
    """Make room for the labels of a figure that nobody has arranged."""
    sides = ("left", "right", "bottom", "top")
    usual = all(
        getattr(figure.subplotpars, side) == mpl.rcParamsDefault[cast(Any, f"figure.subplot.{side}")]
        for side in sides
    )
    if figure.get_layout_engine() is None and usual and all(ax.get_subplotspec() for ax in figure.axes):
        figure.set_layout_engine("tight")
        for ax in figure.axes:
            if (old := ax.get_legend()) is not None and old.get_gid() == legends.OURS:
                legend(ax)


def save(ax: Axes | Figure, path: str | Path) -> Path:
    """Write a figure, or the one that holds `ax`, as PNG, SVG or PDF with embedded TrueType fonts."""
    path = Path(path)
    kind = path.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise TraceError(f"Cannot save a figure as {path.name!r}. End the name in .png, .svg or .pdf.")
    with replacing(path) as temporary:
        write(ax, temporary, kind)
    return path
