"""Headrace's own alerts. They have no `run`, so that a document's rules do not take them for its own."""

import asyncio
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import msgspec
import structlog
from msgspec.structs import replace

from headrace.config import Config
from headrace.node.alerts import Alerts
from headrace.node.streams import Streams
from headrace.node.why import Why
from headrace_broker.broker import QUEUED
from headrace_broker.survey import absence
from headrace_dscl.durations import parse_duration
from headrace_dscl.values import format_time
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import StoreError
from headrace_engine.storage.keys import AlertKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.effects import error_value
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.alerting.element import Source
from headrace_services.alerting.incidents import announce
from headrace_services.alerting.records import Event

_TICK_S, _OVER_S = 1.0, 3.0
"""A trouble must be gone for a while, as one that is being retried comes and goes."""
_DIAGNOSES_PER_TICK = 5
_RUN_FAILED, _STAGE_WAITING, _NO_ENDPOINT = (
    f"headrace.{name}" for name in ("run-failed", "stage-waiting", "no-endpoint")
)


class Trouble(NamedTuple):
    name: str
    key: dict[str, str]
    severity: str
    message: str
    row: dict[str, Any] = {}
    is_sudden: bool = False
    """It fires at once."""

    @property
    def subject(self) -> str:
        return msgspec.json.encode((self.name, self.key)).decode()


class HealthMonitor:
    def __init__(
        self,
        runs: Scheduler,
        streams: Streams,
        alerts: Alerts,
        why: Why,
        tree: StateTree,
        config: Config,
    ) -> None:
        self._runs, self._streams, self._alerts, self._config = runs, streams, alerts, config
        self._engine, self._after_s = alerts.engine, parse_duration(config.alerts.after)
        self._failed, self._standing = (
            tree.child(AlertKey.FAILED_RUNS),
            tree.child(AlertKey.STANDING),
        )
        """The events that are firing: by run, and by subject."""
        self._why, self._pending = why, tree.child(AlertKey.UNDIAGNOSED_RUNS)
        """By run: the failures that wait for their diagnosis."""
        self._seen: dict[str, tuple[float, float]] = {}
        """By subject: when a trouble was first and last there."""

    def note(self, run: Run) -> None:
        """That a failure is to have an alert commits with it."""
        if run.state in (State.FAILED, State.STOPPED) and run.fault:
            key, fault = {"document": run.network.name, "run": run.id}, run.fault
            message = f"{run.network.name} {run.state} at {fault.activity}: {fault}"
            if fault.warning:
                message += f"; {fault.warning}"
            trouble = Trouble(_RUN_FAILED, key, "critical", message, dict(error_value(fault)))
            self._pending.set(run.id, trouble)
        elif run.state is State.WAITING and (wait := run.waiting_for) and wait.kind == "rule":
            key, message = (
                {"document": run.network.name, "run": run.id},
                f"A case of {run.network.name} waits for a rule",
            )
            self._pending.set(run.id, Trouble("headrace.no-rule", key, "warning", message))
        elif run.id in self._pending.values or run.id in self._failed.values:
            if missed := self._pending.get(run.id, Trouble):
                self._pending.drop(run.id)
                self._fire(missed, self._failed, run.id)
            self._resolve(self._failed, run.id, f"{run.network.name} is {run.state}")

    async def _diagnosed(self, trouble: Trouble) -> Trouble:
        try:
            async with asyncio.timeout(_TICK_S):
                found = (await self._why.own_alert(trouble.name, trouble.key))["diagnoses"]
        except StoreError:
            raise
        except Exception:  # The alert matters more.
            structlog.get_logger().exception("diagnosis failed", alert=trouble.name)
            return trouble
        causes = found[0]["causes"] if found else []
        words = "".join(f" | Cause: {c['explanation']} Try: {c['suggestion']}" for c in causes[:2])
        return trouble._replace(
            message=trouble.message + words, row=trouble.row | {"causes": causes}
        )

    async def _fire_pending(self) -> None:
        """In a flood of failures, the first few are diagnosed."""
        for number, run in enumerate(list(self._pending.values)):
            if trouble := self._pending.get(run, Trouble):
                told = await self._diagnosed(trouble) if number < _DIAGNOSES_PER_TICK else trouble
                if self._pending.get(run, Trouble) is trouble:
                    self._pending.drop(run)
                    self._fire(told, self._failed, run)
            await asyncio.sleep(0)

    def _fire(self, trouble: Trouble, tree: StateTree, name: str) -> None:
        event = Event(
            os.urandom(16).hex(), trouble.name, "firing", dict(trouble.key), trouble.severity,
            trouble.message, format_time(self._engine.now()), None,
            msgspec.Raw(msgspec.json.encode(trouble.row)),
        )  # fmt: skip
        tree.set(name, event)
        self._publish(event)

    def _resolve(self, tree: StateTree, name: str, message: str = "") -> None:
        if event := tree.get(name, Event):
            tree.drop(name)
            message, now = message or f"Over: {event.message}", format_time(self._engine.now())
            self._publish(replace(event, state="resolved", message=message, time=now))

    def _publish(self, event: Event) -> None:
        inhibits = (_STAGE_WAITING,) * (event.name == _NO_ENDPOINT)
        self._alerts.alert_manager.publish(
            [(event, Source("", "", self._config.alerts.channels, inhibits))]
        )

    async def run_loop(self) -> NoReturn:
        monotonic = asyncio.get_running_loop().time
        began = monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            announce(
                self._engine.incidents, self._alerts.alert_manager, self._config.alerts.channels
            )
            await self._fire_pending()
            now, diagnoses = monotonic(), 0
            for trouble in list(self._troubles()):
                first, _ = self._seen.get(subject := trouble.subject, (now, now))
                self._seen[subject] = first, now
                is_due = trouble.is_sudden or now - first >= self._after_s
                if is_due and subject not in self._standing.values:
                    diagnoses += 1
                    told = (
                        await self._diagnosed(trouble)
                        if diagnoses <= _DIAGNOSES_PER_TICK
                        else trouble
                    )
                    self._fire(told, self._standing, subject)
            for subject in {*self._seen, *self._standing.values}:
                # After a restart, a trouble needs time to show again.
                if now - self._seen.get(subject, (0, began + self._after_s))[1] >= _OVER_S:
                    self._seen.pop(subject, None)
                    self._resolve(self._standing, subject)

    def _troubles(self) -> Iterator[Trouble]:
        engine, runs = self._engine, self._runs.live.values()
        waits = [
            (run, wait)
            for run in runs
            if run.tracker.pipelines
            for wait in run.tracker.waits
            if wait.kind == "service" and wait.reason != QUEUED
        ]
        awaited = {wait.name for _, wait in waits}
        for name in {
            name for network in {run.network for run in runs} for name in network.services
        }:
            balancer, declared = (
                engine.broker.registry.balancers[name],
                self._config.services.get(name),
            )
            is_resting = declared and declared.pool and not (balancer.demand or name in awaited)
            if not (is_resting or any(m.is_live and not m.unreachable for m in balancer.members)):
                why = absence(balancer, (), asyncio.get_running_loop().time())
                message = f"The service {name} has no live endpoint: {why}"
                yield Trouble(_NO_ENDPOINT, {"service": name}, "critical", message)
        for run, wait in waits:
            key = {"document": run.network.name, "run": run.id, "service": wait.name}
            message = f"A stage of {run.network.name} is waiting for {wait.name}: {wait.reason}"
            yield Trouble(_STAGE_WAITING, key, "warning", message)
        if (count := self._streams.letters_waiting) >= self._config.alerts.dead_letters:
            message = f"{count:,} dead letters are waiting; see `headrace dead-letters`"
            yield Trouble("headrace.dead-letters", {}, "warning", message, is_sudden=True)
        if engine.disk_is_low():
            message = "The disk is down to its reserve, so events are refused and pipelines wait"
            yield Trouble("headrace.disk-low", {}, "critical", message, is_sudden=True)
        for tie in self._streams.ties.listing():
            if tie["reason"]:
                key = {name: tie[name] for name in ("stream", "way", "connector")}
                message = f"The {tie['way']} of {tie['stream']} is failing: {tie['reason']}"
                yield Trouble("headrace.connector-failing", key, "critical", message)
        for channel in self._alerts.channels():
            if channel["reason"] and channel["undelivered"]:
                message = f"The channel {channel['name']} is failing: {channel['reason']}"
                yield Trouble(
                    "headrace.channel-failing", {"channel": channel["name"]}, "warning", message
                )
