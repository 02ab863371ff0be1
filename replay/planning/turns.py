"""When dependent turns are due. The replayer and the simulator both follow this one plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.planning.sessions import Places, SessionRows
from replay.planning.settings import Settings
from replay.store.summary import PlanFacts, SessionPlan
from traceio.common.words import plural

Times = NDArray[np.float64]
Marks = NDArray[np.bool_]

_GAP_S = pl.col("arrival").diff().fill_null(0) / 1e9


@dataclass(frozen=True, eq=False)
class Turns:
    """Nodes below `len(session)` are the requests to send, in the plan's order. The others are junctions.

    A junction stands for a turn that is not sent. It ends at the moment when all that it waits for has ended.
    A request is due at the later of

    - its session's start + `earliest_s`, and
    - the last end of the nodes that it waits for + `think_s`.

    Sessions start in the order of their numbers: at `start_s` or, with a `concurrency`, whenever fewer than
    that many are going. A session is over when all its requests have ended. Ties go to the lower node.
    """

    session: NDArray[np.int32]  # of each request
    earliest_s: Times  # `traced_s`, or 0 where the think time alone decides
    think_s: Times  # after --speed and --max-gap; 0 where it is unknown
    traced_s: Times  # from its session's first request, after --speed and --max-gap
    waits: NDArray[np.int32]  # for each node, how many it waits for
    first_follower: Places  # node i is waited for by followers[first_follower[i] : first_follower[i + 1]]
    followers: NDArray[np.int32]
    start_s: Times  # of each session, ascending from 0; all 0 with a concurrency
    concurrency: int | None

    @property
    def longest_s(self) -> float:
        return float(max(self.think_s.max(), self.earliest_s.max()))

    def edges(self) -> Places:
        """Two arrays of nodes: who waits, and for whom."""
        return np.stack([self.followers, np.repeat(np.arange(len(self.waits)), np.diff(self.first_follower))])

    def following(self, marked: Marks) -> Marks:
        """The requests that wait for a marked one, directly or through junctions."""
        if not marked.any():
            return marked
        requests, edges = len(self.session), self.edges()
        sources = np.pad(marked, (0, len(self.waits) - requests))
        waiter, awaited = edges[:, edges[0] >= requests]
        sources |= _reached(awaited, waiter, sources)
        return np.bincount(edges[0, sources[edges[1]]], minlength=requests)[:requests] > 0

    def left(self, wanted: Marks) -> Self:
        """The rest of a run. Sessions that had begun go on at once, with think times counted anew."""
        if wanted.all():
            return self
        begun = np.bincount(self.session[~wanted], minlength=len(self.start_s)) > 0
        kept, numbers = np.unique(self.session[wanted], return_inverse=True)
        begun, start_s = begun[kept], self.start_s[kept]
        start_s = np.where(begun, 0, start_s - start_s[~begun].min(initial=self.start_s[-1]))
        order = np.argsort(~begun, kind="stable")
        resumed_s = np.full(len(kept), np.inf)
        np.minimum.at(resumed_s, numbers, self.traced_s[wanted])
        sent = np.pad(wanted, (0, len(self.waits) - len(wanted)))
        return type(self)(
            np.argsort(order)[numbers].astype(np.int32),
            np.maximum(self.earliest_s[wanted] - resumed_s[numbers], self.think_s[wanted]),
            self.think_s[wanted],
            self.traced_s[wanted] - resumed_s[numbers],
            *_graph(self.edges(), sent),
            start_s[order],
            self.concurrency,
        )

    def of_sessions(self, kept: Marks) -> Self:
        """These sessions alone, numbered anew. Their times stay as they are."""
        wanted = kept[self.session]
        return type(self)(
            (np.cumsum(kept, dtype=np.int32) - 1)[self.session[wanted]],
            self.earliest_s[wanted],
            self.think_s[wanted],
            self.traced_s[wanted],
            *_graph(self.edges(), np.pad(wanted, (0, len(self.waits) - len(wanted)))),
            self.start_s[kept],
            self.concurrency,
        )


def plan_turns(
    sessions: SessionRows, sized: pl.DataFrame, settings: Settings, concurrency: int | None
) -> tuple[Turns | None, SessionPlan, int]:
    """`sized` has `skip`, `arrival` and `planned_s` for each chosen row. No `Turns` where nothing waits.

    Also counts the gaps that `--max-gap` shortens within sessions that keep their own clocks.
    """
    is_sent = sized["skip"].is_null()
    places = sessions.chosen[is_sent.to_numpy()]
    rows = sessions.rows[places].hstack(sized.select("arrival", "planned_s").filter(is_sent))
    numbers = sessions.rows["number"].to_numpy()
    left_out, skipped = np.delete(numbers, sessions.chosen), numbers[sessions.chosen[~is_sent.to_numpy()]]
    facts = SessionPlan(
        sessions=rows["number"].n_unique(),
        wait=sessions.waits is not None,
        linked=int((rows["links"] > 0).sum()),
        cut_sessions=len(np.unique(left_out)),
        cut_rows=len(left_out),
        with_skips=len(np.intersect1d(skipped, numbers[places])),
    )
    if sessions.waits is None:
        return None, facts, 0

    sent = np.zeros(len(sessions.rows), np.bool_)
    sent[places] = True
    waits, first_follower, followers = _graph(sessions.waits, sent)
    direct = np.bincount(sessions.waits[0, sent[sessions.waits[1]]], minlength=len(sent))[places]
    after_unsent, waiting = direct < rows["links"].to_numpy(), waits[: len(rows)] > 0
    think_s = rows["think_s"].to_numpy()
    thinks = waiting & (think_s >= 0)  # not where it is unknown
    facts.speed, facts.rate = (speed := settings.speed or 1.0), settings.session_rate
    facts.no_think_time = int((waiting & ~thinks).sum())
    facts.capped_think_times = int((thinks & (think_s > settings.max_gap)).sum())
    facts.after_unsent = int(after_unsent.sum())
    session, start_s, traced_s = _starts(rows, settings, concurrency)
    by_clock = ~thinks | after_unsent
    earliest_s = np.where(by_clock, traced_s, 0)
    capped = _capped_gaps(rows, by_clock, settings.max_gap) if concurrency or settings.session_rate else 0
    think_s = np.where(thinks, np.minimum(think_s, settings.max_gap) / speed, 0)
    graph = waits, first_follower, followers
    return Turns(session, earliest_s, think_s, traced_s, *graph, start_s, concurrency), facts, capped


def session_notes(plan: PlanFacts) -> Iterator[str]:
    """Where the sessions differ from the trace's. The plan and the results both say so."""
    if (facts := plan.sessions) is None:
        return
    if facts.cut_sessions:
        yield (
            f"The chosen rows cut {plural(facts.cut_sessions, 'session')} short, by "
            f"{plural(facts.cut_rows, 'row')} in all. Session times and hits are of the rest."
        )
    if facts.with_skips:
        yield f"Skipped turns make {facts.with_skips:,} of {plural(facts.sessions, 'session')} shorter."
    if facts.linked and not facts.wait:
        yield (
            f"The trace's links are ignored: {plural(facts.linked, 'turn')} can leave before the reply that "
            "came first in the trace. --turns wait follows them."
        )
    if facts.wait and not facts.linked:
        yield "No request names one that it waited for, so none waits: a session's label orders nothing."
    if facts.after_unsent:
        yield (
            f"{plural(facts.after_unsent, 'turn')} followed one that is skipped or left out. Each waits for "
            "what that one waited for, and for its own traced time."
        )
    if facts.wait and plan.capped_gaps:
        yield f"--max-gap shortens {plural(plan.capped_gaps, 'gap')} between traced times."
    if facts.capped_think_times:
        yield f"--max-gap shortens {plural(facts.capped_think_times, 'think time')}."


def _starts(
    rows: pl.DataFrame, settings: Settings, concurrency: int | None
) -> tuple[NDArray[np.int32], Times, Times]:
    """Each request's session, each session's start, and each request's traced time from that start."""
    _, first, numbers = np.unique(rows["number"].to_numpy(), return_index=True, return_inverse=True)
    if not concurrency and not settings.session_rate:
        session = np.argsort(np.argsort(first))[numbers].astype(np.int32)
        planned_s = rows["planned_s"].to_numpy()
        start_s = planned_s[np.sort(first)]
        return session, start_s, planned_s - start_s[session]
    gap_s = _GAP_S.clip(upper_bound=settings.max_gap)
    traced_s = rows.select(gap_s.cum_sum().over("number")).to_series().to_numpy() / (settings.speed or 1)
    start_s = _poisson(len(first), settings.session_rate) if settings.session_rate else np.zeros(len(first))
    return numbers.astype(np.int32), start_s, traced_s


def _capped_gaps(rows: pl.DataFrame, by_clock: Marks, max_gap: float) -> int:
    """A gap counts only if some request after it in its session waits for a traced time."""
    matters = _GAP_S.gt(max_gap) & (pl.col("by_clock").cum_sum(reverse=True) > 0)
    return rows.with_columns(by_clock=pl.Series(by_clock)).select(matters.over("number").sum()).item()


def _poisson(count: int, rate: float) -> Times:
    """Random starts, the same in every run, whose mean gap is exactly 1 / `rate`."""
    draws = np.random.RandomState(0).random_sample(max(count - 2, 0))  # numpy never changes this stream
    return np.concatenate([[0], np.sort(draws), [1]])[:count] * (count - 1) / rate


def _graph(edges: Places, sent: Marks) -> tuple[NDArray[np.int32], Places, NDArray[np.int32]]:
    """`waits`, `first_follower` and `followers`. Unsent nodes stay only on a path between two sent ones."""
    junction = _reached(edges[1], edges[0], sent) & _reached(edges[0], edges[1], sent)
    kept = np.concatenate([np.flatnonzero(sent), np.flatnonzero(junction)])
    nodes = np.full(len(sent), -1, np.int32)
    nodes[kept] = np.arange(len(kept))
    ends = nodes[edges]
    waiter, awaited = ends[:, (ends >= 0).all(axis=0)]
    first_follower = np.concatenate([[0], np.cumsum(np.bincount(awaited, minlength=len(kept)))])
    waits = np.bincount(waiter, minlength=len(kept)).astype(np.int32)
    return waits, first_follower, waiter[np.lexsort((waiter, awaited))]


def _reached(tails: Places, heads: Places, sent: Marks) -> Marks:
    """The unsent nodes to which edges lead from a sent one."""
    reached = np.zeros(len(sent), np.bool_)
    stack = heads[sent[tails] & ~sent[heads]].tolist()
    inner = np.flatnonzero(~sent[tails] & ~sent[heads])
    inner = inner[np.argsort(tails[inner], kind="stable")]
    first, onward = np.searchsorted(tails[inner], np.arange(len(sent) + 1)), heads[inner]
    while stack:
        if not reached[node := stack.pop()]:
            reached[node] = True
            stack += onward[first[node] : first[node + 1]].tolist()
    return reached
