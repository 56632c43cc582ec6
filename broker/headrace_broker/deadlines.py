"""One timer for the deadlines of all calls. `asyncio.timeout` would be a tenth of a quick call's cost."""

import asyncio
import math
from typing import Any

_GRAIN_S = 0.005
"""Deadlines this close together end together, so that a flood of them is not looked through one by one."""


class Deadlines:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.due: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def start(self, deadline: float) -> asyncio.Task[Any]:
        """Cancel the present task at that time, unless `stop` comes first."""
        task = asyncio.current_task(self.loop)
        assert task
        self.due[task] = deadline
        if deadline < self._next:
            self._arm(deadline)
        return task

    def stop(self, task: asyncio.Task[Any]) -> bool:
        """Whether the deadline has cancelled it, and nothing else has."""
        return self.due.pop(task, None) is None and task.uncancel() == 0

    def _arm(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next, self._timer = moment, self.loop.call_at(moment, self._expire)

    def _expire(self) -> None:
        now, self._next = max(self.loop.time(), self._next), math.inf
        for task in [task for task, deadline in self.due.items() if deadline <= now]:
            del self.due[task]
            task.cancel()
        if self.due:
            self._arm(max(min(self.due.values()), now + _GRAIN_S))
