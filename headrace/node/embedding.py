"""`headrace.embed`: puts a node together around a runtime, and takes it down again."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

from headrace import config
from headrace.node.alerts import Alerts
from headrace.node.catalog import Catalog
from headrace.node.disk import DiskReserve
from headrace.node.documents import Documents
from headrace.node.endpoints import Endpoints
from headrace.node.event_bus import EventBus
from headrace.node.health import HealthMonitor
from headrace.node.node import Node, Settings
from headrace.node.receipts import Receipts
from headrace.node.retention import Retention
from headrace.node.streams import Streams
from headrace.node.why import Why
from headrace.runtime import Runtime, RuntimeOptions, open_runtime
from headrace_broker.broker import Broker
from headrace_broker.kit.service import Service
from headrace_engine.engine import EngineOptions
from headrace_engine.inputs import Inputs
from headrace_engine.runtime.parking import Parking
from headrace_engine.stages import ALERTS
from headrace_engine.storage import Store
from headrace_engine.storage.directory import clear_scratch
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.workflow.run import Run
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
    broker = Broker()
    named = config.read(settings.config)
    provisions = named.provisions(broker.registry, named.services)
    options = RuntimeOptions(
        connectors=named.opened_connectors(named.connectors),
        channels=named.opened_channels(named.channels),
        query_limits=named.query,
        engine=EngineOptions(
            now=now,
            inputs=Inputs(is_live=True),
            tables=named.opened_tables(named.tables, may_come_later=True),
            disk_is_low=DiskReserve(directory, settings.reserve_bytes).is_reached,
            # A node checks a shared store's segments on joining, so that a takeover need not.
            check_segments=store is None,
        ),
    )
    async with open_runtime(store or SqliteStore(directory), broker, options) as runtime:
        clear_scratch(directory)
        node = await _assemble(runtime, directory, settings, named)
        with closing(node.endpoints):
            for name, provider in (services or {}).items():
                broker.provide(name, provider)
            for provision in provisions:
                provision.start(now)
            _start(runtime, node)
            yield node
            await node.drain()
            await runtime.alert_manager.close()


async def _assemble(
    runtime: Runtime, directory: Path, settings: Settings, named: config.Config
) -> Node:
    engine = runtime.engine
    scheduler = runtime.scheduler
    load = engine.load_tree

    def delivered(stream: str) -> list[int]:
        offsets = list(runtime.connectors.delivered(stream))
        if stream == ALERTS:
            offsets.append(runtime.alert_manager.offset)
        return offsets

    events = EventBus(engine)
    receipts = Receipts(engine)
    streams = Streams(runtime, receipts, await load(Owner.COUNTS))
    retention = Retention(engine, scheduler, await load(Owner.RETENTION), delivered)
    catalog = Catalog(streams, runtime.warehouse, retention)
    documents = Documents(engine, scheduler, await load(Owner.APPLIED), catalog.declare)
    own_alerts = await load(Owner.OWN_ALERTS)
    endpoints = Endpoints(engine.broker, await load(Owner.ENDPOINTS), events, named.allow)
    alerts = Alerts(engine, runtime.alert_manager)
    evidence = EvidenceSource(engine, scheduler, runtime.connectors.listing, endpoints.departures)
    why = Why(evidence, scheduler, alerts)
    health = HealthMonitor(scheduler, streams, alerts, why, own_alerts, named)
    return Node(
        runtime,
        directory,
        settings,
        named,
        news=events,
        receipts=receipts,
        endpoints=endpoints,
        streams=streams,
        catalog=catalog,
        documents=documents,
        retention=retention,
        alerts=alerts,
        why=why,
        watch=health,
    )


def _start(runtime: Runtime, node: Node) -> None:
    """Connect the listeners, and start the loops that only a server has."""
    events = node.news

    def publish_transition(run: Run) -> None:
        events.tell("run", {"id": run.id, "name": run.network.name, "state": run.state.value})

    transitions = runtime.scheduler.repository.transitions
    transitions.add(publish_transition)
    transitions.add(node.watch.note)
    runtime.alert_manager.events.add(partial(events.tell, "alert"))
    runtime.connector_changes.add(partial(events.tell, "connector"))
    runtime.engine.compactor.failures.add(partial(events.tell, "compaction"))

    runtime.connectors.resume()
    runtime.start()
    runtime.keep_running(Parking(runtime.engine, runtime.scheduler).run_loop)
    runtime.keep_running(node.keep_house)
    runtime.keep_running(runtime.alert_manager.run_loop)
    runtime.keep_running(node.watch.run_loop)
    runtime.keep_running(runtime.engine.compactor.run_loop)
