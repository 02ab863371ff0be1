"""A seeded sample that keeps requests together where they share a prefix.

Sampling single requests would part the turns of a conversation, and so understate reuse. Sampling by the
first block would take all or nothing where everyone has the same system prompt. So a request's group is its
shortest prefix that is not common, and whole groups are drawn. A session goes with its first request. All
hashing is the fixed arithmetic below, so a seed gives the same rows under any version of any library.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceio import links
from traceio.common.errors import TraceError
from traceio.formats.known import FORMATS

Hashes = NDArray[np.uint64]
IdLists = Callable[[], Iterator[pl.Series]]  # each call goes through all requests' block ids, in parts

_WITNESSES = 64  # a prefix that is just common shows in at least this many of the requests looked at
_MAX_SURVEYED_IDS = 16_000_000


def sessions_of(requests: pl.LazyFrame, format: str) -> NDArray[np.int64] | None:
    """Each request's session, where a sample has some to keep whole."""
    if format in FORMATS and not FORMATS[format].turns_wait:
        return None  # its samples stay as they were released
    if not links.any_row(requests, links.IN_SESSION):
        return None
    return links.session_numbers(requests, links.wait_places(requests))


def sampled_rows(
    rows: NDArray[np.int64],
    id_lists: IdLists | None,
    sample: float,
    seed: int,
    sessions: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """About that share or number of `rows`, which are the requests' `source_row`."""
    if not isinstance(sample, numbers.Real) or not 0 < sample < math.inf or (sample > 1 and sample % 1):
        raise TraceError(
            f"The sample is {sample!r}. Give a share above 0 and up to 1, or a number of requests."
        )
    if not isinstance(seed, numbers.Integral):
        raise TraceError(f"The seed is {seed!r}. Give a whole number.")
    wanted = float(sample if sample > 1 else sample * len(rows))
    if wanted >= len(rows):
        return rows
    groups = _mix(~rows.view(np.uint64))
    if id_lists:
        _group_by_prefix(id_lists, groups, largest=max(wanted / 20, min(32, wanted / 2), 1))
    if sessions is not None:
        groups = groups[np.unique(sessions, return_index=True)[1]][sessions]
    draws = _mix(groups ^ _mix(np.array([int(seed) % 2**64], np.uint64)))
    order, sizes = np.unique(draws, return_counts=True)
    taken = max(1, int(np.count_nonzero(np.cumsum(sizes) - sizes / 2 <= wanted)))
    return rows[draws <= order[taken - 1]]


def _mix(values: Hashes) -> Hashes:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def _prefix_hashes(lists: pl.Series) -> tuple[Hashes, NDArray[np.int64], NDArray[np.int64]]:
    """A hash of every prefix of every list, and where each list's hashes start and end."""
    lengths = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    starts = ends - lengths
    ids = (
        lists.filter(lengths > 0)
        .explode(empty_as_null=False)
        .drop_nulls()
        .to_numpy()
        .astype(np.int64)
        .view(np.uint64)
    )
    depths = (np.arange(len(ids)) - np.repeat(starts, lengths)).view(np.uint64)
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.cumsum(_mix(_mix(ids) + depths), out=sums[1:])
    return sums[1:] - np.repeat(sums[starts], lengths), starts, ends


def _common_prefixes(id_lists: IdLists, largest: float) -> pl.Series:
    """The prefixes of more than `largest` requests. In a large trace, every nth stands for all."""
    num_ids = sum(int(lists.list.len().sum()) for lists in id_lists())
    step = max(1, int(largest // _WITNESSES), -(-num_ids // _MAX_SURVEYED_IDS))
    seen, hashes = 0, []
    for lists in id_lists():
        hashes.append(_prefix_hashes(lists.gather_every(step, -seen % step))[0])
        seen += len(lists)
    prefixes, counts = np.unique(np.concatenate(hashes), return_counts=True)
    return pl.Series(prefixes[counts > max(1, largest / step)]).implode()


def _group_by_prefix(id_lists: IdLists, groups: Hashes, largest: float) -> None:
    """Set each request's group. One with no ids, or only a common prefix, stays a group of its own."""
    common = _common_prefixes(id_lists, largest)
    seen = 0
    for lists in id_lists():
        hashes, starts, ends = _prefix_hashes(lists)
        rare = np.append(np.flatnonzero(~pl.Series(hashes).is_in(common).to_numpy()), len(hashes))
        first_rare = rare[np.searchsorted(rare, starts)]
        grouped = first_rare < ends
        groups[seen : seen + len(lists)][grouped] = hashes[first_rare[grouped]]
        seen += len(lists)
    # The survey can miss a prefix, and one large group would spoil the share.
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    crowded = np.flatnonzero(sizes[places] > 2 * largest)
    groups[crowded] = _mix(groups[crowded] + crowded.astype(np.uint64))
