"""Several figures on one axes, in the user's style, at the width of a paper's column."""

import itertools
from functools import partial

import matplotlib as mpl
import matplotlib.style
import numpy as np
import pytest
from matplotlib.figure import Figure

import analysis
from analysis import plots
from analysis.plots import canvas, style
from tests.analysis.cache.traces import make_trace
from tests.analysis.traffic import NS, START, in_sessions, random_rows, trace_of
from traceio import TraceError

PAPER = {"figure.figsize": (3.3, 2.2), "font.size": 8}
ROWS = in_sessions(random_rows(3, 200))
SMALL = trace_of(ROWS[:120])
LARGE = trace_of(
    [
        {**row, "model": f"some-lab/Model-{n % 9}0B-Instruct-2507"}
        | {key: row[key] and row[key] * 50 for key in ("latency_s", "input_tokens", "output_tokens")}
        for n, row in enumerate(ROWS)
    ]
)
CACHED = [make_trace([[*range(n % 7 * size, n % 7 * size + size), n] for n in range(60)]) for size in (2, 90)]
# One of each shape.
SHAPES = [
    *((plots.latency, name) for name in ("percentiles", "cdf", "over_time", "by_input", "fit", "within")),
    (plots.tokens, "joint"),
    *((plots.arrivals, name) for name in ("over_time", "burstiness", "busiest", "heatmap")),
    *((plots.reuse, name) for name in ("curve", "policies", "ttl", "popularity", "working_set", "totals")),
]
each_shape = pytest.mark.parametrize(("plot", "table"), SHAPES, ids=lambda x: getattr(x, "__name__", x))


def pair(plot):
    return CACHED if plot is plots.reuse else (SMALL, LARGE)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()] if ax.get_legend() else []


def rows(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def assert_readable(ax):
    figure = ax.figure
    figure.draw_without_rendering()
    assert figure.get_size_inches().tolist() == [3.3, 2.2]
    assert ax.get_position().height > 0.35 and ax.get_position().width > 0.27
    texts = [text for text in (ax.xaxis.label, ax.yaxis.label, ax._left_title) if text.get_text()]
    texts += filter(None, [ax.get_legend()])
    for axis in (ax.xaxis, ax.yaxis):
        ticks = [tick.label1 for tick in axis._update_ticks()]
        boxes = [text.get_window_extent().padded(-1) for text in ticks]
        assert ticks and all(text.get_fontsize() == 8 for text in ticks)
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    boxes = [text.get_window_extent().padded(-1) for text in texts]
    assert all(figure.bbox.padded(2).contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.filterwarnings("error")
@each_shape
def test_two_figures_share_a_columns_axes(plot, table):
    with mpl.rc_context(PAPER):
        ax = style.blank()
        colours = []
        for name, trace in zip("AB", pair(plot), strict=True):
            drawn = len(canvas.series(ax))
            plot(trace, table=table, ax=ax, label=name)
            colours.append({line.get_color() for line in canvas.series(ax)[drawn:]})
        assert_readable(ax)
    if table in ("percentiles", "fit", "busiest"):
        assert {row[0] for row in rows(ax)} == {"A", "B"}
    else:
        assert {"A", "B"} <= {name[0] for name in legend(ax)} and colours[0].isdisjoint(colours[1])
    for line in canvas.series(ax):
        points = line.get_xydata()[np.isfinite(line.get_xydata()).all(axis=1)]
        points = points[points[:, 1] > 0] if ax.get_yscale() == "log" else points
        points = points[points[:, 0] > 0] if ax.get_xscale() == "log" else points
        assert all(ax.bbox.padded(1).contains(*point) for point in ax.transData.transform(points))


@pytest.mark.filterwarnings("error")
@each_shape
def test_one_figure_fits_a_column_even_with_many_long_names(plot, table):
    with mpl.rc_context(PAPER):
        assert_readable(
            plot(pair(plot)[1], None if plot is plots.reuse else "model", table=table, ax=style.blank())
        )


def test_unlabelled_figures_differ_too_and_the_users_own_settings_stay():
    ax = style.blank()
    ax.plot([1, 2], [0, 1], label="mine")
    ax.set(xlabel="Length", title="Mine", ylim=(0.5, 1))
    plots.tokens(SMALL, ax=ax)
    plots.tokens(SMALL, table="output_cdf", ax=ax)
    assert [line.get_color() for line in ax.lines[1:]] == list(style.COLOURS[1:3])
    assert (ax.get_xlabel(), ax.get_title("left"), ax.get_ylim(), legend(ax)) == (
        "Length",
        "",
        (0.5, 1),
        ["mine"],
    )
    ax.clear()
    plots.tokens(SMALL, ax=ax)
    plots.tokens(SMALL, table="output_cdf", ax=ax, title="")
    assert (ax.get_xlabel(), ax.get_title("left")) == ("Input length (tokens) / Output length (tokens)", "")


def test_axes_that_share_a_scale_cut_nothing_off():
    left, right = Figure().subplots(1, 2, sharex=True)
    plots.latency(LARGE, ax=left)
    plots.latency(SMALL, ax=right)
    assert left.get_xlim()[1] >= left.lines[0].get_xdata().max()


def test_the_users_style_is_followed_and_left_alone():
    with mpl.style.context(["ggplot", {"lines.linewidth": 3, "legend.fontsize": 5, "axes.titlesize": 6}]):
        before = dict(mpl.rcParams)
        ax = plots.latency({"a": SMALL, "b": LARGE}, ax=style.blank())
        assert [line.get_color() for line in ax.lines] == before["axes.prop_cycle"].by_key()["color"][:2]
        assert dict(mpl.rcParams) == before
    assert ax.lines[0].get_linewidth() == 3 and ax.spines["top"].get_visible()
    assert (ax.get_legend().get_texts()[0].get_fontsize(), ax._left_title.get_fontsize()) == (5, 6)


def test_a_plain_figure_is_saved_whole_at_its_size_with_its_fonts(tmp_path):
    with mpl.rc_context(PAPER | {"pdf.use14corefonts": True}):
        ax = plots.latency(LARGE, "model", ax=Figure().add_subplot())
        pdf = plots.save(ax.figure, tmp_path / "a.pdf").read_bytes()
        assert_readable(ax)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 237.6 158.4 ]" in pdf


def test_later_figures_take_the_units_of_the_first():
    short, long = (
        trace_of([{"at": n * step * NS} for n in range(101)], relative_clock=True) for step in (1, 60)
    )
    ax = plots.arrivals(long, ax=style.blank())
    plots.arrivals(short, ax=ax, label="short")
    assert ax.lines[-1].get_xydata().tolist() == [[0, 60], [1, 41]] and ax.get_xlabel().endswith("(min)")
    with pytest.raises(TraceError, match="pass them together"):
        plots.arrivals(SMALL, ax=ax)

    sized = analysis.Reuse(CACHED[0], kv_model="Qwen3-8B")
    ax = plots.reuse(sized, ax=plots.reuse(CACHED[0], ax=style.blank()))
    assert np.array_equal(*(line.get_xdata() for line in canvas.series(ax)))
    with pytest.raises(TraceError, match="in GiB"):
        plots.reuse(CACHED[0], ax=plots.reuse(sized, ax=style.blank()))


def test_a_trace_with_nothing_to_draw_is_named_and_hides_no_other():
    bare, draw = trace_of([{"at": START}]), partial(plots.latency, ax=(ax := style.blank()))
    draw(bare, label="a")
    draw(SMALL, label="b")
    assert legend(ax) == ["a: no data", "b"] and not ax.texts and ax.get_xticklabels()
    ax = plots.latency({"a": bare, "b": SMALL}, ax=style.blank())
    assert legend(ax) == ["b", "a: no data"] and ax.lines[0].get_color() == style.COLOURS[1]


@each_shape
def test_named_traces_are_drawn_together(plot, table):
    by = None if plot is plots.reuse else "model"
    ax = plot(dict(zip("AB", pair(plot), strict=True)), by, table=table, ax=style.blank())
    assert {"A", "B"} <= {name[:1] for name in legend(ax) + rows(ax)}
