"""What a replay writes to its journal, and what a journal says has been done.

A run has one part, and one more for each time that it is resumed.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from replay.store.journal import read_at, read_records
from replay.store.summary import ServerFacts, WorkerFacts
from replay.wire.reply import Fault, Outcome, Reply
from traceio.common.errors import TraceError

# A dying server still finishes some streams while it cuts others.
_DYING_S = 2.0


class Start(msgspec.Struct, tag="start"):
    started_at: str
    server: ServerFacts
    cache_known: bool  # the server held none of this run's prefixes
    others: list[ServerFacts] = []  # the replicas after the first


class Result(Outcome, tag="result", omit_defaults=True):
    """Times are seconds from the start of the part."""

    row: int
    sent_s: float
    end_s: float
    due_s: float | None = None
    first_s: float | None = None
    last_s: float | None = None
    gaps_us: list[int] = msgspec.field(default_factory=list)
    timed: bool = True  # false in process, where the two times only order the requests
    replica: int = 0
    worker: int | None = None

    @property
    def blames_server(self) -> bool:
        """It failed in a way that a dying server causes."""
        return self.fault not in (None, "refused", "client") and self.http_status != 429

    @property
    def lost_connection(self) -> bool:
        """The server went away, or its proxy says so."""
        return self.fault in ("cut", "unreachable") or self.http_status == 502

    @classmethod
    def of(
        cls, row: int, reply: Reply, origin: float, due: float | None, timed: bool, replica: int = 0
    ) -> Self:
        """`origin` and `due` are `perf_counter()` readings, as the reply's times are."""
        first, last = reply.first_token_at, reply.last_token_at
        return cls(
            row,
            (reply.sent_at or origin) - origin,
            (reply.ended_at or origin) - origin,
            None if due is None else due - origin,
            None if first is None else first - origin,
            None if last is None else last - origin,
            [int(gap * 1e6 + 0.5) for gap in reply.gaps_s],
            timed,
            replica,
            **{name: getattr(reply, name) for name in Outcome.__struct_fields__},
        )


class ReplicaEnd(msgspec.Struct):
    gone: str | None = None  # how we know
    counters: dict[str, int] = {}
    down_s: list[float] = []


class End(msgspec.Struct, tag="end"):
    """Missing after kill -9. With several `replicas`, the counters are their sums. The last one holds."""

    stopped: str | None = None  # why the part ended early
    server_gone: bool = False
    counters: dict[str, int] = {}  # how far the server's own totals moved
    longest_stall_s: float = 0.0
    cpu_share: float = 0.0
    sustainable_speed: float | None = None  # set where the server fell behind
    down_s: list[float] = []  # when the server was found unable to serve
    replicas: list[ReplicaEnd] = []
    workers: list[WorkerFacts] = []
    sent_nothing: bool = False  # it ended before its workers began, so the next part takes its place


Record = Start | Result | End


class Usage(msgspec.Struct):
    """Totals of the successful responses that count their prompt."""

    responses: int = 0
    prompt: int = 0
    cached: int = 0
    hits: int = 0  # responses that count some cached tokens
    misses: int = 0  # and those that count 0
    all_but_one: int = 0  # those that count the prompt as cached, but for its last token at most
    off_block: int = 0  # those whose count is no whole number of blocks

    def add(self, prompt: int, cached: int | None, block_size: int | None) -> None:
        self.responses += 1
        self.prompt += prompt
        if cached is not None:
            self.cached += cached
            self.hits += cached > 0
            self.misses += cached == 0
            self.all_but_one += cached >= prompt - 1
            self.off_block += cached % (block_size or 1) > 0


@dataclass(eq=False)
class Share:
    """What one replica did in one part."""

    server: ServerFacts
    cache_known: bool
    end: ReplicaEnd = field(default_factory=ReplicaEnd)
    last_success_s: float = 0.0
    usage: Usage = field(default_factory=Usage)
    lost: int = 0  # requests that failed as the server went away
    suspects: list[tuple[int, float, Fault | None]] = field(default_factory=list)  # (row, end, fault)
    cut_s: list[float] = field(default_factory=list)  # when it lost a connection


class Part:
    def __init__(self, start: Start) -> None:
        self.start, self.duration_s = start, 0.0
        self.shares = [Share(server, start.cache_known) for server in (start.server, *start.others)]
        self.end: End | None = None

    @property
    def sent_nothing(self) -> bool:
        return self.end is not None and self.end.sent_nothing

    def finish(self, end: End) -> None:
        self.end = end
        alone = [ReplicaEnd(None, end.counters, end.down_s)]
        for share, own in zip(self.shares, end.replicas or alone, strict=False):
            share.end = own


class History:
    """Where in the journal each row's latest result is. The results themselves stay on disk."""

    def __init__(self, path: Path, rows: int) -> None:
        self._path = path
        self.parts: list[Part] = []
        self._offsets = np.zeros(rows, np.int64)
        self.part = np.full(rows, -1, np.int16)  # -1: no result
        self.sent_s = np.zeros(rows)
        self.failed = np.zeros(rows, np.bool_)
        self.replica = np.zeros(rows, np.int16)
        self.first_s = np.full(rows, np.inf)  # the first token, or the end where that is not known
        self.settled = np.zeros(rows, np.bool_)  # has a result that a finished run can hold
        self.lost = np.zeros(
            rows, np.bool_
        )  # failed as the server went away, so a resumed run sends it again
        self.resent = np.zeros(rows, np.bool_)  # a later result replaced its failure
        for offset, record in read_records(path, Record):
            if isinstance(record, Start):
                self._reopen_victims()
                if self.parts and self.parts[-1].sent_nothing:
                    self.parts.pop()
                self.parts.append(Part(record))
            elif not self.parts or (isinstance(record, Result) and not self._fits(record)):
                raise TraceError(f"{path}: damaged at byte {offset:,}. Start again in another folder.")
            elif isinstance(record, End):
                self.parts[-1].finish(record)
            else:
                self._add(offset, record)
        self._reopen_victims()
        # Why the latest attempt ended early, even if it sent nothing and so is no part.
        self.stopped = end.stopped if self.parts and (end := self.parts[-1].end) else None
        if len(self.parts) > 1 and self.parts[-1].sent_nothing:
            self.parts.pop()

    def results(self, rows: NDArray[np.integer[Any]]) -> Iterator[Result | None]:
        return read_at(self._path, self._offsets[rows].tolist(), Record)

    def _fits(self, result: Result) -> bool:
        return 0 <= result.row < len(self.part) and 0 <= result.replica < len(self.parts[-1].shares)

    def _add(self, offset: int, result: Result) -> None:
        part, row = self.parts[-1], result.row
        share = part.shares[result.replica]
        self.resent[row], self.lost[row], self.replica[row] = self.part[row] >= 0, False, result.replica
        self._offsets[row], self.part[row], self.settled[row] = offset, len(self.parts) - 1, True
        part.duration_s = max(part.duration_s, result.end_s)
        self.first_s[row] = np.inf if result.first_s is None else result.first_s
        self.sent_s[row], self.failed[row] = result.sent_s, result.error is not None
        if result.blames_server:
            share.suspects.append((row, result.end_s, result.fault))
        if result.lost_connection:
            share.cut_s.append(result.end_s)
        if result.error is None:
            if result.prompt_tokens is not None:
                share.usage.add(result.prompt_tokens, result.cached_tokens, share.server.block_size)
            share.last_success_s = max(share.last_success_s, result.end_s)
            if result.first_s is None:
                self.first_s[row] = result.end_s if result.timed else result.sent_s

    def _reopen_victims(self) -> None:
        """Failures say nothing of their requests where the server went away, for good or for a moment."""
        for share in self.parts[-1].shares if self.parts else ():
            if not (suspects := share.suspects):
                continue
            end, last_s = self.parts[-1].end, share.last_success_s
            moments = [*sorted(share.cut_s + share.end.down_s), np.inf]
            for row, end_s, fault in suspects:
                if fault != "timeout" and moments[bisect_left(moments, end_s - _DYING_S)] <= end_s + _DYING_S:
                    self.lost[row] = True
                    share.lost += 1
            # The user may have stopped the run before it noticed.
            unnoticed = (end is None or end.stopped) and suspects[-1][2] == "unreachable"
            if (end and end.server_gone) or (unnoticed and suspects[-1][1] > last_s):
                self.settled[[row for row, end_s, _ in suspects if end_s >= last_s - _DYING_S]] = False
