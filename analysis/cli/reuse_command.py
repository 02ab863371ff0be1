"""`python -m analysis reuse`."""

from __future__ import annotations

import re
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import analysis
from analysis.cli import terminal
from analysis.cli.terminal import by_option, json_option, only_for, out_option
from traceio.cli.commandline import print_json, rare_collection, trace_options
from traceio.common.display import print_table, printable
from traceio.common.durations import DURATIONS
from traceio.common.overwrite import refuse_source

if TYPE_CHECKING:
    from analysis.cache.study import Reuse
    from analysis.core.table import Table
    from traceio.trace import Trace

TABLE_NAMES = (
    "totals curve needed policies tiers fleet engine time_to_reuse ttl working_set popularity prefixes "
    "duplicates published traced sessions"
)
_GROUPED = ("totals", "engine", "working_set", "traced", "sessions")
_MOST_DIFFERENCES = 20


def _sizes(context: click.Context, parameter: click.Parameter, value: str | None) -> list[str]:
    """Each listed size. A bare number takes the unit that the option's name ends in."""
    from analysis.cache.sizes import Units

    if value is None:
        return []
    unit = {"capacity_tokens": "tokens", "capacity_gib": "GiB"}.get(parameter.name or "", "")
    parts = [part.strip() for part in value.split(",")]
    if any(re.fullmatch(r"0\d\d", part) for part in parts):
        raise click.BadParameter(f"{value!r}: a comma separates sizes, so write 10000, not 10,000")
    if len(parts) != {"tiers": 2, "pool": 1}.get(parameter.name or "", len(parts)):
        raise click.BadParameter(f"{value!r} is not {parameter.metavar}")
    sizes = [part + unit if part[-1:].isdigit() or part.endswith(".") else part for part in parts]
    Units(1, 1).all_blocks(sizes)  # a typo shows before a long read, not after it
    return sizes


def _policies(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[Any]:
    """Names, and the classes that FILE.py:CLASS stands for."""
    policies: list[Any] = []
    for value in (part.strip() for text in values for part in text.split(",")):
        file, _, name = value.rpartition(":")
        if not file and not name.endswith(".py"):
            policies.append(name)
        elif not Path(file).is_file():
            raise click.BadParameter(f"{value!r} is not FILE.py:CLASS with a file that exists")
        elif name not in (names := runpy.run_path(file)):
            raise click.BadParameter(f"{file} has no class {name!r}")
        else:
            policies.append(names[name])
    if policies:
        from analysis.cache.eviction import chosen

        chosen(policies)  # a typo shows before a long read, not after it
    return policies


@click.command("reuse")
@click.option("--table", type=click.Choice(TABLE_NAMES.split()), help="Show this table, not the overview.")
@by_option
@click.option("--capacity-blocks", metavar="N,...", callback=_sizes, help="Cache sizes, such as 1000,10000.")
@click.option("--capacity-tokens", metavar="N,...", callback=_sizes, help="Cache sizes in tokens.")
@click.option("--capacity-gib", metavar="N,...", callback=_sizes, help="Cache sizes in GiB.")
@terminal.kv_options
@click.option("--cache-block-size", type=int, help="Join the trace's blocks into larger ones, such as 64.")
@click.option(
    "--warmup", type=int, default=0, help="Leading requests that fill the cache but are not scored."
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME,...",
    callback=_policies,
    help="Compare these: fifo, lru, lfu, s3fifo, optimal, all, or your own as FILE.py:CLASS.",
)
@click.option("--tiers", metavar="GPU,CPU", callback=_sizes, help="Two tiers' sizes, such as 40GiB,500GiB.")
@click.option("--replicas", type=int, metavar="N", help="The hits of a fleet. A capacity is each replica's.")
@click.option("--router", metavar="NAME", help="round-robin or session (default: both, given sessions).")
@click.option("--ttl", type=DURATIONS, help="Times to live, such as 1m,5m,1h.")
@click.option(
    "--engine",
    "pool",
    metavar="SIZE",
    callback=_sizes,
    help="Predict vLLM's cached tokens with this pool: blocks, or a size such as 40GiB.",
)
@click.option("--engine-block-size", type=int, help="The server's block size (default: the cache's).")
@click.option("--top", type=int, help="How many of the most shared prefixes (default 10).")
@out_option(
    help="Save the table (the curve, or with --by the totals) as .csv or .parquet, or its figure as .png, "
    ".svg or .pdf. Repeatable."
)
@json_option
@rare_collection()
@trace_options
def reuse_command(
    trace: Trace, table: str | None, by: str | None, out: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Bucket and prefix reuse, and the exact hit rate at every cache size. Also takes --by request."""
    refuse_source(trace.files, *out)
    capacities = [*options["capacity_blocks"], *options["capacity_tokens"], *options["capacity_gib"]] or None
    table = _implied_table(table, by, capacities, options)
    study = analysis.Reuse(
        trace, **{name: options[name] for name in ("cache_block_size", "warmup", "kv_model", "kv_dtype")}
    )
    name = table or ("totals" if by else "curve")
    result = _table(study, name, by, capacities, options)
    terminal.save_table(
        result,
        out,
        lambda ax: analysis.plots.reuse(study, by, table=name, ax=ax, policies=options["policies"] or None),
    )

    groups = result if by else None
    if as_json:
        facts = result.to_json() if table else _overview_json(study, capacities, groups)
        settings = {name: getattr(study, name) for name in ("block_size", "bytes_per_token")}
        print_json({**settings, **facts, "synthetic": trace.synthetic, "derived": trace.derived})
    elif not out and table:
        terminal.show_table(result)
    elif not out:
        _print_overview(study, capacities, groups)


def _implied_table(table: str | None, by: str | None, capacities: Any, options: dict[str, Any]) -> str | None:
    """The table that the options ask for. An option that it would ignore is refused."""
    for flag, option, name in (
        ("--policy", "policies", "policies"),
        ("--tiers", "tiers", "tiers"),
        ("--replicas", "replicas", "fleet"),
        ("--router", "router", "fleet"),
        ("--ttl", "ttl", "ttl"),
        ("--engine", "pool", "engine"),
        ("--engine-block-size", "engine_block_size", "engine"),
        ("--top", "top", "prefixes"),
    ):
        if options[option] not in (None, []):
            table = only_for(flag, table, name)
    if capacities:
        only_for("A capacity", table, "curve", "policies", "fleet")
    if by:
        only_for("--by", table, *_GROUPED)
    if table == "tiers" and not options["tiers"]:
        raise click.UsageError("Give the tiers' sizes, such as --tiers 40GiB,500GiB.")
    if table == "fleet" and options["replicas"] is None:
        raise click.UsageError("Give the fleet's size, such as --replicas 8.")
    if table == "engine" and not options["pool"]:
        raise click.UsageError("Give the size of the engine's pool, such as --engine 2000 or --engine 40GiB.")
    return table


def _table(study: Reuse, name: str, by: str | None, capacities: Any, options: dict[str, Any]) -> Table:
    if name == "engine":
        return study.engine(options["pool"][0], by, block_size=options["engine_block_size"])
    if name == "tiers":
        return study.tiers(*options["tiers"])
    if name == "fleet":
        return study.fleet(options["replicas"], options["router"], capacities)
    if options["policies"]:
        return study.policies(capacities, options["policies"])
    # The other tables take one argument at most, and have a default for it.
    grouped = dict.fromkeys(_GROUPED, by)
    sized = {"curve": capacities, "policies": capacities}
    argument = {**grouped, **sized, "ttl": options["ttl"], "prefixes": options["top"]}.get(name)
    return getattr(study, name)() if argument is None else getattr(study, name)(argument)


def _overview_json(study: Reuse, capacities: Any, groups: Table | None) -> dict[str, Any]:
    from analysis.core.table import records
    from analysis.pages.reuse_section import check_published, recorded

    facts = study.totals().to_json()
    facts.update(facts.pop("data")[0], table="reuse")
    curve = study.curve(capacities)
    facts.update(note=curve.note, curve=records(curve), needed=records(study.needed()))
    for table in recorded(study):
        facts[table.name.removeprefix("reuse.")] = records(table)[0]
    if groups is not None:
        facts["groups"] = records(groups)
    if (published := check_published(study)) is not None:
        first = records(published.head(_MOST_DIFFERENCES))
        facts["published"] = {"compared": published.used, "differing": published.height, "first": first}
    return facts


def _print_overview(study: Reuse, capacities: Any, groups: Table | None) -> None:
    from analysis.pages.reuse_section import check_published, headlines, overview, recorded, remarks

    totals = study.totals()
    sentences = [*headlines(study, totals), *remarks(recorded(study))]
    print_table(overview(totals), f"{totals.title}, {totals.used:,} requests")
    if groups is not None:
        terminal.show_table(groups)
        print()
    for table in (study.curve(capacities), study.needed()):
        print_table(table, table.title)
    if (published := check_published(study)) is not None:
        sentences.append(published.note)
        if published.height:
            print_table(published.head(_MOST_DIFFERENCES), f"{published.title} (all: --table published)")
    print("\n".join(map(printable, [*sentences, totals.account])))
