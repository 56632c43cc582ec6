"""Notices when the system clock is set, by comparing it with the event loop's monotonic one."""

import asyncio
from collections.abc import Callable

AHEAD_MAX_US = 60_000_000
"""How far a time may lie ahead of the system clock before one of the two is taken to be wrong."""
_STEP_MIN_S = 1.0


class StepDetector:
    """Tells a step of the system clock from the passing of time."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._monotonic = asyncio.get_running_loop().time
        self._checked = self._monotonic()
        self._offset_s = now() - self._checked
        self.steady_since: float | None = None
        """After a step: the time of the check before it, by the clock as it is now."""

    def check(self) -> float:
        """Return by how many seconds the clock has been set forward since the last check, or 0."""
        before = self._monotonic()
        now = self._now()
        after = self._monotonic()
        if after - before > _STEP_MIN_S / 4:
            return 0.0  # The process was paused between the readings.
        step_s = now - after - self._offset_s
        self._offset_s = now - after
        last_check = self._checked
        self._checked = after
        if abs(step_s) < _STEP_MIN_S:
            return 0.0
        self.steady_since = last_check + self._offset_s
        return step_s


class CautiousClock:
    """The system clock, less whatever it has been set forward by since this process began.

    It tells how old things are when they are to be deleted, so that a wrong clock deletes nothing.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._steps = StepDetector(now)
        self._stepped_s = 0.0

    def __call__(self) -> float:
        self._stepped_s += self._steps.check()
        return self._now() - max(self._stepped_s, 0.0)
