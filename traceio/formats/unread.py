"""Columns that no role reads, and which of them look like something that the trace lacks."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from traceio.common.display import mask_model
from traceio.formats import own
from traceio.formats.record import PROMPTS, SPANS, Layout
from traceio.values import coerce

Samples = Mapping[str, Sequence[Any]]  # folded name -> some of its values, none of them missing


def _all(read: Callable[[Any], Any]) -> Callable[[Sequence[Any]], bool]:
    return lambda values: bool(values) and all(own.reads(read, value) for value in values)


def _date(value: Any) -> Any:
    """A time that cannot be a duration or a count."""
    number = coerce.number(value)
    return own.instant(value) if number is None else coerce.epoch_unit(number)


def _prose(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str) for value in values) and any(" " in value for value in values)


def _words(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, str) for value in values)


def _with_unit(value: Any) -> Any:
    return re.fullmatch(r"[\d.,]+ ?[mµun]?s", str(value))


def _ids(value: Any) -> list[int] | None:
    return coerce.block_ids(value) if isinstance(coerce.structure(value), list) else None


class _Sign(NamedTuple):
    role: str
    what: str
    names: str  # a pattern for the last part of a folded name
    fits: Callable[[Sequence[Any]], bool]
    met_by: tuple[str, ...]  # the roles with which the trace does not lack it
    remedy: str = ""  # where no mapping reads such values


_AS_NUMBERS = "Save it as plain numbers of seconds or milliseconds"
_TIME, _NUMBER, _COUNT = _all(own.instant), _all(own.duration), _all(coerce.integer)
_UNIT = r"(_?(unix_?)?(s|ms|us|ns|sec|secs|seconds|millis))?$"
_WHEN = rf"_?(time|timestamp|at|ts)?{_UNIT}"
_START = rf"^(request_?|timestamp_|time_)?(start|started|received|arrival|arrived|sent){_WHEN}"
_END = rf"^(request_?|timestamp_|time_)?(end|ended|finish|finished|completed){_WHEN}"
_NOT_THE_START = r".*(end|finish|complet|respon|updat|modif|expir|first)"
_NOT_THE_WHOLE = (
    r".*(queue|wait|first|token|prefill|decode|tool|audio|video|connect|overhead|session|load|eval)"
)
OUTCOME = ("ok", "error")
ERROR_NAMES = (
    r"^(is_?|was_?|has_?|request_?)?(err|errors?|exception|failed|failure|cancell?ed|aborted|timed_?out)"
    r"(_?(message|msg|type|code|class|reason))?$"
)
OUTCOME_NAMES = r"^(is_?|was_?)?(ok|success|successful|succeeded|outcome|result|state)$"
_TTFT_NAMES = r"ttft|time_?to_?first_?(token|chunk)|first_?token_?(latency|delay|m?s$|sec)"
_LATENCY_NAMES = (
    rf"^((request|response|total|e2e)_?)?(latency|duration|elapsed|took|e2e)(_?(time|e2e))?{_UNIT}"
    rf"|^((response|total|request|processing|execution)_?time|time_?taken){_UNIT}"
)
_SIGNS = (
    _Sign("arrival", "a time", _START, _TIME, ("arrival",)),
    _Sign(
        "arrival",
        "a time",
        rf"^@?(t|ts|time|when|date|datetime|timestamp|created){_WHEN}",
        _TIME,
        ("arrival",),
    ),
    _Sign(
        "arrival", "a time", rf"^(?!{_NOT_THE_START}).*(time|date|stamp|_at$|_ts$)", _all(_date), ("arrival",)
    ),
    _Sign("ttft_s", "a time to first token", _TTFT_NAMES, _NUMBER, SPANS["ttft_s"]),
    _Sign("first_token", "a first token's time", rf"first_?token{_WHEN}", _all(_date), SPANS["ttft_s"]),
    _Sign("latency_s", "a latency", _LATENCY_NAMES, _NUMBER, SPANS["latency_s"]),
    _Sign("end", "an end time", _END, _TIME, SPANS["latency_s"]),
    _Sign(
        "latency_s",
        "a latency",
        rf"^(?!{_NOT_THE_WHOLE}).*(latency|duration|elapsed)",
        _NUMBER,
        SPANS["latency_s"],
    ),
    _Sign(
        "ok",
        "a status",
        rf"status|^(level|(http_?|response_?)?code)$|{OUTCOME_NAMES}",
        _all(coerce.succeeded),
        OUTCOME,
    ),
    _Sign("error", "a failure", ERROR_NAMES, bool, OUTCOME),
    _Sign(
        "ok",
        "a status",
        r"^(http|grpc|response)_?status(_?code)?$|^statuscode$",
        _words,
        OUTCOME,
        "Save it as ok or error, or as HTTP codes",
    ),
    _Sign("latency_s", "a latency", _LATENCY_NAMES, _all(_with_unit), SPANS["latency_s"], _AS_NUMBERS),
    _Sign("ttft_s", "a time to first token", _TTFT_NAMES, _all(_with_unit), SPANS["ttft_s"], _AS_NUMBERS),
    _Sign(
        "cached_tokens", "a cached count", r"cached|cache_?(read|(hit_?)?tokens)", _COUNT, ("cached_tokens",)
    ),
    _Sign(
        "input_tokens",
        "an input length",
        r"^(n_|num_)?(input|prompt|prefill|in)_?(tok|len)|^(tokens_?in|isl)$",
        _COUNT,
        ("input_tokens", "token_count"),
    ),
    _Sign(
        "output_tokens",
        "an output length",
        r"^(n_|num_)?(output|completion|generated|decode|out)_?(tok|len)|^(tokens_?out|osl)$",
        _COUNT,
        ("output_tokens",),
    ),
    _Sign(
        "prompt",
        "a prompt",
        r"^(input|question|query)(_?text)?$",
        _prose,
        (*PROMPTS, "body", "input_tokens", "block_ids"),
    ),
    _Sign("block_ids", "a list of block ids", r"hash|block|bucket", _all(_ids), ("block_ids",)),
)


class Hint(NamedTuple):
    role: str
    column: str
    what: str
    options: str  # as they are typed
    otherwise: str = ""


def used(layout: Layout, names: Collection[str]) -> dict[str, str]:
    """Role -> the column behind it, as the file spells it."""
    found = {}
    for role in {**layout.columns, **layout.derived}:
        ways = [[name] for name in layout.names(role)]
        if role in layout.derived:
            ways[:0] = [[name] for name in layout.derived[role].names.split()]
        ways[:0] = [list(terms) for terms in layout.sums.get(role, ()) if terms[0] in names]
        shown = ("+".join(spelled(layout, name) for name in way if name in names) for way in ways)
        if role.isidentifier() and (text := " or ".join(filter(None, shown))):
            found[role] = text
    return found


def spelled(layout: Layout, name: str) -> str:
    return mask_model(layout.spellings.get(name, name))[:200]


def unread(layout: Layout, names: Collection[str]) -> list[str]:
    """An object counts by its keys, and is read whole where a role takes it."""
    taken = set(layout.names(*layout.columns.keys() - layout.watched))
    objects = {outer for name in (*names, *taken) for outer in coerce.outer_names(name)}
    return [
        name for name in names if name not in objects and taken.isdisjoint((name, *coerce.outer_names(name)))
    ]


def hints(samples: Samples, has: Collection[str]) -> Iterator[Hint]:
    """For each thing that the roles in `has` do not give, the likeliest of these columns."""
    has, left = set(has), dict(samples)
    for sign in _SIGNS:
        if not has.isdisjoint(sign.met_by):
            continue
        for name, values in left.items():
            if re.search(sign.names, coerce.fold(name).rpartition(".")[2]) and sign.fits(values):
                has.add(sign.role)
                del left[name]
                yield _hint(sign, name, values)
                break


def _hint(sign: _Sign, name: str, values: Sequence[Any]) -> Hint:
    folded = coerce.fold(name)
    if sign.remedy:
        return Hint(sign.role, name, sign.what, "", sign.remedy)
    if sign.role in SPANS:
        in_s, in_ms = (mapping(role, name) for role in SPANS[sign.role][:2])
        if re.search(r"(ms|millis)$", folded):
            return Hint(sign.role, name, sign.what, in_ms)
        if re.search(r"_([un]s|micros|nanos)$", folded):
            return Hint(sign.role, name, sign.what, "", "Save it in seconds or milliseconds")
        stated = re.search(r"(_s|sec|secs|seconds)$", folded)
        return Hint(
            sign.role, name, sign.what, in_s, "" if stated else f"or {in_ms} if it is in milliseconds"
        )
    options, otherwise = mapping(sign.role, name), ""
    number = coerce.number(values[0])
    if sign.role == "arrival" and number is not None and not coerce.named_unit(folded):
        options += f" --time-unit {coerce.epoch_unit(number) or 's'}"
        otherwise = "" if coerce.epoch_unit(number) else "or another unit if it is not in seconds"
    return Hint(sign.role, name, sign.what, options, otherwise)


def mapping(role: str, name: str) -> str:
    return "--column " + shlex.quote(f"{role}={name}")


def warnings(layout: Layout, samples: Samples, has: Collection[str]) -> Iterator[str]:
    """What to tell of a file, from the values of all its columns and the roles that it turned out to fill."""
    watched = {name for name in layout.names(*layout.watched) if not layout.samples.get(name)}
    spare = {spelled(layout, name): samples[name] for name in unread(layout, samples) if name not in watched}
    has = {*has, *layout.declined}
    for role, names in own.COLUMNS.items():
        for name in names.split():
            shown = spelled(layout, name)
            if has.isdisjoint(_met_by(role)) and own.means_another_thing(name, spare.get(shown, ())):
                value = mask_model(str(spare.pop(shown)[0]))[:40]
                yield (
                    f"{shown} is not read, as values such as {value!r} do not fit the role {role}. "
                    f"Give --column {role}= if the log has no such column, or else correct them."
                )
    logged = " ".join(layout.names("arrival"))  # may be when the row was written
    if layout.timed and "arrival" not in layout.declined and logged in ("created_at", "timestamp"):
        starts = {name: values for name, values in spare.items() if re.search(_START, coerce.fold(name))}
        for hint in hints(starts, has - {"arrival"}):
            yield f"arrivals are taken from {logged}, but {hint.column} may be the start. {_advice(hint)}"
    sure = has & {"block_ids", "think_s", "think_ms"}  # only the format's own tools write these
    if layout.timed and layout.unit_assumed and layout.format.doubt_time_unit and not sure:
        unit = layout.time_unit
        yield (
            f"with no block ids it may only look like {layout.format.name}, whose times are in {unit}. "
            f"Give --time-unit {'s' if unit == 'ms' else 'ms'}, or --time-unit {unit} to confirm."
        )
    for hint in hints(spare, has):
        if hint.role == "block_ids" and not layout.block_size:
            hint = _with_block_size(hint, layout, samples)
        elif _is_anthropics(hint) and not layout.sums.get("input_tokens"):
            hint = _with_whole_input(hint, layout, samples, spare)
        yield f"{hint.column} looks like {hint.what}, but is not read. {_advice(hint)}"


def first_mapping(samples: Samples) -> list[Hint]:
    """For a file of no known format. `warnings` then names a cached count that the input may leave out."""
    return [hint for hint in hints(samples, ()) if not _is_anthropics(hint)]


def _is_anthropics(hint: Hint) -> bool:
    return hint.role == "cached_tokens" and bool(re.search("cache_?read", coerce.fold(hint.column)))


def _met_by(role: str) -> tuple[str, ...]:
    return next((roles for roles in (*SPANS.values(), OUTCOME) if role in roles), (role,))


def _advice(hint: Hint) -> str:
    return ", ".join(filter(None, [hint.options and f"Give {hint.options}", hint.otherwise])) + "."


def _with_block_size(hint: Hint, layout: Layout, samples: Samples) -> Hint:
    import polars as pl

    from traceio.values.blockcounts import fitting_size

    lengths = next((samples[name] for name in layout.names("input_tokens") if name in samples), ())
    lists = [_ids(value) or [] for value in samples.get(coerce.fold(hint.column), ())]
    if len(lengths) == len(lists) and all(lists) and _COUNT(lengths):
        tokens, ids = pl.Series(list(map(coerce.integer, lengths))), pl.Series(list(map(len, lists)))
        if size := fitting_size(tokens, ids):
            return hint._replace(options=f"{hint.options} --block-size {size}")
    return hint._replace(otherwise="with its --block-size")


def _with_whole_input(hint: Hint, layout: Layout, samples: Samples, spare: Samples) -> Hint:
    """Anthropic's API, whose name this is, leaves the cache out of its input count."""
    fresh = [spelled(layout, name) for name in layout.names("input_tokens") if name in samples][:1]
    if not fresh:
        return hint
    written = [name for name in spare if re.search(r"cache_?(creation|write)\w*tokens$", coerce.fold(name))]
    total = mapping("input_tokens", "+".join([*fresh, hint.column, *written[:1]]))
    return hint._replace(
        options=f"{hint.options} {total}", otherwise=f"or only the first if {fresh[0]} includes the cache"
    )
