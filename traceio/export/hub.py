"""SwissAI files as a folder in the Hub's layout, which `load_dataset` opens with none of our code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from traceio.common import cache
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_filled
from traceio.common.shards import write_shards
from traceio.ingest import sources
from traceio.swissai.locate import CONFIGS, CREDIT, DESCRIPTIONS, SYNTHETIC
from traceio.swissai.rows import is_synthetic, read_batches, read_rows

_FORMAT_VERSION = 1
_SHARD_BYTES = 1 << 30


def export_hub(named: Sequence[str], out: Path, selection: Mapping[str, Any]) -> dict[str, int]:
    """Write one config for each kind of file, and give the rows of each."""
    refuse_filled(out)
    configs: dict[tuple[str, str], list[Path]] = {}
    for path in sources.files(named):
        configs.setdefault(_config_of(path), []).append(path)

    is_new = not out.exists()
    try:
        with cache.scratch(out) as folder:
            rows, lines = {}, []
            for (config, kind), paths in configs.items():
                chosen = _select(paths, selection)
                shards = write_shards(_tables(paths, kind, chosen), folder / config, _SHARD_BYTES)
                count = sum(pq.read_metadata(shard).num_rows for shard in shards)
                if not count:
                    note(f"The selection leaves no row of {config}, so the export lacks that config.")
                    continue
                remarks = [DESCRIPTIONS[kind]]
                if any(is_synthetic(read_rows(path, kind)) for path in paths):
                    note(f"{config} {SYNTHETIC}")
                    remarks = [f"**This config {SYNTHETIC}**"]
                if chosen is not None:
                    remarks.append("Only a selection of the requests is included, each once.")
                rows[config] = count
                lines.append(f"| `{config}` | {count:,} | {' '.join(remarks)} |")
            if not rows:
                raise TraceError("The selection leaves no row to export.")
            (folder / "README.md").write_text(_card(list(rows), lines), encoding="utf-8")
            for name in (*rows, "README.md"):
                (folder / name).replace(out / name)
    except BaseException:
        if is_new:
            with suppress(OSError):
                out.rmdir()
        raise
    return rows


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


def _select(paths: list[Path], selection: Mapping[str, Any]) -> np.ndarray | None:
    """For each row of the files, whether it is chosen. None means all, the twice-exported rows too."""
    if all(value is None for name, value in selection.items() if name != "seed"):
        return None
    from traceio.reading import read

    trace = read(paths).select(**selection)
    chosen = np.zeros(trace.quality.read, bool)
    chosen[trace.requests.select("source_row").collect().to_series().to_numpy()] = True
    return chosen


def _tables(paths: list[Path], kind: str, chosen: np.ndarray | None) -> Iterator[pa.Table]:
    start = 0
    for path in paths:
        with progress(f"Exporting {path.name}") as advance:
            for table in read_batches(path, kind):
                end = start + len(table)
                part = table if chosen is None else table.filter(chosen[start:end])
                if len(part):
                    yield part
                advance(end - start)
                start = end


def _card(configs: list[str], lines: list[str]) -> str:
    default = "trace" if "trace" in configs else configs[0]
    entries = "".join(
        f"- config_name: {config}\n"
        + ("  default: true\n" if config == default else "")
        + f"  data_files:\n  - split: train\n    path: {config}/train-*.parquet\n"
        for config in configs
    )
    table = "\n".join(lines)
    return f"""---
license: other
pretty_name: SwissAI serving trace
datasys_trace_format_version: {_FORMAT_VERSION}
configs:
{entries}---

# SwissAI serving trace, as Parquet

| Config | Rows | Content |
|---|---:|---|
{table}

```python
from datasets import load_dataset

rows = load_dataset("path/to/this/folder", "{default}", split="train")
```

Rows are in the order of the source files, which is not time order. Times are as written there: those with
no zone are UTC, and `\\N` is unknown. A token count of -1 is unknown. Some requests were exported twice,
with the same id. A sampling parameter that is absent or is no number is null, and `max_tokens` is text.
Bucket ids name 16 tokens of content, not the prefix before them.

{CREDIT}
No licence text is published, so ask the publishers before you pass real rows on.
"""
