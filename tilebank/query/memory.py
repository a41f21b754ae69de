"""How much memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path


def available_memory(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's, or less in a container or a scheduler's job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    group = Path(own.read_text().rpartition("0::/")[2].strip() if own.exists() else "")
    for folder in (group, *group.parents):
        with suppress(OSError, ValueError):
            limits.append(int((groups / folder / "memory.max").read_text()))
    return min(limits)
