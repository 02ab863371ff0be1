"""Where a legend goes: under the axes, or inside them where room is short and it covers nothing."""

from __future__ import annotations

from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.transforms import ScaledTranslation

from analysis.plots import canvas

OURS = "legend"  # its `gid`
_HANDLE_EM = 3.1  # a line and the space around it


def is_set(*keys: Any) -> bool:
    """Whether the user's style has one of these settings."""
    return any(mpl.rcParams[key] != mpl.rcParamsDefault[key] for key in keys)


def small() -> float:
    """The size of legends and row labels. It is never under 8 pt, unless all text is."""
    size = mpl.rcParams["font.size"]
    return max(0.85 * size, min(size, 8))


def place(ax: Axes) -> None:
    labels = ax.get_legend_handles_labels()[1]
    if not labels:
        return
    ours = {"fontsize": small(), "frameon": False, "handlelength": 1.8, "handletextpad": 0.5}
    ours |= {"columnspacing": 0.8, "labelspacing": 0.25, "borderpad": 0.2, "borderaxespad": 0.3}
    look: dict[str, Any] = {key: value for key, value in ours.items() if not is_set(f"legend.{key}")}
    engine = ax.figure.figure.get_layout_engine()
    # With no layout engine, nothing would make room under the axes.
    if engine is None or is_set("legend.loc"):
        ax.legend(**look).set_gid(OURS)
        return
    if canvas.is_narrow(ax) and not canvas.of(ax).rows:
        (inside := ax.legend(**look)).set(gid=OURS, in_layout=False)
        engine.execute(ax.figure.figure)
        if _is_clear(ax, inside):
            return
    size = mpl.rcParams["font.size"]
    each = (max(map(len, labels)) * canvas.CHARACTER_EM + _HANDLE_EM) * small() / size
    columns = min(max(int((canvas.room(ax)[0] - 1) / each), 1), 4)
    below = (3.3 + 1.2 * ax.get_xlabel().count("\n")) * size / 72
    # Centred on its cell where it has the figure's width, as long row labels push the axes aside.
    across = ax.figure.transSubfigure if len(ax.figure.axes) == 1 else ax.transAxes
    anchor: Any = mpl.transforms.blended_transform_factory(across, ax.transAxes)
    anchor += ScaledTranslation(0, -below, ax.figure.dpi_scale_trans)
    ax.legend(
        loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=anchor, ncols=columns, **look
    ).set_gid(OURS)


def _is_clear(ax: Axes, legend: Legend) -> bool:
    box = legend.get_window_extent()
    paths = (line.get_transform().transform_path(line.get_path()) for line in ax.lines)
    return not (
        box.width > ax.bbox.width
        or box.height > ax.bbox.height
        or any(len(path) and path.intersects_bbox(box, filled=False) for path in paths)
        or any(box.overlaps(other.get_window_extent()) for other in (*ax.patches, *ax.texts))
        or ax.collections
    )
