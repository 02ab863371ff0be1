"""The session logs that Claude Code and Codex keep. Most of their lines are no requests.

Neither logs when a request left. Its arrival is the last message or tool result before the reply, and its end
is the reply's last part.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from traceio.formats.record import Format, NoRequest, Reading, Records, Unfolded, each
from traceio.formats.turns import Turn, count, label, nanoseconds, waiting

_NO_REPLY = NoRequest("not a model call")
_OPEN_REPLIES = 256  # tool results and sub-agents may come between the lines of one reply
_RECENT_LINES = 20_000  # as far back as a line's parent is looked for
_COLUMNS = {"arrival": "arrival_ns", "end": "end_ns"}
_SETTLED = ("arrival", "input_tokens", "output_tokens")


@dataclass
class _Reply:
    id: str
    line: int
    arrival_ns: int | None
    end_ns: int | None = None
    row: dict[str, Any] = field(default_factory=dict)
    previous: _Reply | None = None


class _Thread(NamedTuple):
    """A conversation as of one line."""

    reply: _Reply | None = None
    input_ns: int | None = None  # of the last message or tool result since that reply


class _ClaudeLog:
    def __init__(self) -> None:
        self.open: OrderedDict[str, _Reply] = OrderedDict()
        self._by_line: OrderedDict[str, _Thread] = OrderedDict()
        self._by_agent: dict[tuple[Any, ...], _Thread] = {}

    def take(self, line: int, record: dict[str, Any]) -> Iterator[NoRequest]:
        """Nothing for the first line of a reply, which is then in `open`."""
        agent = (record.get("sessionId"), bool(record.get("isSidechain")), record.get("agentId"))
        thread = self._by_line.get(record.get("parentUuid") or "") or self._by_agent.get(agent, _Thread())
        if agent[1] and record.get("parentUuid", "") is None and "logicalParentUuid" not in record:
            thread = _Thread()  # older logs start a sub-agent so, and give it no name
        if record["type"] != "assistant":
            if record["type"] == "user":
                thread = thread._replace(input_ns=nanoseconds(record, "timestamp", None))
            yield _NO_REPLY
        elif (message := record["message"]).get("model") == "<synthetic>":
            yield NoRequest("reply made up by the client")
        else:
            time, row = nanoseconds(record, "timestamp", None), _claude_row(record)
            if reply := self.open.get(message["id"]):
                yield NoRequest("further line of a reply")
            else:
                reply = _Reply(message["id"], line, thread.input_ns, previous=thread.reply)
                self.open[reply.id] = reply
                row["arrival_ns"] = thread.input_ns or time
            reply.row |= row  # the output count grows from line to line
            reply.end_ns, thread = time, thread if thread.reply is reply else _Thread(reply)
        if uuid := record.get("uuid"):
            self._by_agent[agent] = self._by_line[uuid] = thread
            if len(self._by_line) > _RECENT_LINES:
                self._by_line.popitem(last=False)

    def close(self, keep: int) -> Unfolded:
        while len(self.open) > keep:
            reply = self.open.popitem(last=False)[1]
            before = [Turn(reply.previous.id, reply.previous.end_ns)] if reply.previous else []
            row = reply.row | waiting(reply.arrival_ns, before)
            reply.previous, reply.row = None, {}
            yield reply.line, row | {"end_ns": reply.end_ns if reply.arrival_ns else None}


def _claude_row(record: dict[str, Any]) -> dict[str, Any]:
    message = record["message"]
    usage = message.get("usage") or {}
    plain, written, read = (
        count(usage, f"{kind}input_tokens") for kind in ("", "cache_creation_", "cache_read_")
    )
    return {
        "id": message["id"],
        "session": record.get("sessionId"),
        "agent": record.get("agentId") or ("sub-agent" if record.get("isSidechain") else None),
        "model": message.get("model"),
        "input_tokens": None if plain is None else plain + (written or 0) + (read or 0),
        "cached_tokens": read,
        "output_tokens": usage.get("output_tokens"),
    }


def _claude_code(records: Records, reading: Reading) -> Unfolded:
    log, line = _ClaudeLog(), 0
    take = each(lambda record: log.take(line, record))
    for line, record in records:
        yield from take(iter([(line, record)]), reading)
        yield from log.close(keep=_OPEN_REPLIES)
    yield from log.close(keep=0)


class _CodexLog:
    def __init__(self, session: str) -> None:
        self._begin(session)

    def _begin(self, session: str, forked_ns: int | None = None) -> None:
        self._session, self._calls = session, 0
        self._copying_ns = forked_ns  # in the copy that starts a fork, the latest time so far
        self._model = self._total = None
        self._before: list[Turn] = []
        self._input_ns: int | None = None  # of the last message or tool result that no reply has taken up
        self._reply: tuple[int | None, int | None] | None = None  # arrival and end of the one under way

    def take(self, record: dict[str, Any]) -> Iterator[dict[str, Any] | NoRequest]:
        payload, time = record.get("payload") or {}, nanoseconds(record, "timestamp", None)
        kind = record["type"] if record["type"] in ("session_meta", "turn_context") else payload.get("type")
        self._follow_copy(payload, time)
        if kind == "token_count" and payload.get("info"):
            yield self._call(payload["info"], time)
            return
        role = payload.get("role") if kind == "message" else None
        if kind == "session_meta" and self._copying_ns is None:
            self._begin(
                label(payload, "id") or self._session, time if payload.get("forked_from_id") else None
            )
        elif kind == "turn_context":
            self._model = payload.get("model", self._model)
        elif kind in ("task_started", "turn_aborted"):
            self._reply = None  # an interrupted reply gets no count
        elif kind == "user_message" or role == "user" or str(kind).endswith("_output"):
            self._input_ns = time
        elif record["type"] == "response_item" and (
            kind == "reasoning" or role == "assistant" or str(kind).endswith("_call")
        ):
            self._answering(time)
        yield _NO_REPLY

    def _answering(self, time: int | None) -> tuple[int | None, int | None]:
        if self._reply is None:
            self._reply, self._input_ns = (self._input_ns, time), None
        self._reply = (self._reply[0], time)
        return self._reply

    def _follow_copy(self, payload: dict[str, Any], time: int | None) -> None:
        """A fork's copy of its parent is written at once, or keeps its older times and turn ids."""
        if self._copying_ns is None or time is None:
            return
        ids = (str(payload.get("turn_id")), self._session)
        own_turn = all(id[14:15] == "7" for id in ids) and ids[0] > ids[1]  # version 7 UUIDs sort by time
        self._copying_ns = (
            None if own_turn or time > self._copying_ns + 10**9 else max(time, self._copying_ns)
        )

    def _call(self, info: dict[str, Any], time: int | None) -> dict[str, Any] | NoRequest:
        usage, total = info["last_token_usage"], info["total_token_usage"]
        if total == self._total:
            return NoRequest("repeated count")
        arrival, end = self._reply or self._answering(time)
        self._total, self._reply = total, None
        if self._copying_ns is not None:
            return NoRequest("copied from the session it forks")
        if not usage["input_tokens"]:
            return _NO_REPLY  # a full context is reported as a total with no parts
        id = f"{self._session}:{self._calls}"
        row = waiting(arrival, self._before) | {
            "id": id,
            "session": self._session,
            "model": self._model,
            "arrival_ns": arrival or end,
            "end_ns": end if arrival else None,
            "input_tokens": usage["input_tokens"],
            "cached_tokens": usage.get("cached_input_tokens"),
            "output_tokens": usage.get("output_tokens"),
        }
        self._before, self._calls = [Turn(id, end)], self._calls + 1
        return row


def _codex(records: Records, reading: Reading) -> Unfolded:
    return each(_CodexLog(reading.path.name if reading.path else reading.name).take)(records, reading)


CLAUDE_CODE = Format(
    "claude-code",
    marks=(
        "sessionid uuid message.role type=user|assistant",
        # A log may hold no message at all.
        "sessionid type=mode|permission-mode|queue-operation|ai-title|last-prompt",
        "leafuuid type=summary",
        "messageid type=file-history-snapshot",
    ),
    columns=_COLUMNS,
    unfold=_claude_code,
    settled=_SETTLED,
)
CODEX = Format(
    "codex",
    marks=("timestamp payload type=session_meta|turn_context|response_item|event_msg",),
    columns=_COLUMNS,
    unfold=_codex,
    settled=_SETTLED,
)
