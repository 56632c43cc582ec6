"""The reserve of disk space that a server keeps free."""

import shutil
import time
from pathlib import Path

import structlog

from headrace_engine.storage import StoreFullError
from headrace_engine.storage.full_disk import Stall

_CACHE_S = 0.2


class DiskReserve:
    """Says whether the data directory's disk is down to its reserve, cheaply enough for each batch."""

    def __init__(self, directory: Path, reserve_bytes: int, stall: Stall) -> None:
        self._stall = stall
        self._directory = directory
        self._reserve_bytes = reserve_bytes
        self._valid_until = -1.0
        self._is_reached = False

    def is_reached(self) -> bool:
        now = time.monotonic()
        if now > self._valid_until:
            self._valid_until = now + _CACHE_S
            self._is_reached = shutil.disk_usage(self._directory).free < self._reserve_bytes
        return self._is_reached or self._stall.is_on


def log_stall(error: StoreFullError | None) -> None:
    """No alert can be sent meanwhile, as a notice is committed first."""
    if error:
        structlog.get_logger().error("commits wait for room", reason=str(error))
    else:
        structlog.get_logger().info("commits go on")
