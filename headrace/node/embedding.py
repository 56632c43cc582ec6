"""Putting a node together, and taking it down."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from headrace import config
from headrace.language import VOCABULARY
from headrace.node.alerts import Alerts
from headrace.node.documents import Documents
from headrace.node.endpoints import Endpoints
from headrace.node.health import HealthMonitor
from headrace.node.node import Node, Settings
from headrace.node.retention import Retention
from headrace.node.streams import Streams
from headrace.node.why import Why
from headrace_broker.broker import Broker
from headrace_broker.kit.service import Service
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.stages import ALERTS
from headrace_engine.storage import Store
from headrace_engine.storage.directory import clear_scratch
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import task_group
from headrace_services.alerting.manager import AlertManager
from headrace_services.connectors.manager import ConnectorManager
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.warehouse.warehouse import Warehouse


@asynccontextmanager
async def embed(
    data: str | Path,
    services: Mapping[str, Service | str] | None = None,
    settings: Settings = Settings(),  # noqa: B008  # It is frozen.
    now: Callable[[], float] = time.time,
    store: Store | None = None,
) -> AsyncIterator[Node]:
    """Run Headrace inside this program. Leaving the block lets calls under way finish."""
    broker, named = Broker(), config.read(settings.config)
    provisions = named.provisions(broker.registry, named.services)
    connectors = named.opened_connectors(named.connectors)
    channels = named.opened_channels(named.channels)
    tables = named.opened_tables(named.tables, may_come_later=True)
    # Whoever shares a store has checked its segments on joining. A takeover must not wait for them.
    is_embedded = store is None
    store = store or SqliteStore(Path(data))
    async with (
        Engine.open(store, broker, VOCABULARY, now, check_segments=is_embedded) as engine,
        task_group() as tasks,
    ):
        clear_scratch(Path(data))
        node = Node(
            engine,
            Path(data),
            settings,
            named,
            Scheduler(engine, tasks, await engine.load_tree(Owner.ORDERS)),
        )
        node.endpoints = Endpoints(
            broker, await engine.load_tree(Owner.ENDPOINTS), node.news, named.allow
        )
        for name, provider in (services or {}).items():
            broker.provide(name, provider)
        for provision in provisions:
            provision.start(now)
        fields, counts = await engine.load_tree(Owner.FIELDS), await engine.load_tree(Owner.COUNTS)
        node.streams = Streams(engine, node.runs, node.receipts, fields, counts, tasks)
        engine.tables = tables
        engine.warehouse = node.warehouse = Warehouse(
            engine, await engine.load_tree(Owner.WAREHOUSE), named.query
        )
        engine.alert_manager = alert_manager = AlertManager(
            engine, await engine.load_tree(Owner.ALERTS), channels, tasks
        )
        alert_manager.on_event = partial(node.news.tell, "alert")
        node.alerts = Alerts(engine, alert_manager)
        node.streams.ties = ties = ConnectorManager(
            engine,
            await engine.load_tree(Owner.CONNECTORS),
            connectors,
            node.streams.stream_writer,
            partial(node.news.tell, "connector"),
        )
        ties.resume()
        evidence = EvidenceSource(engine, node.runs.live, ties.listing, node.endpoints.departures)
        node.why = Why(evidence, node.runs, node.alerts)
        node.watch = HealthMonitor(
            node.runs,
            node.streams,
            node.alerts,
            node.why,
            await engine.load_tree(Owner.OWN_ALERTS),
            named,
        )
        node.retention = Retention(
            engine,
            node.runs,
            await engine.load_tree(Owner.RETENTION),
            lambda stream: [*ties.delivered(stream), *[alert_manager.offset] * (stream == ALERTS)],
        )
        node.documents = Documents(
            engine, node.runs, await engine.load_tree(Owner.APPLIED), node.declare
        )
        compactor = engine.log.compactor
        compactor.complain = lambda stream, reason: node.news.tell(
            "compaction", {"stream": stream, "reason": reason}
        )
        chores = [
            tasks.create_task(chore())
            for chore in (
                node.runs.run_loop,
                node.keep_house,
                alert_manager.run_loop,
                node.watch.run_loop,
                compactor.run_loop,
            )
        ]
        try:
            yield node
            await node.drain()
            await alert_manager.close()
        finally:
            node.endpoints.close()
            node.warehouse.close()
            await ties.close()
        for chore in chores:
            chore.cancel()
