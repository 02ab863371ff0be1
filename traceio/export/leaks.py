"""The last pass of `publish`: a search of the written files for the strings of the source.

It reads the files back and knows nothing of how they were made, so it also catches a fault in the making.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from traceio.common.display import mask_model, progress
from traceio.common.errors import TraceError
from traceio.common.words import shorten
from traceio.export.card import CARD
from traceio.swissai.locate import SYNTHETIC_SUFFIX
from traceio.trace import Trace

# Shorter strings turn up by chance: 2024 is a row's number, and a part of many a model's name.
_SHORTEST_NAME, _SHORTEST_NUMBER, _SHORTEST_TEXT = 4, 9, 16
_BATCH_ROWS = 4000  # a prompt may have a megabyte
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_COLUMNS = ("body", "model_parameters")


def refuse(
    trace: Trace, folder: Path, wording: str, tag: str, models: Mapping[str, str], allow: Collection[str]
) -> None:
    """Raise if the folder holds a string of the trace, in any letter case.

    `wording` is what the card would say of any trace, `tag` may lead our own ids, and `models` gives each
    model's public name.
    """
    cells, around = _written(folder, tag, trace.num_requests)
    masked = {name for name, shown in models.items() if shown != name}
    for column, values in cells.items():
        # Only as whole values: a rare name is often a usual one cut short.
        for name in masked.intersection(values):
            raise _found(name, "model", f"the column {column}")
    places = {f"the column {column}": "\n".join(values).lower() for column, values in cells.items()}
    places["the card"] = around.lower()
    wording, everything = wording.lower(), "\n".join(places.values())
    starts = pl.Series(
        list({everything[at : at + _SHORTEST_NAME] for at in range(len(everything))})
    ).implode()
    passed = {text.lower() for text in allow}
    public = {name.lower() for name in models.keys() - masked}
    for source, strings in _strings(trace):
        likely = strings.filter(strings.str.head(_SHORTEST_NAME).str.to_lowercase().is_in(starts)).unique()
        for string in likely.sort():
            if (text := string.lower()) in passed or (source in _JSON_COLUMNS and text in public):
                continue
            for place, written in places.items():
                if text in written and (place != "the card" or text not in wording):
                    raise _found(string, source, place)


def _found(string: str, source: str, place: str) -> TraceError:
    remedy = {"the column model": "Mask that model with --mask-model", "the card": "Choose another --name"}
    return TraceError(
        f"Nothing was published: {place} holds {shorten(mask_model(string), 80)!r}, which the source has in "
        f"{source}. {remedy.get(place, 'That is a fault of datasys-trace; please report it')}. "
        "If the text may be public, give it to --allow."
    )


def _written(folder: Path, tag: str, rows: int) -> tuple[dict[str, list[str]], str]:
    """The distinct texts of each column, other than counts of the rows, then the card and the metadata."""
    shards = sorted(folder.glob("*/*.parquet"))
    table = pl.scan_parquet(shards, glob=False, hive_partitioning=False)
    cells = {}
    for name, values in _text_columns(table.collect_schema()).items():
        text = pl.col(name)
        count = text.str.strip_prefix(tag).str.strip_suffix(SYNTHETIC_SUFFIX).cast(pl.UInt64, strict=False)
        found = table.select(values).filter(text.is_not_null(), (count >= rows).fill_null(True)).unique()
        cells[name] = found.collect(engine="streaming").to_series().to_list()
    metadata = [value.decode() for shard in shards for value in pq.read_schema(shard).metadata.values()]
    return cells, "\n".join([(folder / CARD).read_text(encoding="utf-8"), *metadata])


def _text_columns(schema: pl.Schema) -> dict[str, pl.Expr]:
    texts = {name: pl.col(name) for name, dtype in schema.items() if dtype in (pl.String, pl.Categorical)}
    texts |= {
        name: pl.col(name).explode(empty_as_null=False)
        for name, dtype in schema.items()
        if dtype == pl.List(pl.String)
    }
    return {name: values.cast(pl.String) for name, values in texts.items() if name != "source_format"}


def _strings(trace: Trace) -> Iterator[tuple[str, pl.Series]]:
    """The source's strings long enough to tell something, a part at a time, with where they stand."""
    paths = [*map(str, trace.files), *(path.name for path in trace.files if path.suffix)]
    yield "a file's name", pl.Series(paths, dtype=pl.String)
    rows = trace.requests if trace._stored is None else trace._stored
    columns = _text_columns(rows.collect_schema())
    del columns["model"]
    with progress("Searching the output", trace.num_requests) as advance:
        for batch in rows.select(list(columns)).collect_batches(chunk_size=_BATCH_ROWS):
            for name, values in columns.items():
                strings = batch.select(values.drop_nulls()).to_series()
                if name in _JSON_COLUMNS:
                    yield name, _inside(strings.unique())
                else:
                    size, has_letter = strings.str.len_chars(), strings.str.contains(r"\p{L}")
                    yield (
                        name,
                        strings.filter((size >= _SHORTEST_NUMBER) | (has_letter & (size >= _SHORTEST_NAME))),
                    )
            advance(len(batch))


def _inside(documents: pl.Series) -> pl.Series:
    """The strings of JSON texts, as they are spelled there and as they read."""
    quoted = documents.str.extract_all(_JSON_STRING).explode(empty_as_null=False).drop_nulls().unique()
    decoded = quoted.filter(quoted.str.contains("\\", literal=True)).str.json_path_match("$")
    strings = pl.concat([quoted.str.strip_prefix('"').str.strip_suffix('"'), decoded])
    return strings.filter(strings.str.len_chars() >= _SHORTEST_TEXT)
