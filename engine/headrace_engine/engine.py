"""The engine: the infrastructure that every run, pipeline and connector of one store shares.

It holds the store and its journal, the log, the broker, the clock and the worker threads. It knows
nothing of runs: `workflow/` executes a run on it, and `runtime/` decides which runs execute.

`Engine.open` checks and migrates the store, and then keeps the journal committing for as long as
its block lasts. If a commit fails, memory is ahead of the disk, so the block ends with `StoreError`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from headrace_broker.broker import Broker
from headrace_dscl.declare import Vocabulary
from headrace_dscl.elements.document import Stream
from headrace_dscl.network import Network
from headrace_engine.admission import BatchAdmission
from headrace_engine.crashes.background import Background
from headrace_engine.crashes.guard import CrashGuard
from headrace_engine.crashes.record import CrashRecord
from headrace_engine.incidents import SEGMENT_DAMAGED, Incidents
from headrace_engine.inputs import Inputs
from headrace_engine.log.metadata import LogMetadata
from headrace_engine.network_cache import NetworkCache
from headrace_engine.storage import Store
from headrace_engine.storage.inventory import refuse_mismatch
from headrace_engine.storage.journal import Journal
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.migrations import format_1_until_us, migrate
from headrace_engine.storage.spilling import SpillSpace
from headrace_engine.storage.state_cleaner import StateCleaner
from headrace_engine.storage.state_tree import StateTree, load_tree
from headrace_engine.system_clock import CautiousClock
from headrace_engine.tasks import task_group
from headrace_engine.workers import WorkerPool

if TYPE_CHECKING:
    from headrace_engine.log.compaction import Compactor
    from headrace_engine.log.streams import Log
    from headrace_engine.process_pool import ProcessPool
    from headrace_engine.sandbox import Sandbox

TableReader = Callable[[Stream | None, int], Any]
"""Returns the rows of a lookup table, given its declaration and the memory budget in bytes. It may
block, and returns the same object until the rows change."""


def _never() -> bool:
    return False


class EngineOptions(Struct, frozen=True, kw_only=True):
    """What an engine is told about the world around it."""

    now: Callable[[], float] = time.time
    """Seconds since 1970. Waiting is left to the event loop, so replace both to control time."""
    inputs: Inputs = field(default_factory=Inputs)
    tables: Mapping[str, TableReader] = {}
    """The lookup tables that the operator has configured."""
    disk_is_low: Callable[[], bool] = _never
    """While it is true, sources, pipelines and compaction wait."""
    spill_space: SpillSpace | None = None
    """Where work that does not fit in memory may put the rest."""
    check_segments: bool = True
    """Whether to refuse a store whose segment files do not match its database."""
    crash_record: CrashRecord | None = None
    """A server has one, as it starts the same work again after a crash."""


class Engine:
    """One open store, with the log, broker, clock and threads that work on it. Use `open`."""

    def __init__(
        self,
        journal: Journal,
        broker: Broker,
        vocabulary: Vocabulary,
        options: EngineOptions,
        workers: WorkerPool,
        log_metadata: LogMetadata,
        incidents: Incidents,
        format_1_until_us: int | None,
    ) -> None:
        self.journal = journal
        self.store = journal.store
        self.broker = broker
        self.memory = broker.memory
        self.admission = BatchAdmission(self.memory)
        self.state_cleaner = StateCleaner(journal)
        self.incidents = incidents
        self.crash_guard = CrashGuard(options.crash_record, incidents, journal, options.now)
        self.background = Background(incidents, self.crash_guard)
        self.heads = log_metadata.heads
        """By stream: its `StreamHead`. Unlike `log`, this is there without importing Arrow."""
        self.format_1_until_us = format_1_until_us
        """Events that arrived until then were stored by format 1, and keep its reading of times."""
        self.now = options.now
        self.inputs = options.inputs
        self.tables = options.tables
        self.disk_is_low = options.disk_is_low
        self.spill_space = options.spill_space
        self.up_since = self.now()
        self.expiry_clock = CautiousClock(self.now)
        """The clock to delete old data by. It ignores a sudden step forward."""
        self.work = workers.run
        self.work_on = workers.run_sized
        self._workers = workers
        self._log_metadata = log_metadata
        self._networks = NetworkCache(vocabulary, self.memory.limit_bytes)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        store: Store,
        broker: Broker,
        vocabulary: Vocabulary,
        options: EngineOptions | None = None,
    ) -> AsyncIterator[Engine]:
        """Take over a store and a broker, and close both when the block ends."""
        options = options or EngineOptions()
        async with (
            aclosing(store),
            _closing_endpoints(broker),
            aclosing(WorkerPool()) as workers,
            task_group() as tasks,
        ):
            if options.check_segments:
                await refuse_mismatch(store)
            await migrate(store)
            until_us = await format_1_until_us(store)
            journal = Journal(store)
            journal.before_commit.append(broker.memory.is_short)
            background: list[asyncio.Task[None]] = [tasks.create_task(journal.run_loop())]
            log_metadata = await LogMetadata.load(journal)
            incidents = Incidents(await load_tree(journal, Owner.INCIDENTS), options.now)
            engine = cls(
                journal, broker, vocabulary, options, workers, log_metadata, incidents, until_us
            )
            if options.check_segments:  # Otherwise a log file may be ahead of the database.
                clean = partial(store.reclaim_space, partial(_report_damaged_log_file, incidents))
                supervised = engine.background.supervise("log-cleaner", clean)
                background.append(tasks.create_task(supervised))
            await engine.state_cleaner.load()
            cleaning = engine.background.restart("state-cleaner", engine.state_cleaner.run_loop)
            background.append(tasks.create_task(cleaning))
            yield engine
            await journal.durable()
            for task in background:
                task.cancel()

    @cached_property
    def log(self) -> Log:
        """The streams. The first use imports Arrow, which plain control flow does without."""
        from headrace_engine.log.streams import Log

        return Log(self.journal, self._log_metadata, self._workers, self.incidents, self.now)

    @cached_property
    def processes(self) -> ProcessPool:
        """Admits jobs to worker processes. The first use imports multiprocessing."""
        from headrace_engine.process_pool import ProcessPool

        return ProcessPool(self.memory.workers)

    @cached_property
    def sandbox(self) -> Sandbox:
        """Computes the expressions that may run away."""
        from headrace_engine.sandbox import Sandbox

        return Sandbox(self.processes)

    @cached_property
    def compactor(self) -> Compactor:
        """Moves the log's batches into segment files. The first use imports Arrow."""
        from headrace_engine.log.compaction import Compactor

        return Compactor(self.log, self.disk_is_low, self.crash_guard)

    async def load_tree(self, owner: str) -> StateTree:
        """Read an owner's entries from the store. Keep one tree for each owner in memory."""
        return await load_tree(self.journal, owner)

    def compile(self, source: bytes, file: str) -> Network:
        """Return a document's activity network, from a cache, as many runs share one."""
        return self._networks.compile(source, file)


@asynccontextmanager
async def _closing_endpoints(broker: Broker) -> AsyncIterator[None]:
    try:
        yield
    finally:
        await broker.registry.close()


def _report_damaged_log_file(incidents: Incidents, file: str, problem: str) -> None:
    message = f"Headrace cannot free the space of {file}: {problem}"
    incidents.report(SEGMENT_DAMAGED, {"segment": file}, message, {})
