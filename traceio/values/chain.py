"""Renumbering block ids so that each names a whole prefix, as Mooncake's do."""

from __future__ import annotations

import numpy as np
import polars as pl
import pyarrow as pa

from traceio.common.errors import TraceError
from traceio.common.jit import kernel
from traceio.values import arrays

_MOST_NODES = 2**31 - 1
_UNLISTED = -1  # the parent of a block that nothing can match; a first block's lies below it


class Chain:
    """Numbers each (parent, id) pair from 0, in order of first use. Pairs are compared, so none collide."""

    def __init__(self) -> None:
        self.nodes = 0
        self._parents = np.empty(0, np.int32)
        self._contents = np.empty(0, np.int64)
        self._slots = np.full(1, -1, np.int32)

    def renumber(
        self, ids: np.ndarray, listed: np.ndarray, wanted: np.ndarray, scopes: np.ndarray
    ) -> np.ndarray:
        """`wanted[i]` chained ids for each request, whose `listed[i]` ids lie end to end in `ids`.

        Scopes are numbered from 0, and requests of different ones share no id.
        """
        chained = np.empty(wanted.sum(), np.int64)
        self._reserve(self.nodes + len(chained))
        tables = self._slots, self._parents, self._contents
        self.nodes = _walk(ids, listed, wanted, scopes, chained, *tables, self.nodes)
        return chained

    def relabel(self, ids: np.ndarray, scopes: np.ndarray) -> np.ndarray:
        """One number for each pair of id and scope, wherever in a prompt it stands."""
        alone = np.ones(len(ids), np.int64)
        return self.renumber(ids, alone, alone, scopes)

    def _reserve(self, nodes: int) -> None:
        if nodes > _MOST_NODES:
            raise TraceError("the trace has over 2 billion distinct prefixes; export a part with --until")
        if nodes <= len(self._parents):
            return
        size = 1 << (nodes * 3 // 2).bit_length()
        self._parents.resize(size * 2 // 3 + 1, refcheck=False)
        self._contents.resize(size * 2 // 3 + 1, refcheck=False)
        self._slots = np.full(size, -1, np.int32)
        _refill(self._slots, self._parents, self._contents, self.nodes)


def flat(lists: pl.Series) -> np.ndarray:
    return arrays.items(lists).to_numpy()


def nested(ids: np.ndarray, lengths: np.ndarray) -> pl.Series:
    parts = np.concatenate([[0], np.cumsum(lengths)]), ids
    return pl.Series(pa.LargeListArray.from_arrays(*(pl.Series(part).to_arrow() for part in parts)))


@kernel
def _slot(slots: np.ndarray, parents: np.ndarray, contents: np.ndarray, parent: int, content: int) -> int:
    """Where the pair's node is, or the free place for it."""
    mixed = (content * 0x2545F4914F6CDD1D + parent) * 0x5851F42D4C957F2D
    slot = (mixed ^ (mixed >> 32)) & (len(slots) - 1)
    while slots[slot] >= 0 and (parents[slots[slot]] != parent or contents[slots[slot]] != content):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _refill(slots: np.ndarray, parents: np.ndarray, contents: np.ndarray, nodes: int) -> None:
    for node in range(nodes):
        if parents[node] != _UNLISTED:
            slots[_slot(slots, parents, contents, int(parents[node]), contents[node])] = node


@kernel
def _walk(
    ids: np.ndarray,
    listed: np.ndarray,
    wanted: np.ndarray,
    scopes: np.ndarray,
    chained: np.ndarray,
    slots: np.ndarray,
    parents: np.ndarray,
    contents: np.ndarray,
    nodes: int,
) -> int:
    start = written = 0
    for request in range(len(listed)):
        node = _UNLISTED - 1 - scopes[request]
        for at in range(start, start + min(listed[request], wanted[request])):
            # A prompt's new blocks get consecutive numbers, so a repeat of it mostly needs no search.
            if 0 <= node < nodes - 1 and parents[node + 1] == node and contents[node + 1] == ids[at]:
                node += 1
            else:
                slot = _slot(slots, parents, contents, node, ids[at])
                if slots[slot] < 0:
                    slots[slot], parents[nodes], contents[nodes] = nodes, node, ids[at]
                    nodes += 1
                node = slots[slot]
            chained[written] = node
            written += 1
        for _ in range(wanted[request] - listed[request]):
            chained[written], parents[nodes] = nodes, _UNLISTED
            written += 1
            nodes += 1
        start += listed[request]
    return nodes
