"""The feed of what has just happened to runs, endpoints, connectors and alerts.

It serves `GET /v1/events` and the server's log. The latest events are kept in memory only, so a
follower that reconnects can catch up, but not across a restart. An event is handed to followers
only once the change that it reports is durable.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from headrace_engine.engine import Engine
from headrace_engine.tasks import Condition, Scope

_EVENTS_KEPT = 10_000
_KEPT_BYTES_MAX = 16 * 2**20
_BATCH_BYTES = 2**19
"""About the most that a follower holds when it stalls."""
_USUAL_EVENT_BYTES = 256
_KEEPALIVE_S = 15.0


class ServerEvent(NamedTuple):
    """One event. `kind` says what it is about, such as "run", and so which shape `data` has."""

    id: int
    kind: str
    data: Any
    size_bytes: int


class EventBus:
    """Keeps the server's latest events, and hands them to any number of followers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.now = engine.now
        self._events: deque[ServerEvent] = deque()
        self._size_bytes = 0
        self._condition = Condition()
        # Ids follow the clock, so that they go on rising after a restart.
        self.last_id = round(engine.now() * 1e6)

    def publish(self, kind: str, data: object, extra_bytes: int = 0) -> None:
        """Publish an event. `extra_bytes` is the size of any parts that may be large."""
        self.last_id = max(self.last_id + 1, round(self._engine.now() * 1e6))
        event = ServerEvent(self.last_id, kind, data, _USUAL_EVENT_BYTES + extra_bytes)
        events = self._events
        while events and (len(events) >= _EVENTS_KEPT or self._size_bytes > _KEPT_BYTES_MAX):
            self._size_bytes -= events.popleft().size_bytes
        events.append(event)
        self._size_bytes += event.size_bytes
        self._condition.notify_all()

    async def follow(self, after_id: int, scope: Scope) -> AsyncIterator[list[ServerEvent]]:
        """Yield the events after an id, in batches, until the scope is halted.

        If nothing happens, it yields an empty batch now and then. The follower can then send a
        keepalive, as a proxy would cut a silent connection.
        """

        def has_news() -> bool:
            return bool(self._events) and self._events[-1].id > after_id

        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_KEEPALIVE_S):
                    await self._condition.wait_for(has_news, scope)
            events = self._since(after_id)
            await self._engine.journal.durable()
            yield events
            if events:
                after_id = events[-1].id

    def _since(self, after_id: int) -> list[ServerEvent]:
        """Return one batch of the events that follow an id."""
        newer = list(takewhile(lambda event: event.id > after_id, reversed(self._events)))
        batch = []
        size_bytes = 0
        while newer and size_bytes < _BATCH_BYTES:
            batch.append(newer.pop())
            size_bytes += batch[-1].size_bytes
        return batch
