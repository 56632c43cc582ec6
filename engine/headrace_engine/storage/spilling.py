"""The disk space that queries may use, for what does not fit in memory."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from headrace_engine.storage.directory import scratch_folder, scratch_root

RESERVE_BYTES = 256 * 2**20
"""The default of `--reserve`."""


class SpillSpace:
    """Shares out what a data directory's disk has free beyond its reserve."""

    def __init__(self, directory: Path, reserve_bytes: int = RESERVE_BYTES) -> None:
        self._directory = directory.resolve()
        self.folder = scratch_root(self._directory)
        self._reserve_bytes = reserve_bytes
        self._promised_bytes = 0

    def free_bytes(self) -> int:
        """Return what is free beyond the reserve, which is negative once that is in use."""
        return shutil.disk_usage(self._directory).free - self._reserve_bytes

    def unpromised_bytes(self) -> int:
        return max(self.free_bytes() - self._promised_bytes, 0)

    def lend_folder(self) -> AbstractContextManager[Path]:
        return scratch_folder(self._directory)

    @contextmanager
    def quota(self) -> Iterator[int]:
        """Promise half of the space that is left. The rest is for events and for other queries."""
        size_bytes = self.unpromised_bytes() // 2
        self._promised_bytes += size_bytes
        try:
            yield size_bytes
        finally:
            self._promised_bytes -= size_bytes


def has_spilled(folder: Path | None) -> bool:
    """Return whether a worker's folder has data. DuckDB keeps an empty lock file there."""
    if folder is None:
        return False
    return any(not file.name.endswith("_owner") for file in folder.glob("*"))
