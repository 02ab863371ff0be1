"""How requests reach their servers: how many are started, who sends, the router, headers and models."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from analysis.routing.rules import ROUTERS, rule_of
from traceio.common.display import looks_like_key, printable
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain
from traceio.common.words import plural

MOST_REPLICAS = MOST_WORKERS = 256
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# These frame the request, so another value would break it.
_OURS = ("accept-encoding", "connection", "content-length", "content-type", "transfer-encoding")


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """No message or stored file holds a header's value, since any of them may be a secret."""

    replicas: int | None = None
    router: str = ROUTERS[0]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    session_header: str | None = None
    model_map: Mapping[str, str] = field(default_factory=dict)  # from the trace's names to served ones
    workers: int | None = None
    ray: str | None = None  # the address of the cluster that runs them

    def __post_init__(self) -> None:
        make_plain(self)
        rule_of(self.router)
        for name, most in (("replicas", MOST_REPLICAS), ("workers", MOST_WORKERS)):
            if (count := getattr(self, name)) is not None and not (type(count) is int and 0 < count <= most):
                raise TraceError(f"--{name} must be a whole number from 1 to {most}, not {count!r}.")
        for name in ("headers", "model_map"):
            pairs = getattr(self, name)
            if not isinstance(pairs, Mapping) or not all(
                isinstance(x, str) for x in (*pairs, *pairs.values())
            ):
                raise TraceError(f"{name} must be a mapping from text to text.")
        names = [*self.headers, *([] if self.session_header is None else [self.session_header])]
        for name in names:
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise TraceError(
                    "A header's name must be one word, such as X-Tenant. Write --header NAME=VALUE."
                )
            if name.lower() in _OURS:
                raise TraceError(f"The header {name} frames the request, so it cannot be set.")
            if sum(name.lower() == str(other).lower() for other in names) > 1:
                raise TraceError(f"The header {name} is given twice.")
        for name, value in self.headers.items():
            if not (value.isascii() and value.isprintable()):
                raise TraceError(
                    f"The value of the header {name} holds a line break or a character outside ASCII."
                )

    @property
    def has_workers(self) -> bool:
        """Otherwise the run's own process sends."""
        return self.ray is not None or (self.workers or 1) > 1

    def describe(self) -> Iterator[str]:
        if self.has_workers:
            who = plural(self.workers, "worker") if self.workers else "a worker for each node"
            yield f"sent by {who} on {'this machine' if self.ray is None else 'Ray'}"
        if self.headers:
            yield f"with the headers {', '.join(self.headers)}, whose values are not stored"
        if self.session_header:
            yield f"with each request's session, if it has one, in {self.session_header}"

    def fixed(self) -> dict[str, Any]:
        """What a resumed run must keep. Defaults are None, as in a journal from before these options."""
        router = None if self.router == ROUTERS[0] else self.router
        return {"router": router, "model_map": self.stored()["model_map"]}

    def stored(self) -> dict[str, Any]:
        return {
            "headers": sorted(self.headers) or None,
            "session_header": self.session_header,
            "model_map": sorted(f"{_journalled(name)}={to}" for name, to in self.model_map.items()) or None,
            **({"workers": self.workers} if self.has_workers else {}),
        }


def _journalled(model: str) -> str:
    """A resumed run compares this text with its journal's, so the label must stay as it is."""
    if looks_like_key(model):
        return f"(masked key {zlib.crc32(model.encode(errors='replace')):08x})"
    return printable(model)
