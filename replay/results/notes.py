"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterator, Sequence

from replay.planning.choose import OVER_CONTEXT
from replay.planning.turns import session_notes
from replay.results.audit import NO_USAGE, STOPPED_EARLY, unexplained
from replay.results.facts import Prediction, RunFacts
from replay.sending.watch import STALL_S
from replay.store.records import End
from replay.store.summary import Goodput, Spread, Summary
from replay.wire.published import CONNECTORS, Feature
from traceio.common.words import derivation, plural

SYNTHETIC = "The trace is synthetic, so these figures describe no real traffic."
BEHIND = "The server fell behind the trace"
DUMMY_WEIGHTS = "The weights are dummy: counts, caching and timing are real, the text is not."

_LATE_MS = 10
_UNSURE_MS = 2
_BUSY_SHARE = 0.9
_EMPTY_SHARE = 0.02
_EXCESS_POINTS = 1


def notes(summary: Summary, facts: RunFacts) -> list[str]:
    if summary.simulated:  # its maker's notes lead, as they say so
        return [*facts.notes, *_origin(summary, 0), *_workload(summary, facts.settings.max_output)]
    return [
        *_origin(summary, len(facts.ends)),
        *_workload(summary, facts.settings.max_output),
        *_load(summary, facts.ends),
        *_counts(summary),
        *_totals(summary),
        *_cache(summary, facts.prediction),
        *facts.notes,
    ]


def _origin(summary: Summary, parts: int) -> Iterator[str]:
    if summary.trace.synthetic:
        yield SYNTHETIC
    if summary.trace.derived:
        yield derivation(summary.trace.derived)
    if summary.server.dummy_weights and not summary.simulated:
        yield DUMMY_WEIGHTS
    if not summary.finished:
        yield f"{summary.stopped} These figures are partial; add --resume to the same command to finish."
    if summary.finished and summary.resendable:
        yield (
            f"{plural(summary.resendable, 'request')} failed as the server or the connection went away. "
            "Add --resume to the same command, with this folder as --out, to send them again."
        )
    if parts > 1:
        yield (
            f"The run was made in {parts} parts, so its rates and timings are not those of an "
            "unbroken run. Each part began on an idle server and without the requests already done, and a "
            "request that was sent again may have found its own prompt in the cache."
        )


def _workload(summary: Summary, max_output: int | None) -> Iterator[str]:
    """The plan says these too, but a report or a comparison is read without it."""
    plan = summary.plan
    free = plan.requests - plan.forced
    cuts = {
        "skipped as past the context length": plan.skipped.get(OVER_CONTEXT),
        "clipped to the context length": plan.clipped,
        "capped by --max-output": plan.capped,
        "not forced, but limited by --max-output": free if max_output else 0,
    }
    if made := [f"{plural(count, 'row')} {how}" for how, count in cuts.items() if count]:
        yield f"The work is lighter than the trace's: {', '.join(made)}."
    if plan.capped_gaps and not (plan.sessions and plan.sessions.wait):
        yield (
            f"--max-gap shortened {plural(plan.capped_gaps, 'idle gap')}, so the rates are over a "
            "shorter time than the trace took."
        )
    yield from session_notes(plan)
    if summary.sessions and (count := summary.sessions.after_failed):
        yield (
            f"{plural(count, 'turn')} followed a failed one. Each counted its think time from the failure, "
            "and may have missed the cache."
        )
    if summary.requests.failed and summary.latency_ms.count:
        slowest = " Those that timed out were the slowest." if "timeout" in summary.failures else ""
        yield f"The timings leave out {plural(summary.requests.failed, 'failed request')}.{slowest}"


def is_late(lag: Spread) -> bool:
    return (lag.p99 or 0) > _LATE_MS or (lag.max or 0) > STALL_S * 1000


def _load(summary: Summary, ends: Sequence[End]) -> Iterator[str]:
    if (found := summary.backlog) and found.overloaded:
        option, value = summary.plan.pace[0], found.suggested_pace
        advice = f"Try {option} {value:g}, which suits the average load" if value else f"Lower {option}"
        yield f"{BEHIND}, so TTFT and latency include its queue. {advice}; bursts can queue even then."
    elif found and found.backlog_share:
        yield "The server fell behind at times, so the higher TTFTs and latencies include its queue."
    lag, signs = summary.lag_ms, []
    if is_late(lag):
        signs.append(f"its lag was {lag.p99:,.0f} ms at p99 and {lag.max:,.0f} ms at most")
    if (stall_s := max((end.longest_stall_s for end in ends), default=0)) > STALL_S:
        signs.append(f"it stalled for up to {stall_s * 1000:,.0f} ms")
    if (share := max((end.cpu_share for end in ends), default=0)) > _BUSY_SHARE:
        signs.append(f"it kept {share:.0%} of a core busy")
    if signs:
        cure = "each worker a core of its own" if summary.workers else "it a core of its own"
        yield (
            f"The client was a bottleneck: {', and '.join(signs)}. Its delays can show in the timings; "
            f"lower the load, or give {cure}. With cores to spare, raise --workers."
        )
    if (empty := _empty_share(summary)) > _EMPTY_SHARE:
        yield (
            f"The places of --concurrency stood empty {empty:.0%} of the time on their way between workers, "
            f"so fewer than {summary.plan.concurrency:,} requests were in flight, and the rates can be too "
            "low by as much. One process refills a place at once."
        )
    for one in summary.workers:
        if one.silent_ms:
            yield (
                f"Worker {one.worker} was silent for {one.silent_ms / 1000:,.0f} s before the run stopped. "
                "The server lacked its share of the load meanwhile, and --resume sends that share by itself, "
                "so TTFT and latency can be too low. For figures to quote, run again in a new folder."
            )
    if (unsure_ms := max((one.clock_uncertainty_ms for one in summary.workers), default=0)) > _UNSURE_MS:
        yield (
            f"The workers' clocks are known only within {unsure_ms:,.1f} ms, so lag and the order of "
            "different workers' requests can be off by as much. TTFT, TPOT and latency are not affected."
        )
    if failed := summary.failures.get("client"):
        yield (
            f"{plural(failed, 'request')} failed in the client, not the server, for lack of files or ports. "
            "Raise the hard limit (ulimit -Hn), or lower the load."
        )


def _empty_share(summary: Summary) -> float:
    """Where requests take the places of a concurrency, only those that waited for a worker have a lag."""
    plan, lag = summary.plan, summary.lag_ms
    if not (plan.concurrency and summary.duration_s) or (plan.sessions and plan.sessions.wait):
        return 0.0
    return (lag.mean or 0) * lag.count / 1000 / (plan.concurrency * summary.duration_s)


def unmeasured_note(goodput: Goodput) -> str:
    return (
        f"Goodput is {'unknown' if goodput.requests is None else 'a lower bound'}: a time that it "
        f"limits was not measured in {plural(goodput.unmeasured, 'successful request')}."
    )


def _counts(summary: Summary) -> Iterator[str]:
    if (goodput := summary.goodput) and goodput.unmeasured:
        yield unmeasured_note(goodput)
    output = summary.counts.output.real_vs_sent
    for side, odd in unexplained(summary.counts).items():
        yield f"Real and sent {side} counts differ for no known reason in {plural(odd, 'request')}."
    if silent := output.requests_with(NO_USAGE):
        yield f"{plural(silent, 'response')} had no usage, so some real counts and token rates are unknown."
    if summary.plan.forced == summary.plan.requests and (short := output.requests_with(STOPPED_EARLY)):
        yield f"{plural(short, 'forced output')} stopped early: the server may not honour ignore_eos."


def _totals(summary: Summary) -> Iterator[str]:
    if not (metrics := summary.metrics):
        return
    if metrics.preemptions:
        yield (
            f"The server preempted requests {plural(metrics.preemptions, 'time')} for lack of cache, and "
            "computed them again, which is in their TPOT and latency."
        )
    tokens, features = metrics.input_tokens, summary.server.features
    if tokens.server is not None and tokens.server < (tokens.responses or 0):
        if Feature.REPLICAS in features:
            yield (
                "The server's /metrics totals are below the sum of its responses, so several replicas share "
                "this address, each with its own cache and totals, or the server restarted while idle."
            )
    elif tokens.agrees is False or metrics.output_tokens.agrees is False:
        why = "it also counts failed requests" if summary.requests.failed else "it may have had other clients"
        yield f"The server's /metrics totals differ from the sum of its responses; {why}."
    elif metrics.agrees is False and not CONNECTORS.intersection(features):
        yield "The server's /metrics totals differ from the sum of its responses in cached tokens alone."


def _cache(summary: Summary, prediction: Prediction) -> Iterator[str]:
    cache, features = summary.cache, summary.server.features
    if Feature.DISAGGREGATED in features:
        yield (
            "With disaggregated prefill, a prompt that comes from the prefill server is counted as cached "
            "but for its last token, so the responses give no hit rate. Read it from that server's /metrics."
        )
    if cache.known_share is not None and cache.known_share < 1:
        known = round(cache.known_share * (ok := summary.requests.ok))
        yield (
            f"Real cached tokens are known for {known:,} of {plural(ok, 'successful request')}"
            f"{', and the hit rates are over those alone' if known else ''}. "
            "vLLM reports them when started with --enable-prompt-tokens-details, "
            "and SGLang with --enable-cache-report."
        )
    if prediction.reasons and cache.compared < summary.requests.ok:
        which = "some requests" if prediction.made else "this run"
        yield f"Cached tokens are not predicted for {which}: {'; '.join(prediction.reasons)}."
    preemptions = summary.metrics.preemptions if summary.metrics else None
    if prediction.made and (prediction.pool_was_full or preemptions):
        yield "Running requests filled the cache, so some had to wait; predictions are estimates."
    if prediction.made and Feature.SPECULATIVE in features:
        yield "With speculative decoding a hit can be a block shorter; predictions are estimates."
    if (cache.gap_points or 0) > _EXCESS_POINTS:
        yield (
            f"The server hit {cache.gap_points:.1f} points more than predicted. If it ignores cache_salt, "
            "an earlier run has warmed its cache and TTFT is too low."
        )
