"""Mooncake rows as AIPerf and Dynamo extend them: sessions, delays, dependencies and text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import xxhash

from traceio.common.errors import TraceError
from traceio.formats.record import MISSHAPEN, BadRow, NoRequest, Reading, Records, Unfolded, misfit
from traceio.formats.turns import EARLIEST, bad, count, folded, label, nanoseconds, objects, spelled
from traceio.values import coerce

BLOCK_SIZE = 512
HEADER = "dynamo.agentic_mooncake"
_KEYS = {
    "arrival": ("timestamp", "created_time", "not_before_ms"),
    "session": ("session_id", "session"),
    "id": ("request_id", "id"),
}
DELAYS = ("delay", "delay_ms", "tool_wait_ms")
_DEPENDENCIES = ("wait_for", "dependencies", "after")
_SPENT = {*DELAYS, "wait_for", "dependencies", "text_input", "payload", "extra", "hash_id_scope"}

_WHOLE = (
    "A turn's input_length was taken as its whole prompt, as Dynamo takes it. If it is only the new part, as "
    "for AIPerf, give --turn-lengths new."
)
_NEW = "A turn's input_length was taken as its new part, and the earlier turns and replies were put in front."
_TEXT_ALONE = "A turn's text_input is its whole prompt here. AIPerf would put the earlier turns in front."
_EXTRA_UNSENT = "Of `extra` on rows with no text, only the sampling parameters of the table are kept."


class _Placed(NamedTuple):
    """What later rows need of a row. Times are in ns, and unknown ones count as 0."""

    id: str
    arrival: int | None
    latency: int = 0
    after: tuple[str, ...] = ()
    think: int = 0


class _Context(NamedTuple):
    """A session's last turn, and the conversation so far."""

    last: _Placed
    turns: int
    tokens: int | None  # with the last reply; kept only where lengths are the new parts
    opening: list[int]  # the first turn's ids, or as many of them as are needed


class _Wait(NamedTuple):
    id: str
    delay: int
    for_start: bool = False


def unfold(records: Records, reading: Reading, explicit: bool = False) -> Unfolded:
    """With `explicit`, the file names its dependencies, so that a session orders nothing."""
    linker = _Linker(reading, explicit)
    for line, record in records:
        yield from linker.take(line, folded(record))
    yield from linker.rest()


class _Linker:
    """Gives each row of a file its id, what it waited for and, where it has only a delay, its arrival."""

    def __init__(self, reading: Reading, explicit: bool) -> None:
        self._tell, options = reading.tell, reading.options
        self._unit, self._decimal = options["time_unit"] or "ms", options["decimal"]
        self._lengths, self._block_size = options["turn_lengths"], options["block_size"]
        self._header: dict[str, Any] = {}
        self._sessions: dict[str, _Context] = {}
        self._placed: dict[str, _Placed] = {}
        self._early: defaultdict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)  # by awaited id
        self._explicit = explicit
        if explicit and self._lengths == "new":
            raise TraceError(
                f"{reading.name} names dependencies, so its lengths are whole. Drop --turn-lengths."
            )
        mapped = {role: coerce.fold(name) for role, name in options["columns"].items() if name}
        self._keys = {role: (mapped[role],) if role in mapped else keys for role, keys in _KEYS.items()}
        named = [*mapped.values(), *map(coerce.fold, options.get("keep_columns", ()))]
        self._spent = _SPENT - {part for name in named for part in re.split(r"_?[.+]_?", name)}

    def take(self, line: int, record: dict[str, Any], wait: bool = True) -> Unfolded:
        """The row, and those above it that name it. One that names a later row is held back until then."""
        if record.get("schema") == HEADER:
            self._header = {"block_size": record.get("block_size")}
            yield line, NoRequest("header")
            return
        due = [(line, record)]
        while due:
            line, record = due.pop()
            try:
                waits = self._waits(record)
                if wait and (unseen := next((w.id for w in waits or () if w.id not in self._placed), None)):
                    self._early[unseen].append((line, record))
                    continue
                row = self._row(record, waits)
            except BadRow as fault:
                yield line, fault
            except MISSHAPEN as error:
                yield line, BadRow("not of the format", misfit(error))
            else:
                yield line, row
                due += reversed(self._early.pop(row["id"], []))

    def rest(self) -> Unfolded:
        """Rows that name an id which never came, or each other. They keep their links."""
        held = sorted((item for some in self._early.values() for item in some), key=lambda item: item[0])
        self._early.clear()
        for line, record in held:
            yield from self.take(line, record, wait=False)

    def _ms(self, record: Mapping[str, Any], key: str) -> int | None:
        if (ns := nanoseconds(record, key, "ms", self._decimal)) and ns < 0:
            raise bad(key, record[key], "is negative")
        return ns

    def _delay(self, record: Mapping[str, Any]) -> int | None:
        delays = [ns for key in DELAYS if key in record and (ns := self._ms(record, key)) is not None]
        return sum(delays) if delays else None

    def _waits(self, record: dict[str, Any]) -> list[_Wait] | None:
        """None where the file leaves the order to the sessions."""
        if not self._explicit and all(coerce.is_missing(record.get(key)) for key in _DEPENDENCIES):
            return None
        ids = coerce.request_ids(record.get("wait_for", record.get("after"))) or []
        waits = [_Wait(id, self._delay(record) or 0) for id in ids]
        for edge in objects(record, "dependencies"):
            if (trigger := edge.get("trigger", "completion")) not in ("completion", "dispatch"):
                raise bad("trigger", trigger, "is neither completion nor dispatch")
            waits.append(
                _Wait(str(edge["request_id"]), self._ms(edge, "delay_ms") or 0, trigger == "dispatch")
            )
        return waits

    def _row(self, record: dict[str, Any], waits: list[_Wait] | None) -> dict[str, Any]:
        row = self._header | _with_request(record)
        if "extra_body" in row and not row.keys() & {"prompt", "messages"}:
            self._tell(_EXTRA_UNSENT)
        session, own_id = label(row, *self._keys["session"]), label(row, *self._keys["id"])
        context = self._sessions.get(session) if session is not None else None
        turns = context.turns if context else 0
        id = row["id"] = own_id or (None if session is None else f"{session}:{turns}")
        times = self._keys["arrival"]
        key = next((key for key in times if not coerce.is_missing(row.get(key))), None)
        if key:
            row[times[0]] = row.pop(key)
        stated = self._stated_time(row.get(times[0]))
        if waits is not None:
            after, think, earliest = self._after(waits)
        elif context and context.last.id != id:
            after, think = (context.last.id,), self._delay(row)
            earliest = None if context.last.arrival is None else context.last.arrival + (think or 0)
        else:
            after, think, earliest = (), None, None
        arrival = stated
        if earliest is not None and (key is None or (key == "not_before_ms" and earliest > (stated or 0))):
            arrival, row[times[0]] = earliest, f"{Decimal(earliest) / coerce.NS_PER_UNIT[self._unit]:.9f}"
            if after and "recorded_api_time_ms" not in row:
                self._tell(EARLIEST)
        elif key == "not_before_ms" and not think and earliest != stated:
            think = None  # so that it leaves at the later of this time and the end that it waits for
        row |= {"after": list(after), "think_ms": None if think is None or not after else think / 1e6}
        if row.get("hash_id_scope") == "local" and session is not None:
            row["id_scope"] = f"session {session}"
        placed = _Placed(id or "", arrival, self._ms(row, "recorded_api_time_ms") or 0, after, think or 0)
        if session is not None:
            tokens, opening = self._prompt(row, session, context if waits is None else None)
            self._sessions[session] = _Context(placed, turns + 1, tokens, opening)
        if own_id:
            self._placed[own_id] = placed
        if "hash_ids" in row:
            row["hash_ids"] = spelled(row["hash_ids"])
        return {key: value for key, value in row.items() if key not in self._spent}

    def _stated_time(self, time: Any) -> int | None:
        try:
            return coerce.elapsed_ns(time, self._unit, self._decimal)
        except coerce.BadValue:
            return None  # a date, or a bad value: the reader takes or reports it as in any other file

    def _after(self, waits: list[_Wait]) -> tuple[tuple[str, ...], int | None, int | None]:
        """The ends waited for, the time from the last of them, and the earliest arrival that they allow.

        To wait for a request's start is to wait for what it waited for, and for its think time too.
        """
        ids: dict[str, None] = {}
        ends, allowed, timed = [], [], False
        for wait in waits:
            other = self._placed.get(wait.id, _Placed(wait.id, None))
            timed |= other.arrival is not None
            start = other.arrival or 0
            if wait.for_start and wait.id in self._placed:
                ids |= dict.fromkeys(other.after)
                ends += [start - other.think] if other.after else []
                allowed.append(start + wait.delay)
            else:
                ids[wait.id] = None
                ends.append(start + other.latency)
                allowed.append(ends[-1] + wait.delay)
        return tuple(ids), max(allowed) - max(ends) if ends else None, max(allowed) if timed else None

    def _prompt(
        self, row: dict[str, Any], session: str, context: _Context | None
    ) -> tuple[int | None, list[int]]:
        """Settle what the row's length means. Gives the session's `tokens` and `opening`."""
        if row.keys() & {"prompt", "messages"}:
            if context and "text_input" in row:
                self._tell(_TEXT_ALONE)
            return None, []
        ids = coerce.structure(row.get("hash_ids"))
        if self._lengths != "new":
            opening = ids[:1] if isinstance(ids, list) else []
            if context and not self._lengths and not (opening and opening == context.opening):
                self._tell(_WHOLE)
            return None, opening
        self._tell(_NEW)
        keys = [_first(row, f"{side}_length", f"{side}_tokens") for side in ("input", "output")]
        new, reply = (count(row, key, self._decimal) for key in keys)
        if new is None or reply is None or min(new, reply) < 0 or (context and context.tokens is None):
            raise BadRow("no length", "--turn-lengths new needs both lengths of every turn")
        size = self._block_size or count(row, "block_size") or BLOCK_SIZE
        whole = row[keys[0]] = new + ((context.tokens or 0) if context else 0)
        opening = context.opening if context else (coerce.block_ids(ids) or [])[: whole // size]
        if context or not ids:
            # Past its first turn, a block is known by its session and place, as no other session has it.
            first = xxhash.xxh3_64_intdigest(session.encode()) >> 2
            row["hash_ids"] = [*opening, *range(first + len(opening), first + whole // size)]
        return whole + reply, opening


def _first(row: Mapping[str, Any], *keys: str) -> str:
    return next((key for key in keys if row.get(key) is not None), keys[0])


def _with_request(record: dict[str, Any]) -> dict[str, Any]:
    """The record with its `text_input`, `payload` and `extra` spelled as a logged request is."""
    row = {key: value for key, value in record.items() if value not in (None, "")}
    if "text_input" in row:
        row["prompt"] = row["text_input"]
    values = (coerce.structure(row.get(key)) for key in ("payload", "extra"))
    payload, extra = (value if isinstance(value, dict) else {} for value in values)
    return payload | extra | row | ({"extra_body": extra} if extra else {})
