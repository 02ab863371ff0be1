"""Tables as the Parquet shards of a data set."""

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
