"""Send the probe to a server. Each scene is an ordinary replay, and leaves a run folder."""

from __future__ import annotations

import io
import math
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import polars as pl

from replay.backends.engine import Engine
from replay.backends.target import Target
from replay.planning.settings import Settings
from replay.runner import Replay
from replay.store.folder import LOG, Run, save_summary, summary_of
from replay.store.summary import ServerFacts
from traceio.common.display import note
from traceio.common.errors import TraceError
from tracesim.calibration.probe import Pace, Scene, probe
from tracesim.calibration.runs import refuse_unmodelled, with_stated

_BLOCK_SIZE = 16
_TIMEOUT_S = 300


def send_probe(
    engine: Engine,
    url: str | None,
    stated: dict[str, int],
    hardware: str | None,
    seconds: float,
    folder: Path,
) -> list[Run]:
    """`stated` holds the limits that the user gave."""
    if engine.kind == "offline":
        raise TraceError("--engine offline gives no times of single tokens. Calibrate a server.")
    target = Target(engine, url, _BLOCK_SIZE)
    folder.mkdir(parents=True, exist_ok=True)
    with target.started(folder / LOG):
        note("\n".join(target.describe()))
        server = with_stated(target.facts(), stated, "The server")
        server.hardware = hardware or server.hardware
        refuse_unmodelled(server, "The server")
        if not (server.block_size and server.num_blocks):
            raise TraceError(
                "The server does not publish vLLM's cache settings in /metrics. Probe vLLM itself."
            )
        cache_tokens = (server.num_blocks - 1) * server.block_size
        context = min(target.context or cache_tokens, cache_tokens)
        client = Engine(
            model=target.model,
            tokenizer=target.tokenizer,
            dummy_weights=server.dummy_weights,
            trust_remote_code=target.trusts_tokenizer,
        )
        runs: list[Run] = []

        def send(scene: Scene) -> pl.DataFrame:
            note(f"Probing: {scene.name}, {len(scene.rows):,} requests.")
            if scene.fitted:
                runs.append(_replay(scene, client, target.url, folder / scene.name))
                return runs[-1].requests
            with TemporaryDirectory() as aside:
                return _replay(scene, client, target.url, Path(aside)).requests

        pace = Pace(server.block_size, cache_tokens, context)
        server = msgspec.structs.replace(server, max_num_seqs=probe(pace, server.max_num_seqs, seconds, send))
    return [_with_facts(run, server) for run in runs]


def _replay(scene: Scene, client: Engine, url: str | None, out: Path) -> Run:
    settings = Settings(all=True, max_gap=math.inf, timeout=_TIMEOUT_S)
    if scene.one_at_a_time:
        settings = replace(settings, concurrency=1)
    with redirect_stderr(io.StringIO()):  # a scene queues on purpose, so a replay's advice does not apply
        run = Replay(scene.trace(), settings, client, url, show=lambda plan: None).run(out, False, page=False)
    summary = summary_of(run)
    refuse_unmodelled(summary.server, "The server")
    if summary.requests.ok < len(scene.rows):
        why = summary.stopped or run.requests["error"].drop_nulls().first()
        raise TraceError(
            f"Only {summary.requests.ok:,} of the probe's {len(scene.rows):,} requests worked: {why!s}"
        )
    if summary.metrics and summary.metrics.input_tokens.agrees is False:
        raise TraceError("The server counted other requests than the probe's. Probe it while it is idle.")
    return run


def _with_facts(run: Run, server: ServerFacts) -> Run:
    """A replay sees only the server's address, so a kept folder is told what else is known."""
    return save_summary(run.path, msgspec.structs.replace(summary_of(run), server=server))
