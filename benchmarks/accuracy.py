"""The simulator's errors on real H100 runs, each left out of the fit in turn, beside AISimulate's.

    python -m benchmarks.accuracy [--recordings FOLDER] [--no-peer]

The folder holds SERVER/RUN run folders, and traces/NAME.gz for the trace that each summary names.
"""

import gzip
import math
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

import replay
import tracesim
from benchmarks import aisimulate
from benchmarks.harness import ROOT, Results, scratch
from replay.results.errors import errors_of, paired
from replay.store.folder import Run, summary_of
from replay.store.summary import Errors
from tracesim.simulation.deployment import Deployment

RECORDINGS = ROOT / "benchmarks/recordings"


def trace_of(run: Run) -> Path:
    return run.path.parents[1] / "traces" / f"{summary_of(run).trace.name}.gz"


def limits_of(run: Run) -> dict[str, Any]:
    server = summary_of(run).server
    batch = {name: getattr(server, name) for name in ("max_num_seqs", "max_num_batched_tokens")}
    return batch | {"kv_blocks": server.num_blocks}


def _theirs(real: Run, ours: pl.DataFrame, deployment: Deployment, folder: Path) -> Errors:
    """Our pairs, with the peer's predictions in place of ours."""
    trace = folder / "trace.jsonl"
    trace.write_bytes(gzip.decompress(trace_of(real).read_bytes()))
    model = deployment.measured.model
    aisimulate.predict(trace, 16, model, deployment.limits, folder / "peer", "--capture-per-request")
    names = {"ttft": "ttft_ms", "tpot": "itl_ms", "latency": "e2e_latency_ms"}
    theirs = pl.read_ndjson(folder / "peer/out/requests.jsonl", infer_schema_length=None).select(
        source_row=pl.col("session_id").str.strip_prefix("request_").cast(pl.Int64) - 1,
        simulated_cached="first_admission_reused_input_tokens",
        **{f"simulated_{name}_ms": column for name, column in names.items()},
    )
    errors = {
        f"{name}_error": pl.col(f"simulated_{name}_ms") / pl.col(f"real_{name}_ms") - 1 for name in names
    }
    pairs = ours.drop(theirs.columns[1:]).join(theirs, on="source_row").with_columns(**errors)
    if len(pairs) != len(ours):
        raise SystemExit(f"AISimulate gave {len(pairs):,} of the {len(ours):,} requests of {real.path}.")
    return errors_of(pairs)


def _figures(errors: Errors) -> list[float]:
    """In percent: both means' errors, the median error in latency, and the share of exact cached tokens."""
    assert errors.ttft_ms and errors.tpot_ms and errors.latency_ms and errors.exact_cached_share is not None
    means = errors.ttft_ms.mean_error, errors.tpot_ms.mean_error
    return [100 * one for one in (*means, errors.latency_ms.request_p50, errors.exact_cached_share)]


@click.command(help=__doc__)
@click.option("--recordings", type=Path, default=RECORDINGS)
@click.option("--peer/--no-peer", default=True)
def main(recordings: Path, peer: bool) -> None:
    results = Results("Errors of mean TTFT, mean TPOT and a request's latency, and exact cached tokens, in %")
    runs = [replay.load(file.parent) for file in sorted(recordings.resolve().glob("h100-*/*/summary.json"))]
    ours, theirs = [], []
    for real in runs:
        model, name = summary_of(real).server.model, "/".join(real.path.parts[-2:])
        others = [
            run for run in runs if summary_of(run).server.model == model and trace_of(run) != trace_of(real)
        ]
        profile, limits = tracesim.calibrate(*others), limits_of(real)
        with scratch() as folder:
            simulated = tracesim.simulate(
                trace_of(real), profile=profile, out=Path(folder, "ours"), max_gap=math.inf, **limits
            )
            pairs = paired(real, simulated)
            ours.append(_figures(errors_of(pairs)))
            results.show(name, "{:+.1f} {:+.1f} {:.1f} {:.1f}".format(*ours[-1]))
            if peer:
                deployment = Deployment(profile=profile, **limits)
                theirs.append(_figures(_theirs(real, pairs, deployment, Path(folder))))
                results.show("  AISimulate", "{:+.1f} {:+.1f} {:.1f} {:.1f}".format(*theirs[-1]))
    ttft, tpot, latency, exact = np.abs(ours).mean(axis=0)
    results.at_most("mean TTFT, averaged over runs", ttft, 6, "%")
    results.at_most("mean TPOT, likewise", tpot, 4, "%")
    results.at_most("a request's latency, median error, likewise", latency, 4, "%")
    results.at_most("either mean, in the worst run", np.abs(ours)[:, :2].max(), 15, "%")
    results.at_least("requests with exact cached tokens, averaged over runs", exact, 98, "%")
    if theirs:
        results.show(
            "AISimulate, averaged", "{:.1f} {:.1f} {:.1f} {:.1f}".format(*np.abs(theirs).mean(axis=0))
        )
    results.finish()


if __name__ == "__main__":
    main()
