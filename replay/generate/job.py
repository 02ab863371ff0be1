"""One generation from start to end: check, answer the rows not yet answered, write and upload."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from replay.backends.backend import Backend, Gone
from replay.backends.engine import Engine
from replay.backends.target import Target
from replay.generate.answers import Answer, Builder, Question
from replay.generate.asking import ask
from replay.generate.card import card, command_line
from replay.generate.settings import GenerationSettings
from replay.prompts.constraints import ROW_KEYS, Constraint
from replay.store.journal import FORMAT_VERSION, Journal, check_settings, read_header
from replay.wire.endpoint import describe_key, warn_of_foreign_key
from traceio.common.atomic import replacing
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_filled, refuse_source

WORK = ".progress"  # hidden, so that `load_dataset` does not take the journal for data
# Those of an engine's settings that change what it answers.
_ENGINE_KEYS = ("model", "tokenizer", "dtype", "reasoning_parser", "dummy_weights")
_KINDS = {"server": "vLLM as a server", "offline": "vLLM in process"}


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
    settings = GenerationSettings(
        constraint=Constraint(constraint) if isinstance(constraint, Mapping) else constraint, **options
    )
    folder, target = Path(out).expanduser(), Target(engine or Engine(), url)
    if public and not push_to_hub:
        raise TraceError("--public is about the upload, so it needs --push-to-hub REPO.")
    job = _Job(source, folder, target, settings, resume)
    if push_to_hub:
        from replay.generate.hub import prepare, push

        push_to_hub = prepare(push_to_hub, public)
    summary = job.run()
    if push_to_hub and summary["finished"]:
        summary["pushed_to"] = push(push_to_hub, folder)
    return Generation(folder, summary)


class _Job:
    def __init__(self, source: Any, out: Path, target: Target, settings: GenerationSettings, resume: bool):
        """Checks the folder and the source, and writes nothing."""
        from replay.generate.pinned import Pinned
        from replay.generate.source import open_source
        from replay.generate.text_files import spelled

        self._out, self._target, self._engine, self._settings = out, target, target.engine, settings
        self._url = target.url
        self._journal = out / WORK / "journal.jsonl"
        self._header = read_header(self._journal)
        if isinstance(source, str | os.PathLike):
            refuse_source([Path(source).expanduser()], out)
        if not self._header:
            refuse_filled(out, ours=[WORK])
        elif not resume:
            raise TraceError(f"{out} holds an earlier generation. Add --resume, or choose another folder.")
        column = settings.input_column
        self._source = open_source(source, settings.split, settings.config, settings.max_samples, column)
        if (found := spelled(column, self._source.features)) is None:
            there = ", ".join(map(repr, self._source.features)) or "none, as it has no rows"
            raise TraceError(
                f"{self._source.name} has no column {column!r}. Its columns: {there}. "
                "Name one with --messages-column or --prompt-column."
            )
        if found != column:
            note(f"The input is the column {found!r}.")
            column = found
            self._settings = settings.reading(column)
        if settings.output_column in self._source.features:
            raise TraceError(
                f"{self._source.name} already has a column {settings.output_column!r}. "
                "Give the new one another name with --output-column."
            )
        self._pinned = Pinned(
            self._source, [column, *(key for key in ROW_KEYS if key in self._source.features)]
        )
        self._rows = self._pinned.count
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
                warn_of_foreign_key(self._url)
                self._target.reach()
                key = None if self._target.in_process else describe_key(self._url)
                note("\n".join(filter(None, [*self._target.describe(), key])))
                with self._target.started(self._out / WORK / "vllm.log") as backend:
                    identity = self._identity(backend.info.model)
                    # Started only now, so that an engine that fails to start binds no settings.
                    if journal is None:
                        journal = stack.enter_context(Journal(self._journal, identity, self._notes()))
                    elif self._header:
                        check_settings(self._header, identity, self._journal)
                    try:
                        self._answer(backend, journal, answered)
                    except Gone as gone:
                        return self._summary(journal) | {"finished": False, "error": str(gone)}
            return self._write(journal)

    def _answer(self, backend: Backend, journal: Journal, answered: bytearray) -> None:
        builder, broken = Builder(self._settings, self._target), self._source.broken
        left = answered.count(0)
        note(f"Rows to answer with {backend.info.model}: {left:,}")
        with progress("Generating", left) as advance:

            def record(answer: Answer) -> None:
                journal.append(answer)
                advance(1)

            def questions() -> Iterator[Question]:
                for number, row in enumerate(self._pinned.rows()):
                    if answered[number]:
                        continue
                    if number in broken:
                        record(Answer(number, "failed", error=broken[number]))
                    elif isinstance(built := builder.build(number, row), Answer):
                        record(built)
                    else:
                        yield built

            ask(backend, questions(), self._settings, record)

    def _write(self, journal: Journal) -> dict[str, Any]:
        from replay.generate.output import write_dataset

        column = self._settings.output_column
        counts = write_dataset(self._pinned, self._journal, self._out, column)
        summary = self._summary(journal) | counts
        with replacing(self._out / "README.md") as draft:
            engine = replace(self._engine, model=summary["engine"]["model"])
            text = card(summary, self._out, self._url, engine, self._settings)
            draft.write_text(text, encoding="utf-8")
        return summary

    def _identity(self, served: str) -> dict[str, Any]:
        engine = {key: getattr(self._engine, key) for key in _ENGINE_KEYS}
        source = {"rows": self._rows, "content": self._pinned.digest}
        return source | self._settings.deciding() | engine | {"model": self._engine.model or served}

    def _notes(self) -> dict[str, Any]:
        server = self._target.facts()
        engine = {
            "model": self._engine.model or server.model,
            "kind": "a running server" if self._url else _KINDS[self._engine.kind],
            "version": server.version,
            "max_model_len": server.max_model_len,
            "hardware": server.hardware,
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
            "command": command_line(self._source.name, self._out, self._url, engine, self._settings),
            "pushed_to": None,
        }
