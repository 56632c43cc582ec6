"""What runs share: the store, the broker, the streams, a clock and worker threads."""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from headrace_broker.broker import Broker
from headrace_dscl.declare import Vocabulary
from headrace_dscl.elements.document import Stream
from headrace_dscl.network import Network, digest
from headrace_engine.helpers import Helpers
from headrace_engine.incidents import Incidents
from headrace_engine.questions import Answers
from headrace_engine.stages import ATTEMPTS
from headrace_engine.storage import RunRecord, Store
from headrace_engine.storage.inventory import refuse_mismatch
from headrace_engine.storage.journal import Journal
from headrace_engine.storage.keys import Owner, RunKey
from headrace_engine.storage.migrations import migrate
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.system_clock import CautiousClock
from headrace_engine.tasks import task_group
from headrace_engine.workflow.alerting import Alerting
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.risks import Risks
from headrace_engine.workflow.rulebook import Rulebook
from headrace_engine.workflow.run import Origin, Run

if TYPE_CHECKING:
    from headrace_engine.log.streams import Log

T = TypeVar("T")
SMALL_BYTES = 2**15
_NETWORKS_KEPT = 256
WORKERS = max(2, min(os.cpu_count() or 1, 8))


class Engine:
    def __init__(
        self, store: Store, broker: Broker, members: Vocabulary, now: Callable[[], float]
    ) -> None:
        self.store, self.broker, self.now = store, broker, now
        self.journal = Journal(store)
        self.heads = StateTree(self.journal, Owner.STREAM_HEADS)
        self.manifest = StateTree(self.journal, Owner.SEGMENTS)
        self.segment_garbage = StateTree(self.journal, Owner.SEGMENT_GARBAGE)
        self.lost_events = StateTree(self.journal, Owner.LOST_EVENTS)
        self._workers = ThreadPoolExecutor(WORKERS, "worker")
        self.inheritance = StateTree(self.journal, Owner.INHERITANCE)
        """Where the pipelines that start from the last run have come to."""
        self.state_locks: set[str] = set()
        self.live = False
        """Whether streams are fed as things happen, and not from files."""
        self.finite: Collection[str] = ()
        """The streams that come from files all the same."""
        self.tables: Mapping[str, Callable[[Stream | None], Any]] = {}
        """The operator's tables. Each call may block, and gives the same rows until they change."""
        self.warehouse: Answers | None = None
        self.helpers = Helpers()
        self.replaying = False
        """Whether the past is being dealt out to the streams, as if it were live and never quiet."""
        self.rulebook = Rulebook(self, StateTree(self.journal, Owner.RULES))
        self.incidents = Incidents(StateTree(self.journal, Owner.INCIDENTS), now)
        self.risks: Risks | None = None
        """There once a run has asked for `$risk`."""
        self.spread: Callable[[Run, Literal["stop", "cancel"]], object] = lambda run, event: None
        """Does to the document's other runs what a handler has done to this one."""
        self.up_since = now()
        self.expiry_clock = CautiousClock(now)
        self.alert_manager: Alerting | None = None
        self.start: Callable[[Run], object] = bool
        """Takes each run that another has made."""
        self.disk_is_low: Callable[[], bool] = bool
        self.on_state: Callable[[Run], object] = bool
        self.attempts: list[dict[str, Any]] | None = None
        """Events for the stream `attempts`, which is kept only once a run has asked for it."""
        self._members = members
        self._networks: OrderedDict[str, Network] = OrderedDict()
        self.journal.before_commit.append(self._log_attempts)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        store: Store,
        broker: Broker,
        members: Vocabulary,
        now: Callable[[], float] = time.time,
        check_segments: bool = True,
    ) -> AsyncIterator["Engine"]:
        """Takes over the store and the broker. A failed commit ends the block with `StoreError`.

        `now` gives seconds since 1970, and waiting is left to the event loop: replace both to
        control time. With `check_segments`, a store whose segments are not its own is refused.
        """
        async with aclosing(cls(store, broker, members, now)) as engine, task_group() as tasks:
            if check_segments:
                await refuse_mismatch(store)
            await migrate(store)
            writer = tasks.create_task(engine.journal.write())
            engine.heads = await engine.load_tree(Owner.STREAM_HEADS)
            engine.manifest = await engine.load_tree(Owner.SEGMENTS)
            engine.segment_garbage = await engine.load_tree(Owner.SEGMENT_GARBAGE)
            engine.lost_events = await engine.load_tree(Owner.LOST_EVENTS)
            engine.inheritance = await engine.load_tree(Owner.INHERITANCE)
            engine.rulebook = Rulebook(engine, await engine.load_tree(Owner.RULES))
            engine.incidents = Incidents(await engine.load_tree(Owner.INCIDENTS), now)
            engine.attempts = [] if ATTEMPTS in engine.heads.values else None
            yield engine
            await engine.journal.durable()
            writer.cancel()

    async def aclose(self) -> None:
        # A worker may be reading the store through the event loop, so the loop must not block.
        await asyncio.to_thread(self._workers.shutdown, cancel_futures=True)
        await self.broker.registry.close()
        await self.store.aclose()

    @cached_property
    def log(self) -> "Log":
        """The streams. Asking for them imports Arrow."""
        from headrace_engine.log.streams import Log

        return Log(self)

    def work(self, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run something that computes, off the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._workers, job, *args)

    async def work_on(self, size_bytes: int, job: Callable[..., T], *args: Any) -> T:
        """The same for a job whose cost follows its size. A small one costs less than the handover."""
        return job(*args) if size_bytes <= SMALL_BYTES else await self.work(job, *args)

    async def load_tree(self, owner: str) -> StateTree:
        return StateTree.load(self.journal, owner, await self.store.entries(owner))

    def _log_attempts(self) -> None:
        if self.attempts:
            self.log.append_records(ATTEMPTS, self.attempts)
            self.attempts.clear()

    def compile(self, source: bytes, file: str) -> Network:
        """A document's network. Many runs of one document share it."""
        key = f"{file} {digest(source)}"
        if key not in self._networks:
            self._networks[key] = Network(source, file, self._members)
        self._networks.move_to_end(key)
        network = self._networks[key]
        if len(self._networks) > _NETWORKS_KEPT:
            self._networks.popitem(last=False)
        return network

    def create(
        self, network: Network, values: Mapping[str, Any], origin: Origin | None = None
    ) -> Run:
        now, network = self.now(), self.rulebook.amended(network)
        # Ids in order of time list runs in order, and keep the store's writes close together.
        run_id = f"{int(now * 1e6):013x}{os.urandom(5).hex()}"
        record = RunRecord(run_id, network.name, "", State.INITIALISED, now, None, None)
        tree = StateTree(self.journal, run_id)
        if origin:
            tree.set(RunKey.ORIGIN, origin)
        run = Run(self, record, network, tree)
        run.adopt(network, values)
        return run

    async def network_of(self, record: RunRecord, tree: StateTree) -> Network:
        source = await self.store.document(record.document)
        if not (origin := tree.get(RunKey.ORIGIN, Origin)):
            return self.compile(source, record.name)
        family = record.name.removesuffix(f".{origin.workflow}")
        return self.compile(source, family).rooted(origin.workflow)

    async def load(self, record: RunRecord) -> Run:
        tree = await self.load_tree(record.id)
        return Run(self, record, await self.network_of(record, tree), tree)
