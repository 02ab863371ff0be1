"""The rows to answer, read a batch at a time from a file, a folder, the Hub or a `datasets.Dataset`."""

import functools
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from replay.generate.text_files import JSON_SUFFIXES, SEPARATORS, suffix
from replay.generate.text_source import BATCH_ROWS, TextSource
from traceio.common.errors import TraceError
from traceio.common.refusals import hub_remedy, patiently
from traceio.text.tokenizer import HUB_NAME

_STREAMED_ROWS = 10_000  # a sample up to this size is streamed into memory, sparing the whole download
_BUILDERS = {".txt": "text", ".arrow": "arrow"}
_SUFFIXES = (".jsonl", ".json", ".parquet", *SEPARATORS, *_BUILDERS)


@dataclass(frozen=True)
class ArrowSource:
    name: str
    features: Any  # `datasets.Features`
    tables: Callable[[Sequence[str], int], Iterator[pa.Table]]  # (columns, rows a table)
    broken: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for column, feature in self.features.items():
            try:  # now, and not when the answers are written
                _ = datasets.Features({column: feature}).arrow_schema
            except pa.ArrowInvalid as error:
                raise TraceError(
                    f"{self.name}: the column {column!r} is nested too deeply for `datasets` ({error}). "
                    "Store it as JSON text."
                ) from None

    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        for table in self.tables(columns, BATCH_ROWS):
            yield from self._rows_of(table)

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, list[dict[str, Any]]]]:
        """Tables of every column, each with its `rows(columns)` from the same reading."""
        for table in self.tables(list(self.features), BATCH_ROWS):
            yield table, self._rows_of(table.select(columns))

    def _rows_of(self, table: pa.Table) -> list[dict[str, Any]]:
        return [
            {name: _as_written(value, self.features[name]) for name, value in row.items()}
            for row in table.to_pylist()
        ]


Source = ArrowSource | TextSource


def open_source(source: Any, split: str, config: str | None, limit: int | None, column: str) -> Source:
    """`column` is the one that holds the input, by which a table's header is found."""
    if isinstance(source, datasets.DatasetDict | datasets.Dataset):
        return _from_dataset("a data set in memory", source, split, limit)
    if not isinstance(source, str | os.PathLike):
        raise TraceError(f"The source must be a path, a Hub name or a Dataset, not {type(source).__name__}.")
    name = os.fspath(source)
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return _from_folder(name, path, split, config, limit, column)
        if path.exists():
            return _from_file(name, path, split, limit, column)
        if suffix(path) in JSON_SUFFIXES or path.suffix.lower() in _SUFFIXES or not HUB_NAME.fullmatch(name):
            raise TraceError(f"{name}: no such file or folder.")
        return patiently(lambda: _from_hub(name, split, config, limit))
    except TraceError:
        raise
    except Exception as error:  # datasets, pyarrow and the Hub client have no common error type
        reason = " ".join(str(error.__cause__ or error).split())
        raise TraceError(f"{name} cannot be loaded: {reason:.300} {hub_remedy(error)}".rstrip()) from error


def _from_file(name: str, path: Path, split: str, limit: int | None, column: str) -> Source:
    if split != "train":
        raise TraceError(f"{name} is one file, which has no split {split!r}. Leave out --split.")
    if not path.is_file():
        raise TraceError(f"{name} is a pipe or a device, and the source is read more than once. Give a file.")
    if source := _from_files(name, [path], limit, column):
        return source
    if suffix(path) not in _BUILDERS:
        raise TraceError(f"{name}: the name must end in {', '.join(_SUFFIXES)}.")
    dataset = datasets.load_dataset(_BUILDERS[suffix(path)], data_files=glob.escape(str(path)))
    return _from_dataset(name, dataset, split, limit)


def _from_folder(
    name: str, path: Path, split: str, config: str | None, limit: int | None, column: str
) -> Source:
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _from_dataset(name, datasets.load_from_disk(str(path)), split, limit)
    builder = datasets.load_dataset_builder(str(path.resolve()), config)
    files = [Path(file) for file in _pick(name, builder.config.data_files, split)]
    # A card may set a table's types or `sep`.
    described = (path / "README.md").exists() and any(suffix(file) in SEPARATORS for file in files)
    if not described and (source := _from_files(name, files, limit, column)):
        return source
    return _from_dataset(name, datasets.load_dataset(str(path.resolve()), config), split, limit)


def _from_files(name: str, paths: list[Path], limit: int | None, column: str) -> Source | None:
    if any(all(suffix(path) in kind for path in paths) for kind in (JSON_SUFFIXES, SEPARATORS)):
        return TextSource(name, paths, limit, column)
    if all(path.suffix.lower() == ".parquet" for path in paths):
        schema = pq.read_schema(paths[0])
        if all(pq.read_schema(path).equals(schema) for path in paths[1:]):
            features = datasets.Features.from_arrow_schema(schema)
            return ArrowSource(name, features, functools.partial(_parquet_tables, paths, limit))
    return None


def _parquet_tables(paths: list[Path], limit: int | None, columns: Sequence[str], size: int) -> Iterator[Any]:
    for path in paths:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(size, columns=list(columns)):
                yield pa.Table.from_batches([batch.slice(0, limit)])
                if limit is not None:
                    limit -= batch.num_rows
                    if limit <= 0:
                        return


def _from_hub(name: str, split: str, config: str | None, limit: int | None) -> Source:
    if limit is None or limit > _STREAMED_ROWS:
        dataset = datasets.load_dataset(name, config, split=split)
    else:
        stream = _pick(name, datasets.load_dataset(name, config, streaming=True), split)
        tables = stream.with_format("arrow").take(limit).iter(BATCH_ROWS)
        table = pa.concat_tables(tables, promote_options="permissive")
        dataset = datasets.Dataset(table, info=datasets.DatasetInfo(features=stream.features))
    return _from_dataset(name, dataset, split, limit)


def _from_dataset(name: str, dataset: Any, split: str, limit: int | None) -> Source:
    if isinstance(dataset, datasets.DatasetDict):
        dataset = _pick(name, dataset, split)
    if limit is not None and limit < len(dataset):
        dataset = dataset.select(range(limit))

    def tables(columns: Sequence[str], size: int) -> Iterator[pa.Table]:
        yield from dataset.select_columns(list(columns)).with_format("arrow").iter(size)

    return ArrowSource(name, dataset.features, tables)


def _pick(name: str, splits: Any, split: str) -> Any:
    if split not in splits:
        raise TraceError(
            f"{name} has no split {split!r}. Give --split one of: {', '.join(map(str, splits))}."
        )
    return splits[split]


def _as_written(value: Any, feature: Any) -> Any:
    """Undo what Arrow did to a value: JSON kept as text, and nulls for the keys that only other rows have."""
    if isinstance(value, str) and type(feature).__name__ == "Json":
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return value
    if isinstance(value, list):
        return [_as_written(each, getattr(feature, "feature", None)) for each in value]
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: _as_written(each, fields.get(key)) for key, each in value.items() if each is not None}
    return value
