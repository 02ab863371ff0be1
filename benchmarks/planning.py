"""How long a plan takes: python -m benchmarks.planning [PART ...] --mooncake FILE --azure FILE"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks import aisimulate
from benchmarks.harness import ROOT, Measured, Results, measure, scratch, synthetic
from tracesim.profile import load_profile

PROFILE = "h100-qwen3-32b"
STRICT = "ttft_p99=2s,tpot_p99=50ms"
LONG_PROMPTS = "ttft_p90=8s,tpot_p90=80ms"  # Mooncake's longest take over 2 s to read
PARTS = ("hour", "week", "bursty-week", "peer")
WEEK_S = 7 * 86_400
WEEK_ROWS = 1_125_000  # a million once duplicates are dropped


def plan(trace: Path, slo: str, *options: object) -> tuple[Measured, dict[str, Any]]:
    """A whole process, from an empty cache of traces to the page."""
    with scratch() as folder:
        words = ["plan", trace, "--profile", PROFILE, "--slo", slo, "--over-context", "exclude", *options]
        command = [sys.executable, "-m", "tracesim", *words, "--json", "-o", Path(folder, "plan")]
        took = measure(command, env={"DATASYS_TRACE_CACHE": Path(folder, "cache")})
    return took, json.loads(took.stdout)


def whole(results: Results, name: str, trace: Path, slo: str, most_s: float) -> None:
    took, found = plan(trace, slo)
    answer = f"{found['replicas']} behind {found['router']}, of {len(found['candidates'])} candidates"
    results.show(f"{name}, {found['requests']:,} requests", f"{took}; {answer}")
    results.check(f"{name}: a fleet is found", found["replicas"] is not None)
    results.at_most(f"{name}: time", took.wall_s, most_s, " s")
    results.at_most(f"{name}: memory", took.peak_gb, 6, " GB")


def smooth_week(path: Path) -> Path:
    """A million requests of about Azure's lengths, nine times as dense at noon as at night."""
    random = np.random.default_rng(0)
    at_s = random.uniform(0, WEEK_S, 2_000_000)
    at_s = np.sort(at_s[random.random(len(at_s)) < 0.5 + 0.4 * np.sin(at_s / 86_400 * 2 * np.pi)])
    prompts, outputs = (random.lognormal(mean, 0.7, len(at_s)).astype(int) + 1 for mean in (6.8, 5.1))
    pl.DataFrame({"arrival_s": at_s.round(3), "input_tokens": prompts, "output_tokens": outputs}).write_csv(
        path
    )
    return path


def beside_peer(results: Results, mooncake: Path) -> None:
    """The peer gets the rows that fit the context, and exactly the fleets that our search tried."""
    profile = load_profile(PROFILE)
    limits = profile.limits
    with scratch() as folder:
        trace, fits = Path(folder, "trace.jsonl"), pl.col("input_length") + pl.col("output_length")
        pl.read_ndjson(mooncake).filter(fits <= limits.max_model_len).write_ndjson(trace)
        fixed = ["--max-num-seqs", limits.max_num_seqs, "--max-num-batched-tokens"]
        fixed += [limits.max_num_batched_tokens, "--router", "round-robin"]
        ours, found = plan(trace, "ttft=8s,tpot=80ms,share=90%", *fixed)
        sizes = [each["replicas"] for each in found["candidates"]]
        results.show(f"plan, {len(sizes)} candidates {sizes}", ours)
        sla = {"ttft_ms": 8000, "itl_ms": 80}
        theirs, tried = aisimulate.recommend(
            trace, 512, profile.model, limits, Path(folder, "peer"), sizes, sla
        )
    results.show("aisimulate recommend", theirs)
    results.check("the peer simulated the same candidates", sorted(tried) == sorted(sizes), str(tried))
    results.show("its CPU time over ours", theirs.cpu_s / ours.cpu_s)
    results.at_least("its time over ours", theirs.wall_s / ours.wall_s, 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--mooncake", type=Path, help="conversation_trace.jsonl")
    parser.add_argument("--azure", type=Path, help="AzureLLMInferenceTrace_conv.csv")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    results = Results("Planning")
    plan(ROOT / "data/qwen3-32b-buckets.jsonl", STRICT, "--limit", 50)  # compiles the simulator
    if not given.mooncake:
        print("There is no --mooncake, so its hour and the peer are left out.")
    for name, trace, slo in (("Azure", given.azure, STRICT), ("Mooncake", given.mooncake, LONG_PROMPTS)):
        if trace and "hour" in given.parts:
            whole(results, name, trace.resolve(), slo, 30)
    if "week" in given.parts:
        with scratch() as folder:
            whole(results, "A synthetic week of lengths", smooth_week(Path(folder, "week.csv")), STRICT, 300)
    if "bursty-week" in given.parts:
        week = synthetic("qwen3-32b-buckets", WEEK_ROWS, span_s=WEEK_S)
        whole(results, "A synthetic week of bursts, with ids", week, STRICT, 300)
    if given.mooncake and "peer" in given.parts:
        beside_peer(results, given.mooncake)
    results.finish()


if __name__ == "__main__":
    main()
