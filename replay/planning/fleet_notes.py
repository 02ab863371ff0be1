"""What a plan says of where its requests go: to which served model, and by what the router can see."""

from collections.abc import Iterator, Mapping

import polars as pl

from analysis.routing.rules import CACHE_AWARE, KV_AWARE, ROUND_ROBIN, SESSION, rule_of
from replay.planning.plan import Plan
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.trace import Trace


def routing_notes(plan: Plan, router: str, replicas: int, session_header: str | None = None) -> Iterator[str]:
    """Says where an option lacks what it works on."""
    rule, facts = rule_of(router), plan.facts
    if replicas == 1 and rule != ROUND_ROBIN:
        yield f"--router {router} has no effect on one server."
    elif rule in (CACHE_AWARE, KV_AWARE) and (blind := facts.without_block_ids + facts.uncounted):
        yield f"The router sees no prefix in {plural(blind, 'request')}, and places them by load alone."
    by_session = rule == SESSION and replicas > 1
    if (by_session or session_header) and (unlabelled := _unlabelled(plan)):
        if unlabelled == facts.requests:
            effect = "the requests go in turn" if by_session else f"{session_header} is never sent"
            yield f"The rows have no sessions, so {effect}. --column session=NAME reads them from a log."
        else:
            effect = "in turn" if by_session else f"without {session_header}"
            yield f"The session of {plural(unlabelled, 'request')} is unknown, so those go {effect}."


def _unlabelled(plan: Plan) -> int:
    if plan.facts.sessions is None:
        return plan.facts.requests
    batches = plan.read_again("id", "block_ids", "body")
    return sum(rows["session"].filter(rows["skip"].is_null()).null_count() for rows in batches)


def mapping_notes(
    trace: Trace, plan: Plan, model_map: Mapping[str, str] | None, default: str
) -> Iterator[str]:
    """Refuses a name that the trace lacks, as its rows would silently go to `default`.

    `model_map` is None where the command takes none.
    """
    if model_map:
        known = trace.requests.select(pl.col("model").drop_nulls().unique()).collect(engine="streaming")[
            "model"
        ]
        if unknown := model_map.keys() - set(known):
            names = ", ".join(trace._shown_model(name)[:80] for name in known.sort().head(10)) or "none"
            absent = trace._shown_model(min(unknown))
            raise TraceError(f"--map-model: no request is of {absent!r}. The trace names {names}.")
    models = plan.workload.lengths["model"].filter(plan.columns["skip"].is_null()).cast(pl.String)
    if model_map:
        served = (
            models.replace_strict(dict(model_map), default=default).fill_null(default).value_counts(sort=True)
        )
        yield (
            "By --map-model, "
            + ", ".join(f"{name} gets {plural(n, 'request')}" for name, n in served.rows())
            + "."
        )
    elif (count := models.drop_nulls().n_unique()) > 1:
        remedy = ", and --map-model sends each to its own" if model_map is not None else ""
        yield (
            f"The requests are of {count:,} models, and all go to {default}. "
            f"--only-model chooses one{remedy}."
        )
