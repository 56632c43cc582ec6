"""Headrace's own alerts, such as `headrace.run-failed`.

They have no `run`, so that a document's rules do not take them for the document's own alerts.

There are two kinds. An alert about a run follows from a change of the run's state: `on_transition` stores
it as pending in the same transaction, so a crash cannot lose it, and the next tick fires it. The
other kind is found by polling: once a second, `_issues` lists what is wrong at present. Such an
issue fires once it has lasted for the configured `alerts.after`, and resolves once it has been gone
for a few seconds. Before an alert fires, its likeliest cause is added to its message.
"""

import asyncio
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import msgspec
import structlog
from msgspec.structs import replace

from headrace.config import Config
from headrace.node import holds
from headrace.node.alerts import Alerts
from headrace.node.diagnoser import Diagnoser
from headrace.node.streams import Streams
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
from headrace_services.alerting.incidents import announce
from headrace_services.alerting.records import Event
from headrace_services.alerting.rule import Source

_TICK_S = 1.0
_RESOLVE_AFTER_S = 3.0
"""An issue must be gone for this long, because a failure that is being retried comes and goes."""
_DIAGNOSES_PER_TICK = 5
"""In a flood of issues, only the first few are diagnosed."""
_CAUSES_IN_MESSAGE = 2
_RUN_FAILED = "headrace.run-failed"
_STAGE_WAITING = "headrace.stage-waiting"
_NO_ENDPOINT = "headrace.no-endpoint"
_DISK_LOW = "headrace.disk-low"


class HealthIssue(NamedTuple):
    """Something that is wrong, and the contents of the alert for it. It is stored as an array."""

    name: str
    key: dict[str, str]
    severity: str
    message: str
    row: dict[str, Any] = {}
    is_sudden: bool = False
    """Whether the alert fires without waiting for `alerts.after`."""

    @property
    def subject(self) -> str:
        """What identifies the issue from one tick to the next."""
        return msgspec.json.encode((self.name, self.key)).decode()


class _Sighting(NamedTuple):
    """When polling first and last found an issue, on the event loop's clock."""

    first: float
    last: float


class HealthMonitor:
    """Watches runs, services, connectors, channels, memory and the disk, and raises alerts about them."""

    def __init__(
        self,
        runs: Scheduler,
        streams: Streams,
        alerts: Alerts,
        diagnoser: Diagnoser,
        tree: StateTree,
        config: Config,
    ) -> None:
        self._runs = runs
        self._streams = streams
        self._alerts = alerts
        self._diagnoser = diagnoser
        self._config = config
        self._engine = alerts.engine
        self._fire_after_s = parse_duration(config.alerts.after)
        self._pending = tree.child(AlertKey.UNDIAGNOSED_RUNS)
        """By run: the issue that waits to be diagnosed and fired."""
        self._firing_for_runs = tree.child(AlertKey.FAILED_RUNS)
        """By run: the event of its firing alert."""
        self._firing_for_issues = tree.child(AlertKey.STANDING)
        """By subject: the event of the firing alert for a polled issue."""
        self._sightings: dict[str, _Sighting] = {}

    def on_transition(self, run: Run) -> None:
        """Take note of a run's new state, in the transaction that changes the state."""
        document = run.network.name
        key = {"document": document, "run": run.id}
        fault = run.fault
        if run.state in (State.FAILED, State.STOPPED) and fault:
            message = f"{document} {run.state} at {fault.activity}: {fault}"
            if fault.warning:
                message += f"; {fault.warning}"
            issue = HealthIssue(_RUN_FAILED, key, "critical", message, dict(error_value(fault)))
            self._pending.set(run.id, issue)
        elif run.state is State.WAITING and (wait := run.waiting_for) and wait.kind == "rule":
            message = f"A case of {document} waits for a rule"
            self._pending.set(run.id, HealthIssue("headrace.no-rule", key, "warning", message))
        elif run.id in self._pending.values or run.id in self._firing_for_runs.values:
            # A failure that was over before the next tick still gets its alert.
            if unfired := self._pending.get(run.id, HealthIssue):
                self._pending.drop(run.id)
                self._fire(unfired, self._firing_for_runs, run.id)
            self._resolve(self._firing_for_runs, run.id, f"{document} is {run.state}")

    async def run_loop(self) -> NoReturn:
        monotonic = asyncio.get_running_loop().time
        started = monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            announce(
                self._engine.incidents, self._alerts.alert_manager, self._config.alerts.channels
            )
            await self._fire_pending()
            now = monotonic()
            await self._fire_lasting_issues(now)
            self._resolve_past_issues(now, started)

    async def _fire_pending(self) -> None:
        """Fire the alerts about runs that `on_transition` has stored."""
        for number, run_id in enumerate(list(self._pending.values)):
            if issue := self._pending.get(run_id, HealthIssue):
                diagnosed = (
                    await self._with_causes(issue) if number < _DIAGNOSES_PER_TICK else issue
                )
                # The run may have changed its state again during the diagnosis.
                if self._pending.get(run_id, HealthIssue) is issue:
                    self._pending.drop(run_id)
                    self._fire(diagnosed, self._firing_for_runs, run_id)
            await asyncio.sleep(0)

    async def _fire_lasting_issues(self, now: float) -> None:
        fired = 0
        for issue in list(self._issues()):
            subject = issue.subject
            first = self._sightings[subject].first if subject in self._sightings else now
            self._sightings[subject] = _Sighting(first, now)
            is_due = issue.is_sudden or now - first >= self._fire_after_s
            if is_due and subject not in self._firing_for_issues.values:
                if issue.name == _DISK_LOW:
                    issue = await self._with_holds(issue)
                diagnosed = await self._with_causes(issue) if fired < _DIAGNOSES_PER_TICK else issue
                self._fire(diagnosed, self._firing_for_issues, subject)
                fired += 1

    def _resolve_past_issues(self, now: float, started: float) -> None:
        for subject in {*self._sightings, *self._firing_for_issues.values}:
            sighting = self._sightings.get(subject)
            # An alert from before a restart has no sighting. Its issue needs time to show again.
            last_seen = sighting.last if sighting else started + self._fire_after_s
            if now - last_seen >= _RESOLVE_AFTER_S:
                self._sightings.pop(subject, None)
                self._resolve(self._firing_for_issues, subject)

    async def _with_holds(self, issue: HealthIssue) -> HealthIssue:
        """Return the issue with the runs that hold retention back, if any do."""
        found = await self._streams.holds.listing()
        if not found:
            return issue
        message = f"{issue.message}. {holds.summary(found)}"
        return issue._replace(message=message, row=issue.row | {"holds": found})

    async def _with_causes(self, issue: HealthIssue) -> HealthIssue:
        """Return the issue with the causes of its likeliest diagnosis in its message and its row."""
        try:
            async with asyncio.timeout(_TICK_S):
                diagnoses = (await self._diagnoser.own_alert(issue.name, issue.key))["diagnoses"]
        except StoreError:
            raise
        except Exception:  # The alert matters more than its diagnosis.
            structlog.get_logger().exception("diagnosis failed", alert=issue.name)
            return issue
        causes = diagnoses[0]["causes"] if diagnoses else []
        message = issue.message
        for cause in causes[:_CAUSES_IN_MESSAGE]:
            message += f" | Cause: {cause['explanation']} Try: {cause['suggestion']}"
        return issue._replace(message=message, row=issue.row | {"causes": causes})

    def _fire(self, issue: HealthIssue, firing: StateTree, name: str) -> None:
        event = Event(
            id=os.urandom(16).hex(),
            name=issue.name,
            state="firing",
            key=dict(issue.key),
            severity=issue.severity,
            message=issue.message,
            time=format_time(self._engine.now()),
            run=None,
            row=msgspec.Raw(msgspec.json.encode(issue.row)),
        )
        firing.set(name, event)
        self._publish(event)

    def _resolve(self, firing: StateTree, name: str, message: str = "") -> None:
        event = firing.get(name, Event)
        if not event:
            return
        firing.drop(name)
        message = message or f"Over: {event.message}"
        now = format_time(self._engine.now())
        self._publish(replace(event, state="resolved", message=message, time=now))

    def _publish(self, event: Event) -> None:
        # A service with no endpoint makes its stages wait, which then needs no notice of its own.
        inhibits = (_STAGE_WAITING,) if event.name == _NO_ENDPOINT else ()
        source = Source("", "", self._config.alerts.channels, inhibits)
        self._alerts.alert_manager.publish([(event, source)])

    def _issues(self) -> Iterator[HealthIssue]:
        """Yield everything that polling finds to be wrong at present."""
        yield from self._service_issues()
        count = self._streams.dead_letters.count
        if count >= self._config.alerts.dead_letters:
            message = f"{count:,} dead letters are waiting; see `headrace dead-letters`"
            yield HealthIssue("headrace.dead-letters", {}, "warning", message, is_sudden=True)
        if self._engine.disk_is_low():
            message = "The disk is down to its reserve, so events are refused and pipelines wait"
            yield HealthIssue(_DISK_LOW, {}, "critical", message, is_sudden=True)
        memory = self._engine.memory
        if memory.is_short():
            message = (
                f"Memory is short: {memory.used_bytes >> 20:,} of {memory.limit_bytes >> 20:,} MiB "
                "are in use, so sources, large uploads and new runs wait"
            )
            yield HealthIssue("headrace.memory-short", {}, "critical", message)
        for binding in self._streams.connectors.listing():
            if binding["reason"]:
                stream = binding["stream"]
                key = {"stream": stream, "way": binding["way"], "connector": binding["connector"]}
                message = f"The {binding['way']} of {stream} is failing: {binding['reason']}"
                yield HealthIssue("headrace.connector-failing", key, "critical", message)
        for channel in self._alerts.channels():
            if channel["reason"] and channel["undelivered"]:
                key = {"channel": channel["name"]}
                message = f"The channel {channel['name']} is failing: {channel['reason']}"
                yield HealthIssue("headrace.channel-failing", key, "warning", message)

    def _service_issues(self) -> Iterator[HealthIssue]:
        """Yield each live run's services that have no endpoint, and its stages that wait for one."""
        runs = self._runs.live.values()
        waits = [
            (run, wait)
            for run in runs
            if run.tracker.pipelines
            for wait in run.tracker.waits
            if wait.kind == "service" and wait.reason != QUEUED
        ]
        awaited = {wait.name for _, wait in waits}
        networks = {run.network for run in runs}
        for name in {name for network in networks for name in network.services}:
            balancer = self._engine.broker.registry.balancers[name]
            declared = self._config.services.get(name)
            if declared and declared.pool and not (balancer.demand or name in awaited):
                continue  # A pool may have no endpoint while nothing calls it.
            if not any(state.is_live and not state.unreachable for state in balancer.endpoints):
                reason = absence(balancer, (), asyncio.get_running_loop().time())
                message = f"The service {name} has no live endpoint: {reason}"
                yield HealthIssue(_NO_ENDPOINT, {"service": name}, "critical", message)
        for run, wait in waits:
            key = {"document": run.network.name, "run": run.id, "service": wait.name}
            message = f"A stage of {run.network.name} is waiting for {wait.name}: {wait.reason}"
            yield HealthIssue(_STAGE_WAITING, key, "warning", message)
