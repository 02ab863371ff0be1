"""The GPUs that a vLLM started from here would see."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from traceio.common.errors import TraceError

_NO_DEVICES = 6  # an exit status of nvidia-smi
_AMD_DEVICE = Path("/dev/kfd")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_LEAST_SIMDS = 64  # the graphics of an ordinary Ryzen have fewer, and vLLM is not built for them


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int
    device: str = field(default="", compare=False)  # its name in CUDA_VISIBLE_DEVICES


def visible_gpus() -> list[Gpu]:
    """Ask `nvidia-smi`, which is far quicker than importing torch, and apply CUDA_VISIBLE_DEVICES."""
    query = ["--query-gpu=index,uuid,memory.total,memory.free,name", "--format=csv,noheader,nounits"]
    if _hidden("CUDA_VISIBLE_DEVICES"):
        return []
    try:
        listing = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _unknown(getattr(error, "strerror", "no answer in 30 s")) from None
    if listing.returncode not in (0, _NO_DEVICES):
        words = " ".join((listing.stdout + listing.stderr).split())[:200]
        raise _unknown(words or f"exit status {listing.returncode}")
    cards = {}
    for line in listing.stdout.splitlines():
        if len(fields := [field.strip() for field in line.split(",", 4)]) == 5:
            index, uuid, total, free, name = fields
            cards[index, uuid] = Gpu(name, _bytes(total), _bytes(free), index)
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return list(cards.values())
    visible = []
    for entry in (entry.strip() for entry in wanted.split(",")):
        if entry.startswith("MIG-"):
            return [Gpu("MIG slice", 0, 0)]
        named = [
            gpu
            for (index, uuid), gpu in cards.items()
            if entry == index or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if not named:
            break  # as CUDA does: the list ends at its first invalid entry
        visible.append(replace(named[0], device=entry))
    return visible


def has_amd_gpu() -> bool:
    """The driver's device exists for integrated graphics too, so the card's size decides."""
    if not _AMD_DEVICE.exists() or _hidden("HIP_VISIBLE_DEVICES") or _hidden("CUDA_VISIBLE_DEVICES"):
        return False
    for node in _AMD_NODES.glob("*/properties"):
        with suppress(OSError):  # a container may not read the cards that it was not given
            simds = re.search(r"^simd_count (\d+)", node.read_text(), re.MULTILINE)
            if simds and int(simds[1]) >= _AMD_LEAST_SIMDS:
                return True
    return False


def _hidden(variable: str) -> bool:
    return os.environ.get(variable) in ("", "-1") or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"


def _unknown(reason: str) -> TraceError:
    return TraceError(
        f"nvidia-smi failed ({reason}), so this machine's GPUs are unknown. "
        "Repair the driver, or set CUDA_VISIBLE_DEVICES=-1 to run on the CPU."
    )


def _bytes(mebibytes: str) -> int:
    """0 where the card reports no size, as those with unified memory do."""
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else 0
