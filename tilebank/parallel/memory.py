"""How much memory this process may use."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MIN_BYTES = 64 << 20  # so that a budget stays positive, however near a limit the process is


def available_memory(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The bytes of memory that this process may use.

    That is the machine's, or less in a container, in a scheduler's job, or under `ulimit -v` or `-d`.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *_group_limits(groups, own), *_room_under_ulimits()])


def _group_limits(groups: Path, own: Path) -> Iterator[int]:
    """The memory limits of this process's cgroup and of every one above, in version 1 or 2."""
    for line in _text(own).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, names = groups, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            top, names = groups / controllers, ["memory.limit_in_bytes"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            for name in names:
                with suppress(ValueError):  # "max", or no such file
                    yield int(_text(top / folder / name))


def _room_under_ulimits() -> Iterator[int]:
    """The bytes that are left under each ulimit.

    These limits count what is mapped, used or not, and libraries and threads have mapped a GB or more.
    """
    for kind, counted in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            mapped = re.search(rf"{counted}:\s*(\d+) kB", _text(Path("/proc/self/status")))
            yield max(limit - (int(mapped[1]) << 10 if mapped else 0), MIN_BYTES)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
