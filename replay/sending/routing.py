"""A replay's rows as its router sees them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from numpy.typing import NDArray

from analysis.routing.router import Routable, Router
from replay.planning.bodies import Prompts
from replay.planning.plan import Plan, Row
from replay.wire.endpoint import ServerInfo
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.text.blocks import block_hashes

_USUAL_BLOCK = 16


class Routing:
    """Prompts that are sent as their own text are cut into blocks beforehand, as tokenising would hold up
    the send loop. Their ids wait in `spill`.
    """

    def __init__(
        self, name: str, servers: Sequence[ServerInfo], plan: Plan, prompts: Prompts, spill: IO[bytes]
    ) -> None:
        facts, first = plan.facts, servers[0]
        traced = facts.own_prompts + facts.without_block_ids < facts.requests
        self._id_tokens = prompts.block_size if traced else first.block_size or _USUAL_BLOCK
        caches = [
            (one.num_blocks - 1) * one.block_size for one in servers if one.num_blocks and one.block_size
        ]
        self.router = Router(name, len(servers), self._id_tokens, min(caches, default=None))
        self._plan, self._prompts, self._spill = plan, prompts, spill
        self._spans = np.zeros((len(plan.columns) if facts.own_prompts else 0, 2), np.int64)  # start, bytes

    def read_texts(self, wanted: NDArray[np.bool_]) -> None:
        wanted = wanted & self._plan.columns["own_prompt"].to_numpy()
        if not (self.router.reads_prompts and wanted.any()):
            return
        with progress("Reading prompts", int(wanted.sum())) as advance:
            for row in self._plan.rows(wanted):
                self._spans[row.number] = self._spill.tell(), self._spill.write(self._text_ids(row))
                advance(1)

    def routable(self, row: Row) -> Routable:
        if row.body is None:
            return Routable(row.length or 0, row.block_ids, row.namespace, row.session)
        start, size = self._spans[row.number].tolist()
        self._spill.seek(start)
        ids = np.frombuffer(self._spill.read(size), np.int64)
        return Routable(row.length or 0, ids, session=row.session)

    def _text_ids(self, row: Row) -> bytes:
        with suppress(TraceError):  # the row fails when its turn comes
            if (tokens := self._prompts.as_cached(row)) is not None:
                return block_hashes(tokens, self._id_tokens)[: len(tokens) // self._id_tokens].tobytes()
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
        routing = Routing(name, servers, plan, prompts, spill)
        routing.read_texts(wanted)
        yield routing
