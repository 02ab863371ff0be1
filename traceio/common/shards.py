"""Tables as the Parquet shards of a data set."""

import hashlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_SHARD_GROUPS = 500  # a writer holds every row group's metadata until its file closes


def write_shards(tables: Iterator[pa.Table], folder: Path, shard_bytes: int) -> list[Path]:
    """A shard ends once it holds `shard_bytes`, counted before compression."""
    folder.mkdir()
    shards: list[Path] = []
    for first in tables:
        shards.append(folder / f"train-{len(shards):05}.parquet")
        size = 0
        with (
            shards[-1].open("wb") as file,
            pq.ParquetWriter(file, first.schema, compression="zstd") as writer,
        ):
            for table in chain([first], islice(tables, _SHARD_GROUPS - 1)):
                writer.write_table(table)
                pa.default_memory_pool().release_unused()
                size += table.nbytes
                if size >= shard_bytes:
                    break
    return shards


def name_by_content(shards: list[Path]) -> str:
    """Put a digest of them all in the shards' names, and give the pattern of those names for a card.

    `load_dataset` caches a folder by its name and its card's patterns. With a fixed pattern it would go on
    giving the old rows for a folder that was written again, or for another folder of the same name.
    """
    whole = hashlib.sha256()
    for shard in shards:
        with shard.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    digest = whole.hexdigest()[:16]
    for number, shard in enumerate(shards):
        shard.rename(shard.with_name(f"train-{number:05d}-of-{len(shards):05d}-{digest}.parquet"))
    return f"train-*-{digest}.parquet"
