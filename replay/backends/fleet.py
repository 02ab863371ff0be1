"""The replicas of a replay: one target or several, which serve the same models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from replay.backends.backend import Backend
from replay.backends.delivery import Delivery
from replay.backends.engine import Engine, fit_replicas
from replay.backends.launch import serve_all
from replay.backends.target import Target
from replay.wire.endpoint import describe_key, warn_of_foreign_key
from replay.wire.stream import one_line
from traceio.common.errors import TraceError


class Targets:
    """With no `urls`, the replicas are ours to start. The `first` speaks for all on model and tokenizer."""

    def __init__(
        self, engine: Engine, urls: Sequence[str], delivery: Delivery, block_size: int | None
    ) -> None:
        if urls and delivery.replicas not in (None, len(urls)):
            raise TraceError("--replicas starts servers, so it cannot go with --url. Repeat --url for each.")
        if engine.kind == "offline" and delivery.has_workers:
            raise TraceError("--engine offline runs in this process, so it takes no --workers or --ray.")
        if delivery.ray is not None and not urls:
            raise TraceError("--ray needs --url: a vLLM that we start listens only on this machine.")
        if engine.kind == "offline" and any(delivery.stored().values()):
            raise TraceError(
                "--engine offline has one model and no HTTP, so it takes no header or --map-model."
            )
        self._delivery, self._urls = delivery, urls
        self._own_key = "authorization" in map(str.lower, delivery.headers)
        if urls:
            self.targets = [Target(engine, url, block_size, delivery.headers) for url in urls]
        else:
            fitted = fit_replicas(engine, delivery.replicas or 1, block_size)
            self.targets = [Target(engine, None, block_size, delivery.headers, one) for one in fitted]
        self.first = self.targets[0]
        given = [target.url for target in self.targets if target.url]
        if twice := next((url for url in given if given.count(url) > 1), None):
            raise TraceError(f"--url {twice} is given twice. Each replica has its own address.")

    @property
    def context(self) -> int | None:
        """Any request may go to any replica, so the shortest counts."""
        return min(filter(None, (target.context for target in self.targets)), default=None)

    def warn_of_foreign_key(self) -> None:
        for url in () if self._own_key else self._urls:
            warn_of_foreign_key(url)

    def reach(self) -> None:
        for target in self.targets:
            target.reach()

    def check(self) -> None:
        """Refuse replicas that are known to lack a model that would be asked of them."""
        for target in self.targets:
            served = target.info.models if target.info else ()
            for name in (self.first.model, *self._delivery.model_map.values()):
                if served and name not in served:
                    raise TraceError(
                        f"{target.url} does not serve {name!r}; it serves {one_line(', '.join(served))}. "
                        "Every replica must serve --model, and each model that --map-model leads to."
                    )

    @contextmanager
    def started(self, log: Path) -> Iterator[Sequence[Backend]]:
        count = len(self.targets)
        if count == 1:
            with self.first.started(log) as backend:
                yield [backend]
        elif self._urls:
            yield [target.backend(None, count) for target in self.targets]
        else:
            logs = [log.with_stem(f"{log.stem}-{number}") for number in range(count)]
            with serve_all([target.fitted for target in self.targets if target.fitted], logs) as servers:
                yield [
                    target.backend(ours, count) for target, ours in zip(self.targets, servers, strict=True)
                ]

    def describe(self) -> list[str]:
        router = self._delivery.router
        if len(self.targets) == 1:
            return self.first.describe()
        if self.first.url is None:
            return [f"{len(self.targets)} replicas behind the {router} router, each:", *self.first.describe()]
        each = (f"{number}: {', '.join(target.describe())}" for number, target in enumerate(self.targets))
        return [f"{len(self.targets)} replicas behind the {router} router", *each]

    def describe_key(self) -> str | None:
        if self.first.in_process or self._own_key:
            return None
        return "; ".join(filter(None, map(describe_key, self._urls))) if self._urls else describe_key(None)
