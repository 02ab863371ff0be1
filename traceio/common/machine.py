"""What this machine has."""

import os
from contextlib import suppress
from pathlib import Path


def memory_bytes() -> int:
    """Its memory, or a container's share of it. Where neither is known, that of a laptop."""
    memory = 16 << 30
    with suppress(AttributeError, ValueError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # with no limit, the file says "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
