"""`python -m traceio`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from traceio.cli.bucketize import bucketize
from traceio.cli.commandline import print_json, selection_options, trace_options
from traceio.cli.reshape import reshape
from traceio.common.display import note
from traceio.common.durations import DURATION
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.swissai.locate import CONFIGS, ENDINGS, Provenance, find_local

if TYPE_CHECKING:
    from traceio.trace import Trace

_MAIN_CONFIGS = ("trace", "qwen3-32b-buckets")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Fetch, check, convert, export, publish and make LLM serving traces."""


@main.command()
@trace_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(trace: Trace, as_json: bool) -> None:
    """Show a trace's quality record.

    It counts the rows, duplicates, time spellings, unknown values, and values coerced or nulled, over the
    whole source.
    """
    from traceio.cli.check import record, show

    if as_json:
        print_json(record(trace))
    else:
        show(trace)


class _OutputLast(click.Command):
    """Takes `TRACE OUT.parquet` for `TRACE -o OUT.parquet`, as long as that cannot overwrite anything."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        parsed, _, _ = self.make_parser(context).parse_args(list(args))
        named = parsed.get("trace_sources")
        last = named[-1] if isinstance(named, tuple) and len(named) > 1 else ""
        if not isinstance(parsed.get("out"), str) and last.endswith(".parquet") and not Path(last).exists():
            args.insert(args.index(last), "--out")
        return super().parse_args(context, args)


@main.command(cls=_OutputLast)
@trace_options
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False), help="The file to write.")
def convert(trace: Trace, out: str) -> None:
    """Write a trace as Parquet, in arrival order.

    The file keeps any prompts, the raw parameters and the quality record, and reads back as the same trace.
    """
    from traceio import stored

    refuse_source(trace.files, out)
    stored.convert(trace, out)
    note(f"Wrote {trace.num_requests:,} requests to {out}.")


main.add_command(bucketize)
main.add_command(reshape)


@main.command(
    epilog="\b\nConfigs:\n" + "\n".join(f"  {n:<32}{c.size / 1e9:5.2f} GB" for n, c in CONFIGS.items())
)
@click.argument("configs", nargs=-1, type=click.Choice(list(CONFIGS)), metavar="[CONFIG]...")
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to put the files. The default is $DATASYS_TRACE_DIR, else the cache folder.",
)
def download(configs: tuple[str, ...], folder: Path | None) -> None:
    """Fetch the real SwissAI files and check their hashes.

    With no CONFIG it fetches trace and qwen3-32b-buckets. Files that are already there are only checked.
    """
    from traceio.swissai.download import download, download_folder

    named = os.environ.get("DATASYS_TRACE_DIR")
    folder = Path(folder or named or download_folder()).expanduser().absolute()
    hidden = False
    for config in configs or _MAIN_CONFIGS:
        path = download(config, folder)
        note(f"{path.name} has the right SHA-256.")
        click.echo(path)
        found = Path(named).expanduser() / path.name if named else find_local(config)
        hidden |= (found or download_folder() / path.name).resolve() != path.resolve()
    if hidden:
        note(f"To make config names mean these files: export DATASYS_TRACE_DIR={shlex.quote(str(folder))}")


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--config", type=click.Choice(_MAIN_CONFIGS), help="Write only this file, not both.")
@click.option(
    "--rows", type=click.IntRange(min=1), help="Rows in each file. The default is the samples' size."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--span", type=DURATION, help="Such as 5m or 30d. The default is the real span.")
def synth(folder: Path, config: str | None, rows: int | None, seed: int, span: float | None) -> None:
    """Write synthetic files of the SwissAI shape into FOLDER."""
    from traceio.swissai.rows import origin, read_rows
    from traceio.synth.files import SAMPLE_ROWS, synth

    if folder.suffix == ".jsonl":
        raise TraceError(f"Give a folder, not {folder}. The files get the names of the real ones.")
    paths = {name: folder / CONFIGS[name].file for name in ([config] if config else _MAIN_CONFIGS)}
    for name, path in paths.items():
        # A compressed file would not be replaced, but the new one would be found in its place.
        for old in filter(Path.exists, (Path(f"{path}{ending}") for ending in ENDINGS)):
            if origin(read_rows(old, CONFIGS[name].kind)) is not Provenance.SYNTHETIC:
                raise TraceError(f"{old} exists and is not synthetic, so it stays. Choose another folder.")
    for name, path in paths.items():
        synth(path, name, rows, seed=seed, span_s=span)
        note(f"Wrote {rows or SAMPLE_ROWS[name]:,} synthetic rows to {path}.")


@main.group()
def export() -> None:
    """Write a trace for other tools."""


@export.command()
@click.argument("named", nargs=-1, metavar="[TRACE]...")
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@click.option("--shared-ids", is_flag=True, help="The files are pieces of one log: ids match.")
@selection_options
def hub(named: tuple[str, ...], out: Path, shared_ids: bool, selection: dict[str, Any]) -> None:
    """Write Parquet and a card that stock load_dataset opens.

    TRACE is a config name, or a file or folder in the SwissAI format. The default is trace and
    qwen3-32b-buckets.
    """
    from traceio.export.hub import export_hub

    for config, rows in export_hub(named or _MAIN_CONFIGS, out, selection, shared_ids).items():
        note(f"Wrote {rows:,} rows to {out / config}.")


@export.command()
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file.")
@trace_options
def mooncake(trace: Trace, out: Path) -> None:
    """Write JSON lines with chained ids, for AIPerf and vllm bench serve."""
    from traceio.export.mooncake import export_mooncake

    export_mooncake(trace, out)


@main.command()
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@click.option("--name", required=True, help="The data set's title.")
@click.option("--license", required=True, metavar="ID", help="A licence id of the Hub, such as cc-by-4.0.")
@click.option("--tokenizer", metavar="NAME_OR_PATH", help="Turn prompts into block ids first, as bucketize.")
@click.option("--shift-times", is_flag=True, help="Move the first arrival to 0, so that no date leaves.")
@click.option(
    "--round-times",
    "round_times_s",
    type=DURATION,
    help="Round arrivals down, as to 1s or 5m.",
)
@click.option(
    "--min-model-requests",
    type=click.IntRange(min=0),
    default=20,
    help="Mask the name of a model with fewer successful requests (default 20).",
)
@click.option(
    "--mask-model", "mask_models", multiple=True, metavar="PATTERN", help="Mask these too. Repeatable."
)
@click.option(
    "--allow", multiple=True, metavar="TEXT", help="A string of the source that may leave. Repeatable."
)
@trace_options
def publish(trace: Trace, out: Path, **options: Any) -> None:
    """Write a data set to share: no text, and every id renumbered.

    Stock load_dataset opens the folder, and so does every command here. Nothing is uploaded.
    """
    from traceio.export.publishing import publish

    publish(trace, out, **options)
