"""The activities that call a service.

A call's idempotency key is a hash of its position, its target and its inputs. So a retry, or a
repeat after a crash, has the same key. An attempt that ends without a result may still have been
applied by the service. That outcome is stored under the key, for later attempts and for sagas.

`instances.py` keeps track of the instances, so that none outlives its run.
"""

import asyncio
from contextlib import suppress
from typing import Any, cast

from msgspec import Raw
from msgspec.structs import replace

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Outcome, failed
from headrace_dscl.elements.activities import (
    CreateService,
    DestroyService,
    Invoke,
    OnInstance,
    QuerySde,
)
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.values import show
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.keys import RunKey, ScopeKey
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import constraints, instances, reuse, sagas
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.variables import Provenance

Calling = CreateService | OnInstance
"""The activities that call a service."""
_WithParameters = Invoke | CreateService
_WithResults = Invoke | CreateService | QuerySde
_Replicable = Invoke | InvokeStage


async def perform(
    activity: Calling, context: Context, attempt: Attempt, fallback: str = ""
) -> None:
    """Make one attempt at a call, and store its result.

    `fallback` is a logical service or a URL to call in place of the activity's own.

    Every durable step passes through here, so the rare cases are tested before they cost a call.
    """
    route = route_of(activity, context, fallback)
    parameters = {}
    if isinstance(activity, _WithParameters):
        parameters = await context.parameters(activity.parameters)
    inputs = canonical(parameters)
    request = _request(activity, route, parameters, inputs, context)
    if activity.requirements and not fallback:
        route.validate = await constraints.risk_check(activity, request, context)

    signature = None
    reused = None
    if isinstance(activity, Invoke) and activity.service and not context.frame.is_undoing:
        signature = reuse.signature(activity, inputs)
        if attempt.number == 1 and RunKey.REUSABLE in context.run.tree.children:
            reused = reuse.take(signature, context)

    if reused:
        result = reused.result
        route.endpoint = reused.endpoint
        context.record(activity.id, attempt, route, None, None, inputs, signature, result)
    else:
        request.earlier = _earlier_outcome(request.key, context)
        if activity.compensation:
            sagas.begin_call(activity, request, fallback, context)
        if request.verb == "create":
            instances.begin_create(activity, route, request, context)
        try:
            result = await context.call(
                activity.id, route, request, activity.timeout, attempt, inputs, signature
            )
        except (FailedError, HaltedError, asyncio.CancelledError) as error:
            outcome = _outcome_of(error, request, route)
            _store_outcome(outcome, activity, request.key, context)
            if request.verb == "create" and not outcome:
                instances.close_create(request.key, context)
            if not _is_destroyed_already(error, request):
                raise
            result = None
        else:
            if request.earlier:
                context.tree.drop(ScopeKey.OUTCOME + request.key)

    try:
        _store_result(result, activity, route, request.key, context)
    except FailedError as error:
        _store_outcome("applied", activity, request.key, context)
        raise FailedError(replace(error.fault, outcome="applied", key=request.key)) from None
    if activity.compensation:
        sagas.record_work(activity, context, request.key)


def _request(
    activity: Calling, route: Route, parameters: dict[str, Any], inputs: bytes, context: Context
) -> Request:
    """Build an activity's request, with its idempotency key. `inputs` are the encoded parameters."""
    request = Request("invoke", "", parameters, "", context.run.trace)
    match activity:
        case Invoke():
            request.operation = activity.operation
            request.port_type = activity.port_type
        case CreateService():
            request.verb = "create"
        case QuerySde():
            request.verb = "query"
            request.operation = activity.name
        case DestroyService():
            request.verb = "destroy"
    request.key = context.key(
        activity.id, route.service, route.handle, request.operation, Raw(inputs)
    )
    return request


def _is_destroyed_already(error: BaseException, request: Request) -> bool:
    """Return whether a destroy found its instance gone, as when this very call ran before a crash."""
    return (
        request.verb == "destroy"
        and isinstance(error, FailedError)
        and error.fault.status in (404, 410)
    )


def _earlier_outcome(key: str, context: Context) -> Outcome:
    """Return what may have become of the earlier attempts with this key."""
    if ScopeKey.OUTCOME + key in context.tree.values:
        return cast(Outcome, context.tree.get(ScopeKey.OUTCOME + key, str))
    # Storing a mark before each call would tell exactly, and cost every step two more writes.
    return "sent" if context.frame.is_resumed else ""


def _outcome_of(error: BaseException, request: Request, route: Route) -> Outcome:
    """Return what may have become of a request whose attempt has ended with this exception."""
    if isinstance(error, FailedError):
        return error.fault.outcome
    if isinstance(error, asyncio.CancelledError) and route.chosen:
        return "unknown"
    return request.earlier


def _store_outcome(outcome: Outcome, activity: Calling, key: str, context: Context) -> None:
    if outcome:
        context.tree.set(ScopeKey.OUTCOME + key, outcome)
    else:
        context.tree.drop(ScopeKey.OUTCOME + key)
    if activity.compensation:
        sagas.end_attempt(key, outcome, context)


async def ask_again(activity: Calling, request: Request, fallback: str, context: Context) -> None:
    """Repeat a call that is to be compensated, to learn its outcome and its result."""
    route = route_of(activity, context, fallback)
    if isinstance(activity, Invoke):
        request.port_type = activity.port_type
    result = await context.call(activity.id, route, request, activity.timeout, FIRST)
    with suppress(FailedError):  # It has succeeded, even if its result fits no variable.
        _store_result(result, activity, route, request.key, context)


def _store_result(result: Any, activity: Calling, route: Route, key: str, context: Context) -> None:
    """Set the result variables, and keep the list of the run's live instances up to date."""
    if isinstance(activity, CreateService):
        instances.note_created(result, activity.id, route.service, key, context)
        if activity.instance_name:
            context.instances[-1].set(ScopeKey.INSTANCE + activity.instance_name, result)
    elif isinstance(activity, DestroyService):
        instances.note_destroyed(route.handle, context)
    if isinstance(activity, _WithResults):
        for target in activity.results:
            context.variables.set(target.variable, result, Provenance(activity.id))


def route_of(activity: Calling | InvokeStage, context: Context, fallback: str = "") -> Route:
    """Return where a call goes: to a logical service, or to the handle of an instance or a factory."""
    if fallback:
        return Route(handle=fallback) if "://" in fallback else Route(fallback)
    if isinstance(activity, _Replicable) and activity.service:
        return Route(activity.service, activity.labels, activity.replicas)
    if isinstance(activity, CreateService) and activity.service:
        return Route(activity.service, activity.labels, 1)
    if isinstance(activity, CreateService):
        address, variable = activity.factory_gsh, activity.factory_ref
    elif activity.instance_name:
        found = (
            tree.get(ScopeKey.INSTANCE + activity.instance_name, str)
            for tree in reversed(context.instances)
        )
        if handle := next(filter(None, found), None):
            return instances.route_to(handle, context)
        raise failed(
            "error",
            f"the instance {activity.instance_name!r} has not been made",
            "run its <createService> first",
        )
    else:
        address, variable = activity.instance_gsh, activity.instance_ref
    value = address or context.variables.get(variable)
    if not (isinstance(value, str) and value):
        raise failed(
            "rejected",
            f"{variable!r} is {show(value)}, not a handle",
            "set it to a URL, or to the result of a <createService>",
        )
    return instances.route_to(value, context)
