"""Columns that fill no role, but are watched in every row, as they can show that the result is wrong."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from traceio.common.display import mask_model
from traceio.common.words import plural, shorten
from traceio.formats import own, unread
from traceio.formats.record import Layout, watched_role
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

Doubts = Counter[tuple[str, str]]  # a kind, and the column or value that raises it -> requests
_RECORDER, _LATE_TOKEN = "recorder", "late first token"
_MOST_WATCHED = 8


def _bad_outcome(value: Any) -> bool:
    return own.reads(coerce.succeeded, value) and not coerce.succeeded(value)


def _bad_status(value: Any) -> bool:
    """In a column of codes, 0 may be a success."""
    return _bad_outcome(value) and coerce.number(value) != 0


class _Watch(NamedTuple):
    names: str  # a pattern for the last part of a folded name
    raises: Callable[[Any], bool]  # whether a value speaks against a successful generation
    declined_by: tuple[str, ...]  # the roles whose mapping shows that the user has decided
    note: str


_FAILED = "{requests} that {column} marks as failed counted as successful. "
_AS_STATUS = _FAILED + "Give {ok} to go by it, or --column error= if it means another thing."
_WATCHES = {
    "error": _Watch(
        unread.ERROR_NAMES,
        coerce.is_error,
        ("error",),
        _FAILED + "Give {error}, or --column error= if it means another thing.",
    ),
    "status": _Watch(
        r"^((http|response|upstream)_?)?status(_?code)?$|^(http|response)_?code$",
        _bad_status,
        ("ok", "error"),
        _AS_STATUS,
    ),
    "outcome": _Watch(unread.OUTCOME_NAMES, _bad_outcome, ("ok", "error"), _AS_STATUS),
    "finish": _Watch(
        r"^(finish|stop)_?reason$",
        lambda value: str(value).lower() in ("error", "abort"),
        ("error",),
        _FAILED + "Mark them in a status column, or give --column error= to keep them so.",
    ),
    "embedding": _Watch(
        r"^(request_?)?(endpoint|path|route|url|uri|operation|(call_?|api_?)?type)$",
        lambda value: bool(re.search(r"(^|[/._])a?(embed|embeddings?|rerank)/?$", str(value).lower())),
        (),
        "{requests} that {column} marks as embedding or reranking counted as generation. "
        "Remove such rows from the file.",
    ),
}


def watched(layout: Layout, names: Collection[str]) -> dict[str, list[str]]:
    """The roles to add to a layout, for a file whose first rows have these names."""
    format = layout.format
    if layout.read_before:
        return {}
    if format.unfold:  # which has taken each record's outcome and kind into account
        return {watched_role(_RECORDER, format.recorder): [format.recorder]} if format.recorder else {}
    taken = set(layout.names(*layout.columns))
    taken -= set([name for name in layout.names("ok") if name in names][1:])  # the first hides the others
    spare = {name: layout.samples.get(name, ()) for name in unread.unread(layout, names)}
    told = any(hint.role in unread.OUTCOME for hint in unread.hints(spare, layout.present))
    found: dict[str, str] = {}
    for name in names:
        if {name, *coerce.outer_names(name)}.isdisjoint({*taken, *found}):
            last = name.rpartition(".")[2]
            for kind, watch in _WATCHES.items():
                decided = not layout.declined.isdisjoint(watch.declined_by) or (told and watch.declined_by)
                if re.search(watch.names, last) and not decided:
                    found.setdefault(name, kind)
    return {watched_role(kind, name): [name] for name, kind in list(found.items())[:_MOST_WATCHED]}


def count(layout: Layout, raw: Mapping[str, pl.Series], requests: pl.DataFrame) -> Doubts:
    """The doubts of a batch, from its raw columns and its typed ones."""
    found: Doubts = Counter()
    for role in layout.watched & raw.keys():
        kind, _, name = role.removeprefix(watched_role()).partition(" ")
        values = raw[role].filter(requests["ok"]).drop_nulls().rename("value").value_counts()
        for value, rows in values.iter_rows():
            if kind == _RECORDER:
                found[kind, f"{name} {shorten(mask_model(str(value)), 40)}"] += rows
            elif _WATCHES[kind].raises(value):
                found[kind, unread.spelled(layout, name)] += rows
    if "ttft_s" in requests and "latency_s" in requests:
        # Clocks and rounding put a first token a little past the end, and a wrong unit far past it.
        found[_LATE_TOKEN, ""] += int((requests["ttft_s"] > 2 * requests["latency_s"] + 1).sum())
    return +found


def notes(doubts: Doubts) -> Iterator[str]:
    recorders = sorted(text.split(" ", 1) for kind, text in doubts if kind == _RECORDER)
    if len(recorders) > 1:
        column, names = recorders[0][0], shorten(", ".join(name for _, name in recorders), 200)
        yield (
            f"the requests were recorded by {len(recorders):,} services ({names}). A call that passed "
            "through several counts once for each, unless one file links its records. "
            f"To see each apart, give --keep-column {column} --by {column}."
        )
    for (kind, column), rows in sorted(doubts.items()):
        requests = plural(rows, "request")
        if kind == _LATE_TOKEN:
            yield (
                f"{requests} had the first token long after the end. If that time is in milliseconds, "
                "give --column ttft_ms=NAME."
            )
        elif kind != _RECORDER:
            options = {role: unread.mapping(role, column) for role in unread.OUTCOME}
            yield _WATCHES[kind].note.format(requests=requests, column=column, **options)
