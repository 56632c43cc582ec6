"""Publishes the engine's incidents as alerts."""

import msgspec

from headrace_dscl.values import format_time
from headrace_engine.incidents import Incidents
from headrace_services.alerting.manager import AlertManager
from headrace_services.alerting.records import Event
from headrace_services.alerting.rule import Source


def announce(incidents: Incidents, alert_manager: AlertManager, channels: tuple[str, ...]) -> None:
    """Fire an alert for each incident that has opened since the last call."""
    events = []
    for incident in incidents.take_unannounced():
        event = Event(
            id=incident.id,
            name=incident.name,
            state="firing",
            key=dict(incident.key),
            severity="critical",
            message=incident.message,
            time=format_time(incident.time),
            run=None,
            row=msgspec.Raw(msgspec.json.encode(incident.row)),
        )
        events.append((event, Source(to=channels)))
    alert_manager.publish(events)
