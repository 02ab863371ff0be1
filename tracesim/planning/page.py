"""A plan's page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from analysis.pages.page import Code, Element, Figure, Section, Titled, write_page
from traceio.common.words import derivation, plural
from tracesim.planning import telling
from tracesim.planning.answer import Candidate, PlanRecord
from tracesim.planning.margins import HOUR_S
from tracesim.slo import ShareWithin, Target, parse_slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 8  # times the limit; an overloaded fleet's times would flatten the others


def write_plan_page(answer: PlanRecord, folder: Path) -> None:
    subtitle = f"Simulated{', on a synthetic trace' if answer.synthetic else ''}. No server ran."
    subtitle = f"{subtitle} {derivation(answer.derived)}".rstrip()
    write_page(folder / telling.PAGE, f"A fleet for {answer.trace}", _sections(answer), subtitle=subtitle)


def _sections(answer: PlanRecord) -> Iterator[Section]:
    blocks: list[Element] = [telling.headline(answer), list(telling.findings(answer))]
    if answer.replicas:
        table = telling.fleets(answer, [answer, *answer.runners_up])
        blocks.append(Titled(table, "The smallest fleet of each kind", "The first line is the answer."))
    yield Section("Answer", blocks)
    if answer.notes:
        yield Section("Before you buy", [answer.notes])
    if answer.candidates:
        yield Section("The search", list(_search(answer)))
    if answer.autoscaling:
        caption = "Each hour is planned alone. A real autoscaler reacts late, and saves less."
        yield Section("By the hour", [Figure(_hours(answer), "hours", caption)])
    if answer.hardest and answer.commands:
        lines = map(Code, telling.command_lines(answer.commands))
        yield Section("Check it", [telling.how_to_check(answer.hardest), *lines])


def _search(answer: PlanRecord) -> Iterator[Element]:
    for place, target in enumerate(parse_slo(answer.slo).targets):
        caption = "A filled mark is a fleet that meets every target. The floor has each request alone."
        yield Figure(_sizes(answer, place, target), target.name, caption)
    verdicts = [
        "meets" if each.meets else "overloaded" if each.overloaded else "misses" for each in answer.candidates
    ]
    table = telling.fleets(answer, answer.candidates).insert_column(1, pl.Series("verdict", verdicts))
    yield Titled(table, f"The {plural(len(table), 'fleet')} tried")


def _sizes(answer: PlanRecord, place: int, target: Target) -> Axes:
    from analysis.plots import style

    share, floor = isinstance(target, ShareWithin), answer.floor[place]
    unit, size = (
        ("share of requests", 1) if share else ("seconds", 1000) if floor.limit >= 1000 else ("ms", 1)
    )
    title = f"Target: {target.describe()}{', in the worst window' if answer.window_s else ''}"
    ax = _axes(answer, title, "replicas", unit)
    lines: dict[tuple[object, ...], list[Candidate]] = defaultdict(list)
    for each in answer.candidates:
        if each.checks[place].value is not None:
            lines[each.router, each.profile, each.max_num_seqs, each.max_num_batched_tokens].append(each)
    searched = [line for line in lines.values() if len(line) > 1 or line[0].meets]
    for index, line in enumerate(searched):
        sizes, values = np.array([(each.replicas, each.checks[place].value) for each in line]).T
        values = values / size
        look, marker = style.line(index), style.MARKERS[index % len(style.MARKERS)]
        name = style.label(_name(line[0], [other[0] for other in searched]), 48)
        ax.plot(sizes, values, marker=marker, markerfacecolor="white", markersize=5, label=name, **look)
        met = [each.meets for each in line]
        ax.plot(sizes[met], values[met], marker, markersize=5, color=look["color"])
    ax.axhline(floor.limit / size, color="black", linewidth=1, label="target")
    if floor.value is not None:
        ax.axhline(floor.value / size, color="grey", linewidth=1, linestyle=":", label="floor")
    if share:
        style.percent_axis(ax)
    else:
        least, most = ax.dataLim.intervaly
        ax.set_ylim(least / 1.2, min(most * 1.2, _SHOWN * floor.limit / size))
        style.log_axis(ax, "y")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    style.legend(ax)
    return ax


def _name(line: Candidate, lines: list[Candidate]) -> str:
    """Its router, and whatever else tells it from the first line of its profile."""
    first = next(other for other in lines if other.profile == line.profile)
    parts = {
        Path(line.profile or "").name: len({other.profile for other in lines}) > 1,
        f"{line.router}": True,
        f"{line.max_num_seqs} seqs": line.max_num_seqs != first.max_num_seqs,
        f"{line.max_num_batched_tokens} tokens": line.max_num_batched_tokens != first.max_num_batched_tokens,
    }
    return ", ".join(part for part, shown in parts.items() if shown)


def _hours(answer: PlanRecord) -> Axes:
    from analysis.plots import style

    ax = _axes(answer, "Replicas needed in each hour", "hours from the first request", "replicas")
    kinds = {"that hour alone": True, "no size meets the targets": False}
    for (name, served), colour in zip(kinds.items(), (style.COLOURS[0], "#bbbbbb"), strict=True):
        if hours := [hour for hour in answer.by_hour if bool(hour.replicas) == served]:
            heights = [hour.replicas or answer.replicas or 0 for hour in hours]
            starts = [hour.from_s / HOUR_S for hour in hours]
            ax.bar(starts, heights, 1, align="edge", color=colour, label=name, snap=False)
    ax.axhline(answer.replicas or 0, color=style.COLOURS[1], label="the fixed fleet")
    ax.locator_params(integer=True)
    style.legend(ax)
    return ax


def _axes(answer: PlanRecord, title: str, x: str, y: str) -> Axes:
    from analysis.plots import style

    ax = style.axes(style.blank(), title=title, x=x, y=y)
    marks = {"simulated": True, "synthetic trace": answer.synthetic, "derived trace": bool(answer.derived)}
    style.mark_synthetic(ax, ", ".join(filter(marks.get, marks)))
    return ax
