"""Which prefixes are common to many sessions, and which requests belong together by the private ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio import links, scopes
from traceio.common.jit import kernel
from traceio.reshaping.rows import LENGTH, NUM_IDS, Ints, sessions
from traceio.values import blockcounts
from traceio.values.chain import Chain, flat

# How many sessions make a prefix common. One caller's questions on one document look like several
# conversations, so sessions that were only inferred need more.
_LABELLED, _INFERRED = 2, 10
_BATCH_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Prefixes:
    """Request i lists `nodes[starts[i]:][: listed[i]]`. A node stands for a block and all before it."""

    nodes: Ints
    starts: Ints
    listed: Ints
    tokens: Ints  # the prompt's length, or that of its blocks where the two do not fit

    @classmethod
    def of(cls, rows: pl.DataFrame, block_size: int) -> Prefixes:
        listed, given = (part.to_numpy() for part in rows.select(NUM_IDS.fill_null(0), LENGTH.fill_null(-1)))
        nodes, starts = np.empty(listed.sum(), np.int64), np.cumsum(listed) - listed
        chain, numbers = Chain(), scopes.Numbering().of(rows)
        for first in range(0, len(rows), _BATCH_ROWS):
            part = slice(first, first + _BATCH_ROWS)
            ids = flat(rows["block_ids"][part].fill_null([]))
            nodes[starts[first] :][: len(ids)] = chain.renumber(
                ids, listed[part], listed[part], numbers[part]
            )
        fits = blockcounts.fits(given, listed, block_size) & (given >= 0)
        return cls(nodes, starts, listed, np.where(fits, given, listed * block_size))


def split(rows: pl.DataFrame, prefixes: Prefixes, least: int | None) -> tuple[Ints, Ints]:
    """For each request, how many of its first blocks are common, and its party, numbered from 0.

    A prefix is common once `least` sessions use it. A party is the sessions that private prefixes join.
    """
    layout, distinct = (prefixes.nodes, prefixes.starts, prefixes.listed), prefixes.nodes.max(initial=-1) + 1
    session = sessions(rows)
    labelled = rows.select(links.IN_SESSION).to_series().to_numpy() | (np.bincount(session)[session] > 1)
    _follow(*layout, prefixes.tokens, labelled, np.full(distinct, -1), session)
    inferred = np.clip(len(np.unique(session[~labelled])) // 2, _LABELLED, _INFERRED)
    weights = 1 / (np.full(len(rows), least) if least else np.where(labelled, _LABELLED, inferred))
    common, peers = np.zeros((2, len(rows)), np.int64)
    order = np.argsort(session, kind="stable")
    _common(*layout, session, order, weights, np.full(distinct, -1), np.zeros(distinct), common, peers)
    places = np.arange(len(rows))
    _, heads, session = np.unique(session, return_index=True, return_inverse=True)
    return common, links.joined(heads[session], np.stack([places, peers]))


@kernel
def _follow(
    nodes: Ints, starts: Ints, listed: Ints, tokens: Ints,
    labelled: NDArray[np.bool_], latest: Ints, session: Ints,
) -> None:  # fmt: skip
    """With no session, a request takes that of the last one with its longest prefix, if it extends it.

    Half of that prompt is enough: its end may differ by a partial block, which scaling makes many.
    """
    for request in range(len(starts)):
        if labelled[request]:
            continue
        before, shared = -1, 0
        for node in nodes[starts[request] : starts[request] + listed[request]]:
            if latest[node] >= 0:
                before, shared = latest[node], shared + 1
            latest[node] = request
        if shared and 2 * shared >= listed[before] and tokens[request] > tokens[before]:
            session[request] = session[before]


@kernel
def _common(
    nodes: Ints, starts: Ints, listed: Ints, session: Ints, order: Ints, weights: NDArray[np.float64],
    user: Ints, uses: NDArray[np.float64], common: Ints, peers: Ints,
) -> None:  # fmt: skip
    """Gives each request its `common` blocks, and in `peers` one that has its first private block too."""
    for request in order:
        for node in nodes[starts[request] : starts[request] + listed[request]]:
            if user[node] < 0 or session[user[node]] != session[request]:
                uses[node] += weights[request]
            user[node] = request
    for request in range(len(starts)):
        peers[request] = request
        for node in nodes[starts[request] : starts[request] + listed[request]]:
            if uses[node] < 1 - 1e-9:
                peers[request] = user[node]
                break
            common[request] += 1
