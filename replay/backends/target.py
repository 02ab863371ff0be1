"""What a replay runs on: a server at a URL, a server that we start, or the in-process engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from replay.backends.engine import Engine, FittedEngine, fit
from replay.planning.settings import without_secrets
from replay.sending.sender import Sender
from replay.wire.endpoint import Address, ServerInfo, api_key, probe
from traceio.common.display import note
from traceio.common.errors import TraceError

# These say something about a server that is already running; the others would start one.
_WITH_URL = ("model", "tokenizer", "max_model_len", "trust_remote_code", "dummy_weights", "vllm_command")


class Target:
    """`info` is known at once for a URL, and otherwise inside `started`. `planning` needs no server."""

    def __init__(
        self, engine: Engine, url: str | None, block_size: int | None, planning: bool = False
    ) -> None:
        self._engine = engine
        self._fitted: FittedEngine | None = None
        self._url = None if url is None else Address.parse(url).url
        self.info: ServerInfo | None = None
        self.take: Callable[[Sender], None]  # has the engine answer a sender's requests
        if self._url is None:
            self._fitted = fit(engine, block_size)
            self._engine = self._fitted.settings
            return
        refuse_start_options(engine)
        try:
            self.info = probe(self._url, api_key(), engine.model)
        except TraceError as error:
            if not planning:
                raise
            note(f"The plan is made without the server: {error}")

    @property
    def in_process(self) -> bool:
        return self._engine.kind == "offline"

    @property
    def model(self) -> str:
        return self.info.model if self.info else self._engine.model or "unknown"

    @property
    def tokenizer(self) -> str:
        return self._engine.tokenizer or (self.info and self.info.root) or self.model

    @property
    def context(self) -> int | None:
        limits = (self._engine.max_model_len, self.info and self.info.max_model_len)
        return min((limit for limit in limits if limit and limit > 0), default=None)

    @contextmanager
    def started(self, log: Path) -> Iterator[None]:
        if self._fitted is None:
            self.take = lambda sender: sender.to_server(str(self._url), lambda: None)
            yield
        elif self.in_process:
            from replay.backends.offline import OfflineEngine

            with OfflineEngine(self._fitted, log) as engine:
                self.info, self.take = engine.info, lambda sender: sender.to_engine(engine)
                yield
        else:
            from replay.backends.launch import serve

            with serve(self._fitted, log) as server:
                self._url, self.info = server.url, probe(server.url, api_key())
                self.take = lambda sender: sender.to_server(server.url, server.exit_message)
                yield

    def describe(self) -> list[str]:
        if self._fitted is not None and self.info is None:
            return self._fitted.describe()
        line = f"{self.model}{' (dummy weights)' if self._engine.dummy_weights else ''}"
        line += f" at {self._url}" if self._url else " in this process"
        details = [f"version {self.info.version}"] if self.info and self.info.version else []
        if self.context:
            details.append(f"context {self.context:,} tokens")
        if self.info and self.info.prefix_caching is False:
            details.append("prefix caching off")
        elif self.info and self.info.block_size and self.info.num_blocks:
            details.append(f"cache of {self.info.num_blocks:,} blocks of {self.info.block_size} tokens")
        return [line, ", ".join(details)] if details else [line]

    def facts(self) -> dict[str, Any]:
        """The `server` object of summary.json."""
        published = ("model", "version", "max_model_len", "block_size", "num_blocks", "prefix_caching")
        return {
            "url": self._url,
            **{name: getattr(self.info, name) for name in published},
            "tokenizer": self.tokenizer,
            "dummy_weights": self._engine.dummy_weights,
            "hardware": self._fitted and self._fitted.hardware,
            "flags": self._fitted and list(map(without_secrets, self._fitted.flags())),
        }


def refuse_start_options(engine: Engine) -> None:
    """Stored beside the results, a setting that had no effect would mislead."""
    flags = {"kind": "--engine offline", "seed": "--engine-seed", "vllm_args": "what follows `--`"}
    for field in fields(engine):
        if field.name not in _WITH_URL and getattr(engine, field.name) != field.default:
            flag = flags.get(field.name, "--" + field.name.replace("_", "-"))
            raise TraceError(
                f"With --url no vLLM is started, so {flag} would have no effect. Drop one of the two."
            )
