"""One replay from end to end: plan, start the engine, send, and write the run folder."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from replay.backends.engine import Engine
from replay.backends.target import Target
from replay.planning.bodies import Prompts
from replay.planning.choose import choose
from replay.planning.plan import Plan, make_plan
from replay.planning.settings import JUDGING, Settings, without_secrets
from replay.planning.workload import Workload
from replay.prompts.constraints import Constraint
from replay.report.terminal import plan_text
from replay.results.audit import UNEXPLAINED, requests_with
from replay.results.journalled import Results
from replay.results.measure import measure
from replay.results.notes import notes
from replay.sending.sender import INTERRUPTED, Sender
from replay.store import folder
from replay.store.folder import Run
from replay.store.journal import FORMAT_VERSION, Journal, check_settings
from replay.store.records import History, Start
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.reading import read
from traceio.trace import Trace

UNTIMED_CONCURRENCY = 16
OFFLINE_BATCH = 256


def run(
    trace: Any,
    *,
    url: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    model: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    engine: Engine | None = None,
    **settings: Any,
) -> Run:
    """Replay a `Trace`, or anything that `traceio.read` takes, and give the stored run.

    With no `url`, vLLM is started as `engine` says. `settings` are the command's options: `all`, `limit`,
    `speed`, `concurrency`, `max_gap`, `max_output`, `free_output`, `over_context`, `api`, `thinking`,
    `constraint` (such as `{"regex": "[0-9]+"}`), `timeout`, `warmup`, `shared_cache`, `goodput` (such as
    `{"ttft_ms": 500}`) and `strict`.

    Failed requests are rows. A server that is gone, or an unexplained count with `strict`, raises
    TraceError after the folder is written.
    """
    if unknown := settings.keys() - {field.name for field in fields(Settings)}:
        raise TypeError(f"replay.run() got an unexpected keyword argument {min(unknown)!r}")
    if isinstance(settings.get("constraint"), Mapping):
        settings["constraint"] = Constraint(settings["constraint"])
    engine = engine or Engine()
    name = os.fspath(tokenizer) if tokenizer else engine.tokenizer
    engine = replace(engine, model=model or engine.model, tokenizer=name)
    checked = Settings(**settings)
    result = Replay(read(trace), checked, engine, url, note).run(out, resume)
    if not result.summary["finished"]:
        raise TraceError(f"{result.summary['stopped']} Finish {result.path} with resume=True.")
    if checked.strict and unexplained(result):
        raise TraceError(f"Real and sent token counts differ for no known reason; see {result.path}.")
    return result


def unexplained(run: Run) -> bool:
    return any(requests_with(run.summary["counts"], side, UNEXPLAINED) for side in ("input", "output"))


class Replay:
    """`show` prints the plan."""

    def __init__(
        self, trace: Trace, settings: Settings, engine: Engine, url: str | None, show: Callable[[str], None]
    ) -> None:
        self._trace, self._settings, self._engine, self._url, self._show = trace, settings, engine, url, show
        offline = engine.kind == "offline"
        if settings.speed is not None and (offline or not trace.timed):
            lack = "--engine offline runs in batches" if offline else f"{trace.name} has no times"
            raise TraceError(f"--speed needs a clock, and {lack}. Use --concurrency.")
        default = OFFLINE_BATCH if offline else None if trace.timed else UNTIMED_CONCURRENCY
        self._concurrency = settings.concurrency or default

    def dry_run(self) -> dict[str, Any]:
        """Print the plan and give its totals. Nothing is started, sent or written."""
        with ExitStack() as stack:
            target = Target(self._engine, self._url, self._trace.block_size, planning=True)
            prompts, workload = self._prepare(target, stack, keep=False)
            return self._plan(target, workload, prompts).facts

    def run(self, out: str | os.PathLike[str] | None, resume: bool) -> Run:
        """A run that its server cut short comes back unfinished. After Ctrl-C the folder is written too."""
        path, header = folder.claim(out, resume)
        fixed, engine = self._fixed_settings(), self._engine
        if header is not None:
            check_settings(header, header["settings"] | fixed, path / folder.JOURNAL)
            if finished := self._finished(path):
                return finished
            if self._url is None:  # "as long as the cache holds" follows the memory that is free today
                engine = replace(engine, max_model_len=engine.max_model_len or header["settings"]["context"])
        elif resume:
            note(f"{path} holds no run to resume, so one starts.")

        with ExitStack() as stack, ExitStack() as running:
            target = Target(engine, self._url, self._trace.block_size)
            prompts, workload = self._prepare(target, stack, keep=True)
            plan = self._plan(target, workload, prompts)
            running.enter_context(target.started(path / folder.LOG))
            if target.context != plan.facts["context"]:
                note("The engine has settled its context length, so the plan is made again.")
                plan = self._plan(target, workload, prompts)
            fixed |= {"served_model": target.model, "context": target.context, "tokens": prompts.checksum()}
            # A Trace that was put together by hand has no fingerprint.
            fixed["totals"] = [
                plan.facts[key] for key in ("rows", "input_tokens", "output_tokens", "traced_s")
            ]
            if prompts.tokenizer.problem:
                note(prompts.tokenizer.problem)
            salt = None if self._settings.shared_cache else secrets.token_hex(16)
            journal = stack.enter_context(Journal(path / folder.JOURNAL, fixed, {"cache_salt": salt}))
            if journal.resumed and header is None:
                raise folder.taken(path)
            try:
                self._send(plan, prompts, target, journal)
            except KeyboardInterrupt:
                running.close()
                note(f"Writing the results so far to {path}. {folder.how_to_finish(path)}")
                self._store(plan, prompts, journal)
                raise
            running.close()
            return self._store(plan, prompts, journal)

    def _fixed_settings(self) -> dict[str, Any]:
        """What a resumed run must have in common with its start. A server's address may change."""
        settings = {key: value for key, value in self._settings.stored().items() if key not in JUDGING}
        engine = {f"engine.{key}": value for key, value in self._engine_settings().items()}
        return {"trace": self._trace.fingerprint, **settings, **engine}

    def _engine_settings(self) -> dict[str, Any]:
        command, arguments = self._engine.vllm_command, self._engine.vllm_args
        return asdict(self._engine) | {
            "vllm_command": command and without_secrets(command),
            "vllm_args": list(map(without_secrets, arguments)),
        }

    def _finished(self, path: Path) -> Run | None:
        if not all((path / name).is_file() for name in (folder.SUMMARY, folder.REQUESTS)):
            return None
        stored = folder.load(path)
        if not stored.summary["finished"]:
            return None
        note(f"{path} is already finished, so nothing is sent.")
        if self._settings.goodput not in (None, stored.summary["settings"]["goodput"]):
            note("--goodput has no effect on a finished run. Its requests.parquet has each request's times.")
        if not (path / folder.REPORT).is_file():
            _write_report(stored)
        return stored

    def _prepare(self, target: Target, stack: ExitStack, keep: bool) -> tuple[Prompts, Workload]:
        prompts = Prompts(
            self._settings,
            self._trace.block_size,
            target.tokenizer,
            trust_remote_code=self._engine.trust_remote_code,
            vocab_size=target.info.vocab_size if target.info else None,
        )
        choice = choose(self._trace, self._settings)
        return prompts, stack.enter_context(Workload(self._trace, choice, prompts.inspect, keep))

    def _plan(self, target: Target, workload: Workload, prompts: Prompts) -> Plan:
        overhead = 0 if workload.lengths["own_prompt"].all() else prompts.overhead
        plan = make_plan(workload, self._settings, self._concurrency, target.context, overhead)
        self._show(plan_text(self._trace, plan.facts, self._settings, target))
        return plan

    def _send(self, plan: Plan, prompts: Prompts, target: Target, journal: Journal) -> None:
        wanted, first_part = plan.to_send(), True
        if journal.resumed:
            history = History(journal.path, len(wanted))
            wanted &= ~history.settled
            first_part = not history.parts
            del history
            note(f"Resuming: {wanted.sum():,} of {plan.facts['requests']:,} requests are left.")
        if not wanted.any():
            return
        # Earlier totals would not be this journal's any more.
        for name in (folder.SUMMARY, folder.REQUESTS, folder.REPORT):
            journal.path.with_name(name).unlink(missing_ok=True)
        salt = journal.notes["cache_salt"]
        known = self._url is None or (first_part and salt is not None)
        journal.append(Start(datetime.now(UTC).isoformat(timespec="seconds"), target.facts(), known))
        common = {"model": target.model} | ({"cache_salt": salt} if salt else {})
        target.take(Sender(plan, wanted, prompts, self._settings, common, journal))

    def _store(self, plan: Plan, prompts: Prompts, journal: Journal) -> Run:
        path, trace = journal.path.parent, self._trace
        history = History(journal.path, len(plan.columns))
        if not history.parts:
            raise KeyboardInterrupt  # it came before the first request
        finished = bool(history.settled[plan.to_send()].all())
        last = history.parts[-1]
        results = Results(plan, prompts, history)
        results.write(path / folder.REQUESTS)
        summary = {
            "format_version": FORMAT_VERSION,
            "finished": finished,
            "stopped": None if finished else (last.end and last.end.stopped) or INTERRUPTED,
            "started_at": history.parts[0].start.started_at,
            "trace": {
                **{key: getattr(trace, key) for key in ("name", "format", "synthetic", "block_size")},
                "selection": list(trace.selection),
                "fingerprint": trace.fingerprint,
            },
            "settings": self._settings.stored()
            | {key: plan.facts[key] for key in ("speed", "concurrency")}
            | {"cache_salt": journal.notes["cache_salt"], "engine": self._engine_settings()},
            "server": last.start.server,
            "plan": plan.facts,
            **measure(path / folder.REQUESTS, results, history, self._settings),
        }
        summary["notes"] = notes(summary, history, results.predictor)
        if prompts.tokenizer.problem:
            summary["notes"].append(prompts.tokenizer.problem)
        stored = folder.save_summary(path, summary)
        _write_report(stored)
        return stored


def _write_report(run: Run) -> None:
    from replay.report.page import write_report  # it brings matplotlib

    write_report(run)
