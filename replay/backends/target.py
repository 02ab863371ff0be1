"""The backend that the options name: a server at a URL, a server that we start, or the in-process engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replay.backends.backend import Backend, HttpBackend
from replay.backends.engine import Engine, FittedEngine, fit, without_secrets
from replay.backends.engine_options import given_options
from replay.backends.launch import Server, serve
from replay.backends.offline import OfflineEngine
from replay.store.summary import ServerFacts
from replay.wire.endpoint import Address, Headers, ServerInfo, api_key, probe
from traceio.common.display import note
from traceio.common.errors import TraceError

# These say something about a server that is already running; the others would start one.
_WITH_URL = ("model", "tokenizer", "max_model_len", "trust_remote_code", "dummy_weights", "vllm_command")


class Target:
    """`engine` has its defaults filled in. `info` is known after `reach` for a URL, and inside `started`."""

    def __init__(
        self,
        engine: Engine,
        url: str | None,
        block_size: int | None = None,
        headers: Headers | None = None,
        fitted: FittedEngine | None = None,
    ) -> None:
        self._headers = headers
        self.url = None if url is None else Address.parse(url).url
        # Stored beside the results, a setting that had no effect would mislead.
        for name, (flag, *_) in given_options(engine) if self.url else ():
            if name not in _WITH_URL:
                what = {"kind": "--engine offline", "vllm_args": "what follows `--`"}.get(name, flag)
                raise TraceError(
                    f"With --url no vLLM is started, so {what} would have no effect. Drop one of the two."
                )
        self.fitted = None if self.url else fitted or fit(engine, block_size)
        self.engine = self.fitted.settings if self.fitted else engine
        self.info: ServerInfo | None = None

    def reach(self) -> None:
        """Ask a server that is already running what it serves."""
        if self.url and self.info is None:
            self.info = probe(self.url, api_key(), self.engine.model, self._headers)
            if self.engine.trust_remote_code and not self.trusts_tokenizer:
                note(
                    f"The server names the tokenizer {self.tokenizer!r}, so none of its code is run. "
                    "--trust-remote-code applies once you name it with --tokenizer."
                )

    @property
    def in_process(self) -> bool:
        return self.engine.kind == "offline"

    @property
    def model(self) -> str:
        return self.info.model if self.info else self.engine.model or "unknown"

    @property
    def tokenizer(self) -> str:
        return self.engine.tokenizer or (self.info.root if self.info else None) or self.model

    @property
    def trusts_tokenizer(self) -> bool:
        """--trust-remote-code covers a name that the user gave, never one that a server gave."""
        return self.engine.trust_remote_code and self.tokenizer in (self.engine.tokenizer, self.engine.model)

    @property
    def context(self) -> int | None:
        limits = (self.engine.max_model_len, self.info.max_model_len if self.info else None)
        return min((limit for limit in limits if limit and limit > 0), default=None)

    @contextmanager
    def started(self, log: Path) -> Iterator[Backend]:
        if self.fitted is None:
            yield self.backend()
        elif self.in_process:
            with (engine := OfflineEngine(self.fitted, log)).loaded():
                self.info = self.fitted.completed(engine.info)
                yield engine
        else:
            with serve(self.fitted, log) as server:
                yield self.backend(server)

    def backend(self, ours: Server | None = None, replicas: int = 1) -> HttpBackend:
        """Of the server at the URL, or of the one that was started for this target."""
        if ours and self.fitted:
            self.url = ours.url
            self.info = self.fitted.completed(probe(self.url, api_key(), None, self._headers), ours.output())
        self.reach()
        assert self.url and self.info
        return HttpBackend(self.url, self.info, ours, self._headers, replicas)

    def describe(self) -> list[str]:
        if self.fitted is not None and self.info is None:
            return self.fitted.describe()
        line = f"{self.model}{' (dummy weights)' if self.engine.dummy_weights else ''}"
        line += f" at {self.url}" if self.url else " in this process"
        details = [f"version {self.info.version}"] if self.info and self.info.version else []
        if self.context:
            details.append(f"context {self.context:,} tokens")
        if self.info and self.info.prefix_caching is False:
            details.append("prefix caching off")
        elif self.info and self.info.block_size and self.info.num_blocks:
            details.append(f"cache of {self.info.num_blocks:,} blocks of {self.info.block_size} tokens")
        return [line, ", ".join(details)] if details else [line]

    def facts(self) -> ServerFacts:
        published = ("model", "version", "max_model_len", "block_size", "num_blocks", "prefix_caching")
        assert self.info
        return ServerFacts(
            url=self.url,
            **{name: getattr(self.info, name) for name in published},
            **self.info.limits._asdict(),
            features=list(self.info.features),
            tokenizer=self.tokenizer,
            dummy_weights=self.engine.dummy_weights,
            hardware=self.fitted.hardware if self.fitted else None,
            flags=list(map(without_secrets, self.fitted.flags())) if self.fitted else None,
        )
