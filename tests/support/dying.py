"""Sudden deaths of a node in virtual time.

A death is a commit that fails, after which the crash file is put back as it was at the death.
"""

import asyncio
import random
import threading
from contextlib import suppress

import headrace
from headrace_broker.computing import MarkingExecutor
from headrace_engine.storage import StoreError
from headrace_engine.storage.directory import CRASH_FILE
from headrace_engine.virtual_time import VirtualTimeLoop
from support.faults import FailingStore
from support.world import EPOCH, CrashError


class DyingStore(FailingStore):
    """A store whose process can die at any instant, on any thread."""

    def __init__(self, directory, rng):
        super().__init__(directory, rng)
        self._crash_file = directory / CRASH_FILE
        self._lock = threading.Lock()
        self._remains = None

    def die(self):
        """Commit nothing more, and keep the crash file as it is now."""
        with self._lock:
            if self._remains is None and self._crash_file.exists():
                self._remains = self._crash_file.read_bytes()
                self._stores_last_commit = False
                self.fail_after(0)

    def fail_after(self, commits):
        super().fail_after(0 if self._remains else commits)

    @property
    def has_died(self):
        return self._remains is not None

    def leave_remains(self):
        """Call this once the node has ended, as that deletes the crash file."""
        if self._remains:
            self._crash_file.write_bytes(self._remains)


class Host:
    """Runs one life of a node after another, with a service that can end them."""

    def __init__(self, folder, config=None):
        self.folder = folder
        self.deaths = 0
        self.is_armed = True
        self.is_foreseen = False
        self.now = EPOCH
        self._settings = headrace.Settings(config)
        self.service = service = headrace.Service("s")

        @service.operation
        async def die():
            self.die()

        @service.operation
        def die_on_a_thread():
            self.die()

        @service.operation
        async def hang():
            await asyncio.sleep(20)

        @service.operation
        async def die_later():
            await asyncio.sleep(15)
            self.die()

    def die(self):
        if self.is_armed:
            self._store.die()

    def live(self, *documents, for_s=45, first=None, is_killed=False):
        """Return the runs by name, and the incidents. Return None if the process has died."""
        with suppress(StoreError, CrashError):
            life = self._live(documents, for_s, first, is_killed)
            return asyncio.run(life, loop_factory=VirtualTimeLoop)
        self.deaths += 1
        if not self.is_foreseen:
            self._store.leave_remains()
        return None

    def live_until_stable(self, *documents, for_s=45):
        outcome = self.live(*documents, for_s=for_s)
        while outcome is None:
            assert self.deaths < 10, "a crash loop"
            outcome = self.live(for_s=for_s)
        return outcome

    async def _live(self, documents, for_s, first, is_killed):
        loop = asyncio.get_running_loop()
        loop.set_default_executor(MarkingExecutor())  # As a server does.
        self._store = store = DyingStore(self.folder, random.Random(0))
        services = {"s": self.service}
        try:
            async with headrace.embed(
                self.folder, services, self._settings, lambda: self.now + loop.time(), store
            ) as node:
                await asyncio.gather(*map(node.submit, documents))
                if first:
                    await first(node)
                await asyncio.sleep(for_s)
                if is_killed:
                    store.die()
                if store.has_died:
                    raise CrashError
                runs = (await node.queries.listing(None, None, None, 100))["runs"]
                return {run["name"]: run["state"] for run in runs}, list(node.engine.incidents)
        finally:
            self.now += loop.time()
