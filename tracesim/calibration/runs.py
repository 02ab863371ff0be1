"""From run folders to recordings: which runs can be learnt from, and what they say of their server."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import polars as pl

from replay.backends.arguments import read_arguments
from replay.store.folder import Run, summary_of
from replay.store.summary import ServerFacts, Summary
from traceio.common.errors import TraceError
from traceio.common.words import plural
from tracesim.calibration.observed import TIMES, Recording, most_at_once
from tracesim.profile import ServerLimits, flag_of

MOST_RUNS = 40
# vLLM's defaults on an H100. They are the first guess at a limit that is not known.
USUAL: dict[str, Any] = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "async_scheduling": True}

_WORK = 2_500_000  # in all runs together: output tokens, prompt blocks, and `_REQUEST_WORK` for each request
_REQUEST_WORK = 300
_MOST_FAILED = 0.05
_OF_SERVER = {"kv_blocks": "num_blocks"} | {name: name for name in USUAL}


@dataclass
class Evidence:
    """`unknown` names, for each recording, the limits that are only a guess."""

    servers: list[ServerFacts] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    unknown: list[set[str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def gather(runs: Sequence[Run], stated: Mapping[str, Any]) -> Evidence:
    """`stated` holds the limits that the user gave, for the runs that do not record them."""
    if len(runs) > MOST_RUNS:
        raise TraceError(f"A fit takes at most {MOST_RUNS} runs, not {len(runs):,}. Choose the most varied.")
    evidence, summaries = Evidence(), [summary_of(run) for run in runs]
    for run, summary in zip(runs, summaries, strict=True):
        for reason in _faults(summary):
            raise TraceError(f"{run.path} cannot be calibrated from: {reason}")
    _check_one_server(runs, summaries)
    tables = [_rows(run, summary, evidence.warnings) for run, summary in zip(runs, summaries, strict=True)]
    share = _share_of_work([int(rows["work"][-1]) for rows in tables])
    for run, summary, rows in zip(runs, summaries, tables, strict=True):
        limits, unknown = _limits(run, summary, stated, rows)
        if rows["work"][-1] > share:
            rows = _beginning(rows, share)
            evidence.warnings.append(f"The fit took the first {len(rows):,} requests of {run.path.name}.")
        evidence.servers.append(summary.server)
        evidence.recordings.append(Recording.of(run.path.name, limits, summary.plan.concurrency, rows))
        evidence.unknown.append(unknown)
    if not all(sum(len(one.times[which]) for one in evidence.recordings) for which in (0, 1)):
        raise TraceError("No request has both a TTFT and a TPOT. Replay outputs of several tokens, streamed.")
    return evidence


def with_stated(server: ServerFacts, stated: Mapping[str, Any], name: str) -> ServerFacts:
    for limit, given in stated.items():
        if (known := getattr(server, _OF_SERVER[limit])) not in (None, given):
            raise TraceError(f"{name} has {limit} {known}, not {given}. Leave {flag_of(limit)} out.")
    return msgspec.structs.replace(server, **{_OF_SERVER[limit]: value for limit, value in stated.items()})


def gpus_of(servers: Sequence[ServerFacts], stated: int | None) -> int | None:
    """The cards of a replica. Only a server that we started says how many it spans."""
    known = {
        math.prod(options.value(name) or 1 for name in ("-tp", "-pp", "-pcp"))
        for options in (read_arguments(server.flags) for server in servers if server.flags is not None)
        if not options.value("config")
    }
    if len(known) > 1:
        sizes = " and ".join(map(str, sorted(known)))
        raise TraceError(f"A profile is of one server, but the runs had {sizes} GPUs. Calibrate them apart.")
    if known and stated not in (None, *known):
        raise TraceError(
            f"The server had {plural(min(known), 'GPU')}, not {stated}. Leave --gpus-per-replica out."
        )
    return min(known, default=stated)


def refuse_unmodelled(server: ServerFacts, name: str) -> None:
    if server.features:
        raise TraceError(f"{name} has {' and '.join(server.features)}, which the simulator does not model.")


def _faults(summary: Summary) -> Iterator[str]:
    requests = summary.requests
    if summary.simulated:
        yield "it is simulated. Give runs on a real server."
    if summary.replicas:
        yield f"it ran on {len(summary.replicas):,} replicas, and a profile is of one. Replay on one of them."
    if not summary.ttft_ms.count:
        yield "none of its requests has a TTFT. Give a run that was streamed from a server."
    if not summary.finished:
        yield "it is unfinished. Replay again, in one go."
    if requests.failed > _MOST_FAILED * (requests.ok + requests.failed):
        yield f"{requests.failed:,} requests failed, and their load on the server is unknown. Replay again."
    if not summary.server.block_size:
        yield "its server did not publish vLLM's cache settings in /metrics. Replay on vLLM itself."


def _check_one_server(runs: Sequence[Run], summaries: Sequence[Summary]) -> None:
    for run, summary in zip(runs, summaries, strict=True):
        refuse_unmodelled(summary.server, f"The server of {run.path}")
    for name in ("model", "hardware", "version", "block_size"):
        found = {getattr(summary.server, name): run for run, summary in zip(runs, summaries, strict=True)}
        found.pop(None, None)
        if len(found) > 1:
            which = " and ".join(f"{run.path} has {value!r}" for value, run in found.items())
            raise TraceError(f"A profile is of one server, but as {name}, {which}. Calibrate them apart.")


def _rows(run: Run, summary: Summary, warnings: list[str]) -> pl.DataFrame:
    """The successful requests in the order sent, with the work up to each."""
    rows = run.requests.filter(status="ok").sort("sent_s", maintain_order=True)
    if rows["part"].max():
        raise TraceError(f"{run.path} was resumed, so its load has gaps. Replay again, in one go.")
    shares = summary.plan.without_block_ids < summary.plan.requests and summary.server.prefix_caching
    rows = rows.select(
        "sent_s",
        *TIMES,
        "max_gap_ms",
        real_input=pl.coalesce("real_input", "sent_input"),
        real_output="real_output",
        real_cached=pl.coalesce("real_cached", "predicted_cached", None if shares else 0),
    )
    for name in ("real_input", "real_output", "real_cached"):
        if missing := rows[name].null_count():
            raise TraceError(
                f"{run.path}: {name} is unknown for {plural(missing, 'request')}. "
                "Start vLLM with --enable-prompt-tokens-details, and replay again."
            )
    if failed := summary.requests.failed:
        warnings.append(f"The fit left out {plural(failed, 'failed request')} of {run.path.name}.")
    work = pl.col("real_output") + pl.col("real_input") // (summary.server.block_size or 1) + _REQUEST_WORK
    return rows.filter(pl.col("real_output") > 0).with_columns(work=work.cum_sum())


def _share_of_work(works: list[int]) -> float:
    """The most that one run may have. What small runs leave goes to the others."""
    left = _WORK
    for place, work in enumerate(sorted(works)):
        if work * (len(works) - place) > left:
            return left / (len(works) - place)
        left -= work
    return np.inf


def _beginning(rows: pl.DataFrame, work: float) -> pl.DataFrame:
    """The first requests. One that met a later request stays as load, and its times do not count."""
    count = min(max(int((rows["work"] <= work).sum()), 2), len(rows) - 1)
    sent, cut_s = pl.col("sent_s"), rows["sent_s"][count]
    began, ended = (sent + pl.col(name) / 1000 <= cut_s for name in ("ttft_ms", "latency_ms"))
    return rows.head(max(count, 1)).with_columns(
        pl.when(began).then("ttft_ms"), pl.when(ended).then(pl.col("tpot_ms", "latency_ms", "max_gap_ms"))
    )


def _limits(
    run: Run, summary: Summary, stated: Mapping[str, Any], rows: pl.DataFrame
) -> tuple[ServerLimits, set[str]]:
    server = with_stated(summary.server, stated, f"The server of {run.path}")
    known: dict[str, Any] = {}
    for name, key in _OF_SERVER.items():
        if (value := getattr(server, key)) is not None:
            known[name] = value
    if "kv_blocks" not in known:
        raise TraceError(f"{run.path} does not record the size of its server's cache. Give --kv-blocks.")
    longest, peak = int((rows["real_input"] + rows["real_output"]).to_numpy().max()), most_at_once(rows)
    assert server.block_size
    if longest > (known["kv_blocks"] - 1) * server.block_size:
        raise TraceError(f"{run.path} served {longest:,} tokens at once, so --kv-blocks is too low.")
    if peak > 1.25 * known.get("max_num_seqs", peak) + 1:  # the client sees ends and beginnings a little late
        raise TraceError(f"{run.path} had {peak:,} requests decoding at once, so --max-num-seqs is too low.")
    at_least: dict[str, Any] = {"max_num_seqs": max(peak, USUAL["max_num_seqs"])}
    limits = ServerLimits(
        block_size=server.block_size,
        max_model_len=server.max_model_len or longest,
        prefix_caching=server.prefix_caching is not False,
        cuda_graphs="--enforce-eager" not in (server.flags or ()),
        **(USUAL | at_least | known),
    )
    return limits, USUAL.keys() - known.keys()
