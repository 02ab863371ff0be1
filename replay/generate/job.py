"""One generation from start to end: check, answer the rows not yet answered, write and upload."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay.backends.engine import Engine, FittedEngine, fit
from replay.backends.launch import serve
from replay.backends.offline import OfflineEngine
from replay.backends.target import refuse_start_options
from replay.generate.answers import Answer, Builder, EngineGone, Request, ask_offline, ask_server
from replay.generate.card import card, command_line
from replay.generate.settings import Settings
from replay.prompts.constraints import ROW_KEYS, Constraint
from replay.store.journal import FORMAT_VERSION, Journal, check_settings, read_header
from replay.wire.endpoint import Address, ServerInfo, api_key, probe
from traceio.common.atomic import replacing
from traceio.common.display import note, progress
from traceio.common.errors import TraceError

if TYPE_CHECKING:
    from replay.generate.source import Source

WORK = ".progress"  # hidden, so that `load_dataset` does not take the journal for data
# Those of an engine's settings that change what it answers.
_ENGINE_KEYS = ("model", "tokenizer", "dtype", "reasoning_parser", "dummy_weights")
_KINDS = {"server": "vLLM as a server", "offline": "vLLM in process"}

Ask = Callable[[Iterable[Request], Settings, Callable[[Answer], None]], None]


@dataclass(frozen=True)
class Generation:
    """`datasets.load_dataset(str(path))` opens the result."""

    path: Path
    summary: dict[str, Any]


def generate(
    source: Any,
    out: str | os.PathLike[str],
    *,
    url: str | None = None,
    engine: Engine | None = None,
    constraint: Constraint | Mapping[str, Any] | None = None,
    resume: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    **options: Any,
) -> Generation:
    """Answer every row of `source` (a Hub name, a file, a folder or a `datasets.Dataset`) into `out`.

    `options` are the command's, such as `prompt_column`, `temperature` or `thinking`. `constraint` is a
    `structured_outputs` value, such as `{"choice": ["yes", "no"]}`. A row that fails raises nothing: see
    `summary["rows"]`. If the engine goes away, `summary["finished"]` is false and `resume` continues.
    """
    settings = Settings(
        constraint=Constraint(constraint) if isinstance(constraint, Mapping) else constraint, **options
    )
    job = _Job(
        Path(out).expanduser(), None if url is None else Address.parse(url).url, engine or Engine(), settings
    )
    if public and not push_to_hub:
        raise TraceError("--public is about the upload, so it needs --push-to-hub REPO.")
    job.check_folder(resume)
    job.open(source)
    if push_to_hub:
        from replay.generate import hub

        push_to_hub = hub.prepare(push_to_hub, public)
    summary = job.run()
    if push_to_hub and summary["finished"]:
        summary["pushed_to"] = hub.push(push_to_hub, job.out)
    return Generation(job.out, summary)


class _Job:
    def __init__(self, out: Path, url: str | None, engine: Engine, settings: Settings):
        self.out, self._url, self._settings = out, url, settings
        self._journal = out / WORK / "journal.jsonl"
        self._header = read_header(self._journal)
        self._fitted: FittedEngine | None = None if url else fit(engine)
        self._engine = self._fitted.settings if self._fitted else engine
        if url:
            refuse_start_options(engine)

    def check_folder(self, resume: bool) -> None:
        if self._header and not resume:
            raise TraceError(
                f"{self.out} holds an earlier generation. Add --resume, or choose another folder."
            )
        taken = set(self.out.iterdir()) - {self.out / WORK} if self.out.is_dir() else self.out.exists()
        if taken and not self._header:
            raise TraceError(
                f"{self.out} is not an empty folder. Choose another, so that nothing is overwritten."
            )

    def open(self, source: Any) -> None:
        from replay.generate.source import open_source

        settings = self._settings
        self._source: Source = open_source(source, settings.split, settings.config, settings.max_samples)
        self._source.require(settings.input_column, "Name one with --messages-column or --prompt-column.")
        if settings.output_column in self._source.features:
            raise TraceError(
                f"{self._source.name} already has a column {settings.output_column!r}. "
                "Give the new one another name with --output-column."
            )
        self._columns = [settings.input_column, *(key for key in ROW_KEYS if key in self._source.features)]
        self._rows, self._digest = self._source.fingerprint(self._columns)
        if not self._rows:
            raise TraceError(f"{self._source.name} has no rows.")

    def run(self) -> dict[str, Any]:
        answered = bytearray(self._rows)
        with ExitStack() as stack:
            journal = None
            if self._header:
                # Before an engine takes minutes to start. A server's model is compared once it is known.
                model = self._engine.model or self._header["settings"]["model"]
                journal = stack.enter_context(Journal(self._journal, self._identity(model)))
                for answer in journal.records(Answer):
                    answered[answer.row] = answer.status != "failed"
                note(f"Resuming: {answered.count(1):,} of {self._rows:,} rows are done.")
            if journal is None or not all(answered):
                with self._connected() as (server, ask):
                    # Started only now, so that an engine that fails to start binds no settings.
                    if journal is None:
                        journal = Journal(self._journal, self._identity(server.model), self._notes(server))
                        stack.enter_context(journal)
                    elif self._header:
                        check_settings(self._header, self._identity(server.model), self._journal)
                    try:
                        self._answer(server, ask, journal, answered)
                    except EngineGone as gone:
                        return self._summary(journal) | {"finished": False, "error": str(gone)}
            return self._write(journal)

    @contextmanager
    def _connected(self) -> Iterator[tuple[ServerInfo, Ask]]:
        log = self.out / WORK / "vllm.log"
        if self._fitted is None:
            assert self._url is not None
            yield probe(self._url, api_key(), self._engine.model), functools.partial(ask_server, self._url)
            return
        note("\n".join(self._fitted.describe()))
        if self._engine.kind == "offline":
            with OfflineEngine(self._fitted, log) as offline:
                yield offline.info, functools.partial(ask_offline, offline)
        else:
            with serve(self._fitted, log) as server:
                ask = functools.partial(ask_server, server.url, exit_message=server.exit_message)
                yield probe(server.url, api_key()), ask

    def _answer(self, server: ServerInfo, ask: Ask, journal: Journal, answered: bytearray) -> None:
        builder, broken = Builder(self._settings, self._engine, server), self._source.broken
        left = answered.count(0)
        note(f"Rows to answer with {server.model}: {left:,}")
        with progress("Generating", left) as advance:

            def record(answer: Answer) -> None:
                journal.append(answer)
                advance(1)

            def requests() -> Iterator[Request]:
                for number, row in zip(range(self._rows), self._source.rows(self._columns), strict=False):
                    if answered[number]:
                        continue
                    if number in broken:
                        record(Answer(number, "failed", error=broken[number]))
                    elif isinstance(built := builder.build(number, row), Answer):
                        record(built)
                    else:
                        yield built

            ask(requests(), self._settings, record)

    def _write(self, journal: Journal) -> dict[str, Any]:
        from replay.generate.output import write_dataset

        if self._source.fingerprint(self._columns) != (self._rows, self._digest):
            raise TraceError(
                f"{self._source.name} changed while it was answered. Restore it and use --resume."
            )
        counts = write_dataset(
            self._source, self._rows, self._journal, self.out, self._settings.output_column
        )
        summary = self._summary(journal) | counts
        with replacing(self.out / "README.md") as draft:
            draft.write_text(card(summary, self._settings), encoding="utf-8")
        return summary

    def _identity(self, served: str) -> dict[str, Any]:
        engine = {key: getattr(self._engine, key) for key in _ENGINE_KEYS}
        source = {"rows": self._rows, "content": self._digest}
        return source | self._settings.deciding() | engine | {"model": self._engine.model or served}

    def _notes(self, server: ServerInfo) -> dict[str, Any]:
        engine = {
            "model": self._engine.model or server.model,
            "kind": _KINDS[self._engine.kind] if self._fitted else "a running server",
            "version": server.version,
            "max_model_len": server.max_model_len,
            "hardware": self._fitted and self._fitted.hardware,
            "dummy_weights": self._engine.dummy_weights,
        }
        return {"started_at": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"), "engine": engine}

    def _summary(self, journal: Journal) -> dict[str, Any]:
        engine = replace(self._engine, model=journal.notes["engine"]["model"])
        return {
            "format_version": FORMAT_VERSION,
            "finished": True,
            "error": None,
            "source": self._source.name,
            **journal.notes,
            "settings": self._settings.deciding(),
            "command": command_line(self._source.name, self.out, self._url, engine, self._settings),
            "pushed_to": None,
        }
