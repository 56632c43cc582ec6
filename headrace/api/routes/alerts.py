"""The routes for alerts, silences and channels."""

from typing import Annotated, Literal

from msgspec import Meta

from headrace.api.declare import Call, Query, route
from headrace.node import past_alerts
from headrace.schemas.alerts import (
    Acknowledged,
    Alert,
    AlertList,
    ChannelList,
    NoticeList,
    Resolved,
    Series,
    TestNotice,
)
from headrace.schemas.silences import NewSilence, SilenceList
from headrace.schemas.streams import Discarded
from headrace_services.alerting.muting import Silence
from headrace_services.alerting.records import Acknowledgement
from headrace_services.diagnosis.answer import Diagnoses


class LimitQuery(Query):
    """How many items to list."""

    limit: Annotated[int, Meta(ge=0, le=100_000)] = 1000


class AlertsQuery(LimitQuery):
    """Which alerts to list. An unattended alert is firing, and neither acknowledged nor muted."""

    name: str | None = None
    state: Literal["firing", "unattended", "resolved"] = "firing"


@route("GET", "/v1/alerts", "read", query=AlertsQuery)
async def list_alerts(call: Call) -> AlertList:
    """The alerts that are firing, or that have lately resolved, newest first."""
    query: AlertsQuery = call.query
    if query.state == "resolved":
        return {"alerts": await past_alerts.resolved(call.node.engine, query.name, query.limit)}
    listing = call.node.alerts.listing(query.name, query.limit, query.state == "unattended")
    await call.node.engine.journal.durable()  # An alert that has been shown must survive a crash.
    return listing


@route("GET", "/v1/alerts/{id}", "read")
async def get_alert(call: Call) -> Alert:
    """An alert, whether or not it has resolved."""
    alerts = call.node.alerts
    if firing := alerts.alert_manager.firing.get(call.path["id"]):
        return alerts.describe(firing)
    return (await past_alerts.find(call.node.engine, call.path["id"])).alert


@route("GET", "/v1/alerts/{id}/series", "read")
async def get_alert_series(call: Call) -> Series:
    """The values that an alert's condition looks at, around the moment that it fired."""
    past = await past_alerts.find(call.node.engine, call.path["id"])
    run = await call.node.diagnoser.evidence.find(past.alert["run"] or "")
    return await past_alerts.series(run, past)


@route("POST", "/v1/alerts/{id}/acknowledge", "operate", body=Acknowledgement | None)
async def acknowledge_alert(call: Call) -> Acknowledged:
    """Acknowledge an alert, or all alerts of a name, which ends their reminders."""
    acknowledgement = call.body or Acknowledgement()
    return {"acknowledged": call.node.alerts.acknowledge(call.path["id"], acknowledgement)}


@route("DELETE", "/v1/alerts/{id}/acknowledge", "operate", status=204)
async def unacknowledge_alert(call: Call) -> None:
    """Take an acknowledgement back."""
    call.node.alerts.acknowledge(call.path["id"], None)


@route("POST", "/v1/alerts/{id}/resolve", "operate")
async def resolve_alert(call: Call) -> Resolved:
    """Resolve an alert whose run has ended."""
    return {"resolved": await call.node.alerts.resolve(call.path["id"])}


@route("GET", "/v1/alerts/{id}/diagnosis", "read")
async def diagnose_alert(call: Call) -> Diagnoses:
    """What may have made an alert fire, likeliest first."""
    return await call.node.diagnoser.alert(call.path["id"])


@route("POST", "/v1/silences", "operate", body=Silence, status=201)
async def create_silence(call: Call) -> NewSilence:
    """Hold back the alerts that match, once or on a schedule."""
    return call.node.alerts.silence(call.body)


@route("GET", "/v1/silences", "read")
async def list_silences(call: Call) -> SilenceList:
    """The silences that have yet to end."""
    return {"silences": call.node.alerts.silences()}


@route("DELETE", "/v1/silences/{id}", "operate", status=204)
async def delete_silence(call: Call) -> None:
    """End a silence. The alerts that it held back are sent, if they are still firing."""
    call.node.alerts.unsilence(call.path["id"])


@route("GET", "/v1/channels", "read")
async def list_channels(call: Call) -> ChannelList:
    """The channels, and how delivery to each is going."""
    return {"channels": call.node.alerts.channels()}


@route("GET", "/v1/channels/{name}/notices", "read", query=LimitQuery)
async def list_notices(call: Call) -> NoticeList:
    """The notices that wait to be delivered to a channel, oldest first."""
    return {"notices": call.node.alerts.undelivered(call.path["name"], call.query.limit)}


@route("DELETE", "/v1/channels/{name}/notices", "operate")
async def discard_notices(call: Call) -> Discarded:
    """Discard the notices that wait to be delivered to a channel."""
    return {"discarded": await call.node.alerts.discard(call.path["name"])}


@route("POST", "/v1/channels/{name}/test", "operate", status=202)
async def test_channel(call: Call) -> TestNotice:
    """Send a channel a test notice."""
    return {"notice": call.node.alerts.test(call.path["name"])}
