"""`headrace.embed`: puts a node together around a runtime, and takes it down again."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from headrace import config
from headrace.node.alerts import Alerts
from headrace.node.applied import AppliedDocuments
from headrace.node.catalog_updates import CatalogUpdates
from headrace.node.dead_letters import DeadLetters
from headrace.node.diagnoser import Diagnoser
from headrace.node.disk import DiskReserve, log_stall
from headrace.node.documents import Documents
from headrace.node.duplicates import DuplicateGuard
from headrace.node.endpoints import AllowList, Endpoints
from headrace.node.event_bus import EventBus
from headrace.node.health import HealthMonitor
from headrace.node.holds import RetentionHolds
from headrace.node.housekeeping import Housekeeping
from headrace.node.isolation import IsolationTimer
from headrace.node.node import Node, Settings
from headrace.node.reads import CancelledReads
from headrace.node.receipts import Receipts
from headrace.node.retention import Retention
from headrace.node.run_commands import RunCommands
from headrace.node.run_deletion import RunDeletion
from headrace.node.run_queries import RunQueries
from headrace.node.schedules import Schedules
from headrace.node.streams import Streams
from headrace.node.unnamed import UnnamedDocuments
from headrace.node.validation import DocumentValidator
from headrace.runtime import Loop, Runtime, RuntimeOptions, open_runtime
from headrace_broker.broker import Broker
from headrace_broker.kit.service import Service
from headrace_broker.memory.budget import MemoryBudget
from headrace_engine.crashes.background import TaskFailure
from headrace_engine.crashes.record import CrashRecord
from headrace_engine.engine import EngineOptions
from headrace_engine.inputs import Inputs
from headrace_engine.runtime.parking import Parking
from headrace_engine.runtime.pipeline_offsets import report_expired
from headrace_engine.storage import Store
from headrace_engine.storage.directory import clear_scratch
from headrace_engine.storage.full_disk import Stall
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.spilling import SpillSpace
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import Scope
from headrace_engine.workflow.run import Run
from headrace_services.alerting.records import Event
from headrace_services.diagnosis.evidence import EvidenceSource


@asynccontextmanager
async def embed(
    data: str | Path,
    services: Mapping[str, Service | str] | None = None,
    settings: Settings = Settings(),  # noqa: B008  # It is frozen.
    now: Callable[[], float] = time.time,
    store: Store | None = None,
) -> AsyncIterator[Node]:
    """Run Headrace inside this program. Leaving the block lets calls under way finish."""
    directory = Path(data)
    named = config.read(settings.config)
    broker = Broker(
        allows=AllowList(named.allow).allows,
        accepts_registrations=True,
        memory=MemoryBudget(settings.memory_bytes),
    )
    provisions = named.provisions(broker.registry, named.services)
    stall = Stall(log_stall)
    options = RuntimeOptions(
        connectors=named.opened_connectors(named.connectors),
        channels=named.opened_channels(named.channels),
        query_limits=named.query,
        engine=EngineOptions(
            now=now,
            inputs=Inputs(is_live=True),
            tables=named.opened_tables(named.tables, may_come_later=True),
            disk_is_low=DiskReserve(directory, settings.reserve_bytes, stall).is_reached,
            spill_space=SpillSpace(directory, settings.reserve_bytes),
            # A node checks a shared store's segments on joining, so that a takeover need not.
            check_segments=store is None,
        ),
    )
    async with _open_guarded(
        directory, store or SqliteStore(directory, stall=stall), broker, options
    ) as runtime:
        clear_scratch(directory)
        node, loops = await _assemble(runtime, directory, settings, named, stall)
        with closing(node.endpoints):
            for name, provider in (services or {}).items():
                broker.provide(name, provider)
            for provision in provisions:
                provision.start(now)
            runtime.connectors.follow_catalog()
            runtime.scheduler.resume_clean_ups()
            background = runtime.engine.background
            background.failures.add(_log_failure)
            for name, loop in loops.items():
                runtime.keep_running(partial(background.supervise, name, loop))
            yield node
            await node.drain()
            await runtime.alert_manager.close()


@asynccontextmanager
async def _open_guarded(
    directory: Path, store: Store, broker: Broker, options: RuntimeOptions
) -> AsyncIterator[Runtime]:
    """Open a runtime with a crash record. Any way out of the block, even an error, is no crash."""
    with closing(CrashRecord(directory)) as record:
        options = replace(options, engine=replace(options.engine, crash_record=record))
        async with open_runtime(store, broker, options) as runtime:
            try:
                yield runtime
            finally:
                record.close()  # Closing the runtime may take long, and be cut short.


def _log_failure(failure: TaskFailure) -> None:
    structlog.get_logger().error(
        "task failed", task=failure.task, retry_in_s=failure.retry_in_s, exc_info=failure.error
    )


async def _assemble(
    runtime: Runtime, directory: Path, settings: Settings, named: config.Config, stall: Stall
) -> tuple[Node, dict[str, Loop]]:
    """Make the node's parts and connect their listeners. Also return the loops, by name."""
    engine = runtime.engine
    scheduler = runtime.scheduler
    catalog = runtime.catalog
    load = engine.load_tree
    draining = Scope()
    events = EventBus(engine)
    receipts = Receipts(engine)
    endpoints = Endpoints(engine.broker, await load(Owner.ENDPOINTS), events)

    applied = AppliedDocuments(await load(Owner.APPLIED))
    unnamed = UnnamedDocuments(
        catalog, await load(Owner.UNNAMED_RUNS), engine.incidents, runtime.connectors
    )
    updates = CatalogUpdates(engine, catalog, unnamed)
    await updates.complete_migration(applied)
    validator = DocumentValidator(engine, catalog, runtime.connectors.connectors, endpoints, named)
    cancelled_reads = CancelledReads(engine, await load(Owner.CANCELLED_READS))
    cancelled_reads.drop_expired()
    inheritance = scheduler.environment.inheritance
    duplicates = DuplicateGuard(engine, runtime.pipeline_runs, cancelled_reads, inheritance)
    queries = RunQueries(engine, scheduler)
    retention = Retention(engine, catalog, runtime.consumers, await load(Owner.RETENTION))
    holds = RetentionHolds(engine, retention, runtime.consumers, stall)
    streams = Streams(runtime, receipts, DeadLetters(runtime, await load(Owner.COUNTS)), holds)

    alerts = Alerts(engine, runtime.alert_manager)
    evidence = EvidenceSource(engine, scheduler, runtime.connectors.listing, endpoints.departures)
    diagnoser = Diagnoser(evidence, scheduler, alerts)
    health = HealthMonitor(
        scheduler, streams, alerts, diagnoser, await load(Owner.OWN_ALERTS), named
    )
    run_deletion = RunDeletion(engine, scheduler, stall)
    housekeeping = Housekeeping(
        engine,
        run_deletion,
        Schedules(engine, scheduler, applied),
        retention,
        receipts,
        settings.retain_runs_s,
        draining,
    )

    _publish_events(runtime, events)
    catalog.changes.add(partial(report_expired, engine, inheritance))
    scheduler.repository.transitions.add(health.on_transition)
    scheduler.repository.transitions.add(unnamed.note_transition)
    scheduler.repository.transitions.add(cancelled_reads.note)
    scheduler.departures.add(cancelled_reads.note)  # A batch may commit while it is cancelled.
    run_deletion.deletions.add(alerts.resolve_for_deleted_runs)
    run_deletion.deletions.add(unnamed.note_deleted)

    node = Node(
        runtime,
        directory,
        named,
        draining,
        stall,
        validator=validator,
        commands=RunCommands(runtime, validator, updates, duplicates, receipts, queries),
        queries=queries,
        documents=Documents(runtime, applied, validator, updates, duplicates),
        streams=streams,
        endpoints=endpoints,
        alerts=alerts,
        diagnoser=diagnoser,
        events=events,
    )
    loops: dict[str, Loop] = {
        "orders": scheduler.follow_orders,
        "parking": Parking(engine, scheduler).run_loop,
        "schedules": housekeeping.start_scheduled_runs,
        "retention": housekeeping.expire_events,
        "receipts": housekeeping.expire_receipts,
        "run-deletion": housekeeping.delete_runs,
        "alerts": runtime.alert_manager.run_loop,
        "health": health.run_loop,
        "isolation": IsolationTimer(engine, alerts, node.commands).run_loop,
        "compaction": engine.compactor.run_loop,
    }
    return node, loops


def _publish_events(runtime: Runtime, events: EventBus) -> None:
    """Pass what happens in the runtime on to those who watch the server."""

    def publish_transition(run: Run) -> None:
        events.publish("run", {"id": run.id, "name": run.network.name, "state": run.state.value})

    def publish_alert(event: Event) -> None:
        events.publish("alert", event, len(event.row) + len(event.message))

    runtime.scheduler.repository.transitions.add(publish_transition)
    runtime.alert_manager.events.add(publish_alert)
    runtime.connector_changes.add(partial(events.publish, "connector"))
    runtime.engine.compactor.failures.add(partial(events.publish, "compaction"))
