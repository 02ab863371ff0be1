"""Probe an idle server, predict loads that the fit never saw, and replay them.

    python -m benchmarks.confirming FOLDER --url URL --max-num-seqs N --max-num-batched-tokens N

Every prediction is in FOLDER/predictions.json before the first of these replays. Without --url, the runs in
FOLDER are scored again.
"""

import json
import math
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec
import polars as pl

import replay
import traceio
import tracesim
from benchmarks.harness import Results, scratch
from benchmarks.loads import Loads, write
from replay.store.folder import save_summary, summary_of
from traceio.trace import Trace
from tracesim.profile import Profile

_LIMIT_MS = 2000  # of TTFT at p99
_MARGIN = 0.07  # the runs below and above the predicted limit are this far from it
_SPEEDS = [round(0.8 * 1.02**step, 3) for step in range(36)]


def _figures(requests: pl.DataFrame) -> dict[str, float]:
    ttft, tpot = pl.col("ttft_ms"), pl.col("tpot_ms")
    done = requests.filter(status="ok")
    return done.select(ttft.mean(), tpot.mean(), pl.len(), p99_ms=ttft.quantile(0.99, "linear")).row(
        0, named=True
    )


def _trace(folder: Path, name: str) -> Trace:
    return replace(traceio.read(folder / f"traces/{name}.jsonl.gz"), synthetic=True)


def _predict(profile: Profile, loads: Loads, folder: Path, aside: Path) -> dict[str, Any]:
    made = {
        "agents": loads.agents(),
        "chats": loads.chats(7),
        "fleet": loads.chats(24),
        "bursts": loads.bursts(),
        "documents": loads.documents(),
    }
    rows = {name: write(list(load), folder / f"traces/{name}.jsonl.gz") for name, load in made.items()}
    runs: dict[str, Any] = {}

    def predict(name: str, trace: str, speed: float = 1.0) -> None:
        run = tracesim.simulate(_trace(folder, trace), profile=profile, speed=speed, out=aside / name)
        runs[name] = {"trace": trace, "speed": speed, **_figures(run.requests)}

    slo = f"ttft_p99={_LIMIT_MS}ms"
    sweep = tracesim.sweep(
        _trace(folder, "chats"), profile=profile, speeds=_SPEEDS, slo=slo, out=aside / "sweep"
    )
    highest = sweep.summary["curves"][0]["highest_met"] or _SPEEDS[0]
    predict("agents", "agents")
    for name, sign in (("below", -1), ("above", 1)):
        predict(name, "chats", round(highest * (1 + sign * _MARGIN), 3))

    limits = {name: getattr(profile.limits, name) for name in ("max_num_seqs", "max_num_batched_tokens")}
    found = tracesim.plan(
        _trace(folder, "fleet"), profile=profile, slo=slo, out=aside / "plan", **limits
    ).summary
    fleet: dict[str, Any] = {"replicas": found["replicas"] or 2, "router": found["router"] or "round-robin"}
    routed = tracesim.simulate(
        _trace(folder, "fleet"), profile=profile, out=aside / "fleet", **fleet
    ).requests
    for replica in range(min(fleet["replicas"], 2)):
        share, name = routed.filter(replica=replica), f"replica-{replica}"
        write([rows["fleet"][row] for row in share["source_row"]], folder / f"traces/{name}.jsonl.gz")
        runs[name] = {"trace": name, "speed": 1.0, **_figures(share)}

    for name in ("bursts", "documents"):
        predict(name, name)
    written = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "simulated": True,
        "written_at": written,
        "slo": slo,
        "highest_speed": highest,
        **fleet,
        "runs": runs,
    }


def _replay(url: str, engine: replay.Engine, profile: Profile, trace: Trace, speed: float, out: Path) -> None:
    options: dict[str, Any] = {"all": True, "max_gap": math.inf, "speed": speed, "hardware": profile.hardware}
    summary = summary_of(replay.run(trace, url=url, out=out, engine=engine, **options))
    for name in ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"):  # a replay cannot see these
        setattr(summary.server, name, getattr(profile.limits, name))
    save_summary(out, summary)


def _score(folder: Path) -> None:
    results, predicted = (
        Results("Predicted against real"),
        json.loads((folder / "predictions.json").read_text()),
    )
    for name, ours in predicted["runs"].items():
        real = _figures(replay.load(folder / name).requests)
        results.at_least(f"{name}: requests that worked", real["len"], ours["len"], "")
        for key, most in (("ttft_ms", 10), ("tpot_ms", 5)):
            label = f"{name}: mean {key} {ours[key]:,.1f} against {real[key]:,.1f}"
            results.at_most(label, 100 * abs(ours[key] / real[key] - 1), most, "%")
        check = results.at_least if name == "above" else results.at_most
        if name == "above" or name == "below" or name.startswith("replica"):
            check(f"{name}: p99 TTFT, predicted {ours['p99_ms']:,.0f}", real["p99_ms"], _LIMIT_MS, " ms")
    results.finish()


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--url")
@click.option("--seed", default=1)
@click.option("--scale", default=1.0, help="Of all lengths, for a slower server.")
@click.option("--seconds", default=30.0)
@click.option("--tokenizer")
@click.option("--dummy-weights", is_flag=True)
@click.option("--hardware")
@click.option("--max-num-seqs", type=int)
@click.option("--max-num-batched-tokens", type=int)
def main(
    folder: Path,
    url: str | None,
    seed: int,
    scale: float,
    seconds: float,
    tokenizer: str | None,
    dummy_weights: bool,
    **server: Any,
) -> None:
    if url:
        (folder / "traces").mkdir(parents=True)
        engine = replay.Engine(tokenizer=tokenizer, dummy_weights=dummy_weights)
        profile = tracesim.calibrate(
            url=url,
            engine=engine,
            probe_seconds=3 * seconds,
            keep=folder / "probe",
            out=folder / "profile.json",
            **server,
        )
        with scratch() as aside:
            predicted = _predict(profile, Loads(seed, scale, seconds), folder, Path(aside))
        (folder / "predictions.json").write_bytes(msgspec.json.format(msgspec.json.encode(predicted)) + b"\n")
        for name, run in predicted["runs"].items():
            _replay(url, engine, profile, _trace(folder, run["trace"]), run["speed"], folder / name)
    _score(folder)


if __name__ == "__main__":
    main()
