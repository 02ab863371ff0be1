"""What a reader must know before trusting a sweep's curves."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import polars as pl

from replay.planning.choose import OVER_CONTEXT
from replay.store.folder import Run, scan, summary_of
from replay.store.summary import Summary
from traceio.common.words import plural
from tracesim.slo import Slo
from tracesim.sweeping.curves import LoadCurve, Results
from tracesim.sweeping.loads import name_of

_SERVER = ("model", "version", "max_model_len", "num_blocks", "prefix_caching", "max_num_seqs")
_LONG_PROMPT = 128  # tokens; a shorter one may hold no full block
_WARM_SHARE = 0.75
_SHORT_RUN = 10  # in median latencies
_ROUNDS = 3  # times that a concurrency must be filled, for the start and the drain not to decide
_FIGURE = re.compile(r"\d[\d,.]*( \w+)?")  # with its unit


def cautions(results: Results, runs: Mapping[str, Run], slo: Slo | None) -> Iterator[str]:
    """`runs` are by their folders, as the points name them."""
    summaries = {name: summary_of(run) for name, run in runs.items()}
    real = {name: summary for name, summary in summaries.items() if not summary.simulated}
    if not results.finished:
        yield f"{results.stopped} The sweep is partial; add --resume to the same command to finish it."
    if warm := [name for name in real if _was_warm(runs[name], real[name])]:
        yield (
            f"{_some(warm)}: every long prompt was mostly cached, so the cache was not cold. The server "
            "seems to ignore cache_salt. Its TTFT is too low, and the limit too high."
        )
    for fact in _SERVER:
        if len(seen := {str(getattr(summary.server, fact)) for summary in real.values()}) > 1:
            yield f"The server changed during the sweep: its {fact} was {' and '.join(sorted(seen))}."
    if real and results.repeats == 1:
        yield "Each load ran once, so there are no intervals. --repeats 3 shows the noise."
    for curve in results.curves:
        yield from _on_limit(results.swept, curve, summaries)
    yield from _on_rows(results.swept, next(iter(summaries.values())), slo)
    yield from _of_runs(summaries)


def _was_warm(run: Run, summary: Summary) -> bool:
    """On a cold cache, some request has to be the first."""
    if summary.cache.real_hit_rate is None:
        return False
    long = scan(run).filter(pl.col("status") == "ok", pl.col("real_input") >= _LONG_PROMPT)
    least = long.select((pl.col("real_cached") / pl.col("real_input")).min()).collect().item()
    return (least or 0) > _WARM_SHARE


def _overloaded(summary: Summary) -> bool:
    verdict = summary.simulation or summary.backlog
    return bool(verdict and verdict.overloaded)


def _on_limit(swept: str, curve: LoadCurve, summaries: Mapping[str, Summary]) -> Iterator[str]:
    if (highest := curve.highest_met) is None:
        return
    odd = [point for point in curve.points if point.meets != (point.load <= highest)]
    for point in odd:
        yield (
            f"On the {curve.kind} curve, {name_of(swept, point.load)} {'meets' if point.meets else 'misses'} "
            f"the targets although a {'lower load misses' if point.meets else 'higher load meets'} them, so "
            "the limit is not sharp. More rows or --repeats may settle it."
        )
    at_top = [summaries[name] for name in curve.at(highest).runs]
    top = at_top[0]
    arrivals_s, latency_ms = top.plan.duration_s, top.latency_ms.p50
    if any(map(_overloaded, at_top)):
        yield (
            f"The {curve.kind} fleet is overloaded at {name_of(swept, highest)}. It meets the targets only "
            "because the trace ends, or because they ignore the queue."
        )
    elif (going := top.plan.concurrency) and (sent := _senders(top)) < _ROUNDS * going:
        yield (
            f"On the {curve.kind} curve, {name_of(swept, highest)} has only {sent:,} to send in all, so that "
            "load is barely reached. A longer trace may miss the targets there."
        )
    elif arrivals_s and latency_ms and arrivals_s < _SHORT_RUN * latency_ms / 1000:
        yield (
            f"On the {curve.kind} curve, the arrivals at {name_of(swept, highest)} last less than "
            f"{_SHORT_RUN} median latencies. A queue has little time to grow, so a longer trace may miss "
            "the targets there."
        )


def _senders(summary: Summary) -> int:
    """What a concurrency counts: sessions where turns wait, and otherwise requests."""
    sessions = summary.plan.sessions
    return sessions.sessions if sessions and sessions.wait else summary.plan.requests


def _on_rows(swept: str, summary: Summary, slo: Slo | None) -> Iterator[str]:
    plan = summary.plan
    if slo and (long := plan.skipped.get(OVER_CONTEXT)):
        yield (
            f"Past the context length, and counted as misses at every load: {plural(long, 'request')}. The "
            "table's times leave them out. --over-context clip cuts them to fit."
        )
    for target in slo.targets if slo else ():
        if plan.requests < target.fewest:
            yield (
                f"A run has {plural(plan.requests, 'request')}, so its slowest decide {target.name}. That "
                f"target needs at least {target.fewest:,}."
            )
    if plan.sessions and plan.sessions.wait and swept != "concurrency":
        yield (
            "Turns wait for their replies, so a slow server is sent less. The offered load is that of the "
            "trace's own pace."
        )


def _of_runs(summaries: Mapping[str, Summary]) -> Iterator[str]:
    """The runs' own notes. Of those that differ only in their figures, the lowest load's stands for all."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name, summary in summaries.items():
        for text in summary.notes:
            if not text.startswith("The simulation: "):  # a simulated run has these itself
                alike[_FIGURE.sub("", text)][name] = text
    for texts in alike.values():
        text = next(iter(texts.values()))
        everywhere = len(texts) == len(summaries) and len({*texts.values()}) == 1
        yield text if everywhere else f"{_some(list(texts))}: {text}"


def _some(names: list[str]) -> str:
    return names[0] + (f" and {plural(len(names) - 1, 'other run')}" if names[1:] else "")
