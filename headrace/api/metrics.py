"""Metrics, read from the node's own counts when Prometheus asks."""

from collections import Counter
from collections.abc import Iterator
from typing import cast

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from headrace.node.node import Node
from headrace.schemas.streams import RetentionHold
from headrace_engine.log.consumers import ConsumerOffset
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import view

MEDIA_TYPE = CONTENT_TYPE_LATEST


class _NodeCollector(Collector):
    """Collects a node's metrics for one scrape. What needs the store is read beforehand."""

    def __init__(
        self,
        node: Node,
        runs_by_state: dict[str, int],
        consumers: list[ConsumerOffset],
        holds: list[RetentionHold],
    ) -> None:
        self._node = node
        self._runs_by_state = runs_by_state
        self._consumers = consumers
        self._holds = holds

    def collect(self) -> Iterator[Metric]:
        yield self._runs()
        yield self._stream_events()
        yield self._consumer_lag()
        yield self._held_bytes()
        yield from self._services()
        yield self._stage_rows()
        yield GaugeMetricFamily(
            "headrace_disk_low",
            "1 while the disk is down to its reserve.",
            value=self._node.engine.disk_is_low(),
        )
        yield from self._memory()
        yield from self._alerts()

    def _memory(self) -> Iterator[Metric]:
        memory = self._node.engine.memory
        yield GaugeMetricFamily(
            "headrace_memory_used_bytes",
            "Memory of the server and its worker processes.",
            value=memory.used_bytes,
        )
        yield GaugeMetricFamily(
            "headrace_memory_limit_bytes", "The budget of memory.", value=memory.limit_bytes
        )

    def _runs(self) -> Metric:
        runs = GaugeMetricFamily("headrace_runs", "Runs by stored state.", labels=["state"])
        for state in State:
            runs.add_metric([state], self._runs_by_state.get(state, 0))
        return runs

    def _stream_events(self) -> Metric:
        events = CounterMetricFamily("headrace_stream_events", "Events stored.", labels=["stream"])
        for stream in self._node.streams.listing():
            events.add_metric([stream["name"]], stream["events"])
        return events

    def _consumer_lag(self) -> Metric:
        greatest: dict[tuple[str, ...], int] = {}
        for consumer in self._consumers:
            labels = consumer.stream, consumer.kind, consumer.document, consumer.name
            greatest[labels] = max(greatest.get(labels, 0), self._node.consumers.lag(consumer))
        gauge = GaugeMetricFamily(
            "headrace_consumer_lag",
            "Events that a consumer has yet to commit. Of several runs, the greatest.",
            labels=["stream", "kind", "document", "name"],
        )
        for values, lag in greatest.items():
            gauge.add_metric(values, lag)
        return gauge

    def _held_bytes(self) -> Metric:
        gauge = GaugeMetricFamily(
            "headrace_retention_held_bytes",
            "Bytes of events past their retention that are kept for a failed or stopped run.",
            labels=["stream", "document", "run", "state"],
        )
        for hold in self._holds:
            labels = hold["stream"], hold["document"], hold["run"], hold["state"]
            gauge.add_metric(labels, hold["bytes"])
        return gauge

    def _services(self) -> Iterator[Metric]:
        listing = self._node.endpoints.listing()
        endpoints = GaugeMetricFamily(
            "headrace_endpoints", "Endpoints.", labels=["service", "state"]
        )
        counts = Counter((endpoint.service, endpoint.state) for endpoint in listing["endpoints"])
        for labels, count in counts.items():
            endpoints.add_metric(labels, count)
        yield endpoints

        queued = GaugeMetricFamily(
            "headrace_calls_queued", "Calls that wait for an endpoint.", labels=["service"]
        )
        for service in listing["services"]:
            queued.add_metric([service.name], service.queued)
        yield queued

    def _stage_rows(self) -> Metric:
        rows = CounterMetricFamily(
            "headrace_stage_rows",
            "Rows at the stages of live runs.",
            labels=["document", "run", "stage", "count"],
        )
        for run in self._node.runs.live.values():
            if not run.network.pipelines:
                continue
            for activity in view(run)["activities"]:
                for name, count in cast(dict[str, int], activity.get("rows", {})).items():
                    if name != "in_flight":  # It also falls, so it is no counter.
                        rows.add_metric([run.network.name, run.id, activity["id"], name], count)
        return rows

    def _alerts(self) -> Iterator[Metric]:
        alerts = self._node.alerts
        yield GaugeMetricFamily(
            "headrace_alerts_firing",
            "Alerts that are firing.",
            value=len(alerts.alert_manager.firing),
        )
        undelivered = GaugeMetricFamily(
            "headrace_notices_undelivered", "Notices that wait for a channel.", labels=["channel"]
        )
        by_channel: Counter[str] = Counter()
        for channel in alerts.channels():
            by_channel[channel["name"]] += channel["undelivered"]
        for name, count in by_channel.items():
            undelivered.add_metric([name], count)
        yield undelivered


async def exposition(node: Node) -> bytes:
    """Return the metrics of the node and of its process, in Prometheus's text format."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    runs_by_state = await node.engine.store.count_runs_by_state()
    holds = await node.streams.holds.listing()
    offsets = [] if node.stall.is_on else await node.consumers.offsets()  # That needs a commit.
    registry.register(_NodeCollector(node, runs_by_state, offsets, holds))
    return generate_latest(registry)
