"""What an operator sees of alerts, silences and channels, and does to them."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import asdict

from headrace_dscl.errors import suggest
from headrace_dscl.values import format_time, show
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.alerting import notice
from headrace_engine.workflow.lifecycle import ENDED, ConflictError
from headrace_services.alerting.manager import AlertManager, channel_name
from headrace_services.alerting.muting import Silence
from headrace_services.alerting.records import Acknowledgement, Firing

_ID_CHARS_MIN = 6


class Alerts:
    def __init__(self, engine: Engine, alert_manager: AlertManager) -> None:
        self.engine, self.alert_manager = engine, alert_manager

    def listing(self, name: str | None, limit: int, unattended: bool = False) -> dict[str, Any]:
        """Those that are firing, newest first; or those neither acknowledged nor muted, critical first."""
        found = [
            a for a in reversed(self.alert_manager.firing.values()) if name in (None, a.event.name)
        ]
        firing = len(found)
        if unattended:
            found = [a for a in found if not (a.acknowledged or self.alert_manager.muted_by(a))]
            found.sort(key=lambda alert: alert.event.severity != "critical")
        shown = [self.shown(alert) for alert in found[:limit]]
        return {"alerts": shown, "count": len(found), "firing": firing}

    def shown(self, alert: Firing) -> dict[str, Any]:
        return asdict(alert.event) | {
            "document": alert.source.document or None,
            "activity": alert.source.activity or None,
            "to": [*map(channel_name, alert.source.to)],
            "muted_by": self.alert_manager.muted_by(alert),
            "acknowledged": alert.acknowledged,
        }

    def find(self, name: str) -> list[Firing]:
        """The one whose id begins so, or all of that name."""
        firing = self.alert_manager.firing
        if name in firing:
            return [firing[name]]
        if found := [alert for alert in firing.values() if alert.event.name == name]:
            return found
        found = [a for i, a in firing.items() if len(name) >= _ID_CHARS_MIN and i.startswith(name)]
        if len(found) != 1:
            raise UnknownError(f"no alert that is firing has the id or name {name!r}")
        return found

    def acknowledge(self, name: str, said: Acknowledgement | None) -> list[str]:
        """None takes it back."""
        for alert in (found := self.find(name)):
            alert.acknowledged = said
            self.alert_manager.save(alert)
            self.alert_manager.history.note(
                "acknowledged" if said else "unacknowledged",
                alert.event,
                alert.source.document,
                **asdict(said) if said else {},
            )
        return [alert.event.id for alert in found]

    async def resolve(self, name: str) -> list[str]:
        """Only incidents, and those that no rule can resolve any more."""
        for alert in self.find(name):
            if alert.event.id in self.engine.incidents:
                continue
            runs = await self.engine.store.runs(RunFilter(id=alert.event.run or ""), 1)
            if alert.source.heritable or not (runs and runs[0].state in ENDED):
                raise ConflictError(
                    "its run has not ended, so its rule may yet resolve it; acknowledge or silence it, or cancel the run"
                )
        self.alert_manager.resolve(found := self.find(name), "resolved by hand")
        for alert in found:
            self.engine.incidents.close(alert.event.id)
        return [alert.event.id for alert in found]

    def orphan(self, runs: Collection[str]) -> None:
        """Those runs are being deleted."""
        firing = self.alert_manager.firing.values()
        ending = [a for a in firing if a.event.run in runs and not a.source.heritable]
        self.alert_manager.resolve(ending, "its run has been deleted")

    def silence(self, silence: Silence) -> dict[str, Any]:
        name = self.alert_manager.silences.add(silence, self.engine.now())
        about = f"silence {name} of {show(silence.match, 500)}"
        note = f"{about}: {silence.note}" if silence.note else about
        self.alert_manager.history.note("silenced", by=silence.by, note=note)
        self.alert_manager.review()
        covered = sum(map(silence.covers, self.alert_manager.firing.values()))
        return next(one for one in self.silences() if one["id"] == name) | {"alerts": covered}

    def unsilence(self, name: str) -> None:
        self.alert_manager.silences.remove(name)
        self.alert_manager.history.note("unsilenced", note=f"silence {name}")
        self.alert_manager.review()

    def silences(self) -> list[dict[str, Any]]:
        return self.alert_manager.silences.listing(self.engine.now())

    def channels(self) -> list[dict[str, Any]]:
        for name in self.alert_manager.channels:
            self.alert_manager.outbox(name)
        return [
            {
                "name": channel_name(destination),
                "kind": outbox.channel and outbox.channel.kind,
                "state": "failing" if outbox.trouble else "ok",
                "reason": outbox.trouble or None,
                "undelivered": len(outbox),
                "oldest": next((format_time(notice.made) for notice in outbox), None),
                "sent": outbox.sent,
            }
            for destination, outbox in sorted(self.alert_manager.outboxes.items())
            if outbox.channel or len(outbox)
        ]

    def _destinations(self, channel: str) -> list[str]:
        known = {*self.alert_manager.channels, *self.alert_manager.outboxes}
        if found := sorted(one for one in known if channel_name(one) == channel):
            return found
        hint = suggest(channel, map(channel_name, known), "`headrace alerts channels` lists them")
        raise UnknownError(f"no channel is named {channel!r}; {hint}")

    def undelivered(self, channel: str, limit: int) -> list[dict[str, Any]]:
        return [
            {"webhook_id": notice.id, "queued": format_time(notice.made)} | asdict(notice.event)
            for destination in self._destinations(channel)
            for notice, _ in zip(self.alert_manager.outbox(destination), range(limit), strict=False)
        ][:limit]

    def discard(self, channel: str) -> int:
        return sum(map(self.alert_manager.discard, self._destinations(channel)))

    def test(self, channel: str) -> str:
        message = f"This is a test of the channel {channel}."
        event = notice("headrace.test", "info", message, self.engine.now(), None, {})
        destinations = self._destinations(channel)
        self.alert_manager.notify(event, "", destinations)
        for destination in destinations:
            self.alert_manager.outbox(destination).enable()
        return str(event["id"])
