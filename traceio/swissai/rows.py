"""The SwissAI files as `load_dataset` gives them: every row, in file order, with times and -1 as written.

`read_rows` is the plain definition, and uses no polars, as data loaders fork. `read_batches` is the fast one.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from traceio.common.errors import TraceError
from traceio.formats.known import Options, recognise
from traceio.formats.record import BadRow, Layout, flatten
from traceio.formats.swissai import REUSE, SWISSAI
from traceio.parse import jsonlines, textfile
from traceio.parse.textfile import Block
from traceio.swissai.locate import SYNTHETIC_SUFFIX, Provenance
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

    from traceio.parse.batch import Parse

Source = str | os.PathLike[str] | IO[bytes]

# Two hexadecimal ids or UUIDs, and a constant.
_PUBLISHED_ID = re.compile(r"[0-9a-f-]{16,36}:[0-9a-f-]{32,36}:[^:]{25}")
_PARAMETERS: dict[str, Callable[[Any], Any]] = {
    "temperature": coerce.number,
    "max_tokens": coerce.text,
    "top_p": coerce.number,
    "frequency_penalty": coerce.number,
    "presence_penalty": coerce.number,
    "seed": coerce.integer,
}


def _parameters(value: Any) -> dict[str, Any]:
    found = coerce.parameters(value) or {}
    return {name: convert(found.get(name)) for name, convert in _PARAMETERS.items()}


def _bucket_ids(value: Any) -> list[int]:
    return coerce.block_ids(value if isinstance(value, list) else coerce.text(value)) or []


# Each key's coercion, and the role under which the fast parser knows what kind of value to expect.
_KEYS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "id": (coerce.text, "id"),
    "status": (coerce.text, "ok"),
    "created_at": (coerce.text, "arrival"),
    "finished_at": (coerce.text, "end"),
    "model": (coerce.text, "model"),
    "model_parameters": (_parameters, "parameters"),
    "reported_token_input": (coerce.integer, "input_tokens"),
    "reported_token_output": (coerce.integer, "output_tokens"),
    "token_count": (coerce.integer, "token_count"),
    "bucket_ids": (_bucket_ids, "block_ids"),
    "total_buckets": (coerce.integer, "total_buckets"),
    "reused_buckets": (coerce.integer, "reused_buckets"),
    "reuse_percentage": (coerce.number, "reuse_percentage"),
}
_KINDS = {
    "trace": tuple(_KEYS)[:8],
    "buckets": tuple(_KEYS)[:10],
    "reuse": ("id", "created_at", *tuple(_KEYS)[9:]),
}
_TYPES: dict[object, pa.DataType] = {
    coerce.text: pa.string(),
    coerce.integer: pa.int64(),
    coerce.number: pa.float64(),
}
_TYPES[_bucket_ids] = pa.list_(pa.int64())
_TYPES[_parameters] = pa.struct({name: _TYPES[convert] for name, convert in _PARAMETERS.items()})
SCHEMAS = {kind: pa.schema({key: _TYPES[_KEYS[key][0]] for key in keys}) for kind, keys in _KINDS.items()}


def origin(rows: Iterable[Mapping[str, Any]]) -> Provenance:
    """By the ids of a file's first rows, which survive renaming, compressing and cutting it."""
    ids = [row["id"] or "" for row in itertools.islice(rows, 20)]
    if any(name.endswith(SYNTHETIC_SUFFIX) for name in ids):
        return Provenance.SYNTHETIC
    return Provenance.PUBLISHED if any(map(_PUBLISHED_ID.fullmatch, ids)) else Provenance.OWN


def other_keys(path: Path, kind: str) -> list[str]:
    """The keys of a file's first rows that its rows, as they are given here, do not have."""
    with _blocks(path, kind, None) as (_, blocks):
        return [key for key in _first_keys(next(blocks)) if key not in _KINDS[kind]]


def read_rows(source: Source, kind: str, name: str | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a path or of an open binary file, which messages call `name`."""
    with _blocks(source, kind, name) as (name, blocks):
        for number, line in textfile.numbered(blocks):
            try:
                if not textfile.is_blank(line):
                    named = flatten(jsonlines.parse(line), 0)
                    yield {key: _KEYS[key][0](named.get(key)) for key in _KINDS[kind]}
            except ValueError as error:  # of the coercions, only that of the ids can fail
                field = "" if isinstance(error, BadRow) else "bucket_ids "
                raise TraceError(f"{name}, line {number}: {field}{error}.") from None


def read_batches(
    sources: Sequence[Source], kind: str, jobs: int | None = None, ray: str | None = None
) -> Iterator[pa.Table]:
    """The same rows, of several files, as Arrow tables of some megabytes."""
    from traceio.common.remote import runner

    return runner(jobs, ray)(_parts(sources, kind))


def _parts(sources: Sequence[Source], kind: str) -> Generator[Callable[[], pa.Table], None, None]:
    from traceio.parse import jsonbatches

    layout = Layout(SWISSAI, {_KEYS[key][1]: [key] for key in _KINDS[kind]})
    size = sum(Path(source).stat().st_size for source in sources if isinstance(source, str | os.PathLike))
    for source in sources:
        with _blocks(source, kind, None) as (name, blocks):
            first = next(blocks)
            for parse in jsonbatches.parts(
                itertools.chain([first], blocks), layout, _head(first), False, size
            ):
                yield partial(_table, parse, kind, name)


@contextmanager
def _blocks(source: Source, kind: str, name: str | None) -> Iterator[tuple[str, Iterator[Block]]]:
    """The file's lines, once its first rows have shown that it is of this kind."""
    is_path = isinstance(source, str | os.PathLike)
    name = name or Path(str(source if is_path else getattr(source, "name", "the file"))).name
    with Path(source).open("rb") if isinstance(source, str | os.PathLike) else nullcontext(source) as file:
        blocks = jsonlines.blocks(textfile.chunks(file, name), name)
        first = next(blocks, None)
        if first is None:
            raise TraceError(f"{name}, line 1: the file holds no rows.")
        keys = _first_keys(first)
        found = recognise(keys, Options())
        if keys and ("created_at" not in keys or (found is REUSE) != (kind == "reuse")):
            format = f"the {found.name} format" if found else "no known format"
            raise TraceError(
                f"{name} is in {format}, not a SwissAI {kind} file. Choose its own config, or use "
                "traceio.read, which takes every format."
            )
        yield name, itertools.chain([first], blocks)


def _head(block: Block) -> list[dict[str, Any]]:
    rows = []
    for line in block.lines()[:200]:
        with suppress(BadRow):
            rows.append(jsonlines.parse(line))
    return rows


def _first_keys(block: Block) -> dict[str, Any]:
    return {key: value for row in _head(block) for key, value in flatten(row, 0).items()}


def _table(parse: Parse, kind: str, name: str) -> pa.Table:
    import polars as pl

    from traceio.values import parameters, vectors

    batch = parse()
    rules = parameters.RULES | {"max_tokens": (coerce.text, pl.String)}
    faults = {at: str(fault) for at, fault in batch.faults.items()}
    columns: dict[str, pl.Series] = {}
    for key in _KINDS[kind]:
        convert, role = _KEYS[key]
        raw = batch.columns.get(role, pl.Series([], dtype=pl.String).clear(len(batch)))
        if convert is _parameters:
            columns[key] = parameters.typed(raw, rules)[0].select(list(_PARAMETERS)).to_struct()
        elif convert is _bucket_ids:
            ids, problems = vectors.block_ids(raw)
            faults |= {at: f"bucket_ids {problem}" for at, problem in problems.items()}
            columns[key] = ids.fill_null([])
        elif convert is coerce.text:
            columns[key] = raw.cast(pl.String)
        else:
            columns[key] = vectors.integers(raw) if convert is coerce.integer else vectors.numbers(raw)
    if faults:
        raise TraceError(f"{name}, line {batch.lines[min(faults)]}: {faults[min(faults)]}.")
    return pl.DataFrame(columns).to_arrow().cast(SCHEMAS[kind])
