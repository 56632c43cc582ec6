"""The service instances of a run, which are destroyed when the run finishes or is cancelled.

The handles of the live instances are listed in the run's state tree. But a service may make an
instance whose handle never arrives, because of a cancel, a timeout or a crash. So a create is
recorded as *open* before it is sent, and closed by its handle or by a refusal. When the run ends,
each create that is still open is repeated under its idempotency key, to learn the handle. If that
fails too, an incident gives the key to the operator.
"""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.activities import Activity
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.sagas import OUTCOME_UNKNOWN

_DESTROY_TIMEOUT_S = 5.0


class OpenCreate(Struct, frozen=True):
    """A create that may have made an instance, with all that is needed to repeat it."""

    activity: str
    service: str
    labels: list[tuple[str, str]]
    factory: str
    """The URL that was called in place of a service, if any."""
    endpoint: str
    """The address that the request was last sent to."""
    parameters: dict[str, Any]
    timeout_s: float | None


def begin_create(activity: Activity, route: Route, request: Request, context: Context) -> None:
    """Have a create recorded as open once the broker has chosen its endpoint, before it is sent."""
    creates = context.run.tree.child(RunKey.OPEN_CREATES)
    if request.key in creates.values:
        request.earlier = request.earlier or "sent"
    check_risks = route.validate

    async def record(chosen: EndpointState) -> None:
        if check_risks:
            await check_risks(chosen)
        create = OpenCreate(
            activity=activity.id,
            service=route.service,
            labels=list(route.labels),
            factory=route.handle,
            endpoint=chosen.endpoint.address,
            parameters=request.parameters,
            timeout_s=activity.timeout,
        )
        creates.set(request.key, create)
        await context.run.engine.journal.durable()

    route.validate = record


def close_create(key: str, context: Context) -> None:
    context.run.tree.child(RunKey.OPEN_CREATES).drop(key)


def note_created(handle: str, activity: str, service: str, key: str, context: Context) -> None:
    """List the instance that the create with this idempotency key has made."""
    context.run.tree.child(RunKey.LIVE_INSTANCES).set(handle.encode().hex(), [activity, service])
    close_create(key, context)


def note_destroyed(handle: str, context: Context) -> None:
    context.run.tree.child(RunKey.LIVE_INSTANCES).drop(handle.encode().hex())


def route_to(handle: str, context: Context) -> Route:
    """Return the route to a handle, with the service that has created it in this run, if any."""
    made = context.run.tree.child(RunKey.LIVE_INSTANCES).get(handle.encode().hex(), list)
    return Route(handle=handle, made_by=made[1] if made else None)


async def destroy_leftovers(context: Context) -> None:
    """Destroy the instances that are still alive, and those that open creates may have made."""
    branches = context.run.tree.children
    if RunKey.LIVE_INSTANCES in branches:
        await _destroy_live(context)
    if creates := branches.get(RunKey.OPEN_CREATES):
        for key in list(creates.values):
            if create := creates.get(key, OpenCreate):
                await _settle(key, create, context)
                await _destroy_live(context)


async def _destroy_live(context: Context) -> None:
    """Destroy the listed instances. One that cannot be reached has died already."""
    alive = context.run.tree.child(RunKey.LIVE_INSTANCES)
    for name in list(alive.values):
        request = Request("destroy", "", {}, context.key(name), context.run.trace)
        route = route_to(bytes.fromhex(name).decode(), context)
        creator, _ = alive.get(name, list) or ("", "")
        with suppress(FailedError):
            await context.call(creator, route, request, _DESTROY_TIMEOUT_S, FIRST)
        alive.drop(name)


async def _settle(key: str, create: OpenCreate, context: Context) -> None:
    """Repeat an open create, and list its instance or report that there may be one."""
    route = Route(create.service, tuple(create.labels), handle=create.factory)
    request = Request("create", "", create.parameters, key, context.run.trace, earlier="unknown")
    attempt = Attempt(prefer=create.endpoint)
    try:
        handle = await context.call(create.activity, route, request, create.timeout_s, attempt)
    except FailedError as error:
        if error.fault.outcome:
            _report_unknown(key, create, error.fault, context)
        close_create(key, context)
    else:
        note_created(handle, create.activity, create.service, key, context)


def _report_unknown(key: str, create: OpenCreate, fault: Fault, context: Context) -> None:
    run = context.run
    message = (
        f"{run.network.name} has ended, and {create.activity} may have left an instance behind"
        f" ({fault}); ask the service about the Idempotency-Key {key}"
    )
    incident_key = {"run": run.id, "activity": create.activity, "call": key}
    facts = {"service": create.service, "endpoint": create.endpoint}
    run.engine.incidents.report(OUTCOME_UNKNOWN, incident_key, message, facts)
