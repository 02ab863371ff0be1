"""`publish`: any trace as a data set folder that holds none of its text and none of its names."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path

import polars as pl

from traceio.common import cache
from traceio.common.display import note
from traceio.common.durations import Seconds, duration_given
from traceio.common.errors import TraceError
from traceio.common.words import plural, shorten
from traceio.export import anonymous, leaks
from traceio.export.card import CARD, Exported
from traceio.export.hub import staged, write_split
from traceio.export.public_card import CONFIG, GUESSABLE_BELOW, Release
from traceio.swissai.locate import Provenance
from traceio.swissai.rows import origin
from traceio.trace import Trace

_LICENCE = re.compile(r"[a-z][a-z0-9.+-]{1,63}")
_LONGEST_STEP_S = 366 * 86_400
_INTERNAL = ("source_row", "source_file", "id_scope")
_NOTED_MODELS = 20


def publish(
    trace: Trace,
    out: str | os.PathLike[str],
    *,
    name: str,
    license: str,
    tokenizer: str | os.PathLike[str] | None = None,
    shift_times: bool = False,
    round_times_s: Seconds | None = None,
    min_model_requests: int = 20,
    mask_models: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
) -> Path:
    """Write a folder that `load_dataset` and `traceio.read` open, with every id renumbered and no text.

    Args:
        out: A new or empty folder.
        name: The data set's title.
        license: One of the Hub's licence ids, such as "cc-by-4.0".
        tokenizer: Turn the prompts into block ids first, as `bucketize` does with its defaults.
        shift_times: Move the first arrival to 0, so that no date or time of day leaves.
        round_times_s: Round arrivals and think times down to a multiple of this, such as 10 or "1m".
        min_model_requests: A model with fewer successful requests loses its name.
        mask_models: Further names to mask, exact or as shell patterns.
        allow: Strings of the source that may stand in the output, such as a team called like a model.
    """
    if not isinstance(trace, Trace):
        raise TraceError(f"Expected a Trace, got {type(trace).__name__}. Use traceio.read(source) first.")
    step_s = duration_given(round_times_s, "round_times_s")
    _check(name, license, step_s, min_model_requests)
    if not trace.num_requests:
        raise TraceError(f"The selection leaves no request of {trace.name} to publish.")
    if not trace.timed and (shift_times or step_s):
        raise TraceError(f"{trace.name} has no times to shift or round. Leave that option out.")
    source, out = trace, Path(out)
    with staged(out) as folder, _bucketed(source, tokenizer) as trace:
        held = _held(trace)
        models = anonymous.model_names(trace, min_model_requests, _texts(mask_models))
        columns = [column for column in anonymous.COLUMNS if column in held]
        tag = f"{cache.digest(name, trace.num_requests)[:8]}-"
        tables = anonymous.tables(trace, columns, models, tag, shift_times, step_s)
        # A digest of the source would let anyone confirm a guess at it.
        mark = secrets.token_hex(16)
        rows, pattern = write_split(tables, folder / CONFIG, mark)
        masked = [model for model, shown in models.items() if shown != model]
        origins = frozenset({_provenance(source)})
        config = Exported(CONFIG, "trace", rows, pattern, origins, bool(trace.selection), "id_scope" in held)
        release = Release(name, license.lower(), config, columns, trace, len(masked), shift_times, step_s)
        (folder / CARD).write_text(release.card(), encoding="utf-8")
        wording = dataclasses.replace(release, name="").card() + mark
        leaks.refuse(source, folder, wording, tag, models, _texts(allow))
    _tell(release, out, held, [model for model, shown in models.items() if shown == model])
    return out


def _check(name: object, licence: object, step_s: object, least: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 200:
        raise TraceError(f"The name {shorten(repr(name), 60)} is not one line of 1 to 200 characters.")
    if not isinstance(licence, str) or not _LICENCE.fullmatch(licence.lower()):
        raise TraceError(f"{licence!r} is not a licence id of the Hub, such as cc-by-4.0, mit or other.")
    seconds = float(step_s) if isinstance(step_s, Real) else math.nan
    if step_s is not None and not 1e-6 <= seconds <= _LONGEST_STEP_S:
        raise TraceError(f"Cannot round times to {step_s!r} s. Give a microsecond to a year.")
    if not isinstance(least, Integral) or int(least) < 0:
        raise TraceError(f"min_model_requests must be a whole number, 0 or more, not {least!r}.")


@contextmanager
def _bucketed(trace: Trace, tokenizer: str | os.PathLike[str] | None) -> Iterator[Trace]:
    if tokenizer is None:
        yield trace
        return
    from traceio.text.bucketing import bucketize

    # The file still has the source's names, so not even a killed run may leave it in the output.
    with cache.scratch(Path(tempfile.gettempdir())) as folder:
        yield bucketize(trace, folder / "bucketed.parquet", tokenizer=tokenizer)


def _texts(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(map(str, value))


def _held(trace: Trace) -> list[str]:
    """The columns that have a value."""
    counts = trace.requests.select(pl.all().count()).collect(engine="streaming")
    held = [column.name for column in counts if column[0]]
    return [name for name in held if name != "id_scope"] + ["id_scope"] * ("block_ids" in held)


def _provenance(trace: Trace) -> Provenance:
    first = trace.requests.select("id").head(20).collect()
    return Provenance.SYNTHETIC if trace.synthetic else origin(first.iter_rows(named=True))


def _tell(release: Release, out: Path, held: list[str], named: list[str]) -> None:
    note(f"Wrote {plural(release.config.rows, 'request')} to {out}. No string of the source was found in it.")
    if left_out := [column for column in held if column not in (*release.columns, *_INTERNAL)]:
        note(f"Columns left out: {', '.join(left_out)}.")
    if "body" in held and "block_ids" not in release.columns:
        note(
            "The prompts are left out, so it has lengths only and shows no reuse. --tokenizer adds block ids."
        )
    if named:
        more = f" and {len(named) - _NOTED_MODELS:,} more" if len(named) > _NOTED_MODELS else ""
        note(f"Model names that leave: {', '.join(named[:_NOTED_MODELS])}{more}. See --mask-model.")
    if release.masked:
        note(f"Masked {plural(release.masked, 'model name')}. See --min-model-requests.")
    if "block_ids" in release.columns and (size := release.trace.block_size or 0) < GUESSABLE_BELOW:
        note(f"With blocks of {plural(size, 'token')}, the frequencies of ids can give words away.")
    if Provenance.PUBLISHED in release.config.origins:
        note("These rows are of the SwissAI trace, whose terms your licence does not replace.")
    note(f"Before you upload, read in {out / CARD} what the rows can still reveal.")
