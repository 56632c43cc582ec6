"""The state of a stateful stage: cells on disk, under the changes of the batches in flight."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from headrace_engine.engine import Engine
from headrace_engine.storage import KeyedStateStore
from headrace_engine.streaming.transaction import BatchTransaction

T = TypeVar("T")
Layer = dict[str, bytes | None]
"""What one step has changed."""


class KeyedState:
    """It is made on the event loop, and used on a worker thread."""

    def __init__(self, store: KeyedStateStore, owner: str) -> None:
        self.owner, self._store, self._loop = owner, store, asyncio.get_running_loop()
        self.in_flight: deque[Layer] = deque()
        self._seen: Layer = {}
        self._changes: Layer = {}

    def begin(self) -> None:
        self._seen = {key: value for layer in self.in_flight for key, value in layer.items()}

    def end(self) -> Layer:
        changes, self._changes, self._seen = self._changes, {}, {}
        return changes

    def put(self, key: str, value: bytes) -> None:
        self._changes[key] = self._seen[key] = value

    def delete(self, key: str) -> None:
        self._changes[key] = self._seen[key] = None

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        wanted = list(keys)
        unseen = [key for key in wanted if key not in self._seen]
        stored = self._wait(self._store.keyed_state(self.owner, unseen)) if unseen else {}
        return stored | {key: value for key in wanted if (value := self._seen.get(key)) is not None}

    def scan(self, start: str, stop: str, limit: int = 2**31) -> list[tuple[str, bytes]]:
        newer = {key: value for key, value in self._seen.items() if start <= key < stop}
        deleted = sum(value is None for value in newer.values())
        stored = self._wait(self._store.scan(self.owner, start, stop, limit + deleted))
        cells = dict(stored) | newer
        return [(key, value) for key in sorted(cells) if (value := cells[key]) is not None][:limit]

    def _wait(self, reading: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(reading, self._loop).result()


class StageState(KeyedState):
    def __init__(self, engine: Engine, owner: str) -> None:
        super().__init__(engine.store, owner)
        self._engine = engine

    async def work(self, work: BatchTransaction, job: Callable[..., T], *args: Any) -> T:
        """Run a job that uses the state. What it changes commits with the batch."""
        self.begin()
        result = await self._engine.work(job, *args)
        self.keep(work, self.end())
        return result

    def keep(self, work: BatchTransaction, changes: Layer) -> None:
        def commit() -> None:
            self._engine.journal.changes.keyed_state.update(
                ((self.owner, key), value) for key, value in changes.items()
            )

        if changes:
            self.in_flight.append(changes)
            work.on_commit.append(commit)
            work.on_durable.append(self.in_flight.popleft)
