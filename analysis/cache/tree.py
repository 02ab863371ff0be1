"""One pass that gives prefix reuse and the LRU stack distance of every reused block.

Prefixes live in a radix tree whose edges are slices of the flat id array. Each edge is owned by the last
request that used it, and a Fenwick tree counts the blocks that each request still owns. A request's hits
fall into a few runs, one for each owner, and a run lies in the LRU stack just below whatever later requests
own. So a run costs one query, the rest is comparing ids, and memory grows with requests, not with blocks.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from analysis.cache.blocks import Array, Blocks
from traceio.common.jit import kernel

Int = int | np.int64

NODE = np.dtype(
    [
        ("start", "i8"),  # where the edge's ids lie among its owner's
        ("first", "i8"),  # the first of them
        ("parent", "i4"),
        ("length", "i4"),
        ("owner", "i4"),
        ("requests", "i4"),  # how many ran through the edge
        ("next", "i4"),  # the child taken last, which spares a lookup
        ("ended", "i4"),  # whether a request ended here
    ]
)
# Consecutive blocks of `request`, from position `depth`, that `owner` used last. `above` blocks are newer
# than the run's first, so an LRU cache of N blocks holds the first N - above of them.
RUN = np.dtype([("above", "i8"), ("request", "i4"), ("owner", "i4"), ("depth", "i4"), ("length", "i4")])


@dataclass(frozen=True, eq=False)
class Tree:
    hits: Array  # for each request, the longest leading run shared with an earlier one
    repeats: Array  # for each request, whether an earlier one listed exactly the same ids
    runs: Array  # by request, then by depth
    nodes: Array  # one empty root for each scope comes first


def build_tree(blocks: Blocks) -> Tree:
    count = len(blocks)
    roots = int(blocks.scopes.max(initial=0)) + 1
    nodes = np.zeros(roots + 2 * count, NODE)  # a request splits at most one edge and adds at most one
    children = np.zeros(1 << (3 * count).bit_length(), np.int32)
    owned = np.zeros(count + 1, np.int64)
    hits, repeats = np.zeros(count, np.int64), np.zeros(count, np.bool_)
    runs = np.empty(4 * count, RUN)
    state = (0, roots, 0)
    while True:
        state = _walk(
            blocks.ids, blocks.starts, blocks.ends, blocks.scopes,
            nodes, children, owned, hits, repeats, runs, *state,
        )  # fmt: skip
        done, num_nodes, num_runs = state
        if done == count:
            return Tree(hits, repeats, runs[:num_runs], nodes[:num_nodes])
        runs.resize(len(runs) * 3 // 2 + count, refcheck=False)


def number_blocks(blocks: Blocks, tree: Tree) -> tuple[Array, int]:
    """For each listed id a number that stands for (its parent, its id), and how many numbers there are."""
    distinct = int(blocks.lengths.sum() - tree.hits.sum())
    numbers = np.empty(len(blocks.ids), np.int32 if distinct < 2**31 else np.int64)
    _number(blocks.starts, blocks.ends, tree.hits, tree.runs, numbers)
    return numbers, distinct


@kernel
def _slot(children: Array, nodes: Array, parent: Int, first: Int) -> int:
    """Where the edge from `parent` that begins with `first` is, or would go. 0 marks a free slot."""
    odd = np.uint64(0x9E3779B97F4A7C15)
    mixed = (np.uint64(first) + np.uint64(parent) * np.uint64(0xD6E8FEB86659FD93)) * odd
    mixed = (mixed ^ (mixed >> np.uint64(32))) * odd
    mask = len(children) - 1
    slot = np.int64(mixed >> np.uint64(32)) & mask
    while True:
        node = nodes[children[slot]]
        # With `or` and `and`, numba counts references to the arrays on every call, which slows the walk.
        if (children[slot] == 0) | ((node["parent"] == parent) & (node["first"] == first)):
            return slot  # type: ignore[return-value]
        slot = (slot + 1) & mask


@kernel
def _walk(
    ids: Array, starts: Array, ends: Array, scopes: Array,
    nodes: Array, children: Array, owned: Array, hits: Array, repeats: Array, runs: Array,
    begin: int, num_nodes: int, num_runs: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Add requests from `begin` on. Returns early where `runs` might overflow, to be called again."""
    for request in range(begin, len(starts)):
        start, end = starts[request], ends[request]
        if start == end:
            continue
        if num_runs + min(end - start, request) > len(runs):
            return request, num_nodes, num_runs

        first_run, parent, at = num_runs, np.int64(scopes[request]), start
        while at < end:
            child = np.int64(nodes[parent]["next"])
            if child == 0 or nodes[child]["first"] != ids[at]:
                child = np.int64(children[_slot(children, nodes, parent, np.int64(ids[at]))])
            edge, shared = nodes[child], end - at
            if child != 0:
                shared = _shared(ids, edge["start"], at, min(edge["length"], shared))
                hits[request] += shared
                num_runs = _add_hits(runs, first_run, num_runs, request, edge["owner"], at - start, shared)
            if child == 0 or shared < edge["length"]:
                _insert(ids, nodes, children, num_nodes, parent, child, at, shared)
                child, num_nodes = np.int64(num_nodes), num_nodes + 1
            # Pointing at the newest copy keeps a growing conversation's comparisons in one stretch of memory.
            node = nodes[child]
            node["start"], node["owner"], node["requests"] = at, request, node["requests"] + 1
            nodes[parent]["next"] = child
            parent, at = child, at + shared
        repeats[request] = nodes[parent]["ended"]
        nodes[parent]["ended"] = 1

        for index in range(first_run, num_runs):
            run = runs[index]
            # The blocks before the run are already taken from their owners, but still lie above it.
            run["above"] = run["depth"] + _owned_after(owned, run["owner"], request)
            _own(owned, run["owner"], -run["length"])
        _own(owned, request, end - start)
    return len(starts), num_nodes, num_runs


@kernel
def _insert(
    ids: Array, nodes: Array, children: Array, new: int, parent: Int, below: Int, at: int, length: int
) -> None:
    """Hang the node `new` under `parent`, for the `length` ids from `at`.

    Unless `below` is 0 they are split off that edge, which keeps its number and so its children.
    """
    upper, lower = nodes[new], nodes[below]
    upper["first"], upper["parent"], upper["length"] = ids[at], parent, length
    children[_slot(children, nodes, parent, upper["first"])] = new
    if below != 0:
        upper["requests"] = lower["requests"]
        lower["start"] += length
        lower["length"] -= length
        lower["first"], lower["parent"] = ids[lower["start"]], new
        children[_slot(children, nodes, new, lower["first"])] = below


@kernel
def _shared(ids: Array, left: int, right: int, limit: int) -> int:
    """How many ids agree from these two places on. The first are known to."""
    shared = 1
    while shared < limit and ids[np.uint64(left + shared)] == ids[np.uint64(right + shared)]:
        shared += 1
    return shared


@kernel
def _add_hits(runs: Array, first: int, count: int, request: int, owner: int, depth: int, length: int) -> int:
    """Extend the request's runs, which are `runs[first:count]`. Returns the new count."""
    if count > first and runs[count - 1]["owner"] == owner:
        runs[count - 1]["length"] += length
        return count
    run = runs[count]
    run["request"], run["owner"], run["depth"], run["length"] = request, owner, depth, length
    return count + 1


@kernel
def _own(owned: Array, request: int, blocks: int) -> None:
    """`owned` is a Fenwick tree of suffix sums, with request r at index r + 1."""
    place = request + 1
    while place > 0:
        owned[place] += blocks
        place -= place & -place


@kernel
def _owned_after(owned: Array, owner: int, request: int) -> int:
    """The blocks of the requests after `owner`. From `request` on nothing is owned yet, so it stops there."""
    blocks, place = 0, owner + 2
    while place <= request:
        blocks += owned[place]
        place += place & -place
    return blocks


@kernel
def _number(starts: Array, ends: Array, hits: Array, runs: Array, numbers: Array) -> None:
    fresh = index = 0
    for request in range(len(starts)):
        while index < len(runs) and runs[index]["request"] == request:
            run = runs[index]
            for depth in range(run["depth"], run["depth"] + run["length"]):
                numbers[starts[request] + depth] = numbers[starts[run["owner"]] + depth]
            index += 1
        for at in range(starts[request] + hits[request], ends[request]):
            numbers[at] = fresh
            fresh += 1
