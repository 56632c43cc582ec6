"""Keeps the pauses of Python's cycle collector short in a process with millions of objects.

A full collection visits every object, and no thread runs meanwhile. So once any has been slow, its
survivors are frozen (`gc.freeze`), and later collections visit only newer objects. Reference counting
still frees a frozen object. Only cycles among them stay, until all are thawed for one collection:
after ten minutes if the heap has shrunk again, and otherwise after an hour.
"""

import gc
import sys
import time
from collections.abc import Callable

_SLOW_S = 0.01
_THAW_SMALL_AFTER_S = 600.0
_THAW_LARGE_AFTER_S = 3600.0
_SMALL_GROWTH = 1.25
"""The heap counts as small up to this multiple of its size at the first freeze."""
_OLDEST_GENERATION = 2


class PauseLimiter:
    """A callback for `gc.callbacks` that freezes and thaws the survivors of collections."""

    def __init__(
        self, slow_s: float = _SLOW_S, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._slow_s = slow_s
        self._clock = clock
        self._started_cpu_s = 0.0
        self._frozen_at: float | None = None
        self._small_blocks = 0.0
        self._is_thawed = False

    def __call__(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._is_thawed = details["generation"] == _OLDEST_GENERATION and self._is_thaw_due()
            if self._is_thawed:
                gc.unfreeze()
                self._frozen_at = None
            self._started_cpu_s = time.thread_time()
        elif time.thread_time() - self._started_cpu_s >= self._slow_s:
            self._freeze()

    def _freeze(self) -> None:
        gc.freeze()
        if not self._small_blocks:
            self._small_blocks = _SMALL_GROWTH * sys.getallocatedblocks()
        if self._is_thawed and self._is_small():
            return  # These are the objects of start-up again, which need no further thaw.
        if self._frozen_at is None:
            self._frozen_at = self._clock()

    def _is_small(self) -> bool:
        return sys.getallocatedblocks() <= self._small_blocks

    def _is_thaw_due(self) -> bool:
        if self._frozen_at is None:
            return False
        frozen_s = self._clock() - self._frozen_at
        if frozen_s < _THAW_SMALL_AFTER_S:
            return False
        return frozen_s >= _THAW_LARGE_AFTER_S or self._is_small()


def limit_pauses() -> None:
    """Tune the collector for a long-running process. Call it once, when start-up is over."""
    gc.freeze()
    gc.set_threshold(4_000, 1, 1)
    gc.callbacks.append(PauseLimiter())
