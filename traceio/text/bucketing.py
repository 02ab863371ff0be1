"""`bucketize`: a trace with prompts becomes one with block ids and no text."""

from __future__ import annotations

import dataclasses
import functools
import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from traceio import links, scopes, stored
from traceio.common import cache
from traceio.common.ahead import read_ahead
from traceio.common.atomic import replacing
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.common.remote import OnRay
from traceio.common.words import plural
from traceio.formats.table import SourceFormat
from traceio.reading import read
from traceio.text.blocks import block_hashes
from traceio.text.logged import LoggedPrompt, Unknown, encode
from traceio.text.template import stop_clock
from traceio.text.tokenizer import Tokenizer, load_tokenizer
from traceio.trace import SCHEMA, Trace
from traceio.values.chain import Chain, nested

MOST_BLOCK_TOKENS = 65_536
_WINDOW_BYTES = 64 << 20  # of text that is read at once
_WINDOW_ROWS = (16, 8192)
_PIECE_BYTES = 2 << 20  # of text that is tokenised at once, which takes some 50 times the room
_FILLED = ("input_tokens", "output_tokens", "token_count", "block_ids")
_SLACK_TOKENS = 64  # what another chat template may add to a short prompt

Piece = tuple[pl.DataFrame, list[LoggedPrompt]]


def bucketize(
    trace: Any,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    cache_block_size: int = 16,
    thinking: bool | None = None,
    trust_remote_code: bool = False,
    ray: str | None = None,
) -> Trace:
    """Write a trace with block ids in place of its prompts, and give it back.

    A row whose prompt cannot be known gets no ids. `quality.coerced["block_ids"]` counts those by reason.

    Args:
        trace: A `Trace`, or any source that `read` takes.
        out: The Parquet file to write.
        tokenizer: The served model's Hub name or folder. A log of token ids needs none.
        cache_block_size: Tokens per block id.
        thinking: Sets `enable_thinking` in the chat template, for every row.
        trust_remote_code: Allow a tokenizer that brings its own code.
        ray: The address of a Ray cluster, which then reads and tokenises. The tokenizer is sent to it.
    """
    trace = read(trace, ray=ray)
    size = cache_block_size
    if not isinstance(size, int | np.integer) or not 0 < size <= MOST_BLOCK_TOKENS:
        raise TraceError(f"A block has from 1 to {MOST_BLOCK_TOKENS:,} tokens, not {size!r}.")
    refuse_source(trace.files, out)
    if not trace.num_requests:
        raise TraceError(f"{trace.name} has no request left. Widen the selection.")
    with replacing(out) as partial:
        work = _Bucketing(trace, _usable(tokenizer, trust_remote_code), int(size), thinking)
        stored.write(partial, work.frames(ray), work.facts)
    result = read(out, cache=False)
    for text in work.notes():
        note(text)
    return result


def _usable(name: str | os.PathLike[str] | None, trust_remote_code: bool) -> Tokenizer | None:
    if name is None:
        return None
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    # Or midnight, or a node in another time zone, would split every prefix. It refuses a wrong name too.
    stop_clock(tokenizer, datetime.now())
    return tokenizer


class _Bucketing:
    """Go through `frames`, and only then ask for `facts` and `notes`."""

    def __init__(self, trace: Trace, tokenizer: Tokenizer | None, size: int, thinking: bool | None) -> None:
        self._trace, self._tokenizer, self._size, self._thinking = trace, tokenizer, size, thinking
        fingerprint = cache.digest(
            trace.fingerprint, "bucketize", tokenizer and tokenizer.name, size, thinking
        )
        self._scope = scopes.named(fingerprint)  # equal text has equal ids in all the files
        self._format = SourceFormat(
            trace.format, size, trace.timed, trace.records_failures, bool(trace.derived)
        )
        self._sessions = links.labels_in_one_scope(trace.requests)
        self._numbers = Chain()
        self._unknown: Counter[Unknown] = Counter()
        self._details: dict[Unknown, str] = {}
        self._known: Counter[str] = Counter()
        self._models: set[str] = set()
        self._done = self._tokens = 0
        self._differences: Counter[int] = Counter()  # our length less the logged one -> rows

    def frames(self, ray: str | None) -> Generator[pl.DataFrame, None, None]:
        with (
            progress("Tokenising", self._trace.num_requests) as advance,
            closing(self._encoded() if ray is None else self._encoded_on(ray)) as pieces,
        ):
            for rows, prompts in pieces:
                self._account(rows, prompts)
                frame = self._with_ids(rows, prompts)
                self._known.update({name: frame[name].count() for name in _FILLED})
                yield frame
                advance(len(rows))
        if not self._done:
            raise TraceError(
                f"No request of {self._trace.name} has a prompt that can be turned into block ids. A row "
                "needs `messages`, `prompt` or `prompt_token_ids`; --column prompt=NAME maps another name.\n"
                + "\n".join(self._reasons())
            )

    def _encoded(self) -> Generator[Piece, None, None]:
        # The tokenizer leaves Python free, so the next piece goes through the chat template meanwhile.
        rendered = (
            (rows, _rendered(rows["body"], self._tokenizer, self._thinking)) for rows in self._pieces()
        )
        with closing(read_ahead(rendered)) as pieces:
            for rows, prompts in pieces:
                if self._tokenizer:
                    encode(prompts, self._tokenizer)
                yield rows, prompts

    def _encoded_on(self, ray: str) -> Generator[Piece, None, None]:
        waiting: deque[pl.DataFrame] = deque()

        def tasks() -> Generator[Callable[[], list[LoggedPrompt]], None, None]:
            for rows in self._pieces():
                waiting.append(rows)
                yield functools.partial(_tokenised, rows["body"].to_list(), self._tokenizer, self._thinking)

        with closing(OnRay(ray, shared=(self._tokenizer,) if self._tokenizer else ())(tasks())) as results:
            for prompts in results:
                yield waiting.popleft(), prompts

    def _pieces(self) -> Generator[pl.DataFrame, None, None]:
        for window in _windows(self._trace):
            ends = pl.col("body").str.len_bytes().fill_null(0).cast(pl.Int64).cum_sum()
            start = 0
            for length in window.select((ends // _PIECE_BYTES).rle().struct.field("len")).to_series():
                yield window.slice(start, length)
                start += length

    def _account(self, rows: pl.DataFrame, prompts: list[LoggedPrompt]) -> None:
        columns = rows.select("id", "model", "input_tokens", pl.col("block_ids").is_not_null())
        for prompt, (name, model, logged, has_ids) in zip(prompts, columns.iter_rows(), strict=True):
            # Some logs keep only a part of the prompt, and leave no mark.
            if not prompt.unknown and (logged or 0) > 2 * len(prompt.tokens) + _SLACK_TOKENS:
                prompt.detail = f"{len(prompt.tokens):,} tokens, where the log says {logged:,}."
                prompt.unknown, prompt.tokens = Unknown.SHORT, ()
            if not prompt.unknown:
                self._done += 1
                self._tokens += len(prompt.tokens)
                self._models.add(model)
                if logged:
                    self._differences[len(prompt.tokens) - logged] += 1
            elif not has_ids:
                self._unknown[prompt.unknown] += 1
                self._details.setdefault(prompt.unknown, f"The first has the id {name}. {prompt.detail}")
            elif self._trace.block_size != self._size:
                raise TraceError(
                    f"{self._trace.name}: request {name} has no usable prompt, and its own block ids are of "
                    f"{self._trace.block_size} tokens. Give --cache-block-size {self._trace.block_size}."
                )

    def _with_ids(self, rows: pl.DataFrame, prompts: list[LoggedPrompt]) -> pl.DataFrame:
        hashes = [block_hashes(prompt.tokens, self._size) for prompt in prompts]
        for prompt, blocks in zip(prompts, hashes, strict=True):
            if prompt.salt is not None:
                blocks[:1] ^= scopes.named(prompt.salt)
        # A hash could be checked against a guessed text. A number by order of first use cannot.
        flat = np.concatenate(hashes)
        numbers = self._numbers.relabel(flat, np.zeros(len(flat), np.int64))
        ids = nested(numbers, np.array(list(map(len, hashes))))
        counts = pl.Series([None if p.unknown else len(p.tokens) for p in prompts], dtype=pl.Int64)
        answers = pl.Series([prompt.answer_tokens for prompt in prompts], dtype=pl.Int64)
        keeps_own = pl.lit(counts).is_null() & pl.col("block_ids").is_not_null()
        return rows.with_columns(
            block_ids=pl.when(counts.is_not_null()).then(ids).otherwise("block_ids"),
            token_count=pl.coalesce(counts, "token_count"),
            input_tokens=pl.coalesce("input_tokens", counts),
            output_tokens=pl.coalesce("output_tokens", answers),
            id_scope=pl.when(keeps_own).then(scopes.SCOPE.cast(pl.Int64)).otherwise(self._scope),
            session=self._sessions,
            body=pl.lit(None, pl.String),
            model_parameters=pl.lit(None, pl.String),  # the raw ones may hold tools and stop words
            source_format=pl.lit(str(self._format), SCHEMA["source_format"]),
        )

    def facts(self) -> dict[str, Any]:
        quality, rows = self._trace.quality, self._trace.num_requests
        lacking = {str(reason): count for reason, count in self._unknown.most_common()}
        notes = [f"{plural(self._unknown.total(), 'request')} got no block ids ({_listed(lacking)})."]
        quality = dataclasses.replace(
            quality,
            bad_rows=[],  # they quote the log
            unknown=quality.unknown | {name: rows - self._known[name] for name in _FILLED},
            coerced=quality.coerced | ({"block_ids": lacking} if lacking else {}),
            notes=quality.notes + (notes if lacking else []),
        )
        changes: dict[str, Any] = {"quality": quality, "block_size": self._size}
        changes["fingerprint"] = cache.digest(self._scope, self._tokens, self._numbers.nodes)
        return stored.describe(dataclasses.replace(self._trace, **changes))

    def _reasons(self) -> list[str]:
        return [f"  {why}: {n:,}. {self._details[why]}".rstrip() for why, n in self._unknown.most_common()]

    def notes(self) -> list[str]:
        notes = self._reasons()
        if compared := self._differences.total():
            text = f"Our length equals the logged one in {self._differences[0]:,} of {compared:,} requests."
            if others := sorted(set(self._differences) - {0}):
                text += (
                    f" The others differ by {others[0]:+,} to {others[-1]:+,} tokens: the server may have "
                    "had another tokenizer or template, or the log may lack a part of the prompt."
                )
            notes.append(text)
        if len(self._models - {None}) > 1 and self._tokenizer:
            notes.append(
                f"One tokenizer was used for {len(self._models - {None}):,} models. --only-model selects one."
            )
        if lacking := self._trace.num_requests - self._known["output_tokens"]:
            notes.append(
                f"The log has no output length for {plural(lacking, 'request')}. replay lets those run free, "
                "and simulate needs their max_tokens or --max-output. --column output_tokens=NAME maps one."
            )
        return notes


def _rendered(
    bodies: Iterable[str | None], tokenizer: Tokenizer | None, thinking: bool | None
) -> list[LoggedPrompt]:
    return [LoggedPrompt.of(body, tokenizer, thinking) for body in bodies]


def _tokenised(
    bodies: list[str | None], tokenizer: Tokenizer | None, thinking: bool | None
) -> list[LoggedPrompt]:
    """With no text, and tokens in a form that is quick to send."""
    prompts = _rendered(bodies, tokenizer, thinking)
    if tokenizer:
        encode(prompts, tokenizer)
    for prompt in prompts:
        prompt.text, prompt.answer, prompt.tokens = None, "", array("i", prompt.tokens)
    return prompts


def _listed(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def _range_of(key: pl.Series) -> pl.Expr:
    """Lets a scan pass over the rest of the file."""
    least, most = (pl.lit(end, pl.Int64).cast(key.dtype) for end in key.to_physical().sort()[[0, -1]])
    return pl.col(key.name).is_between(least, most)


def _windows(trace: Trace) -> Generator[pl.DataFrame, None, None]:
    """The requests in order. A prompt may have a megabyte, so each window's text decides the next's rows."""
    keys = trace.requests.select("arrival", "source_row").collect()
    (fewest, most), start = _WINDOW_ROWS, 0
    length = fewest
    while start < len(keys):
        wanted = keys.slice(start, length)
        chosen = pl.col("source_row").is_in(wanted["source_row"].implode())
        window = trace.requests.filter(*map(_range_of, wanted), chosen).collect()
        yield window
        start += length
        text = window.select(pl.col("body").str.len_bytes().cast(pl.Int64).sum()).item()
        length = max(fewest, min(most, 4 * length, length * _WINDOW_BYTES // (text + 1)))
