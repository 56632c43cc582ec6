"""How much memory this process may use, by its control groups and the machine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil


def available_bytes(root: Path = Path("/")) -> int:
    """Return the machine's memory, or a control group's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # A group may have no such file, or the limit `max`.
            limits.append(int(file.read_text()))
    return int(min(limits))


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield where the limits of this process's groups and of their ancestors would be.

    A container may see its own group at the root of the mount, whatever its path is.
    """
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            yield root / mount / each / name
