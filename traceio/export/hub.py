"""SwissAI files as a folder in the Hub's layout, which `load_dataset` opens with none of our code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from traceio.common import cache, interrupts
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_filled
from traceio.common.shards import name_by_content, write_shards
from traceio.common.words import shorten
from traceio.export.card import CARD, Exported, card
from traceio.ingest import sources
from traceio.swissai.locate import CONFIGS, SYNTHETIC, Provenance
from traceio.swissai.rows import origin, other_keys, read_batches, read_rows

_IDS_KEY = "datasys_trace_ids"  # the reader gives Parquet files with the same value one scope of ids
_SHARD_BYTES = 1 << 30


def export_hub(
    named: Sequence[str], out: Path, selection: Mapping[str, Any], shared_ids: bool = False
) -> dict[str, int]:
    """Write one config for each kind of file, and give the rows of each."""
    with staged(out) as folder:
        files: dict[tuple[str, str], list[Path]] = {}
        for path in sources.files(named, tell=True):
            files.setdefault(_config_of(path), []).append(path)
        written = (
            _write_config(folder / name, kind, paths, _select(paths, selection, shared_ids), shared_ids)
            for (name, kind), paths in files.items()
        )
        if not (configs := [config for config in written if config]):
            raise TraceError("The selection leaves no row to export.")
        (folder / CARD).write_text(card(configs), encoding="utf-8")
    if any(Provenance.OWN in config.origins for config in configs):
        note(f"{out / CARD} names no author or licence for your own rows. Add them before you upload.")
    return {config.name: config.rows for config in configs}


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder whose content moves into `out`, the card last, once the block ends well."""
    cache.remove_unheld(out.glob(f"{cache.SCRATCH}*"))  # what a killed export left
    refuse_filled(out)
    is_new = not out.exists()
    try:
        with cache.scratch(out) as folder:
            yield folder
            interrupts.check()
            for name in (*sorted({shard.parent.name for shard in folder.glob("*/*.parquet")}), CARD):
                (folder / name).replace(out / name)
    except BaseException:
        if is_new:
            with suppress(OSError):
                out.rmdir()
        raise


def write_split(tables: Iterator[pa.Table], folder: Path, ids: str) -> tuple[int, str]:
    """Give the rows written and the pattern of the shards' names. Shards with equal `ids` share block ids."""
    marked = (table.replace_schema_metadata({_IDS_KEY: ids}) for table in tables)
    shards = write_shards(marked, folder, _SHARD_BYTES)
    return sum(pq.read_metadata(shard).num_rows for shard in shards), name_by_content(shards)


def _write_config(
    folder: Path, kind: str, paths: list[Path], chosen: np.ndarray | None, shared_ids: bool
) -> Exported | None:
    for path in paths:
        if keys := other_keys(path, kind):
            note(f"The export has no column for these keys of {path.name}: {shorten(', '.join(keys), 300)}.")
    # Bucket ids match within a source file, whichever shards its rows fall into.
    scoped = kind != "trace" and len(paths) > 1 and not shared_ids
    ids = cache.digest([cache.stamp(path) for path in paths], shared_ids)
    rows, pattern = write_split(_tables(paths, kind, chosen, scoped), folder, ids)
    if not rows:
        note(f"The selection leaves no row of {folder.name}, so the export lacks that config.")
        return None
    origins = frozenset(origin(read_rows(path, kind)) for path in paths)
    if Provenance.SYNTHETIC in origins:
        note(f"{folder.name} {SYNTHETIC}")
    if scoped:
        note(f"Bucket ids of {folder.name} match within each file. For pieces of one log, add --shared-ids.")
    return Exported(folder.name, kind, rows, pattern, origins, chosen is not None, scoped)


def _config_of(path: Path) -> tuple[str, str]:
    """A file's config and kind: by its name if that is a published one, else by its first row."""
    for name, config in CONFIGS.items():
        if path.name.startswith(config.file):
            return name, config.kind
    with suppress(TraceError):
        next(read_rows(path, "reuse"))
        return "bucket-reuse", "reuse"
    first = next(read_rows(path, "buckets"))
    has_buckets = first["bucket_ids"] or first["token_count"] is not None
    return ("qwen3-32b-buckets", "buckets") if has_buckets else ("trace", "trace")


def _select(paths: list[Path], selection: Mapping[str, Any], shared_ids: bool) -> np.ndarray | None:
    """For each row of the files, whether it is chosen. None means all, the twice-exported rows too."""
    if all(value is None for name, value in selection.items() if name != "seed"):
        return None
    from traceio.reading import read

    trace = read(paths, shared_ids=shared_ids).select(**selection)
    chosen = np.zeros(trace.quality.read, bool)
    chosen[trace.requests.select("source_row").collect().to_series().to_numpy()] = True
    return chosen


def _tables(paths: list[Path], kind: str, chosen: np.ndarray | None, scoped: bool) -> Iterator[pa.Table]:
    start = 0
    for number, path in enumerate(paths):
        with progress(f"Exporting {path.name}") as advance:
            for table in read_batches([path], kind):
                end = start + len(table)
                part = table if chosen is None else table.filter(chosen[start:end])
                if len(part):
                    yield part.append_column("id_scope", pa.repeat(number, len(part))) if scoped else part
                advance(end - start)
                start = end
