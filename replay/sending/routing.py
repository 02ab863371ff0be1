"""A replay's rows as its router sees them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from numpy.typing import NDArray

from analysis.routing.prefixes import ID_BYTES
from analysis.routing.router import Routable, Router
from analysis.routing.rules import BY_LOAD, BY_PROMPT, SESSION, rule_of
from replay.planning.bodies import Prompts
from replay.planning.plan import Plan, Row
from replay.wire.endpoint import ServerInfo
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.text.blocks import block_hashes

_USUAL_BLOCK = 16


class Routing:
    """Prompts that are sent as their own text are cut into the server's blocks beforehand, as tokenising
    would hold up the send loop. Their ids wait in `spill`. The other rows keep the trace's ids and size.
    """

    def __init__(
        self,
        name: str,
        servers: Sequence[ServerInfo],
        plan: Plan,
        prompts: Prompts,
        wanted: NDArray[np.bool_],
        spill: IO[bytes],
    ) -> None:
        self._prompts, self._spill, self._rule = prompts, spill, rule_of(name)
        self._in_order = plan.turns is None
        self._text_block = servers[0].block_size or _USUAL_BLOCK
        self._spans = np.zeros((len(plan.columns) if plan.facts.own_prompts else 0, 2), np.int64)  # at, bytes
        id_tokens = prompts.block_size
        if self._rule in BY_PROMPT and plan.facts.own_prompts:
            id_tokens = self._read_texts(plan, wanted)
        caches = [
            (one.num_blocks - 1) * one.block_size for one in servers if one.num_blocks and one.block_size
        ]
        self.router = Router(name, len(servers), id_tokens, min(caches, default=None))

    def routable(self, row: Row) -> Routable:
        if row.body is None:
            size = self._prompts.block_size
            return Routable(row.length or 0, row.block_ids, row.namespace, row.session, size)
        start, size = self._spans[row.number].tolist()
        self._spill.seek(start)
        ids = np.frombuffer(self._spill.read(size), np.int64)
        return Routable(row.length or 0, ids, session=row.session, id_tokens=self._text_block)

    def foreseen(self, row: Row) -> int | None:
        """Its replica while none is gone, where no reply can change that. Ask in the plan's order."""
        if self._rule in BY_LOAD or not (
            self._in_order or (self._rule == SESSION and row.session is not None)
        ):
            return None
        self.router.end(routed := self.router.send(Routable(0, session=row.session)))
        return routed.replica

    def _read_texts(self, plan: Plan, wanted: NDArray[np.bool_]) -> int:
        """Gives the mean tokens of an id over all rows, by which the simulator's router sizes its memory."""
        size, cut, traced = self._prompts.block_size, 0, 0
        with progress("Reading prompts", int(wanted.sum())) as advance:
            for row in plan.rows(wanted):
                if row.body is None:
                    traced += min(len(row.block_ids or ()), -(-(row.length or 0) // size))
                else:
                    ids = self._text_ids(row)
                    self._spans[row.number] = self._spill.tell(), self._spill.write(ids)
                    cut += len(ids) // ID_BYTES
                advance(1)
        return (cut * self._text_block + traced * size) // (cut + traced) if cut else size

    def _text_ids(self, row: Row) -> bytes:
        with suppress(TraceError):  # the row fails when its turn comes
            if (tokens := self._prompts.as_cached(row)) is not None:
                return block_hashes(tokens, self._text_block)[: len(tokens) // self._text_block].tobytes()
        return b""


@contextmanager
def routing_of(
    name: str, servers: Sequence[ServerInfo], plan: Plan, prompts: Prompts, wanted: NDArray[np.bool_]
) -> Iterator[Routing | None]:
    """A lone server needs none."""
    if len(servers) == 1:
        yield None
        return
    with tempfile.TemporaryFile() as spill:
        yield Routing(name, servers, plan, prompts, wanted, spill)
