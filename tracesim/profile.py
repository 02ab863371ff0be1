"""A profile: what one server's steps cost, its limits, and how far those figures can be trusted."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from traceio.common.atomic import replacing
from traceio.common.errors import TraceError

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")
MOST = {"max_num_seqs": 2**16, "max_num_batched_tokens": 2**20, "kv_blocks": 2**31, "max_model_len": 2**24}
MOST_GPUS = 1024

_LARGEST_FILE = 2**20
Cost = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=2**48)]


class ServerLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """The server's settings, under vLLM's names. `kv_blocks` includes the one that vLLM never uses."""

    block_size: Annotated[int, Meta(ge=1, le=2**16)]
    kv_blocks: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    async_scheduling: bool = True
    prefix_caching: bool = True
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        for name in MOST:
            check_limit(name, getattr(self, name))


class StepTime(Struct, frozen=True, forbid_unknown_fields=True):
    """docs/calibration.md gives the formula. `curve_ms` goes by the tokens in a step."""

    curve_ms: dict[Count, Annotated[float, Meta(gt=0, le=1e9)]]
    context_token_us: Cost
    shared_context: Annotated[float, Meta(ge=0, le=1)]
    token_pair_ns: Cost
    sequence_us: Cost
    host_ms: Cost
    host_sequence_us: Cost
    graph_launch_ms: Cost
    eager_launch_ms: Cost
    accept_ms: Cost
    front_ms: Cost
    front_token_us: Cost
    delay_ms: Cost
    reply_token_us: Cost
    prompt_step_ms: Cost = 0.0

    def __post_init__(self) -> None:
        points = sorted(self.curve_ms.items())
        if 1 not in self.curve_ms or any(low[1] > high[1] for low, high in pairwise(points)):
            raise ValueError("curve_ms must begin at 1 token, and never fall")


class Covered(Struct, frozen=True, forbid_unknown_fields=True):
    """The most that one step held in the runs behind the fit."""

    sequences: Count
    tokens: Count
    context_tokens: Count
    request_tokens: Count


class FitError(Struct, frozen=True, forbid_unknown_fields=True):
    """Shares, on the runs that the fit saw: of each run's mean, averaged, and the median request's."""

    mean_ttft: float
    mean_tpot: float
    request_latency: float


class Fitted(Struct, frozen=True, forbid_unknown_fields=True):
    runs: int
    requests: int
    error: FitError
    unsettled: list[str] = []  # terms that rest on their starting value more than on the data
    inferred: list[str] = []  # limits that were not known, and come from the timings


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `calibrate` measured. `warnings` are repeated by every simulation that uses it."""

    format_version: int = FORMAT_VERSION
    model: str
    hardware: str | None = None
    gpus: Annotated[int, Meta(ge=1, le=MOST_GPUS)] | None = None  # of one replica, where known
    vllm_version: str | None = None
    dummy_weights: bool = False
    limits: ServerLimits
    step_time: StepTime
    covered: Covered
    fit: Fitted
    warnings: list[str] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class _Versioned(Struct):
    format_version: int


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_limit(name: str, value: object) -> None:
    least = 2 if name == "kv_blocks" else 1
    if type(value) is not int or not least <= value <= MOST[name]:
        raise TraceError(
            f"{flag_of(name)} must be a whole number from {least} to {MOST[name]:,}, not {value!r}."
        )


def check_gpus(value: object) -> None:
    if value is not None and (type(value) is not int or not 1 <= value <= MOST_GPUS):
        raise TraceError(f"--gpus-per-replica must be a whole number from 1 to {MOST_GPUS:,}, not {value!r}.")


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A file that `calibrate` wrote, or else a shipped profile of that name."""
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.json"))}
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        if str(name_or_path) not in shipped:
            raise TraceError(
                f"There is no profile {name_or_path}. Give a file that `calibrate` wrote, "
                f"or one of {', '.join(shipped)}."
            )
        path = shipped[str(name_or_path)]
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        profile = msgspec.json.decode(text, type=Profile) if version == FORMAT_VERSION else None
    except (ValueError, RecursionError, TraceError) as error:
        raise TraceError(f"{path} is not a whole profile ({error}). Mend it, or calibrate again.") from None
    if profile is None:
        raise TraceError(
            f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade datasys-trace."
        )
    return profile
