"""A fit as a profile: its terms, the range that it saw, its error, and what its user must be told."""

from __future__ import annotations

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from tracesim.calibration.fit import Solution
from tracesim.calibration.observed import TIMES, most_at_once
from tracesim.calibration.runs import Evidence
from tracesim.engine.state import EXTENTS
from tracesim.profile import Covered, FitError, Fitted, Profile, StepTime, flag_of

_POOR = FitError(mean_ttft=0.15, mean_tpot=0.08, request_latency=0.08)
# A step reads all the weights, which takes an H100 or H200 as long as the arithmetic of about 200 tokens,
# and an A100 of 110. Only a mixture of experts or a CPU differs, and the first in the other direction.
_FEWEST_FREE_TOKENS = 100


def profile_of(
    evidence: Evidence, solution: Solution, hardware: str | None, gpus: int | None = None
) -> Profile:
    terms, servers, recordings = _rounded(solution.terms), evidence.servers, solution.recordings
    reach = np.concatenate([recording.simulate(terms).reach[:1] for recording in recordings])
    errors = np.array([_errors(recording.against(terms)) for recording in recordings])
    known = ~np.isnan(errors)
    error = FitError(
        *(round(float(column[has].mean()), 4) for column, has in zip(errors.T, known.T, strict=True))
    )
    inferred = sorted(evidence.unknown[0])
    profile = Profile(
        model=servers[0].model,
        hardware=hardware or next(filter(None, (server.hardware for server in servers)), None),
        gpus=gpus,
        vllm_version=next(filter(None, (server.version for server in servers)), None),
        dummy_weights=any(server.dummy_weights for server in servers),
        limits=recordings[0].limits,
        step_time=terms,
        covered=Covered(*(int(reach[name].max()) for name in EXTENTS)),
        fit=Fitted(
            len(recordings), sum(len(one.rows) for one in recordings), error, solution.unsettled, inferred
        ),
    )
    worst = recordings[int(np.nanmax(errors / msgspec.structs.astuple(_POOR), axis=1).argmax())].name
    warnings = [*_doubts(profile, worst), *_guesses(profile, solution), *evidence.warnings]
    return msgspec.structs.replace(profile, warnings=warnings)


def _rounded(terms: StepTime) -> StepTime:
    values = msgspec.structs.asdict(terms)
    curve = {tokens: float(f"{ms:.4g}") for tokens, ms in values.pop("curve_ms").items()}
    return StepTime(curve, **{name: float(f"{value:.4g}") for name, value in values.items()})


def _errors(pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[float]:
    times = dict(zip(TIMES, pairs, strict=True))
    means = (times[name] for name in ("ttft_ms", "tpot_ms"))
    ours, real = times["latency_ms"]
    return [
        *(abs(ours.mean() / real.mean() - 1) if len(real) else math.nan for ours, real in means),
        float(np.median(np.abs(ours / real - 1))) if len(real) else math.nan,
    ]


def _doubts(profile: Profile, worst: str) -> Iterator[str]:
    error, curve = profile.fit.error, profile.step_time.curve_ms
    if any(getattr(error, name) > getattr(_POOR, name) for name in FitError.__struct_fields__):
        yield (
            f"The fit is poor: on its own runs it is {error.mean_ttft:.0%} off in mean TTFT, "
            f"{error.mean_tpot:.0%} in mean TPOT and {error.request_latency:.0%} in a request's latency, "
            f"and worst in {worst}. Check the limits, and that the server had no other clients."
        )
    tokens = max(size for size in curve if size <= max(profile.covered.tokens, 1))
    if tokens >= 256 and (free := curve[1] * tokens / curve[tokens]) < _FEWEST_FREE_TOKENS:
        yield (
            f"The card is implausibly slow for a GPU: it reads {1000 * tokens / curve[tokens]:,.0f} prompt "
            f"tokens a second, or {free:,.0f} in the time of one decoding step, where an A100 or H100 reads "
            "over 100. It may be throttled or shared, unless it is a CPU or the weights are quantised."
        )


def _guesses(profile: Profile, solution: Solution) -> Iterator[str]:
    for name in sorted(solution.undecided & {*profile.fit.inferred}):
        value, flag = getattr(profile.limits, name), flag_of(name)
        seen = max(most_at_once(recording.rows) for recording in solution.recordings)
        least = f" It is at least {seen:,}." if name == "max_num_seqs" else ""
        yield (
            f"The server's {name} is not known, and the timings do not settle it, so {value} is assumed."
            f"{least} Give {flag} to `calibrate` or `simulate`."
        )
    if found := [
        name for name in profile.fit.inferred if name not in solution.undecided | {"async_scheduling"}
    ]:
        values = " and ".join(f"{flag_of(name)} {getattr(profile.limits, name)}" for name in found)
        yield f"The timings suggest {values}, which can mislead. Give the server's own to `calibrate`."
    if any(recording.limits != profile.limits for recording in solution.recordings):
        yield f"The runs' limits differ. The profile has those of the first, {solution.recordings[0].name}."
