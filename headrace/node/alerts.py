"""What an operator can see of alerts, silences and channels, and do to them."""

from collections.abc import Collection
from itertools import islice
from typing import cast

from msgspec.structs import asdict

from headrace.schemas.alerts import Alert, AlertEvent, AlertList, Channel, Notice
from headrace.schemas.silences import NewSilence
from headrace_dscl.errors import suggest
from headrace_dscl.values import format_time, show
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.alerting import notice
from headrace_engine.workflow.lifecycle import ENDED, ConflictError
from headrace_services.alerting.manager import AlertManager, channel_name
from headrace_services.alerting.muting import ListedSilence, Silence
from headrace_services.alerting.records import Acknowledgement, Event, Firing

_ID_PREFIX_CHARS_MIN = 6


class Alerts:
    """The operator's interface to the alert manager. It serves the routes under /v1/alerts."""

    def __init__(self, engine: Engine, alert_manager: AlertManager) -> None:
        self.engine = engine
        self.alert_manager = alert_manager

    def listing(self, name: str | None, limit: int, unattended: bool = False) -> AlertList:
        """Return the firing alerts, newest first.

        With `unattended`, return only the alerts that are neither acknowledged nor muted, and put
        the critical ones first.
        """
        manager = self.alert_manager
        alerts = [
            alert for alert in reversed(manager.firing.values()) if name in (None, alert.event.name)
        ]
        firing = len(alerts)
        if unattended:
            alerts = [
                alert for alert in alerts if not (alert.acknowledged or manager.muted_by(alert))
            ]
            alerts.sort(key=lambda alert: alert.event.severity != "critical")
        described = [self.describe(alert) for alert in alerts[:limit]]
        return {"alerts": described, "count": len(alerts), "firing": firing}

    def describe(self, alert: Firing) -> Alert:
        """Return a firing alert as the API shows it."""
        described = cast(Alert, _describe_event(alert.event))  # Its other keys are optional.
        described["document"] = alert.source.document or None
        described["activity"] = alert.source.activity or None
        described["to"] = [channel_name(destination) for destination in alert.source.to]
        described["muted_by"] = self.alert_manager.muted_by(alert)
        silences = self.alert_manager.silences.active.items()
        covering = (name for name, silence in silences if silence.covers(alert))
        described["silence"] = next(covering, None)
        described["acknowledged"] = None
        if alert.acknowledged:
            described["acknowledged"] = {
                "by": alert.acknowledged.by,
                "note": alert.acknowledged.note,
            }
        return described

    def find(self, name: str) -> list[Firing]:
        """Return the firing alert with this id, or all with this name, or one whose id starts so."""
        firing = self.alert_manager.firing
        if name in firing:
            return [firing[name]]
        by_name = [alert for alert in firing.values() if alert.event.name == name]
        if by_name:
            return by_name
        by_prefix = [alert for alert_id, alert in firing.items() if alert_id.startswith(name)]
        if len(name) < _ID_PREFIX_CHARS_MIN or len(by_prefix) != 1:
            raise UnknownError(f"no alert that is firing has the id or name {name!r}")
        return by_prefix

    def acknowledge(self, name: str, acknowledgement: Acknowledgement | None) -> list[str]:
        """Acknowledge alerts, or with None take that back. Return the ids of the alerts."""
        alerts = self.find(name)
        history = self.alert_manager.history
        for alert in alerts:
            alert.acknowledged = acknowledgement
            self.alert_manager.save(alert)
            document = alert.source.document
            if acknowledgement:
                history.note("acknowledged", alert.event, document, **asdict(acknowledgement))
            else:
                history.note("unacknowledged", alert.event, document)
        return [alert.event.id for alert in alerts]

    async def resolve(self, name: str) -> list[str]:
        """Resolve alerts by hand, and return their ids.

        That is allowed only for incidents, and for alerts that no rule can resolve any more.
        """
        for alert in self.find(name):
            if alert.event.id in self.engine.incidents:
                continue
            runs = await self.engine.store.runs(RunFilter(id=alert.event.run or ""), 1)
            if alert.source.heritable or not (runs and runs[0].state in ENDED):
                raise ConflictError(
                    "its run has not ended, so its rule may yet resolve it; "
                    "acknowledge or silence it, or cancel the run"
                )
        alerts = self.find(name)  # Some may have resolved while the store was being read.
        self.alert_manager.resolve(alerts, "resolved by hand")
        for alert in alerts:
            self.engine.incidents.close(alert.event.id)
        return [alert.event.id for alert in alerts]

    def resolve_for_deleted_runs(self, runs: Collection[str]) -> None:
        """Resolve the alerts of runs that are being deleted, unless a later run inherits them."""
        alerts = [
            alert
            for alert in self.alert_manager.firing.values()
            if alert.event.run in runs and not alert.source.heritable
        ]
        self.alert_manager.resolve(alerts, "its run has been deleted")

    def silence(self, silence: Silence) -> NewSilence:
        """Add a silence, and return it with the number of firing alerts that it matches."""
        silence_id = self.alert_manager.silences.add(silence, self.engine.now())
        note = f"silence {silence_id} of {show(silence.match, 500)}"
        if silence.note:
            note += f": {silence.note}"
        self.alert_manager.history.note("silenced", by=silence.by, note=note)
        self.alert_manager.review()
        matched = sum(map(silence.covers, self.alert_manager.firing.values()))
        added = next(listed for listed in self.silences() if listed["id"] == silence_id)
        return {**added, "alerts": matched}

    def unsilence(self, silence_id: str) -> None:
        self.alert_manager.silences.remove(silence_id)
        self.alert_manager.history.note("unsilenced", note=f"silence {silence_id}")
        self.alert_manager.review()

    def silences(self) -> list[ListedSilence]:
        return self.alert_manager.silences.listing(self.engine.now())

    def channels(self) -> list[Channel]:
        """Return the declared channels, and any other that still has undelivered notices."""
        for name in self.alert_manager.channels:
            self.alert_manager.outbox(name)  # A channel has no outbox until one is asked for.
        return [
            {
                "name": channel_name(destination),
                "kind": outbox.channel.kind if outbox.channel else None,
                "state": "failing" if outbox.trouble else "ok",
                "reason": outbox.trouble or None,
                "undelivered": len(outbox),
                "oldest": next((format_time(notice.made) for notice in outbox), None),
                "sent": outbox.sent,
            }
            for destination, outbox in sorted(self.alert_manager.outboxes.items())
            if outbox.channel or len(outbox)
        ]

    def undelivered(self, channel: str, limit: int) -> list[Notice]:
        notices: list[Notice] = []
        for destination in self._destinations(channel):
            outbox = self.alert_manager.outbox(destination)
            for queued in islice(outbox, limit - len(notices)):
                event = _describe_event(queued.event)
                notices.append(
                    {"webhook_id": queued.id, "queued": format_time(queued.made), **event}
                )
        return notices

    async def discard(self, channel: str) -> int:
        """Discard a channel's undelivered notices, and return how many there were."""
        return sum([await self.alert_manager.discard(each) for each in self._destinations(channel)])

    def test(self, channel: str) -> str:
        """Queue a test notice for a channel, and return its id."""
        message = f"This is a test of the channel {channel}."
        event = notice("headrace.test", "info", message, self.engine.now(), None, {})
        destinations = self._destinations(channel)
        self.alert_manager.notify(event, "", destinations)
        for destination in destinations:
            self.alert_manager.outbox(destination).enable()
        return str(event["id"])

    def _destinations(self, channel: str) -> list[str]:
        """Return the destinations of a channel's name. Several documents may declare one name."""
        known = {*self.alert_manager.channels, *self.alert_manager.outboxes}
        destinations = sorted(name for name in known if channel_name(name) == channel)
        if not destinations:
            hint = suggest(
                channel, map(channel_name, known), "`headrace alerts channels` lists them"
            )
            raise UnknownError(f"no channel is named {channel!r}; {hint}")
        return destinations


def _describe_event(event: Event) -> AlertEvent:
    return {
        "id": event.id,
        "name": event.name,
        "state": event.state,
        "key": event.key,
        "severity": event.severity,
        "message": event.message,
        "time": event.time,
        "run": event.run,
        "row": event.row,
    }
