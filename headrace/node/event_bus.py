"""What has just happened to runs, endpoints and alerts, for those who are watching."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from headrace_engine.engine import Engine
from headrace_engine.tasks import Condition, Scope

KEPT, _SILENCE_S = 10_000, 15.0


class Item(NamedTuple):
    id: int
    kind: str
    data: Any


class EventBus:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.now = engine, engine.now
        self._items: deque[Item] = deque(maxlen=KEPT)
        self._condition = Condition()
        # Ids follow the clock, so that they go on rising after a restart.
        self.last = round(engine.now() * 1e6)

    def tell(self, kind: str, data: object) -> None:
        self.last = max(self.last + 1, round(self._engine.now() * 1e6))
        self._items.append(Item(self.last, kind, data))
        self._condition.notify_all()

    async def after(self, last: int, scope: Scope) -> AsyncIterator[list[Item]]:
        """An empty list now and then, as a proxy would cut a silent connection."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SILENCE_S):
                    await self._condition.wait_for(
                        lambda: self._items and self._items[-1].id > last,  # noqa: B023
                        scope,
                    )
            items = list(takewhile(lambda item: item.id > last, reversed(self._items)))[::-1]  # noqa: B023
            await self._engine.journal.durable()
            yield items
            last = items[-1].id if items else last
