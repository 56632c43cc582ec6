"""What runs share: the store, the broker, the streams, a clock and worker threads."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from headrace_broker.broker import Broker
from headrace_dscl.declare import Vocabulary
from headrace_dscl.network import Network
from headrace_engine.journal import Journal
from headrace_engine.lifecycle import State
from headrace_engine.place import Place
from headrace_engine.run import Run
from headrace_engine.store import RunRecord, Store
from headrace_engine.tasks import task_group

if TYPE_CHECKING:
    from headrace_engine.log import Log

T = TypeVar("T")
WORKERS = max(2, min(os.cpu_count() or 1, 8))


class Engine:
    def __init__(self, store: Store, broker: Broker, now: Callable[[], float]) -> None:
        self.store, self.broker, self.now = store, broker, now
        self.journal = Journal(store)
        self.heads = Place(self.journal, "streams")
        self._workers = ThreadPoolExecutor(WORKERS, "worker")
        self._digests: WeakKeyDictionary[Network, str] = WeakKeyDictionary()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, store: Store, broker: Broker, now: Callable[[], float] = time.time
    ) -> AsyncIterator["Engine"]:
        """Takes over the store and the broker. A failed commit ends the block with `StoreError`.

        `now` gives seconds since 1970, and waiting is left to the event loop: replace both to
        control time.
        """
        async with aclosing(cls(store, broker, now)) as engine, task_group() as tasks:
            writer = tasks.create_task(engine.journal.write())
            engine.heads = await engine.place("streams")
            yield engine
            await engine.journal.durable()
            writer.cancel()

    async def aclose(self) -> None:
        # A worker may be reading the store through the event loop, so the loop must not block.
        await asyncio.to_thread(self._workers.shutdown, cancel_futures=True)
        await self.broker.close()
        await self.store.close()

    @cached_property
    def log(self) -> "Log":
        """The streams. Asking for them imports Arrow."""
        from headrace_engine.log import Log

        return Log(self)

    def work(self, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run something that computes, off the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._workers, job, *args)

    async def place(self, owner: str) -> Place:
        return Place.load(self.journal, owner, await self.store.entries(owner))

    def keep(self, network: Network) -> str:
        """Store a document, and give its digest."""
        if network not in self._digests:
            digest = self._digests[network] = hashlib.sha256(network.source).hexdigest()[:32]
            self.journal.changes.documents[digest] = network.source
        return self._digests[network]

    def create(self, network: Network, values: Mapping[str, Any]) -> Run:
        now = self.now()
        # Ids in order of time keep the store's writes close together.
        run_id = f"{int(now * 1000):011x}{os.urandom(6).hex()}"
        record = RunRecord(run_id, network.name, "", State.INITIALISED, now, None, None)
        run = Run(self, record, network, Place(self.journal, run_id))
        run.assign(values)
        run.save()
        return run

    async def load(self, record: RunRecord, members: Vocabulary) -> Run:
        network = Network(await self.store.document(record.document), record.name, members)
        return Run(self, record, network, await self.place(record.id))
