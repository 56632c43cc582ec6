"""What has just happened to runs, endpoints and alerts, for those who are watching."""

from collections import deque
from collections.abc import AsyncIterator
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

from headrace_engine.engine import Engine
from headrace_engine.rows import jsonrows
from headrace_engine.stages import ALERTS
from headrace_engine.tasks import Bell, Scope

KEPT = 10_000


class Item(NamedTuple):
    id: int
    kind: str
    data: dict[str, Any]


class News:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._items: deque[Item] = deque(maxlen=KEPT)
        self._bell = Bell()
        # Ids follow the clock, so that they go on rising after a restart.
        self.last = round(engine.now() * 1e6)

    def tell(self, kind: str, data: dict[str, Any]) -> None:
        self.last = max(self.last + 1, round(self._engine.now() * 1e6))
        self._items.append(Item(self.last, kind, data))
        self._bell.ring()

    async def after(self, last: int, scope: Scope) -> AsyncIterator[list[Item]]:
        while True:
            await self._bell.until(lambda: self._items and self._items[-1].id > last, scope)  # noqa: B023
            items = list(takewhile(lambda item: item.id > last, reversed(self._items)))[::-1]  # noqa: B023
            await self._engine.journal.durable()
            yield items
            last = items[-1].id

    async def relay_alerts(self) -> NoReturn:
        stream = self._engine.log[ALERTS]
        offset = stream.head.size
        while True:
            await stream.has(offset, Scope())
            if (
                offset := max(offset, stream.head.size - KEPT, stream.head.first)
            ) == stream.head.size:
                continue
            table = await stream.read(offset)
            for alert in await self._engine.work_on(
                table.get_total_buffer_size(), jsonrows.records, table
            ):
                self.tell("alert", alert)
                offset += 1
