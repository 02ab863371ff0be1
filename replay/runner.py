"""One replay from end to end: plan, start the engine, send, and write the run folder."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from replay.backends.backend import Backend
from replay.backends.delivery import Delivery
from replay.backends.engine import Engine, stored_engine
from replay.backends.fleet import Targets
from replay.planning.bodies import Prompts
from replay.planning.choose import choose
from replay.planning.fleet_notes import mapping_notes, routing_notes
from replay.planning.plan import Plan, concurrency_for, make_plan
from replay.planning.sessions import without_waits
from replay.planning.settings import JUDGING, Settings
from replay.planning.workload import Workload
from replay.prompts.constraints import Constraint
from replay.report.terminal import plan_text
from replay.results.audit import unexplained
from replay.results.facts import RunFacts, trace_facts
from replay.sending.routing import routing_of
from replay.sending.sender import INTERRUPTED, RequestMaker, Sender
from replay.store import folder
from replay.store.folder import Run, summary_of
from replay.store.journal import Journal, check_settings
from replay.store.records import End, History, Start
from replay.store.summary import PlanFacts
from replay.wire.client import STREAMING
from traceio.common.display import note
from traceio.common.errors import TraceError
from traceio.common.overwrite import refuse_source
from traceio.reading import read
from traceio.trace import Trace

OFFLINE_BATCH = 256
# The simulator is built on this package, so it is plugged in by name, and only for --profile.
_SIMULATOR = "tracesim.simulation.beside"


def run(
    trace: Any,
    *,
    url: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    model: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    engine: Engine | None = None,
    hardware: str | None = None,
    profile: Any = None,
    shared_ids: bool = False,
    replicas: int | None = None,
    router: str = "round-robin",
    headers: Mapping[str, str] | None = None,
    session_header: str | None = None,
    model_map: Mapping[str, str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Run:
    """Replay a `Trace`, or anything that `traceio.read` takes, and give the stored run.

    `url` is one server or a list of replicas. With none, vLLM is started as `engine` says, `replicas` times.
    `router` chooses among several. `model_map` leads from the trace's model names to served ones.
    `workers` processes share the sending, on this machine or on the Ray cluster at `ray`.
    `hardware` is a label that is stored with the run.
    With a `profile`, the run is simulated too, and its summary and report have the errors.
    `settings` are the command's options: `all`, `limit`,
    `speed`, `concurrency`, `turns`, `session_rate`, `max_gap`, `max_output`, `free_output`, `over_context`,
    `api`, `thinking`, `constraint` (such as `{"regex": "[0-9]+"}`), `timeout`, `warmup`, `shared_cache`,
    `goodput` (such as `{"ttft_ms": 500}`) and `strict`.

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
    delivery = Delivery(
        replicas=replicas,
        router=router,
        headers=headers or {},
        session_header=session_header,
        model_map=model_map or {},
        workers=workers,
        ray=ray,
    )
    replay = Replay(
        read(trace, shared_ids=shared_ids), checked, engine, url, note, hardware, profile, delivery
    )
    result = replay.run(out, resume)
    summary = summary_of(result)
    if not summary.finished:
        raise TraceError(f"{summary.stopped} Finish {result.path} with resume=True.")
    if checked.strict and unexplained(summary.counts):
        raise TraceError(f"Real and sent token counts differ for no known reason; see {result.path}.")
    return result


class Replay:
    """`show` prints the plan. With `tell`, notes and warnings go there, and the sending shows no progress."""

    def __init__(
        self,
        trace: Trace,
        settings: Settings,
        engine: Engine,
        url: str | Sequence[str] | None,
        show: Callable[[str], None],
        hardware: str | None = None,
        profile: Any = None,
        delivery: Delivery | None = None,
        tell: Callable[[str], None] | None = None,
    ) -> None:
        self._tell, self._note = tell, tell or note
        if hardware is not None and not (isinstance(hardware, str) and hardware.strip()):
            raise TraceError(f"--hardware must be a label such as '1 x H100', not {hardware!r}.")
        if profile is not None and engine.kind == "offline":
            raise TraceError("--profile predicts a server's times, and --engine offline measures none.")
        if engine.kind == "offline":
            settings = without_waits(trace, settings)
        self._hardware, self._delivery = hardware, delivery or Delivery()
        self._urls = [url] if isinstance(url, str) else list(url or ())
        self._replicas = len(self._urls) or self._delivery.replicas or 1
        self._beside = None
        if profile is not None:
            self._beside = import_module(_SIMULATOR).Beside(profile, self._replicas, self._delivery)
        self._trace, self._settings, self._engine, self._show = trace, settings, engine, show
        if engine.kind != "offline":
            self._concurrency = concurrency_for(trace, settings)
        elif settings.speed is None:
            self._concurrency = settings.concurrency or OFFLINE_BATCH
        else:
            raise TraceError(
                "--speed needs a clock, and --engine offline runs in batches. Use --concurrency."
            )

    def dry_run(self) -> PlanFacts:
        """Print the plan and give its totals. Nothing is started, sent or written."""
        fleet = Targets(self._engine, self._urls, self._delivery, self._trace.block_size)
        fleet.warn_of_foreign_key()
        try:
            fleet.reach()
        except TraceError as error:
            self._note(f"The plan is made without the server: {error}")
        with ExitStack() as stack:
            prompts, workload = self._prepare(fleet, stack, keep=False)
            return self._plan(fleet, workload, prompts).facts

    def run(self, out: str | os.PathLike[str] | None, resume: bool, page: bool = True) -> Run:
        """A run that its server cut short comes back unfinished. After Ctrl-C the folder is written too."""
        run, anew = self._replay(out, resume, page)
        if anew and page:  # only now, as the plan's memory is free
            _write_report(run)
        if self._beside is None or not summary_of(run).finished:
            return run
        return self._beside.add_to(run, self._trace, self._settings, self._engine)

    def _replay(self, out: str | os.PathLike[str] | None, resume: bool, page: bool) -> tuple[Run, bool]:
        """Also says whether the run was stored anew, which leaves it without its page."""
        path, header = folder.claim(out, resume)
        refuse_source(self._trace.files, *(path / name for name in folder.FILES))
        engine = self._engine
        # What a resumed run must have in common with its start. A server's address may change.
        fixed: dict[str, Any] = {"trace": self._trace.fingerprint}
        fixed |= {key: value for key, value in self._settings.stored().items() if key not in JUDGING}
        fixed |= {f"engine.{key}": value for key, value in stored_engine(engine).items()}
        fixed |= self._delivery.fixed()
        if header is not None:
            check_settings(header, header["settings"] | fixed, path / folder.JOURNAL)
            if finished := self._finished(path):
                return finished, False
            if not self._urls:  # "as long as the cache holds" follows the memory that is free today
                engine = replace(engine, max_model_len=engine.max_model_len or header["settings"]["context"])
        elif resume:
            self._note(f"{path} holds no run to resume, so one starts.")

        with ExitStack() as stack, ExitStack() as running:
            fleet = Targets(engine, self._urls, self._delivery, self._trace.block_size)
            fleet.warn_of_foreign_key()
            fleet.reach()
            sender = self._sender(running)
            prompts, workload = self._prepare(fleet, stack, keep=True)
            plan = self._plan(fleet, workload, prompts)
            backends = running.enter_context(fleet.started(path / folder.LOG))
            fleet.check()
            prompts.model, prompts.adapters = fleet.first.model, backends[0].info.adapters
            if self._beside:
                self._beside.check(*(target.facts() for target in fleet.targets))
            if fleet.context != plan.facts.context:
                self._note("The engine has settled its context length, so the plan is made again.")
                plan = self._plan(fleet, workload, prompts)
            workload.sessions = None
            fixed |= {
                "served_model": fleet.first.model,
                "context": fleet.context,
                "tokens": prompts.checksum(),
            }
            # A Trace that was put together by hand has no fingerprint.
            facts = plan.facts
            fixed["totals"] = [facts.rows, facts.input_tokens, facts.output_tokens, facts.traced_s]
            if prompts.tokenizer.problem:
                self._note(prompts.tokenizer.problem)
            salt = None if self._settings.shared_cache else secrets.token_hex(16)
            journal = stack.enter_context(Journal(path / folder.JOURNAL, fixed, {"cache_salt": salt}))
            if journal.resumed and header is None:
                raise folder.taken(path)
            try:
                self._send(sender, plan, prompts, fleet, backends, journal)
            except KeyboardInterrupt:
                running.close()
                self._note(f"Writing the results so far to {path}. {folder.how_to_finish(path)}")
                self._store(plan, prompts, journal, page)
                raise
            running.close()
            return self._store(plan, prompts, journal, page=False), True

    def _finished(self, path: Path) -> Run | None:
        if not all((path / name).is_file() for name in (folder.SUMMARY, folder.REQUESTS)):
            return None
        stored = folder.load(path)
        if not (summary := summary_of(stored)).finished or summary.resendable:
            return None
        self._note(f"{path} is already finished, so nothing is sent.")
        if self._settings.goodput not in (None, summary.goodput.limits if summary.goodput else {}):
            self._note("--goodput has no effect on a finished run. `compare --goodput` judges finished runs.")
        if not (path / folder.REPORT).is_file():
            _write_report(stored)
        return stored

    def _prepare(self, fleet: Targets, stack: ExitStack, keep: bool) -> tuple[Prompts, Workload]:
        fleet.check()
        target, size = fleet.first, self._trace.block_size or 1
        vocab_size = target.info.vocab_size if target.info else None
        prompts = Prompts(
            self._settings,
            size,
            target.tokenizer,
            target.trusts_tokenizer,
            vocab_size,
            self._delivery.model_map,
        )
        choice = choose(self._trace, self._settings)
        return prompts, stack.enter_context(Workload(self._trace, choice, prompts.inspect, keep))

    def _plan(self, fleet: Targets, workload: Workload, prompts: Prompts) -> Plan:
        overhead = 0 if workload.lengths["own_prompt"].all() else prompts.overhead
        plan = make_plan(workload, self._settings, self._concurrency, fleet.context, overhead)
        self._fleet_notes = [
            *mapping_notes(self._trace, plan, self._delivery.model_map, fleet.first.model),
            *routing_notes(plan, self._delivery.router, self._replicas, self._delivery.session_header),
        ]
        model = [*fleet.describe(), *self._delivery.describe(), *self._fleet_notes]
        key, in_process = fleet.describe_key(), fleet.first.in_process
        self._show(plan_text(self._trace, plan.facts, self._settings, model, in_process, key))
        return plan

    def _sender(self, running: ExitStack) -> Callable[..., Sender]:
        """Workers start here, so that they load while the plan is made."""
        if not self._delivery.has_workers:
            return Sender
        from replay.workers.crew import Crew
        from replay.workers.launch import launched

        return partial(Crew, channels=running.enter_context(launched(self._delivery, self._urls)))

    def _send(
        self,
        sender: Callable[..., Sender],
        plan: Plan,
        prompts: Prompts,
        fleet: Targets,
        backends: Sequence[Backend],
        journal: Journal,
    ) -> None:
        history = History(journal.path, len(plan.columns))
        wanted = plan.to_send() & (~history.settled | history.lost)
        first_part = all(part.sent_nothing for part in history.parts)
        del history
        if journal.resumed:
            self._note(f"Resuming: {wanted.sum():,} of {plan.facts.requests:,} requests are left.")
        if not wanted.any():
            return
        # Earlier totals would not be this journal's any more.
        for name in folder.RESULTS:
            journal.path.with_name(name).unlink(missing_ok=True)
        salt = journal.notes["cache_salt"]
        known = not self._urls or (first_part and salt is not None)
        first, *others = (target.facts() for target in fleet.targets)
        first.hardware = self._hardware or first.hardware
        journal.append(Start(datetime.now(UTC).isoformat(timespec="seconds"), first, known, others))
        common = ({"cache_salt": salt} if salt else {}) | STREAMING
        builder = RequestMaker(prompts, common, backends, self._delivery.session_header)
        infos = [backend.info for backend in backends]
        with routing_of(self._delivery.router, infos, plan, prompts, wanted) as routing:
            sender(plan, wanted, builder, self._settings, journal, routing, self._tell).run()

    def _store(self, plan: Plan, prompts: Prompts, journal: Journal, page: bool) -> Run:
        # Loaded only now, so that the first request does not wait for them.
        from replay.results.journalled import Journalled
        from replay.writing import write_run

        history = History(journal.path, len(plan.columns))
        if not history.parts:
            raise KeyboardInterrupt  # it came before the first request
        finished = bool(history.settled[plan.to_send()].all())
        if finished and history.lost.any() and history.stopped not in (None, INTERRUPTED):
            self._note(f"{history.stopped} Some failed requests were not sent again.")
        ends = [part.end or End() for part in history.parts]
        rows = Journalled(plan, prompts, history)
        facts = RunFacts(
            trace=trace_facts(self._trace),
            plan=plan.facts,
            server=rows.server(),
            started_at=history.parts[0].start.started_at,
            duration_s=sum(part.duration_s for part in history.parts),
            settings=self._settings,
            engine=self._engine,
            delivery=self._delivery,
            replicas=rows.replicas(),
            cache_salt=journal.notes["cache_salt"],
            trace_offset=plan.trace_offset(),
            stopped=None if finished else history.stopped or INTERRUPTED,
            ends=ends,
            resendable=int(history.lost.sum()),
            prediction=rows.predictor.prediction,
            notes=chain(rows.notes(), self._fleet_notes, filter(None, [prompts.tokenizer.problem])),
        )
        return write_run(journal.path.parent, rows.batches(), facts, page)


def _write_report(run: Run) -> None:
    from replay.writing import write_report

    write_report(run)
