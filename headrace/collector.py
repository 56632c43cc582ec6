"""Keeps the pauses of Python's cycle collector short in a process with millions of objects.

A full collection visits every object, and no thread runs meanwhile. So once one has been slow, its
survivors are frozen (`gc.freeze`), and later collections visit only newer objects. Reference counting
still frees a frozen object. Only cycles among them stay, until all are thawed for one collection:
soon after the heap has shrunk again, and otherwise once an hour.
"""

import gc
import sys
import time
from collections.abc import Callable

_SLOW_S = 0.015
_THAW_SMALL_AFTER_S = 60.0
_THAW_LARGE_AFTER_S = 3600.0
_SMALL_GROWTH = 1.25
"""The heap counts as small up to this multiple of its size at the first freeze."""
_OLDEST_GENERATION = 2


class PauseLimiter:
    """A callback for `gc.callbacks` that freezes and thaws the survivors of full collections."""

    def __init__(
        self, slow_s: float = _SLOW_S, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._slow_s = slow_s
        self._clock = clock
        self._started_cpu_s = 0.0
        self._frozen_at: float | None = None
        self._small_blocks = 0.0

    def __call__(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] != _OLDEST_GENERATION:
            return
        if phase == "start":
            self._thaw_if_due()
            self._started_cpu_s = time.thread_time()
        elif time.thread_time() - self._started_cpu_s >= self._slow_s:
            self._freeze()

    def _freeze(self) -> None:
        gc.freeze()
        if self._frozen_at is None:
            self._frozen_at = self._clock()
        if not self._small_blocks:
            self._small_blocks = _SMALL_GROWTH * sys.getallocatedblocks()

    def _thaw_if_due(self) -> None:
        if self._frozen_at is None:
            return
        is_small = sys.getallocatedblocks() <= self._small_blocks
        limit_s = _THAW_SMALL_AFTER_S if is_small else _THAW_LARGE_AFTER_S
        if self._clock() - self._frozen_at >= limit_s:
            gc.unfreeze()
            self._frozen_at = None


def limit_pauses() -> None:
    """Tune the collector for a long-running process. Call it once, when start-up is over."""
    gc.freeze()
    gc.set_threshold(10_000, 1, 1)
    gc.callbacks.append(PauseLimiter())
