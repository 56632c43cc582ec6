"""One timer for the deadlines of all calls.

An `asyncio.timeout` for each call would be a tenth of a quick call's cost.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_GRAIN_S = 0.005
"""Deadlines this close together expire together, so that a flood of them needs few scans."""


class Deadlines:
    """Cancels each task that is still registered when its deadline passes."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.due: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def start(self, deadline: float) -> asyncio.Task[Any]:
        """Cancel the current task at `deadline`, unless `stop` is called first. Return the task."""
        task = asyncio.current_task(self.loop)
        assert task
        self.due[task] = deadline
        if deadline < self._next:
            self._arm(deadline)
        return task

    def stop(self, task: asyncio.Task[Any]) -> bool:
        """Remove a task's deadline. Return whether it was cancelled by the deadline alone."""
        return self.due.pop(task, None) is None and task.uncancel() == 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Put the current task's deadline off by the time that the block takes, if it has one."""
        task = asyncio.current_task(self.loop)
        if task is None or task not in self.due:
            yield
            return
        left_s = self.due[task] - self.loop.time()
        self.due[task] = math.inf
        try:
            yield
        finally:
            self.start(self.loop.time() + left_s)

    def _arm(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = moment
        self._timer = self.loop.call_at(moment, self._expire)

    def _expire(self) -> None:
        now = max(self.loop.time(), self._next)
        self._next = math.inf
        expired = [task for task, deadline in self.due.items() if deadline <= now]
        for task in expired:
            del self.due[task]
            task.cancel()
        earliest = min(self.due.values(), default=math.inf)
        if earliest < math.inf:
            self._arm(max(earliest, now + _GRAIN_S))
