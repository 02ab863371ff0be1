"""What a reader wants first of a run: whether it kept up, its main figures, and the checks that it passed."""

from collections.abc import Iterator

from replay.results.audit import TRACE_OFFSET
from replay.results.errors import TIMES
from replay.results.notes import BEHIND, is_late
from replay.store.summary import CacheTotals, Side, Summary
from traceio.common.words import number, percent, plural, time_of

_FEWEST = 10  # requests, to tell whether a queue grows
_HELD_BACK_MS = 1000  # of lag at p99: the backlog was then in the client


def pace(summary: Summary) -> str | None:
    """Whether it kept up, in a word or two. None where the run cannot tell."""
    if not summary.requests.ok or summary.plan.concurrency:
        return None
    if not (found := summary.simulation or summary.backlog):  # earlier releases stored only a note
        return "no" if any(text.startswith(BEHIND) for text in summary.notes) else None
    if found.overloaded or found.backlog_share:
        return "no" if found.overloaded else "not always"
    if "timeout" in summary.failures:
        return "not always"
    whole_load = not (_held_back_ms(summary) or _lost_a_worker(summary))
    return "yes" if summary.requests.ok >= _FEWEST and whole_load else None


def _lost_a_worker(summary: Summary) -> bool:
    return any(one.silent_ms for one in summary.workers)


def _held_back_ms(summary: Summary) -> float:
    lag_ms = summary.lag_ms.p99 or 0
    return lag_ms if lag_ms > _HELD_BACK_MS else 0


def verdict(summary: Summary) -> str:
    requests, kept, found = summary.requests, pace(summary), summary.simulation or summary.backlog
    if not requests.ok:
        text = "NO request succeeded"
    elif kept == "no" and not found:
        text = "fell behind the trace"
    elif kept == "no":
        text = "OVERLOADED: the queue keeps growing, so these times grow with the trace's length"
    elif kept == "not always":
        share = found.backlog_share if found else 0
        why = f"{percent(share)} of requests joined a backlog" if share else "requests timed out"
        text = f"fell behind at times: {why}"
    elif kept:
        text = "no backlog built up" if requests.failed else "kept up: no backlog built up"
    elif summary.plan.concurrency:
        text = f"ran {summary.plan.concurrency:,} at a time, with no clock to keep up with"
    elif _lost_a_worker(summary):
        text = "a WORKER fell silent, so the server did not get the trace's load"
    elif lag_ms := _held_back_ms(summary):
        text = (
            f"the CLIENT fell behind, by {time_of(lag_ms)} at p99, so the server did not get the trace's load"
        )
    else:
        text = "too few requests to tell if it keeps up" if found else "whether it kept up was not measured"
    if requests.failed:
        text += f"; {requests.failed:,} of {plural(requests.ok + requests.failed, 'request')} FAILED"
    return text if summary.finished else f"UNFINISHED; so far {text}"


def verdict_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "Verdict", verdict(summary)
    for name, times in (("TTFT", summary.ttft_ms), ("TPOT", summary.tpot_ms)):
        if times.p50 is not None and times.p99 is not None:
            yield name, f"p50 {time_of(times.p50)}, p99 {time_of(times.p99)}"
    yield "Goodput", _goodput(summary)
    if simulation := summary.simulation:
        offload = simulation.offload
        loaded = f", with {offload.loaded_tokens:,} tokens from the CPU tier (unchecked)" if offload else ""
        yield "Cache", f"hit rate {summary.cache.predicted_hit_rate:.2%}{loaded}"
        yield "Preempted", plural(simulation.preemptions, "time")
    else:
        yield from _cache(summary.cache)
    if summary.metrics and summary.metrics.preemptions is not None:
        yield "Preempted", f"{plural(summary.metrics.preemptions, 'time')}, by the server's counter"
    yield "Hardware", _hardware(summary)


def _goodput(summary: Summary) -> str:
    if not (goodput := summary.goodput):
        return "not judged; give limits, as in --goodput ttft=2s"
    limits = " and ".join(f"{TIMES[name]} <= {time_of(limit)}" for name, limit in goodput.limits.items())
    if goodput.requests_per_s is None:
        return f"unknown for {limits}"
    least = "at least " if goodput.unmeasured else ""
    share = f"{goodput.share:.1%}"
    if skipped := summary.requests.skipped:
        share += f" of those sent, with {plural(skipped, 'row')} skipped"
    return f"{least}{number(goodput.requests_per_s)} requests a second ({share}) met {limits}"


def _hardware(summary: Summary) -> str:
    server, simulation = summary.server, summary.simulation
    replicas = simulation.replicas if simulation else len(summary.replicas)
    text = f"{server.model} on {server.hardware or 'unknown hardware (--hardware names it)'}"
    text += f", {replicas:,} replicas" if replicas > 1 else ""
    return f"{text}, simulated" if simulation else text


def _cache(cache: CacheTotals) -> Iterator[tuple[str, str]]:
    rates = {"predicted": cache.predicted_hit_rate, "real": cache.real_hit_rate}
    if cache.compared and rates["predicted"] is None:
        predicted = f"{plural(cache.compared, 'request')} predicted"
        gap = f"{cache.matched:,} exact ({cache.gap_points:+.2f} points)"
        yield "Cache", f"hit rate real {rates['real']:.2%}; only {predicted}, {gap}"
    elif any(rate is not None for rate in rates.values()):
        text = ", ".join(
            f"{name} {'unknown' if one is None else f'{one:.2%}'}" for name, one in rates.items()
        )
        if cache.compared:
            text += f" ({cache.gap_points:+.2f} points); "
            text += f"{cache.matched:,} of {plural(cache.compared, 'request')} exact"
        yield "Cache", f"hit rate {text}"


def counts_agree(summary: Summary) -> bool:
    """Every count is known and equal: the server's, ours and the trace's."""
    return all(found.matched == summary.requests.ok for *_, found in summary.counts.each())


def differs(side: Side) -> bool:
    """By more than the trace's constant offset, which a figure adds nothing to."""
    real, sent = side.real_vs_sent, side.sent_vs_reported
    return real.matched < real.compared or any(one.cause != TRACE_OFFSET for one in sent.causes)


def passed(summary: Summary) -> list[str]:
    """The checks that found nothing."""
    if summary.simulated or not (ok := summary.requests.ok):
        return []
    as_sent = summary.counts.input.real_vs_sent.matched == summary.counts.output.real_vs_sent.matched == ok
    counts = f"real = sent = reported in {ok:,} of {ok:,}" if counts_agree(summary) else "real = sent"
    checks = {
        f"token counts ({counts})": as_sent,
        "cached tokens as predicted": summary.cache.matched == ok,
        "the server's /metrics totals": summary.metrics and summary.metrics.agrees,
        "requests sent on time": summary.lag_ms.count
        and not (is_late(summary.lag_ms) or _lost_a_worker(summary)),
    }
    return [name for name, held in checks.items() if held]
