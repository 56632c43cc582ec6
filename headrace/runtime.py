"""The one runtime behind `headrace run`, `try`, `embed` and `serve`.

`open_runtime` assembles an engine, its catalog, its scheduler and the services that runs use. The
four ways of running Headrace differ only in the options that they pass, and in what they put
around it:

| | Store | Inputs | Around it |
| --- | --- | --- | --- |
| `run` | A data directory | Bounded files, and the document's connectors | `cli/job/job.py` |
| `try` | A scratch folder | A replay of a server's streams | `node/trial.py` |
| `embed` | A data directory | Live | `node/embedding.py` |
| `serve` | The same, or PostgreSQL | Live | `embed`, and `api/serve.py` |

Each service is made on first use, because it imports Arrow, and a document of plain control flow
must start without that.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_engine.engine import Engine, EngineOptions
from headrace_engine.listeners import Listeners
from headrace_engine.log.consumers import (
    ConsumerOffset,
    ConsumerRegistry,
    InMemoryOffsets,
    OffsetProvider,
)
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import Declarations
from headrace_engine.runtime.repository import RunRepository
from headrace_engine.runtime.scheduler import Scheduler, SchedulerState
from headrace_engine.stages import ALERTS
from headrace_engine.storage import Store
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import task_group
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.ports import AlertSink
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.status import BindingStatus
from headrace_services.warehouse.messages import Limits

if TYPE_CHECKING:
    from headrace_engine.runtime.pipeline_runs import PipelineRuns
    from headrace_services.alerting.channels import Channel
    from headrace_services.alerting.manager import AlertManager
    from headrace_services.connectors.manager import ConnectorManager
    from headrace_services.ingest.stream_writer import StreamWriter
    from headrace_services.warehouse.warehouse import Warehouse

Loop = Callable[[], Coroutine[Any, Any, object]]
_SERVICE_OWNERS = Owner.ALERTS, Owner.CATALOG, Owner.CONNECTORS, Owner.FIELDS


class RuntimeOptions(Struct, frozen=True, kw_only=True):
    """All that sets one runtime apart from another, beside its store and its broker."""

    engine: EngineOptions = field(default_factory=EngineOptions)
    connectors: Mapping[str, Connector] = {}
    channels: Mapping[str, Channel] = {}
    query_limits: Limits = Limits()
    follows_files: bool = True
    """If false, a source of files reads them as far as they go, and then ends."""
    sends_notices: bool = True
    """If false, alerts are only appended to their stream, and `<notify>` does nothing."""


class _NoNotices:
    """The alert sink of a runtime that must reach nobody."""

    def retire(self, which: Retirement) -> None:
        """Its alerts have gone nowhere, so there is nothing to resolve."""

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        """The notice is dropped."""


class Runtime:
    """An engine with its catalog, its scheduler and its services. Use `open_runtime`."""

    def __init__(
        self,
        engine: Engine,
        options: RuntimeOptions,
        tasks: asyncio.TaskGroup,
        repository: RunRepository,
        scheduler_state: SchedulerState,
        trees: Mapping[str, StateTree],
    ) -> None:
        self.engine = engine
        self.catalog = Catalog(trees[Owner.CATALOG])
        self.scheduler = Scheduler(
            engine,
            repository,
            scheduler_state,
            tasks,
            self._alert_sink,
            lambda: self.warehouse,
        )
        self.connector_changes: Listeners[BindingStatus] = Listeners()
        """Told of each source or sink that has begun or ceased to fail."""
        self._options = options
        self._tasks = tasks
        self._trees = trees
        self._loops: list[asyncio.Task[object]] = []
        self._stream_writers: dict[str, StreamWriter] = {}
        self.catalog.changes.add(self._update_writers)

    def start(self) -> None:
        """Take up what cancelled runs and handlers have left to do. Register endpoints first.

        A node does the same by itself, so that it can supervise the loop.
        """
        self.scheduler.resume_clean_ups()
        self.keep_running(self.scheduler.follow_orders)

    def keep_running(self, loop: Loop) -> None:
        """Run a background loop until the runtime closes."""
        self._loops.append(self._tasks.create_task(loop()))

    @cached_property
    def alert_manager(self) -> AlertManager:
        from headrace_services.alerting.manager import AlertManager

        tree = self._trees[Owner.ALERTS]
        return AlertManager(self.engine, tree, self._options.channels, self._tasks)

    @cached_property
    def warehouse(self) -> Warehouse:
        from headrace_services.warehouse.warehouse import Warehouse

        return Warehouse(self.engine, self.catalog, self._options.query_limits)

    @cached_property
    def connectors(self) -> ConnectorManager:
        from headrace_services.connectors.manager import ConnectorManager

        return ConnectorManager(
            self.engine,
            self.catalog,
            self._trees[Owner.CONNECTORS],
            self._options.connectors,
            self.stream_writer,
            self.connector_changes.notify,
            is_once=not self._options.follows_files,
        )

    @cached_property
    def pipeline_runs(self) -> PipelineRuns:
        from headrace_engine.runtime.pipeline_runs import PipelineRuns

        return PipelineRuns(self.engine, self.scheduler)

    @cached_property
    def consumers(self) -> ConsumerRegistry:
        """The registry of consumer offsets. A new kind of consumer adds its provider here."""
        from headrace_engine.runtime.pipeline_offsets import NextRunOffsets, RunOffsets

        inheritance = self.scheduler.environment.inheritance
        providers: list[OffsetProvider] = [
            RunOffsets(self.engine, self.pipeline_runs, inheritance),
            NextRunOffsets(self.engine, self.catalog, inheritance),
            InMemoryOffsets(self.connectors.sink_offsets),
            InMemoryOffsets(self._alert_delivery_offsets),
        ]
        return ConsumerRegistry(self.engine.log, providers)

    def stream_writer(self, stream: str) -> StreamWriter:
        """Return the writer through which all events from outside enter a stream."""
        from headrace_services.ingest.stream_writer import StreamWriter

        if stream not in self._stream_writers:
            tree = self._trees[Owner.FIELDS]
            self._stream_writers[stream] = StreamWriter(self.engine, stream, tree, self._tasks)
            self._update_writer(stream)
        return self._stream_writers[stream]

    def _update_writers(self, declared: Declarations) -> None:
        for stream in declared.streams.keys() & self._stream_writers.keys():
            self._update_writer(stream)

    def _update_writer(self, stream: str) -> None:
        if record_format := self.catalog.record_format(stream):
            self._stream_writers[stream].declare(record_format)

    def _alert_delivery_offsets(self) -> list[ConsumerOffset]:
        offset = self.alert_manager.offset
        return [
            ConsumerOffset(
                stream=ALERTS, kind="alert-delivery", name="", offset=offset, is_running=True
            )
        ]

    def _alert_sink(self) -> AlertSink:
        return self.alert_manager if self._options.sends_notices else _NoNotices()

    async def _close(self) -> None:
        made = vars(self)  # A cached property is there once it has been used.
        if "warehouse" in made:
            self.warehouse.close()
        if "connectors" in made:
            await self.connectors.close()
        for loop in self._loops:
            loop.cancel()


@asynccontextmanager
async def open_runtime(
    store: Store, broker: Broker, options: RuntimeOptions
) -> AsyncIterator[Runtime]:
    """Take over a store and a broker. Stop or drain the runs before the block ends."""
    async with (
        Engine.open(store, broker, VOCABULARY, options.engine) as engine,
        task_group() as tasks,
    ):
        repository = await RunRepository.open(engine)
        scheduler_state = await SchedulerState.load(engine)
        trees = {owner: await engine.load_tree(owner) for owner in _SERVICE_OWNERS}
        runtime = Runtime(engine, options, tasks, repository, scheduler_state, trees)
        try:
            yield runtime
        finally:
            await runtime._close()
