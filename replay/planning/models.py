"""Which of a trace's models go to which served model."""

from collections.abc import Iterator, Mapping

import polars as pl

from replay.planning.plan import Plan
from traceio.common.display import mask_model
from traceio.common.errors import TraceError
from traceio.common.words import plural
from traceio.trace import Trace


def mapping_notes(trace: Trace, plan: Plan, model_map: Mapping[str, str], default: str) -> Iterator[str]:
    """Refuses a name that the trace lacks, as its rows would silently go to `default`."""
    if model_map:
        known = trace.requests.select(pl.col("model").drop_nulls().unique()).collect(engine="streaming")[
            "model"
        ]
        if unknown := model_map.keys() - set(known):
            names = ", ".join(mask_model(name)[:80] for name in known.sort().head(10)) or "none"
            raise TraceError(
                f"--map-model: no request is of {mask_model(min(unknown))!r}. The trace names {names}."
            )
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
        yield (
            f"The requests are of {count:,} models, and all go to {default}. "
            "--only-model chooses one, and --map-model sends each to its own."
        )
