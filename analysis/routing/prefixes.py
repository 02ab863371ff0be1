"""What a router believes one replica has cached: the prompts that it sent there, as a radix tree of ids.

A prompt in flight is held. Once none holds them, ids leave in the order they were let go, the tail first.
Work goes by the branches on a prompt's path, not by its ids, so a long prompt costs a send loop little.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

ID_BYTES = 8


@dataclass(eq=False, slots=True)
class Branch:
    ids: bytes
    parent: Branch | None
    holders: int = 0
    children: dict[bytes, Branch] = field(default_factory=dict)  # by their first id


class SentPrefixes:
    """A prompt is its ids as bytes, and lengths count ids. Only held ids go past the `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._root = Branch(b"", None)
        self._free: OrderedDict[Branch, None] = OrderedDict()

    def match(self, prompt: bytes) -> tuple[int, int]:
        """How many of its leading ids are here, and how many of those are held."""
        branch, at, held = self._root, 0, 0
        while child := branch.children.get(prompt[at : at + ID_BYTES]):
            common = _common(child.ids, prompt, at)
            branch, at = child, at + common
            held = at if child.holders else held
            if common < len(child.ids):
                break
        return at // ID_BYTES, held // ID_BYTES

    def hold(self, prompt: bytes) -> Branch:
        """Gives the prompt's last branch, for `release`."""
        branch, at = self._root, 0
        while at < len(prompt):
            first = prompt[at : at + ID_BYTES]
            child = branch.children.get(first)
            if child is None:
                child = branch.children[first] = Branch(prompt[at:], branch)
                self._room -= len(child.ids) // ID_BYTES
            elif (common := _common(child.ids, prompt, at)) < len(child.ids):
                child = branch.children[first] = _split(child, common)
            self._free.pop(child, None)
            child.holders += 1
            branch, at = child, at + len(child.ids)
        self._trim()
        return branch

    def release(self, branch: Branch) -> int:
        """Gives how many ids nothing holds any more."""
        freed = 0
        while branch.parent:
            branch.holders -= 1
            if not branch.holders:
                self._free[branch] = None
                freed += len(branch.ids)
            branch = branch.parent
        self._trim()
        return freed // ID_BYTES

    def _trim(self) -> None:
        while self._room < 0 and self._free:
            oldest = next(iter(self._free))
            dropped = min(-self._room * ID_BYTES, len(oldest.ids))
            self._room += dropped // ID_BYTES
            if dropped < len(oldest.ids):
                oldest.ids = oldest.ids[:-dropped]
            else:
                assert oldest.parent
                del self._free[oldest], oldest.parent.children[oldest.ids[:ID_BYTES]]


def _common(ids: bytes, prompt: bytes, at: int) -> int:
    """The bytes of the leading `ids` that the prompt has from `at` on."""
    if prompt.startswith(ids, at):
        return len(ids)
    count = min(len(ids), len(prompt) - at) // ID_BYTES
    differs = np.frombuffer(ids, np.int64, count) != np.frombuffer(prompt, np.int64, count, at)
    first = int(differs.argmax())
    return (first if differs[first] else count) * ID_BYTES


def _split(branch: Branch, at: int) -> Branch:
    """Gives the upper part. The lower one stays the same object, as holders and the free queue know it."""
    upper = Branch(branch.ids[:at], branch.parent, branch.holders)
    branch.ids, branch.parent = branch.ids[at:], upper
    upper.children[branch.ids[:ID_BYTES]] = branch
    return upper
