"""A trace as a Parquet file: the table in arrival order, and in its metadata the rest of the `Trace`."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import polars as pl

from traceio import scopes
from traceio.common import cache
from traceio.common.ahead import read_ahead
from traceio.common.atomic import replacing
from traceio.common.display import note, progress
from traceio.common.errors import TraceError, damaged_parquet
from traceio.common.overwrite import refuse_source
from traceio.common.words import plural
from traceio.formats.table import SourceFormat
from traceio.trace import ROW_COLUMNS, SCHEMA, Condition, Quality, Trace, clock

# A file states the oldest version whose readers get it right. Version 1 knows nothing of `id_scope`, so a
# file is of version 2 once that column holds a value, or once it is `derived`.
FORMAT_VERSION = 2
# `model_parameters` is the raw JSON text. Only the cache has `copy_of`, and the rows in which it is set.
CACHE_SCHEMA = pl.Schema(
    {**{name: SCHEMA[name] for name in ROW_COLUMNS}, "model_parameters": pl.String(), "copy_of": pl.Int64()}
)

_KEY = "datasys_trace"
_SMALL_BYTES = 4 << 20
GROUP_ROWS = 32_768  # whoever wants one row decodes its whole group


def describe(trace: Trace) -> dict[str, Any]:
    """All of a trace but its rows."""
    unstored = ("requests", "_stored", "files", "_selected_from")
    names = (field.name for field in dataclasses.fields(trace) if field.name not in unstored)
    facts = {name: getattr(trace, name) for name in names}
    return facts | {"selected_by": sorted(trace.selected_by), "quality": dataclasses.asdict(trace.quality)}


def write(path: Path, frames: Iterable[pl.DataFrame], facts: Callable[[], dict[str, Any]]) -> None:
    """Write the frames in turn. `facts` is asked last, when all rows have been seen."""
    import pyarrow.parquet as pq

    tables = read_ahead(frame.to_arrow() for frame in frames)
    table, version = next(tables), 1
    steps = ["source_row", "arrival", "block_ids.list.element"]
    repetitive = [
        name for name in table.column_names if name not in (*steps, "id", "latency_s", "ttft_s", "body")
    ]
    with (
        closing(tables),
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            table.schema,
            compression="zstd",
            use_dictionary=repetitive,
            column_encoding=dict.fromkeys(steps, "DELTA_BINARY_PACKED"),
            write_statistics=["source_row", "arrival"],
        ) as writer,
    ):
        while table is not None:
            if table["id_scope"].null_count < len(table):
                version = 2
            writer.write_table(table, GROUP_ROWS)
            table = next(tables, None)
        known = facts()
        version = 2 if known.get("derived") else version
        writer.add_key_value_metadata({_KEY: json.dumps({"format_version": version, **known})})


def read_facts(path: Path) -> dict[str, Any] | None:
    """What `describe` gave, or None for a Parquet file that is not one of ours."""
    try:
        with path.open("rb") as file:
            text = pl.read_parquet_metadata(file).get(_KEY)
        facts = json.loads(text) if text else None
        version = facts and int(facts["format_version"])
    except (pl.exceptions.PolarsError, ValueError, KeyError, TypeError) as error:
        raise damaged_parquet(path) from error
    if version and version > FORMAT_VERSION:
        raise TraceError(
            f"{path.name} has format version {version}, and this datasys-trace reads up to {FORMAT_VERSION}. "
            "Upgrade datasys-trace."
        )
    return facts


def is_small(*paths: Path) -> bool:
    return sum(path.stat().st_size for path in paths) <= _SMALL_BYTES


def scan(*paths: Path) -> pl.LazyFrame:
    """The files' rows. Small files are read at once, so that nothing that happens to them later matters."""
    if is_small(*paths):
        return pl.concat(pl.read_parquet(path.read_bytes()) for path in paths).lazy()
    return pl.scan_parquet([path.absolute() for path in paths], glob=False, hive_partitioning=False)


def restore(rows: pl.LazyFrame, facts: dict[str, Any]) -> Trace:
    """The trace of stored rows, without its twice-exported rows."""
    quality = Quality(**_fields_of(Quality, facts["quality"]))
    settings = _fields_of(Trace, facts)
    settings.update(quality=quality, selection=tuple(facts["selection"]), kept=tuple(facts.get("kept", ())))
    settings["derived"] = tuple(facts.get("derived", ()))
    settings["selected_by"] = frozenset(map(Condition, facts.get("selected_by", ())))
    missing = sorted(CACHE_SCHEMA.keys() - {"copy_of", *rows.collect_schema()})
    rows = rows.with_columns(pl.lit(None, CACHE_SCHEMA[name]).alias(name) for name in missing)
    if rows.collect_schema()["block_ids"] == pl.List(pl.Int32):  # as a copy holds ids that fit
        rows = rows.cast({"block_ids": SCHEMA["block_ids"]})
    if facts.get("format_version") == 1:
        rows = rows.with_columns(_scope_of_format_1(facts))
    if facts["relative_clock"] and "stray_times" not in facts["quality"]:  # decided by the first row alone
        relative, strays = clock(rows)
        if rows.select(pl.len()).collect().item():
            settings.update(relative_clock=relative, quality=dataclasses.replace(quality, stray_times=strays))
    return Trace(
        _without_copies(rows, quality).select(*ROW_COLUMNS, *settings["kept"]), **settings, _stored=rows
    )


def _scope_of_format_1(facts: dict[str, Any]) -> pl.Expr:
    scope = pl.col("source_file").cast(pl.Int64) ^ scopes.named(facts["fingerprint"], facts["name"])
    return (scope if facts["block_size"] else pl.lit(None, pl.Int64)).alias("id_scope")


def self_described(frame: pl.DataFrame, facts: dict[str, Any]) -> pl.DataFrame:
    """A converted file's rows, with the columns that older files have only as metadata."""
    source = SourceFormat(facts["format"], facts["block_size"], facts["timed"], facts["records_failures"])
    source = source._replace(derived=bool(facts.get("derived")))
    frame = frame.with_columns(source_format=pl.lit(str(source)))
    return frame.with_columns(_scope_of_format_1(facts)) if facts["format_version"] == 1 else frame


def with_shared_ids(trace: Trace) -> Trace:
    """The same rows in one scope."""
    if trace.requests.select(scopes.SCOPE.n_unique()).collect().item() < 2:
        return trace
    scope = pl.lit(scopes.named(trace.fingerprint, "shared"), pl.Int64)
    return dataclasses.replace(
        trace,
        requests=trace.requests.with_columns(id_scope=scope),
        fingerprint=cache.digest(trace.fingerprint, "shared ids"),
        _stored=None if trace._stored is None else trace._stored.with_columns(id_scope=scope),
    )


def _fields_of(kind: type, facts: dict[str, Any]) -> dict[str, Any]:
    return {field.name: facts[field.name] for field in dataclasses.fields(kind) if field.name in facts}


def _without_copies(rows: pl.LazyFrame, quality: Quality) -> pl.LazyFrame:
    has_copies = quality.duplicates and "copy_of" in rows.collect_schema()
    return rows.filter(pl.col("copy_of").is_null()) if has_copies else rows


def _is_converted(path: Path) -> bool:
    with suppress(OSError, TraceError):
        return path.is_file() and read_facts(path) is not None
    return False


def convert(trace: Trace, path: str | os.PathLike[str]) -> None:
    """Write the trace's requests, with their raw parameters, as a Parquet file that `read` takes back.

    Of the trace's own sources, only a converted file may be replaced.
    """
    if not _is_converted(Path(path)):
        refuse_source(trace.files, path)
    rows = trace.requests.with_columns(model_parameters=pl.lit(None, pl.String))
    if trace._stored is not None:
        rows = _without_copies(trace._stored, trace.quality)
    rows = dataclasses.replace(trace, requests=rows).requests.select(*SCHEMA, *trace.kept, "model_parameters")
    prompts = 0
    with replacing(path) as partial, progress("Writing", trace.num_requests) as advance:

        def frames() -> Iterable[pl.DataFrame]:
            nonlocal prompts
            for frame in dataclasses.replace(trace, requests=rows).batches():
                prompts += frame["body"].count()
                yield frame
                advance(len(frame))

        write(partial, frames() if trace.num_requests else [rows.collect()], lambda: describe(trace))
    if prompts:
        note(f"{path} keeps the prompts of {plural(prompts, 'request')}, in `body`. Share it with care.")
