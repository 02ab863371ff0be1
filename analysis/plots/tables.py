"""Which figure shows which table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from analysis.core.rows import By
from analysis.core.several import Traces
from analysis.core.table import Table
from analysis.plots import canvas, shapes, style
from analysis.plots.shapes import bars, cdf, curves, dots, over_time
from analysis.tables.arrivals import arrivals as arrivals_table
from analysis.tables.latency import latency as latency_table
from analysis.tables.sessions import sessions as sessions_table
from analysis.tables.tokens import tokens as tokens_table
from traceio.common.errors import TraceError

_LATENCY = "Latency (s)"
_TTFT = "Time to first token (s)"
_SECONDS = {"p50_s": "median", "p90_s": "p90", "p99_s": "p99"}
_PLAIN = {"p50": "median", "p90": "p90", "p99": "p99"}
_TOKENS = {"input_tokens": "input", "output_tokens": "output"}
_PEAKS = partial(bars, column="peak_over_mean", label="Peak / mean tokens per active minute")


def _load(table: Table, ax: Axes) -> None:
    if table._series or canvas.of(ax).label:
        style.set_title(ax, f"Requests, per {table._period}")
        return over_time(table, ax, {"requests": ""}, f"Requests per {table._period}")
    columns = {"requests": "requests", "input_tokens": "input tokens", "output_tokens": "output tokens"}
    over_time(table, ax, columns, f"Number per {table._period}")


_FIGURES: dict[str, Callable[[Table, Axes], None]] = {
    "summary": partial(dots, columns=_PLAIN, label="Seconds or tokens", also=["measure"]),
    "latency.percentiles": partial(dots, columns=_SECONDS, label=_LATENCY),
    "latency.cdf": partial(cdf, column="latency_s", label=_LATENCY),
    "latency.over_time": partial(over_time, columns=_SECONDS, label=_LATENCY),
    "latency.by_input": partial(
        curves, x="input_from", columns=_SECONDS, labels=("Input length (tokens)", _LATENCY)
    ),
    "latency.by_output": partial(
        curves, x="output_from", columns=_SECONDS, labels=("Output length (tokens)", _LATENCY)
    ),
    "latency.per_token": partial(dots, columns=_SECONDS, label="Latency / output tokens (s)"),
    "latency.fit": partial(
        bars, column="s_per_output_token", label="Seconds per output token", error="output_stderr_s"
    ),
    "latency.concurrency": partial(
        curves, x="in_flight_from", columns=_SECONDS, labels=("Requests of the model in flight", _LATENCY)
    ),
    "latency.within": partial(
        curves, x="limit_s", columns={"share": ""}, labels=("Limit (s)", "Share of requests"), scale="share"
    ),
    "latency.ttft": partial(dots, columns=_SECONDS, label=_TTFT),
    "latency.ttft_cdf": partial(cdf, column="ttft_s", label=_TTFT),
    "latency.ttft_over_time": partial(over_time, columns=_SECONDS, label=_TTFT),
    "latency.ttft_by_input": partial(
        curves, x="input_from", columns=_SECONDS, labels=("Input length (tokens)", _TTFT)
    ),
    "latency.tpot": partial(dots, columns=_SECONDS, label="Time per output token (s)"),
    "sessions.percentiles": partial(dots, columns=_PLAIN, label="Turns, seconds or tokens", also=["measure"]),
    "sessions.each": partial(bars, column="turns", label="Turns", also=["session"]),
    "sessions.turns_cdf": partial(cdf, column="turns", label="Turns", scale="count", of="sessions"),
    "sessions.think_cdf": partial(cdf, column="think_s", label="Think time (s)", of="turns"),
    "sessions.by_turn": partial(
        curves, x="turn_from", columns=_PLAIN, labels=("Turn", "Input length (tokens)")
    ),
    "tokens.cached": partial(bars, column="traced_rate", label="Prompt tokens cached", scale="share"),
    "tokens.percentiles": partial(dots, columns=_PLAIN, label="Length (tokens)", also=["measure"]),
    "tokens.input_cdf": partial(cdf, column="input_tokens", label="Input length (tokens)", scale="count"),
    "tokens.output_cdf": partial(cdf, column="output_tokens", label="Output length (tokens)", scale="count"),
    "tokens.joint": shapes.joint,
    "tokens.totals": partial(dots, columns=_TOKENS, label="Tokens", order="tokens"),
    "tokens.output_share": partial(
        over_time, columns={"output_share": ""}, label="Output / all tokens", scale="share"
    ),
    "tokens.offset": partial(bars, column="share", label="Share of requests", scale="share", also=["offset"]),
    "tokens.max_tokens": partial(bars, column="share", label="Share of requests with a limit", scale="share"),
    "tokens.unknown": partial(
        dots,
        columns={"requests": "all", "no_input": "no input", "no_output": "no output", "no_latency": "no end"},
        label="Requests",
    ),
    "tokens.parameters": partial(
        bars, column="share", label="Share of requests that set it", scale="share", also=["parameter"]
    ),
    "arrivals.rates": partial(
        dots, columns={"mean_requests": "mean", "peak_requests": "peak"}, label="Requests", also=["per"]
    ),
    "arrivals.over_time": _load,
    "arrivals.gaps": partial(bars, column="cv", label="Coefficient of variation of the gaps"),
    "arrivals.gap_cdf": partial(cdf, column="gap_s", label="Gap to the previous arrival (s)"),
    "arrivals.burstiness": shapes.burstiness,
    "arrivals.peaks": _PEAKS,
    "arrivals.published_peaks": _PEAKS,
    "arrivals.heatmap": shapes.week,
    "arrivals.in_flight": partial(over_time, columns={"peak": "peak", "mean": "mean"}, label="Requests"),
    "arrivals.errors": partial(over_time, columns={"error_rate": ""}, label="Failed requests", scale="share"),
    "arrivals.idle": partial(bars, column="idle_s", label="Time without an arrival (s)", also=["start"]),
    "arrivals.busiest": partial(bars, column="requests", label="Requests in the window", also=["start"]),
}


def draw(table: Table, ax: Axes | None = None, *, label: str | None = None, title: str | None = None) -> Axes:
    """The figure of a table from `summary`, `latency`, `tokens`, `arrivals` or `sessions`.

    It shows the 6 busiest groups as lines, or the 20 busiest as bars, and its title says when there are more.
    `label` names it among the figures on one `ax`. `title` replaces the title, and "" removes it.
    """
    if getattr(table, "name", None) not in _FIGURES:
        raise TraceError(
            "draw takes a table just as summary, latency, tokens, arrivals or sessions gave it. "
            "To draw fewer rows, select them from the trace first."
        )
    with style.drawing(ax, label, title, table._marks) as ax:
        style.set_title(ax, table.title)
        if table.is_empty():
            style.empty(ax, "Too few rows to draw." if table.used else table.note)
        else:
            _FIGURES[table.name](table, ax)
            shapes.name_the_absent(table, ax)
    return ax


def latency(
    trace: Traces,
    by: By = None,
    *,
    table: str = "cdf",
    ax: Axes | None = None,
    label: str | None = None,
    title: str | None = None,
    **options: Any,
) -> Axes:
    """The figure of `analysis.latency` with the same arguments. The others are as for `draw`."""
    make = partial(latency_table, trace, table=table, **options)
    return draw(shapes.on_same_periods(ax, by, make), ax, label=label, title=title)


def tokens(
    trace: Traces,
    by: By = None,
    *,
    table: str = "input_cdf",
    ax: Axes | None = None,
    label: str | None = None,
    title: str | None = None,
    **options: Any,
) -> Axes:
    """The figure of `analysis.tokens` with the same arguments. The others are as for `draw`."""
    make = partial(tokens_table, trace, table=table, **options)
    return draw(shapes.on_same_periods(ax, by, make), ax, label=label, title=title)


def arrivals(
    trace: Traces,
    by: By = None,
    *,
    table: str = "over_time",
    ax: Axes | None = None,
    label: str | None = None,
    title: str | None = None,
    **options: Any,
) -> Axes:
    """The figure of `analysis.arrivals` with the same arguments. The others are as for `draw`."""
    make = partial(arrivals_table, trace, table=table, **options)
    return draw(shapes.on_same_periods(ax, by, make), ax, label=label, title=title)


def sessions(
    trace: Traces,
    by: By = None,
    *,
    table: str = "by_turn",
    ax: Axes | None = None,
    label: str | None = None,
    title: str | None = None,
    **options: Any,
) -> Axes:
    """The figure of `analysis.sessions` with the same arguments. The others are as for `draw`."""
    make = partial(sessions_table, trace, table=table, **options)
    return draw(shapes.on_same_periods(ax, by, make), ax, label=label, title=title)
