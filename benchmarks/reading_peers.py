"""One way of reading a SwissAI file a process: `python benchmarks/reading_peers.py WAY FILE [CACHE]`.

Each prints the rows it read and the seconds that took, its library's import apart.
"""

from __future__ import annotations

import importlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TEXTS = ("id", "status", "created_at", "finished_at", "model")
COUNTS = ("reported_token_input", "reported_token_output")
FLOATS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")


def ours(path: Path, cache: str) -> int:
    from datasets import load_dataset

    return len(load_dataset("datasys_trace", path.stem, data_files=str(path), cache_dir=cache, split="train"))


def row_by_row(path: Path, cache: str) -> int:
    """The builder that the `datasets` guide leads to, with the least coercion that gets through the file."""
    import datasets

    from datasys_trace import DataSysTrace

    features = DataSysTrace(config_name=path.stem, data_files=str(path), cache_dir=cache).info.features

    class RowByRow(datasets.GeneratorBasedBuilder):
        def _info(self) -> Any:
            return datasets.DatasetInfo(features=features)

        def _split_generators(self, dl_manager: Any) -> Any:
            return [datasets.SplitGenerator(datasets.Split.TRAIN)]

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
            with path.open() as file:
                for number, line in enumerate(file):
                    row = json.loads(line)
                    given = row["model_parameters"]
                    seed, most = given.get("seed"), given.get("max_tokens")
                    row["model_parameters"] = {name: _float(given.get(name)) for name in FLOATS} | {
                        "max_tokens": None if most is None else str(most),
                        "seed": seed if seed is not None and abs(seed) < 2**63 else None,
                    }
                    yield number, row

    builder = RowByRow(cache_dir=cache, dataset_name="row_by_row")
    builder.download_and_prepare()
    return len(builder.as_dataset("train"))


def _float(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def pandas_chunks(path: Path) -> int:
    """As the trace's data card advises."""
    import pandas as pd

    with pd.read_json(path, lines=True, chunksize=100_000) as chunks:
        return sum(len(chunk) for chunk in chunks)


def json_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(bool(json.loads(line)) for line in file)


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(16 << 20) + file.readline():
            yield block


def msgspec_structs(path: Path) -> int:
    import msgspec
    import pyarrow as pa

    fields: list[Any] = [(name, str) for name in TEXTS] + [(name, int) for name in COUNTS]
    fields += [("model_parameters", msgspec.Raw), ("token_count", int, 0), ("bucket_ids", list[int], [])]
    decoder = msgspec.json.Decoder(msgspec.defstruct("Row", fields, gc=False))
    total = 0
    for block in _blocks(path):
        rows = decoder.decode_lines(block)
        columns = {name: [getattr(row, name) for row in rows] for name, *_ in fields}
        columns["model_parameters"] = list(map(bytes, columns["model_parameters"]))
        total += len(pa.table(columns))
    return total


def polars_declared(path: Path) -> int:
    import polars as pl

    schema: dict[str, Any] = dict.fromkeys(TEXTS, pl.String) | dict.fromkeys(COUNTS, pl.Int64)
    schema["model_parameters"] = pl.Struct(dict.fromkeys((*FLOATS, "max_tokens", "seed"), pl.String))
    schema |= {"token_count": pl.Int64, "bucket_ids": pl.List(pl.Int64)}
    return sum(len(pl.read_ndjson(block, schema=schema)) for block in _blocks(path))


def pyarrow_declared(path: Path) -> int:
    """Without the parameters: its parser stops at a field that is now a number and now text."""
    import pyarrow as pa
    import pyarrow.json

    fields = [(name, pa.string()) for name in TEXTS] + [(name, pa.int64()) for name in COUNTS]
    schema = pa.schema([*fields, ("token_count", pa.int64()), ("bucket_ids", pa.list_(pa.int64()))])
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return sum(len(pyarrow.json.read_json(pa.BufferReader(b), parse_options=options)) for b in _blocks(path))


def duckdb_declared(path: Path) -> int:
    import duckdb

    columns = dict.fromkeys(TEXTS, "VARCHAR") | dict.fromkeys((*COUNTS, "token_count"), "BIGINT")
    columns |= {"model_parameters": "JSON", "bucket_ids": "BIGINT[]"}
    duckdb.execute("SET enable_progress_bar = false")
    query = duckdb.execute(
        f"FROM read_json(?, format = 'newline_delimited', columns = {columns})", [str(path)]
    )
    return sum(len(batch) for batch in query.to_arrow_reader(100_000))


def traceio_batches(path: Path) -> int:
    from traceio.swissai.locate import CONFIGS
    from traceio.swissai.rows import read_batches

    return sum(map(len, read_batches([path], CONFIGS[path.stem].kind)))


WAYS: dict[str, tuple[Any, str]] = {
    "ours": (ours, "datasets"),
    "row-by-row": (row_by_row, "datasets"),
    "pandas": (pandas_chunks, "pandas"),
    "json": (json_lines, "json"),
    "msgspec": (msgspec_structs, "msgspec pyarrow pandas"),
    "polars": (polars_declared, "polars"),
    "pyarrow": (pyarrow_declared, "pyarrow.json"),
    "duckdb": (duckdb_declared, "duckdb pyarrow"),
    "traceio": (traceio_batches, "traceio.swissai.rows polars pyarrow"),
}

if __name__ == "__main__":
    read, libraries = WAYS[sys.argv[1]]
    for library in libraries.split():
        importlib.import_module(library)
    start = time.perf_counter()
    rows = read(Path(sys.argv[2]), *sys.argv[3:])
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - start}))
