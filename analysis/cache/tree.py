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
def _slot(children: Array, nodes: Array, parent: int | np.int64, first: int | np.int64) -> int:
    """Where the edge from `parent` that begins with `first` is, or would go. 0 marks a free slot."""
    mixed = (np.uint64(first) + np.uint64(parent) * np.uint64(0xD6E8FEB86659FD93)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mask = len(children) - 1
    slot = np.int64(mixed >> np.uint64(32)) & mask
    while children[slot] != 0:
        node = nodes[children[slot]]
        if node["parent"] == parent and node["first"] == first:
            break
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@kernel
def _walk(
    ids: Array, starts: Array, ends: Array, scopes: Array,
    nodes: Array, children: Array, owned: Array, hits: Array, repeats: Array, runs: Array,
    begin: int, num_nodes: int, num_runs: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Add requests from `begin` on. Returns early where `runs` might overflow, to be called again."""
    count = len(starts)
    for request in range(begin, count):
        start, end = starts[request], ends[request]
        if start == end:
            continue
        if num_runs + min(end - start, request) > len(runs):
            return request, num_nodes, num_runs

        first_run = num_runs
        parent = np.int64(scopes[request])
        at = start
        matched = start
        while at < end:
            child = np.int64(nodes[parent]["next"])
            if child == 0 or nodes[child]["first"] != ids[at]:
                child = np.int64(children[_slot(children, nodes, parent, np.int64(ids[at]))])
            old = nodes[child]
            if child == 0:
                shared, requests = end - at, 0
            else:
                source = old["start"]
                limit = min(old["length"], end - at)
                shared = 1
                while shared < limit and ids[np.uint64(source + shared)] == ids[np.uint64(at + shared)]:
                    shared += 1
                matched, requests = at + shared, old["requests"]
                if num_runs > first_run and runs[num_runs - 1]["owner"] == old["owner"]:
                    runs[num_runs - 1]["length"] += shared
                else:
                    run = runs[num_runs]
                    run["request"], run["owner"] = request, old["owner"]
                    run["depth"], run["length"] = at - start, shared
                    num_runs += 1

            if child == 0 or shared < old["length"]:
                # In a split the old node stays the lower part, so its children keep their keys.
                new = nodes[num_nodes]
                new["first"], new["parent"], new["length"] = ids[at], parent, shared
                children[_slot(children, nodes, parent, new["first"])] = num_nodes
                if child != 0:
                    old["start"] += shared
                    old["length"] -= shared
                    old["first"], old["parent"] = ids[old["start"]], num_nodes
                    children[_slot(children, nodes, num_nodes, old["first"])] = child
                child = np.int64(num_nodes)
                num_nodes += 1

            # Pointing at the newest copy keeps a growing conversation's comparisons in one stretch of memory.
            node = nodes[child]
            node["start"], node["owner"], node["requests"] = at, request, requests + 1
            nodes[parent]["next"] = child
            parent = child
            at += shared

        hits[request] = matched - start
        repeats[request] = nodes[parent]["ended"]
        nodes[parent]["ended"] = 1

        # `owned` is a Fenwick tree of suffix sums, with request r at index r + 1. Nothing past the current
        # request is owned yet, so a query stops there.
        for index in range(first_run, num_runs):
            run = runs[index]
            above = np.int64(run["depth"])  # already taken from newer owners, but still above this run
            place = run["owner"] + 2
            while place <= request:
                above += owned[place]
                place += place & -place
            run["above"] = above
            place = run["owner"] + 1
            while place > 0:
                owned[place] -= run["length"]
                place -= place & -place
        place = request + 1
        while place > 0:
            owned[place] += end - start
            place -= place & -place
    return count, num_nodes, num_runs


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
