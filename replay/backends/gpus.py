"""The NVIDIA GPUs that a vLLM started from here would see."""

import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int


def visible_gpus() -> list[Gpu]:
    """Ask `nvidia-smi`, which is far quicker than importing torch, and apply CUDA_VISIBLE_DEVICES."""
    query = ["--query-gpu=index,uuid,memory.total,memory.free,name", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    cards = {}
    for line in listing.stdout.splitlines():
        if len(fields := [field.strip() for field in line.split(",", 4)]) == 5:
            index, uuid, total, free, name = fields
            cards[index, uuid] = Gpu(name, _bytes(total), _bytes(free))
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
        visible.append(named[0])
    return visible


def _bytes(mebibytes: str) -> int:
    """0 where the card reports no size, as those with unified memory do."""
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else 0
