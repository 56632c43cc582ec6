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
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import view

MEDIA_TYPE = CONTENT_TYPE_LATEST


class _Snapshot(Collector):
    def __init__(self, node: Node, census: dict[str, int]) -> None:
        self._node, self._census = node, census

    def collect(self) -> Iterator[Metric]:
        node = self._node
        runs = GaugeMetricFamily("headrace_runs", "Runs by stored state.", labels=["state"])
        for state in State:
            runs.add_metric([state], self._census.get(state, 0))
        events = CounterMetricFamily("headrace_stream_events", "Events stored.", labels=["stream"])
        for stream in node.streams.listing():
            events.add_metric([stream["name"]], stream["events"])
        known = node.endpoints.listing()
        endpoints = GaugeMetricFamily(
            "headrace_endpoints", "Endpoints.", labels=["service", "state"]
        )
        for pair, count in Counter((e["service"], e["state"]) for e in known["endpoints"]).items():
            endpoints.add_metric(pair, count)
        queued = GaugeMetricFamily(
            "headrace_calls_queued", "Calls that wait for an endpoint.", labels=["service"]
        )
        for service in known["services"]:
            queued.add_metric([service["name"]], service["queued"])
        rows = CounterMetricFamily(
            "headrace_stage_rows",
            "Rows at the stages of live runs.",
            labels=["document", "run", "stage", "count"],
        )
        for run in node.runs.live.values():
            for activity in view(run)["activities"] if run.network.pipelines else ():
                for name, count in cast(dict[str, int], activity.get("rows", {})).items():
                    if name != "in_flight":
                        rows.add_metric([run.network.name, run.id, activity["id"], name], count)
        disk = GaugeMetricFamily(
            "headrace_disk_low",
            "1 while the disk is down to its reserve.",
            value=node.engine.disk_is_low(),
        )
        firing = GaugeMetricFamily(
            "headrace_alerts_firing",
            "Alerts that are firing.",
            value=len(node.alerts.alert_manager.firing),
        )
        undelivered = GaugeMetricFamily(
            "headrace_notices_undelivered", "Notices that wait for a channel.", labels=["channel"]
        )
        waiting: Counter[str] = Counter()
        for channel in node.alerts.channels():
            waiting[channel["name"]] += channel["undelivered"]
        for name, count in waiting.items():
            undelivered.add_metric([name], count)
        yield from (runs, events, endpoints, queued, rows, disk, firing, undelivered)


async def exposition(node: Node) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Snapshot(node, await node.engine.store.census()))
    return generate_latest(registry)
