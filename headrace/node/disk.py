"""The reserve of disk space that a server keeps free."""

import shutil
import time
from pathlib import Path

_CACHE_S = 0.2


class DiskReserve:
    """Says whether the data directory's disk is down to its reserve, cheaply enough for each batch."""

    def __init__(self, directory: Path, reserve_bytes: int) -> None:
        self._directory = directory
        self._reserve_bytes = reserve_bytes
        self._valid_until = -1.0
        self._is_reached = False

    def is_reached(self) -> bool:
        now = time.monotonic()
        if now > self._valid_until:
            self._valid_until = now + _CACHE_S
            self._is_reached = shutil.disk_usage(self._directory).free < self._reserve_bytes
        return self._is_reached
