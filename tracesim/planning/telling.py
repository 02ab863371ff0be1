"""An answer in words and small tables, for the terminal and the page."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import polars as pl

from replay.planning.choose import OVER_CONTEXT
from replay.report.terminal import wrapped
from traceio.common.display import print_table, printable
from traceio.common.words import duration, plural
from tracesim.planning.answer import Commands, PlanRecord, Setup, Stretch
from tracesim.slo import Check, parse_slo

PAGE = "report.html"


def text_of(answer: PlanRecord) -> str:
    def say(*paragraphs: str) -> None:
        print(*(wrapped(printable(each)) for each in paragraphs), sep="\n")

    with redirect_stdout(io.StringIO()) as text:
        say(headline(answer), *findings(answer), "")
        if answer.replicas:
            print_table(
                fleets(answer, [answer, *answer.runners_up]), "The smallest fleet of each kind, simulated"
            )
        if answer.hardest and answer.commands:
            say(how_to_check(answer.hardest))
            print(*(f"  {printable(line)}" for line in command_lines(answer.commands)[:2]), "", sep="\n")
        for note in answer.notes:
            print(wrapped(printable(f"Note: {note}"), subsequent_indent=" " * 6))
        print(printable(f"The plan is in {Path(answer.path, PAGE)}."), end="")
    return text.getvalue()


def headline(answer: PlanRecord) -> str:
    targets = parse_slo(answer.slo).describe()
    where = f"in every {duration(answer.window_s)} of" if answer.window_s else "over"
    span = (
        f"{targets} {where} {answer.trace} ({plural(answer.requests, 'request')} in "
        f"{duration(answer.duration_s)}"
    )
    if long := answer.skipped.get(OVER_CONTEXT):
        span += f", and {long:,} more that are too long to serve"
    if not answer.replicas:
        return f"In simulation, no fleet keeps {span})."
    return f"In simulation, {_fleet(answer)} keep{'s' if answer.replicas == 1 else ''} {span})."


def findings(answer: PlanRecord) -> Iterator[str]:
    if answer.reason:
        yield answer.reason
    if (nearest := answer.nearest) and nearest.fleet.replicas:
        option = " --over-context exclude" if nearest.excludes_long else ""
        yield (
            f"What can be had: --slo {nearest.slo}{option}, with {_fleet(nearest.fleet)}. Plan with that to "
            "search for less."
        )
    plain = next((each for each in answer.candidates if each.profile == answer.profile), answer)
    if (plain.max_num_seqs, plain.max_num_batched_tokens) != (
        answer.max_num_seqs,
        answer.max_num_batched_tokens,
    ):
        yield (
            f"That needs --max-num-seqs {answer.max_num_seqs} and --max-num-batched-tokens "
            f"{answer.max_num_batched_tokens}."
        )
    if answer.cost_per_million_tokens is not None:
        yield f"A million tokens, in and out, cost {money(answer.cost_per_million_tokens)}."
    if (doubt := answer.uncertainty) and doubt.faster == doubt.slower == answer.replicas:
        yield f"The answer is the same if steps are {doubt.step_error:.0%} slower or faster."
    elif doubt:
        slower = (
            f"it takes {plural(doubt.slower, 'replica')}" if doubt.slower else "no fleet meets the targets"
        )
        yield (
            f"If steps are {doubt.step_error:.0%} slower than the profile says, {slower}; if as much "
            f"faster, {doubt.faster or 'none'}."
        )
    if growth := answer.growth:
        if growth.traffic != growth.meets_at:
            yield (
                f"The fleet still meets the targets at {growth.meets_at:g} times the speed, which brings "
                f"{growth.traffic - 1:.0%} more requests a second, as turns wait for replies."
            )
        elif growth.misses_at is None:
            yield f"The fleet still meets the targets at {growth.meets_at:g} times the traffic."
        elif growth.meets_at == 1:
            yield f"The fleet has little room: it misses with {growth.misses_at - 1:.0%} more traffic."
        else:
            yield (
                f"The fleet takes {growth.meets_at - 1:.0%} more traffic, and misses with "
                f"{growth.misses_at - 1:.0%} more."
            )
    if (scaling := answer.autoscaling) and (
        sizes := [hour.replicas for hour in answer.by_hour if hour.replicas]
    ):
        gain = f"could save at most {scaling.saving:.0%}" if scaling.saving > 0 else "would save nothing"
        needs = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + plural(max(sizes), "replica")
        yield f"Hour by hour it takes {needs}, so scaling each hour {gain}."


def fleets(answer: PlanRecord, setups: Sequence[Setup]) -> pl.DataFrame:
    """Columns that would be alike in every row are left out."""
    rows = []
    for setup in setups:
        cost = setup.cost_per_million_tokens
        values = {check.target: check.shown() for check in setup.checks}
        rows.append(
            {
                "replicas": setup.replicas,
                "GPUs": setup.gpus,
                "profile": setup.profile,
                "router": setup.router,
                "seqs": setup.max_num_seqs,
                "step tokens": setup.max_num_batched_tokens,
                **{check.target: values.get(check.target) for check in answer.floor},
                "cache hits": f"{setup.hit_rate:.1%}" if setup.hit_rate else None,
                "cost/M tokens": None if cost is None else money(cost),
                "CPU tier": f"{setup.offload_size}, unchecked" if setup.offload_size else None,
            }
        )
    table = pl.DataFrame(rows, infer_schema_length=None)
    alike = [name for name in ("profile", "seqs", "step tokens") if table[name].n_unique() == 1]
    empty = [column.name for column in table if column.null_count() == len(table)]
    return table.drop(*alike, *empty, *(["GPUs"] if table["GPUs"].equals(table["replicas"]) else []))


def how_to_check(stretch: Stretch) -> str:
    over = "" if all(check.met for check in stretch.checks) else ", which the rest of the trace makes up for"
    return (
        "To check it, start each replica and replay the hardest stretch, "
        f"{plural(stretch.requests, 'request')} from "
        f"{duration(stretch.from_s)} in. On that stretch alone, expect {listed(stretch.checks)}{over}."
    )


def command_lines(commands: Commands) -> list[str]:
    return [commands.serve, commands.replay, commands.simulate, commands.compare]


def listed(checks: list[Check]) -> str:
    return " and ".join(f"{check.target} {check.shown()}" for check in checks)


def money(value: float) -> str:
    """In the currency of the price."""
    return f"{value:,.2f}" if value >= 1 else f"{value:#.3g}"


def _fleet(setup: Setup) -> str:
    size = f"{plural(setup.replicas or 0, 'replica')} of {setup.profile} ({plural(setup.gpus or 0, 'GPU')})"
    return size if setup.replicas == 1 else f"{size} behind a {setup.router} router"
