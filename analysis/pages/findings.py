"""The report's sentences, each read off one of its tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from analysis.core.measures import ARRIVAL, NS
from analysis.core.table import Table
from traceio.common.words import duration, number, plural, shorten
from traceio.trace import Trace

_MANY_TIES, _JITTER_S = 0.2, 0.02


def quality(trace: Trace) -> list[str]:
    """What reading found in the whole source, whatever was selected."""
    found = trace.quality
    counts = {
        "Rows that arrive before the row above them, and were put in order": found.out_of_order,
        "Duplicates that differ from their first copy in some field": found.duplicates_that_differ,
        "Rows that repeat an id at another time, and are used": found.ids_at_other_times,
    }
    remarks = [f"{what}: {rows:,}." for what, rows in counts.items() if rows]
    for what, columns in (("Time spellings", found.time_spellings), ("Coerced values", found.coerced)):
        for column, kinds in columns.items():
            remarks.append(
                f"{what} of {column}: {'; '.join(f'{kind} ({n:,})' for kind, n in kinds.items())}."
            )
    if trace.relative_clock and trace.timed:
        remarks.append("The clock is relative, so the trace has no dates or weekdays.")
    return remarks


def clock_step_s(trace: Trace) -> float:
    """The step of a clock so coarse that many arrivals fall on one tick, and else 0."""
    gaps = trace.requests.select(ARRIVAL.diff().drop_nulls() / NS).collect().to_series().to_numpy()
    apart = gaps[gaps > _JITTER_S]
    if not len(apart) or (gaps == 0).mean() < _MANY_TIES:
        return 0
    step_s = float(np.quantile(apart, 0.05, method="lower"))
    # Requests that were really sent together tie too, but the gaps between them are no multiples of one step.
    on_ticks = np.abs(apart / step_s - np.round(apart / step_s)) < 0.05
    return step_s if on_ticks.mean() > 0.9 else 0


def clock_remark(step_s: float) -> str:
    return (
        f"Arrivals are stamped in batches about {duration(step_s)} apart. Gaps, and peaks and burstiness "
        "in windows near that length, describe this clock and not the traffic."
    )


def headlines(facts: Mapping[str, Any], tables: Mapping[str, Table], step_s: float) -> Iterator[str]:
    def lines(name: str) -> list[dict[str, Any]]:
        return tables[name].to_dicts() if name in tables else []

    latency, inputs, outputs = facts["latency_s"], facts["input_tokens"], facts["output_tokens"]
    if latency["count"]:
        yield (
            f"Half of the successful requests end within {number(latency['p50'])} s, "
            f"90% within {number(latency['p90'])} s and 99% within {number(latency['p99'])} s."
        )
    if ttft := facts.get("ttft_s", {}).get("p50"):
        yield f"The median traced TTFT is {number(ttft)} s (p99: {number(facts['ttft_s']['p99'])} s)."
    if sessions := {line["measure"]: line for line in lines("sessions.percentiles")}:
        turns, think, growth = (sessions[name] for name in ("turns", "think_s", "growth_tokens"))
        yield (
            f"The median of {plural(turns['count'], 'session')} has {number(turns['p50'])} turns "
            f"(p99: {number(turns['p99'])})."
            + (f" The median think time is {number(think['p50'])} s." if think["count"] else "")
            + (f" The median turn adds {number(growth['p50'])} input tokens." if growth["count"] else "")
        )
    if inputs["count"] and outputs["count"]:
        yield (
            f"The median input is {number(inputs['p50'])} tokens and the median output "
            f"{number(outputs['p50'])} (p99: {number(inputs['p99'])} and {number(outputs['p99'])}). "
            f"In all there are {inputs['sum']:,} input and {outputs['sum']:,} output tokens."
        )
    if models := [line for line in lines("tokens.totals.model") if line["model"] and line["share"]]:
        top = max(models, key=lambda line: line["share"])
        yield (
            f"{shorten(top['model'], 80)} carries {top['share']:.1%} of the tokens, "
            f"the most of the {plural(len(models), 'model')} that served any."
        )
    for fit in lines("latency.fit.model" if "latency.fit.model" in tables else "latency.fit")[:1]:
        if fit["s_per_output_token"] is not None and fit["r2"] is not None:
            whose = f" of {shorten(fit['model'], 80)}" if fit.get("model") else ""
            yield (
                f"A linear fit on token counts explains {fit['r2']:.0%} of the variance in the "
                f"latency{whose}, at {number(1000 * fit['s_per_output_token'])} ms for each output token."
            )
    coarse = f"the trace's clock moves in steps of about {duration(step_s)}"
    rates = {line["per"]: line for line in lines("arrivals.rates")}
    if "second" in rates and rates["second"]["mean_requests"]:
        second = rates["second"]
        peak = rates.get("minute", {}).get("peak_requests")
        minute = f" and {peak:,} in one minute" if peak else ""
        yield (
            f"Requests arrive at {_rate(second['mean_requests'], second['duration_s'])} on average, "
            f"and peak at {second['peak_requests']:,} in one second{minute}."
        ) + (f" The peak of a second is inflated: {coarse}." if step_s > 1.1 else "")
    for gaps in lines("arrivals.gaps"):
        if gaps["cv"] is not None:
            tied = gaps["zero_share"]
            ties = (
                f" {tied:.0%} of the gaps are 0, which a coarse clock can cause."
                if tied >= _MANY_TIES
                else ""
            )
            yield (
                f"The gaps between arrivals have a coefficient of variation of {number(gaps['cv'])} "
                f"(Poisson arrivals have 1), and the longest lasts {duration(gaps['max_s'])}."
            ) + (f" This says little of the traffic: {coarse}." if step_s else ties)
    if load := lines("arrivals.in_flight"):
        yield f"The number of requests in flight peaks at {max(line['peak'] for line in load):,}."
    for window in lines("arrivals.busiest")[:1]:
        replay = (
            f" To replay them: datasys-trace replay TRACE {window['options']}" if window["options"] else ""
        )
        if window["requests_per_s"]:
            yield f"The busiest five minutes hold {plural(window['requests'], 'request')}.{replay}"


def _rate(per_second: float, span_s: float) -> str:
    """In the shortest unit that holds a request, and in none that is longer than the trace."""
    rate, name = per_second, "a second"
    for unit_s, unit in (60, "a minute"), (3600, "an hour"), (86_400, "a day"):
        if rate < 1 and unit_s <= span_s:
            rate, name = per_second * unit_s, unit
    return f"{number(rate)} {name}"
