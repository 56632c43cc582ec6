"""The routes for alerts, silences and channels."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from headrace.api import answers
from headrace.api.declare import Call, NoQuery, route
from headrace.node import past
from headrace.schemas.diagnosis import Diagnoses
from headrace.schemas.streams import Discarded
from headrace_services.alerting.muting import Silence
from headrace_services.alerting.records import Acknowledgement


class Limited(NoQuery):
    limit: Annotated[int, Meta(ge=0, le=100_000)] = 1000


class Wanted(Limited):
    name: str | None = None
    state: Literal["firing", "unattended", "resolved"] = "firing"


@route("GET", "/v1/alerts", "read", query=Wanted, returns=answers.AlertList)
async def list_alerts(call: Call) -> Any:
    """The alerts that are firing, or the latest resolves, newest first."""
    if call.query.state == "resolved":
        return {"alerts": await past.resolved(call.node.engine, call.query.name, call.query.limit)}
    return call.node.alerts.listing(
        call.query.name, call.query.limit, call.query.state == "unattended"
    )


@route("GET", "/v1/alerts/{id}", "read", returns=answers.Alert)
async def get_alert(call: Call) -> Any:
    """An alert, whether or not it has resolved."""
    alerts, name = call.node.alerts, call.path["id"]
    if firing := alerts.alert_manager.firing.get(name):
        return alerts.shown(firing)
    return (await past.alert(call.node.engine, name))[0]


@route("GET", "/v1/alerts/{id}/series", "read", returns=answers.Series)
async def get_alert_series(call: Call) -> Any:
    """The values that an alert's condition looks at, around the moment that it fired."""
    event, arrived_us = await past.alert(call.node.engine, call.path["id"])
    return await past.series(
        await call.node.why.evidence.find(event["run"] or ""), event, arrived_us
    )


@route(
    "POST",
    "/v1/alerts/{id}/acknowledge",
    "operate",
    body=Acknowledgement | None,
    returns=answers.Acknowledged,
)
async def acknowledge_alert(call: Call) -> Any:
    """End the reminders of an alert, or of all that have that name."""
    said = call.body or Acknowledgement()
    return {"acknowledged": call.node.alerts.acknowledge(call.path["id"], said)}


@route("DELETE", "/v1/alerts/{id}/acknowledge", "operate", status=204)
async def unacknowledge_alert(call: Call) -> Any:
    """Take an acknowledgement back."""
    call.node.alerts.acknowledge(call.path["id"], None)


@route("POST", "/v1/alerts/{id}/resolve", "operate", returns=answers.Resolved)
async def resolve_alert(call: Call) -> Any:
    """Resolve an alert whose run has ended."""
    return {"resolved": await call.node.alerts.resolve(call.path["id"])}


@route("GET", "/v1/alerts/{id}/diagnosis", "read", returns=Diagnoses)
async def diagnose_alert(call: Call) -> Any:
    """What may have made an alert fire, likeliest first."""
    return await call.node.why.alert(call.path["id"])


@route("POST", "/v1/silences", "operate", body=Silence, status=201, returns=answers.NewSilence)
async def create_silence(call: Call) -> Any:
    """Hold back the alerts that match, once or on a schedule."""
    return call.node.alerts.silence(call.body)


@route("GET", "/v1/silences", "read", returns=answers.SilenceList)
async def list_silences(call: Call) -> Any:
    """The silences that have yet to end."""
    return {"silences": call.node.alerts.silences()}


@route("DELETE", "/v1/silences/{id}", "operate", status=204)
async def delete_silence(call: Call) -> Any:
    """End a silence. What it held back and is still firing is sent."""
    call.node.alerts.unsilence(call.path["id"])


@route("GET", "/v1/channels", "read", returns=answers.ChannelList)
async def list_channels(call: Call) -> Any:
    """The channels, and how delivery to each is going."""
    return {"channels": call.node.alerts.channels()}


@route("GET", "/v1/channels/{name}/notices", "read", query=Limited, returns=answers.NoticeList)
async def list_notices(call: Call) -> Any:
    """What a channel has yet to take, oldest first."""
    return {"notices": call.node.alerts.undelivered(call.path["name"], call.query.limit)}


@route("DELETE", "/v1/channels/{name}/notices", "operate", returns=Discarded)
async def discard_notices(call: Call) -> Any:
    """Give up on what a channel has yet to take."""
    return {"discarded": call.node.alerts.discard(call.path["name"])}


@route("POST", "/v1/channels/{name}/test", "operate", status=202, returns=answers.TestNotice)
async def test_channel(call: Call) -> Any:
    """Send a channel a notice."""
    return {"notice": call.node.alerts.test(call.path["name"])}
